"""/v1/chat/completions"""

import json
from collections.abc import Iterator
from typing import Any

from jmodels_cli.chat.templates import Message
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.result import LogProbability, Result, TokenLogProbabilities
from jmodels_cli.options import DEFAULT_MAX_TOKENS
from jmodels_cli.serving.job import Job, Json
from jmodels_cli.serving.requests import MAX_TOP_LOGPROBS, ApiError, Fields, choice_options

ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}
DELTA_KEYS = {"reasoning": "reasoning_content", "text": "content"}


class ChatJob(Job):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, model: LoadedModel, name: str, fields: Fields, default_seed: int | None
    ) -> None:
        super().__init__(fields, name)
        self._piece = model.tokenizer.piece
        messages, tools = _messages(fields), _tools(fields)
        think, schema = _think(fields), _schema(fields)
        self._most_calls = None if fields.flag("parallel_tool_calls", True) else 1
        self._has_logprobs = fields.flag("logprobs", False)
        top = fields.integer("top_logprobs", 0, 0, MAX_TOP_LOGPROBS)
        if top and not self._has_logprobs:
            raise fields.error("top_logprobs", "needs logprobs to be true")
        if tools and schema is not None:
            raise fields.error("response_format", "cannot be combined with tools")
        limit = fields.integer("max_completion_tokens", None, 0)
        choices = choice_options(fields, DEFAULT_MAX_TOKENS, default_seed)
        fields.finish()

        self._choices_per_prompt = len(choices)
        prompt = model.chat_prompt(messages, tools, think, constrained=schema is not None)
        for options in choices:
            options.update({"json_schema": schema, "logprobs": top if self._has_logprobs else None})
            options["max_tokens"] = options["max_tokens"] if limit is None else limit
            self.generations.append(model.start(prompt, options))

    def _whole_choice(self, index: int) -> Json:
        result = self.generations[index].result()
        message: Json = {"role": "assistant", "content": result.text, "refusal": None}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": self._calls(result)}
        logprobs = self._logprobs(result.logprobs or [])
        return {"message": message, "logprobs": logprobs, "finish_reason": _finish_reason(result)}

    def _choice_chunks(self, index: int) -> Iterator[Json]:
        generation = self.generations[index]
        yield {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        for kind, piece in generation.parts:
            yield {
                "delta": {DELTA_KEYS[kind]: piece},
                "logprobs": self._logprobs(generation.new_logprobs()),
            }
        result = generation.result()
        for number, call in enumerate(self._calls(result)):
            yield {"delta": {"tool_calls": [{"index": number, **call}]}, "logprobs": None}
        logprobs = self._logprobs(generation.new_logprobs())
        yield {"delta": {}, "logprobs": logprobs, "finish_reason": _finish_reason(result)}

    def _calls(self, result: Result) -> list[Json]:
        return [
            {
                **call,
                "function": {
                    **call["function"],
                    "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
                },
            }
            for call in result.tool_calls[: self._most_calls]
        ]

    def _logprobs(self, entries: list[TokenLogProbabilities]) -> Json | None:
        def described(entry: LogProbability) -> Json:
            piece = self._piece(entry["token_id"])
            return {
                "token": piece.decode(errors="replace"),
                "bytes": list(piece),
                "logprob": entry["logprob"],
            }

        content = [
            described(entry) | {"top_logprobs": list(map(described, entry["top_logprobs"]))}
            for entry in entries
        ]
        return {"content": content, "refusal": None} if self._has_logprobs else None


def _finish_reason(result: Result) -> str:
    return (
        "tool_calls"
        if result.tool_calls and result.finish_reason == "stop"
        else result.finish_reason
    )


def _messages(fields: Fields) -> list[Message]:
    messages = fields.take("messages")
    if not isinstance(messages, list) or not messages:
        raise fields.error("messages", "must be a list with at least one message")
    checked: list[Message] = []
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or str(message.get("role")) not in ROLES:
            raise fields.error(f"messages[{index}].role", f"must be one of {', '.join(ROLES)}")
        parts = message["content"] if isinstance(message.get("content"), list) else []
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
            raise fields.error(f"messages[{index}].content", "can only have parts of type text")
        for name in "audio", "function_call":
            if message.get(name):
                raise fields.error(f"messages[{index}].{name}", "is not supported")
        given = {key: value for key, value in message.items() if value is not None}
        checked.append(given | {"role": ROLES[message["role"]]})
    return checked


def _tools(fields: Fields) -> list[Any] | None:
    tools = fields.take("tools", [])
    if not isinstance(tools, list):
        raise fields.error("tools", "must be a list")
    for index, tool in enumerate(tools):
        entry = Fields(tool, f"tools[{index}].")
        entry.choice("type", "function")
        entry.within("function").choice("strict", False)  # nothing holds arguments to their schema
    return tools if fields.choice("tool_choice", "auto", "none") == "auto" else None


def _think(fields: Fields) -> bool | None:
    """Models have thinking on or off, and no levels."""
    variables = fields.within("chat_template_kwargs")
    think = variables.flag("enable_thinking", None)
    variables.finish()
    return False if fields.choice("reasoning_effort", None, "none") else think


def _schema(fields: Fields) -> Json | None:
    wanted = fields.within("response_format")
    kind = wanted.choice("type", "text", "json_object", "json_schema")
    schema = wanted.within("json_schema").take("schema") if kind == "json_schema" else None
    wanted.finish()
    if kind == "json_schema" and not isinstance(schema, dict):
        raise ApiError("response_format.json_schema.schema must be an object", "response_format")
    return {"type": "object"} if kind == "json_object" else schema
