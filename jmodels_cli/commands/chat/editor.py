"""The line editor of `chat`, with its history and Tab completion."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from jmodels_cli.commands.chat.conversation import COMMANDS, SETTABLE, is_unclosed
from jmodels_cli.errors import well_formed
from jmodels_cli.store.cache_folder import cache_folder


def typed_entries() -> Iterator[str]:
    """Yields each entry until Ctrl-D. A paste is one entry, however many lines it has."""
    keys = KeyBindings()
    history = _history_file()

    @keys.add("escape", "enter")
    @keys.add("enter", filter=Condition(lambda: is_unclosed(get_app().current_buffer.text)))
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    session = PromptSession[str](
        ">>> ",
        history=_History(history) if history else None,
        key_bindings=keys,
        completer=_Completer(),
        complete_style=CompleteStyle.READLINE_LIKE,
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
    )
    click.secho("/help lists the commands.", dim=True, err=True)
    with suppress(EOFError):
        while True:
            try:
                entry = session.prompt()
            except KeyboardInterrupt:
                continue
            yield entry


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        """A console may give an emoji as two surrogates, which UTF-8 cannot hold."""
        Path(os.fsdecode(self.filename)).touch(0o600)  # It may have been removed meanwhile.
        super().store_string(well_formed(string))


class _Completer(Completer):
    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        command, space, typed = document.text_before_cursor.partition(" ")
        if not space:
            typed = command
            words = [f"/{name}" for name in COMMANDS] if command else []
        elif command in ("/file", "/image", "/save", "/save!", "/load"):
            paths = PathCompleter(expanduser=True).get_completions(Document(typed), event)
            return (
                Completion(f"{p.text}/" if p.display_text.endswith("/") else p.text, 0, p.display)
                for p in paths
            )
        else:
            words = {"/set": [*SETTABLE], "/think": ["on", "off"]}.get(command, [])
        return (Completion(word, -len(typed)) for word in words if word.startswith(typed))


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
