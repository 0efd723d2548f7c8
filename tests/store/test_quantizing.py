"""Our quantizers against the gguf package and llama-quantize, and `convert` on GGUF files."""

import hashlib

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFReader, quants

from jmodels_cli import Model
from jmodels_cli.engine.quantizers import quantize
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.options import CONVERT_TYPES
from random_model import as_type, random_blocks, write_model
from raw_folder import RawFolder
from raw_gguf import RawGGUF
from reference import mean_kl
from support import assert_refused, invoke, llama_cpp
from tiny import PROMPT, TINY, varied

K_ERRORS = {"Q4_K": 0.075, "Q5_K": 0.038, "Q6_K": 0.019}
# Every machine writes these bytes. If they are meant to change, raise CONVERTER_VERSION.
K_HASHES = {"Q4_K": "078f49ab11b50151", "Q5_K": "3675bbf136b1a865", "Q6_K": "b1af8eacff66ec98"}
SIMPLE_TYPES = [name for name in CONVERT_TYPES if "_K" not in name]


def quantized(values, name, source="F32"):
    floats = quants.quantize(values.astype("f"), GGMLQuantizationType[source]).view("B")
    return quantize(floats, source, name)


def round_trip(values, name):
    return quants.dequantize(quantized(values, name), GGMLQuantizationType[name]).reshape(
        values.shape
    )


def awkward_weights():
    """Their rows run from subnormal halves up, and some are constant, or of one sign."""
    random = np.random.RandomState(0)
    values = random.uniform(-1, 1, (64, 256)) ** 3 * 2.0 ** random.randint(-22, 6, (64, 1))
    values[:4], values[4:8] = [[0], [0.5], [-0.5], [1e-4]], np.abs(values[4:8])
    return values


