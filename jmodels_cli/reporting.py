"""Notices and progress bars. Both go to stderr, and the logger's level silences both."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from jmodels_cli.errors import one_line


def _as_one_line(record: logging.LogRecord) -> bool:
    record.msg = one_line(record.getMessage())
    record.args = ()
    return True


log = logging.getLogger("jmodels")
log.addFilter(_as_one_line)


class _Notices(logging.Handler):
    """Shows each notice once, because some commands load the same model several times."""

    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show
        self._shown = set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            self._show(message)


def show_notices(show: Callable[[str], None]) -> None:
    log.handlers = [_Notices(show)]
    log.setLevel(logging.WARNING)


def log_line(text: str) -> None:
    """Adds a line to a server's log. A server goes on though its terminal has gone."""
    with suppress(OSError):
        sys.stderr.write(f"{time.strftime('%F %T')} {one_line(text)}\n")
        sys.stderr.flush()


def shows_progress() -> bool:
    """The threads of a server or a batch job show none, since their bars would collide."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and sys.stderr.isatty() and log.isEnabledFor(logging.WARNING)


@contextmanager
def progress(label: str, total: int | None, unit: str) -> Iterator[Callable[[float], object]]:
    """Yields a function that advances a bar, which appears only if the work takes a while."""
    if not shows_progress():
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit=unit, unit_scale=True, delay=0.7, leave=False) as bar:
        yield bar.update
