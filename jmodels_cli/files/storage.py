"""The cache folder, and writing files so that none is ever seen half done."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jmodels_cli.errors import JModelsError

DEFAULT_PROMPT_CACHE_MIB = 2048


def cache_folder() -> Path:
    if folder := os.environ.get("JMODELS_CACHE_DIR"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jmodels"


def converted_folder() -> Path:
    return cache_folder() / "models"


def prompt_cache_folder() -> Path:
    return cache_folder() / "prompts"


def prompt_cache_limit() -> int:
    """In bytes."""
    mebibytes = os.environ.get("JMODELS_PROMPT_CACHE_MIB") or str(DEFAULT_PROMPT_CACHE_MIB)
    if not mebibytes.isdecimal():
        raise JModelsError(f"JMODELS_PROMPT_CACHE_MIB must be a whole number, not {mebibytes!r}")
    return int(mebibytes) << 20


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name to write to, which becomes `path` if all goes well."""
    temporary = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise JModelsError(f"cannot write {path}: {error.strerror or error}") from None
