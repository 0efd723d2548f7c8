"""Writes GGUF models with seeded random weights: tiny ones for tests, large ones for benchmarks."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter, TokenType
from gguf.quants import quantize
from numpy.typing import NDArray

# Large matrices repeat after this many weights. It is prime, so no two rows come out the same.
PERIOD = 4_194_301
LETTERS = "etaoinshrdlucmfwypvbgkqjxz"
CONTROL_TOKENS = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)

Floats = NDArray[np.float32]
Encoder = Callable[[str, Floats], tuple[NDArray[Any], GGMLQuantizationType]]


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tokenizer: str = "llama"
    context: int = 8192
    keys: dict[str, Any] = field(default_factory=dict)  # more keys of the architecture
    tied: bool = True
    biases: bool = False
    rope_freqs: bool = False


def as_type(name: str) -> Encoder:
    kind = GGMLQuantizationType[name]
    return lambda _, values: (quantize(values, kind), kind)


def write_model(
    path: Path,
    shape: Shape,
    encode: Encoder,
    edit: Callable[[dict[str, Any], dict[str, Floats]], object] = lambda keys, tensors: None,
) -> Path:
    """`edit` may change the keys and tensors before they are written."""
    keys, tensors = _keys(shape), dict(_tensors(shape))
    edit(keys, tensors)
    writer = GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name in list(tensors):
        values = tensors.pop(name)
        stored, stored_type = encode(name, values) if values.ndim == 2 else (values, None)
        writer.add_tensor(name, stored, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _keys(shape: Shape) -> dict[str, Any]:
    own = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.feed_forward,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        **shape.keys,
    }
    return {
        "general.architecture": shape.architecture,
        **{f"{shape.architecture}.{key}": value for key, value in own.items()},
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

    def matrix(rows: int, columns: int) -> Floats:
        bound = math.sqrt(3 / columns)
        return uniform(-bound, bound, rows, columns)

    width, size, hidden = shape.width, shape.head_size, shape.feed_forward
    linears = {
        "attn_q": (shape.heads * size, width),
        "attn_k": (shape.kv_heads * size, width),
        "attn_v": (shape.kv_heads * size, width),
        "attn_output": (width, shape.heads * size),
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }
    norms = {"attn_norm": width, "ffn_norm": width}
    if shape.architecture == "gemma3":
        norms |= {"post_attention_norm": width, "post_ffw_norm": width}
        norms |= {"attn_q_norm": size, "attn_k_norm": size}

    yield "token_embd.weight", matrix(shape.vocabulary, width)
    yield "output_norm.weight", uniform(-3, 3, width)
    if not shape.tied:
        yield "output.weight", matrix(shape.vocabulary, width)
    if shape.rope_freqs:
        yield "rope_freqs.weight", uniform(1, 8, shape.keys.get("rope.dimension_count", size) // 2)
    for layer in range(shape.layers):
        for name, length in norms.items():
            # Many full-sized updates would make a deep model chaotic.
            gain = min(1, 6 / shape.layers) if name.startswith("post") and layer else 1
            yield f"blk.{layer}.{name}.weight", gain * uniform(0.5, 2, length)
        for name, (rows, columns) in linears.items():
            yield f"blk.{layer}.{name}.weight", matrix(rows, columns)
            if shape.biases:
                yield f"blk.{layer}.{name}.bias", uniform(-0.3, 0.3, rows)
