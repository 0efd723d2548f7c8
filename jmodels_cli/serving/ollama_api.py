"""Ollama's API: /api/chat, /api/generate, and its two routes for embeddings."""

import json
import time
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from jmodels_cli.chat.calls import Call
from jmodels_cli.chat.messages import Message, text_part, turn_starts, without_turns
from jmodels_cli.chat.templates import Chat, Context, Prompt
from jmodels_cli.errors import JModelsError, check_text
from jmodels_cli.files.pictures import Picture
from jmodels_cli.generation.embedding import unit
from jmodels_cli.generation.loop import Generation
from jmodels_cli.options import Options
from jmodels_cli.serving import history
from jmodels_cli.serving.config import seconds_of
from jmodels_cli.serving.embeddings_api import PooledJob
from jmodels_cli.serving.job import (
    Job,
    Stay,
    call_with_id,
    described_logprobs,
    function_tools,
    tool_call,
    whole_parts,
)
from jmodels_cli.serving.protocol import ApiError, Fields, Json, Protocol, encode_json, timestamp
from jmodels_cli.serving.request_options import MAX_TOP_LOGPROBS, sampling, with_thinking
from jmodels_cli.tokenizer import ContextError

VERSION = "0.24.0"  # Clients decide by Ollama's version which features to use.
# Ollama samples so where neither the model nor the request says otherwise.
USUAL: Options = {"temp": 0.8, "top_k": 40, "top_p": 0.9}
# These say where and how fast a model runs, or tune what is never done here.
IDLE_OPTIONS = (
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "use_mmap"),
    *("use_mlock", "f16_kv", "vocab_only", "logits_all", "draft_num_predict", "num_keep"),
)
# Turns are dropped once a reply would have less room than this. It then gets its share.
LEAST_REPLY_TOKENS = 512
REPLY_SHARE = 1 / 4
PROMPT_PROGRESS_SECONDS = 0.25
# Each of these routes would download, write or delete.
REFUSED = {
    "pull": "a request never downloads a model; run `jmodels pull NAME` on the server's machine",
    "push": "jmodels uploads nothing; `jmodels convert` writes a GGUF file to share",
    "create": "a request never creates a model; use `jmodels serve --config` or `jmodels convert`",
    "copy": "a request never copies a model; `jmodels serve --config` gives it another name",
    "delete": "a request never deletes a model; run `jmodels rm NAME` on the server's machine",
    "blobs/{digest}": "a request never stores a file; `jmodels serve --models-dir` offers yours",
}


class Lines(Protocol):
    stream_type = b"application/x-ndjson"
    keep_alive = b" "  # Clients fail on an empty line, and JSON may start with spaces.
    stream_end = b""
    prefix = "/api/"

    def error_body(self, error: ApiError) -> Json:
        return {"error": str(error)}

    def encode_event(self, event: Json) -> bytes:
        return encode_json(event) + b"\n"


def _keep_alive(fields: Fields) -> float | None:
    try:
        return None if (given := fields.take("keep_alive", "")) == "" else seconds_of(given)
    except JModelsError as error:
        raise ApiError(str(error), "keep_alive") from None


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # Clients divide by these.


class OllamaJob(Job):
    PROTOCOL = Lines()

    def _durations(self) -> Json:
        arrival = self._service.arrival
        return {
            "total_duration": _nanoseconds(time.monotonic() - arrival),
            "load_duration": _nanoseconds(self._started - arrival),
            "prompt_eval_count": self.tokens["prompt"],
        }

    def _read_options(self, fields: Fields) -> tuple[Fields, int]:
        """Returns the `options`, and the context that they ask for."""
        fields.take("runner")
        options = fields.within("options")
        for name in IDLE_OPTIONS:
            options.take(name)
        size = self._model.context.size
        asked = options.integer("num_ctx", 0, -1)
        return options, min(asked, size) if asked > 0 else size


