"""LFM2 and later, whose calls are a list in Python's notation."""

import json
import re
from typing import Any

from jmodels_cli.chat.calls import Calls, end_call, read_argument, read_json_call
from jmodels_cli.chat.family import Family
from jmodels_cli.chat.forms import NAME, Form, objects_of, python_words
from jmodels_cli.chat.grammar import Grammar, either, literal
from jmodels_cli.chat.json_schema import Schema, branches
from jmodels_cli.chat.scanner import Parsing, Values

OPENER = "<|tool_call_start|>"
CLOSER = "<|tool_call_end|>"
_KEYWORD = re.compile(r"[^=(),\s]*")


class PythonForm(Form):
    """`<|tool_call_start|>[f(a=1), g(b="text")]<|tool_call_end|>`."""

    def read(self, calls: Calls) -> Parsing[None]:
        scanner = calls.scanner
        values = Values(scanner)
        yield from scanner.take(self.opener)
        is_list = yield from scanner.take_spaced("[")
        while True:
            yield from scanner.skip_spaces()
            if (yield from scanner.sees("{")):  # A system message can ask these models for JSON.
                yield from read_json_call(calls)
            else:
                name = yield from scanner.run(NAME)
                yield from scanner.expect("(")
                calls.begin(name)
                while (yield from values.has_item(")", is_first=not calls.begun[-1].pieces)):
                    key = yield from scanner.run(_KEYWORD)
                    yield from scanner.expect("=")
                    yield from read_argument(calls, values, key)
                yield from end_call(calls)
            if not is_list or not (yield from values.has_item("]", is_first=False)):
                return

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        def value(part: Schema) -> str:
            options = (
                python_words(branch) or [grammar.json(branch, schema)]
                for branch in branches(part, schema)
            )
            return grammar.rule(either(word for words in options for word in words))

        members = either(
            grammar.members(b, ("", "="), ", ", value) + ' ")"' for b in objects_of(schema)
        )
        return f"{literal(f'{name}(')} {members}"

    def _written(self, function: Any) -> str:
        def written(value: object) -> str:
            is_word = value is None or isinstance(value, bool)
            return str(value) if is_word else json.dumps(value, ensure_ascii=False)

        arguments = (f"{key}={written(value)}" for key, value in function["arguments"].items())
        return f"{function['name']}({', '.join(arguments)})"


FORM = PythonForm(
    "List of tools: ",
    OPENER,
    lead="[",
    separator=", ",
    closer=f"]{CLOSER}",
    tokens=(OPENER, CLOSER),
)
# A fine-tune that takes Qwen's tags may keep these signs too.
FAMILY = Family((FORM,), priority=-2)
