"""OpenAI's chat and completions APIs: from a request's body to its response, whole or in chunks."""

import json
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from jmodels_cli.chat.templates import Message, Prompt
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.loop import Generation
from jmodels_cli.generation.result import LogProbability, Result, TokenLogProbabilities
from jmodels_cli.options import DEFAULT_MAX_TOKENS, Options
from jmodels_cli.serving.protocol import (
    ApiError,
    Cancellation,
    Fields,
    Json,
    as_api_errors,
    parse_json,
)
from jmodels_cli.tokenizer import too_long

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 4_000_000  # A response holds about 80 bytes for each.
DEFAULT_COMPLETION_TOKENS = 16
TOO_MANY_CHOICES = f"and n together must make {MAX_CHOICES} choices or fewer"
# This cannot match within a string, where the quotes would be escaped.
TOKEN_IDS = re.compile(rb'"prompt"\s*:\s*(\[[\[\]0-9, \t\r\n]*)')

ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}
DELTA_KEYS = {"reasoning": "reasoning_content", "text": "content"}
# These fields are hints and bookkeeping. There is one model, and it answers to any name.
WITHOUT_EFFECT = (
    "metadata",
    "model",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
# Clients often send these fields with the value that does nothing, which alone is accepted.
ONLY_VALUES: dict[str, object] = {
    "best_of": 1,
    "frequency_penalty": 0,
    "logit_bias": {},
    "modalities": ["text"],
    "presence_penalty": 0,
    "suffix": "",
    "verbosity": "medium",
}


class Job(ABC):
    """A request that has been checked. Its choices are generated one after another, on the thread
    that passes `response` or `chunks` to `encode_json`."""

    ID_PREFIX: str
    RESPONSE_OBJECT: str
    CHUNK_OBJECT: str

    def __init__(
        self,
        model: LoadedModel,
        name: str,
        fields: Fields,
        cancellation: Cancellation,
        default_seed: int | None,
    ) -> None:
        self._model, self._cancellation = model, cancellation
        self.is_streamed = fields.flag("stream", False)
        stream_options = fields.within("stream_options")
        self._streams_usage = stream_options.flag("include_usage", False)
        stream_options.flag("include_obfuscation", False)
        stream_options.finish()
        self.id = f"{self.ID_PREFIX}-{uuid.uuid4().hex}"
        self._head = {"id": self.id, "created": int(time.time()), "model": name}
        self._pending, self._choices_per_prompt = deque[Generation](), 1
        self._tokens = Counter[str]()
        self._read(fields, default_seed)

    def response(self) -> Json:
        def choice(index: int) -> Json:
            return {"index": index, **self._choice(index, self._next_generation())}

        choices = [partial(choice, index) for index in range(len(self._pending))]
        kind = self.RESPONSE_OBJECT
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage}

    def chunks(self) -> Iterator[Json]:
        head: Json = {**self._head, "object": self.CHUNK_OBJECT}
        if self._streams_usage:
            head["usage"] = None
        for index in range(len(self._pending)):
            for choice in self._choice_chunks(index, self._next_generation()):
                yield head | {"choices": [{"index": index, "finish_reason": None, **choice}]}
        if self._streams_usage:
            yield head | {"choices": [], "usage": self._usage()}

    @abstractmethod
    def _read(self, fields: Fields, default_seed: int | None) -> None:
        """Reads the route's own fields, and calls `_start`."""

    @abstractmethod
    def _choice(self, index: int, generation: Generation) -> Json: ...

    @abstractmethod
    def _choice_chunks(self, index: int, generation: Generation) -> Iterator[Json]: ...

    def _start(self, prompts: list[Prompt], choices: list[Options], top_field: str) -> None:
        """Sets up a generation for each choice of each prompt. `top_field` is the name under which
        this route asks for alternatives to each token."""
        options, scored_tokens = choices[0], 0
        for prompt in prompts:
            scored_tokens += min(
                options["max_tokens"], self._model.context.room_after(prompt.tokens)
            )
            scored_tokens += len(prompt.tokens) if options.get("prompt_logprobs") else 0
        top = options["logprobs"]
        if top is not None and (count := scored_tokens * len(choices) * (top + 1)) > MAX_LOGPROBS:
            raise ApiError(
                f"the response could hold {count} log-probabilities, and the limit is "
                f"{MAX_LOGPROBS}; lower max_tokens, n or {top_field}, or split the request",
                top_field,
            )
        self._choices_per_prompt = len(choices)
        for prompt in prompts:
            for options in choices:
                self._cancellation.check()
                self._pending.append(Generation(self._model, prompt, options))

    def _next_generation(self) -> Generation:
        """Gives a generation away, so that its memory is freed once its choice is written."""
        self._cancellation.watch(generation := self._pending.popleft())
        return generation

    def _finish(self, index: int, generation: Generation) -> Result:
        """Runs a choice to its end and counts its tokens. It raises if the choice was cut short."""
        result = generation.result()
        self._cancellation.check()
        self._tokens["completion"] += len(result.token_ids)
        if index % self._choices_per_prompt == 0:
            self._tokens.update(prompt=result.prompt_tokens, cached=result.cached_tokens)
        return result

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._tokens["prompt"],
            "completion_tokens": self._tokens["completion"],
            "total_tokens": self._tokens["prompt"] + self._tokens["completion"],
            "prompt_tokens_details": {"cached_tokens": self._tokens["cached"]},
        }


