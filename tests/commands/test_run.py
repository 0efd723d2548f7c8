import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jmodels_cli import Model
from random_model import as_type, write_model
from support import COMMAND, assert_refused, jmodels
from tiny import TINY

SHORT = ["-n", "8", "--ignore-eos", "--temp", "1", "--seed", "1"]


def edited(tmp_path, changes):
    return write_model(
        tmp_path / "model", TINY["llama"], as_type("F16"), lambda keys, _: keys.update(changes)
    )


def reply(path, messages):
    with Model.load(path) as model:
        return model.chat(messages, max_tokens=8, ignore_eos=True, temp=1, seed=1).result()


def test_stdout_holds_the_answer_alone(tiny):
    done = jmodels("run", tiny(), "hi", "--system", "be", "-t", 2, *SHORT, env={"LC_ALL": "C"})
    expected = reply(
        tiny(), [{"role": "system", "content": "be"}, {"role": "user", "content": "hi"}]
    )
    assert (done.returncode, done.stdout) == (0, expected.text + "\n")
    assert "--max-tokens" in done.stderr
    assert re.search(
        r"prefill .* tokens/s \| decode 8 .* tokens/s \| \S+, 2 threads \| seed 1\n$", done.stderr
    )


@pytest.mark.parametrize(
    "content", [b"one\ntwo\n", b"\xef\xbb\xbfone\r\ntwo\r\n"], ids=["clean", "windows"]
)
def test_a_file_or_a_pipe_comes_before_the_prompt(tiny, tmp_path, content):
    (tmp_path / "é.txt").write_bytes(content)
    expected = reply(tiny(), [{"role": "user", "content": "one\ntwo\n\nhi"}])
    for done in (
        jmodels(
            "run",
            tiny(),
            "-f",
            tmp_path / "é.txt",
            "-p",
            "hi",
            "--json",
            "-q",
            *SHORT,
            stdin=b"ignored",
        ),
        jmodels("run", tiny(), "hi", "--json", "-q", *SHORT, stdin=content),
    ):
        result = json.loads(done.stdout)
        assert (result["token_ids"], result["prompt_tokens"]) == (
            expected.token_ids,
            expected.prompt_tokens,
        )
        assert (result.keys(), done.stderr) == (vars(expected).keys(), "")


def test_raw_works_when_the_template_is_broken(tmp_path):
    path = edited(tmp_path, {"tokenizer.chat_template": "{% broken"})
    assert_refused(jmodels("run", path, "hi"), "--raw")
    assert (
        json.loads(jmodels("run", path, "<s></s>", "--raw", "--json", *SHORT).stdout)[
            "prompt_tokens"
        ]
        == 2
    )


def test_refusals(tiny, tmp_path):
    assert_refused(jmodels("run", tmp_path / "absent.gguf", "hi"), "absent.gguf does not exist")
    assert_refused(jmodels("run", tmp_path, "hi"), "no config.json")
    assert_refused(jmodels("run", tiny(), "x " * 50, "--raw", "-c", 20), "102 tokens", "20")
    assert_refused(jmodels("run", tiny(), "-f", tmp_path / "absent.txt"), "absent.txt")
    assert_refused(jmodels("run", tiny(), stdin=b"\xff\xfeh\0"), "UTF-8")
    (tmp_path / "cut.gguf").write_bytes(tiny().read_bytes()[:-999])
    assert_refused(jmodels("run", tmp_path / "cut.gguf", "hi"), "cut off")
    assert_refused(jmodels("run", __file__, "hi"), "not a GGUF file")


@pytest.mark.parametrize("key", ["general.architecture", "tokenizer.ggml.model"])
def test_an_unknown_architecture_or_tokenizer(tmp_path, key):
    assert_refused(jmodels("run", edited(tmp_path, {key: "mamba"}), "hi"), "unknown", "mamba")


@pytest.mark.parametrize(
    "arguments", [[], ["a", "-p", "b"], ["a", "--raw", "--system", "s"], ["a", "-t", "0"]]
)
def test_wrong_usage(tiny, arguments):
    assert jmodels("run", tiny(), *arguments).returncode == 2


@pytest.mark.parametrize(("ending", "status"), [("close", 1), ("interrupt", 130)])
def test_ending_early_gives_no_traceback(tiny, ending, status):
    command = [*COMMAND, "run", tiny("gemma3-deep"), "-p", "hi", "--ignore-eos", "--temp", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        if ending == "close":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
        assert (process.stderr.read().strip(), process.wait()) == (b"", status)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_a_full_disk_behind_stdout(tiny):
    with Path("/dev/full").open("wb") as full:
        command = [*COMMAND, "run", tiny(), "-p", "hi", *SHORT]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode != 0
    assert "No space left" in done.stderr and "Traceback" not in done.stderr


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "run", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "click" in imported
    assert not re.search(r"numpy|jinja2|gguf|tqdm|huggingface_hub", imported)
