"""The other process. It answers each line of JSON with another, within the limits in that line."""

import json
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

MAX_REASON = 300


def serve(task: str) -> None:
    run = import_module(f"jmodels_cli.system.sandbox.{task}").run
    # By default the alarm ends a process wherever it is, but a parent can hand down otherwise.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin.buffer:
        (seconds, memory), arguments = json.loads(line)
        try:
            with _limited(seconds, memory):
                reply = json.dumps({"result": run(*arguments)})
        except MemoryError:
            reply = json.dumps({"failure": f"it took more than {memory >> 20} MiB"})
        except Exception as error:  # a template can raise whatever Python can
            reply = json.dumps({"failure": str(error)[:MAX_REASON]})
        print(reply, flush=True)


@contextmanager
def _limited(seconds: float, memory: int) -> Iterator[None]:
    """Only Linux can limit memory. A lower limit that is already there stays."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(OSError):
        held = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
        if soft == resource.RLIM_INFINITY or held + memory < soft:
            resource.setrlimit(resource.RLIMIT_AS, (held + memory, hard))
    signal.setitimer(signal.ITIMER_REAL, seconds)
    yield
    # After a failure the parent stops us, so the limits stay on until then.
    signal.setitimer(signal.ITIMER_REAL, 0)
    if resource.getrlimit(resource.RLIMIT_AS)[0] != soft:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
