"""`serve --config`: a TOML table for each name, which does what a Modelfile does."""

import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from jmodels_cli.chat.templates import check_date, read_template
from jmodels_cli.errors import JModelsError, check_flag, check_number, check_text
from jmodels_cli.files.overrides import Overrides
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.options import (
    OTHER_RUNNERS_NAMES,
    Options,
    checked,
    checked_options,
    refuse_unknown,
)
from jmodels_cli.serving.listings import Library, Listing, Preset, called
from jmodels_cli.serving.protocol import Fields
from jmodels_cli.serving.request_options import MOST_TEMPERATURE, stops
from jmodels_cli.system.text import read_file

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SAMPLING = (
    *("temp", "top_k", "top_p", "min_p", "seed", "max_tokens", "stop"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty"),
)
LOADING = (
    *("policy", "kv_type", "ctx_size", "override_key", "chat_template", "date", "image_tokens"),
    *("lora", "lora_scale", "mmproj", "draft", "speculate", "prompt_cache"),
)
SERVER_WIDE = "threads", "decode_threads", "batch_size", "isa", "kv_memory", "parallel"
_UNITS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "\u00b5s": 1e-6, "ns": 1e-9}
_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+)([mu\u00b5n]?s|[hm])")

Table = dict[str, Any]


def seconds_of(duration: object) -> float:
    """Reads a time to keep a model: seconds, or Go's form, as in 1h30m. Below 0 is for ever."""
    if not isinstance(duration, str):
        seconds = check_number("keep_alive", duration, -sys.float_info.max, math.inf)
        return math.inf if seconds < 0 else seconds
    text = duration.lstrip("+-")
    text += "s" if text[-1:].isdigit() else ""
    if len(text) > 100 or not text or _PART.sub("", text):
        raise JModelsError("keep_alive must be a number of seconds, or a time such as 10m or 1h30m")
    seconds = sum(float(count) * _UNITS[unit] for count, unit in _PART.findall(text))
    return math.inf if seconds and duration.startswith("-") else seconds


def configured(path: Path, library: Library) -> list[Listing]:
    """A table's model may be one that the library has. Any other is downloaded now."""
    try:
        tables = dict(_tables(tomllib.loads(read_file(path)), ""))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise JModelsError(f"{path} is not valid TOML: {error}") from None
    except JModelsError as error:
        raise JModelsError(f"in {path}: {error}") from None
    known = library.scan()
    listings: list[Listing] = []
    for name, table in tables.items():
        try:
            listings.append(_listing(name, table, path.absolute().parent, library, known))
        except JModelsError as error:
            raise JModelsError(f"in [{name}] of {path}: {error}") from None
    return listings


def _tables(table: Table, name: str) -> Iterator[tuple[str, Table]]:
    """TOML takes [llama3.2] for a table within a table, so such names are joined again."""
    settings: Table = {}
    for key, value in table.items():
        option = key.replace("-", "_")
        if isinstance(value, dict) and option != "override_key":
            yield from _tables(value, f"{name}.{key}" if name else key)
        else:
            settings[OTHER_RUNNERS_NAMES.get(option, option)] = value
    if settings and not name:
        raise JModelsError(f"{min(settings)} must be within a model's table, such as [my-model]")
    if name and (settings or not table):
        yield name, settings


def _listing(
    name: str, table: Table, folder: Path, library: Library, known: Sequence[Listing]
) -> Listing:
    if shared := table.keys() & SERVER_WIDE:
        raise JModelsError(f"{min(shared)} is the same for all models; give it to `serve` itself")
    refuse_unknown(table, ["model", "system", "think", "keep_alive", *SAMPLING, *LOADING])
    model = _beside(folder, check_text("model", table.get("model", name)))
    changes = {key: _load_option(key, table[key], folder) for key in LOADING if key in table}
    if "chat_template" in changes:
        changes["template"] = changes.pop("chat_template")

    def options(base: LoadOptions) -> LoadOptions:
        return replace(base if "model" not in table else base.for_other_models(), **changes)

    same_file = (each for each in known if str(Path(each.source).absolute()) == model)
    if base := next(same_file, None) or called(model, known):
        listing = replace(base, name=name, options=options(base.options))
    else:
        listing = Listing.named(name, model, options(library.options), library.keep_alive)
    keep_alive = seconds_of(table["keep_alive"]) if "keep_alive" in table else listing.keep_alive
    return replace(listing, keep_alive=keep_alive, preset=_preset(table))


def _preset(table: Table) -> Preset:
    given = {key: table[key] for key in SAMPLING if key in table}
    if given.get("max_tokens") == -1:
        given["max_tokens"] = sys.maxsize
    if "stop" in given:
        given["stop"] = stops(Fields(given), "stop", [])
    check_number("temp", given.get("temp", 0), 0, MOST_TEMPERATURE)
    whole = cast(Table, checked_options(cast(Options, given)))
    return Preset(
        check_text("system", table.get("system", "")),
        check_flag("think", table["think"]) if "think" in table else None,
        cast(Options, {key: whole[key] for key in given}),
    )


def _load_option(key: str, value: object, folder: Path) -> Any:
    if key in ("ctx_size", "image_tokens", "lora_scale"):
        return checked(key, value)
    if key in ("speculate", "prompt_cache"):
        return check_flag(key, value)
    if key == "date":
        return check_date(value)
    if key == "override_key":
        return Overrides.parse(
            dict(_dotted(value)) if isinstance(value, dict) else cast(str, value)
        )
    text = check_text(key, value)
    if key in ("policy", "kv_type"):
        return text
    return read_template(_beside(folder, text)) if key == "chat_template" else _beside(folder, text)


def _dotted(table: Table, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _beside(folder: Path, name: str) -> str:
    """A path starts from the configuration's folder, since a service runs from anywhere."""
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on an unknown ~user)
    return str(path) if name and os.path.exists(path) else name  # noqa: PTH110
