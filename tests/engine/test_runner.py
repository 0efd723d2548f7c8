import ctypes
import ctypes.util
import multiprocessing
import os
import platform
import signal
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from jmodels_cli import JModelsError
from jmodels_cli.architectures import build_network
from jmodels_cli.engine.call import Span
from jmodels_cli.engine.isa import choose_isa
from jmodels_cli.engine.native import PAGE, lib
from jmodels_cli.engine.runner import Runner
from jmodels_cli.engine.settings import Settings
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.measure.workload import load_network
from support import assert_same_bits
from tiny import PROMPT, TINY


@pytest.fixture(params=["gemma3", "qwen35moe"])
def runner(tiny, request):
    network = load_network(GGUFFile(tiny(request.param)), "packed", 1, 1, None)
    with closing(Runner(network.graph, Settings(choose_isa(), 3, 2, 300))) as runner:
        yield runner


def alone(runner, tokens):
    return runner.last_logits(runner.new_sequence(), tokens)


def test_the_models_reach_every_kind_of_operation(tiny):
    graphs = [build_network(GGUFFile(tiny(name, "mixed")), "per-channel").graph for name in TINY]
    assert len({op.kind for graph in graphs for op in graph.ops}) == lib.JM_OP_KINDS


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 40, 3)])
def test_other_sequences_in_the_batch_change_nothing(runner, sizes):
    texts = [PROMPT[:200], PROMPT[5:135], PROMPT[9:14]]
    spans = []
    for text, size in zip(texts, sizes, strict=True):
        sequence = runner.new_sequence()
        runner.last_logits(sequence, text[:-size])
        spans.append(Span(sequence, text[-size:], [size - 1]))
    assert_same_bits(runner.forward(spans), np.array([alone(runner, text) for text in texts]))


@pytest.mark.parametrize("length", [5, PAGE, 290])
def test_a_fork_goes_its_own_way(runner, length):
    sequence = runner.new_sequence()
    runner.last_logits(sequence, PROMPT[:length])
    twin = sequence.fork()
    runner.last_logits(twin, [7])
    runner.last_logits(sequence, PROMPT[::-1])
    assert_same_bits(runner.last_logits(twin, [8]), alone(runner, [*PROMPT[:length], 7, 8]))


@pytest.mark.parametrize("runner", ["gemma3"], indirect=True)
def test_memory_follows_the_tokens_and_the_window(runner):
    sequence = runner.new_sequence()
    runner.last_logits(sequence, PROMPT * 4)
    held = sum(len(page) for page in sequence.pages.values())
    sliding, whole = runner.graph.cache.page_bytes.values()
    assert held == 2 * sliding + 10 * whole == runner.graph.cache.size(1200)


def test_ctrl_c_cancels_a_prefill_and_commits_nothing(runner, monkeypatch):
    finished, run = [], runner._run

    def interrupted(pool, call):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        deadline = time.monotonic() + 30
        while not call.cancel and time.monotonic() < deadline:
            time.sleep(0.001)
        finished.append(run(pool, call))

    sequence = runner.new_sequence()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "_run", interrupted)
        runner.last_logits(sequence, PROMPT[::-1])
    assert (finished, sequence.length) == ([False], 0)
    assert_same_bits(runner.last_logits(sequence, PROMPT[:50]), alone(runner, PROMPT[:50]))


def test_a_pass_that_fails_at_its_end_leaves_the_state_as_it_was(runner, monkeypatch):
    sequence = runner.new_sequence()
    runner.last_logits(sequence, PROMPT[:9])
    with monkeypatch.context() as patch, pytest.raises(JModelsError):
        patch.setattr(np, "isfinite", np.isnan)
        runner.last_logits(sequence, [1, 2, 3])
    assert_same_bits(runner.last_logits(sequence, PROMPT[9:12]), alone(runner, PROMPT[:12]))


def test_the_callers_rounding_mode_changes_nothing_and_is_restored(runner):
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    upward = 0x800 if platform.machine() == "x86_64" else 0x400000
    expected = alone(runner, PROMPT[:4])
    libm.fesetround(upward)
    try:
        actual, mode = alone(runner, PROMPT[:4]), libm.fegetround()
    finally:
        libm.fesetround(0)
    assert mode == upward
    assert_same_bits(actual, expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_the_same_answer(runner):
    expected = alone(runner, PROMPT[:20])
    context = multiprocessing.get_context("fork")
    child = context.Process(
        target=lambda: assert_same_bits(alone(runner, PROMPT[:20]), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_idle_workers_sleep(runner):
    alone(runner, PROMPT)
    time.sleep(0.1)
    before = sum(os.times()[:2])
    time.sleep(0.3)
    assert sum(os.times()[:2]) - before < 0.1
