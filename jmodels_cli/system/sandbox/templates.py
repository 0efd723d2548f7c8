"""Chat templates, in Jinja's own sandbox and with the helpers that transformers gives them."""

import json
from datetime import datetime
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


def run(source: str, variables: dict[str, Any]) -> dict[str, str]:
    """The `text`, or else the template's `refusal`."""
    most = BASE_CHARACTERS + CHARACTERS_PER_CHARACTER * len(_to_json(variables))
    parts, size = [], 0
    try:
        for part in _compile(source).generate(**variables):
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
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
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


def _refuse(reason: object) -> NoReturn:
    raise _RefusalError(reason)
