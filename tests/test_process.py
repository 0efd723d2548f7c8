"""What a model does to the process that holds it: forks, leaks, memory and crowded cores."""

import gc
import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from jmodels_cli import Model
from random_model import as_type, write_model
from support import assert_same_bits
from tiny import PROMPT, TINY

MESSAGES = [{"role": "user", "content": "the rain"}]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux about the process")


def answer(model, **options):
    return (
        model.chat(MESSAGES, max_tokens=5, temp=1, seed=1, ignore_eos=True, **options)
        .result()
        .token_ids
    )


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_a_fork_while_other_threads_use_the_model(tiny):
    with Model.load(tiny("qwen35"), threads=2) as model:
        expected, done, theirs = answer(model), threading.Event(), []

        def work():
            while not done.is_set():
                theirs.append(answer(model, prompt_cache=False))

        def in_child():
            assert answer(model) == expected
            model.close()

        threads = [threading.Thread(target=work) for _ in range(2)]
        try:
            for thread in threads:
                thread.start()
            for _ in range(8):
                child = multiprocessing.get_context("fork").Process(target=in_child)
                child.start()
                child.join(60)
                status = child.exitcode
                child.kill()
                assert status == 0
        finally:
            done.set()
            for thread in threads:
                thread.join()
        assert theirs and theirs == [expected] * len(theirs) and answer(model) == expected


def holdings():
    tasks = list(Path("/proc/self/task").iterdir())
    return {
        "threads": len(tasks),
        "files": len(list(Path("/proc/self/fd").iterdir())),
        "MiB": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        >> 20,
    }


@on_linux
@pytest.mark.slow
def test_a_hundred_loads_leave_nothing_behind(tiny, monkeypatch):
    """With the garbage collector off, since `close` must not wait for it."""
    path, started, start = tiny("llama3", "F16"), [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1]
    )
    gc.collect()
    gc.disable()
    try:
        for round_ in range(105):
            with Model.load(path, threads=3) as model:
                answer(model) if round_ % 10 == 0 else model.logits(PROMPT[:9])
                next(model.generate("a", ignore_eos=True, temp=1, seed=1))  # dropped half-way
            if round_ == 4:
                before = holdings()
        after = holdings()
    finally:
        gc.enable()
    assert after.pop("MiB") - before.pop("MiB") < 20  # the weights alone would be 250
    assert all(after[kind] <= before[kind] for kind in before)
    assert len(started) == 11 and None not in [process.returncode for process in started]


@on_linux
@pytest.mark.slow
def test_weights_are_held_once(tiny, tmp_path):
    def peak(path):
        code = (
            "import sys; from jmodels_cli import Model\n"
            "Model.load(sys.argv[1], threads=1).logits([1])\n"
            "print(open('/proc/self/status').read())"
        )
        status = subprocess.check_output([sys.executable, "-c", code, path], text=True)
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024

    shape = replace(TINY["llama"], layers=8, width=1024, feed_forward=2048)
    path = write_model(tmp_path / "m", shape, as_type("F16"))
    assert 0.9 < (peak(path) - peak(tiny())) / path.stat().st_size < 1.3


@on_linux
def test_many_threads_on_one_core(tiny):
    """Idle threads must leave the core to the one that has work. If all 64 only spun, the caller
    would get a 64th of it, however fast the machine is."""
    allowed = os.sched_getaffinity(0)
    with Model.load(tiny("gemma3-deep"), threads=1) as model:
        expected = model.logits(PROMPT[:150])
    os.sched_setaffinity(0, [min(allowed)])
    try:
        with Model.load(tiny("gemma3-deep"), threads=64, batch_size=1) as model:
            everyone, caller = time.process_time(), time.thread_time()
            assert_same_bits(model.logits(PROMPT[:150]), expected)
            assert time.process_time() - everyone < 16 * (time.thread_time() - caller)
    finally:
        os.sched_setaffinity(0, allowed)
