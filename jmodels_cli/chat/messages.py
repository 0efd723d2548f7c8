"""Checks a conversation, and reshapes it for what a chat template cannot do by itself."""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from jmodels_cli.chat.forms import GENERIC, RESULT_TAGS, Form
from jmodels_cli.errors import JModelsError, check_text
from jmodels_cli.files.pictures import Picture

Message = Mapping[str, Any]

SYSTEM_ROLES = "system", "developer"

# Without the last two examples, a small model calls a tool for everything.
# scripts/benchmarks/tool_use.py measures a change to this text.
TOOLS_TEXT = """\
You are a helpful assistant with optional tools:
{tools}

Examples:
User: (a request that one of the tools is made for)
Assistant: <tool_call>[{{"name": "tool_name", "arguments": {{"argument_name": "value"}}}}]\
</tool_call>
User: <tool_response>(its result)</tool_response>
Assistant: (the answer in plain words, from that result)
User: How many legs has a spider?
Assistant: A spider has eight legs.
User: Good evening!
Assistant: Good evening! How can I help?"""
# Without this, a small model answers a result by making the same call again.
RESULTS_TEXT = "That call is done. Tell me the answer in a sentence, or go on to the next step."


def checked_message(message: object) -> Message:
    """Checks a message in OpenAI's form, and returns it as templates expect it. Only content that
    has a picture stays a list, of texts and pictures."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise JModelsError("each message must be a dict with a 'role' and a 'content'")
    role = message["role"]
    content = message.get("content")
    calls = message.get("tool_calls")
    if isinstance(content, list):
        content = _joined_texts(list(map(_checked_part, content)))
    # Llama 3's template takes any message that has this key for a call, even if it is empty.
    result = {key: value for key, value in message.items() if key != "tool_calls"}
    if calls:
        result["tool_calls"] = _checked_calls(calls)
    if content is None and role in ("assistant", "tool"):
        content = ""
    if not (isinstance(content, list) or (role == "tool" and isinstance(content, Mapping))):
        check_text("a message's 'content'", content)
    if isinstance(message.get("reasoning"), str):  # Some clients use this name for the thinking.
        result.setdefault("reasoning_content", message["reasoning"])
    return result | {"role": "system" if role == "developer" else role, "content": content}


def _checked_part(part: object) -> str | Picture:
    """Messages may be a stranger's, so no part can name a path or a URL."""
    match part:
        case Picture():
            return part
        case {"type": "image_url", "image_url": {"url": url}} | {"image_url": url}:
            return Picture.of_url(url, "an 'image_url'")
        case {"type": "image", **rest}:
            image = rest.get("image", rest.get("url", ""))
            if isinstance(image, str | os.PathLike):
                return Picture.of_url(image, "an 'image' that is not bytes or a Pillow image")
            return Picture.of(image, "an 'image'")
    text = part.get("text") if isinstance(part, Mapping) else None
    return check_text("the 'text' of a message's part", text)


def _joined_texts(parts: list[str | Picture]) -> str | list[str | Picture]:
    """Texts that follow each other are joined with line feeds, as llama.cpp and vLLM join them."""
    if not any(isinstance(part, Picture) for part in parts):
        return "\n".join(map(str, parts))
    joined: list[str | Picture] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += ["\n".join(map(str, run))] if is_text else run
    return joined


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def user_message(text: str, pictures: Sequence[Picture] = ()) -> Message:
    """Models were trained with the pictures first."""
    return {"role": "user", "content": [*pictures, text_part(text)] if pictures else text}


def _checked_calls(calls: Any) -> list[Message]:
    def checked(function: Any) -> Message:
        arguments = function.get("arguments")
        if isinstance(arguments, str):
            arguments = json.loads(arguments.strip() or "{}")
        if not isinstance(function["name"], str) or not isinstance(arguments, Mapping | None):
            raise ValueError
        return {**function, "arguments": arguments or {}}

    try:
        return [{**call, "function": checked(call["function"])} for call in calls]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise JModelsError(
            "each of a message's 'tool_calls' must have a 'function' with a 'name', and "
            "'arguments' that are a JSON object"
        ) from None


