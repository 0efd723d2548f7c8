"""Anthropic's Messages API, and its count of a request's tokens."""

import json
from collections.abc import Iterator

from jmodels_cli.chat.templates import Chat
from jmodels_cli.generation.loop import Generation
from jmodels_cli.options import DEFAULT_MAX_TOKENS, Options, constraint_of
from jmodels_cli.serving import history
from jmodels_cli.serving.anthropic_history import Conversation
from jmodels_cli.serving.job import Block, Job, blocks_of
from jmodels_cli.serving.protocol import ApiError, Fields, Json, NamedEvents
from jmodels_cli.serving.request_options import EFFORTS, with_thinking

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
BLOCK_TYPES = {"reasoning": "thinking", "text": "text", "call": "tool_use"}
# A block of each type grows by deltas of this type, which have their text under this key.
DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}
# Clients send thinking back only with a signature. There is nothing here for one to prove.
SIGNATURE = "unsigned"


class Anthropic(NamedEvents):
    header = "anthropic-version"

    def error_body(self, error: ApiError) -> Json:
        kind = ERROR_TYPES.get(error.status, "invalid_request_error")
        details = {"details": {"error_code": error.code}} if error.code else {}
        return {"type": "error", "error": {"type": kind, "message": str(error), **details}}


class BlockStream:
    """Numbers a message's blocks as they are sent, and shows progress between them.

    Claude Code counts no ping as progress. It counts an empty delta, which needs an open block. So
    one is opened early, and the reply's next block goes on in it if that is of the same type.
    """

    def __init__(self, start: Json, early_types: list[str]) -> None:
        """`early_types` are those of the blocks that may be opened early: the first, then later."""
        self._start = start
        self._early_types = early_types
        self._has_started = False
        self._has_ended = False
        self._index = -1
        self._open_type: str | None = None
        self._is_early = False

    def outgoing(self, event: Json) -> list[Json]:
        kind = event["type"]
        if kind == "message_start":
            is_first = not self._has_started
            self._has_started = True
            return [event] if is_first else []
        before = []
        if self._is_early:
            self._is_early = False
            if event.get("content_block", {}).get("type") == self._open_type:
                return []
            before = self.outgoing({"type": "content_block_stop"})
        if kind == "content_block_start":
            self._index += 1
            self._open_type = event["content_block"]["type"]
        elif kind == "content_block_stop":
            self._open_type = None
        elif kind != "content_block_delta":
            self._has_ended = True
            return [*before, event]
        return [*before, event | {"index": self._index}]

    def progress(self) -> list[Json]:
        if not self._has_started:
            return self.outgoing(self._start)
        if self._open_type:
            return [_delta(self._open_type, "") | {"index": self._index}]
        if self._has_ended or not self._early_types:
            return []
        kind = self._early_types[0 if self._index < 0 else -1]
        block = {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
        events = self.outgoing({"type": "content_block_start", "content_block": block})
        self._is_early = True
        return events + self.progress()


class MessagesJob(Job):
    ID_PREFIX = "msg_"
    PROTOCOL = Anthropic()
    FORMAT_FIELD = "output_config.format"
    TAKES_PICTURES = True

    def _read(self, fields: Fields) -> None:
        self.is_streamed = fields.flag("stream", False)
        chat, options = self._read_chat(fields)
        self._most_tokens = options["max_tokens"]
        prompt = self._prompt(chat)
        self._prompt_tokens = len(prompt.tokens)
        # A client that demands a call expects no text before it.
        tools = prompt.syntax.tools
        early_types = [] if tools and (tools.must_call or chat.constrains_answer) else ["text"]
        if early_types and chat.think and self._model.chat_format.can_think:
            early_types.insert(0, "thinking")
        self._stream = BlockStream(self._start(cached_tokens=0), early_types)
        self._add(prompt, options)

    def _read_chat(self, fields: Fields) -> tuple[Chat, Options]:
        if fields.take("thread"):  # With this code, the SDK's tool runner goes on without one.
            message = "thread needs stored state; send the whole conversation as messages"
            raise ApiError(message, "thread", code="thread_unsupported_request")
        limit = fields.integer("max_tokens", self._usual.get("max_tokens", DEFAULT_MAX_TOKENS), 0)
        for name in "context_management", "diagnostics", "inference_geo", "speed":
            fields.take(name)
        output = fields.within("output_config")
        thinking = fields.within("thinking")
        format = output.take("format") or fields.take("output_format")
        schema = None if format is None else output.of(format, "format").mapping("schema")
        options = self._options(fields, limit, schema, "stop_sequences")
        mode = thinking.choice("type", "disabled", "enabled", "adaptive", "between_tools")
        display = thinking.choice("display", "summarized", "omitted", "updates", "titles")
        self._hides_thinking = display != "summarized"
        thinking.take("block_binding")  # It says how signatures are checked.
        conversation = Conversation(fields, self._attachments)
        choice = fields.within("tool_choice")
        tool_choice = conversation.tool_choice(choice)
        chat = Chat(
            conversation.messages,
            conversation.tools,
            tool_choice,
            not choice.flag("disable_parallel_tool_use", False),
            think=mode != "disabled",
            thinking_budget=thinking.integer("budget_tokens", None, 1),
            constrains_answer=constraint_of(options) is not None,
            continues=conversation.messages[-1]["role"] == "assistant",
            loaded_tools=conversation.loaded_tools,
        )
        chat = with_thinking(chat, fields, output.choice("effort", None, *EFFORTS))
        for part in output, thinking, choice, fields:
            part.finish()
        return chat, options

    def response(self) -> Json:
        generation = self._next_generation()
        blocks = [block for step, block in blocks_of(generation) if step == "stop"]
        content = [self._content(block, is_done=True) for block in blocks]
        ending = self._ending(generation)
        return {**self._message(generation.cached_tokens), "content": content, **ending}

    def events(self) -> Iterator[Json]:
        generation = self._next_generation()
        generation.prefill()  # The first event says how much of the prompt was cached.
        yield self._start(generation.cached_tokens)
        for step, block in blocks_of(generation):
            is_thinking = block.kind == "reasoning"
            if step == "start":
                content = self._content(block, is_done=False)
                yield {"type": "content_block_start", "content_block": content}
            elif step == "stop":
                if is_thinking:
                    delta = {"type": "signature_delta", "signature": self._signature(block)}
                    yield {"type": "content_block_delta", "delta": delta}
                yield {"type": "content_block_stop"}
            elif not (is_thinking and self._hides_thinking):
                yield _delta(BLOCK_TYPES[block.kind], block.pieces[-1])
        ending = self._ending(generation)
        usage = self._usage(generation.cached_tokens)
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def outgoing(self, event: Json) -> list[Json]:
        return self._stream.outgoing(event)

    def progress(self) -> list[Json]:
        return self._stream.progress()

    def _start(self, cached_tokens: int) -> Json:
        return {"type": "message_start", "message": self._message(cached_tokens)}

    def _message(self, cached_tokens: int) -> Json:
        """Returns the message without its content and its ending."""
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._service.name}
        ending = {"stop_reason": None, "stop_sequence": None}
        return {**head, "content": [], **ending, "usage": self._usage(cached_tokens)}

    def _signature(self, block: Block) -> str:
        """Hidden thinking comes back in its signature, so that the next call can build on it."""
        return history.sealed(block.text) if self._hides_thinking else SIGNATURE

    def _content(self, block: Block, is_done: bool) -> Json:
        if block.call:
            call = {"id": block.call.id, "name": block.call.name}
            return {"type": "tool_use", **call, "input": json.loads(block.text) if is_done else {}}
        if block.kind == "reasoning":
            thought = "" if self._hides_thinking else block.text
            signature = self._signature(block) if is_done else ""
            return {"type": "thinking", "thinking": thought, "signature": signature}
        return {"type": "text", "text": block.text}

    def _ending(self, generation: Generation) -> Json:
        result = self._finish(generation)
        stop = generation.reply.stop_string
        if result.finish_reason == "length":
            is_full = len(result.token_ids) < self._most_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif result.tool_calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}

    def _usage(self, cached_tokens: int) -> Json:
        """This API counts cached tokens beside the input's, and not among them."""
        return {
            "input_tokens": self._prompt_tokens - cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": self.tokens["completion"],
        }


class CountTokensJob(MessagesJob):
    def _read(self, fields: Fields) -> None:
        # Clients count in order to learn whether a conversation still fits.
        prompt = self._prompt(self._read_chat(fields)[0], must_fit=False)
        self.tokens["prompt"] = len(prompt.tokens)

    def response(self) -> Json:
        return {"input_tokens": self.tokens["prompt"]}


def _delta(block_type: str, piece: str) -> Json:
    kind, key = DELTAS[block_type]
    return {"type": "content_block_delta", "delta": {"type": kind, key: piece}}
