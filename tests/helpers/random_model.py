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

from jmodels_cli.files.gguf_file import Tensor
from jmodels_cli.files.tensor_types import BLOCKS, TYPES, TensorType
from shapes import Shape

# Large matrices repeat after this many weights. It is prime, so no two rows come out the same.
PERIOD = 4_194_301
DISTINCT_BLOCKS = 4093
LETTERS = "etaoinshrdlucmfwypvbgkqjxz"
CONTROL_TOKENS = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
# Converters and llama-quantize leave these matrices in float32.
ALWAYS_FLOAT = re.compile(
    r"conv1d|shortconv\.conv|ffn_gate_inp|position_embd|ssm_(a$|d$|norm)|bias$"
    r"|_(conv|clip|query|rel_bias)\."
)

# These say where a stored block keeps its float16 scales, unless it has one at its start.
SCALE_OFFSETS = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "PTQ1_0": (26,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}

Floats = NDArray[np.float32]
Encoder = Callable[[str, Floats], tuple[NDArray[Any], TensorType]]


def as_type(name: str) -> Encoder:
    kind = GGMLQuantizationType[name]
    return lambda _, values: (quantize(values, kind), kind)


def random_blocks(name: str, seed: int = 0) -> Encoder:
    """Gives random codes, and scales that keep the weights' size. It serves for any type, and takes
    a moment where llama-quantize would take an hour. The bytes are the same on every machine."""
    kind, random = TYPES[name], np.random.RandomState(seed)
    columns, size = BLOCKS[kind]

    def encode(_: str, values: Floats) -> tuple[NDArray[Any], TensorType]:
        count = values.size // columns
        blocks = random.randint(256, size=(min(count, DISTINCT_BLOCKS), size)).astype(np.uint8)
        set_scales(name, blocks, np.ones(len(blocks)))
        largest = np.abs(Tensor("", kind, (columns,), blocks).dequantize()).max()
        unit = 2.0 ** (math.frexp(np.abs(values.flat[:4096]).max())[1] - math.frexp(largest)[1])
        set_scales(name, blocks, random.uniform(0.7, 1.4, len(blocks)) * unit)
        return np.resize(blocks, (count, size)).reshape(*values.shape[:-1], -1), kind

    return encode


def set_scales(name: str, blocks: NDArray[np.uint8], scales: NDArray[Any]) -> None:
    """Gives each stored block its scale, as nearly as the type allows."""
    halves = scales.astype("<f2").view(np.uint8).reshape(-1, 2)
    if name == "MXFP4":
        blocks[:, 0] = np.frexp(scales.ravel())[1] + 127
    elif name == "NVFP4":  # Its four scales keep their random fractions, and differ by up to twice.
        exponents = np.clip(np.frexp(scales.reshape(-1, 1))[1] + 6, 0, 13)
        blocks[:, :4] = (blocks[:, :4] & 15) + (exponents << 3)
    elif name == "IQ1_M":
        nibbles = np.stack([halves << 4, halves & 0xF0], axis=2).reshape(-1, 4)
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles
    else:
        for offset in SCALE_OFFSETS.get(name, (0,)):
            blocks[:, offset : offset + 2] = halves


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
    return write_file(path, keys, tensors, encode)


