"""Facts about the machine and a model, without loading or downloading its weights."""

import math
import platform
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from jmodels_cli.architectures import build_network
from jmodels_cli.architectures.layers.network import Network
from jmodels_cli.chat.templates import ChatFormat, Context
from jmodels_cli.engine.device import Settings
from jmodels_cli.engine.memory import HEADROOM
from jmodels_cli.engine.native import KERNELS
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile, Preview
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.sight import Projector
from jmodels_cli.options import CONVERT_TYPES
from jmodels_cli.reporting import progress
from jmodels_cli.store.hub import HubError
from jmodels_cli.store.offers import Offer, SafetensorsOffer, choose, offers
from jmodels_cli.store.projectors import has_projector
from jmodels_cli.store.resolving import (
    ModelName,
    check_usable,
    is_here,
    open_repository,
    parse_name,
)
from jmodels_cli.system.resources import cpu_name, free_memory
from jmodels_cli.tokenizer import Tokenizer
from jmodels_cli.vision import could_see, encoder_for

USUAL_TOKENS = 4096


def describe_machine(settings: Settings) -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "machine": platform.machine(),
        "isa": settings.isa,
        "available_isas": list(KERNELS),
        "threads": settings.threads,
        "decode_threads": settings.decode_threads,
    }


def describe_name(model: str, options: LoadOptions) -> dict[str, Any]:
    """Describes a model without downloading it. For a repository with no quantization named, it
    adds all that are on offer, and describes the one that the name stands for, if that runs."""

    def described(file: GGUFFile) -> dict[str, Any]:
        network = build_network(
            file, options.numerics(), options.ctx_size, adapter=options.adapter(file)
        )
        return _describe_model(file, network, options.ctx_size) | {
            "sees": sees(model, file, network, options)
        }

    name = parse_name(model)
    facts = described(options.open(model)) if is_here(model) else {}
    is_downloaded = bool(facts)
    if isinstance(name, Path) or (is_downloaded and name.quant):
        return facts
    try:
        repository = open_repository(name)
        if name.quant:
            return described(
                choose(repository, name.quant).preview.with_overrides(options.override_key)
            )
        found = offers(repository)
        rows = []
        default = None
        with suppress(JModelsError):
            default = choose(repository, None)
        types = list(CONVERT_TYPES) if isinstance(found[0], SafetensorsOffer) else []
        with progress("reading headers", len(found), "file") as advance:
            while found:  # Each is dropped in turn, since its vocabulary takes up memory.
                offer = found.pop()
                rows.append(_describe_offer(offer, options))
                if not facts and offer == default and rows[-1]["runs"]:
                    facts = described(offer.preview.with_overrides(options.override_key))
                advance(1)
    except HubError:
        if not is_downloaded:
            raise
        return facts
    rows.sort(key=lambda row: row["bytes"] or 0)
    return facts | {"free_bytes": free_memory(), "quantizations": rows, "converts_to": types}


def _describe_offer(offer: Offer, options: LoadOptions) -> dict[str, Any]:
    row: dict[str, Any] = {"name": f"{offer.repository.name}:{offer.label}", "bytes": None}
    try:
        row["bytes"] = offer.size()
        preview = offer.preview.with_overrides(options.override_key)
        network = check_usable(preview, options.numerics(), options.ctx_size)
        memory = _memory(network, options.ctx_size)
    except HubError:
        raise
    except JModelsError as error:
        return row | {"runs": False, "reason": str(error), "memory_bytes": None, "fits": None}
    return row | {"runs": True, "reason": None, **memory}


def _memory(network: Network, ctx_size: int | None) -> dict[str, Any]:
    """Memory follows the tokens in use, so unless a context is asked for, a usual one counts."""
    tokens = network.ctx_size if ctx_size else min(network.ctx_size, USUAL_TOKENS)
    total = network.weights.size + network.graph.cache.size(tokens) + HEADROOM
    return {"memory_bytes": total, "memory_tokens": tokens, "fits": total <= free_memory()}


def describe_template(file: GGUFFile, ctx_size: int, source: str | None = None) -> dict[str, Any]:
    """`tools` says whose form of call is used: the model's own, or the generic one."""
    with suppress(JModelsError):  # A model with an unknown tokenizer can still be measured.
        chat = ChatFormat(file.metadata, Tokenizer(file.metadata), Context(ctx_size), None, source)
        with closing(chat):
            if chat.available:
                tools = "own" if chat.has_own_tools else "generic"
                return {"template": True, "tools": tools, "thinking": chat.can_think}
    return {"template": False, "tools": None, "thinking": False}


def sees(model: ModelName, file: GGUFFile, network: Network, options: LoadOptions) -> bool:
    if options.mmproj is not None:
        return not Projector(model, file, network, options).blindness()
    check = partial(encoder_for, model=file, network=network)
    return could_see(file) and has_projector(model, file, check, options.may_download)


def _describe_model(file: GGUFFile, network: Network, ctx_size: int | None) -> dict[str, Any]:
    types: dict[str, dict[str, Any]] = {}
    for tensor in file.tensors.values():
        kind = tensor.type.name
        packed = network.numerics.packs(kind)
        entry = types.setdefault(kind, {"tensors": 0, "bytes": 0, "packed": packed})
        entry["tensors"] += 1
        entry["bytes"] += tensor.size
    return {
        "path": str(file.path),
        "downloaded": not isinstance(file, Preview),
        "architecture": network.architecture,
        "tasks": network.tasks,
        "pooling": network.pooling,
        "parameters": parameter_count(file),
        "layers": len(network.layers),
        "width": network.width,
        "vocabulary_size": network.vocabulary_size,
        "ctx_size": network.ctx_size,
        "policy": network.numerics.policy,
        "kv_type": network.numerics.kv_type,
        "tensor_types": dict(sorted(types.items(), key=lambda item: -item[1]["bytes"])),
        "file_bytes": file.size,
        "weight_bytes": network.weights.size,
        "kv_bytes": network.graph.cache.size(network.ctx_size),
        **_memory(network, ctx_size),
        "free_bytes": free_memory(),
        **describe_template(file, network.ctx_size),
    }


def parameter_count(file: GGUFFile) -> int:
    return sum(math.prod(tensor.shape) for tensor in file.tensors.values())
