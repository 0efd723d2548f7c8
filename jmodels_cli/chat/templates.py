"""Turns a conversation into the tokens of a prompt."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jmodels_cli.chat.replies import THINKING_STYLES, Syntax
from jmodels_cli.chat.tools import Tool, Tools
from jmodels_cli.errors import JModelsError, check_text
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.system.sandbox import Sandbox, SandboxError
from jmodels_cli.tokenizer import ContextError as ContextError
from jmodels_cli.tokenizer import Tokenizer, too_long

# Messages of up to this many characters are always rendered, since a template may drop some.
ALWAYS_RENDERED = 1 << 21
MAX_DEPTH = 100

Message = Mapping[str, Any]


def check_date(date: object) -> str | None:
    """Returns a `datetime.date`, or a string that spells one, as YYYY-MM-DD. None stays None."""
    if date is None:
        return None
    if isinstance(date, datetime.date):
        return datetime.date.isoformat(date)
    if isinstance(date, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", date):
        with suppress(ValueError):
            return datetime.date.fromisoformat(date).isoformat()
    raise JModelsError(f"the date must be a real day, written as YYYY-MM-DD, not {date!r}")


@dataclass(frozen=True)
class Prompt:
    """The tokens to run, and the syntax that they lead us to expect of the reply."""

    tokens: list[int]
    syntax: Syntax


@dataclass(frozen=True)
class Context:
    """The most tokens that a prompt and its reply may have together."""

    size: int

    def room_after(self, tokens: list[int], needs_reply: bool = True) -> int:
        """Returns how many tokens can follow a prompt, and refuses an empty or too long one."""
        if not tokens:
            raise JModelsError("the prompt is empty")
        if len(tokens) + needs_reply > self.size:
            raise too_long(len(tokens), self.size, " with room for a reply" * needs_reply)
        return self.size - len(tokens)


class ChatFormat:
    """A model's chat template. It is compiled on first use, so that a broken one does not stand in
    the way of a raw prompt. It sees `date` as today, unless a call gives another date."""

    def __init__(
        self, metadata: Metadata, tokenizer: Tokenizer, context: Context, date: str | None = None
    ) -> None:
        self._source = metadata.text("tokenizer.chat_template", "")
        self._tokenizer, self._context, self._date = tokenizer, context, date
        self._sandbox = Sandbox("templates")

    def close(self) -> None:
        self._sandbox.close()

    @property
    def available(self) -> bool:
        return bool(self._source)

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        think: bool | None = None,
        constrained: bool = False,
        date: str | None = None,
    ) -> Prompt:
        """Encodes the conversation so far, and the opening of the assistant's turn.

        A reply that is `constrained` by a schema cannot open its thinking itself, so it thinks only
        if `think` asks for that.
        """
        think = bool(think) if constrained else think
        text = self.render(messages, tools, think, date)
        known = [style for style in THINKING_STYLES if style.closer in self._source]
        style = (known or THINKING_STYLES)[0]
        is_open = text.rstrip().endswith(style.opener)
        if is_open and think is False:  # Some templates have no switch for thinking.
            text, is_open = f"{text}\n{style.closer}\n\n", False
        elif known and think and constrained and not is_open:
            text, is_open = f"{text}{style.opener}\n", True
        parser = Tools(self._source, tools) if tools else None
        syntax = Syntax(self._tokenizer.adds_space, style, is_open, parser)
        return Prompt(self._tokenizer.encode_rendered(text, self._context.size), syntax)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None,
        think: bool | None,
        date: str | None = None,
    ) -> str:
        """Returns the template's text, with the control tokens in the messages escaped."""
        if not self.available:
            raise JModelsError("the model has no chat template; give it a plain prompt")
        if not isinstance(messages, list | tuple) or not messages:
            raise JModelsError("messages must be a list with at least one message")
        if not isinstance(tools, list | tuple | None):
            raise JModelsError("tools must be a list")
        checked = list(map(checked_message, messages))
        characters, longest = _characters([checked, tools]), self._tokenizer.vocabulary.longest
        if characters > max(ALWAYS_RENDERED, longest * self._context.size):
            raise too_long(f"at least {characters // longest}", self._context.size)
        variables = {
            "messages": self._protected(checked),
            "tools": self._protected(tools or None),
            "documents": None,
            "add_generation_prompt": True,
            "bos_token": self._tokenizer.vocabulary.spelling(self._tokenizer.bos),
            "eos_token": self._tokenizer.vocabulary.spelling(self._tokenizer.eos),
            **({} if think is None else {"enable_thinking": think}),
        }
        try:
            reply: dict[str, str] = self._sandbox.run(self._source, variables, date or self._date)
        except SandboxError as error:
            raise JModelsError(
                f"the model's chat template failed ({error}); --raw runs without it"
            ) from None
        if "refusal" in reply:
            raise JModelsError(
                f"the model's chat template refuses these messages: {reply['refusal']!r}"
            )
        return reply["text"]

    def _protected(self, value: object) -> object:
        """Returns a value in JSON's types, with no text that could become a control token."""
        if isinstance(value, Mapping):
            return {
                self._protected(key if isinstance(key, str) else str(key)): self._protected(item)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._protected(item) for item in value]
        if isinstance(value, int | float | None):
            return value
        text = value if isinstance(value, str) else str(value)
        return self._tokenizer.protect(check_text("a message", text))


def _characters(value: object, depth: int = 0) -> int:
    """Counts the characters within a value, and one for each other item."""
    if depth > MAX_DEPTH:
        raise JModelsError(f"a message or a tool is nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return 1 + sum(_characters(item, depth + 1) for item in value)
    return len(value) if isinstance(value, str) else 1


def checked_message(message: object) -> Message:
    """Checks a message in OpenAI's form, and returns it as templates expect it. Content that comes
    in parts is joined, so that no control token can be spelled across two of them."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise JModelsError("each message must be a dict with a 'role' and a 'content'")
    content, calls = message.get("content"), message.get("tool_calls")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        content = "".join(check_text("the 'text' of a message's part", text) for text in texts)
    # Llama 3's template takes any message that has this key for a call, even if it is empty.
    result = {key: value for key, value in message.items() if key != "tool_calls"}
    if calls:
        result["tool_calls"], content = _with_parsed_arguments(calls), content or ""
    if not (message["role"] == "tool" and isinstance(content, Mapping)):
        check_text("a message's 'content'", content)
    return result | {"content": content}


def _with_parsed_arguments(calls: Any) -> list[Message]:
    def parsed(function: Any) -> Message:
        arguments = function["arguments"]
        return {
            **function,
            "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments,
        }

    try:
        return [{**call, "function": parsed(call["function"])} for call in calls]
    except (KeyError, RecursionError, TypeError, ValueError):
        raise JModelsError(
            "each of a message's 'tool_calls' must have a 'function' with JSON 'arguments'"
        ) from None
