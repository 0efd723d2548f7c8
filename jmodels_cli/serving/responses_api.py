"""OpenAI's Responses API. Nothing is stored, so each request carries the whole conversation."""

import json
from collections import deque
from collections.abc import Iterator
from itertools import count

from jmodels_cli.chat.messages import Message
from jmodels_cli.chat.templates import Chat
from jmodels_cli.chat.tools import ToolChoice
from jmodels_cli.options import DEFAULT_MAX_TOKENS
from jmodels_cli.reporting import log
from jmodels_cli.serving.job import (
    EFFORTS,
    Block,
    Job,
    blocks_of,
    function_tool,
    tool_call,
    whole_parts,
    with_thinking,
    with_verbosity,
)
from jmodels_cli.serving.protocol import ApiError, Fields, Json

# A custom tool takes free text. Models know only functions, so to them it is one with a string.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}
ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
TEXT_EVENTS = {"reasoning": "response.reasoning_text", "text": "response.output_text"}


class ResponsesJob(Job):
    ID_PREFIX, NAMES_EVENTS, SCHEMA_FIELD = "resp_", True, "text.format"

    def _read(self, fields: Fields) -> None:
        self.is_streamed = fields.flag("stream", False)
        for name in "previous_response_id", "conversation", "prompt":
            if fields.take(name) is not None:
                raise fields.error(name, "needs stored state; send the whole conversation as input")
        if "message.output_text.logprobs" in fields.array("include"):
            raise fields.error("include", "cannot ask for logprobs; /v1/chat/completions has them")
        fields.choice("background", False)
        fields.choice("top_logprobs", 0)
        fields.choice("truncation", "disabled", "auto")  # A prompt that is too long gets its error.
        fields.take("stream_options")
        limit = fields.integer("max_output_tokens", None, -1)
        options = self._sampling(fields, DEFAULT_MAX_TOKENS if limit is None else limit)

        text, reasoning = fields.within("text"), fields.within("reasoning")
        options["json_schema"] = _schema(text.within("format"))
        instructions, given_tools = fields.text("instructions", ""), fields.array("tools")
        self._identities: dict[str, Json] = {}  # It maps a function's name to its calls' fields.
        tools = [
            tool for entry in fields.of_each(given_tools, "tools") for tool in self._tools(entry)
        ]
        system = [{"role": "system", "content": instructions}] if instructions else []
        choice, parallel = (
            fields.take("tool_choice", "auto"),
            fields.flag("parallel_tool_calls", True),
        )
        chat = Chat(
            with_verbosity([*system, *_messages(fields)], text),
            tools,
            _tool_choice(choice),
            parallel,
            has_schema=options["json_schema"] is not None,
        )
        chat = with_thinking(chat, fields, reasoning.choice("effort", None, "none", *EFFORTS))
        for name in "summary", "generate_summary", "context":  # The thinking comes back whole.
            reasoning.take(name)
        for part in text, reasoning, fields:
            part.finish()
        self._add(self._prompt(chat), options)

        self._numbers, self._output = count(), list[Json]()
        self._head: Json = {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self._service.name,
            "instructions": instructions or None,
            "max_output_tokens": limit,
            "parallel_tool_calls": parallel,
            "temperature": options["temp"],
            "top_p": options["top_p"],
            "tool_choice": choice,
            "tools": given_tools,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _tools(self, entry: Fields, namespace: str = "") -> list[Json]:
        kind = entry.take("type", "function")
        if kind == "namespace" and not namespace:
            name = entry.text("name")
            return [tool for inner in entry.each("tools") for tool in self._tools(inner, name)]
        if kind == "web_search" and entry.take("external_web_access") is not None:
            log.warning(
                "Codex offers a web search, which this server lacks and the model never sees"
            )
            return []
        if kind not in ("function", "custom"):
            raise entry.error("type", "can only be function, custom or namespace here")
        tool = function_tool(entry)
        function = tool["function"]
        identity = {"type": "function_call", "name": function["name"]}
        if kind == "custom":
            identity["type"], function["parameters"] = "custom_tool_call", CUSTOM_PARAMETERS
            if grammar := entry.within("format").text("definition", ""):
                function["description"] += f"\n\nThe input must follow this grammar:\n{grammar}"
        if namespace:
            identity["namespace"], function["name"] = namespace, f"{namespace}.{function['name']}"
        self._identities[function["name"]] = identity
        return [tool]

    def response(self) -> Json:
        response: Json = deque(self.events(), maxlen=1)[0]["response"]
        return response

    def events(self) -> Iterator[Json]:
        for kind in "created", "in_progress":
            yield self._event(f"response.{kind}", response=self._state("in_progress"))
        generation, index = self._next_generation(), -1
        for step, block in blocks_of(generation, whole_parts(generation)):
            if step == "waiting":
                yield self._event("response.in_progress", response=self._state("in_progress"))
                continue
            index += step == "start"
            place = {
                "item_id": f"{ID_PREFIXES[block.kind]}_{self.id[5:]}{index}",
                "output_index": index,
            }
            if step == "start":
                item = self._item(block, place, "in_progress")
                yield self._event("response.output_item.added", output_index=index, item=item)
            yield from (self._call_events if block.call else self._text_events)(step, block, place)
            if step == "stop":
                status = "incomplete" if block.is_cut else "completed"
                self._output.append(self._item(block, place, status))
                yield self._event(
                    "response.output_item.done", output_index=index, item=self._output[-1]
                )
        is_cut = self._finish(generation).finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        details = {"reason": "max_output_tokens"} if is_cut else None
        state = self._state(status) | {"incomplete_details": details, "usage": self._usage()}
        yield self._event(f"response.{status}", response=state)

    def failure(self, error: ApiError) -> Json:
        details = {
            "code": "server_error" if error.status >= 500 else "invalid_prompt",
            "message": str(error),
        }
        return self._event("response.failed", response=self._state("failed") | {"error": details})

    def _text_events(self, step: str, block: Block, place: Json) -> Iterator[Json]:
        prefix, place = TEXT_EVENTS[block.kind], place | {"content_index": 0}
        extras: Json = {"logprobs": []} if block.kind == "text" else {}
        if step == "start":
            yield self._event("response.content_part.added", **place, part=_part(block))
        elif step == "piece":
            yield self._event(f"{prefix}.delta", **place, **extras, delta=block.pieces[-1])
        else:
            yield self._event(f"{prefix}.done", **place, **extras, text=block.text)
            yield self._event("response.content_part.done", **place, part=_part(block))

    def _call_events(self, step: str, block: Block, place: Json) -> Iterator[Json]:
        identity = self._identity(block)
        if identity["type"] == "custom_tool_call":
            if step == "stop":
                yield self._event(
                    "response.custom_tool_call_input.delta", **place, delta=_input(block)
                )
                yield self._event(
                    "response.custom_tool_call_input.done", **place, input=_input(block)
                )
        elif step == "piece":
            yield self._event(
                "response.function_call_arguments.delta", **place, delta=block.pieces[-1]
            )
        elif step == "stop":
            done = {"name": identity["name"], "arguments": block.text}
            yield self._event("response.function_call_arguments.done", **place, **done)

    def _identity(self, block: Block) -> Json:
        assert block.call
        return self._identities.get(
            block.call.name, {"type": "function_call", "name": block.call.name}
        )

    def _item(self, block: Block, place: Json, status: str) -> Json:
        item, is_done = {"id": place["item_id"], "status": status}, status != "in_progress"
        if block.call:
            item |= self._identity(block) | {"call_id": block.call.id}
            if item["type"] == "custom_tool_call":
                return item | {"input": _input(block) if is_done else ""}
            return item | {"arguments": block.text}
        item["content"] = [_part(block)] * is_done
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _event(self, type: str, **fields: object) -> Json:
        return {"type": type, "sequence_number": next(self._numbers), **fields}

    def _state(self, status: str) -> Json:
        return self._head | {"status": status, "output": list(self._output)}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.tokens["prompt"],
            "input_tokens_details": {
                "cached_tokens": self.tokens["cached"],
                "cache_write_tokens": 0,
            },
            "output_tokens": self.tokens["completion"],
            "output_tokens_details": {"reasoning_tokens": self.tokens["reasoning"]},
            "total_tokens": self.tokens["prompt"] + self.tokens["completion"],
        }


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _input(block: Block) -> str:
    """A model may give a custom tool's one argument another name."""
    arguments = json.loads(block.text)
    value = arguments.get("input", next(iter(arguments.values()), ""))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _schema(format: Fields) -> Json | None:
    kind = format.choice("type", "text", "json_object", "json_schema")
    if kind == "json_schema":
        return format.mapping("schema")
    return {"type": "object"} if kind == "json_object" else None


