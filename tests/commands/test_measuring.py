"""`bench`, `verify` and `info`."""

import csv
import hashlib
import json
import statistics

import numpy as np
import pytest
from click.testing import CliRunner

from jmodels_cli import Model
from jmodels_cli.commands import main
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.native import KERNELS, PAGE
from jmodels_cli.engine.program import Program
from jmodels_cli.generation.scheduler import Scheduler
from jmodels_cli.measure import fixed_tokens
from support import assert_refused, jmodels
from tiny import VOCABULARY


@pytest.mark.slow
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
        assert row["profile_ms"]["python"] > 0  # The operations took less than the whole.


def test_the_profile_gives_each_operation_its_own_time(tiny, monkeypatch):
    """The clock is replaced, so this is a test of the bookkeeping and not of speed."""
    run, passes = Program.run, []

    def with_known_times(program, segments, *arguments):
        profile, program.profile = program.profile, np.zeros(len(program.graph.ops), np.int64)
        outputs = run(program, segments, *arguments)
        passes.append(program.profile)
        if profile is not None:
            profile += [10**6 * (1 + (op.KIND == "gated")) for op in program.graph.ops]
        program.profile = profile
        return outputs

    monkeypatch.setattr(Program, "run", with_known_times)
    arguments = ["bench", str(tiny()), "-p", "4", "-n", "0", "-r", "3", "-o", "json", "--profile"]
    [row] = json.loads(CliRunner().invoke(main, arguments).stdout)
    # In each of two layers, once for four tokens.
    assert (row["profile_ms"]["ffn_gate_up"], row["profile_ms"]["ffn_down"]) == (1, 0.5)
    assert row["profile_ms"]["output"] == 0.25
    assert len(passes) == 4 and all((nanoseconds > 0).all() for nanoseconds in passes)


@pytest.mark.slow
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


def off_from_the_second_page(run):
    def faulty(program, segments, *arguments):
        is_off = program.device.settings.batch_size == 1 and segments[0].sequence.length > PAGE
        return {"logits": run(program, segments, *arguments)["logits"] + is_off}

    return faulty


def off_in_batches_of_three(run):
    return lambda program, *arguments: {
        "logits": run(program, *arguments)["logits"] + (program.device.settings.batch_size == 3)
    }


def forgetting_the_last_page(fork):
    def faulty(sequence, *length):
        twin = fork(sequence, *length)
        twin.pages[max(twin.pages)][:] = 0
        return twin

    return faulty


def spoiling_the_accepted_keys(accept):
    def faulty(scheduler, request, draft, count):
        accept(scheduler, request, draft, count)
        draft.sequence.pages[0, 0][:] = 0

    return faulty


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Program, "run", off_in_batches_of_three),
        (Program, "run", off_from_the_second_page),
        (Sequence, "fork", forgetting_the_last_page),
        (Scheduler, "accept", spoiling_the_accepted_keys),
    ],
    ids=["a batch size", "a page", "the prompt cache", "drafts"],
)
def test_verify_fails_on_a_difference(tiny, monkeypatch, owner, name, fault):
    assert CliRunner().invoke(main, ["verify", str(tiny())]).exit_code == 0
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    result = CliRunner().invoke(main, ["verify", str(tiny()), "--json"])
    assert (result.exit_code, json.loads(result.stdout)["identical"]) == (1, False)


def test_verify_may_fill_the_context(tiny):
    lengths = "--prompt-tokens", 20, "--decode-tokens", 4
    assert "identical: " in jmodels("verify", tiny("qwen35"), "-c", 24, *lengths).stdout
    assert_refused(jmodels("verify", tiny("qwen35"), "-c", 23, *lengths), "24", "23")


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
