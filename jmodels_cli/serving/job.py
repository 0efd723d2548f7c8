"""What the routes that generate share: sampling fields, the chat, and running the generations."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jmodels_cli.chat.calls import Call, Part
from jmodels_cli.chat.messages import Message
from jmodels_cli.chat.templates import OWN_VARIABLES, Chat, Prompt
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.loop import Generation
from jmodels_cli.generation.result import Result
from jmodels_cli.options import Options
from jmodels_cli.serving.protocol import ApiError, Cancellation, Fields, Json

MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
# Agents give up on a stream that has had only comments for some minutes. While a call is held back,
# an event that adds nothing is sent this often.
PROGRESS_SECONDS = 60

Waiting = tuple[Literal["waiting"], str]
Step = Literal["start", "piece", "stop", "waiting"]

# Few templates know of levels, so each one is a budget of thinking tokens too.
EFFORTS = {"minimal": 128, "low": 512, "medium": 2048, "high": None, "xhigh": None, "max": None}
VERBOSITY = {"medium": "", "low": "Keep your answers brief.", "high": "Give detailed answers."}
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


def whole_parts(generation: Generation) -> Iterator[Part | Waiting]:
    """Yields a reply's parts, but holds each call back until it is whole. Clients run whatever they
    can parse of a call, and no API can take one back. A call that breaks comes as text instead."""
    held: list[Part] = []
    call = None
    last_progress = time.monotonic()
    for part in generation:
        kind, piece = part
        if kind != "arguments":
            held.clear()
            call = call_with_id(generation, piece) if kind == "call" else None
        held.append(part)
        if call is None or call.is_whole:
            yield from held
            held.clear()
            last_progress = time.monotonic()
        elif time.monotonic() - last_progress >= PROGRESS_SECONDS:
            yield "waiting", ""
            last_progress = time.monotonic()


def call_with_id(generation: Generation, id: str) -> Call:
    return next(call for call in reversed(generation.reply.calls) if call.id == id)


def blocks_of(
    generation: Generation, parts: Iterator[Part | Waiting]
) -> Iterator[tuple[Step, Block]]:
    """Groups parts into blocks. The last block is stopped even if the generation fails."""
    block = None
    try:
        for kind, piece in parts:
            if kind == "waiting":
                yield "waiting", Block("call")
                continue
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
    ID_PREFIX = ""
    NAMES_EVENTS = False  # Each event of a stream then names its type, and no [DONE] follows.
    SCHEMA_FIELD = "response_format"

    def __init__(
        self, service: Service, fields: Fields, cancellation: Cancellation, default_seed: int | None
    ) -> None:
        self._service, self._model = service, service.model.require(self.TASK)
        self._cancellation = cancellation
        self._default_seed = default_seed
        self.id, self._created = f"{self.ID_PREFIX}{uuid.uuid4().hex}", int(time.time())
        self.is_streamed = False
        self._pending = deque[Generation]()
        self.tokens = Counter[str]()
        self.rates: tuple[float | None, float | None] = None, None  # Prefill comes first.
        self.lacked_memory = False  # An answer ended for that reason, and not at its limit.
        for name in WITHOUT_EFFECT:
            fields.take(name)
        self._caches_prompt = fields.flag("cache_prompt", True)
        self._read(fields)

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

    def failure(self, error: ApiError) -> Json:
        """Returns the event that ends a stream which has failed."""
        return error.body()

    def _sampling(self, fields: Fields, max_tokens: int, stop_field: str = "stop") -> Options:
        """Reads the fields that choose tokens. Those that are unset come from the model's file."""
        usual = self._model.recommended
        repeat_penalty = fields.number(
            "repetition_penalty", usual.get("repeat_penalty", 1), 0.01, 100
        )
        return {
            "max_tokens": self._model.context.size if max_tokens < 0 else max_tokens,
            "stop": _stops(fields, stop_field),
            "temp": fields.number("temperature", usual.get("temp", 1), 0, 2),
            "top_p": fields.number("top_p", usual.get("top_p", 1), 0, 1),
            "top_k": max(0, fields.integer("top_k", usual.get("top_k", 0), -1)),
            "min_p": fields.number("min_p", usual.get("min_p", 0), 0, 1),
            "repeat_penalty": fields.number("repeat_penalty", repeat_penalty, 0.01, 100),
            "presence_penalty": fields.number("presence_penalty", 0, -2, 2),
            "frequency_penalty": fields.number("frequency_penalty", 0, -2, 2),
            "logit_bias": self._logit_bias(fields),
            "ignore_eos": fields.flag("ignore_eos", False),
            "skip_special_tokens": fields.flag("skip_special_tokens", True),
            "seed": _wrapped(fields.integer("seed", self._default_seed, -(1 << 63), (1 << 64) - 1)),
        }

    def _logit_bias(self, fields: Fields) -> dict[int, float]:
        given, size = fields.within("logit_bias"), len(self._model.tokenizer.vocabulary)
        names = given.names()
        if not all(n.isascii() and n.isdigit() and len(n) < 10 and int(n) < size for n in names):
            raise fields.error("logit_bias", f"must have token ids as keys, from 0 to {size - 1}")
        return {int(name): given.number(name, 0, -100, 100) for name in names}

    def _add(self, prompt: Prompt, options: Options) -> None:
        self._cancellation.check()
        options = options | {"prompt_cache": self._caches_prompt}
        self._pending.append(Generation(self._model, prompt, options))

    def _prompt(self, chat: Chat, must_fit: bool = True) -> Prompt:
        self._cancellation.check()
        return self._model.chat_format.encode(chat, must_fit)

    def _next_generation(self) -> Generation:
        """Gives a generation away, so that its memory is freed once its choice is written."""
        self._cancellation.watch(generation := self._pending.popleft())
        return generation

    def _finish(self, generation: Generation, counts_prompt: bool = True) -> Result:
        """Runs a generation to its end and counts its tokens. It raises if it was cut short."""
        result = generation.result()
        self.tokens.update(completion=len(result.token_ids), reasoning=generation.thinking_tokens)
        if counts_prompt:
            self.tokens.update(prompt=result.prompt_tokens, cached=result.cached_tokens)
        self.rates = self.rates[0] or result.prefill_tokens_per_s, result.decode_tokens_per_s
        self.lacked_memory |= generation.lacked_memory
        self._cancellation.check()
        return result


