"""The loop of `chat`: what a person types, the messages, and the slash commands."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from jmodels_cli.chat.templates import Message, checked_message
from jmodels_cli.commands.helpers.terminal import read_text, show_ending, show_reply
from jmodels_cli.errors import JModelsError
from jmodels_cli.model import Model
from jmodels_cli.system.files import cache_folder, replacing

RETRY_TEMPERATURE = 0.7
# A path such as /etc/hosts, or a pasted comment, is a message.
COMMAND = re.compile(r"/([a-z]+)(?:\s+(.*))?", re.DOTALL)
HELP = f"""\
/system [TEXT]   Set the system message, or remove it
/think on|off    Switch thinking, if the model can
/retry           Answer the last message again, with --temp or else {RETRY_TEMPERATURE}
/clear           Forget all but the system message
/save PATH       Write the conversation as JSON, in OpenAI's message form
/load PATH       Go on from such a file
/help            Show this
/bye             Leave, as Ctrl-D does
Alt-Enter starts a new line, and Ctrl-C stops a reply."""


class Conversation:
    def __init__(
        self, model: Model, system: str | None, options: dict[str, Any], quiet: bool
    ) -> None:
        self._model, self._options, self._quiet = model, options, quiet
        self._messages: list[Message] = []
        self._retries = 0
        self._set_system(system or "")

    def take(self, entry: str) -> None:
        """If it fails, the conversation stays as it was."""
        commands: dict[str, Callable[[str], None]] = {
            "system": self._set_system,
            "think": self._think,
            "retry": self._retry,
            "clear": self._clear,
            "save": self._save,
            "load": self._load,
            "help": lambda _: click.echo(HELP, err=True),
        }
        if command := COMMAND.fullmatch(entry.strip()):
            if command[1] not in commands:
                raise JModelsError(f"there is no command /{command[1]}; /help lists them")
            commands[command[1]](command[2] or "")
        elif entry.strip():
            self._answer([*self._messages, {"role": "user", "content": entry}], self._options)

    def _answer(self, messages: list[Message], options: dict[str, Any]) -> None:
        with self._model.chat(messages, **options) as stream:
            try:
                show_reply(stream.with_reasoning(), self._quiet)
            except KeyboardInterrupt:
                stream.close()
            result = stream.result()
        self._messages = [*messages, result.message]
        click.echo()
        show_ending(result, options["max_tokens"], self._quiet)

    def _set_system(self, text: str) -> None:
        others = [message for message in self._messages if message["role"] != "system"]
        self._messages = [{"role": "system", "content": text}] * bool(text) + others

    def _think(self, switch: str) -> None:
        if switch not in ("on", "off"):
            raise JModelsError("say /think on or /think off")
        self._options["think"] = switch == "on"

    def _retry(self, _: str) -> None:
        asked = [index for index, message in enumerate(self._messages) if message["role"] == "user"]
        if not asked:
            raise JModelsError("there is no message to answer again")
        # The same settings would give the same reply.
        self._retries += 1
        temp, seed = self._options["temp"] or RETRY_TEMPERATURE, self._options["seed"]
        changes = {"temp": temp, "seed": None if seed is None else seed ^ self._retries}
        self._answer(self._messages[: asked[-1] + 1], self._options | changes)

    def _clear(self, _: str) -> None:
        self._messages = [message for message in self._messages if message["role"] == "system"]

    def _save(self, name: str) -> None:
        path = _path(name)
        if path.exists() and path.stat().st_size:
            try:
                _read_messages(path)
            except JModelsError:
                raise JModelsError(
                    f"{path} exists and is no conversation; choose another name"
                ) from None
        with replacing(path) as temporary:
            temporary.write_text(
                json.dumps(self._messages, indent=2, ensure_ascii=False) + "\n", "utf-8"
            )
        click.echo(f"saved {len(self._messages)} messages", err=True)

    def _load(self, name: str) -> None:
        self._messages = _read_messages(_path(name))
        click.echo(f"loaded {len(self._messages)} messages", err=True)


def _path(name: str) -> Path:
    if not name:
        raise JModelsError("name a file, as in /save chat.json")
    try:
        path = Path(name.strip("\"'")).expanduser().absolute()
        path.exists()
    except (OSError, RuntimeError) as error:
        raise JModelsError(f"cannot use {name!r} as a file's name: {error}") from None
    return path


def _read_messages(path: Path) -> list[Message]:
    """A list of messages, or a request that has one under `messages`."""
    try:
        saved = json.loads(read_text(str(path)))
    except (ValueError, RecursionError) as error:
        raise JModelsError(f"{path} is not valid JSON: {error}") from None
    messages = saved.get("messages") if isinstance(saved, dict) else saved
    if not isinstance(messages, list):
        raise JModelsError(f"{path} must hold a list of messages")
    for message in messages:
        checked_message(message)
    return messages


def entries() -> Iterator[str]:
    """Until Ctrl-D. A paste is one entry however many lines it has. From a pipe, each line is."""
    if not sys.stdin.isatty():
        with click.open_file("-", encoding="utf-8-sig", errors="surrogateescape") as lines:
            yield from (line.rstrip("\n") for line in lines)
        return
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    session = PromptSession[str](">>> ", history=_history(), key_bindings=keys)
    click.secho("/help lists the commands.", dim=True, err=True)
    with suppress(EOFError):
        while True:
            try:
                entry = session.prompt()
            except KeyboardInterrupt:
                continue
            yield entry


def _history() -> History:
    path = cache_folder() / "chat_history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
