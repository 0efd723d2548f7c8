"""The messages of a `chat` so far, and the slash commands that change them."""

import json
import os
import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jmodels_cli.chat.messages import (
    SYSTEM_ROLES,
    Message,
    checked_message,
    text_part,
    turn_starts,
    with_default_system,
    without_turns,
)
from jmodels_cli.commands.helpers.options import NEED_TEMP, number_type
from jmodels_cli.commands.helpers.terminal import ReplyPrinter, show_ending
from jmodels_cli.errors import JModelsError, did_you_mean, one_line
from jmodels_cli.files.pictures import Picture, is_picture_file
from jmodels_cli.generation.result import Result
from jmodels_cli.model import Model
from jmodels_cli.options import NUMBERS, OTHER_RUNNERS_NAMES, Options, checked
from jmodels_cli.system.files import replacing
from jmodels_cli.system.streams import is_terminal, without_echo
from jmodels_cli.system.text import parse_json, read_file
from jmodels_cli.tokenizer import ContextError

if TYPE_CHECKING:
    from jmodels_cli.commands.chat.markdown import MarkdownPrinter

RETRY_TEMPERATURE = 0.7
# A path such as /etc/hosts, or a pasted comment, is a message.
COMMAND = re.compile(r"/([a-z]+!?|\?)(?:\s+(.*))?", re.DOTALL)
QUOTES = '"""'
OPENS_QUOTES = re.compile(rf"\s*((?:/system +|/set +system +)?){QUOTES}")
PATH_AND_TEXT = re.compile(r"""("[^"]+"|'[^']+'|\S+)\s+(.+)""", re.DOTALL)
COMMANDS = {
    "system": ("[TEXT]", "Set the system message, or remove it"),
    "file": ("PATH", "Send a text file with your next message"),
    "image": ("PATH [TEXT]", "Send a picture with this text, or with your next message"),
    "set": ("[NAME [VALUE]]", "Show the options, set one as in /set temp 0.8, or reset it"),
    "think": ("on|off", "Switch thinking on or off, if the model can think"),
    "retry": ("", f"Answer the last message again, at --temp or else at {RETRY_TEMPERATURE}"),
    "undo": ("", "Take back the last message and its reply, or the last /file or /image"),
    "clear": ("", "Forget everything but the system message"),
    "save": ("PATH", "Write the conversation as JSON, in OpenAI's message form"),
    "save!": ("PATH", "Save it even in place of a file that holds something else"),
    "load": ("PATH", "Continue a conversation that was saved"),
    "help": ("", "Show this list"),
    "exit": ("", "Leave, as /bye and Ctrl-D do"),
}
SYNONYMS = {"bye": "exit", "quit": "exit", "?": "help"}
SETTABLE = [name for name in NUMBERS if name in Options.__optional_keys__ - {"logprobs"}]
# A reply gets this share of the context, unless --max-tokens is less.
REPLY_SHARE = 1 / 4
# After a drop the whole prompt is computed again, so it makes room for several turns.
REFILL_SHARE = 3 / 4


def is_unclosed(entry: str) -> bool:
    """Says whether an entry has opened a text of several lines, as in Ollama, and not closed it."""
    return OPENS_QUOTES.match(entry) is not None and entry.count(QUOTES) == 1


def whole_entries(lines: Iterator[str]) -> Iterator[str]:
    """Joins the lines between triple quotes. Code that only starts with a docstring keeps them."""
    for entry in lines:
        while is_unclosed(entry) and (line := next(lines, None)) is not None:
            entry += f"\n{line}"
        opening = OPENS_QUOTES.match(entry)
        text = entry[opening.end() :].rstrip().removesuffix(QUOTES) if opening else ""
        if opening and QUOTES not in text:
            entry = opening[1] + text.strip("\n")
        yield entry


def asks_to_leave(entry: str) -> bool:
    name = entry.strip().removeprefix("/")
    return entry.lstrip().startswith("/") and SYNONYMS.get(name, name) == "exit"


