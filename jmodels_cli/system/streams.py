"""Stdin, stdout and stderr, as pipes and as terminals."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

if sys.platform == "win32":
    from jmodels_cli.system import windows
else:
    import fcntl
    import termios


def stdin_has_unread_bytes() -> bool:
    """Says whether a pipe or a file on stdin holds bytes now. It neither waits nor takes any."""
    with suppress(OSError):  # /dev/null and a closed stdin refuse the question.
        if sys.platform == "win32":
            return windows.unread_stdin_bytes() > 0
        unread = fcntl.ioctl(0, termios.FIONREAD, bytes(4))
        return not os.isatty(0) and int.from_bytes(unread, sys.byteorder, signed=True) > 0
    return False


def is_terminal(stream: IO[Any] | None) -> bool:
    """Windows calls NUL a terminal too."""
    if stream is None or not stream.isatty():
        return False
    if sys.platform == "win32":
        return windows.is_console(stream.fileno())
    return True


def write_utf8_to_pipes() -> None:
    """Windows would give pipes and files a code page and CRLF."""
    if sys.platform != "win32":
        return
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper) and not is_terminal(stream):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")


@contextmanager
def without_echo() -> Iterator[None]:
    """Keys that are typed ahead wait unseen, as they always do on Windows. Ctrl-C still works."""
    if sys.platform == "win32" or not is_terminal(sys.stdin):
        yield
        return
    local_modes = 3
    before = termios.tcgetattr(0)
    silent = before.copy()
    silent[local_modes] &= ~termios.ECHO
    try:
        termios.tcsetattr(0, termios.TCSANOW, silent)
        yield
    finally:
        termios.tcsetattr(0, termios.TCSANOW, before)
