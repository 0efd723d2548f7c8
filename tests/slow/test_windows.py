"""The wheel for Windows, installed in a Python for Windows, under Wine."""

import json
import re
import shutil
import signal
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import pytest

from random_model import as_type, write_model
from reference import SMOLLM2
from support import PROJECT, assert_refused, invoke, require
from tiny import TINY

WINDOWS = [PROJECT / "scripts" / "emulate", "windows"]
PROMPT = "naïve 日本 * ~ %PATH% $HOME"
SHORT = ["-n", 12, "--ignore-eos"]


@pytest.fixture(scope="module", autouse=True)
def wine():
    require(shutil.which("wine"), "run `scripts/emulate windows info` once to install Wine")


@pytest.fixture
def folder(tiny, tmp_path, monkeypatch):
    """A folder whose name is outside Windows' code page. It holds a model and the cache."""
    (folder := tmp_path / "my modèls 模型").mkdir()
    shutil.copy(tiny(), folder / "a b.gguf")
    monkeypatch.setenv("JMODELS_CACHE_DIR", str(folder / "cache"))
    return folder


def on_drive(path):
    return "Z:" + str(path).replace("/", "\\")


def windows(*arguments, stdin=b""):
    done = subprocess.run([*WINDOWS, *map(str, arguments)], input=stdin, capture_output=True)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def succeeded(*arguments, stdin=b""):
    done = windows(*arguments, stdin=stdin)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def started(*arguments):
    command = [*WINDOWS, *map(str, arguments)]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def test_real_weights_give_the_hosts_hash(smollm2_folder):
    arguments = ["verify", SMOLLM2, "--prompt-tokens", 18, "--decode-tokens", 2, "--json"]
    ours = json.loads(invoke(*arguments).stdout)
    assert json.loads(succeeded(*arguments))["logits_sha256"] == ours["logits_sha256"]


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4"])
def test_so_do_tiny_models_of_every_type(tiny, name):
    arguments = ["verify", tiny(name, "mixed"), "--json"]
    theirs, ours = json.loads(succeeded(*arguments)), json.loads(invoke(*arguments).stdout)
    assert theirs["paged_logits_sha256"] == ours["paged_logits_sha256"]


def test_run_from_packed_weights_and_the_prompt_cache(folder):
    model = folder / "a b.gguf"
    options = [PROMPT, *SHORT, "--temp", 1, "--seed", 3, "-t", 3]
    document = "\ufeffthe rain é\r\n".encode() * 40
    expected = invoke("run", model, *options, "--no-prompt-cache", stdin=document).stdout
    succeeded("pack", on_drive(model))
    assert succeeded("run", on_drive(model), *options, stdin=document) == expected
    again = json.loads(succeeded("run", on_drive(model), *options, "--json", stdin=document))
    assert again["text"] + "\n" == expected and again["cached_tokens"]
    succeeded("rm", on_drive(model), "prompt-cache")
    assert not any(folder.glob("cache/*/*"))


def test_piped_chat_saves_over_its_own_file(folder):
    def lines(path):
        return f"{PROMPT}\r\n/save {path}\r\nagain\r\n/save {path}\r\n".encode()

    arguments, theirs, ours = ["chat", folder / "a b.gguf", *SHORT], folder / "w", folder / "l"
    expected = invoke(*arguments, stdin=lines(ours)).stdout
    assert succeeded(*arguments, stdin=lines(on_drive(theirs))) == expected
    assert json.loads(theirs.read_bytes()) == json.loads(ours.read_bytes())


def test_serve(tiny):
    body = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0, "max_tokens": 12}
    with started("serve", tiny(), "--port", 0) as process:
        address = re.search(r"http://127.0.0.1:\d+", process.stderr.readline().decode())[0]
        request = urllib.request.Request(
            f"{address}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            [choice] = json.load(reply)["choices"]
    assert choice["message"]["content"] + "\n" == invoke("run", tiny(), PROMPT, "-n", 12).stdout


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_batch_that_is_stopped_goes_on(folder, ending):
    def answers(path):
        rows = map(json.loads, path.read_bytes().splitlines())
        return sorted((row["custom_id"], row["response"]["body"]["choices"]) for row in rows)

    body = {"prompt": "é", "max_tokens": 100, "ignore_eos": True}
    line = {"method": "POST", "url": "/v1/completions"}
    lines = (line | {"custom_id": f"r{n}", "body": body | {"seed": n}} for n in range(60))
    (folder / "in").write_text("".join(json.dumps(line) + "\r\n" for line in lines))
    arguments, out = ["batch", folder / "a b.gguf", folder / "in", "--output"], folder / "out"
    with started(*arguments, out, "--parallel", 2) as process:
        while not out.exists() or out.read_bytes().count(b"\n") < 2:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.send_signal(ending)  # Wine turns SIGINT into Ctrl-C.
        assert process.wait() == (130 if ending == signal.SIGINT else -9)
    assert out.read_bytes().count(b"\n") < 60
    succeeded(*arguments, out)
    assert invoke(*arguments, folder / "ours").returncode == 0
    assert answers(out) == answers(folder / "ours")


def test_pull_list_and_rm(hub, tmp_path):
    assert succeeded("pull", "acme/many").strip().endswith("\\m-Q4_K_M.gguf")
    [stored] = (path for path in tmp_path.glob("hub/**/*") if path.stat().st_size > len(hub.model))
    assert stored.name == "m-Q4_K_M.gguf" and stored.read_bytes().startswith(hub.model)
    assert succeeded("list").split()[:2] == ["acme/many:Q4_K_M", "gguf"]
    succeeded("rm", "acme/many")
    assert not stored.exists()


def test_a_template_that_never_ends_is_stopped(tmp_path):
    keys = {"tokenizer.chat_template": "{{ 10 ** (10 ** 10) }}"}
    path = write_model(tmp_path / "m", TINY["llama"], as_type("Q8_0"), lambda k, _: k.update(keys))
    assert_refused(windows("run", path, "-p", "hi"), "more than 5 seconds")
