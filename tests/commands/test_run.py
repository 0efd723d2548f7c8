import datetime
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jmodels_cli import JModelsError, Model
from random_model import as_type, write_model
from support import COMMAND, assert_refused, invoke, jmodels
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
        invoke(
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
        invoke("run", tiny(), "hi", "--json", "-q", *SHORT, stdin=content),
        invoke("run", tiny(), "-p", "hi", "--json", "-q", *SHORT, stdin=content),
    ):
        result = json.loads(done.stdout)
        assert (result["token_ids"], result["prompt_tokens"]) == (
            expected.token_ids,
            expected.prompt_tokens,
        )
        assert (result.keys(), done.stderr) == (vars(expected).keys(), "")


def test_every_file_is_read_in_order(tiny, tmp_path):
    (a := tmp_path / "a").write_text("one two three\n" * 3)
    (b := tmp_path / "b").write_text("four five")
    files, middle = ("-f", a, "-f", "-", "-f", b), b"six\n"
    content = f"{a.read_text()}\nsix\n\nfour five\n\nhi"
    expected = reply(tiny(), [{"role": "user", "content": content}])
    result = json.loads(invoke("run", tiny(), *files, "hi", "--json", *SHORT, stdin=middle).stdout)
    assert (result["prompt_tokens"], result["text"]) == (expected.prompt_tokens, expected.text)
    for command in ["run", "--raw", *SHORT], ["tokenize"], ["perplexity", "-c", 8]:
        joined = invoke(*command, tiny(), stdin=a.read_bytes() + middle + b.read_bytes())
        assert invoke(*command, tiny(), *files, stdin=middle).stdout == joined.stdout != ""


@pytest.mark.parametrize(
    "command",
    [
        ["run", "-n", 1, "-f", "FILE", "hi"],
        ["tokenize", "hi"],
        ["perplexity", "-c", 8, "-f", "FILE"],
    ],
)
def test_unused_piped_text_gets_a_notice_and_stays_in_the_pipe(tiny, tmp_path, command):
    (tmp_path / "FILE").write_text("the rain " * 9)
    reader, writer = os.pipe()  # It stays open, so reading to its end would wait for ever.
    os.write(writer, b"piped")
    assert "stdin was not used" in stderr_of(tmp_path, reader, command[0], tiny(), *command[1:])
    assert os.read(reader, 99) == b"piped"
    os.close(reader), os.close(writer)


def test_an_empty_file_gets_a_notice(tiny, tmp_path):
    (empty := tmp_path / "export.txt").touch()
    assert f"Note: {empty} is empty" in invoke("run", tiny(), "-f", empty, "hi", *SHORT).stderr


def stderr_of(folder, stdin, *arguments):
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, stdin=stdin, cwd=folder, capture_output=True, check=True)
    return done.stderr.decode()


def test_stdin_that_is_empty_or_used_gets_no_notice(tiny, tmp_path):
    reader, writer = os.pipe()
    for stdin in reader, subprocess.DEVNULL:
        assert stderr_of(tmp_path, stdin, "tokenize", tiny(), "hi") == ""
    os.close(reader), os.close(writer)
    (tmp_path / "text").write_text("the rain")
    with (tmp_path / "text").open() as file:
        assert stderr_of(tmp_path, file, "tokenize", tiny(), "-f", "text") == ""
        assert "stdin was not used" in stderr_of(tmp_path, file, "tokenize", tiny(), "hi")


@pytest.mark.parametrize(
    "arguments",
    [
        "run m -p a --prompt=b",
        "run m a --system a --system b",
        "chat m --json-schema a --json-schema b",
        "perplexity m --against a --against b",
        "batch m in --output a --output b",
    ],
)
def test_a_text_or_a_path_that_is_given_twice_gets_a_notice(arguments):
    assert "was given 2 times, and only the last value is used" in invoke(*arguments.split()).stderr


def test_think_gets_a_notice_where_there_is_no_template(tmp_path):
    path = edited(tmp_path, {"tokenizer.chat_template": ""})
    assert "--think" in invoke("run", path, "hi", "-n", 1, "--think").stderr


def test_a_setting_that_is_given_twice_gets_a_notice(tiny):
    done = invoke("run", tiny(), "hi", *SHORT, "-n", 2, "--stop", "§", "--stop", "¶", "--json")
    assert len(json.loads(done.stdout)["token_ids"]) == 2
    assert re.findall(r"(\S+) was given 2 times", done.stderr) == ["--max-tokens"]


