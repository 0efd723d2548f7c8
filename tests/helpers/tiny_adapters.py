"""LoRA adapters for the tiny models, as llama.cpp stores them."""

import re

import numpy as np
from gguf import GGUFWriter

from tiny import TINY

RANK, ALPHA, SCALE = 4, 6.0, 0.8
# Between them they have an embedding and a head, fused tensors, experts and both recurrent layers.
ADAPTED = "llama3", "phi3", "gpt-oss", "qwen35", "nemotron_h_moe"
_NO_MATRIX = re.compile("conv|norm|ssm_[ad]$|bias|scale|gate_inp|per_layer_model")


def factors(shape):
    """Gives every matrix that llama.cpp can adapt an update that moves the logits."""
    random, found = np.random.RandomState(1), {}
    for name, size in shape.tensors():
        if len(size) > 1 and not _NO_MATRIX.search(name) and not (shape.tied and "embd" in name):
            *stack, rows, columns = size
            sides = (
                ((rows, RANK), (columns, RANK))
                if "embd" in name
                else ((RANK, columns), (rows, RANK))
            )
            for factor, side in zip("ab", sides, strict=True):
                values = random.uniform(-0.5, 0.5, (*stack, *side)) / columns**0.25
                found[f"{name}.lora_{factor}"] = values.astype(np.float16)
    return found


def write_adapter(path, name, edit=None):
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": ALPHA}
    keys["general.architecture"], tensors = TINY[name].architecture, factors(TINY[name])
    if edit:
        edit(keys, tensors)
    writer = GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        (writer.add_string if isinstance(value, str) else writer.add_float32)(key, value)
    for tensor in tensors.items():
        writer.add_tensor(*tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