class ReplyJob(OllamaJob):
    """The two routes that generate differ in their prompts, and in where a piece of text goes."""

    TAKES_PICTURES = True
    FORMAT_FIELD = "format"
    INPUTS: ClassVar[tuple[str, ...]]  # Without these, a request only loads or unloads its model.

    @classmethod
    def stay(cls, fields: Fields) -> Stay:
        keep_alive = _keep_alive(fields)
        if any(fields.take(name) for name in cls.INPUTS):
            return Stay(keep_alive)
        reason = "unload" if keep_alive == 0 else "load"
        ending = {"created_at": timestamp(), "done": True, "done_reason": reason}
        return Stay(keep_alive, cls._said("", "", []) | ending)

    @staticmethod
    @abstractmethod
    def _said(text: str, thinking: str, calls: list[Json]) -> Json: ...

    @abstractmethod
    def _read_prompt(self, fields: Fields, chat: Chat, most_tokens: int) -> Prompt:
        """`chat` has all but its messages and tools."""

    def _read(self, fields: Fields) -> None:
        self.is_streamed = fields.flag("stream", True)
        if fields.flag("return_progress", False):  # It is llama.cpp's name.
            self.progress_seconds = PROMPT_PROGRESS_SECONDS
        fields.refuse_unless("shift", False)
        fields.refuse_unless("_debug_render_only", False)
        options = self._read_sampling(fields)
        if (schema := fields.take("format", "")) not in ("", "json") and type(schema) is not dict:
            raise fields.error("format", 'must be "json" or a JSON schema')
        if schema != "":
            options["json_schema"] = {"type": "object"} if schema == "json" else schema
        top = fields.integer("top_logprobs", 0, 0, MAX_TOP_LOGPROBS)
        options["logprobs"] = top if fields.flag("logprobs", False) else None

        chat = with_thinking(Chat([], constrains_answer=schema != ""), fields, None)
        if chat.think and not self._model.chat_format.can_think:
            raise ApiError(f"{self._service.name} does not support thinking", "think")
        prompt = self._read_prompt(fields, chat, options["max_tokens"])
        fields.finish()
        room = self._context.room_after(prompt.tokens)
        if self._context != self._model.context:
            options["max_tokens"] = min(options["max_tokens"], room)
        self._prompt_tokens = len(prompt.tokens)
        self._add(prompt, options)
        self._generation: Generation | None = self._pending[0]

    def _read_sampling(self, fields: Fields) -> Options:
        given, ctx_size = self._read_options(fields)
        self._context = Context(ctx_size)
        limit = given.integer("num_predict", self._usual.get("max_tokens", -1), -2)
        given.refuse_unless("penalize_newline", True)
        asked_seed = given.integer("seed", -1, -1, (1 << 64) - 1)
        seed = self._usual["seed"] if asked_seed < 0 else asked_seed
        options = sampling(given, self._model, USUAL | self._usual, max(limit, -1), seed, "stop")
        given.finish()
        return options

    def _pictures(self, fields: Fields, is_new: bool) -> list[history.Part]:
        def read(data: object, name: str) -> Picture:
            text = check_text(name, data)
            if text.startswith("data:"):
                return Picture.of_url(text, name)
            return Picture.of_base64(text, name)

        refuse = partial(fields.error, "images") if is_new else None
        return [self._attachments.picture(read, data, refuse) for data in fields.array("images")]

    def events(self) -> Iterator[Json]:
        generation = self._next_generation()
        calls = 0
        for kind, piece in whole_parts(generation):
            if kind == "call":
                said = self._said("", "", [_call(calls, call_with_id(generation, piece))])
                calls += 1
            elif kind == "text":
                said = self._said(piece, "", [])
            elif kind == "reasoning":
                said = self._said("", piece, [])
            else:
                continue
            yield self._chunk(said, generation)
        yield self._ending(generation, self._said("", "", []))

    def response(self) -> Json:
        generation = self._next_generation()
        result = generation.result()
        whole = (call for call in generation.reply.calls if call.is_whole)
        calls = [_call(index, call) for index, call in enumerate(whole)]
        return self._ending(generation, self._said(result.text, result.reasoning, calls))

    def progress(self) -> list[Json]:
        if not (generation := self._generation):
            return []
        chunk = self._chunk(self._said("", "", []))
        if self.progress_seconds is None:
            return [chunk]
        if (done := generation.prefilled_tokens) is None:
            return []
        counts = {"total": self._prompt_tokens, "cache": generation.cached_tokens}
        return [chunk | {"prompt_progress": counts | {"processed": done}}]

    def _chunk(self, said: Json, generation: Generation | None = None) -> Json:
        chunk = {"model": self._service.name, "created_at": timestamp(), **said, "done": False}
        if generation and (entries := generation.new_logprobs()):
            chunk["logprobs"] = described_logprobs(self._model.tokenizer, entries)
        return chunk

    def _ending(self, generation: Generation, said: Json) -> Json:
        self._generation = None
        result = self._finish(generation)
        count = len(result.token_ids)
        rate = result.decode_tokens_per_s
        return self._chunk(said, generation) | {
            "done": True,
            "done_reason": result.finish_reason,
            **self._durations(),
            "prompt_eval_cached_count": result.cached_tokens,
            "prompt_eval_duration": _nanoseconds(self.seconds["prefill"]),
            "eval_count": count,
            "eval_duration": _nanoseconds(count / rate if rate else 0),
        }


