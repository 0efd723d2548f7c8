"""Reads what a person types, with line editing and a history that outlasts the process."""

import sys
from collections.abc import Iterator
from contextlib import suppress

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from jmodels_cli.files.storage import cache_folder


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
