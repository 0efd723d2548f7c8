"""Gemma 4 and FunctionGemma."""

import re

from jmodels_cli.chat.calls import Calls, read_arguments
from jmodels_cli.chat.family import Family, Thinking
from jmodels_cli.chat.forms import NAME, Form, objects_of
from jmodels_cli.chat.grammar import Grammar, either, literal
from jmodels_cli.chat.json_schema import Schema
from jmodels_cli.chat.scanner import Parsing, Values

_UNOPENED_TURN = re.compile(r"<turn\|>\n(?!<\|turn>)")


class GemmaForm(Form):
    """`<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`."""

    @staticmethod
    def of(opener: str, closer: str, quote: str, ending: str) -> "GemmaForm":
        return GemmaForm(
            sign=opener,
            opener=opener,
            lead="call:",
            separator=f"{closer}{opener}call:",
            closer=closer,
            tokens=(opener, closer, quote, ending),
            ending=ending,
            quote=quote,
        )

    def read(self, calls: Calls) -> Parsing[None]:
        scanner = calls.scanner
        yield from scanner.take(self.opener)
        yield from scanner.take_spaced("call:")
        name = yield from scanner.run(NAME)
        yield from scanner.expect("{")
        calls.begin(name)
        yield from read_arguments(calls, Values(scanner, self.quote))

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        def value(part: Schema) -> str:
            return grammar.unquoted_keys(part, schema, self.quote)

        members = (
            grammar.members(b, ("", ":"), ",", value, is_sorted=True) for b in objects_of(schema)
        )
        return f"{literal(name + '{')} {either(member + ' ' + literal('}') for member in members)}"


class Gemma(Family):
    def mended_after_calls(self, prompt: str) -> str:
        """Gemma 4's template ends the model's turn after a result if text came with the call, and
        does not open it again."""
        return _UNOPENED_TURN.sub("<turn|>\n<|turn>model\n", prompt)


FUNCTION_GEMMA = GemmaForm.of(
    "<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>"
)
GEMMA_4 = GemmaForm.of("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>")
FAMILY = Gemma((FUNCTION_GEMMA, GEMMA_4), Thinking("<|channel>", "<channel|>", label="thought"))
