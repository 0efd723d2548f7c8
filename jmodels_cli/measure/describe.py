"""Facts about the machine and a model, without loading its weights."""

import math
import platform
from typing import Any

from jmodels_cli.architectures import build_network
from jmodels_cli.engine.device import Settings
from jmodels_cli.engine.native import KERNELS
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.system.resources import cpu_name


def describe_machine(settings: Settings) -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "machine": platform.machine(),
        "isa": settings.isa,
        "available_isas": list(KERNELS),
        "threads": settings.threads,
        "decode_threads": settings.decode_threads,
    }


def describe_model(file: GGUFFile, policy: str, ctx_size: int | None) -> dict[str, Any]:
    network = build_network(file, policy, ctx_size)
    types: dict[str, dict[str, Any]] = {}
    for tensor in file.tensors.values():
        kind = tensor.type.name
        packed = network.numerics.packs(kind)
        entry = types.setdefault(kind, {"tensors": 0, "bytes": 0, "packed": packed})
        entry["tensors"] += 1
        entry["bytes"] += tensor.rows.nbytes
    return {
        "path": str(file.path),
        "architecture": network.architecture,
        "parameters": parameter_count(file),
        "layers": len(network.layers),
        "width": network.width,
        "vocabulary_size": network.vocabulary_size,
        "ctx_size": network.ctx_size,
        "policy": policy,
        "tensor_types": dict(sorted(types.items(), key=lambda item: -item[1]["bytes"])),
        "file_bytes": file.size,
        "weight_bytes": network.weights.size,
        "kv_bytes": network.graph.cache.size(network.ctx_size),
    }


def parameter_count(file: GGUFFile) -> int:
    return sum(math.prod(tensor.shape) for tensor in file.tensors.values())
