"""Turns a conversation into the tokens of a prompt."""

import datetime
import hashlib
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jmodels_cli.chat import messages as reshaping
from jmodels_cli.chat.families import FORMS, family_of, form_of, thinking_of
from jmodels_cli.chat.family import USUAL_THINKING
from jmodels_cli.chat.forms import GENERIC, Form
from jmodels_cli.chat.messages import Message, checked_message
from jmodels_cli.chat.pictures import MARK, LayOut, Placed, as_parts, encode_marked, mark
from jmodels_cli.chat.preambles import LEAST_CHARACTERS, Preamble
from jmodels_cli.chat.replies import Syntax
from jmodels_cli.chat.tools import Tool, ToolChoice, Tools
from jmodels_cli.errors import (
    JModelsError,
    OutOfMemoryError,
    first_line,
    well_formed,
    well_formed_within,
)
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.files.parts import configured_template
from jmodels_cli.files.pictures import Picture, check_count
from jmodels_cli.system.sandbox import Sandbox, SandboxError, TaskError, WorkerError
from jmodels_cli.system.text import read
from jmodels_cli.tokenizer import Tokenizer, too_long
from jmodels_cli.tokenizer.vocabulary import SpecialTokens

# Messages of up to this many characters are always rendered, since a template may drop some.
ALWAYS_RENDERED = 1 << 21
MAX_DEPTH = 100
MAX_TEMPLATE = 1 << 24
OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}

# A template is tried on these, to find out what it shows and what it drops or refuses.
_SYSTEM, _USER, _ASSISTANT, _LATER_SYSTEM, _LATER_USER = (
    {"role": role, "content": f"Probe{number}"}
    for number, role in enumerate(["system", "user", "assistant", "system", "user"])
)
_FUNCTION = {
    "name": "probe",
    "description": "Probe",
    "parameters": {"type": "object", "properties": {}},
}
# These are looked up after the escaping, and an odd vocabulary may have a control token within one.
_KNOWN_KEYS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "id", "type"}
_KNOWN_KEYS |= {"function", "name", "arguments", "description", "parameters", "properties"}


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


def read_template(name: str | os.PathLike[str]) -> str:
    """Reads a Jinja file, or the template in a JSON file that transformers saved."""
    try:
        with (path := Path(name).expanduser()).open("rb") as file:
            source: object = read(file, str(name), MAX_TEMPLATE)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise JModelsError(f"cannot read the chat template's file {name}: {reason}") from None
    if path.suffix.lower() == ".json":
        source = configured_template(path)
    if not isinstance(source, str) or "messages" not in source:
        raise JModelsError(f"{name} holds no chat template: that is Jinja which uses `messages`")
    return source


@dataclass(frozen=True)
class Prompt:
    """The tokens to run, and the syntax that they lead us to expect of the reply."""

    tokens: list[int]
    syntax: Syntax
    preamble: tuple[int, ...] = ()  # The system message and the tools end at these lengths.
    pictures: tuple[Placed, ...] = ()

    def keys(self, reply: Sequence[int] = ()) -> NDArray[np.int32]:
        """Returns what the prompt cache compares: tokens, and for a picture's rows, its hash."""
        keys = np.array([*self.tokens, *reply], np.int32)
        for picture in self.pictures:
            keys[picture.slots.start : picture.slots.stop] = picture.keys()
        return keys


@dataclass(frozen=True)
class Context:
    """The most tokens that a prompt and its reply may have together."""

    size: int

    def room_after(self, tokens: list[int], needs_reply: bool = True) -> int:
        """Returns how many tokens can follow a prompt, and refuses an empty or too long one."""
        if not tokens:
            raise JModelsError("the prompt is empty")
        most = self.size - 1 if needs_reply else self.size
        if len(tokens) > most:
            raise too_long(len(tokens), self.size, " with room for a reply" if needs_reply else "")
        return self.size - len(tokens)


