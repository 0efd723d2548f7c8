"""Anthropic's Messages API, and its count of a request's tokens."""

import json
from collections.abc import Iterator, Sequence

from jmodels_cli.chat.calls import Part
from jmodels_cli.chat.messages import Message
from jmodels_cli.chat.templates import Chat
from jmodels_cli.chat.tools import ToolChoice
from jmodels_cli.generation.loop import Generation
from jmodels_cli.options import DEFAULT_MAX_TOKENS, Options
from jmodels_cli.serving.job import (
    EFFORTS,
    Block,
    Job,
    blocks_of,
    function_tool,
    tool_call,
    whole_parts,
    with_thinking,
)
from jmodels_cli.serving.protocol import ApiError, Fields, Json

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Clients send thinking back only with a signature. There is nothing here for one to prove.
SIGNATURE = "unsigned"


def error_body(error: ApiError) -> Json:
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {"type": kind, "message": str(error), **details}}


class MessagesJob(Job):
    ID_PREFIX, NAMES_EVENTS, SCHEMA_FIELD = "msg_", True, "output_config.format"

    def _read(self, fields: Fields) -> None:
        self.is_streamed = fields.flag("stream", False)
        chat, options = self._read_chat(fields)
        self._most_tokens, prompt = options["max_tokens"], self._prompt(chat)
        self._prompt_tokens = len(prompt.tokens)
        tools = prompt.syntax.tools
        self._allows_prose = not (chat.has_schema or (tools and tools.must_call))
        self._add(prompt, options)

    def _read_chat(self, fields: Fields) -> tuple[Chat, Options]:
        if fields.take("thread"):  # With this code, the SDK's tool runner goes on without one.
            message = "thread needs stored state; send the whole conversation as messages"
            raise ApiError(message, "thread", code="thread_unsupported_request")
        limit = fields.integer("max_tokens", DEFAULT_MAX_TOKENS, 0)
        options = self._sampling(fields, limit, "stop_sequences")
        for name in "context_management", "inference_geo", "speed":
            fields.take(name)
        output, thinking = fields.within("output_config"), fields.within("thinking")
        format = output.take("format") or fields.take("output_format")
        if format is not None:
            options["json_schema"] = output.of(format, "format").mapping("schema")
        mode = thinking.choice("type", "disabled", "enabled", "adaptive")
        self._hides_thinking = thinking.choice("display", "summarized", "omitted") == "omitted"
        choice, messages = fields.within("tool_choice"), _messages(fields)
        chat = Chat(
            messages,
            list(map(_tool, fields.each("tools"))),
            _tool_choice(choice),
            not choice.flag("disable_parallel_tool_use", False),
            think=mode != "disabled",
            thinking_budget=thinking.integer("budget_tokens", None, 1),
            has_schema=format is not None,
            continues=messages[-1]["role"] == "assistant",
        )
        chat = with_thinking(chat, fields, output.choice("effort", None, *EFFORTS))
        for part in output, thinking, choice, fields:
            part.finish()
        return chat, options

    def response(self) -> Json:
        generation = self._next_generation()
        steps = blocks_of(generation, whole_parts(generation))
        content = [self._content(block, is_done=True) for step, block in steps if step == "stop"]
        return self._message(generation) | {
            "content": content,
            **self._ending(generation),
            "usage": self._usage(generation),
        }

    def events(self) -> Iterator[Json]:
        generation, index = self._next_generation(), -1
        generation.prefill()  # The first event says how much of the prompt was cached.
        yield {"type": "message_start", "message": self._message(generation)}
        for step, block in blocks_of(generation, self._streamed_parts(generation)):
            index += step == "start"
            delta: Json = {"type": "content_block_delta", "index": index}
            if step == "start":
                content = self._content(block, is_done=False)
                yield {"type": "content_block_start", "index": index, "content_block": content}
            elif step == "piece":
                kind, key = DELTAS[block.kind]
                is_hidden = block.kind == "reasoning" and self._hides_thinking
                # An empty piece shows progress, and gives nothing away.
                if not (is_hidden and block.pieces[-1]):
                    yield delta | {"delta": {"type": kind, key: block.pieces[-1]}}
            else:
                if block.kind == "reasoning":
                    yield delta | {"delta": {"type": "signature_delta", "signature": SIGNATURE}}
                yield {"type": "content_block_stop", "index": index}
        ending = self._ending(generation)
        yield {"type": "message_delta", "delta": ending, "usage": self._usage(generation)}
        yield {"type": "message_stop"}

    def _streamed_parts(self, generation: Generation) -> Iterator[Part]:
        """Shows a wait for a call as an empty delta, since Claude Code counts no ping as progress.
        With no block open, that begins a text, unless the request has ruled free text out."""
        is_thinking = False
        for kind, piece in whole_parts(generation):
            if kind != "waiting":
                is_thinking = kind == "reasoning"
                yield kind, piece
            elif is_thinking:
                yield "reasoning", ""
            elif self._allows_prose:
                yield "text", ""

    def failure(self, error: ApiError) -> Json:
        return error_body(error)

    def _message(self, generation: Generation) -> Json:
        """Returns the message as it is before its first token."""
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._service.name}
        ending = {"stop_reason": None, "stop_sequence": None}
        return {**head, "content": [], **ending, "usage": self._usage(generation)}

    def _content(self, block: Block, is_done: bool) -> Json:
        if block.call:
            call = {"id": block.call.id, "name": block.call.name}
            return {"type": "tool_use", **call, "input": json.loads(block.text) if is_done else {}}
        if block.kind == "reasoning":
            thought = "" if self._hides_thinking else block.text
            return {"type": "thinking", "thinking": thought, "signature": SIGNATURE * is_done}
        return {"type": "text", "text": block.text}

    def _ending(self, generation: Generation) -> Json:
        result, stop = self._finish(generation), generation.reply.stop_string
        if result.finish_reason == "length":
            is_full = len(result.token_ids) < self._most_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        else:
            reason = "tool_use" if result.tool_calls else "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}

    def _usage(self, generation: Generation) -> Json:
        """This API counts cached tokens beside the input's, and not among them."""
        return {
            "input_tokens": self._prompt_tokens - generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": generation.cached_tokens,
            "output_tokens": self.tokens["completion"],
        }


