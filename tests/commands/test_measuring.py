"""`bench`, `verify` and `info`."""

import csv
import hashlib
import json
import statistics

import pytest
from click.testing import CliRunner

from jmodels_cli import Model
from jmodels_cli.commands import main
from jmodels_cli.engine.native import KERNELS
from jmodels_cli.engine.runner import Runner
from jmodels_cli.measure.workload import fixed_tokens
from support import assert_refused, jmodels
from tiny import VOCABULARY


def test_bench_rows(tiny):
    arguments = "-p 9 -n 3 -d 0,130 -t 1,2 --policy packed,precise -r 2 -o json --profile"
    rows = json.loads(jmodels("bench", tiny(), *arguments.split()).stdout)
    assert [
        (r["n_depth"], r["n_prompt"], r["n_gen"], r["policy"], r["n_threads"]) for r in rows
    ] == [
        (depth, *test, policy, threads)
        for depth in (0, 130)
        for test in ((9, 0), (0, 3))
        for policy in ("packed", "precise")
        for threads in (1, 2)
    ]
    assert rows[0]["ratio"] == 1
    for row in rows:
        assert row["avg_ts"] == statistics.mean(row["samples_ts"])
        assert (row["gb_per_s"] is None) == bool(row["n_prompt"])
        milliseconds = statistics.mean(1000 / rate for rate in row["samples_ts"])
        assert sum(row["profile_ms"].values()) == pytest.approx(milliseconds)


def test_bench_tables(tiny):
    arguments = ["bench", tiny(), "-p", "4", "-n", "2", "--parallel", "3", "--isa", "scalar,auto"]
    table = jmodels(*arguments).stdout.splitlines()
    assert len(table) == 6 and "ratio" in table[0] and "tg2 x3" in table[-1]
    rows = list(csv.DictReader(jmodels(*arguments, "-o", "csv").stdout.splitlines()))
    assert [row["isa"] for row in rows] == ["scalar", list(KERNELS)[-1]] * 2
    assert_refused(jmodels("bench", tiny(), "-p", "9000"), "9000", "8192")


def test_verify_hashes_the_logits(tiny):
    report = json.loads(
        jmodels("verify", tiny(), "--json", "--prompt-tokens", 20, "--decode-tokens", 1).stdout
    )
    with Model.load(tiny()) as model:
        tokens = fixed_tokens(20, VOCABULARY)
        logits = model.logits([*tokens, model.logits(tokens)[-1].argmax()])
    assert report["identical"]
    assert report["logits_sha256"] == hashlib.sha256(logits.tobytes()).hexdigest()
    assert {run["isa"] for run in report["runs"]} == set(KERNELS)


def test_verify_fails_on_a_difference(tiny, monkeypatch):
    forward = Runner.forward
    monkeypatch.setattr(
        Runner,
        "forward",
        lambda self, spans: forward(self, spans) + (self.settings.batch_size == 3),
    )
    result = CliRunner().invoke(main, ["verify", str(tiny()), "--json"])
    assert (result.exit_code, json.loads(result.stdout)["identical"]) == (1, False)


def test_info_shows_what_is_packed_and_its_memory(tiny):
    path = tiny("gemma3", "Q5_1")
    packed, floats = (
        json.loads(jmodels("info", path, "--json", "--policy", p).stdout)
        for p in ("packed", "dequantize")
    )
    assert packed["architecture"] == "gemma3"
    assert packed["tensor_types"]["Q5_1"]["packed"] and not floats["tensor_types"]["Q5_1"]["packed"]
    assert packed["weight_bytes"] < packed["file_bytes"] < floats["weight_bytes"] / 4
    assert "gemma3: 6 layers" in jmodels("info", path).stdout
