"""`convert --calibrate` and `--imatrix`, and the types that `convert` chooses."""

import hashlib
import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from jmodels_cli import Model
from jmodels_cli.engine.quantizers import quantize, quantize_guided
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.measure.calibration import measure_moments
from jmodels_cli.store.convert.importance import Moments, read_imatrix
from jmodels_cli.store.convert.tensor_types import GUIDED_CHOICES
from random_model import LETTERS, as_type, write_model
from reference import mean_kl
from support import assert_refused, invoke, llama_cpp
from tiny import TINY, varied

TEXT = "".join(np.random.RandomState(0).choice([*LETTERS[:9], " "], 4000))
WIDE = varied(TINY["llama3"], {}, layers=8, feed_forward=256, vocabulary=320)
# Every machine writes these bytes.
GUIDED_HASH = "4ba17f20478ffd35"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return tmp_path / "text"


def converted(source, out, *options):
    done = invoke("convert", source, out, *options)
    assert done.returncode == 0, done.stderr
    return out


def types_of(path):
    return {name: tensor.type.name for name, tensor in GGUFFile(path).tensors.items()}


def divergence(reference, path):
    with Model.load(reference) as exact, Model.load(path, policy="precise") as model:
        tokens = model.tokenize(TEXT[::-1])[:300]
        return mean_kl(exact.logits(tokens), model.logits(tokens))


def write_dat(path, entries):
    data = struct.pack("<i", len(entries))
    for name, values in entries.items():
        data += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, len(values))
        data += np.array(values, "<f4").tobytes()
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("columns", [256, 352])
@pytest.mark.parametrize("choice", GUIDED_CHOICES)
def test_each_guide_lowers_the_error_of_a_product(choice, columns):
    kind, random = GGMLQuantizationType[choice.removesuffix("_M")], np.random.default_rng(0)
    columns = 512 if "K" in choice and columns % 256 else columns
    weights = random.normal(0, 0.02, (37, columns)).astype("f")
    inputs = random.normal(size=(2000, 40)) @ random.normal(size=(40, columns))
    inputs = (inputs + random.normal(size=inputs.shape)) * random.lognormal(size=columns)
    chunks = np.pad(inputs, [(0, 0), (0, -columns % 256)]).reshape(2000, -1, 256).swapaxes(0, 1)
    products = (chunks.swapaxes(1, 2) @ chunks).astype("f")
    squares = np.square(inputs).sum(0, keepdims=True).astype("f")

    def error(stored):
        rounded = quants.dequantize(stored.reshape(len(weights), -1), kind)
        return np.square(inputs @ (rounded - weights).T).mean()

    guides = (Moments(columns, squares, each).guide(0) for each in (None, products))
    weighed, fed = (error(quantize_guided(weights.view("B"), "F32", kind.name, g)) for g in guides)
    assert fed < 0.5 * weighed and weighed < 0.9 * error(
        quantize(weights.view("B"), "F32", kind.name)
    )


def test_every_machine_writes_the_same_bytes(tiny, tmp_path):
    (tmp_path / "text").write_text(TEXT[:80])
    out = converted(
        tiny("llama3", "F16"), tmp_path / "m-Q4_K_M.gguf", "--calibrate", tmp_path / "text"
    )
    assert hashlib.sha256(out.read_bytes()).hexdigest()[:16] == GUIDED_HASH


@pytest.mark.parametrize(
    "name",
    ["llama", "qwen35moe", "gemma4", "bonsai", "deepseek2", "deepseek2-old"],
)
@pytest.mark.slow
def test_calibrating_brings_a_model_nearer(tiny, tmp_path, text, name):
    source = tiny(name, "F32")
    plain = converted(source, tmp_path / "plain-Q4_1.gguf")
    guided = converted(source, tmp_path / "guided-Q4_1.gguf", "--calibrate", text)
    assert types_of(guided) == types_of(plain) and len([*tmp_path.iterdir()]) == 3
    assert divergence(source, guided) < 0.85 * divergence(source, plain)


@pytest.mark.parametrize("name", ["bert", "modern-bert-reranker", "inkling2_loop"])
def test_encoders_and_loops_can_be_measured(tiny, name):
    moments = measure_moments(TEXT, GGUFFile(tiny(name)))
    assert moments["blk.1.attn_output.weight"].squares.ravel()[:64].min() > 0


