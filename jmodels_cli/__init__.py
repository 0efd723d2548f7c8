"""Runs GGUF language models on the CPU. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jmodels_cli.errors import JModelsError

if TYPE_CHECKING:
    from jmodels_cli.generation.result import Result
    from jmodels_cli.model import Model, Stream

__version__ = "0.2.0"
__all__ = ["JModelsError", "Model", "Result", "Stream"]

# These are imported on first use, so that `jmodels --help` does not wait for NumPy.
_LAZY = {"Model": "model", "Result": "generation.result", "Stream": "model"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
