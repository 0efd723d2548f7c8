"""A file whose converter merged some tensors gives the bits of the one that has them apart."""

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.architectures.layers.merged import MERGED_NAMES
from random_model import as_type, write_model
from support import assert_same_bits
from tiny import PROMPT, TINY, merge
from tiny_adapters import write_adapter


def logits(path, **options):
    with Model.load(path, **options) as model:
        return model.logits(PROMPT[:20])


def merge_all(_, tensors):
    for parts, name in reversed(MERGED_NAMES.items()):
        merge(tensors, parts, name)


@pytest.mark.parametrize(
    "name", ["llama3", "qwen2", "qwen35", "qwen35moe", "gemma3", "gpt-oss", "lfm3", "granitehybrid"]
)
def test_the_same_bits(tiny, tmp_path, name):
    kind = "F16" if name == "gpt-oss" else "Q8_0"
    path = write_model(tmp_path / "m", TINY[name], as_type(kind), merge_all)
    assert path.read_bytes() != tiny(name, kind).read_bytes()
    assert_same_bits(logits(path), logits(tiny(name, kind)))


@pytest.mark.parametrize("name", ["qwen35", "llama3"])
def test_an_adapter_keeps_the_names_of_the_parts(tiny, tmp_path, name):
    path = write_model(tmp_path / "m", TINY[name], as_type("Q8_0"), merge_all)
    adapter = write_adapter(tmp_path / "a", name)
    assert_same_bits(logits(path, lora=adapter), logits(tiny(name), lora=adapter))


def test_scales_for_an_8_bit_cache_are_skipped(tiny, tmp_path):
    scales = {f"blk.0.attn_{side}.{side}_scale": np.full(1, 0.5, "f") for side in "kv"}
    path = write_model(
        tmp_path / "m", TINY["llama"], as_type("Q8_0"), lambda _, t: t.update(scales)
    )
    assert_same_bits(logits(path), logits(tiny("llama")))


@pytest.mark.parametrize(
    ("tensor", "rows", "message"),
    [("attn_qkv_gate", 511, "metadata implies"), ("attn_gate", 192, "feature that jmodels lacks")],
)
def test_a_merged_tensor_that_does_not_fit_is_refused(tmp_path, tensor, rows, message):
    change = {f"blk.0.{tensor}.weight": np.ones((rows, 64), "f")}
    path = write_model(
        tmp_path / "m", TINY["qwen35-merged"], as_type("F32"), lambda _, t: t.update(change)
    )
    with pytest.raises(JModelsError, match=message):
        logits(path)
