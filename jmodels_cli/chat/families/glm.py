"""GLM 4.5 and later."""

from jmodels_cli.chat.calls import Calls, Tags, read_json_call, read_tagged_arguments
from jmodels_cli.chat.family import Family, Thinking
from jmodels_cli.chat.forms import NAME, Form, tagged_arguments
from jmodels_cli.chat.grammar import Grammar, literal
from jmodels_cli.chat.json_schema import Schema
from jmodels_cli.chat.scanner import Parsing

TAGS = Tags(
    call="<tool_call>",
    key="<arg_key>",
    after_key=("</arg_key>", "<arg_value>"),
    value_end="</arg_value>",
    call_end="</tool_call>",
)
ENDING = "<|observation|>"


class GlmForm(Form):
    """`<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`."""

    def read(self, calls: Calls) -> Parsing[None]:
        scanner = calls.scanner
        yield from scanner.take(self.opener)
        yield from scanner.skip_spaces()
        if (yield from scanner.sees("{")):
            return (yield from read_json_call(calls))
        name = yield from scanner.run(NAME)
        tag = yield from scanner.expect(TAGS.key, TAGS.call_end)
        calls.begin(name)
        yield from read_tagged_arguments(calls, TAGS, tag)

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        return f"{literal(name)} {tagged_arguments(grammar, schema, TAGS, '')}"


FORM = GlmForm(
    sign=TAGS.key,
    opener=TAGS.call,
    separator=TAGS.call_end + TAGS.call,
    closer=TAGS.call_end,
    tokens=(TAGS.call, TAGS.call_end, TAGS.key, *TAGS.after_key, TAGS.value_end, ENDING),
    ending=ENDING,
)
FAMILY = Family((FORM,), Thinking("<think>", "</think>", edge="", sign=TAGS.key))