def _joined(first: Message, second: Message) -> Message:
    texts = (_text(message) for message in (first, second))
    return {**second, **first, "content": "\n\n".join(filter(None, texts))}


def _text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def with_default_system(messages: Sequence[Message], text: str) -> list[Message]:
    if not text or (messages and messages[0]["role"] in SYSTEM_ROLES):
        return list(messages)
    return [{"role": "system", "content": text}, *messages]


def turn_starts(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def without_turns(messages: Sequence[Message], count: int) -> list[Message]:
    """Drops the oldest turns, each with its calls and its answer. System messages stay."""
    first = turn_starts(messages)[count] if count else 0
    return [*(m for m in messages[:first] if m["role"] in SYSTEM_ROLES), *messages[first:]]


def with_one_leading_system(messages: list[Message]) -> list[Message]:
    count = next((at for at, m in enumerate(messages) if m["role"] != "system"), len(messages))
    if count < 2:
        return messages
    texts = filter(None, map(_text, messages[:count]))
    return [{**messages[0], "content": "\n\n".join(texts)}, *messages[count:]]


def with_system_as_user(messages: list[Message], start: int) -> list[Message]:
    """Gives the user the system messages from `start` on. They stay where they are, so that the
    prompt cache still holds what came before them."""
    result: list[Message] = []
    for at, message in enumerate(messages):
        is_moved = at >= start and message["role"] == "system"
        was_moved = at > start and messages[at - 1]["role"] == "system"
        message = {**message, "role": "user"} if is_moved else message
        if (is_moved or was_moved) and result and result[-1]["role"] == message["role"] == "user":
            message = _joined(result.pop(), message)
        result.append(message)
    return result


def alternating(messages: list[Message]) -> list[Message]:
    """Joins neighbours of one role, and adds a user's message to the tool's result before it."""
    result = messages[:1]
    for message in messages[1:]:
        roles = result[-1]["role"], message["role"]
        if roles in (("user", "user"), ("tool", "user"), ("assistant", "assistant")):
            calls = [*result[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
            message = {**_joined(result.pop(), message), **({"tool_calls": calls} if calls else {})}
        result.append(message)
    return result


def with_tools_listed(messages: list[Message], tools: Sequence[Any]) -> list[Message]:
    """Describes the tools and the generic form at the end of the system message."""
    functions = (
        {
            "type": "function",
            "function": {k: v for k, v in tool["function"].items() if k != "strict"},
        }
        for tool in tools
    )
    text = TOOLS_TEXT.format(tools=json.dumps(list(functions), ensure_ascii=False))
    at = 1 if messages[0]["role"] == "system" else 0
    listing = {"role": "system", "content": text}
    return with_one_leading_system([*messages[:at], listing, *messages[at:]])


def with_calls_written(messages: list[Message], form: Form) -> list[Message]:
    """Moves calls into the text of their messages. In the generic form, results become a user's."""
    result: list[Message] = []
    for at, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            written = form.write([call["function"] for call in calls])
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = f"{message['content']}\n{written}".lstrip("\n")
        elif message["role"] == "tool" and form is GENERIC:
            text = f"\n{_text(message)}\n".join(RESULT_TAGS) + f"\n{RESULTS_TEXT}"
            if at and messages[at - 1]["role"] == "tool":
                text = result.pop()["content"].removesuffix(RESULTS_TEXT) + text
            message = {"role": "user", "content": text}
        result.append(message)
    return result


def with_single_calls(messages: list[Message]) -> list[Message]:
    """Gives each call a turn of its own, followed by its result, as some templates demand."""
    result: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            result += waiting
            waiting = []
        if len(calls := message.get("tool_calls", ())) > 1:
            later = {"role": message["role"], "content": ""}
            waiting = [
                {**(later if n else message), "tool_calls": [c]} for n, c in enumerate(calls)
            ]
            continue
        if waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            answered = message.get("tool_call_id")
            result.append(waiting.pop(ids.index(answered) if answered in ids else 0))
        result.append(message)
    return result + waiting