def test_a_date_fixes_all_that_a_template_can_print(tmp_path):
    clock = "strftime_now('%F %T %a %B %z %Z %-z %s %%s')"
    path = edited(tmp_path, {"tokenizer.chat_template": f"{{{{ raise_exception({clock}) }}}}"})
    expected = "2024-02-29 00:00:00 Thu February +0000 UTC +0000 1709164800 %s"
    for command, zone in ("run", "AAA-14"), ("chat", "BBB12"):
        done = jmodels(command, path, "--date", "2024-02-29", stdin=b"hi", env={"TZ": zone})
        assert expected in done.stderr

    def seen(model, **date):
        with pytest.raises(JModelsError) as refusal:
            model.chat([{"role": "user", "content": "hi"}], **date)
        return str(refusal.value)

    with Model.load(path, date=datetime.date(2001, 2, 3)) as model:
        assert "2001-02-03 00:00:00" in seen(model)
        assert expected in seen(model, date=datetime.datetime(2024, 2, 29, 23, 59))
        for bad in "2023-02-29", "20240229", "29/02/2024", "", 2024:
            assert "YYYY-MM-DD" in seen(model, date=bad)
    with Model.load(path) as model:
        before, shown, after = datetime.date.today(), seen(model), datetime.date.today()
        assert str(before) in shown or str(after) in shown
    assert_refused(invoke("run", path, "hi", "--date", "tomorrow"), "YYYY-MM-DD", "tomorrow")


@pytest.mark.parametrize("output", [[], ["--json"], ["-q"]])
@pytest.mark.parametrize(
    ("limit", "cause"),
    [(["-n", 3], "--max-tokens"), (["-c", 12], "context is full"), (["--stop", "n"], "--stop")],
)
@pytest.mark.slow
def test_json_that_is_cut_short_is_an_error(tiny, limit, cause, output):
    schema = json.dumps({"const": "the rain " * 9})
    command = "run", tiny(), "--raw", "hi", "--json-schema", schema, *output
    done = invoke(*command, *limit)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and cause in done.stderr
    whole = invoke(*command, "--json", "--stop", "§")
    assert whole.returncode == 0
    count = len(json.loads(whole.stdout)["token_ids"])
    assert invoke(*command, "-n", count).returncode == 0


def test_a_schema_may_come_from_stdin(tiny):
    done = invoke("run", tiny(), "-p", "hi", "--json-schema", "-", stdin=b'{"const": 7}')
    assert done.stdout == "7\n"


def test_half_an_emoji_in_an_argument(tiny):
    assert "cut \ufffd" in invoke("run", tiny(), "cut \ud83d", "--show-prompt").stdout


def test_raw_works_when_the_template_is_broken(tmp_path):
    path = edited(tmp_path, {"tokenizer.chat_template": "{% broken"})
    assert_refused(invoke("run", path, "hi"), "--raw")
    assert (
        json.loads(invoke("run", path, "<s></s>", "--raw", "--json", *SHORT).stdout)[
            "prompt_tokens"
        ]
        == 2
    )


def test_refusals(tiny, tmp_path):
    assert_refused(invoke("run", tmp_path / "absent.gguf", "hi"), "absent.gguf does not exist")
    assert_refused(invoke("run", tmp_path, "hi"), "no config.json")
    assert_refused(invoke("run", tiny(), "x " * 50, "--raw", "-c", 20), "102 tokens", "20")
    assert_refused(invoke("run", tiny(), "-f", tmp_path / "absent.txt"), "absent.txt")
    assert_refused(invoke("run", tiny(), stdin=b"a\ncaf\xe9"), "line 2 of stdin is not UTF-8")
    assert_refused(invoke("run", tiny(), "caf\udce9"), "an argument is not UTF-8")
    (tmp_path / "cut.gguf").write_bytes(tiny().read_bytes()[:-999])
    assert_refused(invoke("run", tmp_path / "cut.gguf", "hi"), "cut off")
    assert_refused(invoke("run", __file__, "hi"), "not a GGUF file")


@pytest.mark.parametrize("key", ["general.architecture", "tokenizer.ggml.model"])
def test_an_unknown_architecture_or_tokenizer(tmp_path, key):
    assert_refused(invoke("run", edited(tmp_path, {key: "mamba"}), "hi"), "unknown", "mamba")


@pytest.mark.parametrize(
    "arguments", [[], ["a", "-p", "b"], ["a", "--raw", "--system", "s"], ["a", "-t", "-2"]]
)
def test_wrong_usage(tiny, arguments):
    assert invoke("run", tiny(), *arguments).returncode == 2


@pytest.mark.parametrize(("ending", "status"), [("close", 1), ("interrupt", 130)])
def test_ending_early_gives_no_traceback(tiny, ending, status):
    command = [*COMMAND, "run", tiny("gemma3-deep"), "-p", "hi", "--ignore-eos", "--temp", "1"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process:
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