def write_file(
    path: Path, keys: dict[str, Any], tensors: Iterable[tuple[str, Floats]], encode: Encoder
) -> Path:
    writer, data = _writer(path, keys), []
    for name, values in tensors:
        stored, stored_type = _stored(name, values, encode)
        _add_tensor_info(writer, name, values.shape, stored.nbytes, stored_type)
        data.append(stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for stored in data:
        writer.write_tensor_data(stored)
    writer.close()
    return path


def stream_model(path: Path, shape: Shape, encode: Encoder) -> None:
    """Holds one tensor at a time, so the file may be larger than memory. It is for `random_blocks`,
    which needs no more of a matrix than a sample."""
    writer = _writer(path, _keys(shape))
    for name, values in _tensors(shape, only_samples=True):
        row, stored_type = _stored(name, values[(slice(1),) * (values.ndim - 1)], encode)
        size = math.prod(values.shape[:-1]) * row.nbytes
        _add_tensor_info(writer, name, values.shape, size, stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, values in _tensors(shape, only_samples=True):
        writer.write_tensor_data(_stored(name, values, encode)[0])
    writer.close()


def _add_tensor_info(
    writer: GGUFWriter, name: str, shape: tuple[int, ...], size: int, kind: Any
) -> None:
    """Given bytes, the writer would work out the shape, which it cannot do for Bonsai's types."""
    writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)


def _writer(path: Path, keys: dict[str, Any]) -> GGUFWriter:
    writer = GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    return writer


def _stored(name: str, values: Floats, encode: Encoder) -> tuple[NDArray[Any], TensorType | None]:
    encodes = values.ndim > 1 and not ALWAYS_FLOAT.search(name)
    return encode(name, values) if encodes else (values, None)


def _keys(shape: Shape) -> dict[str, Any]:
    return {
        "general.architecture": shape.architecture,
        **{f"{shape.architecture}.{key}": value for key, value in shape.own_keys().items()},
        **{f"tokenizer.ggml.{key}": value for key, value in _vocabulary(shape).items()},
        "tokenizer.chat_template": CHAT_TEMPLATE,
        **{f"prism.hadamard.{key}": value for key, value in _rotation(shape).items()},
    }


def _rotation(shape: Shape) -> dict[str, Any]:
    """As in Ternary Bonsai, every large matrix is rotated, and so are the embeddings."""
    if not shape.rotated_in:
        return {}
    kept = re.compile("token_embd|ssm_(alpha|beta)")
    widths = {
        name: size[-1]
        for name, size in shape.tensors()
        if len(size) > 1 and not (ALWAYS_FLOAT.search(name) or kept.search(name))
    }
    distinct = sorted(set(widths.values()))
    return {
        "version": 2 if shape.tied else 1,
        **({"tied_output": True} if shape.tied else {}),
        "block_size": shape.rotated_in,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": distinct,
        "sign_values": np.random.RandomState(1).choice([-1, 1], sum(distinct)).tolist(),
        "weight_names": list(widths),
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": True,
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


def _tensors(shape: Shape, only_samples: bool = False) -> Iterator[tuple[str, Floats]]:
    """Scaled so that each part moves the logits: a wrong norm or RoPE must not go unnoticed."""
    # The legacy generator, whose stream NumPy promises never to change.
    random = np.random.RandomState(0)

    def uniform(low: float, high: float, *size: int) -> Floats:
        values = random.uniform(low, high, min(math.prod(size), PERIOD)).astype(np.float32)
        return np.resize(values, size)

    for name, size in shape.tensors():
        if name.endswith(".bias"):
            yield name, uniform(-0.3, 0.3, *size)
        elif "_clip." in name:
            yield name, uniform(0.5, 2, *size)
        elif "_query." in name:
            yield name, uniform(-2, 2, *size)
        elif name.endswith("ssm_a"):
            yield name, uniform(-0.5, -0.01, *size)
        elif (len(size) > 1 and "ssm_norm" not in name) or "shexp.weight" in name:
            bound = math.sqrt(3 / size[-1])
            if only_samples and not ALWAYS_FLOAT.search(name):
                yield name, np.broadcast_to(uniform(-bound, bound, size[-1]), size)
            else:
                yield name, uniform(-bound, bound, *size)
        elif name in ("output_norm.weight", "token_embd_norm.weight"):
            yield name, uniform(-3, 3, *size)
        elif name.startswith("rope"):
            yield name, uniform(1, 8, *size)
        elif name.endswith("layer_output_scale.weight"):
            yield name, uniform(0.7, 1.1, *size)
        else:
            yield name, _norm_gain(shape, name) * uniform(0.5, 2, *size)


def _norm_gain(shape: Shape, name: str) -> float:
    if shape.architecture == "gpt-oss" and "post_attention_norm" in name:
        return 3  # so that the clamps are reached
    if shape.architecture.startswith(("gemma4", "gemma-embedding2")) and "attn_q_norm" in name:
        return 1 / math.sqrt(shape.head_size)  # it has no other attention scale
    if name.endswith("ffn_gate_inp.scale"):
        return math.sqrt(shape.width)
    # Many full-sized updates would make a deep model chaotic.
    damped = shape.architecture.startswith("gemma") and re.match(r"blk\.[1-9]\d*\.post", name)
    return min(1, 6 / shape.layers) if damped else 1