class ChatJob(ReplyJob):
    INPUTS = ("messages",)
    _dropped_turns = 0

    @staticmethod
    def _said(text: str, thinking: str, calls: list[Json]) -> Json:
        extras = {"thinking": thinking, "tool_calls": calls}
        return {"message": {"role": "assistant", "content": text} | _without_empty(extras)}

    def _read_prompt(self, fields: Fields, chat: Chat, most_tokens: int) -> Prompt:
        tools = function_tools(fields)
        messages = self._messages(fields, bool(tools))
        last = messages[-1]
        continues = last["role"] == "assistant" and "tool_calls" not in last and len(messages) > 1
        chat = replace(chat, messages=messages, tools=tools, continues=continues)
        if fields.flag("truncate", True):
            return self._shortened(chat, most_tokens)
        return self._prompt(chat)

    def _shortened(self, chat: Chat, most_tokens: int) -> Prompt:
        """Drops the fewest whole old turns that leave room for a reply. The last one stays."""
        size = self._context.size
        reply = max(1, min(most_tokens, int(size * REPLY_SHARE)))
        older = max(0, len(turn_starts(chat.messages)) - 1)

        def without(count: int) -> Chat:
            return replace(chat, messages=without_turns(chat.messages, count))

        def prompt_within(count: int, tokens: int) -> Prompt | None:
            try:
                prompt = self._prompt(without(count))
            except ContextError:
                return None
            return prompt if len(prompt.tokens) <= tokens else None

        if whole := prompt_within(0, size - min(reply, LEAST_REPLY_TOKENS)):
            return whole
        count = bisect_left(range(older), True, key=lambda n: bool(prompt_within(n, size - reply)))
        prompt = self._prompt(without(count))
        if count:
            self.notes.append(f"dropped {count} of {older + 1} turns to fit {size} tokens")
        self._dropped_turns = count
        return prompt

    def _ending(self, generation: Generation, said: Json) -> Json:
        dropped = _without_empty({"dropped_turns": self._dropped_turns})
        return super()._ending(generation, said) | dropped

    def _messages(self, fields: Fields, has_tools: bool) -> list[Message]:
        if not (entries := fields.each("messages")):
            raise fields.error("messages", "must be a list with at least one message")
        messages: list[Message] = []
        unanswered: list[Json] = []
        for index, entry in enumerate(entries):
            role = entry.text("role").lower()
            if role not in ("system", "developer", "user", "assistant", "tool"):
                raise entry.error("role", "must be system, user, assistant or tool")
            is_last_user = index == len(entries) - 1 and role == "user"
            earlier_role = messages[-1]["role"] if messages else None
            is_new = is_last_user and history.may_refuse(earlier_role, has_tools)
            message: Json = {"role": role, "content": entry.text("content", "")}
            if pictures := self._pictures(entry, is_new):
                message["content"] = [*pictures, text_part(message["content"])]
            if thinking := entry.text("thinking", ""):
                message["reasoning_content"] = thinking
            if calls := entry.each("tool_calls"):
                unanswered = [_past_call(call, f"call_{index}_{n}") for n, call in enumerate(calls)]
                message["tool_calls"] = unanswered.copy()
            if role == "tool":
                message |= _answered(entry, unanswered)
            messages.append(message)
        return messages


class GenerateJob(ReplyJob):
    INPUTS = "prompt", "suffix", "images"

    @staticmethod
    def _said(text: str, thinking: str, calls: list[Json]) -> Json:
        return {"response": text} | _without_empty({"thinking": thinking})

    def _read_prompt(self, fields: Fields, chat: Chat, most_tokens: int) -> Prompt:
        """A prompt is never shortened, since it has no turns to drop."""
        fields.flag("truncate", True)
        if fields.text("template", ""):
            raise fields.error("template", "is not supported; write the prompt out, with raw")
        text, suffix, system = (fields.text(name, "") for name in ("prompt", "suffix", "system"))
        pictures = [p for p in self._pictures(fields, is_new=True) if isinstance(p, Picture)]
        earlier = self._earlier_tokens(fields)
        is_raw = fields.flag("raw", False)
        is_plain = is_raw or bool(suffix) or not self._model.chat_format.available
        self._returns_context = not (is_raw or pictures)
        if system and is_plain:
            raise fields.error("system", "needs a chat template, and no raw or suffix")
        if earlier and (pictures or is_raw or suffix):
            raise fields.error("context", "cannot go with images, raw or suffix; use /api/chat")
        if suffix and pictures:
            raise fields.error("suffix", "cannot go with images")

        if suffix:
            return self._infill(text, suffix)
        if is_plain:
            prompt = self._model.plain_prompt(text, is_raw, pictures)
        else:
            said = {"role": "user", "content": [*pictures, text_part(text)]}
            opening = [{"role": "system", "content": system}] if system else []
            prompt = self._prompt(replace(chat, messages=[*opening, said]))
        if not earlier:
            return prompt
        opener = self._model.tokenizer.opener
        own = prompt.tokens[len(opener) :] if prompt.tokens[:1] == opener else prompt.tokens
        return Prompt(earlier + own, prompt.syntax)

    def _earlier_tokens(self, fields: Fields) -> list[int]:
        given = fields.array("context")
        try:
            return self._model.tokenizer.checked(given, self._context.size)
        except JModelsError as error:
            raise fields.error("context", f"cannot be used: {error}") from None

    def _ending(self, generation: Generation, said: Json) -> Json:
        ending = super()._ending(generation, said)
        return ending | {"context": generation.tokens} if self._returns_context else ending


