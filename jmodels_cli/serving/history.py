"""What a conversation's history becomes where a model cannot take it as it is.

A client sends its whole history with each request, and its user cannot edit that. To refuse one
block would end the conversation for good.
"""

import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress

from jmodels_cli.serving.protocol import Json

# What a user has just attached is refused, since the answer would not be about it.
ONLY_TEXT = "can only be text here, since the model reads nothing else"

_MEDIA = {"image": "A picture", "audio": "A recording", "video": "A video"}
_SEAL = "reasoning:"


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
