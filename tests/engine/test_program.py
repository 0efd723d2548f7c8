"""Graphs, their weights and their programs, below the scheduler."""

import ctypes
import ctypes.util
import multiprocessing
import os
import platform
import signal
import threading
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.architectures import build_network
from jmodels_cli.engine import device, ops
from jmodels_cli.engine.batch import Segment
from jmodels_cli.engine.device import Device, Settings, choose_isa
from jmodels_cli.engine.graph import Graph
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.native import PAGE, lib, pad
from jmodels_cli.engine.program import Program
from jmodels_cli.engine.weights import Numerics
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.generation.generator import Generator
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import ModelWeights
from jmodels_cli.generation.scheduler import Request
from kernel_rig import STORE, Rig, packed
from support import assert_same_bits
from tiny import PROMPT, TINY, random_rows

SETTINGS = Settings(choose_isa(), 3, 2, 300)


def generator_of(path, device):
    return Generator(ModelWeights.load(GGUFFile(path), LoadOptions(), device).program(device))


@pytest.fixture(params=["gemma3", "qwen35moe"])
def model(tiny, request):
    with closing(Device(SETTINGS)) as device:
        yield generator_of(tiny(request.param), device)


def last_logits(model, tokens, sequence=None):
    sequence = sequence or Sequence(model.kv_layout)
    segment = Segment("prompt", sequence, tokens, [len(tokens) - 1])
    return model.scheduler.run(Request(sequence, 1), segment)[0]


def run_once(program, tokens, wanted, **arguments):
    sequence = Sequence(program.graph.cache)
    sequence.reserve(len(tokens))
    return program.run([Segment("prompt", sequence, tokens, wanted)], **arguments)


def test_the_models_reach_every_kind_of_operation(tiny):
    paths = [tiny(name, "mixed") for name in (*TINY, "bert")]
    graphs = [build_network(GGUFFile(path), Numerics("per-channel")).graph for path in paths]
    kinds = {op.KIND for graph in graphs for op in graph.ops}
    assert len(kinds | {"sketch", "score", "shortlist", "moments"}) == lib.JM_OP_KINDS


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_form_that_the_writer_cannot_give_is_made_before_it_is_read(per_channel):
    """An embedding writes floats alone, also when it adds to a value that had blocks."""
    random = np.random.default_rng(0)
    table, weights = (
        packed("Q8_0", random_rows(random, "Q8_0", 32, 64), 64, c) for c in (0, per_channel)
    )
    rig = Rig()
    x, projection = rig.graph.embed(table), ops.Projection(weights)
    outs = []
    for _ in range(2):
        outs.append([rig.graph.matmul(y, projection)[0] for y in (x, rig.graph.multiply(x))])
        rig.graph.add_positions(table, x)
    outcome = rig.run_everywhere([3, 4, 5])
    for direct, from_a_copy in outs:
        assert np.isfinite(outcome.floats(direct)).all()
        assert_same_bits(outcome.floats(direct), outcome.floats(from_a_copy))


def test_inputs_and_outputs_go_by_name():
    random, graph = np.random.default_rng(0), Graph(int8_activations=True)
    x, weights = random.normal(size=(5, 40)).astype("f"), random_rows(random, "F32", 7, 40)
    hidden = graph.norm(graph.input("states", 40), pad(np.ones(40)), 0)
    graph.output("hidden", hidden)
    graph.output("scores", graph.matmul(hidden, ops.Projection(packed("F32", weights, 40)))[0])
    graph.finish()
    program = Program(Device(SETTINGS), graph, STORE)
    outputs = run_once(program, [0] * 5, [1, 4], inputs={"states": x})
    expected = (x / np.sqrt((x * x).mean(axis=1, keepdims=True)))[[1, 4]]
    np.testing.assert_allclose(outputs["hidden"], expected, atol=1e-5)
    np.testing.assert_allclose(outputs["scores"], expected @ weights.view("f").T, atol=1e-5)


def test_two_models_take_turns_on_one_device(tiny, model):
    other = generator_of(tiny("lfm2"), model.device)
    expected, found = [last_logits(m, PROMPT[:30]) for m in (model, other)], [[], []]

    def work(index, loaded):
        found[index] += [last_logits(loaded, PROMPT[:30]) for _ in range(20)]

    threads = [threading.Thread(target=work, args=pair) for pair in enumerate((model, other))]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert_same_bits(np.array(found), np.repeat(np.array(expected)[:, None], 20, axis=1))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 40, 3)])