class EmbedJob(OllamaJob, PooledJob):
    TASK = "embed"

    @classmethod
    def stay(cls, fields: Fields) -> Stay:
        keep_alive = _keep_alive(fields)
        return Stay(
            keep_alive, {"embeddings": []} if fields.take("input", "") in ("", []) else None
        )

    def _read(self, fields: Fields) -> None:
        given = fields.take("input")
        self._size = fields.integer("dimensions", None, 0, self._model.embedder.width)
        items = self._counted(fields, "input", [given] if isinstance(given, str) else given)
        self._read_texts(fields, items, fields.flag("truncate", True))

    def _read_texts(self, fields: Fields, items: Iterator[tuple[Any, str]], cuts: bool) -> None:
        """Of the `options`, only the context can change a vector."""
        _, ctx_size = self._read_options(fields)
        fields.finish()
        text_format = self._model.text_format.within(ctx_size)
        prefix = text_format.prefix()
        self._texts = []
        shortened = 0
        for item, name in items:
            encode = partial(text_format.single, check_text(name, item), name, prefix=prefix)
            try:
                self._texts.append(encode())
            except ContextError:
                if not cuts:
                    raise
                self._texts.append(encode(truncate=True))
                shortened += 1
        if shortened:
            self.notes.append(f"cut {shortened} of {len(self._texts)} texts to {ctx_size} tokens")

    def response(self) -> Json:
        embedder = self._model.embedder
        with self._computing():
            vectors = list(embedder.vectors(self._texts, self._size, self._cancellation.is_set))
        if not embedder.gives_units:
            vectors = list(map(unit, vectors))
        rows = [vector.tolist for vector in vectors]
        return {"model": self._service.name, "embeddings": rows, **self._durations()}


class OldEmbedJob(EmbedJob):
    """/api/embeddings takes one text, and gives the vector as the model does."""

    @classmethod
    def stay(cls, fields: Fields) -> Stay:
        return Stay(_keep_alive(fields), None if fields.take("prompt") else {"embedding": []})

    def _read(self, fields: Fields) -> None:
        self._read_texts(fields, iter([(fields.take("prompt"), "prompt")]), self._service.truncate)

    def response(self) -> Json:
        with self._computing():
            [vector] = self._model.embedder.vectors(self._texts, None, self._cancellation.is_set)
        return {"embedding": vector.tolist()}


def _without_empty(values: Json) -> Json:
    return {key: value for key, value in values.items() if value}


def _call(index: int, call: Call) -> Json:
    function = {"index": index, "name": call.name, "arguments": json.loads(call.arguments)}
    return {"id": call.id, "function": function}


def _past_call(call: Fields, default_id: str) -> Json:
    function = call.within("function")
    arguments = history.past_arguments(function.take("arguments", {}))
    return tool_call(call.text("id", "") or default_id, function.text("name"), arguments)


def _answered(result: Fields, unanswered: list[Json]) -> Json:
    """Finds a result's call by its id, or else by its tool's name, or else by their order."""
    id = result.text("tool_call_id", "")
    name = result.text("tool_name", "") or result.text("name", "")
    fitting = [call for call in unanswered if call["id"] == id]
    fitting += [call for call in unanswered if call["function"]["name"] == name]
    if call := next(iter(fitting + unanswered), None):
        unanswered.remove(call)
        id = call["id"]
        name = call["function"]["name"]
    return _without_empty({"tool_call_id": id, "name": name})
