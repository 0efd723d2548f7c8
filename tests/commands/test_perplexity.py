import json
import re

import numpy as np
import pytest

from jmodels_cli import Model
from reference import GPT2, mean_kl
from support import assert_refused, invoke, llama_cpp, shared_file

TEXT = "the quick brown fox jumps over the lazy dog " * 6


def report(*arguments, text=TEXT):
    done = invoke("perplexity", *arguments, "--json", stdin=text.encode())
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_gpt2_matches_llama_perplexity(gpt2_folder, tmp_path):
    text, model = shared_file("text/wikitext-2-test-head.txt"), tmp_path / "gpt2.gguf"
    assert invoke("convert", GPT2, model, "--type", "F16").returncode == 0
    options = "-f", text, "-c", 64, "--chunks", 3
    theirs = re.findall(r"\[3\]([\d.]+)", llama_cpp("llama-perplexity", "-m", model, *options))
    ours = report(model, *options)
    assert (ours["tokens"], ours["perplexity"]) == (93, pytest.approx(float(*theirs), rel=2e-3))


def test_against_a_file_and_a_policy(tiny):
    quantized, floats = tiny("llama", "Q4_0"), tiny("llama", "F32")
    found = report(quantized, "-c", 64, "--chunks", 1, "--against", floats)
    with Model.load(quantized) as model, Model.load(floats) as reference:
        tokens = model.tokenize(TEXT)[:63]
        ours, theirs = model.logits(tokens)[32:], reference.logits(tokens)[32:]
    assert found["kl_divergence"] == pytest.approx(mean_kl(theirs, ours), rel=1e-3)
    assert found["top_token_agreement"] == np.mean(ours.argmax(1) == theirs.argmax(1)) < 1

    exact = report(quantized, "-c", 64, "--policy", "precise", "--against", "dequantize")
    assert exact["kl_divergence"] < 1e-12 and exact["top_token_agreement"] == 1
    assert exact["perplexity"] == exact["against_perplexity"]


def test_bad_input(tiny):
    assert_refused(invoke("perplexity", tiny(), stdin=b"the"), "one window needs 512")
    other = invoke("perplexity", tiny(), "--against", tiny("llama3"), stdin=TEXT.encode())
    assert_refused(other, "same vocabulary")
