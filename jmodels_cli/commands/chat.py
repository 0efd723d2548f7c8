"""The `chat` command: what a person types, the messages so far, and the slash commands."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jmodels_cli.commands.helpers import options as generating
from jmodels_cli.commands.helpers.options import compute_options, date_option
from jmodels_cli.commands.helpers.terminal import ReplyPrinter, read_text, show_ending
from jmodels_cli.errors import JModelsError
from jmodels_cli.system.files import cache_folder, replacing

if TYPE_CHECKING:
    from jmodels_cli.chat.messages import Message
    from jmodels_cli.model import Model

RETRY_TEMPERATURE = 0.7
# A path such as /etc/hosts, or a pasted comment, is a message.
COMMAND = re.compile(r"/([a-z]+)(?:\s+(.*))?", re.DOTALL)
TAKE_NO_TEXT = "retry", "clear", "help", "bye"
HELP = f"""\
/system [TEXT]   Set the system message, or remove it
/think on|off    Switch thinking on or off, if the model can think
/retry           Answer the last message again, at --temp or else at {RETRY_TEMPERATURE}
/clear           Forget everything but the system message
/save PATH       Write the conversation as JSON, in OpenAI's message form
/load PATH       Continue a conversation that was saved
/help            Show this list
/bye             Leave, as Ctrl-D does
Alt-Enter starts a new line, and Ctrl-C stops a reply."""


@click.command()
@click.argument("model")
@generating.generation_options
@date_option
@compute_options()
def chat(model: str, system: str | None, think: bool | None, quiet: bool, **options: Any) -> None:
    """Hold a conversation in the terminal.

    Type /help for the commands. Ctrl-C stops a reply, and Ctrl-D leaves. If stdin is a pipe, each
    line is one message. At a terminal, --recommended is always on.

    \b
    Example:
      jmodels chat HuggingFaceTB/SmolLM2-135M-Instruct --system "Be brief."
    """
    options["recommended"] = options["recommended"] or sys.stdin.isatty()
    loaded, generation = generating.load(model, quiet, options)

    from jmodels_cli.model import Model

    with Model(loaded) as opened:
        if not opened.has_chat_template:
            raise JModelsError("the model has no chat template; `jmodels run` continues a prompt")
        if generation["json_schema"] is not None:
            # A bad schema is refused before the user has typed anything.
            opened.generate([0], **generation).close()
        chosen = {**generation, "think": think}
        conversation = Conversation(opened, loaded.context.size, system, chosen, quiet)
        for entry in _entries():
            if entry.strip() == "/bye":
                break
            try:
                conversation.take(entry)
            except JModelsError as error:
                click.echo(f"Error: {error}", err=True)
            except KeyboardInterrupt:  # It came before the reply began.
                click.echo(err=True)


class Conversation:
    def __init__(
        self,
        model: "Model",
        ctx_size: int,
        system: str | None,
        options: dict[str, Any],
        quiet: bool,
    ) -> None:
        self._model, self._options, self._quiet = model, options, quiet
        self._messages: list[Message] = []
        self._ctx_size, self._retries = ctx_size, 0
        self._set_system(system or "")

    def take(self, entry: str) -> None:
        """Obeys a command or answers a message. After a failure, the messages are as before."""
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
            if command[1] in TAKE_NO_TEXT and command[2]:
                raise JModelsError(f"/{command[1]} takes no text; type it on a line of its own")
            if command[1] not in commands:
                raise JModelsError(f"there is no command /{command[1]}; /help lists them")
            commands[command[1]](command[2] or "")
        elif entry.strip():
            self._answer([*self._messages, {"role": "user", "content": entry}], self._options)

    def _answer(self, messages: list["Message"], options: dict[str, Any]) -> None:
        printer = ReplyPrinter(self._quiet)
        with self._model.chat(messages, **options) as stream:
            try:
                for part in stream.with_reasoning():
                    printer.show(part)
            except KeyboardInterrupt:
                stream.close()
            printer.finish()
            result = stream.result()
        self._messages = [*messages, result.message]
        click.echo()
        show_ending(result, options["max_tokens"], self._ctx_size, self._quiet)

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
        if path.is_file() and path.stat().st_size:
            try:
                _read_messages(path, in_request=False)
            except JModelsError:
                raise JModelsError(
                    f"{path} exists and is not a saved conversation; choose another name"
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
        path = Path(name.strip("\"'")).expanduser().resolve()
        path.exists()
    except (OSError, RuntimeError, ValueError) as error:
        raise JModelsError(f"cannot use {name!r} as a file's name: {error}") from None
    return path


def _read_messages(path: Path, in_request: bool = True) -> list["Message"]:
    """Reads a JSON list of messages. With `in_request`, they may also be under a key `messages`."""
    from jmodels_cli.chat.messages import checked_message

    try:
        saved = json.loads(read_text(str(path)))
    except (ValueError, RecursionError) as error:
        raise JModelsError(f"{path} is not valid JSON: {error}") from None
    messages = saved.get("messages") if in_request and isinstance(saved, dict) else saved
    if not isinstance(messages, list):
        raise JModelsError(f"{path} must hold a list of messages")
    for message in messages:
        checked_message(message)
    return messages


def _entries() -> Iterator[str]:
    """Yields each line of a pipe, or each entry at a terminal, where a paste is one entry."""
    if not sys.stdin.isatty():
        with click.open_file("-", encoding="utf-8-sig", errors="surrogateescape") as lines:
            yield from (line.rstrip("\n") for line in lines)
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

    keys, history = KeyBindings(), _history_file()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    session = PromptSession[str](
        ">>> ", history=FileHistory(history) if history else None, key_bindings=keys
    )
    click.secho("/help lists the commands.", dim=True, err=True)
    with suppress(EOFError):
        while True:
            try:
                entry = session.prompt()
            except KeyboardInterrupt:
                continue
            yield entry


def _history_file() -> Path | None:
    """Returns None if the history cannot be written, or if a file of the user's has its name."""
    path = cache_folder() / "chat_history"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)
        with path.open("r+b") as file:
            if file.read(3) in (b"", b"\n# "):  # prompt_toolkit starts each entry this way.
                return path
    return None
