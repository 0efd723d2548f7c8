"""`batch`, in one process and on a Ray cluster on loopback."""

import datetime
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from jmodels_cli import JModelsError, Model
from jmodels_cli.chat.templates import ChatFormat
from jmodels_cli.commands.batch import batch
from jmodels_cli.errors import OutOfMemoryError
from jmodels_cli.generation.phases import Decode
from jmodels_cli.serving import batch_files
from jmodels_cli.serving.batch_files import Output
from jmodels_cli.system.files import lock
from random_model import CHAT_TEMPLATE, as_type, write_model
from support import COMMAND, assert_refused, invoke, jmodels
from tiny import TINY

COUNT = 40


def request(number, **body):
    messages = [{"role": "user", "content": f"rain {number} é"}]
    body = {"model": "m", "messages": messages, "max_tokens": 30, "ignore_eos": True, **body}
    return json.dumps(
        {"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions", "body": body},
        ensure_ascii=False,
    )


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def answers(path):
    return sorted((row["custom_id"], row["response"]["body"]["choices"]) for row in rows_of(path))


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    """Returns a job's arguments up to its output, and its answers from one request at a time."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "in").write_text("".join(f"{request(n)}\n" for n in range(COUNT)), "utf-8")
    arguments = ["batch", tiny("qwen35"), folder / "in", "--output"]
    assert invoke(*arguments, folder / "out", "--parallel", 1).returncode == 0
    return arguments, answers(folder / "out")


def wait_for_rows(process, path, count):
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert process.poll() is None
        time.sleep(0.005)


def test_bad_lines_become_error_rows_and_the_rest_go_on(tiny, tmp_path):
    completion = {
        "custom_id": "c",
        "url": "/v1/completions",
        "body": {"prompt": "a", "temperature": 0},
    }
    lines = [
        request(0, seed=1.0),
        "",
        "{",
        "[]",
        request(0),
        request(5, stream=True),
        request(6, logit_bias=1),
        json.dumps(completion),
    ]
    source, out = tmp_path / "é.jsonl", tmp_path / "out.jsonl"
    source.write_bytes("\r\n".join(lines).encode("utf-8-sig") + b"\n\xff")
    done = invoke("batch", tiny(), source, "--output", out)
    assert (done.returncode, done.stdout) == (
        0,
        "",
    ) and "8 rows, 8 of them new; 6 are errors" in done.stderr
    errors = {row["error"]["line"]: row["custom_id"] for row in rows_of(out) if row["error"]}
    assert errors == {3: None, 4: None, 5: "r0", 6: "r5", 7: "r6", 9: None}
    bodies = {row["custom_id"]: row["response"]["body"] for row in rows_of(out) if row["response"]}
    with Model.load(tiny()) as model:
        reply = model.chat(
            [{"role": "user", "content": "rain 0 é"}],
            max_tokens=30,
            ignore_eos=True,
            temp=1,
            seed=1,
        )
        assert bodies["r0"]["choices"][0]["message"]["content"] == reply.result().text
        assert bodies["c"]["choices"][0]["text"] == model.generate("a", max_tokens=16).result().text
    assert (
        "8 rows, 0 of them new; 6 are errors"
        in invoke("batch", tiny(), source, "--output", out).stderr
    )


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_after_a_kill_no_row_is_lost_or_doubled(job, tmp_path, ending):
    (arguments, expected), out = job, tmp_path / "out"
    with subprocess.Popen([*COMMAND, *arguments, out]) as process:
        wait_for_rows(process, out, 10)
        process.send_signal(ending)
    assert process.returncode in (-9, 130)
    out.write_bytes(out.read_bytes()[:-25])  # A kill may come in the middle of a row.
    assert invoke(*arguments, out).returncode == 0
    assert answers(out) == expected


@pytest.fixture
def small(tiny, tmp_path):
    """Sets up a job of six short lines, which `run` does in this process."""
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [request(number, max_tokens=5) for number in range(6)]

    def write(lines):
        source.write_text("".join(f"{line}\n" for line in lines), "utf-8")

    def run(*options, model=None):
        arguments = [model or tiny(), source, "--output", out, "-t", 1, "--parallel", 1, *options]
        return (
            CliRunner()
            .invoke(
                batch,
                list(map(str, arguments)),
                catch_exceptions=False,
                help_option_names=["-h", "--help"],
            )
            .stderr
        )

    def refuses(*words, options=(), model=None):
        before = out.exists() and out.read_bytes()
        with pytest.raises(JModelsError) as error:
            run(*options, model=model)
        assert all(str(word) in str(error.value) for word in words), error.value
        assert (out.exists() and out.read_bytes()) == before

    write(lines)
    return SimpleNamespace(
        source=source, out=out, lines=lines, write=write, run=run, refuses=refuses
    )


def raw_rows(path):
    return path.read_bytes().splitlines(keepends=True)


def keep_rows(path, count):
    path.write_bytes(b"".join(raw_rows(path)[:count]))


def remove_fingerprints(path, **changes):
    """Stored rows may have none."""
    rows = rows_of(path)
    for row in rows:
        del row["response"]["body"]["system_fingerprint"]
        row["response"]["body"] |= changes
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@pytest.mark.parametrize("kept", [3, 6])
def test_another_model_is_refused_and_the_same_one_moved_is_not(small, tiny, tmp_path, kept):
    small.run()
    expected = answers(small.out)
    keep_rows(small.out, kept)
    small.refuses("llama-Q8_0.gguf", "llama-Q4_0.gguf", model=tiny(kind="Q4_0"))
    small.refuses("packed", "precise", options=["--policy", "precise"])
    namesake, content = tmp_path / tiny().name, bytearray(tiny().read_bytes())
    content[-1000] ^= 1
    namesake.write_bytes(content)
    small.refuses(rows_of(small.out)[0]["response"]["body"]["system_fingerprint"], model=namesake)
    assert f"{6 - kept} of them new" in small.run(model=shutil.copy(tiny(), tmp_path / "moved"))
    assert answers(small.out) == expected


def test_an_output_with_no_fingerprints_goes_by_the_models_name(small, tiny):
    small.run()
    keep_rows(small.out, 3)
    remove_fingerprints(small.out)
    small.refuses("llama-Q8_0.gguf", "llama-Q4_0.gguf", model=tiny(kind="Q4_0"))
    assert "6 rows, 3 of them new" in small.run()


def test_a_job_of_responses_can_be_resumed(small):
    body = {"input": "rain", "max_output_tokens": 5, "ignore_eos": True}
    small.write(json.dumps({"custom_id": n, "url": "/v1/responses", "body": body}) for n in "ab")
    small.run()
    texts = [row["response"]["body"]["output"][0]["content"] for row in rows_of(small.out)]
    keep_rows(small.out, 1)
    assert "2 rows, 1 of them new; 0 are errors" in small.run()
    assert [row["response"]["body"]["output"][0]["content"] for row in rows_of(small.out)] == texts


def test_a_job_keeps_one_date(small, tmp_path):
    def dated(keys, tensors):
        keys["tokenizer.chat_template"] = "{{ strftime_now('%A %d %B %Y') }}" + CHAT_TEMPLATE

    model = write_model(tmp_path / "dated", TINY["llama"], as_type("Q8_0"), dated)
    small.run(model=model)
    today = answers(small.out)
    small.out.unlink()
    small.run("--date", "2001-02-03", model=model)
    expected = answers(small.out)
    assert expected != today

    keep_rows(small.out, 2)
    small.refuses("2001-02-03", "2001-02-04", options=["--date", "2001-02-04"], model=model)
    small.run(model=model)
    assert answers(small.out) == expected

    keep_rows(small.out, 2)
    remove_fingerprints(small.out, created=int(datetime.datetime(2001, 2, 3, 12).timestamp()))
    small.run(model=model)
    assert answers(small.out) == expected


@pytest.mark.parametrize(
    "failure",
    [MemoryError(), OutOfMemoryError("no room"), JModelsError("the template took too long")],
)
def test_lines_that_failed_for_a_passing_cause_are_done_again(small, monkeypatch, failure):
    encode = ChatFormat.encode

    def failing(format, chat, must_fit):
        if chat.messages[0]["content"] in ("rain 1 é", "rain 4 é"):
            raise failure
        return encode(format, chat, must_fit)

    with monkeypatch.context() as patch:
        patch.setattr(ChatFormat, "encode", failing)
        assert "6 rows, 6 of them new; 2 are errors" in small.run()
        before = raw_rows(small.out)
        assert "6 rows, 0 of them new; 2 are errors" in small.run()
        assert raw_rows(small.out) == before
    assert "6 rows, 2 of them new; 0 are errors" in small.run()
    assert raw_rows(small.out)[:4] == [before[n] for n in (0, 2, 3, 5)]
    assert [name for name, _ in answers(small.out)] == [f"r{n}" for n in range(6)]


@pytest.mark.parametrize("mended", [[request(9, max_tokens=1)], [], [request(n) for n in (8, 9)]])
def test_a_bad_line_may_be_mended_removed_or_split(small, tmp_path, mended):
    small.write([small.lines[0], '{"custom_id": "r9"', *small.lines[1:]])
    (real := tmp_path / "real").touch(0o640)
    small.out.symlink_to(real)
    small.run()
    good = [row for row in raw_rows(small.out) if not json.loads(row)["error"]]
    small.write([small.lines[0], *mended, *small.lines[1:]])
    assert f"{6 + len(mended)} rows, {len(mended)} of them new; 0 are errors" in small.run()
    assert raw_rows(real)[:6] == good and len(answers(real)) == 6 + len(mended)
    assert small.out.is_symlink() and real.stat().st_mode & 0o777 == 0o640


def test_an_answered_line_keeps_its_custom_id(small):
    small.write(["{", *small.lines])
    small.run()
    small.write([request(3, max_tokens=1), *small.lines])
    assert "7 rows, 1 of them new; 1 are errors" in small.run()
    assert rows_of(small.out)[-1]["error"]["message"] == "line 1: line 5 has the same custom_id"


def test_an_answer_whose_line_has_changed_is_not_thrown_away(small):
    small.run()
    small.write([*small.lines[:5], request(5, max_tokens=1)])
    small.refuses("'r5'", small.source, "choose another --output")


CUTS = {
    "with a newline": lambda row: row[:90] + b"\n",
    "with no newline": lambda row: row[:90],
    "within its id": lambda row: row[:5],
    "before its last brace": lambda row: row[:-2] + b"\n",
    "to zeros": lambda row: bytes(len(row)),
    "not, but doubled": lambda row: row * 2,
}


@pytest.mark.parametrize("place", [2, 5])
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.slow
def test_a_row_that_was_cut_short_is_done_again(small, cut, place):
    small.run()
    rows, expected = raw_rows(small.out), answers(small.out)
    small.out.write_bytes(b"".join([*rows[:place], CUTS[cut](rows[place]), *rows[place + 1 :]]))
    assert "6 rows" in small.run()
    assert answers(small.out) == expected and raw_rows(small.out)[:place] == rows[:place]


@pytest.mark.parametrize("call", ["permissions.inherit", "Output._open"])
@pytest.mark.slow
def test_a_kill_while_stale_rows_are_removed_loses_no_answer(small, tiny, call):
    small.write(["{", *small.lines])
    small.run()
    good = raw_rows(small.out)[1:]
    small.write([request(9), *small.lines])
    code = f"""import os
