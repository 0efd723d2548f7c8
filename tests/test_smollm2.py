"""End to end on real weights."""

import json

from jmodels_cli import Model
from jmodels_cli.locate import open_model
from make_models import SMOLLM2
from support import PROJECT, assert_same_bits, jmodels, llama_cpp


def test_the_readmes_first_command(smollm2_folder):
    done = jmodels("run", SMOLLM2, "What is the capital of France?")
    assert (done.returncode, done.stdout) == (0, "The capital of France is Paris.\n")


def test_q5_k_m_runs_packed_and_precise_equals_dequantize(smollm2_folder, tmp_path):
    path = tmp_path / "q5_k_m.gguf"
    llama_cpp("llama-quantize", "--allow-requantize", open_model(SMOLLM2).path, path, "Q5_K_M")
    facts = json.loads(jmodels("info", path, "--json", "--policy", "precise").stdout)
    assert {"Q5_1", "Q5_K", "Q6_K"} <= facts["tensor_types"].keys()
    assert facts["weight_bytes"] < 1.01 * facts["file_bytes"]
    with (
        Model.load(path, policy="precise") as precise,
        Model.load(path, policy="dequantize") as floats,
    ):
        tokens = precise.tokenize("The quick brown fox jumps over the lazy dog, and")
        assert_same_bits(precise.logits(tokens), floats.logits(tokens))
    assert "Paris" in jmodels("run", path, "What is the capital of France?").stdout


def test_the_python_example_in_the_docs(smollm2_folder, capsys):
    page = (PROJECT / "docs" / "python.md").read_text(encoding="utf-8")
    exec(page.split("```python\n")[1].split("```")[0], {})
    assert len(capsys.readouterr().out.split()) > 5
