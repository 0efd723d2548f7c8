"""Published encoders against sentence-transformers, and the example in the docs."""

import importlib.util
import os
import random
import subprocess
import sys

import numpy as np
import pytest

from jmodels_cli import Model
from reference import SMOLLM2
from serving import serving
from support import PROJECT, require

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "A fox is a small wild animal of the dog family.",
    "Лиса живёт в лесу.",
    "狐狸是一种动物。キツネ、여우",
    "الثعلب حيوان بري",
    "लोमड़ी एक जानवर है",
    "Caf\xe9 nai\u0308ve \u039f\u0394\u039f\u03a3 \U0001f98a\t\uff46\uff4f\uff58\r\n",
    "Foxes eat mice and berries, and they hunt at night. " * 60,
]


@pytest.fixture(scope="module")
def library():
    require(importlib.util.find_spec("sentence_transformers"), "needs sentence-transformers")
    return importlib.import_module("sentence_transformers")


@pytest.mark.parametrize("name", [MINILM, MULTILINGUAL])
def test_vectors_and_tokens(library, name):
    theirs, generator = library.SentenceTransformer(name), random.Random(0)
    expected, norm = theirs.encode(TEXTS), np.linalg.norm
    alphabet = [*"".join(TEXTS[:-1]), *map(chr, range(0x250)), *"\u200d\u2581\u3000\ufffd"]
    awkward = ["".join(generator.choices(alphabet, k=12)) for _ in range(2000)] + ["a" * 101]
    for kind, least in ("F16", 0.9999), ("Q8_0", 0.998):
        with Model.load(f"{name}:{kind}") as model:
            found = model.embed(TEXTS, truncate=True)
            assert list(map(model.tokenize, awkward)) == theirs.tokenizer(awkward).input_ids
        lengths = norm(found, axis=1), norm(expected, axis=1)
        assert ((found * expected).sum(1) / np.prod(lengths, axis=0)).min() >= least
        np.testing.assert_allclose(*lengths, rtol=0.02)


def test_the_rerankers_scores(library):
    theirs = library.CrossEncoder(RERANKER)
    with Model.load(f"{RERANKER}:F16") as model:
        for query in "What do foxes eat?", "What is a fox? " * 70:
            expected = theirs.predict([(query, text) for text in TEXTS])
            np.testing.assert_allclose(
                model.rerank(query, TEXTS, truncate=True), expected, atol=0.02
            )


def test_the_example_answers_from_the_notes(tmp_path):
    (tmp_path / "car.md").write_text("The car is due for a service in March.\n\nIts tyres are new.")
    (tmp_path / "house.md").write_text(
        "The spare key is under the blue flowerpot.\n\nBins go out on Monday."
    )
    with serving(SMOLLM2, MINILM) as server:
        address = {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.port}/v1", "NO_PROXY": "127.0.0.1"}
        command = [
            sys.executable,
            PROJECT / "docs/ask_notes.py",
            tmp_path,
            "Where is the spare key?",
        ]
        assert "flowerpot" in subprocess.check_output(command, env=os.environ | address, text=True)
