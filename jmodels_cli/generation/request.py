"""What to generate, checked before any work starts."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from jmodels_cli.chat.replies import Syntax
from jmodels_cli.chat.templates import Prompt
from jmodels_cli.errors import JModelsError, check_flag, check_integer, check_text
from jmodels_cli.generation.sampling import Sampler
from jmodels_cli.generation.schemas import Constraint, SchemaCompiler
from jmodels_cli.options import DEFAULT_MAX_TOKENS

MOST_LOGPROBS = 100


class Options(TypedDict, total=False):
    """The keyword arguments that `generate` and `chat` share."""

    max_tokens: int
    stop: str | Sequence[str]
    ignore_eos: bool
    temp: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    seed: int | None
    json_schema: Mapping[str, Any] | str | None
    logprobs: int | None
    prompt_logprobs: bool
    speculate: bool
    prompt_cache: bool


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    syntax: Syntax
    max_tokens: int
    stops: tuple[str, ...]
    ignore_eos: bool
    sampler: Sampler
    constraint: Constraint | None
    logprobs: int | None
    prompt_logprobs: bool
    speculate: bool
    prompt_cache: bool

    @staticmethod
    def checked(prompt: Prompt, room: int, options: Options, schemas: SchemaCompiler) -> "Request":
        if unknown := options.keys() - Options.__optional_keys__:
            raise JModelsError(f"unknown option {min(unknown)!r}")
        stop = options.get("stop") or ()
        stops = tuple(
            check_text("stop", s) for s in (stop if isinstance(stop, list | tuple) else [stop])
        )
        if "" in stops:
            raise JModelsError("a stop string must not be empty")
        seed, schema = options.get("seed"), options.get("json_schema")
        if (logprobs := options.get("logprobs")) is not None:
            logprobs = check_integer("logprobs", logprobs, 0, MOST_LOGPROBS)
        sampler = Sampler(
            options.get("temp", 0),
            options.get("top_k", 0),
            options.get("top_p", 1),
            options.get("min_p", 0),
            options.get("repeat_penalty", 1),
            secrets.randbits(32) if seed is None else seed,
        )
        limit = check_integer("max_tokens", options.get("max_tokens", DEFAULT_MAX_TOKENS), 0)
        return Request(
            prompt.tokens,
            prompt.syntax,
            min(limit, room),
            stops,
            ignore_eos=bool(options.get("ignore_eos")) and schema is None,
            sampler=sampler,
            constraint=None if schema is None else schemas.compile(schema),
            logprobs=logprobs,
            prompt_logprobs=check_flag("prompt_logprobs", options.get("prompt_logprobs", False)),
            speculate=check_flag("speculate", options.get("speculate", True)),
            prompt_cache=check_flag("prompt_cache", options.get("prompt_cache", True)),
        )
