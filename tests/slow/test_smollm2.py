"""End to end on real weights."""

import json

import numpy as np

from jmodels_cli import Model
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.store.resolving import open_model
from reference import SMOLLM2
from support import assert_same_bits, jmodels, llama_cpp, python_examples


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


def test_the_python_examples_in_the_docs(smollm2_folder, capsys):
    exec("".join(python_examples()), {})
    assert len(capsys.readouterr().out.split()) > 5


def test_k_quants_have_llama_quantizes_types_and_error(smollm2_folder, tmp_path):
    source, theirs = tmp_path / "f16.gguf", tmp_path / "theirs.gguf"
    jmodels("convert", SMOLLM2, source, "--type", "F16")
    llama_cpp("llama-quantize", source, theirs, "Q4_K_M")
    original, theirs, ours = GGUFFile(source), GGUFFile(theirs), open_model(f"{SMOLLM2}:q4_k_m")
    for name, tensor in ours.tensors.items():
        assert tensor.type == theirs.tensors[name].type, name
        if tensor.type.name.endswith("_K"):
            values = original.tensors[name].dequantize()
            errors = [np.std(file.tensors[name].dequantize() - values) for file in (ours, theirs)]
            assert errors[0] < 1.005 * errors[1], name


def test_json_that_follows_a_schema(smollm2_folder):
    schema = {
        "type": "object",
        "properties": {"capital": {"type": "string"}},
        "required": ["capital"],
    }
    question = "What is the capital of France?"
    done = jmodels(
        "run",
        SMOLLM2,
        question,
        "--json-schema",
        json.dumps(schema | {"additionalProperties": False}),
    )
    assert json.loads(done.stdout) == {"capital": "Paris"}


def test_a_weak_model_ends_its_object(smollm2_folder):
    members = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": members, "required": [*members]}
    with Model.load(SMOLLM2) as model:
        for what in "a dog", "a cat", "a person", "a wizard", "a pirate":
            result = model.chat(f"Invent {what}", json_schema=schema, max_tokens=100).result()
            assert result.finish_reason == "stop"
            assert json.loads(result.text).keys() == members.keys()
