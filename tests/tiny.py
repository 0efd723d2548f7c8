"""Small seeded models that use their architectures' awkward features."""

import itertools

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize

from jmodels_cli.engine.native import FORMATS
from jmodels_cli.measure.workload import fixed_tokens
from random_model import Shape, as_type

VOCABULARY = 331
TINY = {
    "llama": Shape("llama", 2, 64, 96, 4, 2, 16, VOCABULARY),
    "llama3": Shape(
        "llama",
        2,
        256,
        512,
        8,
        2,
        32,
        VOCABULARY,
        "gpt2",
        keys={"rope.freq_base": 5e5},
        tied=False,
        rope_freqs=True,
    ),
    # No width is a multiple of a vector.
    "llama-ragged": Shape(
        "llama", 2, 60, 172, 3, 3, 20, VOCABULARY, keys={"rope.scale_linear": 2.0}, biases=True
    ),
    "gemma3": Shape(
        "gemma3",
        6,
        64,
        96,
        4,
        1,
        32,
        VOCABULARY,
        keys={
            "attention.sliding_window": 150,
            "rope.freq_base": 1e6,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
        },
    ),
    "gemma3-capped": Shape(
        "gemma3",
        3,
        256,
        256,
        4,
        2,
        64,
        VOCABULARY,
        keys={
            "attention.sliding_window": 7,
            "attention.sliding_window_pattern": 2,
            "rope.freq_base_swa": 500.0,
            "final_logit_softcapping": 4.0,
        },
    ),
    # 62 layers mark the 27B model, which scales attention differently.
    "gemma3-deep": Shape("gemma3", 62, 32, 32, 4, 2, 32, VOCABULARY),
}

# Past two pages and every window.
PROMPT = fixed_tokens(300, VOCABULARY)
REFERENCE_ROWS = [0, 1, 7, 8, 127, 128, 149, 150, 151, 256, 277, 299]

# Where each stored block keeps its float16 scales.
SCALE_OFFSETS = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def random_rows(random, name, rows, columns, fill=None):
    """Stored rows with random scales. Codes and bit planes are random too, or all `fill`."""
    kind = GGMLQuantizationType[name]
    block, size = GGML_QUANT_SIZES[kind]
    if block == 1:
        return as_type(name)("", random.normal(0, 0.05, (rows, columns)).astype("f"))[0].view("B")
    blocks = random.integers(256, size=(rows * columns // block, size), dtype=np.uint8)
    if fill is not None:
        blocks[:] = fill
    for offset in SCALE_OFFSETS.get(name, (0,)):
        # From subnormal halves up.
        scales = random.normal(0, 1, (len(blocks), 1)) * 10 ** random.uniform(
            -6, -3, (len(blocks), 1)
        )
        blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    assert np.isfinite(dequantize(blocks, kind)).all()
    return blocks.reshape(rows, -1)


def mixed_types():
    """An encoder that gives each matrix the next format that fits its width."""
    random, names = np.random.default_rng(0), itertools.cycle(reversed(FORMATS))

    def encode(_, values):
        rows, columns = values.shape
        name = next(name for name in names if columns % FORMATS[name].columns == 0)
        if name.endswith("_K"):  # the gguf package cannot write these
            return random_rows(random, name, rows, columns), GGMLQuantizationType[name]
        return as_type(name)("", values)

    return encode