def test_other_sequences_in_the_batch_change_nothing(model, sizes):
    texts, segments = [PROMPT[:200], PROMPT[5:135], PROMPT[9:14]], []
    for text, size in zip(texts, sizes, strict=True):
        last_logits(model, text[:-size], sequence := Sequence(model.kv_layout))
        sequence.reserve(size)
        segments.append(Segment("prompt", sequence, text[-size:], [size - 1]))
    expected = np.array([last_logits(model, text) for text in texts])
    assert_same_bits(model.program.run(segments)["logits"], expected)


@pytest.mark.parametrize("length", [5, PAGE, 290])
def test_a_fork_goes_its_own_way(model, length):
    last_logits(model, PROMPT[:length], sequence := Sequence(model.kv_layout))
    twin = sequence.fork()
    last_logits(model, [7], twin)
    last_logits(model, PROMPT[::-1], sequence)
    assert_same_bits(last_logits(model, [8], twin), last_logits(model, [*PROMPT[:length], 7, 8]))


@pytest.mark.parametrize("model", ["gemma3"], indirect=True)
def test_memory_follows_the_tokens_and_the_window(model):
    last_logits(model, PROMPT * 4, sequence := Sequence(model.kv_layout))
    held = sum(len(page) for page in sequence.pages.values())
    sliding, whole = model.kv_layout.page_bytes.values()
    assert held == 2 * sliding + 10 * whole == model.kv_layout.size(1200)


def test_ctrl_c_cancels_a_prefill_and_commits_nothing(model, monkeypatch):
    finished = []

    def interrupted(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        deadline = time.monotonic() + 30
        while not arguments[-1].cancel and time.monotonic() < deadline:
            time.sleep(0.001)
        finished.append(lib.jm_forward(*arguments))

    sequence = Sequence(model.kv_layout)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(device, "lib", SimpleNamespace(**vars(lib) | {"jm_forward": interrupted}))
        last_logits(model, PROMPT[::-1], sequence)
    assert (finished, sequence.length) == ([False], 0)
    assert_same_bits(last_logits(model, PROMPT[:50], sequence), last_logits(model, PROMPT[:50]))


def test_a_pass_that_fails_at_its_end_leaves_the_state_as_it_was(model, monkeypatch):
    def overflowing(isa, ops, call, cancelled):
        run(isa, ops, call, cancelled)
        call.not_finite[0] = 1

    run = model.device.run
    last_logits(model, PROMPT[:9], sequence := Sequence(model.kv_layout))
    with monkeypatch.context() as patch, pytest.raises(JModelsError):
        patch.setattr(model.device, "run", overflowing)
        last_logits(model, [1, 2, 3], sequence)
    assert_same_bits(last_logits(model, PROMPT[9:12], sequence), last_logits(model, PROMPT[:12]))


@contextmanager
def rounding_upward():
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    upward = 0x800 if platform.machine() == "x86_64" else 0x400000
    libm.fesetround(upward)
    try:
        yield
        assert libm.fegetround() == upward
    finally:
        libm.fesetround(0)


@pytest.mark.parametrize("policy", ["packed", "dequantize", "per-channel"])
@pytest.mark.parametrize("name", ["llama3", "gemma4", "gemma4-experts", "qwen3", "phi3"])
def test_the_callers_rounding_mode_changes_nothing_and_is_restored(tiny, name, policy):
    """These models look embeddings up in the file, or compute scales and angles in Python."""

    def outcome():
        with Model.load(path, policy=policy) as model:
            options = {"temp": 0.7, "top_p": 0.9, "repeat_penalty": 1.1, "seed": 1, "logprobs": 2}
            result = model.generate(
                PROMPT[:9], max_tokens=9, prompt_logprobs=True, **options
            ).result()
            return model.logits(PROMPT[:40]).tobytes(), result.logprobs, result.prompt_logprobs

    path = tiny(name, "Q4_1" if name == "llama3" else "mixed")
    expected = outcome()
    with rounding_upward():
        actual = outcome()
    assert actual == expected


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_the_same_answer(model):
    expected = last_logits(model, PROMPT[:20])
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_same_bits(last_logits(model, PROMPT[:20]), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_idle_workers_sleep(model):
    last_logits(model, PROMPT)
    time.sleep(0.1)
    before = sum(os.times()[:2])
    time.sleep(0.3)
    assert sum(os.times()[:2]) - before < 0.1
