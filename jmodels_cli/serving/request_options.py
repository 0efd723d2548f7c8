"""The fields that choose tokens, under OpenAI's names and those of llama.cpp, vLLM and Ollama."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from jmodels_cli.chat.messages import Message
from jmodels_cli.chat.templates import OWN_VARIABLES, Chat
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.sampling import PENALTY_WINDOW
from jmodels_cli.options import CONSTRAINTS, Options
from jmodels_cli.serving.protocol import ApiError, Fields

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOP_LOGPROBS = 20
MOST_TEMPERATURE = 2

# Few templates know of levels, so each one is a budget of thinking tokens too.
EFFORTS = {"minimal": 128, "low": 512, "medium": 2048, "high": None, "xhigh": None, "max": None}
VERBOSITY = {"medium": "", "low": "Keep your answers brief.", "high": "Give detailed answers."}

# Other servers have these fields, and their clients send them with values that turn them off.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["typical_p", "typ_p", "tfs_z", "length_penalty"], (1,)),
    **dict.fromkeys(["mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability"], (0,)),
    **dict.fromkeys(["dynatemp_range", "top_a", "smoothing_factor", "n_probs", "n_indent"], (0,)),
    **dict.fromkeys(["top_n_sigma", "t_max_predict_ms"], (-1, 0)),
    **dict.fromkeys(["lora", "bad_words", "grammar_triggers", "preserved_tokens"], ([],)),
    **dict.fromkeys(["grammar_lazy", "post_sampling_probs", "return_progress"], (False,)),
    **dict.fromkeys(["return_tokens", "timings_per_token", "use_beam_search"], (False,)),
    "adaptive_target": (-1,),
    "include_stop_str_in_output": (False,),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
    "spaces_between_special_tokens": (True,),
}
# These tune what NEUTRAL keeps off, or say where and when a request runs.
IDLE = (
    *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "adaptive_decay"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("id_slot", "n_keep", "n_discard", "n_cache_reuse", "priority", "request_id"),
)
# Each option that constrains the answer has these fields, and this key in `structured_outputs`.
CONSTRAINT_FIELDS = {
    "json_schema": (("json_schema", "guided_json"), "json"),
    "choices": (("guided_choice",), "choice"),
    "regex": (("guided_regex",), "regex"),
    "grammar": (("grammar", "guided_grammar"), "grammar"),
}


def sampling(
    fields: Fields,
    model: LoadedModel,
    usual: Options,
    max_tokens: int,
    seed: int | None,
    stop_field: str,
) -> Options:
    """Fields that are unset come from the `usual`. A limit below 0 is the whole context."""
    max_tokens = fields.integer("n_predict", max_tokens, -1)
    penalty = fields.number("repetition_penalty", usual.get("repeat_penalty", 1), 0.01, 100)
    penalty = fields.number("repeat_penalty", penalty, 0.01, 100)
    window = fields.integer("repeat_last_n", PENALTY_WINDOW, -1)
    if penalty != 1 and window not in (0, PENALTY_WINDOW):
        raise fields.error("repeat_last_n", f"can only be {PENALTY_WINDOW} or 0 with a penalty")
    for name, values in NEUTRAL.items():
        fields.refuse_unless(name, *values)
    for name in IDLE:
        fields.take(name)
    seed = fields.integer("seed", seed, -(1 << 63), (1 << 64) - 1)
    return {
        "max_tokens": model.context.size if max_tokens < 0 else max_tokens,
        "min_tokens": fields.integer("min_tokens", 0, 0),
        "stop": stops(fields, stop_field, usual.get("stop", ())),
        "stop_token_ids": _stop_ids(fields, len(model.tokenizer.vocabulary)),
        "temp": fields.number("temperature", usual.get("temp", 1), 0, MOST_TEMPERATURE),
        "top_p": fields.number("top_p", usual.get("top_p", 1), 0, 1),
        "top_k": max(0, fields.integer("top_k", usual.get("top_k", 0), -1)),
        "min_p": fields.number("min_p", usual.get("min_p", 0), 0, 1),
        "repeat_penalty": penalty if window else 1,
        "presence_penalty": fields.number(
            "presence_penalty", usual.get("presence_penalty", 0), -2, 2
        ),
        "frequency_penalty": fields.number(
            "frequency_penalty", usual.get("frequency_penalty", 0), -2, 2
        ),
        "logit_bias": _logit_bias(fields, len(model.tokenizer.vocabulary)),
        "ignore_eos": fields.flag("ignore_eos", False),
        "skip_special_tokens": fields.flag("skip_special_tokens", True),
        "seed": None if seed is None else seed % (1 << 64),
    }


def constraint(fields: Fields, format_field: str, schema: object) -> tuple[str, Options]:
    """Returns the field that says what the answer must be, and its options. The API's own
    `format_field` may have given a `schema`."""
    structured = fields.within("structured_outputs")
    given: list[tuple[str, str, Any]] = [(format_field, "json_schema", schema)]
    for option, (names, key) in CONSTRAINT_FIELDS.items():
        given += [(name, option, fields.take(name)) for name in names]
        given.append((f"structured_outputs.{key}", option, structured.take(key)))
    if structured.flag("json_object", False):
        given.append(("structured_outputs.json_object", "json_schema", {"type": "object"}))
    structured.finish()

    # llama.cpp's clients send an empty grammar for none.
    given = [entry for entry in given if entry[2] is not None and entry[1:] != ("grammar", "")]
    options = dict.fromkeys(CONSTRAINTS)
    if not given:
        return format_field, cast(Options, options)
    (field, option, value), *others = given
    for other, *wanted in others:
        if wanted != [option, value]:
            raise ApiError(f"{other} cannot be given together with {field}", other)
    return field, cast(Options, options | {option: value})


def with_thinking(chat: Chat, fields: Fields, effort: str | None) -> Chat:
    """Applies a level of effort, Ollama's `think`, and the request's variables for the template."""
    think = fields.choice("think", None, True, False, *EFFORTS)
    if think in EFFORTS:
        effort = effort or think
        think = True
    given = fields.within("chat_template_kwargs")
    think = given.flag("enable_thinking", chat.think if think is None else bool(think))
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


def _logit_bias(fields: Fields, size: int) -> dict[int, float]:
    given = fields.of(fields.take("logit_bias") or {}, "logit_bias")
    names = given.names()
    if not all(n.isascii() and n.isdigit() and len(n) < 10 and int(n) < size for n in names):
        raise fields.error("logit_bias", f"must have token ids as keys, from 0 to {size - 1}")
    return {int(name): given.number(name, 0, -100, 100) for name in names}


def _stop_ids(fields: Fields, size: int) -> list[int]:
    ids = fields.array("stop_token_ids")
    if len(ids) > size or not all(type(token) is int and 0 <= token < size for token in ids):
        raise fields.error("stop_token_ids", f"must be token ids, from 0 to {size - 1}")
    return ids


def stops(fields: Fields, name: str, usual: Sequence[str]) -> list[str]:
    if (given := fields.take(name)) is None:
        return list(usual)
    texts = given if isinstance(given, list) else [given]
    if len(texts) > MAX_STOPS or not all(
        isinstance(text, str) and 0 < len(text) <= MAX_STOP_CHARACTERS for text in texts
    ):
        raise fields.error(
            name, f"must be up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters"
        )
    return texts
