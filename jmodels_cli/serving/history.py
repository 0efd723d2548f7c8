"""What a conversation's history becomes where a model cannot take it as it is.

A client sends its whole history with each request, and its user cannot edit that. To refuse one
block would end the conversation for good.
"""

import base64
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from jmodels_cli.chat.messages import Message, text_part
from jmodels_cli.errors import JModelsError, OutOfMemoryError
from jmodels_cli.files.pictures import Picture, check_count
from jmodels_cli.serving.protocol import ApiError, Json

Part = Message | Picture
Read = Callable[[Any, str], Picture]
Refuse = Callable[[str], ApiError]

_MEDIA = {"image": "A picture", "audio": "A recording", "video": "A video"}
_SEAL = "reasoning:"


class Attachments:
    """Reads the parts of a request that are not text. A part that a user has just attached comes
    with a way to `refuse` it, since an answer without it would not be about it."""

    def __init__(self, blindness: Callable[[], str | None]) -> None:
        """`blindness` says why the model cannot see, if it cannot. Text never calls it."""
        self._blindness = blindness
        self._count = 0

    def picture(self, read: Read, data: object, refuse: Refuse | None) -> Part:
        if reason := self._blindness():
            if refuse:
                raise refuse(f"can only be text here, since {reason}")
            return text_part(line_for("image"))
        self._count += 1
        check_count(self._count)
        try:
            return read(data, "it")
        except OutOfMemoryError:
            raise
        except JModelsError as error:
            if refuse:
                raise refuse(f"has a picture that cannot be used: {error}") from None
            return text_part(f"[A picture is left out here, because {error}.]")

    def other(self, kind: str, refuse: Refuse | None) -> Part:
        if refuse:
            raise refuse("can only be text here, or a picture for a model that sees")
        return text_part(line_for(kind))


def only_text(parts: Sequence[Part]) -> str:
    """Joins the texts of a field that cannot hold a picture."""
    return "\n".join(line_for("image") if isinstance(p, Picture) else p["text"] for p in parts)


def line_for(kind: str) -> str:
    """Returns the line that stands for a part which is not text."""
    name = re.sub(r"[^\w.-]", "", kind)[:50]
    what = next((v for k, v in _MEDIA.items() if k in name), f"Content of the type {name}")
    return f"[{what} is left out here, because this model reads only text.]"


def may_refuse(earlier_role: object, has_tools: bool) -> bool:
    """Says whether a user's last message is one that its client will drop after an error. Agents
    keep theirs, and some pass a tool's picture on as the user's."""
    return not has_tools and earlier_role != "tool"


def past_arguments(arguments: object) -> object:
    """Keeps the text of a call that another model broke off, where templates need an object."""
    if not isinstance(arguments, str):
        return arguments
    with suppress(RecursionError, ValueError):
        if isinstance(json.loads(arguments.strip() or "{}"), dict | None):
            return arguments
    return {"arguments": arguments}


def definitions(tools: Sequence[Json]) -> str:
    """Describes tools where they are loaded. Among the others, they would change the preamble."""
    if not tools:
        return "No tools were found."
    lines = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return "\n".join(["These tools can now be called too:", *lines])


def sealed(reasoning: str) -> str:
    """Packs thinking for a field that clients send back unread. It keeps nothing secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unsealed(seal: str) -> str:
    """Returns nothing for another server's seal."""
    with suppress(ValueError):
        if seal.startswith(_SEAL):
            return base64.b64decode(seal.removeprefix(_SEAL)).decode()
    return ""