class Conversation:
    def __init__(
        self, model: Model, system: str | None, options: dict[str, Any], quiet: bool
    ) -> None:
        self._model = model
        self._quiet = quiet
        self._options = options
        self._first_options = options.copy()
        self._messages: list[Message] = []
        self._attached: list[str | Picture] = []
        self._dropped = 0  # The model no longer sees so many turns, though /save keeps them.
        self._retries = 0
        # These files hold this conversation, for as long as they have the text that is noted here.
        self._own_files: dict[Path, str] = {}
        self._set_system(system or "")

    def take(self, entry: str) -> None:
        """Obeys a command or answers a message. After a failure, the messages are as before,
        except that a reply that was cut short stays."""
        actions: dict[str, Callable[[str], None]] = {
            "system": self._set_system,
            "file": self._attach,
            "image": partial(self._attach, is_picture=True),
            "set": self._set,
            "think": self._think,
            "retry": self._retry,
            "undo": self._undo,
            "clear": self._clear,
            "save": self._save,
            "save!": self._save_over,
            "load": self._load,
            "help": _help,
        }
        if not (command := COMMAND.fullmatch(entry.strip())):
            if entry.strip():
                self._ask(entry)
            return
        if (name := SYNONYMS.get(command[1], command[1])) not in COMMANDS:
            advice = did_you_mean(f"/{name}", (f"/{known}" for known in COMMANDS))
            raise JModelsError(f"there is no command /{name}{advice or '; /help lists them'}")
        if command[2] and not COMMANDS[name][0]:
            raise JModelsError(f"/{command[1]} takes no text; type it on a line of its own")
        actions[name](command[2] or "")

    def _ask(self, text: str) -> None:
        message = _message_of([*self._attached, text])
        result = self._answer([*self._messages, message], self._options)
        self._attached = []
        show_ending(result, self._options, self._model.ctx_size, self._quiet)

    def _answer(self, messages: list[Message], options: dict[str, Any]) -> Result:
        dropped = self._turns_to_drop(messages, options["max_tokens"])
        stream = self._model.chat(without_turns(messages, dropped), **options)
        if dropped > self._dropped:
            count = dropped - self._dropped
            oldest = f"{count} oldest turns were" if count > 1 else "oldest turn was"
            self._note(f"the context is full, so the {oldest} dropped; /save still has them all")
        with stream, without_echo():
            printer = self._printer()
            try:
                for part in stream.with_reasoning():
                    printer.show(part)
            except KeyboardInterrupt:
                stream.close()
            result = stream.result()
            self._messages = [*messages, result.message]
            self._dropped = dropped
            printer.finish()
        return result

    def _printer(self) -> "ReplyPrinter | MarkdownPrinter":
        if is_terminal(sys.stdout) and self._options["json_schema"] is None:
            from jmodels_cli.commands.chat.markdown import MarkdownPrinter, can_redraw

            if can_redraw():
                return MarkdownPrinter(self._quiet)
        return ReplyPrinter(self._quiet)

    def _turns_to_drop(self, messages: list[Message], max_tokens: int) -> int:
        """The last message always stays, and the turn before it stays if it can."""
        last = len(turn_starts(messages)) - 1
        room = self._model.ctx_size - max(
            1, min(max_tokens, int(self._model.ctx_size * REPLY_SHARE))
        )
        length = cache(lambda count: self._length(without_turns(messages, count)))

        def fewest(least: int, most: int, tokens: float) -> int:
            return bisect_left(range(most), True, least, key=lambda count: length(count) <= tokens)

        already = min(self._dropped, last)
        if already == last or length(already) <= room:
            return already
        needed = fewest(already + 1, last, room)
        return fewest(needed, max(needed, last - 1), room * REFILL_SHARE)

    def _length(self, messages: list[Message]) -> int:
        try:
            return self._model.count_tokens(messages, think=self._options["think"])
        except ContextError:  # They are too long even to render.
            return sys.maxsize

    def _note(self, text: str) -> None:
        if not self._quiet:
            click.echo(f"Note: {text}", err=True)

    def _set_system(self, text: str) -> None:
        others = [message for message in self._messages if message["role"] not in SYSTEM_ROLES]
        self._messages = with_default_system(others, text)

    def _attach(self, text: str, is_picture: bool = False) -> None:
        """A message may follow the path, unless the whole is the name of a file."""
        name = text
        message = ""
        if not os.path.exists(_expanded(text)) and (split := PATH_AND_TEXT.fullmatch(text)):  # noqa: PTH110
            name, message = split.groups()
        path = _path(name)
        if is_picture or is_picture_file(path):
            attached = [*self._attached, Picture.of(path)]
        elif content := read_file(path).rstrip("\n"):
            attached = [*self._attached, content + "\n\n"]
        else:
            raise JModelsError(f"{path} is empty")
        # One that could never be sent would turn every later message into an error.
        self._model.chat([_message_of(attached)]).close()
        self._attached = attached
        if message:
            self._ask(message)
        else:
            _confirm(f"{path.name} goes with your next message")

    def _set(self, text: str) -> None:
        """It also takes Ollama's forms, such as `/set parameter temperature 1`."""
        words = text.removeprefix("parameter ").replace("=", " ", 1).split(None, 1)
        name = words[0] if words else ""
        value = words[1] if len(words) > 1 else ""
        name = name.lstrip("-").replace("-", "_")
        name = OTHER_RUNNERS_NAMES.get(name, name)
        if name == "system":
            return self._set_system(text.partition("system")[2].strip())
        if name in ("think", "nothink"):
            return self._think(value or ("on" if name == "think" else "off"))
        if name and name not in SETTABLE:
            advice = did_you_mean(name, SETTABLE) or "; /set lists what it can"
            raise JModelsError(f"/set cannot change {name}{advice}")
        if name:
            try:
                chosen = number_type(name)(value) if value else self._first_options[name]
            except click.BadParameter as error:
                raise JModelsError(f"{name}: {error.message}") from None
            self._options[name] = checked(name, chosen)
        for shown in [name] if name else SETTABLE:
            unset = {None: "random", sys.maxsize: "no limit"}
            _confirm(f"{shown} = {unset.get(self._options[shown], self._options[shown])}")
        if value and name in NEED_TEMP and not self._options["temp"]:
            self._note(f"{name} does nothing until you set temp above 0")
        return None

    def _think(self, switch: str) -> None:
        if switch not in ("on", "off"):
            raise JModelsError("say /think on or /think off")
        self._options["think"] = switch == "on"

    def _retry(self, _: str) -> None:
        if not (asked := turn_starts(self._messages)):
            raise JModelsError("there is no message to answer again")
        # The same settings would give the same reply.
        self._retries += 1
        temp = self._options["temp"] or RETRY_TEMPERATURE
        seed = self._options["seed"]
        changes = {"temp": temp, "seed": None if seed is None else seed ^ self._retries}
        result = self._answer(self._messages[: asked[-1] + 1], self._options | changes)
        show_ending(result, self._options, self._model.ctx_size, self._quiet)

    def _undo(self, _: str) -> None:
        if self._attached:
            self._attached.pop()
            _confirm("took back the last file")
            return
        if not (asked := turn_starts(self._messages)):
            raise JModelsError("there is no message to take back")
        later = [m for m in self._messages[asked[-1] :] if m["role"] in SYSTEM_ROLES]
        self._messages = self._messages[: asked[-1]] + later
        self._dropped = 0  # The turns that it pushed out may fit again.
        _confirm("took back the last message and its reply")

    def _clear(self, _: str) -> None:
        self._messages = [message for message in self._messages if message["role"] in SYSTEM_ROLES]
        self._attached = []
        self._dropped = 0
        self._own_files = {}

    def _save(self, name: str) -> None:
        path = _path(name)
        if path.is_file() and path.stat().st_size:
            if path not in self._own_files:
                raise JModelsError(f"{path} is not this conversation's file; /save! replaces it")
            if read_file(path) != self._own_files[path]:
                raise JModelsError(f"something else has changed {path}; /save! replaces it")
        self._save_over(name)

    def _save_over(self, name: str) -> None:
        path = _path(name)
        text = json.dumps(self._messages, indent=2, ensure_ascii=False) + "\n"
        with replacing(path) as temporary:
            temporary.write_text(text, "utf-8")
        self._own_files[path] = text
        _confirm(f"saved {len(self._messages)} messages")

    def _load(self, name: str) -> None:
        path = _path(name)
        text = read_file(path)
        try:
            saved = parse_json(text)
        except (ValueError, RecursionError) as error:
            raise JModelsError(f"{path} is not valid JSON: {error}") from None
        is_request = isinstance(saved, dict)
        messages = saved.get("messages") if is_request else saved
        if not isinstance(messages, list):
            raise JModelsError(f"{path} must hold a list of messages")
        for message in messages:
            checked_message(message)
        self._messages = messages
        self._dropped = 0
        # Saving would drop a request's other fields.
        self._own_files = {} if is_request else {path: text}
        _confirm(f"loaded {len(messages)} messages")


