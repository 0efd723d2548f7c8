"""Chat templates, in Jinja's sandbox and with the helpers that transformers gives them."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from types import FrameType
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jmodels_cli.errors import JModelsError

MAX_SECONDS = 5
MAX_CHARACTERS = 1 << 26


class ChatTemplate:
    def __init__(self, source: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _Generation],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        with _explained():
            self._template = environment.from_string(source)

    def render(self, **variables: object) -> str:
        parts, size = [], 0
        with _explained(), _deadline():
            for part in self._template.generate(**variables):
                parts.append(part)
                size += len(part)
                if size > MAX_CHARACTERS:
                    raise TemplateError(f"it wrote more than {MAX_CHARACTERS} characters")
        return "".join(parts)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise JModelsError(f"the model's chat template refuses these messages: {reason!r}")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except JModelsError:
        raise
    except Exception as error:  # a template can raise whatever Python can
        raise JModelsError(
            f"the model's chat template failed ({str(error)!r}); --raw runs without it"
        ) from error


@contextmanager
def _deadline() -> Iterator[None]:
    """A template compiles to Python, so tracing can stop it, on any thread."""
    end = time.monotonic() + MAX_SECONDS

    def check(frame: FrameType, event: str, argument: object) -> Any:
        if time.monotonic() > end:
            raise TemplateError(f"it ran for more than {MAX_SECONDS} seconds")
        return check

    previous = sys.gettrace()
    sys.settrace(check)
    try:
        yield
    finally:
        sys.settrace(previous)
