"""Runs chat templates and grammars, which are programs by strangers, in a separate process.

`10 ** 10 ** 10` is a single step of Python's, and a long chain of `$ref` overflows the stack of
llguidance's compiler. Only the operating system can stop those, by ending their process.
"""

import json
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from jmodels_cli.system import forks

MAX_SECONDS = 5
# The memory that a task may take grows with what it is given.
BASE_BYTES = 512 << 20
BYTES_PER_CHARACTER = 64

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from jmodels_cli.system.sandbox.worker import serve; serve(sys.argv[1])"
)
_early: dict[str, "_Worker"] = {}
Task = Literal["templates", "schemas", "gbnf"]


class SandboxError(Exception):
    """A task failed, or passed a limit. The message says which."""


class TaskError(SandboxError):
    """The task itself raised an error, as it would again. A limit may be passed by bad luck."""


class WorkerError(SandboxError):
    """The process could not start, lacked something from the system, or was ended."""


_ERRORS = {"task": TaskError, "limit": SandboxError, "system": WorkerError}


class Sandbox:
    """A process for one of the tasks in worker.py. It starts on first use, and again after a
    failure. Arguments and results must be of JSON's types."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.after_fork()
        forks.register(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._worker: _Worker | None = None

    def close(self) -> None:
        with self._lock:
            self._worker = None

    def run(self, *arguments: object) -> Any:
        given = json.dumps(arguments)
        limits = json.dumps([MAX_SECONDS, BASE_BYTES + BYTES_PER_CHARACTER * len(given)])
        request = f"[{limits}, {given}]\n"
        with self._lock:
            # Tasks have no effects, so one can be repeated if its process was killed.
            with suppress(WorkerError):
                return self._ask(request)
            return self._ask(request)

    def _ask(self, request: str) -> Any:
        # A worker that fails or is interrupted is not used again.
        worker = self._worker
        self._worker = None
        try:
            worker = worker or _early.pop(self._task, None) or _Worker(self._task)
            result = worker.ask(request)
            self._worker = worker
            return result
        except OSError as error:
            raise WorkerError(error) from None
        finally:
            if worker and not self._worker:
                worker.stop()


@contextmanager
def started_early(task: Task) -> Iterator[None]:
    """Starts a process for the first sandbox that needs one. It then gets ready on another core
    while this one is busy with imports."""
    with suppress(OSError):  # The sandbox will try again, and report it.
        _early[task] = _Worker(task)
    try:
        yield
    finally:
        if unused := _early.pop(task, None):
            unused.stop()


class _Worker:
    def __init__(self, task: str) -> None:
        # -S makes Python start sooner, but it must then be told where an editable install is.
        paths = [*map(str, sys.path), str(Path(__file__).parents[3])]
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-c", _START, task, *paths],
            bufsize=0,  # A forked child would write a buffer out again as it closes it.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Ctrl-C in a terminal is meant for the parent alone.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self.stop = weakref.finalize(self, _stop, self._process, os.getpid())

    def ask(self, request: str) -> Any:
        assert self._process.stdin and self._process.stdout
        start = time.monotonic()
        unsent = memoryview(request.encode())
        line = bytearray()
        while unsent:
            unsent = unsent[self._process.stdin.write(unsent) :]
        while not line.endswith(b"\n"):
            if not (piece := self._process.stdout.read(1 << 16)):
                raise _cause_of_death(self._process.wait(), time.monotonic() - start)
            line += piece
        reply = json.loads(line)
        if "failure" in reply:
            raise _ERRORS[reply["cause"]](reply["failure"])
        return reply["result"]


def _cause_of_death(status: int, seconds: float) -> SandboxError:
    if seconds >= MAX_SECONDS:
        return SandboxError(f"it ran for more than {MAX_SECONDS} seconds")
    if status not in range(256):  # It is a signal, or one of Windows' exceptions.
        return WorkerError("it is nested too deeply, or needs too much memory")
    return WorkerError(f"{sys.executable} ended with status {status}")


def _stop(process: "subprocess.Popen[bytes]", owner: int) -> None:
    for pipe in filter(None, [process.stdin, process.stdout]):
        pipe.close()
    if os.getpid() == owner:
        process.kill()
        process.wait()