@pytest.mark.parametrize("source", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("name", SIMPLE_TYPES)
def test_the_simple_types_are_the_gguf_packages_bytes(name, source):
    kind, given = GGMLQuantizationType[name], GGMLQuantizationType[source]
    values = quants.dequantize(
        quants.quantize(awkward_weights().astype("f"), given).view("B"), given
    )
    assert quantized(values, name, source).tobytes() == quants.quantize(values, kind).tobytes()


@pytest.mark.parametrize("name", K_ERRORS)
def test_k_quants(name):
    values = np.random.default_rng(0).normal(0, 0.02, (300, 512))
    assert np.std(round_trip(values, name) - values) < K_ERRORS[name] * 0.02
    for value in 0, 1e-30, 0.5, -0.5:
        np.testing.assert_allclose(round_trip(np.full((1, 256), value), name), value, atol=1e-3)
    assert hashlib.sha256(quantized(awkward_weights(), name)).hexdigest()[:16] == K_HASHES[name]


@pytest.mark.parametrize("source", ["F32", "F16", "BF16"])
def test_what_a_type_cannot_hold_is_refused(source):
    for value in np.nan, -np.inf:
        assert quantized(np.full((1, 5), value), "F32", source) is None
    large = np.full((1, 32), 65504)
    assert quantized(large, "Q8_0", source) is None and quantized(large, "BF16", source) is not None


def converted(source, out, name):
    done = invoke("convert", source, out, "--type", name)
    assert done.returncode == 0, done.stderr
    return out


@pytest.mark.parametrize("name", ["Q4_K_M", "Q5_1", "F16"])
def test_a_gguf_file_converts_as_its_safetensors_do(tmp_path, name):
    folder = RawFolder.make("gemma3_text").write(tmp_path / "source")
    direct = GGUFFile(converted(folder, tmp_path / "direct.gguf", name))
    floats = converted(folder, tmp_path / "floats.gguf", "F32")
    again = GGUFFile(converted(floats, tmp_path / "again.gguf", name))
    assert again.stored_keys() == direct.stored_keys()
    for ours, theirs in zip(again.tensors.values(), direct.tensors.values(), strict=True):
        assert (ours.name, ours.type, ours.rows[:].tobytes()) == (
            theirs.name,
            theirs.type,
            theirs.rows[:].tobytes(),
        )


@pytest.mark.parametrize(
    "name",
    [
        "gpt-oss",
        "granitehybrid",
        "gemma4",
        "lfm2",
        "qwen35moe",
        "gpt2",
        "bonsai",
    ],
)
def test_every_kind_of_tensor_survives(tiny, tmp_path, name):
    def logits(path):
        with Model.load(path) as model:
            return model.logits(PROMPT[:20])

    out = converted(tiny(name, "F32"), tmp_path / "out.gguf", "Q8_0")
    assert 0 < mean_kl(logits(tiny(name, "F32")), logits(out)) < 0.05


def test_every_key_is_kept(tiny, tmp_path):
    model = RawGGUF.read(tiny("llama", "F16"))
    model.keys |= {
        "my.none": np.zeros(0, "i1"),
        "my.large": np.uint64(1 << 60),
        "my.half": np.float64(0.1),
    }
    source = model.write(tmp_path / "source.gguf")
    out = converted(source, tmp_path / "out.gguf", "Q4_0")
    before, after = (GGUFReader(path).fields for path in (source, out))
    for name, field in before.items():
        if not name.startswith("GGUF."):
            assert list(map(bytes, after[name].parts)) == list(map(bytes, field.parts))
    assert after["general.file_type"].contents() == 2


def test_a_quantized_source_gets_a_warning_and_is_never_replaced(tiny, tmp_path):
    source, out = (
        write_model(tmp_path / "m.gguf", TINY["llama3"], random_blocks("IQ3_S")),
        tmp_path / "out.gguf",
    )
    assert "already quantized (IQ3_S)" in invoke("convert", source, out).stderr
    assert "already" not in invoke("convert", tiny("llama", "F16"), out, "--force").stderr
    assert GGUFFile(out).tensors.keys() == GGUFFile(tiny("llama", "F16")).tensors.keys()
    assert_refused(invoke("convert", source, source), "the source itself")


def test_weights_that_are_not_finite_leave_no_file(tmp_path):
    def spoil(_, tensors):
        tensors["blk.1.ffn_up.weight"].put(9, np.inf)

    source = write_model(tmp_path / "m.gguf", TINY["llama"], as_type("F16"), spoil)
    assert_refused(invoke("convert", source, tmp_path / "out.gguf"), "ffn_up", "not finite")
    assert list(tmp_path.iterdir()) == [source]


def test_a_folders_own_template_and_sampling_settings_are_kept(tmp_path):
    model = RawFolder.make()
    model.files["generation_config.json"] |= {
        "temperature": 0.6,
        "top_k": 20,
        "repetition_penalty": 1.1,
    }
    folder = model.write(tmp_path / "source")
    (folder / "chat_template.jinja").write_text("\N{BYTE ORDER MARK}newer", "utf-8")
    with Model.load(folder) as loaded:
        assert loaded._loaded.recommended == {"temp": 0.6, "top_k": 20, "repeat_penalty": 1.1}
        assert loaded._loaded.weights.file.metadata.text("tokenizer.chat_template") == "newer"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen3moe", {"expert_count": 8}),
        ("qwen35moe", {"nextn_predict_layers": None}),
        ("granitehybrid", {"ssm.inner_size": 512}),
    ],
)
def test_a_mix_has_llama_quantizes_types(tmp_path, name, keys):
    shape = varied(TINY[name], keys, width=256, feed_forward=256)
    source = write_model(tmp_path / "source.gguf", shape, as_type("F16"))
    llama_cpp("llama-quantize", source, tmp_path / "theirs.gguf", "Q4_K_M")
    paths = converted(source, tmp_path / "ours.gguf", "Q4_K_M"), tmp_path / "theirs.gguf"
    ours, theirs = ({n: t.type.name for n, t in GGUFFile(path).tensors.items()} for path in paths)
    assert ours == theirs
    llama_cpp("llama-simple", "-m", paths[0], "-n", 1, "Hello")


@pytest.mark.slow
def test_q1_0_is_read_as_llama_cpp_reads_it(tmp_path):
    """The gguf package cannot, and the kernels' tests go by our own Python."""
    source = write_model(tmp_path / "m.gguf", TINY["llama3"], random_blocks("Q1_0"))
    llama_cpp("llama-quantize", "--allow-requantize", source, tmp_path / "floats.gguf", "F32")
    ours, theirs = (
        GGUFFile(path).tensors["output.weight"] for path in (source, tmp_path / "floats.gguf")
    )
    assert theirs.type.name == "F32" and np.array_equal(ours.dequantize(), theirs.dequantize())
