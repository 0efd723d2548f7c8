"""OpenAI's Responses API. Nothing is stored, so each request carries the whole conversation."""

import json
from collections import deque
from collections.abc import Iterator

from jmodels_cli.chat.templates import Chat
from jmodels_cli.chat.tools import ToolChoice
from jmodels_cli.options import constraint_of
from jmodels_cli.serving import history
from jmodels_cli.serving.job import Block, Job, blocks_of
from jmodels_cli.serving.protocol import ApiError, Fields, Json, NamedEvents
from jmodels_cli.serving.request_options import EFFORTS, with_thinking, with_verbosity
from jmodels_cli.serving.responses_history import Conversation

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
TEXT_EVENTS = {"reasoning": "response.reasoning_text", "text": "response.output_text"}


class ResponsesJob(Job):
    ID_PREFIX = "resp_"
    PROTOCOL = NamedEvents()
    FORMAT_FIELD = "text.format"
    TAKES_PICTURES = True

    def _read(self, fields: Fields) -> None:
        self.is_streamed = fields.flag("stream", False)
        for name in "previous_response_id", "conversation", "prompt":
            if fields.take(name) is not None:
                raise fields.error(name, "needs stored state; send the whole conversation as input")
        included = fields.array("include")
        self._seals_thinking = "reasoning.encrypted_content" in included
        if "message.output_text.logprobs" in included:
            raise fields.error("include", "cannot ask for logprobs; /v1/chat/completions has them")
        fields.choice("background", False)
        fields.choice("top_logprobs", 0)
        fields.choice("truncation", "disabled", "auto")  # A prompt that is too long gets its error.
        fields.take("stream_options")
        limit = fields.integer("max_output_tokens", None, -1)
        text = fields.within("text")
        reasoning = fields.within("reasoning")
        # Codex gives no limit, and takes a reply that meets one for an error.
        most_tokens = self._usual.get("max_tokens", -1) if limit is None else limit
        options = self._options(fields, most_tokens, _schema(text.within("format")))

        instructions = fields.text("instructions", "")
        given_tools = fields.array("tools")
        conversation = Conversation(fields, given_tools, self._attachments)
        self._identities = conversation.identities
        system = [{"role": "system", "content": instructions}] if instructions else []
        choice = fields.take("tool_choice", "auto")
        parallel = fields.flag("parallel_tool_calls", True)
        chat = Chat(
            with_verbosity([*system, *conversation.messages], text),
            conversation.tools,
            _tool_choice(choice),
            parallel,
            constrains_answer=constraint_of(options) is not None,
            loaded_tools=conversation.loaded_tools,
        )
        chat = with_thinking(chat, fields, reasoning.choice("effort", None, "none", *EFFORTS))
        for name in "summary", "generate_summary", "context":  # The thinking comes back whole.
            reasoning.take(name)
        for part in text, reasoning, fields:
            part.finish()
        self._add(self._prompt(chat), options)

        self._output: list[Json] = []
        self._events_sent = 0
        self._has_ended = False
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

    def response(self) -> Json:
        response: Json = deque(self.events(), maxlen=1)[0]["response"]
        return response

    def events(self) -> Iterator[Json]:
        yield self._event("response.in_progress", response=self._state("in_progress"))
        generation = self._next_generation()
        index = -1
        for step, block in blocks_of(generation):
            if step == "start":
                index += 1
            item_id = f"{ID_PREFIXES[block.kind]}_{self.id.removeprefix(self.ID_PREFIX)}{index}"
            place = {"item_id": item_id, "output_index": index}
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

    def outgoing(self, event: Json) -> list[Json]:
        """Numbers the events, and puts `response.created` before whichever is the first."""
        events = [event]
        if not self._events_sent:
            events.insert(0, self._event("response.created", response=self._state("in_progress")))
        self._has_ended |= event.get("response", {}).get("status", "in_progress") != "in_progress"
        first = self._events_sent
        self._events_sent += len(events)
        return [each | {"sequence_number": number} for number, each in enumerate(events, first)]

    def progress(self) -> list[Json]:
        event = self._event("response.in_progress", response=self._state("in_progress"))
        return [] if self._has_ended else self.outgoing(event)

    def failure(self, error: ApiError) -> Json:
        details = {
            "code": "server_error" if error.status >= 500 else "invalid_prompt",
            "message": str(error),
        }
        return self._event("response.failed", response=self._state("failed") | {"error": details})

    def _text_events(self, step: str, block: Block, place: Json) -> Iterator[Json]:
        prefix = TEXT_EVENTS[block.kind]
        place = place | {"content_index": 0}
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
        if identity["type"] == "tool_search_call":  # Its item says all.
            return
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
        item = {"id": place["item_id"], "status": status}
        is_done = status != "in_progress"
        if block.call:
            item |= self._identity(block) | {"call_id": block.call.id}
            if item["type"] == "custom_tool_call":
                return item | {"input": _input(block) if is_done else ""}
            if item["type"] == "tool_search_call":
                return item | {"arguments": json.loads(block.text) if is_done else {}}
            return item | {"arguments": block.text}
        item["content"] = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            if self._seals_thinking and is_done:  # Some clients send back nothing else.
                item["encrypted_content"] = history.sealed(block.text)
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _event(self, type: str, **fields: object) -> Json:
        return {"type": type, **fields}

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
