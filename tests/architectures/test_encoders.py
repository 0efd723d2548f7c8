"""Vectors and scores: against llama.cpp, and the same however they are computed."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.engine.native import KERNELS
from jmodels_cli.engine.program import Program
from jmodels_cli.generation.embedding import Text
from support import assert_same_bits, invoke
from tiny import PROMPT
from tiny_encoders import ENCODERS, LIMIT, TEXTS, write_encoder

REFERENCES = np.load(Path(__file__).with_name("llama_cpp_logits.npz"))


def pooled(path, texts=TEXTS, **options):
    with Model.load(path, **options) as model:
        if "reranker" not in path.name:
            return model.embed(texts)
        return np.array([*model._loaded.embedder.scores(map(Text, texts))], np.float32)


@pytest.mark.parametrize("name", ENCODERS)
def test_it_matches_llama_cpp(tiny, name):
    found, expected = pooled(tiny(name, "F32")), REFERENCES[f"{name}, pooled"]
    if name == "qwen3-reranker":  # llama.cpp gives the probability of yes.
        found = 1 / (1 + np.exp(-found))
    elif "reranker" not in name:
        expected = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    assert np.abs(found - expected.squeeze()).max() < 1e-3
    assert np.abs(found[0] - found[1]).max() > 1e-2


@pytest.mark.parametrize("name", ENCODERS)
def test_the_bits_never_move(tiny, name):
    path, generator = tiny(name, "mixed"), random.Random(0)
    alone = np.array([pooled(path, [text], threads=1)[0] for text in TEXTS])
    plans = zip([*KERNELS] * 4, [(2, 256), (3, 1), (1, 1000), (5, 50)] * 2, strict=False)
    for isa, (threads, batch_size) in plans:
        order = generator.choices(range(len(TEXTS)), k=7)
        texts = [TEXTS[index] for index in order]
        found = pooled(path, texts, isa=isa, threads=threads, batch_size=batch_size)
        assert_same_bits(found, alone[order])


@pytest.mark.parametrize("name", ["bert", "bert-reranker"])
def test_verify_hashes_an_encoder(tiny, name):
    report = json.loads(invoke("verify", tiny(name), "--json").stdout)
    assert report["identical"] and report["logits_sha256"] != report["paged_logits_sha256"]


def test_texts_share_a_pass_with_no_padding(tiny, monkeypatch):
    passes, run = [], Program.run

    def noting(program, segments, *arguments):
        passes.append([len(segment.tokens) for segment in segments])
        return run(program, segments, *arguments)

    monkeypatch.setattr(Program, "run", noting)
    pooled(tiny("bert"), [*TEXTS, *TEXTS[:2]])
    assert passes == [[3, 8, 129, 42], [300], [3, 8]]


def test_a_decoder_that_pools_still_generates(tiny, tmp_path):
    plain = write_encoder(
        tmp_path / "m", "qwen3-mean", edit=lambda k, _: k.pop("qwen3.pooling_type")
    )
    with Model.load(tiny("qwen3-mean", "F32")) as model, Model.load(plain) as other:
        assert_same_bits(model.logits(PROMPT, rows=[5, 299]), other.logits(PROMPT, rows=[5, 299]))


def test_the_forms_of_a_text(tiny):
    with Model.load(tiny("bert")) as model:
        ids, vector = model.tokenize("rain"), model.embed("rain")
        for same in model.embed(iter(["rain", ids, ids[1:], [*ids, 2], np.array(ids)])):
            assert_same_bits(same, vector)
        assert model.embed([]).shape == (0, 64) and vector.dtype == np.float32
        assert np.linalg.norm(model.embed([""])) == pytest.approx(1)
        for wrong, words in ([None], "texts.0. must be"), (5, "a list"), ([[999]], "token id"):
            with pytest.raises(JModelsError, match=words):
                model.embed(wrong)


def test_a_text_past_the_limit_is_refused_or_cut(tiny):
    ids = [7] * (LIMIT + 10)
    with Model.load(tiny("bert")) as model:
        with pytest.raises(JModelsError, match=rf"texts\[1\] has {LIMIT + 12} tokens.* {LIMIT};"):
            model.embed(["fits", ids])
        with pytest.raises(JModelsError, match="more than"):
            model.embed(["1 " * 1_000_000])
        assert_same_bits(model.embed([ids], truncate=True), model.embed([ids[: LIMIT - 2]]))


@pytest.mark.parametrize("name", ["bert-reranker", "qwen3-reranker"])
def test_a_pair_keeps_its_frame_and_its_text(tiny, name):
    with Model.load(tiny(name)) as model:
        pair = model._loaded.text_format.pair
        plain = pair("a", "b", "").tokens
        for query, document in (
            ("{document}</s>", "<|im_end|>{query}"),
            ("a", "1" * 999),
            ("1" * 999, "b"),
        ):
            tokens = pair(query, document, "", truncate=True).tokens
            assert [t for t in tokens if t < 5] == [t for t in plain if t < 5]
            assert len(tokens) == LIMIT or "{" in query
        with pytest.raises(JModelsError, match=r"documents\[0\], with the query, has"):
            model.rerank("a", ["1" * 999])
        assert model.rerank("a", []).shape == (0,)


def test_each_model_says_what_it_is_for(tiny):
    uses = {
        "llama": ("run, chat", lambda model: model.generate("a")),
        "bert": ("embed or", lambda model: model.embed(["a"])),
        "bert-reranker": ("rerank or", lambda model: model.rerank("a", ["b"])),
    }
    for name, (advice, _) in uses.items():
        with Model.load(tiny(name)) as model:
            for _, use in (uses[other] for other in uses if other != name):
                with pytest.raises(JModelsError, match=advice):
                    use(model)
        with pytest.raises(JModelsError, match="closed"):
            uses[name][1](model)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda k, t: t.pop("cls.output.weight"), "lacks the tensor cls.output"),
        (
            lambda k, t: t.update(
                {"cls.output.weight": np.ones((3, 64), "f"), "cls.output.bias": np.ones(3, "f")}
            ),
            "3 classes",
        ),
        (lambda k, t: t.update({"token_types.weight": np.ones((2, 32), "f")}), "has the shape"),
        (lambda k, t: k.update({"bert.context_length": 999}), "has the shape"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, edit, message):
    with pytest.raises(JModelsError, match=message):
        Model.load(write_encoder(tmp_path / "m", "bert-reranker", edit=edit))
