"""Each option, declared once with its range, default and help, for the commands and for Python.

It is light enough for `--help` to import.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, cast

from jmodels_cli.errors import (
    JModelsError,
    check_flag,
    check_integer,
    check_number,
    check_text,
    did_you_mean,
)

POLICIES = ("packed", "precise", "dequantize", "per-channel")
KV_TYPES = ("f16", "q8")
ISAS = ("auto", "scalar", "avx2", "avx512", "avx-vnni", "avx512-vnni", "neon", "neon-i8mm", "sme")
CONVERT_TYPES = (
    "F32",
    "F16",
    "BF16",
    "Q8_0",
    "Q6_K",
    "Q5_K_M",
    "Q4_K_M",
    "Q5_1",
    "Q5_0",
    "Q4_1",
    "Q4_0",
    "MXFP4",
    "TQ1_0",
    "TQ2_0",
)

DEFAULT_CONVERT_TYPE = "Q8_0"
DEFAULT_BATCH_SIZE = 256
DEFAULT_MAX_TOKENS = 4096
DEFAULT_PARALLEL = 8
MOST_PARALLEL = 256
DEFAULT_KEEP_ALIVE = 300  # Seconds.
MOST_CHOICES = 1024
# Each of these says what the answer must be, so only one can be given.
CONSTRAINTS = "json_schema", "choices", "regex", "grammar"


class Number(NamedTuple):
    kind: type[int] | type[float]
    default: float | None
    least: float
    most: float
    help: str


NUMBERS = {
    "threads": Number(int, None, 1, 1024, "Threads. Default: one for each big physical core."),
    "decode_threads": Number(
        int, None, 1, 1024, "Threads while generating, if they should differ."
    ),
    "batch_size": Number(int, DEFAULT_BATCH_SIZE, 1, 16384, "The most prompt tokens in one pass."),
    "ctx_size": Number(int, None, 1, math.inf, "The most tokens in the context."),
    "kv_memory": Number(
        int,
        None,
        1,
        math.inf,
        "Memory for the KV caches of running requests. Further requests wait. "
        "Default: the memory that is free.",
    ),
    "image_tokens": Number(
        int, None, 1, 1 << 16, "The most tokens for one picture. Default: the model's own."
    ),
    "lora_scale": Number(
        float, None, -1000, 1000, "Multiply the adapter's change by X. Default: 1."
    ),
    "max_tokens": Number(
        int, DEFAULT_MAX_TOKENS, 0, math.inf, "The most tokens to generate, or -1 for no limit."
    ),
    "min_tokens": Number(int, 0, 0, math.inf, "The fewest tokens before the reply may end."),
    "temp": Number(float, 0, 0, 100, "The sampling temperature. At 0, the likeliest token wins."),
    "top_k": Number(int, 0, 0, math.inf, "Sample from the N likeliest tokens, or at 0 from all."),
    "top_p": Number(float, 1, 0, 1, "Sample from the fewest tokens that have probability X."),
    "min_p": Number(
        float, 0, 0, 1, "Skip tokens that are less than X times as likely as the best."
    ),
    "repeat_penalty": Number(float, 1, 0.01, 100, "Penalize the last 64 tokens. 1 is no penalty."),
    "presence_penalty": Number(
        float, 0, -2, 2, "Subtract X from the logit of each token that the reply has used."
    ),
    "frequency_penalty": Number(
        float, 0, -2, 2, "Subtract X from a token's logit for each time that the reply has used it."
    ),
    "seed": Number(int, None, 0, (1 << 64) - 1, "The same seed samples the same tokens anywhere."),
    "logprobs": Number(int, None, 0, 100, "Report log-probabilities, with N alternatives."),
}
FLAGS = {
    "prompt_logprobs": False,
    "speculate": True,
    "prompt_cache": True,
    "skip_special_tokens": True,
}
# These are too unlike our names to be found by their spelling.
OTHER_RUNNERS_NAMES = {
    "temperature": "temp",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "n_ctx": "ctx_size",
    "num_ctx": "ctx_size",
    "n_batch": "batch_size",
    "choice": "choices",
    "format": "json_schema",
    "response_format": "json_schema",
    "n_threads": "threads",
    "lora_path": "lora",
    "clip_model_path": "mmproj",
}
# These are other libraries' arguments that have no namesake here.
ADVICE = {
    "system": 'start the messages with {"role": "system", "content": ...}',
    "stream": "a reply is always a stream; its result() gives the whole",
    "n_gpu_layers": "leave it out, since jmodels runs on the CPU alone",
    "verbose": "leave it out, since jmodels logs through the logging module",
    "embedding": "leave it out; a model's file says whether it embeds",
    "chat_format": "the file's template is used, unless chat_template gives another",
}


class Options(TypedDict, total=False):
    """The keyword arguments that `generate` and `chat` share."""

    max_tokens: int
    min_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    temp: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int | None
    json_schema: Mapping[str, Any] | str | type | None
    choices: Sequence[str] | None
    regex: str | None
    grammar: str | None
    logprobs: int | None
    prompt_logprobs: bool
    speculate: bool
    prompt_cache: bool
    skip_special_tokens: bool


def checked(name: str, value: object) -> Any:
    """Returns a number that is within its option's range, or None where that is the default."""
    kind, default, least, most, _ = NUMBERS[name]
    if value is None and default is None:
        return None
    return (check_integer if kind is int else check_number)(name, value, least, most)


def refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    for name in sorted({*given} - {*known}):
        if name in ADVICE:
            raise JModelsError(f"unknown option {name!r}; {ADVICE[name]}")
        meant = OTHER_RUNNERS_NAMES.get(name, name)
        raise JModelsError(f"unknown option {name!r}{did_you_mean(meant, known)}")


def constraint_of(options: Mapping[str, object]) -> str | None:
    """Names the option that says what the answer must be."""
    given = [name for name in CONSTRAINTS if options.get(name) is not None]
    if len(given) > 1:
        raise JModelsError(f"{given[0]} and {given[1]} cannot be given together")
    return given[0] if given else None


def checked_options(given: Options) -> Options:
    """Returns every option, with defaults for those not given, and `stop` as a list."""
    refuse_unknown(given, Options.__optional_keys__)
    stop = given.get("stop") or ()
    stops = [check_text("stop", s) for s in (stop if isinstance(stop, list | tuple) else [stop])]
    if "" in stops:
        raise JModelsError("a stop string must not be empty")
    options = {"ignore_eos": False, **dict.fromkeys(CONSTRAINTS), **given, "stop": stops}
    if not isinstance(stop_ids := given.get("stop_token_ids") or (), list | tuple):
        raise JModelsError("stop_token_ids must be a list of token ids")
    options["stop_token_ids"] = [check_integer("a stop token's id", token, 0) for token in stop_ids]
    constraint = constraint_of(given)
    if constraint == "choices":
        options["choices"] = _checked_choices(given["choices"])
    elif constraint in ("regex", "grammar"):
        options[constraint] = check_text(constraint, options[constraint])
    if not isinstance(bias := given.get("logit_bias") or {}, Mapping):
        raise JModelsError("logit_bias must map token ids to numbers")
    options["logit_bias"] = {
        check_integer("a token id in logit_bias", token, 0): check_number(
            "a value in logit_bias", value, -100, 100
        )
        for token, value in bias.items()
    }
    for name in sorted(NUMBERS.keys() & Options.__optional_keys__):
        options[name] = checked(name, options.get(name, NUMBERS[name].default))
    for name, default in FLAGS.items():
        options[name] = check_flag(name, options.get(name, default))
    return cast(Options, options)


def _checked_choices(given: object) -> list[str]:
    if not isinstance(given, list | tuple) or not 0 < len(given) <= MOST_CHOICES:
        raise JModelsError(f"choices must be a list of 1 to {MOST_CHOICES} strings")
    choices = list(dict.fromkeys(check_text("a choice", choice) for choice in given))
    if "" in choices:
        raise JModelsError("a choice must not be empty")
    return choices