def _message_of(parts: list[str | Picture]) -> Message:
    """Pictures come first, as data URLs, so that a saved conversation holds them."""
    text = "".join(part for part in parts if isinstance(part, str))
    urls = [part.url() for part in parts if isinstance(part, Picture)]
    pictures = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [*pictures, text_part(text)] if pictures else text}


def _help(_: str) -> None:
    for name, (takes, text) in COMMANDS.items():
        click.echo(f"{f'/{name} {takes}':21}{text}", err=True)
    click.echo("Tab completes, Alt-Enter starts a new line, and Ctrl-C stops a reply.", err=True)
    click.echo(f"A message between {QUOTES} and {QUOTES} may have several lines.", err=True)


def _confirm(text: str) -> None:
    click.echo(one_line(text), err=True)


def _expanded(name: str) -> str:
    return os.path.expanduser(name.strip("\"'"))  # noqa: PTH111 (pathlib raises on an unknown ~user)


def _path(name: str) -> Path:
    if not name:
        raise JModelsError("name a file after the command")
    try:
        path = Path(name.strip("\"'")).expanduser().resolve()
        path.exists()  # This raises for a name that is too long.
    except (OSError, RuntimeError, ValueError) as error:
        raise JModelsError(f"cannot use {name!r} as a file's name: {error}") from None
    return path
