"""Logits and seeded tokens are those of the first version that had each, bit for bit.

If a change is meant to move them, raise NUMERICS_VERSION and store the new values with it.
"""

import hashlib
import json
import math
from pathlib import Path

import numpy as np
import pytest

from jmodels_cli import Model
from jmodels_cli.engine.native import FORMATS
from jmodels_cli.engine.weights import NUMERICS_VERSION
from jmodels_cli.files.tensor_types import BLOCKS, TYPES
from jmodels_cli.options import POLICIES
from random_model import as_type, set_scales, write_model
from tiny import PROMPT, TINY, dequantized, varied
from tiny_encoders import ENCODERS, TEXTS

PINNED = json.loads((Path(__file__).parent / "data" / "logits.json").read_text())
# PROMPT crosses two pages and this window. One model ties its embedding, and the other does not.
WINDOWED = varied(TINY["gemma3-capped"], {"attention.sliding_window": 150}, layers=2)
SHAPES = WINDOWED, varied(TINY["llama3"], {}, layers=1, feed_forward=256)
SAMPLERS = {
    "greedy": {},
    "temp": {"temp": 1, "seed": 1},
    "top-k": {"temp": 0.7, "top_k": 40, "seed": 2},
    "top-p": {"temp": 1.3, "top_p": 0.9, "min_p": 0.01, "seed": 2**64 - 1},
    "penalty": {"temp": 0.5, "repeat_penalty": 1.3, "seed": 4},
    "schema": {"temp": 1, "seed": 5, "json_schema": {"type": "array", "minItems": 3}},
}


def random_blocks(name):
    """Makes an encoder whose bytes are the same with every NumPy and on every machine."""
    kind, random = TYPES[name], np.random.RandomState(0)
    columns, size = BLOCKS[kind]

    def encode(_, values):
        blocks = random.randint(256, size=(values.size // columns, size)).astype(np.uint8)
        set_scales(name, blocks, np.ones(len(blocks)))
        unit = 2.0 ** -math.frexp(np.abs(dequantized(blocks, name)).max())[1]
        set_scales(name, blocks, random.uniform(0.1, 0.3, len(blocks)) * unit)
        return blocks.reshape(len(values), -1), kind

    return as_type(name) if columns == 1 or name == "MXFP4" else encode


def logits_hash(paths, policy="packed", kv_type="f16"):
    digest = hashlib.sha256()
    for path in paths:
        with Model.load(path, policy=policy, kv_type=kv_type) as model:
            digest.update(model.logits(PROMPT).astype("<f4").tobytes())
    return digest.hexdigest()[:16]


def pooled_hash(path):
    with Model.load(path) as model:
        is_reranker = "reranker" in path.name
        rows = model.rerank("rain", ["", "1" * 140]) if is_reranker else model.embed(TEXTS[:3])
    return hashlib.sha256(rows.astype("<f4").tobytes()).hexdigest()[:16]


def format_hashes(name, folder):
    paths = [write_model(folder / s.architecture, s, random_blocks(name)) for s in SHAPES]
    return {policy: logits_hash(paths, policy) for policy in POLICIES}


def seeded_tokens(path):
    with Model.load(path) as model:
        streams = {
            name: model.generate(PROMPT[:120], max_tokens=24, ignore_eos=True, **options)
            for name, options in SAMPLERS.items()
        }
        return {name: " ".join(map(str, s.result().token_ids)) for name, s in streams.items()}


def test_the_hashes_are_of_these_numerics():
    assert PINNED["numerics"] == NUMERICS_VERSION


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_under_every_policy(name, tmp_path):
    assert format_hashes(name, tmp_path) == PINNED["formats"][name]


@pytest.mark.parametrize("name", TINY)
def test_every_architecture(tiny, name):
    assert logits_hash([tiny(name, "F16")]) == PINNED["architectures"][name]


@pytest.mark.parametrize("name", ["llama-ragged", "gemma4", "gpt-oss", "deepseek2"])
def test_every_architecture_of_attention_with_a_q8_cache(tiny, name):
    assert logits_hash([tiny(name, "F16")], kv_type="q8") == PINNED["q8"][name]


@pytest.mark.parametrize("name", ENCODERS)
def test_every_architecture_that_pools(tiny, name):
    assert pooled_hash(tiny(name, "mixed")) == PINNED["pooled"][name]


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen35moe"])
def test_seeded_tokens(tiny, name):
    assert seeded_tokens(tiny(name)) == PINNED["tokens"][name]
