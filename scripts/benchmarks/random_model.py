"""Writes GGUF models with seeded random weights: tiny ones for tests, large ones for benchmarks."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter, TokenType
from gguf.quants import quantize
from numpy.typing import NDArray

from shapes import Shape

# Large matrices repeat after this many weights. It is prime, so no two rows come out the same.
PERIOD = 4_194_301
LETTERS = "etaoinshrdlucmfwypvbgkqjxz"
CONTROL_TOKENS = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
# Converters and llama-quantize leave these matrices in float32.
ALWAYS_FLOAT = re.compile(r"conv1d|shortconv\.conv|ffn_gate_inp|position_embd")

Floats = NDArray[np.float32]
Encoder = Callable[[str, Floats], tuple[NDArray[Any], GGMLQuantizationType]]


def as_type(name: str) -> Encoder:
    kind = GGMLQuantizationType[name]
    return lambda _, values: (quantize(values, kind), kind)


def write_model(
    path: Path,
    shape: Shape,
    encode: Encoder,
    edit: Callable[[dict[str, Any], dict[str, Floats]], object] | None = None,
) -> Path:
    """`edit` may change the keys and tensors before they are written."""
    keys = _keys(shape)
    tensors: Iterable[tuple[str, Floats]] = _tensors(shape)
    if edit:
        edit(keys, edited := dict(tensors))
        tensors = edited.items()
    writer = GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, values in tensors:
        encodes = values.ndim > 1 and not ALWAYS_FLOAT.search(name)
        stored, stored_type = encode(name, values) if encodes else (values, None)
        writer.add_tensor(name, stored, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _keys(shape: Shape) -> dict[str, Any]:
    return {
        "general.architecture": shape.architecture,
        **{f"{shape.architecture}.{key}": value for key, value in shape.own_keys().items()},
        **{f"tokenizer.ggml.{key}": value for key, value in _vocabulary(shape).items()},
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def _vocabulary(shape: Shape) -> dict[str, Any]:
    """Bytes, and then every string of letters from the shortest up."""
    if shape.tokenizer == "llama":
        singles = [f"<0x{byte:02X}>" for byte in range(256)] + ["\u2581", *LETTERS]
        kinds = [TokenType.BYTE] * 256
    else:
        printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        singles, kinds = [chr(code) for code in (*printable, *range(0x100, 0x144))], []
    strings = (map("".join, itertools.product(LETTERS, repeat=n)) for n in itertools.count(2))
    count = shape.vocabulary - len(CONTROL_TOKENS) - len(singles)
    words = list(itertools.islice(itertools.chain.from_iterable(strings), count))
    kinds = [TokenType.CONTROL] * len(CONTROL_TOKENS) + kinds
    keys: dict[str, Any] = {
        "model": shape.tokenizer,
        "tokens": [*CONTROL_TOKENS, *singles, *words],
        "token_type": [int(kind) for kind in kinds] + [1] * (shape.vocabulary - len(kinds)),
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if shape.tokenizer == "llama":
        return keys | {"scores": [-float(token) for token in range(shape.vocabulary)]}
    # Llama 3 has 2.2 merges for each token, which matters for the time to load.
    merges = [f"{word[:cut]} {word[cut:]}" for word in words for cut in range(1, len(word))]
    return keys | {"pre": "llama-bpe", "merges": merges[: int(2.2 * shape.vocabulary)]}


def _tensors(shape: Shape) -> Iterator[tuple[str, Floats]]:
    """Scaled so that each part moves the logits: a wrong norm or RoPE must not go unnoticed."""
    # The legacy generator, whose stream NumPy promises never to change.
    random = np.random.RandomState(0)

    def uniform(low: float, high: float, *size: int) -> Floats:
        values = random.uniform(low, high, min(math.prod(size), PERIOD)).astype(np.float32)
        return np.resize(values, size)

    for name, size in shape.tensors():
        if name.endswith(".bias"):
            yield name, uniform(-0.3, 0.3, *size)
        elif len(size) > 1 or "shexp" in name:
            bound = math.sqrt(3 / size[-1])
            yield name, uniform(-bound, bound, *size)
        elif name in ("output_norm.weight", "token_embd_norm.weight"):
            yield name, uniform(-3, 3, *size)
        elif name.startswith("rope"):
            yield name, uniform(1, 8, *size)
        elif name.endswith("ssm_a"):
            yield name, uniform(-0.5, -0.01, *size)
        elif name.endswith("layer_output_scale.weight"):
            yield name, uniform(0.7, 1.1, *size)
        else:
            yield name, _norm_gain(shape, name) * uniform(0.5, 2, *size)


def _norm_gain(shape: Shape, name: str) -> float:
    if shape.architecture.startswith("gemma4") and "attn_q_norm" in name:
        return 1 / math.sqrt(shape.head_size)  # it has no other attention scale
    if name.endswith("ffn_gate_inp.scale"):
        return math.sqrt(shape.width)
    # Many full-sized updates would make a deep model chaotic.
    damped = shape.architecture.startswith("gemma") and re.match(r"blk\.[1-9]\d*\.post", name)
    return min(1, 6 / shape.layers) if damped else 1
