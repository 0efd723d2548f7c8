"""What the routes that generate share: the chat, the blocks of a reply, and its generations."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from jmodels_cli.chat.calls import Call, Part
from jmodels_cli.chat.json_schema import SchemaError
from jmodels_cli.chat.messages import with_default_system
from jmodels_cli.chat.replies import Syntax
from jmodels_cli.chat.templates import Chat, Prompt
from jmodels_cli.chat.text_grammars import GrammarError
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.loop import Generation
from jmodels_cli.generation.result import LogProbability, Result, TokenLogProbabilities
from jmodels_cli.options import Options
from jmodels_cli.serving.history import Attachments
from jmodels_cli.serving.listings import Preset
from jmodels_cli.serving.protocol import (
    ApiError,
    Cancellation,
    Fields,
    Json,
    Protocol,
    as_api_errors,
)
from jmodels_cli.serving.request_options import constraint, sampling
from jmodels_cli.tokenizer import Tokenizer

Step = Literal["start", "piece", "stop"]

# These fields are hints and bookkeeping, apart from the model, which has been chosen by now.
WITHOUT_EFFECT = (
    "cache_control",
    "client_metadata",
    "keep_alive",
    "metadata",
    "model",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)


@dataclass(frozen=True)
class Service:
    """A model, and how it is served."""

    model: LoadedModel
    name: str  # Responses call the model by this name.
    parse_special: bool = False
    truncate: bool = False  # Texts to embed or rerank are cut, unless a request says otherwise.
    preset: Preset = field(default_factory=Preset)
    arrival: float = field(default_factory=time.monotonic)  # The request came at this time.


class Stay(NamedTuple):
    """What a request says of its model's time in memory."""

    keep_alive: float | None = None
    answer: Json | None = None  # A request that has one only loads the model, or at 0 unloads it.


@dataclass
class Block:
    """A run of thinking or of text, or one call, as the APIs that list a reply's items see it."""

    kind: Literal["reasoning", "text", "call"]
    call: Call | None = None
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # The reply ended within it, at a limit or a failure.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def whole_parts(generation: Generation) -> Iterator[Part]:
    """Yields a reply's parts, but holds each call back until it is whole. Clients run whatever they
    can parse of a call, and no API can take one back. A call that breaks comes as text instead."""
    held: list[Part] = []
    call = None
    for part in generation:
        kind, piece = part
        if kind != "arguments":
            held.clear()
            call = call_with_id(generation, piece) if kind == "call" else None
        held.append(part)
        if call is None or call.is_whole:
            yield from held
            held.clear()


def call_with_id(generation: Generation, id: str) -> Call:
    return next(call for call in reversed(generation.reply.calls) if call.id == id)


def blocks_of(generation: Generation) -> Iterator[tuple[Step, Block]]:
    """Groups a reply into blocks. The last block is stopped even if the generation fails."""
    block = None
    try:
        for kind, piece in whole_parts(generation):
            if kind != "arguments" and (not block or kind == "call" or kind != block.kind):
                if block:
                    yield "stop", block
                block = Block(kind, call_with_id(generation, piece) if kind == "call" else None)
                yield "start", block
            if block and kind != "call":
                block.pieces.append(piece)
                yield "piece", block
    except Exception:
        yield from _last_step(block, is_cut=True)
        raise
    yield from _last_step(block, is_cut=generation.finish_reason != "stop")


def _last_step(block: Block | None, is_cut: bool) -> Iterator[tuple[Step, Block]]:
    if block:
        block.is_cut = is_cut and not block.call
        yield "stop", block