def _tool_choice(choice: ToolChoice) -> ToolChoice:
    """Returns a choice in the form that chats have, which checks it."""
    match choice:
        case {"type": "function" | "custom", "name": name}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
            allowed = {"mode": mode, "tools": list(map(_tool_choice, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice


def _messages(fields: Fields) -> list[Message]:
    """Turns items into messages. A reply's thinking, text and calls are one message."""
    given = fields.take("input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list) or not given:
        raise fields.error("input", "must be a string, or a list with at least one item")
    messages: list[Json] = []

    def reply(*absent: str) -> Json:
        """Returns the last message if it is a reply that lacks these so far, or else a new one."""
        if (
            not messages
            or messages[-1]["role"] != "assistant"
            or any(map(messages[-1].get, absent))
        ):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in fields.of_each(given, "input"):
        kind = item.take("type", "message")
        if kind == "message":
            role = item.choice("role", "user", "assistant", "system", "developer")
            if role == "assistant":
                reply("content")["content"] = _text(item, "content")
            else:
                messages.append({"role": role, "content": _text(item, "content")})
        elif kind == "reasoning":
            if thought := _text(item, "content") or _text(item, "summary"):
                reply("content", "tool_calls", "reasoning_content")["reasoning_content"] = thought
        elif kind in ("function_call", "custom_tool_call"):
            name = ".".join(filter(None, [item.text("namespace", ""), item.text("name")]))
            is_custom = kind == "custom_tool_call"
            arguments = {"input": item.text("input")} if is_custom else item.text("arguments", "")
            reply().setdefault("tool_calls", []).append(
                tool_call(item.text("call_id"), name, arguments)
            )
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = {"tool_call_id": item.text("call_id"), "content": _text(item, "output")}
            messages.append({"role": "tool", **result})
        else:
            raise item.error("type", "can only be a message, reasoning, a call or its output here")
    return list(messages)


def _text(item: Fields, name: str) -> str:
    content = item.take(name, "")
    if isinstance(content, str):
        return content
    texts = []
    for part in item.of_each(content, name):
        kinds = "input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"
        texts.append(part.text("refusal" if part.choice("type", *kinds) == "refusal" else "text"))
    return "\n".join(texts)
