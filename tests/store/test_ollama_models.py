"""The models that Ollama has downloaded run in place, by their names, and are never written."""

import json
import shutil
import subprocess

import pytest

from jmodels_cli import JModelsError, Model
from ollama_store import blob, manifest, pulled, store
from random_model import as_type, write_model
from support import assert_refused, assert_same_bits, eventually, invoke, require
from tiny import PROMPT, TINY
from tiny_adapters import write_adapter
from tiny_seeing import drawn, write_seeing

CHATML = b"<|im_start|>user\n{{ .Prompt }}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "ollama"


@pytest.fixture(scope="module")
def untemplated(tmp_path_factory):
    path = tmp_path_factory.mktemp("untemplated") / "m.gguf"
    return write_model(
        path, TINY["llama"], as_type("Q8_0"), lambda keys, _: keys.pop("tokenizer.chat_template")
    )


def listed():
    return [(row["name"], row["kind"]) for row in json.loads(invoke("list", "--json").stdout)]


def prompt(name, *options):
    return invoke("run", name, "Hi", "--show-prompt", *options).stdout


def test_names_in_each_form_of_the_store(folder, tiny):
    one = manifest(folder, tiny())
    mlx = {"runner": "mlx", "digest": "sha256:" + "0" * 64}
    several = {"manifests": [mlx, {"runner": "llamacpp", **blob(folder, one)}]}
    store(folder, "manifests/registry.ollama.ai/library/a/latest", one)
    store(folder, "manifests/registry.ollama.ai/someone/b/1B", one)
    store(folder, "manifests/hf.co/owner/repo/Q8_0", one)
    store(folder, "manifests-v2/ollama.com/library/c/4b", several)
    names = ["a:latest", "c:4b", "hf.co/owner/repo:Q8_0", "someone/b:1B"]
    assert listed() == [(name, "ollama") for name in names]
    expected = invoke("run", tiny(), "Hi", "-n", 5).stdout
    for name in *names, "a", "A:latest", "someone/b:1b", "ollama.com/library/c:4b":
        assert invoke("run", name, "Hi", "-n", 5).stdout == expected
    assert invoke("chat", "a", "-n", 5, stdin=b"Hi\n").stdout == expected
    assert_refused(invoke("run", "c", "Hi"), "did you mean c:4b")


def test_a_damaged_manifest_costs_only_itself(folder, tiny):
    pulled(folder, "good:1b", tiny())
    layer = {"mediaType": "application/vnd.ollama.image.model"}
    outside = {"layers": [layer | {"digest": f"../../{tiny()}"}]}
    missing = {"layers": [layer | {"digest": "sha256:" + "1" * 64}]}
    for index, content in enumerate([[], {"layers": 3}, {"layers": None}, outside, missing]):
        store(folder, f"manifests/registry.ollama.ai/library/bad/{index}", content)
    (folder / "manifests/registry.ollama.ai/library/bad/cut").write_text("{")
    assert listed() == [("good:1b", "ollama")]


def test_they_are_never_deleted(folder, tiny):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    pulled(folder, "a:latest", tiny())
    before = contents()
    assert_refused(invoke("rm", "a"), "is Ollama's", "ollama rm")
    invoke("pack", "a")
    assert listed() == [("a:latest", "ollama"), ("a:latest", "packed")]
    assert "the packed weights of a:latest" in invoke("rm", "a").stderr
    assert (listed(), contents()) == ([("a:latest", "ollama")], before)


def test_a_modelfile_counts(folder, tiny, tmp_path):
    adapter = write_adapter(tmp_path / "adapter.gguf", "llama")
    params = {"temperature": 0.3, "stop": ["END"], "num_ctx": 9}
    pulled(folder, "mario:latest", tiny(), system=b"You are Mario.", params=params)
    pulled(folder, "tuned:latest", tiny(), adapter=adapter.read_bytes())
    assert prompt("mario") == prompt(tiny(), "--system", "You are Mario.")
    assert prompt("mario", "--system", "No.") == prompt(tiny(), "--system", "No.")
    with Model.load("mario") as model:
        assert model._loaded.recommended == {"temp": 0.3, "stop": ["END"]}
    with Model.load("tuned") as model, Model.load(tiny(), lora=adapter) as expected:
        assert_same_bits(model.logits(PROMPT), expected.logits(PROMPT))
    with pytest.raises(JModelsError, match="adapter of its own"):
        Model.load("tuned", lora=adapter)


def test_a_projector_in_the_manifest(folder, tmp_path):
    path = write_seeing(tmp_path, "qwen3.5")
    [projector] = tmp_path.glob("*mmproj*")
    pulled(folder, "sees:latest", path, projector=projector.read_bytes())
    with Model.load("sees") as model, Model.load(path) as expected:
        answers = [
            m.chat("what", images=[drawn()], max_tokens=6).result() for m in (model, expected)
        ]
    assert answers[0].token_ids == answers[1].token_ids


def test_a_file_with_no_template_gets_its_familys(folder, untemplated):
    pulled(folder, "go:latest", untemplated, template=CHATML)
    pulled(folder, "coded:latest", untemplated, renderer="lfm2")
    pulled(folder, "plain:latest", untemplated, template=b"{{ .Prompt }}")
    pulled(folder, "plain:1b-text-q8_0", untemplated)
    for name in "go", "coded":
        assert prompt(name) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert prompt("plain") == prompt("plain:1b-text-q8_0") == prompt(untemplated) == "Hi"


@pytest.mark.slow
def test_a_store_that_ollama_itself_wrote(folder, tiny, tmp_path, unused_port):
    require(shutil.which("ollama"), "ollama is not on the PATH")
    (tmp_path / "Modelfile").write_text(f'FROM {tiny()}\nSYSTEM "Be Mario."\nPARAMETER top_k 7\n')
    env = {"HOME": str(tmp_path), "OLLAMA_MODELS": str(folder), "OLLAMA_NO_CLOUD": "1"}
    env["OLLAMA_HOST"] = f"127.0.0.1:{unused_port}"
    command = shutil.which("ollama")
    with subprocess.Popen([command, "serve"], env=env, stderr=subprocess.DEVNULL) as daemon:
        try:
            eventually(lambda: not subprocess.run([command, "list"], env=env).returncode)
            subprocess.run([command, "create", "mario"], env=env, cwd=tmp_path, check=True)
        finally:
            daemon.terminate()
    assert prompt("mario") == prompt(tiny(), "--system", "Be Mario.")
    with Model.load("mario") as model:
        assert model._loaded.recommended["top_k"] == 7
