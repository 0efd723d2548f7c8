"""Where jmodels keeps its own files, and how it knows them from the user's."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from jmodels_cli.errors import JModelsError
from jmodels_cli.system.files import own_files

DEFAULT_PROMPT_CACHE_MIB = 2048
PACKED_HEADER_BYTES = 1 << 16


def cache_folder() -> Path:
    """Returns the same folder on every system, so macOS and Windows too have it under ~/.cache."""
    if folder := os.environ.get("JMODELS_CACHE_DIR"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jmodels"


def converted_folder() -> Path:
    return cache_folder() / "models"


def packed_folder() -> Path:
    return cache_folder() / "packed"


def packed_stem(source: Path) -> str:
    """Returns the start of the name of each packed file that was made from this model."""
    return hashlib.sha256(os.fsencode(os.path.realpath(source))).hexdigest()[:32]


def packed_files(source: Path | None = None) -> list[Path]:
    stem = packed_stem(source) if source else "[0-9a-f]{32}"
    return own_files(packed_folder(), rf"{stem}-[a-z-]+(?:[0-9a-f]{{16}})?\.weights")


def stamp_of(path: Path) -> Path:
    return path.with_suffix(".stamp")


def remove_packed_file(path: Path) -> None:
    for part in path, stamp_of(path), path.with_suffix(".lock"):
        part.unlink(missing_ok=True)


def packed_header(file: IO[bytes]) -> dict[str, Any]:
    """Returns nothing for one that is damaged."""
    with suppress(ValueError, RecursionError):
        if isinstance(header := json.loads(file.read(PACKED_HEADER_BYTES)), dict):
            return header
    return {}


def chat_history_file() -> Path | None:
    """Returns None if there is no history, or if a file of the user's has its name."""
    for path in own_files(cache_folder(), "chat_history"):
        with suppress(OSError), path.open("rb") as file:
            if file.read(3) == b"\n# ":  # prompt_toolkit starts each entry this way.
                return path
    return None


def prompt_cache_folder() -> Path:
    return cache_folder() / "prompts"


def prompt_cache_entries() -> list[Path]:
    return own_files(prompt_cache_folder(), r"[0-9a-f]{32}-[0-9a-f]{32}\.zip")


def prompt_cache_limit() -> int:
    """Returns the most bytes that the prompt cache may take on disk."""
    mebibytes = os.environ.get("JMODELS_PROMPT_CACHE_MIB") or str(DEFAULT_PROMPT_CACHE_MIB)
    if not mebibytes.isdecimal():
        raise JModelsError(f"JMODELS_PROMPT_CACHE_MIB must be a whole number, not {mebibytes!r}")
    return int(mebibytes) << 20