@dataclass(frozen=True)
class Chat:
    """A conversation and its tools, in OpenAI's forms, and what is asked of the next reply."""

    messages: Sequence[Message]
    tools: Sequence[Tool] | None = None
    tool_choice: ToolChoice = None
    parallel_calls: bool = True
    think: bool | None = None
    thinking_budget: int | None = None
    constrains_answer: bool = False
    continues: bool = False  # The last message is the start of the reply.
    date: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # The template gets these too.
    loaded_tools: Sequence[Tool] = ()  # They may be called too, and the messages describe them.


class _TemplateError(JModelsError):
    """The template itself fails on these messages, and always will."""


class _RefusalError(_TemplateError):
    """The template called `raise_exception`."""


class ChatFormat:
    """A model's chat template. It is compiled on first use, so that a broken one does not stand in
    the way of a raw prompt. It sees `date` as today, unless a call gives another date.
    A `template` replaces the file's."""

    def __init__(
        self,
        metadata: Metadata,
        tokenizer: Tokenizer,
        context: Context,
        date: str | None = None,
        template: str | None = None,
        lay_out: LayOut | None = None,
    ) -> None:
        self._lay_out = lay_out
        self._source = template or metadata.text("tokenizer.chat_template", "")
        self._system = metadata.text("general.system_message", "")
        self._tokenizer = tokenizer
        self._context = context
        self._date = date
        self._sandbox = Sandbox("templates")
        self._preambles = deque[tuple[bytes, Preamble | None]](maxlen=16)
        self._family = family_of(self._source)
        style = thinking_of(self._source)
        self._style = style or USUAL_THINKING
        self.can_think = style is not None

    def close(self) -> None:
        self._sandbox.close()

    @property
    def available(self) -> bool:
        return bool(self._source)

    @property
    def has_own_tools(self) -> bool:
        return self._form is not GENERIC

    def encode(self, chat: Chat, must_fit: bool = True) -> Prompt:
        """Encodes the conversation so far, and the opening of the assistant's turn."""
        text, syntax, pictures = self._render(chat)
        size = self._context.size if must_fit else None
        tokens, placed = self.encode_text(text, pictures, size)
        preamble = self._preamble(chat) if must_fit else None
        return Prompt(tokens, syntax, preamble.ends_within(tokens) if preamble else (), placed)

    def encode_text(
        self, text: str, pictures: Sequence[Picture], ctx_size: int | None
    ) -> tuple[list[int], tuple[Placed, ...]]:
        """Encodes a rendered text, in which each of the pictures has a mark."""
        if not pictures:
            return self._tokenizer.encode_rendered(text, ctx_size), ()
        assert self._lay_out
        return encode_marked(text, list(map(self._lay_out, pictures)), self._tokenizer, ctx_size)

    def render(self, chat: Chat) -> tuple[str, Syntax]:
        """Returns the prompt's text, in which the special tokens in the messages are escaped, and
        each picture is a mark."""
        return self._render(chat)[:2]

    def _render(self, chat: Chat) -> tuple[str, Syntax, list[Picture]]:
        pictures: list[Picture] = []
        messages, tools = self._checked(chat, pictures)
        # A reply that follows a schema cannot open its thinking itself, so it thinks only if asked.
        think = bool(chat.think) if chat.constrains_answer else chat.think
        is_constrained = chat.constrains_answer or bool(tools and tools.needs_grammar)
        style = self._style
        thought = ""
        said = ""
        if chat.continues:
            thought, said = self._begun_reply(messages.pop(), messages)
            if said and (chat.constrains_answer or (tools and tools.must_call)):
                raise JModelsError("a reply that has begun cannot be held to a schema or a call")
            think = bool(thought) if thought or said else think
        variables = {**chat.variables, **({} if think is None else {style.switch: think})}
        variables = self._protected(variables, hides_marks=True)
        listed = self._protected(chat.tools, hides_marks=True) if tools and chat.tools else None
        text = self._render_fitted(messages, listed, variables, chat.date)

        is_open = text.rstrip().endswith(style.opening)
        if style.envelope and think is not False:  # The model always thinks.
            think = True
        if is_open and think is False:  # Some templates have no switch for thinking.
            text = f"{text}\n{style.closer}\n\n"
            is_open = False
        elif not is_open and (thought or (self.can_think and think and is_constrained)):
            text = f"{text}{style.opening}{style.edge}"
            is_open = True
        elif style.envelope and not think and tools and not said:
            text += style.opening + style.closer + style.padding
        if thought and said:
            thought = f"{thought.strip()}{style.edge}{style.closer}{style.padding}"
            is_open = False
        is_answering = bool(style.answer_opener and (said or not (think or tools)))
        text += thought + (style.answer_opener if is_answering else "") + said
        ids = [call.get("id") for message in messages for call in message.get("tool_calls", ())]
        is_closed = text.rstrip().endswith(style.closer)
        syntax = Syntax(
            strips_space=self._tokenizer.adds_space and not (thought or said),
            thinking=style,
            starts_thinking=is_open,
            tools=tools,
            may_think=self.can_think and think is None and not is_closed,
            thinking_budget=chat.thinking_budget,
            continues=bool(thought or said) or is_answering,
            ends=self._turn_ends,
            salt=hashlib.sha256(ascii([text, ids]).encode()).hexdigest() if tools else "",
        )
        return text, syntax, pictures

    def _preamble(self, chat: Chat) -> Preamble | None:
        system = list(takewhile(lambda m: m["role"] in reshaping.SYSTEM_ROLES, chat.messages))
        if _characters([system, chat.tools]) < LEAST_CHARACTERS:
            return None
        if any(isinstance(checked_message(message)["content"], list) for message in system):
            return None  # It has a picture.
        start = replace(chat, messages=system, continues=False)

        def render(said: str, changed: str) -> str:
            messages = [_SYSTEM] if changed == "system" and system else system
            trial = replace(start, messages=[*messages, {"role": "user", "content": said}])
            if changed == "tools":
                trial = replace(trial, tool_choice="none")
            return self.render(trial)[0]

        key = hashlib.sha256(ascii([start, datetime.date.today()]).encode()).digest()
        known = dict(self._preambles.copy())
        if key not in known:
            known[key] = None
            with suppress(_TemplateError):
                known[key] = Preamble.of(render, self._tokenizer)
            self._preambles.append((key, known[key]))
        return known[key]

    def _checked(self, chat: Chat, pictures: list[Picture]) -> tuple[list[Message], Tools | None]:
        """Adds the messages' pictures to the list, and marks their places."""
        if not self.available:
            raise JModelsError("the model has no chat template; give it a plain prompt")
        if not isinstance(chat.messages, list | tuple) or not chat.messages:
            raise JModelsError("messages must be a list with at least one message")
        if not isinstance(chat.tools, list | tuple | None):
            raise JModelsError("tools must be a list")
        messages = reshaping.with_default_system(
            list(map(checked_message, chat.messages)), self._system
        )
        characters = _characters([messages, chat.tools, chat.loaded_tools, chat.variables])
        longest = self._tokenizer.vocabulary.longest
        if characters > max(ALWAYS_RENDERED, longest * self._context.size):
            raise too_long(f"at least {characters // longest}", self._context.size)
        tools = None
        if chat.tool_choice != "none" and (chat.tools or chat.loaded_tools or chat.tool_choice):
            offered = well_formed_within([*(chat.tools or ()), *chat.loaded_tools])
            choice = well_formed_within(chat.tool_choice)
            tools = Tools.of(self._form, offered, choice, chat.parallel_calls)
        protected = [self._protected_message(message, pictures) for message in messages]
        return protected, tools if tools and tools.schemas else None

    def _begun_reply(self, last: Message, earlier: list[Message]) -> tuple[str, str]:
        """Returns the thinking and the answer of a message that the model is to go on with."""
        if last["role"] != "assistant" or "tool_calls" in last or not earlier:
            raise JModelsError(
                "only an assistant's message that follows others and has no calls can be continued"
            )
        thought = last.get("reasoning_content") or ""
        said = last["content"]
        if not thought and said.lstrip().startswith(self._style.opening):
            thought, _, said = said.partition(self._style.opening)[2].partition(self._style.closer)
            thought = thought.lstrip() or "\n"
            said = said.lstrip()
        return str(thought), said

    def _render_fitted(
        self, messages: list[Message], tools: Any, variables: dict[str, Any], date: str | None
    ) -> str:
        """Renders a conversation, after doing for the template whatever it cannot do."""
        messages = reshaping.with_one_leading_system(messages)
        has_calls = any("tool_calls" in m or m["role"] == "tool" for m in messages)
        if tools and self._form is GENERIC:
            messages = reshaping.with_tools_listed(messages, tools)
            tools = None
        if has_calls and not self._writes_calls:
            messages = reshaping.with_calls_written(messages, self._form)
        elif has_calls and self._form.is_single:
            messages = reshaping.with_single_calls(messages)
        messages = self._family.fitted_messages(messages)
        tools = tools and self._family.fitted_tools(tools)
        variables = self._family.fitted_variables(variables)
        if messages[0]["role"] == "system" and not self._takes_system:
            messages = reshaping.with_system_as_user(messages, 0)
        if any(m["role"] == "system" for m in messages[1:]) and not self._takes_later_system:
            messages = reshaping.with_system_as_user(messages, 1)
        try:
            text = self._run_marked(messages, tools, variables, date)
        except _RefusalError as refusal:
            try:
                text = self._run_marked(reshaping.alternating(messages), tools, variables, date)
            except _RefusalError:
                raise refusal from None
        return self._family.mended_after_calls(text) if has_calls else text

    def _run_marked(
        self, messages: Sequence[Message], tools: Any, given: dict[str, Any], date: str | None
    ) -> str:
        """A template that knows of pictures gets a user's as parts, since it may space or order
        them in its own way. Anywhere else, a mark passes through as text."""
        marks: list[str] = []
        parted: list[Message] = []
        for message in messages:
            is_users = message["role"] == "user"
            found = [match[0] for match in MARK.finditer(message["content"] if is_users else "")]
            parted.append(
                {**message, "content": as_parts(message["content"])} if found else message
            )
            marks += found
        if marks and self._placeholder:
            pieces = self._run(parted, tools, given, date).split(self._placeholder)
            if len(pieces) == len(marks) + 1:
                return "".join(map(str.__add__, pieces, [*marks, ""]))
        return self._run(messages, tools, given, date)

    def _run(
        self, messages: Sequence[Message], tools: Any, given: dict[str, Any], date: str | None
    ) -> str:
        variables = {
            "documents": None,
            **given,
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": True,
            "bos_token": self._tokenizer.vocabulary.spelling(self._tokenizer.bos),
            "eos_token": self._tokenizer.vocabulary.spelling(self._tokenizer.eos),
        }
        try:
            reply: dict[str, str] = self._sandbox.run(self._source, variables, date or self._date)
        except WorkerError as error:
            raise OutOfMemoryError(f"the chat template's process failed ({error})") from None
        except SandboxError as error:
            kind = _TemplateError if isinstance(error, TaskError) else JModelsError
            raise kind(
                f"the model's chat template failed ({error}); --raw runs without it"
            ) from None
        if "refusal" in reply:
            raise _RefusalError(
                f"the model's chat template refuses these messages: {reply['refusal']!r}"
            )
        return reply["text"]

    def _probe(self, *messages: Message, tools: Any = None) -> str:
        """Returns what the template makes of some messages, or nothing if it will not have them.
        What follows from this is cached, so a failure that may pass is raised."""
        with suppress(_TemplateError):
            return self._run(messages, tools, {}, "2000-01-01")
        return ""

    def _shows(self, *messages: Message) -> bool:
        text = self._probe(*messages)
        return all(message["content"] in text for message in messages)

    @cached_property
    def _placeholder(self) -> str:
        """The special tokens that the template writes for a picture, if it knows of pictures."""
        before = _USER["content"]
        after = _LATER_USER["content"]
        text = self._probe({"role": "user", "content": as_parts(before + mark(0) + after)})
        between = text.partition(before)[2].rpartition(after)[0].strip()
        return between if re.fullmatch(r"[<\[]\S+[>\]]", between) else ""

    @cached_property
    def _takes_system(self) -> bool:
        return self._shows(_SYSTEM, _USER) or not self._shows(_USER)

    @cached_property
    def _takes_later_system(self) -> bool:
        return self._shows(_SYSTEM, _USER, _ASSISTANT, _LATER_SYSTEM, _LATER_USER)

    @cached_property
    def _form(self) -> Form:
        """Some templates know of a form, and yet never show the model its tools."""
        form = form_of(self._source)
        if form is not GENERIC:
            with_tools = self._probe(_USER, tools=[{"type": "function", "function": _FUNCTION}])
            if with_tools and with_tools == self._probe(_USER):
                return GENERIC
        return form

    @cached_property
    def _writes_calls(self) -> bool:
        return self._form is not GENERIC and "tool_calls" in self._source

    @cached_property
    def _turn_ends(self) -> frozenset[int]:
        """A file may not declare the token with which its template ends the assistant's turn."""
        if self._style.envelope:  # That token may end only a message.
            return frozenset()
        text = self._probe(_USER, _ASSISTANT, _LATER_USER).partition(_ASSISTANT["content"])[2]
        for specials in self._tokenizer.control, self._marks:
            if isinstance(first := next(specials.split(text.lstrip()), None), int):
                return frozenset([first])
        return frozenset()

    @cached_property
    def _marks(self) -> SpecialTokens:
        """Finds the user-defined tokens that give a prompt its structure. Others, such as Gemma's
        runs of spaces and HTML tags, are how the model reads ordinary text."""
        own = Syntax(thinking=self._style).marks() | {t.encode() for f in FORMS for t in f.tokens}

        def is_mark(spelling: str) -> bool:
            is_used = spelling in self._source or spelling.encode() in own or "|" in spelling
            return is_used and spelling[:1] in "<[" and len(spelling) > 2

        return self._tokenizer.user_defined(is_mark)

    def _protected_message(self, message: Message, pictures: list[Picture]) -> Message:
        """The system and the assistant may use marks such as `<think>` in what they say."""
        may_use_marks = message["role"] in ("system", "assistant")

        def marked(part: str | Picture) -> str:
            if isinstance(part, str):
                return str(self._protected(part, hides_marks=not may_use_marks))
            pictures.append(part)
            check_count(len(pictures))
            return mark(len(pictures) - 1)

        def protected(key: str, value: Any) -> Any:
            if key == "content" and isinstance(value, list):
                return "".join(map(marked, value))
            return self._protected(value, hides_marks=not may_use_marks or key == "tool_calls")

        return {
            self._protected_key(key, hides_marks=True): protected(key, value)
            for key, value in message.items()
        }

    def _protected_key(self, key: object, hides_marks: bool) -> Any:
        return key if key in _KNOWN_KEYS else self._protected(str(key), hides_marks)

    def _protected(self, value: object, hides_marks: bool) -> Any:
        """Returns a value in JSON's types, with no text that could become a control token."""
        if isinstance(value, Mapping):
            return {
                self._protected_key(key, hides_marks): self._protected(item, hides_marks)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._protected(item, hides_marks) for item in value]
        if isinstance(value, int | float | None):
            return value
        text = self._tokenizer.protect(well_formed(str(value)))
        return self._marks.escape(text) if hides_marks else text


def _characters(value: object, depth: int = 0) -> int:
    """Counts the characters within a value, and one for each other item."""
    if depth > MAX_DEPTH:
        raise JModelsError(f"a message or a tool is nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return 1 + sum(_characters(item, depth + 1) for item in value)
    return len(value) if isinstance(value, str) else 1
