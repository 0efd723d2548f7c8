"""The fields that both kinds of request share."""

from jmodels_cli.generation.request import Options
from jmodels_cli.protocol.fields import Fields

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
MAX_TOP_LOGPROBS = 20

# Hints and bookkeeping. There is one model, and it answers to any name.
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
# Clients often send these, with the value that does nothing.
ONLY_VALUES: dict[str, object] = {
    "best_of": 1,
    "frequency_penalty": 0,
    "logit_bias": {},
    "modalities": ["text"],
    "presence_penalty": 0,
    "suffix": "",
    "verbosity": "medium",
}


def choice_options(fields: Fields, max_tokens: int, default_seed: int | None) -> list[Options]:
    """The options of each of the `n` choices."""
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