class ChatJob(Job):
    ID_PREFIX, RESPONSE_OBJECT = "chatcmpl", "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def _read(self, fields: Fields, default_seed: int | None) -> None:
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
        choices = _choice_options(fields, DEFAULT_MAX_TOKENS, default_seed)
        fields.finish()

        for options in choices:
            options.update({"json_schema": schema, "logprobs": top if self._has_logprobs else None})
            options["max_tokens"] = options["max_tokens"] if limit is None else limit
        self._cancellation.check()
        prompt = self._model.chat_prompt(messages, tools, think, constrained=schema is not None)
        self._start([prompt], choices, "top_logprobs")

    def _choice(self, index: int, generation: Generation) -> Json:
        result = self._finish(index, generation)
        message: Json = {"role": "assistant", "content": result.text, "refusal": None}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": self._calls(result)}
        logprobs = self._logprobs(result.logprobs or [])
        return {"message": message, "logprobs": logprobs, "finish_reason": _finish_reason(result)}

    def _choice_chunks(self, index: int, generation: Generation) -> Iterator[Json]:
        yield {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        for kind, piece in generation:
            logprobs = self._logprobs(generation.new_logprobs())
            yield {"delta": {DELTA_KEYS[kind]: piece}, "logprobs": logprobs}
        result = self._finish(index, generation)
        for number, call in enumerate(self._calls(result)):
            yield {"delta": {"tool_calls": [{"index": number, **call}]}, "logprobs": None}
        logprobs = self._logprobs(generation.new_logprobs())
        yield {"delta": {}, "logprobs": logprobs, "finish_reason": _finish_reason(result)}

    def _calls(self, result: Result) -> list[Json]:
        calls = []
        for call in result.tool_calls[: self._most_calls]:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            calls.append({**call, "function": {**call["function"], "arguments": arguments}})
        return calls

    def _logprobs(self, entries: list[TokenLogProbabilities]) -> Json | None:
        def described(entry: LogProbability) -> Json:
            piece = self._model.tokenizer.piece(entry["token_id"])
            text = piece.decode(errors="replace")
            return {"token": text, "bytes": list(piece), "logprob": entry["logprob"]}

        def with_alternatives(entry: TokenLogProbabilities) -> Json:
            return described(entry) | {"top_logprobs": list(map(described, entry["top_logprobs"]))}

        content = [partial(with_alternatives, entry) for entry in entries]
        return {"content": content, "refusal": None} if self._has_logprobs else None


class CompletionJob(Job):
    ID_PREFIX, RESPONSE_OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def _read(self, fields: Fields, default_seed: int | None) -> None:
        self._echoes = fields.flag("echo", False)
        self._top = fields.integer("logprobs", None, 0, MAX_TOP_LOGPROBS)
        choices = _choice_options(fields, DEFAULT_COMPLETION_TOKENS, default_seed)
        self._given = _prompts(fields, len(choices))
        fields.finish()

        for options in choices:
            options["logprobs"] = self._top
            options["prompt_logprobs"] = self._echoes and self._top is not None
        # The longest prompt is the likeliest not to fit, so it is tried before work goes to others.
        encoded = {}
        for index, given in sorted(enumerate(self._given), key=lambda pair: -len(pair[1])):
            self._cancellation.check()
            encoded[index] = self._model.plain_prompt(given)
            self._model.context.room_after(encoded[index].tokens)
        self._prompts = [encoded[index] for index in sorted(encoded)]
        self._start(self._prompts, choices, "logprobs")

    def _choice(self, index: int, generation: Generation) -> Json:
        chunks = list(self._choice_chunks(index, generation))
        scores = [chunk["logprobs"] for chunk in chunks]
        merged = scores[0] and {
            key: [item for part in scores for item in part[key]] for key in scores[0]
        }
        return chunks[-1] | {"text": "".join(chunk["text"] for chunk in chunks), "logprobs": merged}

    def _choice_chunks(self, index: int, generation: Generation) -> Iterator[Json]:
        number = index // self._choices_per_prompt
        given, tokens = self._given[number], self._prompts[number].tokens
        prompt = given if isinstance(given, str) else self._model.tokenizer.decode(tokens)
        # A plain prompt has no thinking, so every part is text.
        pieces = (piece for _, piece in generation)
        piece = next(pieces, None)  # The prompt's scores are known once its prefill is over.
        self._cancellation.check()
        if self._echoes:
            scores = [None, *generation.prompt_logprobs]
            yield {"text": prompt, "logprobs": self._logprobs(tokens, scores, 0)}
        offset = len(prompt)
        while True:
            entries = generation.new_logprobs()
            logprobs = self._logprobs([entry["token_id"] for entry in entries], entries, offset)
            offset += sum(map(len, logprobs["tokens"])) if logprobs else 0
            if piece is None:
                break
            yield {"text": piece, "logprobs": logprobs}
            piece = next(pieces, None)
        reason = self._finish(index, generation).finish_reason
        yield {"text": "", "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(
        self, tokens: list[int], entries: Sequence[TokenLogProbabilities | None], offset: int
    ) -> Json | None:
        """Lists the tokens with their scores. The entry for a prompt's first token is None."""
        if self._top is None:
            return None
        texts = list(map(self._text, tokens))
        return {
            "tokens": texts,
            "text_offset": list(accumulate(map(len, texts), initial=offset))[:-1],
            "token_logprobs": [entry and entry["logprob"] for entry in entries],
            "top_logprobs": [entry and partial(self._alternatives, entry) for entry in entries],
        }

    def _alternatives(self, entry: TokenLogProbabilities) -> dict[str, float]:
        """Scores the top tokens and the chosen one. Of two with one text, the likelier stays."""
        alternatives: dict[str, float] = {}
        for item in *entry["top_logprobs"], entry:
            alternatives.setdefault(self._text(item["token_id"]), item["logprob"])
        return alternatives

    def _text(self, token: int) -> str:
        return self._model.tokenizer.piece(token).decode(errors="replace")


ROUTES: dict[str, type[Job]] = {
    "/v1/chat/completions": ChatJob,
    "/v1/completions": CompletionJob,
}


def parse_body(model: LoadedModel, route: str, data: bytes) -> object:
    """Parses a request, but first measures the token ids in it. Parsing millions of them would take
    a hundred MiB, and no other thread could run meanwhile."""
    if ROUTES[route] is CompletionJob and (found := TOKEN_IDS.search(data)):
        *lists, rest = found[1].split(b"]", MAX_CHOICES + 1)
        if b"]" in rest:
            raise ApiError(f"prompt {TOO_MANY_CHOICES}", "prompt")
        for ids in lists:
            if (count := ids.count(b",", ids.rfind(b"[")) + 1) > model.context.size:
                with as_api_errors(400):
                    raise too_long(count, model.context.size)
    return parse_json(data)


def prepare(
    model: LoadedModel,
    name: str,
    route: str,
    body: object,
    cancellation: Cancellation,
    default_seed: int | None = None,
) -> Job:
    """Checks and tokenizes a request, and generates nothing yet. `name` is the model's."""
    with as_api_errors(400):
        return ROUTES[route](model, name, Fields(body), cancellation, default_seed)


def _finish_reason(result: Result) -> str:
    has_called = result.tool_calls and result.finish_reason == "stop"
    return "tool_calls" if has_called else result.finish_reason


def _choice_options(fields: Fields, max_tokens: int, default_seed: int | None) -> list[Options]:
    """Reads the fields that both routes have, and returns the options of each of `n` choices."""
    for name in WITHOUT_EFFECT:
        fields.take(name)
    for name, value in ONLY_VALUES.items():
        fields.choice(name, value)
    options: Options = {
        "max_tokens": fields.integer("max_tokens", max_tokens, 0),
        "stop": _stops(fields),
        "temp": fields.number("temperature", 1, 0, 2),
        "top_p": fields.number("top_p", 1, 0, 1),
        "top_k": max(0, fields.integer("top_k", 0, -1)),
        "min_p": fields.number("min_p", 0, 0, 1),
        "repeat_penalty": fields.number("repeat_penalty", 1, 0.01, 100),
        "ignore_eos": fields.flag("ignore_eos", False),
    }
    seed = fields.integer("seed", default_seed, -(1 << 63), (1 << 64) - 1)
    count = fields.integer("n", 1, 1, MAX_CHOICES)
    return [
        {**options, "seed": None if seed is None else (seed + n) % (1 << 64)} for n in range(count)
    ]


def _stops(fields: Fields) -> list[str]:
    stop = fields.take("stop", [])
    stops = stop if isinstance(stop, list) else [stop]
    if len(stops) > MAX_STOPS or not all(
        isinstance(text, str) and 0 < len(text) <= MAX_STOP_CHARACTERS for text in stops
    ):
        raise fields.error(
            "stop", f"must be up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters"
        )
    return stops


def _prompts(fields: Fields, choices: int) -> list[str | list[int]]:
    prompt = fields.take("prompt")
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_several else [prompt]
    if len(prompts) * choices > MAX_CHOICES:
        raise fields.error("prompt", TOO_MANY_CHOICES)
    if not all(isinstance(item, str | list) for item in prompts):
        raise fields.error("prompt", "must be a string, a list of token ids, or a list of those")
    return list(prompts)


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
        # Nothing holds a call's arguments to their schema.
        entry.within("function").choice("strict", False)
    return tools if fields.choice("tool_choice", "auto", "none") == "auto" else None


def _think(fields: Fields) -> bool | None:
    """Reads the switch for thinking. Models have it on or off, and know no levels of effort."""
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