from jmodels_cli.commands import main
from jmodels_cli.serving.batch_files import Output
from jmodels_cli.system import permissions
remove = Output._rewrite
def dying(output, outdated):
    {call} = lambda *_: os._exit(9)
    remove(output, outdated)
Output._rewrite = dying
main()"""
    command = [sys.executable, "-c", code, "batch", tiny(), small.source, "--output", small.out]
    assert subprocess.run(command, check=False).returncode == 9
    assert raw_rows(small.out)[-6:] == good
    assert "7 rows, 1 of them new; 0 are errors" in small.run()


def after_two_rows(monkeypatch, action):
    add = Output.add

    def adding(output, row):
        add(output, row)
        if output.rows == 2:
            action()

    monkeypatch.setattr(Output, "add", adding)


CHANGES = {
    "shortened": (lambda lines: lines[:4], 4),
    "cut within a line": (lambda lines: [*lines[:4], lines[4][:-9]], 4),
    "edited ahead": (lambda lines: [*lines[:4], request(4), lines[5]], 4),
    "edited behind": (lambda lines: [lines[0].replace("rain", "snow"), *lines[1:]], 6),
    "lengthened": (lambda lines: [*lines, request(6)], 6),
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_input_that_changes_during_the_job_fails_it(small, monkeypatch, name):
    change, written = CHANGES[name]
    # These lines are longer than what a read takes ahead.
    small.write(lines := [request(n, max_tokens=1, user="x" * 300_000) for n in range(6)])
    after_two_rows(monkeypatch, lambda: small.write(change(lines)))
    with pytest.raises(JModelsError, match=f"changed during the job.* {written} rows for the 6"):
        small.run()
    assert len(answers(small.out)) == written


@pytest.mark.parametrize("change", [os.unlink, lambda path: os.truncate(path, 100)])
def test_an_output_that_changes_during_the_job_fails_it(small, monkeypatch, change):
    with monkeypatch.context() as patch:
        after_two_rows(patch, lambda: change(small.out))
        with pytest.raises(JModelsError, match="another program changed"):
            small.run()
    small.run()
    assert len(answers(small.out)) == 6


TWO = [json.loads(request(number)) for number in range(2)]
FORMATS = {
    "array": (json.dumps(TWO), "JSON array"),
    "indented array": (json.dumps(TWO, indent=2), "JSON array"),
    "array of lines": (f"[\n{request(0)},\n{request(1)}\n]\n", "JSON array"),
    "indented": ("\n".join(json.dumps(line, indent=2) for line in TWO), "several lines"),
    "wrapped": (f'{{"requests": [\n{request(0)},\n{request(1)}\n]}}', "several lines"),
    "CSV": ("custom_id,prompt\nr0,rain\n", "CSV"),
    "other JSON Lines": ('{"prompt": "a"}\n{"prompt": "b"}\n', "custom_id"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_an_input_in_another_format_is_refused(small, name):
    small.source.write_text(FORMATS[name][0], "utf-8")
    small.refuses(small.source, FORMATS[name][1], "JSON Lines")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-8"])
def test_a_file_as_powershell_saves_it_is_the_same_job(small, encoding):
    small.run()
    expected = answers(small.out)
    keep_rows(small.out, 2)
    small.source.write_bytes(("\ufeff" + "\r\n".join(small.lines)).encode(encoding))
    assert "6 rows, 4 of them new; 0 are errors" in small.run()
    assert answers(small.out) == expected


def test_rows_that_a_context_cut_short_are_not_kept_for_another(small):
    small.write(request(number, max_tokens=100) for number in range(2))
    small.run("-c", 40)
    assert {choices[0]["finish_reason"] for _, choices in answers(small.out)} == {"length"}
    small.refuses("ctx-40")
    assert "0 of them new" in small.run("-c", 40)


def test_a_larger_context_mends_errors_if_it_would_change_no_answer(small):
    long = [{"role": "user", "content": "é" * 800}]
    small.write([*small.lines, request(9, messages=long, max_tokens=1)])
    assert "1 are errors" in small.run("-c", 1400)
    assert "7 rows, 1 of them new; 0 are errors" in small.run()


def test_versions_of_the_numerics_do_not_mix(small, monkeypatch):
    small.run()
    monkeypatch.setattr("jmodels_cli.serving.batch.NUMERICS_VERSION", 2)
    small.refuses("+v1", "+v2")


def test_a_fingerprint_with_no_version_and_context_is_of_the_first_numerics(small, monkeypatch):
    small.run()
    keep_rows(small.out, 3)
    small.out.write_text(re.sub(r"\+v1\+ctx-\d+", "", small.out.read_text()))
    with monkeypatch.context() as patch:
        patch.setattr("jmodels_cli.serving.batch.NUMERICS_VERSION", 2)
        small.refuses(":packed:", "+v2")
    assert "6 rows, 3 of them new" in small.run()


def test_a_job_in_which_no_line_succeeds_fails(small, tiny):
    small.write(request(number, temperature=-1) for number in range(2))
    for _ in range(2):
        done = invoke("batch", tiny(), small.source, "--output", small.out)
        assert_refused(done, "no line succeeded", "temperature")
        assert len(rows_of(small.out)) == 2
    small.write([])
    small.refuses("has no requests")


@pytest.mark.parametrize(
    ("options", "body", "reuses"),
    [([], {}, True), (["--no-prompt-cache"], {}, False), ([], {"cache_prompt": False}, False)],
)
def test_the_prompt_cache_can_be_turned_off(small, options, body, reuses):
    small.write(request(number, **body) for number in range(2))
    small.run(*options)
    usage = rows_of(small.out)[-1]["response"]["body"]["usage"]
    assert bool(usage["prompt_tokens_details"]["cached_tokens"]) == reuses


def test_an_answer_that_memory_cut_short_is_done_again(small, monkeypatch):
    def lacking(decode, guess):
        if next(steps) == 2:
            raise MemoryError
        return next_logits(decode, guess)

    steps, next_logits = itertools.count(), Decode.next_logits
    monkeypatch.setattr(Decode, "next_logits", lacking)
    small.write(request(number, max_tokens=5, ignore_eos=True) for number in range(2))
    assert "1 are errors" in small.run()
    assert "no memory" in raw_rows(small.out)[0].decode()
    assert "1 of them new" in small.run()
    usages = [row["response"]["body"]["usage"] for row in rows_of(small.out)]
    assert [usage["completion_tokens"] for usage in usages] == [5, 5]


def test_one_overlong_array_is_refused(small, monkeypatch):
    monkeypatch.setattr(batch_files, "MAX_BODY_BYTES", 300)
    small.write([json.dumps(TWO)])
    small.refuses(small.source, "JSON array")
    small.write([request(9, user="x" * 700), small.lines[0]])
    assert "2 rows, 2 of them new; 1 are errors" in small.run()


def test_an_output_that_is_something_else_is_left_alone(small):
    for content in b"my notes", small.source.read_bytes(), b'{"id": "batch_req_abc"}\n', b"[1]\n":
        small.out.write_bytes(content)
        small.refuses("line 1", small.out, "choose another --output")
    with small.out.open("wb") as held:
        assert lock(held, wait=False)
        small.refuses("another process is writing")


def test_an_output_that_cannot_be_one_is_named(small, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, cause in [
        (tmp_path / "pipe", "not a regular file"),
        (tmp_path, "not a regular file"),
        (os.devnull, "not a regular file"),
        (small.source, "the input itself"),
        (tmp_path / "absent" / "out", "No such file"),
    ]:
        small.refuses(path, cause, options=["--output", path])


def test_stdout_is_refused_even_when_it_is_a_file(small, tiny):
    arguments = ["batch", tiny(), small.source, "--output", "/dev/stdout"]
    with small.out.open("wb") as file:
        done = subprocess.run(
            [*COMMAND, *arguments], stdout=file, stderr=subprocess.PIPE, text=True
        )
    done.stdout = small.out.read_text()
    assert_refused(done, "/dev/stdout is not a regular file")


def test_a_write_that_fails_is_named_and_the_job_goes_on_later(small, tiny):
    arguments = ["batch", tiny(), small.source, "--output", small.out]
    assert_refused(jmodels(*arguments, limits={"RLIMIT_FSIZE": 2000}), f"cannot write {small.out}")
    kept = raw_rows(small.out)[:-1]
    small.run()
    assert kept and raw_rows(small.out)[: len(kept)] == kept and len(answers(small.out)) == 6


@pytest.fixture
def closed_address():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


@pytest.mark.slow
def test_an_address_with_no_ray_is_refused_at_once(job, tmp_path, closed_address):
    assert_refused(jmodels(*job[0], tmp_path / "out", "--ray", closed_address), "cannot reach Ray")


@pytest.fixture
def cluster(monkeypatch, tmp_path, closed_address):
    """Starts a head with no CPUs and with a token, as docs/serving.md has it. `add_node` adds a
    node with one CPU."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0123456789abcdef" * 4)
    # These keep Ray on loopback. Even with its statistics off, it would report that they are off,
    # and without this file it would ask the metadata services of clouds where it runs.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", f"http://{closed_address}")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    for name in "initial_delay_ms", "period_ms", "timeout_ms":  # Ray then soon sees a node die.
        monkeypatch.setenv(f"RAY_health_check_{name}", "1000")
    from ray.cluster_utils import Cluster

    sizes = {"object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **sizes})
    try:
        yield SimpleNamespace(
            options=["--ray", cluster.address, "--parallel", "2"],
            add_node=lambda: cluster.add_node(num_cpus=1, **sizes),
            kill_node=lambda node: cluster.remove_node(node, allow_graceful=False),
        )
    finally:
        cluster.shutdown()


@pytest.mark.slow
def test_ray_gives_the_same_answers_though_a_node_is_killed(job, cluster, tmp_path):
    (arguments, expected), out = job, tmp_path / "out"
    nodes = [cluster.add_node() for _ in range(2)]
    refused = jmodels("batch", __file__, *arguments[2:], out, *cluster.options)
    assert_refused(refused, "on a worker", "not a GGUF file")
    command = [*COMMAND, *arguments, out, *cluster.options, "--date", "2001-02-03"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for_rows(process, out, COUNT // 3)
        process.send_signal(signal.SIGSTOP)  # Otherwise the job could end before the node does.
        cluster.kill_node(nodes[0])
        time.sleep(3)
        process.send_signal(signal.SIGCONT)
        notices = process.communicate(timeout=200)[1]
    assert process.returncode == 0 and "a worker was lost" in notices, notices
    assert answers(out) == expected
    [fingerprint] = {row["response"]["body"]["system_fingerprint"] for row in rows_of(out)}
    assert fingerprint.endswith("2001-02-03")
    other = jmodels(*arguments, out, *cluster.options, "--policy", "precise")
    assert_refused(other, fingerprint, "precise")


@pytest.mark.slow
def test_ray_gives_the_same_embeddings(tiny, cluster, tmp_path):
    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "rain"}}
    (source := tmp_path / "in").write_text(json.dumps(line))
    cluster.add_node()
    jmodels("batch", tiny("bert"), source, "--output", tmp_path / "out", *cluster.options)
    [row] = rows_of(tmp_path / "out")
    expected = json.loads(jmodels("embed", tiny("bert"), "rain").stdout)
    assert row["response"]["body"]["data"][0]["embedding"] == expected


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Ray's memory monitor needs Linux")
def test_ray_goes_on_when_a_worker_is_killed_for_memory(job, cluster, tmp_path, monkeypatch):
    (arguments, expected), out = job, tmp_path / "out"
    cluster.add_node()
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.001")
    monkeypatch.setenv("RAY_min_memory_free_bytes", "-1")
    cluster.add_node()
    done = jmodels(*arguments, out, *cluster.options)
    assert done.returncode == 0 and "a worker was lost" in done.stderr, done.stderr
    assert answers(out) == expected


@pytest.mark.slow
def test_a_line_that_kills_every_worker_gets_an_error_row(small, tiny, cluster):
    cluster.add_node()
    code = """import os
from jmodels_cli.commands import main
from jmodels_cli.serving import cluster
from jmodels_cli.errors import OutOfMemoryError
class Fragile(cluster._Actor):
    def load(self, options):
        if not os.path.exists(mark := os.path.expanduser("~/tried")):
            os.mkdir(mark)
            raise OutOfMemoryError("the first load finds no room")
        return super().load(options)
    def answer(self, line):
        return os._exit(1) if line.custom_id == "r1" else super().answer(line)
cluster._Actor = Fragile
main()"""
    arguments = ["batch", tiny(), small.source, "--output", small.out, *cluster.options]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert [row["custom_id"] for row in rows_of(small.out) if row["error"]] == ["r1"]
    assert "6 rows, 1 of them new; 0 are errors" in small.run()
