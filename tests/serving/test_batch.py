"""`batch`, in one process and on a Ray cluster on loopback."""

import json
import signal
import socket
import subprocess
import time

import pytest

from jmodels_cli import Model
from support import COMMAND, assert_refused, jmodels

COUNT = 60


def request(number, **body):
    messages = [{"role": "user", "content": f"rain {number} é"}]
    body = {"model": "m", "messages": messages, "max_tokens": 60, "ignore_eos": True, **body}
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
    """The arguments of a job but for its output, and its answers from one request at a time."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "in").write_text("".join(f"{request(n)}\n" for n in range(COUNT)), "utf-8")
    arguments = ["batch", tiny("qwen35"), folder / "in", "--output"]
    assert jmodels(*arguments, folder / "out", "--parallel", 1).returncode == 0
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
    done = jmodels("batch", tiny(), source, "--output", out)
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
            max_tokens=60,
            ignore_eos=True,
            temp=1,
            seed=1,
        )
        assert bodies["r0"]["choices"][0]["message"]["content"] == reply.result().text
        assert bodies["c"]["choices"][0]["text"] == model.generate("a", max_tokens=16).result().text
    assert (
        "8 rows, 0 of them new; 6 are errors"
        in jmodels("batch", tiny(), source, "--output", out).stderr
    )


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_after_a_kill_no_row_is_lost_or_doubled(job, tmp_path, ending):
    (arguments, expected), out = job, tmp_path / "out"
    with subprocess.Popen([*COMMAND, *arguments, out]) as process:
        wait_for_rows(process, out, 10)
        process.send_signal(ending)
    assert process.returncode in (-9, 130)
    out.write_bytes(out.read_bytes()[:-25])  # as if in the middle of a row
    assert jmodels(*arguments, out).returncode == 0
    assert answers(out) == expected


def test_an_output_that_is_something_else_is_left_alone(job, tiny, tmp_path):
    arguments, out = job[0], tmp_path / "out"
    for content in (
        b"my notes",
        arguments[2].read_bytes(),
        (arguments[2].with_name("out").read_bytes().replace(b"req_1_", b"req_2_")),
    ):
        out.write_bytes(content)
        assert_refused(jmodels(*arguments, out), "choose another --output")
        assert out.read_bytes() == content
    (tmp_path / "wide").write_text(request(0), "utf-16")
    assert_refused(
        jmodels("batch", tiny(), tmp_path / "wide", "--output", tmp_path / "new"), "UTF-8"
    )


def test_an_address_with_no_ray_is_refused_at_once(job, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert_refused(jmodels(*job[0], tmp_path / "out", "--ray", address), "cannot reach Ray")


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))  # where Ray keeps the cluster's token
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # with which it keeps to loopback
    for name in "initial_delay_ms", "period_ms", "timeout_ms":  # so that it soon sees a node die
        monkeypatch.setenv(f"RAY_health_check_{name}", "1000")
    from ray.cluster_utils import Cluster

    sizes = {"object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **sizes})
    try:
        yield cluster, [cluster.add_node(num_cpus=1, **sizes) for _ in range(2)]
    finally:
        cluster.shutdown()


def test_ray_gives_the_same_answers_though_a_worker_is_killed(job, cluster, tmp_path):
    (arguments, expected), (cluster, workers), out = job, cluster, tmp_path / "out"
    on_ray = ["--ray", cluster.address, "--parallel", "2"]
    refused = jmodels("batch", __file__, *arguments[2:], out, *on_ray)
    assert_refused(refused, "on a worker", "not a GGUF file")
    with subprocess.Popen(
        [*COMMAND, *arguments, out, *on_ray], stderr=subprocess.PIPE, text=True
    ) as process:
        wait_for_rows(process, out, COUNT // 3)
        process.send_signal(signal.SIGSTOP)  # or the job could end before the node's actor does
        cluster.remove_node(workers[0], allow_graceful=False)
        time.sleep(3)
        process.send_signal(signal.SIGCONT)
        notices = process.communicate(timeout=200)[1]
    assert process.returncode == 0 and "a worker was lost" in notices, notices
    assert answers(out) == expected