def test_an_importance_matrix_of_split_tensors_serves_merged_ones(tiny, tmp_path):
    known = measure_moments(TEXT, GGUFFile(tiny("qwen35")))
    entries = {name: m.squares.ravel()[: m.columns] for name, m in known.items()}
    options = "--type", "Q4_0", "--imatrix", write_dat(tmp_path / "dat", entries)
    done = invoke("convert", tiny("qwen35-merged", "F16"), tmp_path / "out.gguf", *options)
    assert done.returncode == 0 and "Note" not in done.stderr


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"blk.0.attn_q.weight": [1] * 65}, "for another model"),
        ({"blk.9.attn_q.weight": [1] * 64}, "for another model"),
        ({"blk.0.attn_q.weight": [np.nan] * 64}, "damaged"),
        ({"blk.0.attn_q.weight": [-1] * 64}, "damaged"),
        ({}, "not an importance matrix"),
    ],
)
def test_a_bad_importance_matrix_is_refused(tiny, tmp_path, entries, message):
    options = "--imatrix", write_dat(tmp_path / "dat", entries)
    assert_refused(
        invoke("convert", tiny("llama", "F16"), tmp_path / "Q4_0.gguf", *options), message
    )
    assert [*tmp_path.iterdir()] == [tmp_path / "dat"]


def test_mistakes_on_the_command_line(tiny, tmp_path, text):
    start = "convert", tiny("llama", "F16"), tmp_path / "m-Q4_0.gguf"
    for given in text, tiny():
        assert_refused(invoke(*start, "--imatrix", given), "not an importance matrix")
    assert_refused(invoke(*start, "--imatrix", tmp_path / "none"), "none")
    assert_refused(invoke(*start, "--calibrate", "-", stdin=b"a b"), "calibrating needs")
    assert_refused(invoke(*start, "--calibrate", "-", stdin=b" "), "no text")
    assert invoke(*start, "--calibrate", text, "--imatrix", text).returncode == 2
    assert [*tmp_path.iterdir()] == [text]


def test_the_outputs_name_gives_the_type(tiny, tmp_path):
    def convert(name, *options):
        return invoke("convert", tiny("llama3", "F16"), tmp_path / name, *options)

    for name, kind in (
        ("mine-F16-q4_k_m.gguf", "Q4_K_M"),
        ("m.Q5_0.gguf", "Q5_0"),
        ("m.gguf", "Q8_0"),
    ):
        assert f": {kind}, " in convert(name).stderr
        assert types_of(tmp_path / name)["blk.0.attn_q.weight"] == kind.removesuffix("_M")
    assert ": F16, " in convert("other-Q4_0.gguf", "--type", "F16").stderr
    assert "names the type IQ4_XS" in convert("m-IQ4_XS.gguf").stderr


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0"])
def test_a_ternary_type_is_only_for_ternary_weights(tiny, tmp_path, kind):
    def make_ternary(_, tensors):
        for name in (name for name, t in tensors.items() if "blk" in name and t.ndim > 1):
            tensors[name] = np.round(tensors[name] * 9).clip(-1, 1) / 16

    out = tmp_path / f"{kind}.gguf"
    assert_refused(invoke("convert", tiny("llama3", "F16"), out), "three values")
    source = write_model(tmp_path / "m", TINY["llama3"], as_type("F16"), make_ternary)
    before, after = (
        GGUFFile(p).tensors["blk.1.ffn_up.weight"] for p in (source, converted(source, out))
    )
    assert after.type.name == kind and np.array_equal(before.dequantize(), after.dequantize())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q6_K", "Q8_0"])
def test_a_tied_model_has_llama_quantizes_types(tmp_path, kind):
    source = write_model(tmp_path / "m.gguf", varied(WIDE, {}, tied=True), as_type("F16"))
    llama_cpp("llama-quantize", source, tmp_path / "theirs.gguf", kind)
    assert types_of(converted(source, tmp_path / f"{kind}.gguf")) == types_of(
        tmp_path / "theirs.gguf"
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", ["gguf", "dat"])
@pytest.mark.parametrize("shape", [WIDE, TINY["qwen3moe"]], ids=["dense", "experts"])
def test_against_llama_imatrix(tmp_path, text, shape, form):
    source = write_model(tmp_path / "m.gguf", shape, as_type("F16"))
    imatrix, theirs = tmp_path / f"imatrix.{form}", tmp_path / "theirs.gguf"
    llama_cpp(
        "llama-imatrix", "-m", source, "-f", text, "-o", imatrix, "--output-format", form, "-t", 1
    )
    llama_cpp("llama-quantize", "--imatrix", imatrix, source, theirs, "Q4_0")
    ours = converted(source, tmp_path / "Q4_0.gguf", "--imatrix", imatrix)
    assert types_of(ours) == types_of(theirs)
    assert divergence(source, ours) < 1.2 * divergence(source, theirs)
    llama_cpp("llama-simple", "-m", ours, "-n", 1, "Hello")

    name = "blk.1.attn_output.weight"
    found = measure_moments(TEXT, GGUFFile(source))[name], read_imatrix(imatrix)[name]
    first, second = (moments.squares.ravel()[: moments.columns] for moments in found)
    # llama-imatrix drops the text's last part, and a token of each window.
    assert np.abs(first / first.sum() - second / second.sum()).sum() < 0.1