class CountTokensJob(MessagesJob):
    def _read(self, fields: Fields) -> None:
        # Clients count in order to learn whether a conversation still fits.
        prompt = self._prompt(self._read_chat(fields)[0], must_fit=False)
        self.tokens["prompt"] = len(prompt.tokens)

    def response(self) -> Json:
        return {"input_tokens": self.tokens["prompt"]}


def _tool(entry: Fields) -> Json:
    entry.choice("type", "custom")
    tool = function_tool(entry, "input_schema")
    if examples := entry.array("input_examples"):
        tool["function"]["description"] += (
            f"\n\nExamples: {json.dumps(examples, ensure_ascii=False)}"
        )
    return tool


def _tool_choice(choice: Fields) -> ToolChoice:
    kind: str = choice.choice("type", "auto", "any", "tool", "none")
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.text("name")}}
    return "required" if kind == "any" else kind


def _messages(fields: Fields) -> list[Message]:
    system = _text(fields, "system")
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    if not (entries := fields.each("messages")):
        raise fields.error("messages", "must be a list with at least one message")
    for entry in entries:
        role = entry.choice("role", "user", "assistant", "system")
        texts, thoughts, calls, results = [], [], [], list[Message]()
        own = {"assistant": ("tool_use", "thinking", "redacted_thinking"), "user": ("tool_result",)}
        for block in _blocks(entry, "content"):
            kind = block.choice("type", "text", *own.get(role, ()))
            if kind == "text":
                texts.append(block.text("text"))
            elif kind == "thinking":
                thoughts.append(block.text("thinking"))
            elif kind == "tool_use":
                calls.append(
                    tool_call(block.text("id"), block.text("name"), block.mapping("input", {}))
                )
            elif kind == "tool_result":
                content = "Error: " * block.flag("is_error", False) + _text(block, "content")
                results.append(
                    {"role": "tool", "tool_call_id": block.text("tool_use_id"), "content": content}
                )
        messages += results
        if texts or not results:
            extras = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
            messages.append(
                {"role": role, "content": "\n".join(texts)} | {k: v for k, v in extras.items() if v}
            )
    return messages


def _blocks(fields: Fields, name: str) -> Sequence[Fields]:
    content = fields.take(name, [])
    return fields.of_each([{"text": content}] if isinstance(content, str) else content, name)


def _text(fields: Fields, name: str) -> str:
    blocks = _blocks(fields, name)
    for block in blocks:
        block.choice("type", "text")
    return "\n".join(block.text("text") for block in blocks)
