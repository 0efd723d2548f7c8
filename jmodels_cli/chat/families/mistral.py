"""Mistral, Ministral, Devstral and Magistral."""

import hashlib
import re

from jmodels_cli.chat.calls import Calls, read_arguments
from jmodels_cli.chat.family import Family, Thinking
from jmodels_cli.chat.forms import NAME, Form, JsonForm
from jmodels_cli.chat.grammar import Grammar, literal
from jmodels_cli.chat.json_schema import Schema
from jmodels_cli.chat.messages import Message
from jmodels_cli.chat.scanner import Parsing, Values

OPENER = "[TOOL_CALLS]"
TOKENS = OPENER, "[CALL_ID]", "[ARGS]"


class MistralForm(Form):
    """`[TOOL_CALLS]f[ARGS]{"a": 1}`, in some versions with `[CALL_ID]` and an id after the name."""

    def read(self, calls: Calls) -> Parsing[None]:
        scanner = calls.scanner
        yield from scanner.take(self.opener)
        yield from scanner.skip_spaces()
        name = yield from scanner.run(NAME)
        if (yield from scanner.take("[CALL_ID]")):
            yield from scanner.run(NAME)
        yield from scanner.take_spaced("[ARGS]")
        yield from scanner.expect("{")
        calls.begin(name)
        yield from read_arguments(calls, Values(scanner))

    def rule(self, grammar: Grammar, name: str, schema: Schema) -> str:
        head = literal(f"{name}[ARGS]")
        if self.sign == "[CALL_ID]":
            head = f'{literal(f"{name}[CALL_ID]")} /[a-zA-Z0-9]{{9}}/ "[ARGS]"'
        return f"{head} {grammar.json(schema)}"


class ListedForm(JsonForm):
    """`[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]`."""

    CALL_END = r'/(, "id": "[a-zA-Z0-9]{9}")?\}/'


class Mistral(Family):
    def fitted_messages(self, messages: list[Message]) -> list[Message]:
        """The templates demand ids of nine letters and digits for calls and results."""

        def short(id: object) -> str:
            is_short = isinstance(id, str) and re.fullmatch("[a-zA-Z0-9]{9}", id)
            return str(id) if is_short else hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

        def changed(message: Message) -> Message:
            if calls := message.get("tool_calls"):
                return {**message, "tool_calls": [{**c, "id": short(c.get("id"))} for c in calls]}
            if message["role"] == "tool":
                return {**message, "tool_call_id": short(message.get("tool_call_id"))}
            return message

        return list(map(changed, messages))


FORMS = (
    MistralForm("[CALL_ID]", OPENER, separator=OPENER, tokens=TOKENS),  # Mistral Small 3.2
    MistralForm("[ARGS]", OPENER, separator=OPENER, tokens=TOKENS),  # Devstral and Ministral
    ListedForm(OPENER, OPENER, "[", ", ", "]", TOKENS),  # Mistral 7B and Nemo
)
# A fine-tune that takes Qwen's tags may keep these signs too.
FAMILY = Mistral(FORMS, Thinking("[THINK]", "[/THINK]"), priority=-2)