def with_thinking(chat: Chat, fields: Fields, effort: str | None) -> Chat:
    """Applies a level of effort, and the request's own variables for the template."""
    given = fields.within("chat_template_kwargs")
    think = given.flag("enable_thinking", chat.think)
    variables = {name: given.take(name) for name in given.names()}
    if taken := variables.keys() & OWN_VARIABLES:
        raise given.error(min(taken), "is set by the server")
    if effort is None or effort == "none":
        return replace(chat, think=False if effort else think, variables=variables)
    budget = chat.thinking_budget or EFFORTS[effort]
    variables = {"reasoning_effort": effort} | variables
    return replace(chat, think=think is not False, thinking_budget=budget, variables=variables)


def with_verbosity(messages: list[Message], fields: Fields) -> list[Message]:
    """Asks for a short or a long answer, at the end of the leading system messages."""
    text = VERBOSITY[fields.choice("verbosity", *VERBOSITY)]
    at = next((i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")), 0)
    return (
        [*messages[:at], {"role": "system", "content": text}, *messages[at:]] if text else messages
    )


def function_tool(fields: Fields, parameters_field: str = "parameters") -> Json:
    """Reads a tool's name, description and schema, and returns it in the form of OpenAI's chats."""
    function: Json = {"name": fields.text("name"), "description": fields.text("description", "")}
    function["parameters"] = fields.mapping(parameters_field, {"type": "object", "properties": {}})
    if fields.flag("strict", False):
        function["strict"] = True
    return {"type": "function", "function": function}


def tool_call(id: str, name: str, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _wrapped(seed: int | None) -> int | None:
    return None if seed is None else seed % (1 << 64)


def _stops(fields: Fields, name: str) -> list[str]:
    stop = fields.take(name, [])
    stops = stop if isinstance(stop, list) else [stop]
    if len(stops) > MAX_STOPS or not all(
        isinstance(text, str) and 0 < len(text) <= MAX_STOP_CHARACTERS for text in stops
    ):
        raise fields.error(
            name, f"must be up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters"
        )
    return stops