class Job(ABC):
    """A request that has been checked. It is generated on the thread that reads `events`, or that
    calls `response` and encodes its result."""

    TASK: str | None = "generate"  # The model must be one that does this.
    TAKES_PICTURES = False
    ID_PREFIX = ""
    PROTOCOL = Protocol()
    FORMAT_FIELD = "response_format"  # The API's own field for a schema.

    def __init__(
        self, service: Service, fields: Fields, cancellation: Cancellation, default_seed: int | None
    ) -> None:
        self._service = service
        self._model = service.model.require(self.TASK)
        self._cancellation = cancellation
        self._usual: Options = {"seed": default_seed}
        self._usual |= self._model.recommended | service.preset.options
        self.id = f"{self.ID_PREFIX}{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._started = time.monotonic()
        self.is_streamed = False
        self.progress_seconds: float | None = None  # Its client wants `progress` this often.
        self.notes: list[str] = []  # The log says what was dropped or cut.
        self.seconds = defaultdict[str, float](float)
        self._pending = deque[Generation]()
        self.tokens = Counter[str]()
        self.rates: tuple[float | None, float | None] = None, None  # Prefill comes first.
        self.lacked_memory = False  # An answer ended for that reason, and not at its limit.
        for name in WITHOUT_EFFECT:
            fields.take(name)
        self._caches_prompt = fields.flag("cache_prompt", True)
        self._constraint_field = self.FORMAT_FIELD
        self._attachments = Attachments(self._model.sight.projector.blindness)
        with self.reporting(400):
            self._read(fields)

    @classmethod
    def stay(cls, fields: Fields) -> Stay:
        """Reads the request before its model is loaded."""
        return Stay()

    @contextmanager
    def reporting(self, status: int) -> Iterator[None]:
        """Turns failures into ApiErrors that name this request's fields."""
        with as_api_errors(status):
            try:
                yield
            except (GrammarError, SchemaError) as error:
                is_of_tools = isinstance(error, SchemaError) and error.of_tools
                name = "tools" if is_of_tools else self._constraint_field
                raise ApiError(f"in {name}, {error}", name) from None

    @property
    def computes(self) -> bool:
        return bool(self._pending)

    @abstractmethod
    def _read(self, fields: Fields) -> None:
        """Reads the route's fields, and calls `_add` for each generation."""

    @abstractmethod
    def response(self) -> Json: ...

    def events(self) -> Iterator[Json]:
        yield self.response()

    def outgoing(self, event: Json) -> list[Json]:
        """Returns what to send for one of `events`. It and `progress` never run at once."""
        return [event]

    def progress(self) -> list[Json]:
        """Returns events that add nothing to the stream so far, on any thread. Agents give up on
        a stream that has had only comments for some minutes, as it may during a long prompt."""
        return []

    def failure(self, error: ApiError) -> Json:
        """Returns the event that ends a stream which has failed."""
        return self.PROTOCOL.error_body(error)

    def _options(
        self, fields: Fields, max_tokens: int, schema: object, stop_field: str = "stop"
    ) -> Options:
        """Reads the fields that choose tokens. `schema` is that of the FORMAT_FIELD."""
        usual = self._usual
        options = sampling(fields, self._model, usual, max_tokens, usual["seed"], stop_field)
        self._constraint_field, constraints = constraint(fields, self.FORMAT_FIELD, schema)
        return options | constraints

    def _add(self, prompt: Prompt, options: Options) -> None:
        self._cancellation.check()
        options = options | {"prompt_cache": self._caches_prompt}
        self._pending.append(Generation(self._model, prompt, options))

    def _prompt(self, chat: Chat, must_fit: bool = True) -> Prompt:
        self._cancellation.check()
        preset = self._service.preset
        messages = with_default_system(chat.messages, preset.system)
        think = preset.think if chat.think is None else chat.think
        chat = replace(chat, messages=messages, think=think)
        return self._model.chat_format.encode(chat, must_fit)

    def _infill(self, prefix: str, suffix: str) -> Prompt:
        tokens = self._model.tokenizer.encode_infill(prefix, suffix, self._model.context.size)
        if tokens is None:
            raise ApiError("suffix needs a model with tokens for filling in the middle", "suffix")
        return Prompt(tokens, Syntax())

    def _next_generation(self) -> Generation:
        """Gives a generation away, so that its memory is freed once its choice is written."""
        generation = self._pending.popleft()
        self._cancellation.watch(generation)
        return generation

    def _finish(self, generation: Generation, counts_prompt: bool = True) -> Result:
        """Runs a generation to its end and counts its tokens. It raises if it was cut short."""
        result = generation.result()
        self.tokens.update(completion=len(result.token_ids), reasoning=generation.thinking_tokens)
        if counts_prompt:
            self.tokens.update(prompt=result.prompt_tokens, cached=result.cached_tokens)
        self.rates = self.rates[0] or result.prefill_tokens_per_s, result.decode_tokens_per_s
        for phase, seconds in generation.seconds.items():
            self.seconds[phase] += seconds
        self.lacked_memory |= generation.lacked_memory
        self._cancellation.check()
        return result


def function_tool(fields: Fields, parameters_field: str = "parameters", name: str = "") -> Json:
    """Reads a tool's name, description and schema, and returns it in the form of OpenAI's chats."""
    name = name or fields.text("name")
    function: Json = {"name": name, "description": fields.text("description", "")}
    function["parameters"] = fields.mapping(parameters_field, {"type": "object", "properties": {}})
    if fields.flag("strict", False):
        function["strict"] = True
    return {"type": "function", "function": function}


def function_tools(fields: Fields) -> list[Json]:
    """Reads the `tools` of a chat. The template gets each as it was sent."""
    tools = []
    for entry in fields.each("tools"):
        entry.choice("type", "function")
        function = entry.mapping("function", {})
        function_tool(entry.of(function, "function"))
        given = {key: value for key, value in function.items() if value is not None}
        tools.append({"type": "function", "function": given})
    return tools


def described_logprobs(tokenizer: Tokenizer, entries: list[TokenLogProbabilities]) -> list[object]:
    def described(entry: LogProbability) -> Json:
        piece = tokenizer.piece(entry["token_id"])
        text = piece.decode(errors="replace")
        return {"token": text, "bytes": list(piece), "logprob": entry["logprob"]}

    def with_alternatives(entry: TokenLogProbabilities) -> Json:
        return described(entry) | {"top_logprobs": list(map(described, entry["top_logprobs"]))}

    return [partial(with_alternatives, entry) for entry in entries]


def tool_call(id: str, name: str, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
