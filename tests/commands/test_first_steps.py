"""What a newcomer types first: wrong names, other runners' habits, and Tab in a shell."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jmodels_cli import JModelsError, Model
from support import assert_refused, invoke, jmodels, require

SHORT = ["-n", 6, "--ignore-eos"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("llama3.2", "bartowski/Llama-3.2-3B-Instruct-GGUF"),
        ("llama3.2:1b", "bartowski/Llama-3.2-1B-Instruct-GGUF"),
        ("models/smol-q8_0.gguf", "models/Smol-Q8_0.gguf"),
        ("modles/Smol-Q8_0", "models/Smol-Q8_0.gguf"),
        ("many", "acme/many:Q4_K_M"),
        ("many:q4_k_m", "acme/many:Q4_K_M"),
        ("acme/manyy", "acme/many:Q4_K_M"),
    ],
)
def test_a_wrong_name_gets_a_suggestion(hub, tiny, tmp_path, monkeypatch, typed, meant):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    shutil.copy(tiny(), "models/Smol-Q8_0.gguf")
    invoke("pull", "acme/many")
    assert_refused(invoke("run", typed, "hi"), f"did you mean {meant}?")


@pytest.mark.parametrize("typed", ["zebra.gguf", "a" * 5000, "~nobody-at-all/x.gguf", "x:y:z"])
def test_a_name_that_is_near_nothing_gets_none(hub, typed):
    done = invoke("run", typed, "hi")
    assert_refused(done)
    assert "did you mean" not in done.stderr


def test_a_wrong_name_comes_before_a_missing_prompt(hub):
    assert_refused(invoke("run", "llama3.2"), "did you mean bartowski/")


def test_list_says_how_to_get_a_model_and_imports_no_numpy(hub):
    done = invoke("list")
    assert (done.returncode, done.stdout) == (0, "") and "jmodels pull " in done.stderr
    invoke("pack", "acme/many")
    done = jmodels("list", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "acme/many" in done.stdout and "click" in done.stderr and "numpy" not in done.stderr


def test_other_runners_spellings_work(tiny):
    def answer(*options):
        return json.loads(invoke("run", tiny(), "hi", "--json", "--ignore-eos", *options).stdout)

    ours = answer("-n", 6, "--temp", 1, "--seed", 1)["token_ids"]
    habits = "--temperature", 1, "--seed", 1, "-c", 0, "-t", -1, "--top-k", -1
    assert answer("-n", 6, *habits)["token_ids"] == ours
    endless = answer("-n", -1, "-c", 80)
    assert endless["prompt_tokens"] + len(endless["token_ids"]) == 80


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["ls"], "jmodels list"),
        (["run", "-m", "a.gguf", "-p", "hi"], "first argument"),
        (["run", "a.gguf", "hi", "-ngl", 99], "CPU alone"),
        (["serve", "a.gguf", "--cache-type-k=q8_0"], "--kv-type"),
    ],
)
def test_the_rest_get_a_hint(arguments, advice):
    done = invoke(*arguments)
    assert done.returncode == 2 and advice in done.stderr


def test_a_sampling_option_that_does_nothing_says_so(tiny):
    notice = "--top-p and --seed will do nothing"
    arguments = "run", tiny(), "hi", *SHORT, "--top-p", 0.5, "--seed", 1
    assert notice in invoke(*arguments).stderr
    assert "nothing" not in invoke(*arguments, "--temp", 1).stderr


def test_a_template_of_ones_own_and_the_prompt_that_it_makes(tiny, tmp_path):
    template = "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}\n{% endfor %}> "
    (saved := tmp_path / "t.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    (config := tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": template})
    )
    prompt = "[user]\n{{ é }}\n> "
    with Model.load(tiny(), chat_template=saved) as model:
        expected = model.generate(prompt, max_tokens=6, ignore_eos=True).result().text
        assert model.chat("{{ é }}", max_tokens=6, ignore_eos=True).result().text == expected
    for path in saved, config:
        arguments = "run", tiny(), "{{ é }}", "--chat-template", path
        assert invoke(*arguments, "--show-prompt").stdout == prompt
        assert invoke(*arguments, *SHORT).stdout == expected + "\n"
    piped = invoke("chat", tiny(), "--chat-template", saved, *SHORT, stdin="{{ é }}".encode())
    assert piped.stdout == expected + "\n"


@pytest.mark.parametrize("content", [None, b"", b"\xff", b"{% if", b"{}"])
def test_a_bad_template_costs_one_line(tiny, tmp_path, content):
    path = tmp_path / ("t.json" if content == b"{}" else "t.jinja")
    if content is not None:
        path.write_bytes(content)
    assert_refused(invoke("run", tiny(), "hi", "--chat-template", path))


def test_bench_names_each_file_with_its_quantization(tiny, tmp_path):
    files = shutil.copy(tiny(kind="Q4_0"), tmp_path / "one.gguf"), tiny()
    arguments = "bench", *files, "-p", 4, "-n", 0, "-r", 1
    rows = json.loads(invoke(*arguments, "-o", "json").stdout)
    assert [row["model_quantization"] for row in rows] == ["Q4_0", "Q8_0"]
    labels = [line.split("|")[1].strip() for line in invoke(*arguments).stdout.splitlines()[2:]]
    assert labels == ["one Q4_0", "llama-Q8_0"]


@pytest.mark.parametrize(
    ("words", "offered"),
    [("run acme", "acme/many:Q4_K_M"), ("chat acme/many : Q", "Q4_K_M"), ("ru", "run")],
)
def test_bash_completes_commands_and_models(hub, words, offered):
    """Bash hands over a word that has a colon in three pieces."""
    require(shutil.which("bash") and sys.platform == "linux", "needs a recent bash")
    invoke("pull", "acme/many")
    script = f"""eval "$(_JMODELS_COMPLETE=bash_source jmodels)"
        COMP_WORDS=(jmodels {words}) COMP_CWORD={len(words.split())}
        _jmodels_completion jmodels; echo "${{COMPREPLY[@]}}" """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path})
    assert output.decode().split() == [offered]


def test_a_prompt_needs_no_quotes(tiny, tmp_path):
    def shown(*words):
        return invoke("run", tiny(), *words, "--show-prompt")

    assert shown("why", "is", "it", "blue").stdout == shown("why is it blue").stdout != ""
    (file := tmp_path / "a.txt").write_text("a")
    assert "its own --file" in shown("-f", file, file, "Summarize").stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run -hf a/b -p hi", "as the first argument"),
        ("run m --rope-scaling yarn", "--override-key"),
        ("serve m --metrics", "always has /metrics"),
        ("run deepseek-r1 hi", "DeepSeek-R1-0528"),
        ("run deepseek-r1:14b hi", "Distill-Qwen-14B"),
        ("run phi4:14b hi", "phi-4"),
        ("run qwen2.5-coder hi", "Qwen2.5-Coder-7B"),
        ("embed nomic-embed-text hi", "nomic-embed-text-v1.5"),
    ],
)
def test_what_other_runners_take(arguments, words):
    done = invoke(*arguments.split())
    assert done.returncode and words in done.stderr


def test_what_other_libraries_take(tiny):
    for arguments, options in (["a.gguf"], {}), ([], {"model_path": "a.gguf"}):
        with pytest.raises(JModelsError, match=r"Model\.load"):
            Model(*arguments, **options)
    with Model.load(tiny()) as model, pytest.raises(JModelsError, match='"role": "system"'):
        model.chat("hi", system="x")


def test_triple_quotes_join_lines(tiny, tmp_path):
    lines = ['/system """Be', 'brief."""', '"""', "a", "", "  b", '"""', '"""c"""', '"""d""" e']
    invoke("chat", tiny(), "-n", 1, stdin="\n".join([*lines, f"/save {tmp_path}/c"]).encode())
    saved = json.loads((tmp_path / "c").read_text())
    said = [message["content"] for message in saved if message["role"] != "assistant"]
    assert said == ["Be\nbrief.", "a\n\n  b", "c", '"""d""" e']
