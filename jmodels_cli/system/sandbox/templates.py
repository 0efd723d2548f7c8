"""Chat templates, in Jinja's own sandbox and with the helpers that transformers gives them."""

import json
import re
from datetime import datetime, timezone
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# What a template may write grows with what it is given.
BASE_CHARACTERS, CHARACTERS_PER_CHARACTER = 1 << 18, 16


class _RefusalError(Exception):
    """The template's own word on the messages."""


def run(source: str, variables: dict[str, Any], date: str | None) -> dict[str, str]:
    """The `text`, or else the template's `refusal`."""
    most = BASE_CHARACTERS + CHARACTERS_PER_CHARACTER * len(_to_json(variables))
    variables["strftime_now"] = lambda pattern: _strftime(date, pattern)
    parts, size = [], 0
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
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _strftime(date: str | None, pattern: str) -> str:
    """Formats the present time, or else midnight UTC on `date`. Names are always English, because
    this process never sets a locale."""
    if date is None:
        return datetime.now().strftime(pattern)
    midnight = datetime.fromisoformat(date).replace(tzinfo=timezone.utc)
    # The C library would take these three from the machine's zone.
    fixed = {"s": str(int(midnight.timestamp())), "z": "+0000", "Z": "UTC"}
    pattern = re.sub(r"%[-_^#+\d]*[EO]?(.)", lambda field: fixed.get(field[1], field[0]), pattern)
    return midnight.strftime(pattern)


def _refuse(reason: object) -> NoReturn:
    raise _RefusalError(reason)
