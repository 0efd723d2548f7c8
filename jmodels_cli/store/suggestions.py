"""Guesses what was meant by a name that stands for no model."""

import os
import re
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from jmodels_cli.store.library import model_names

# Each of Ollama's names has a repository, and the sizes that fill it in. The first is the default.
OLLAMA_NAMES = {
    "llama3.2": ("bartowski/Llama-3.2-{}-Instruct-GGUF", "3B 1B"),
    "llama3.3": ("bartowski/Llama-3.3-{}-Instruct-GGUF", "70B"),
    "llama3": ("bartowski/Meta-Llama-3-{}-Instruct-GGUF", "8B 70B"),
    "gemma2": ("bartowski/gemma-2-{}-it-GGUF", "9b 2b 27b"),
    "llama3.1": ("bartowski/Meta-Llama-3.1-{}-Instruct-GGUF", "8B 70B"),
    "gemma3": ("ggml-org/gemma-3-{}-it-GGUF", "4b 270m 1b 12b 27b"),
    "gemma4": ("ggml-org/gemma-4-{}-it-GGUF", "E4B E2B"),
    "qwen2.5": ("Qwen/Qwen2.5-{}-Instruct-GGUF", "7B 0.5B 1.5B 3B 14B 32B"),
    "qwen3": ("unsloth/Qwen3-{}-GGUF", "8B 0.6B 1.7B 4B 14B 30B-A3B 32B"),
    "qwen3.5": ("unsloth/Qwen3.5-{}-GGUF", "9B 0.8B 2B 4B 27B 35B-A3B"),
    "qwen2.5-coder": ("Qwen/Qwen2.5-Coder-{}-Instruct-GGUF", "7B 0.5B 1.5B 3B 14B 32B"),
    "qwen3-coder": ("unsloth/Qwen3-Coder-{}-Instruct-GGUF", "30B-A3B"),
    "qwen3-vl": ("Qwen/Qwen3-VL-{}-Instruct-GGUF", "8B 2B 4B 30B-A3B 32B"),
    "deepseek-r1": ("unsloth/DeepSeek-R1-Distill-Qwen-{}-GGUF", "7B 1.5B 14B 32B"),
    "gpt-oss": ("ggml-org/gpt-oss-{}-GGUF", "20b 120b"),
    "mistral": ("bartowski/Mistral-{}-Instruct-v0.3-GGUF", "7B"),
    "smollm2": ("HuggingFaceTB/SmolLM2-{}-Instruct", "1.7B 135M 360M"),
}
# These stand for one repository. One with a tag comes before its family's sizes.
OLLAMA_MODELS = {
    "deepseek-r1:latest": "unsloth/DeepSeek-R1-0528-Qwen3-8B-GGUF",
    "deepseek-r1:8b": "unsloth/DeepSeek-R1-0528-Qwen3-8B-GGUF",
    "phi4": "bartowski/phi-4-GGUF",
    "phi4-mini": "unsloth/Phi-4-mini-instruct-GGUF",
    "phi3.5": "bartowski/Phi-3.5-mini-instruct-GGUF",
    "mistral-nemo": "bartowski/Mistral-Nemo-Instruct-2407-GGUF",
    "nomic-embed-text": "nomic-ai/nomic-embed-text-v1.5-GGUF",
    "embeddinggemma": "ggml-org/embeddinggemma-300M-GGUF",
    "all-minilm": "sentence-transformers/all-MiniLM-L6-v2",
}


def suggestion(name: str) -> str | None:
    """Returns a path or a name that would work. What is on this machine comes first."""
    with suppress(OSError, ValueError):  # The name may be one that no file could have.
        return _near_path(name) or _near_download(name) or _from_ollama(name)
    return None


def _near_path(name: str) -> str | None:
    """Corrects each part of a path in turn. The last must be a model."""
    found = Path()
    parts = Path(os.path.expanduser(name)).parts  # noqa: PTH111
    for index, part in enumerate(parts, 1):
        if not (found / part).exists():
            is_wanted = _is_model if index == len(parts) else Path.is_dir
            entries = {path.name.lower(): path.name for path in found.iterdir() if is_wanted(path)}
            # The extension would make any two models' names look alike.
            stems = {key.removesuffix(".gguf"): entry for key, entry in entries.items()}
            if not (near := get_close_matches(part.lower().removesuffix(".gguf"), stems, 1, 0.7)):
                return None
            part = stems[near[0]]
        found /= part
    return str(found) if _is_model(found) else None


def _is_model(path: Path) -> bool:
    return os.path.exists(path if path.suffix == ".gguf" else path / "config.json")  # noqa: PTH110


def _near_download(name: str) -> str | None:
    """Finds a name that `list` shows by its words, or else by its spelling."""
    known = {_letters(key): full for full in model_names() for key in (full, full.split(":")[0])}
    words = [_letters(word) for word in name.removesuffix(":latest").split(":")]
    holding = [key for key in known if len(words[0]) > 2 and all(word in key for word in words)]
    near = sorted(holding, key=len) or get_close_matches(_letters(name), known, 1, 0.9)
    return known[near[0]] if near else None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _from_ollama(name: str) -> str | None:
    family, _, tag = name.lower().partition(":")
    size = tag.partition("-")[0] or "latest"
    if known := OLLAMA_MODELS.get(f"{family}:{size}") or OLLAMA_MODELS.get(family):
        return known
    if family not in OLLAMA_NAMES:
        return None
    repository, sizes = OLLAMA_NAMES[family]
    fitting = (each for each in sizes.split() if size in ("latest", each.lower().partition("-")[0]))
    return next(map(repository.format, fitting), None)
