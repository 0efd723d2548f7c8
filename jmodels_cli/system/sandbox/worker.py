"""The sandbox's process, which renders chat templates and tries out grammars.

Each line on stdin is JSON that gives limits and arguments, and each line on stdout is its answer.
A prompt waits for this process to start, so it imports little.
"""

import faulthandler
import json
import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

if sys.platform == "win32":
    from jmodels_cli.system.windows import Job
else:
    import resource

MAX_REASON = 300
# What a template may write grows with what it is given.
BASE_CHARACTERS = 1 << 18
CHARACTERS_PER_CHARACTER = 16
# This holds about 300 levels of schema. glibc's smallest default for a thread's stack is 2 MiB.
STACK_BYTES = 1536 << 10


def serve(task: str) -> None:
    tasks: dict[str, Callable[..., object]] = {
        "templates": _render,
        "schemas": _try_grammar,
        "gbnf": _as_lark,
    }
    limit_memory = _memory_limiter()
    for line in sys.stdin.buffer:
        (seconds, memory), arguments = json.loads(line)
        try:
            # This watchdog is a thread in C, so it ends even a step that holds the GIL.
            faulthandler.dump_traceback_later(seconds, exit=True)
            limit_memory(memory)
            reply = _outcome(tasks[task], arguments)
            # After a lack of memory the parent stops us, so the limits stay on until then.
            faulthandler.cancel_dump_traceback_later()
            limit_memory(None)
        except MemoryError:
            reply = _failure("limit", f"it took more than {memory >> 20} MiB")
        except Exception as error:
            reply = _failure("system", error)
        print(reply, flush=True)


def _outcome(task: Callable[..., object], arguments: list[Any]) -> str:
    try:
        return json.dumps({"result": task(*arguments)})
    except (ImportError, MemoryError, OSError, SystemError):  # The machine lacks something.
        raise
    except Exception as error:  # A template can raise whatever Python can.
        return _failure("task", error)


def _failure(cause: str, reason: object) -> str:
    return json.dumps({"cause": cause, "failure": str(reason)[:MAX_REASON]})


def _memory_limiter() -> Callable[[int | None], None]:
    """Returns a function that allows so many more bytes, or with None lifts that limit. A lower one
    that was already set stays. On macOS it does nothing."""
    if sys.platform == "win32":
        return Job().limit
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)

    def limit(more_bytes: int | None) -> None:
        with suppress(OSError):
            held = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
            most = held + (more_bytes or 0)
            is_lower = more_bytes is not None and (soft == resource.RLIM_INFINITY or most < soft)
            resource.setrlimit(resource.RLIMIT_AS, (most if is_lower else soft, hard))

    return limit


def _try_grammar(grammar: str) -> str:
    """Compiles a grammar on a small stack, and returns any error. One that this process survives is
    safe for its parent to compile, and from there on llguidance limits the work for each token."""
    from concurrent.futures import ThreadPoolExecutor

    from llguidance import LLMatcher, LLTokenizer

    def first_step() -> str:
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
        matcher.compute_bitmask()
        return matcher.get_error()

    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(first_step).result()


def _as_lark(gbnf: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    return gbnf_to_lark(gbnf)


class _RefusalError(Exception):
    """A template called `raise_exception`, because it does not accept the messages."""


def _render(source: str, variables: dict[str, Any], date: str | None) -> dict[str, str]:
    """Returns the rendered `text`, or else the template's `refusal` of the messages."""
    most = BASE_CHARACTERS + CHARACTERS_PER_CHARACTER * len(_to_json(variables))
    variables["strftime_now"] = lambda pattern: _strftime(date, pattern)
    parts = []
    size = 0
    try:
        for part in _compile(source).generate(variables):
            parts.append(part)
            if (size := size + len(part)) > most:
                raise TemplateError(f"it wrote more than {most} characters")
    except _RefusalError as error:
        return {"refusal": str(error)[:most]}
    return {"text": "".join(parts)}


@cache
def _compile(source: str) -> Template:
    """Compiles in Jinja's own sandbox, with the helpers that transformers gives a template."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    return environment.from_string(source)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's filter, which escapes HTML and sorts keys, unlike models' training data."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _strftime(date: str | None, pattern: str) -> str:
    """Formats the present time, or else midnight UTC on `date`. Names are always English, because
    this process never sets a locale."""
    now = datetime.now().astimezone()
    moment = datetime.fromisoformat(date).replace(tzinfo=timezone.utc) if date else now
    # The C library would take these three from the machine's zone.
    fixed = {"s": str(int(moment.timestamp()))} | ({"z": "+0000", "Z": "UTC"} if date else {})

    def spelled(field: re.Match[str]) -> str:
        if field[1] == "-" and field[2] in "dHIjmMS":  # Windows has no such flag.
            return str(int(moment.strftime(f"%{field[2]}")))
        return fixed.get(field[2], field[0])

    return moment.strftime(re.sub(r"%([-_^#+\d]*)[EO]?(.)", spelled, pattern))


def _refuse(reason: object) -> NoReturn:
    raise _RefusalError(reason)
