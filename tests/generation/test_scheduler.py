"""Threads that share a model are batched, and each gets the answer that it would get alone."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.engine.program import Program
from jmodels_cli.generation import scheduler
from random_model import as_type, write_model
from tiny import PROMPT, TINY

LONG = {"max_tokens": 40, "ignore_eos": True, "temp": 1, "seed": 1, "logprobs": 0}


@pytest.fixture
def passes(monkeypatch):
    """Records the length of each segment of every pass. Time plays no part in who is in one."""
    seen, forward = [], Program.run

    def recorded(self, segments, *arguments, **options):
        seen.append([len(segment.tokens) for segment in segments])
        return forward(self, segments, *arguments, **options)

    monkeypatch.setattr(Program, "run", recorded)
    monkeypatch.setattr(scheduler, "PATIENCE", 1e9)
    monkeypatch.setattr(scheduler, "LONGEST_WAIT_SECONDS", 30)
    monkeypatch.setattr(scheduler, "PAUSE_SECONDS", 30)
    return seen


def at_once(model, prompts, **options):
    start = threading.Barrier(len(prompts))

    def answer(prompt):
        start.wait()
        return model.generate(prompt, **LONG | options).result()

    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(answer, prompts))


@pytest.mark.parametrize("batch_size", [3, 256])
@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen35moe", "lfm2"])
def test_eight_at_once_equal_each_alone(tiny, passes, name, batch_size):
    prompts = [PROMPT[n : n + size] for n, size in enumerate([1, 2, 9, 33, 70, 130, 200, 290])]
    with Model.load(tiny(name), batch_size=batch_size) as model:
        together = at_once(model, prompts)
        assert max(map(len, passes)) >= 3
        for prompt, result in zip(prompts, together, strict=True):
            assert (
                result.logprobs
                == model.generate(prompt, **LONG, prompt_cache=False).result().logprobs
            )


def test_a_long_prompt_goes_in_chunks_between_the_tokens_of_others(tiny, passes):
    with Model.load(tiny()) as model, ThreadPoolExecutor(1) as thread:
        stream = model.generate([5], **LONG | {"max_tokens": 4000}, speculate=False)
        talking = thread.submit(stream.result)
        while not passes:
            assert not talking.done()
        model.logits(PROMPT * 3, rows=[-1])
        stream.abort()
    assert len(talking.result().token_ids) < 4000
    chunks = [sizes for sizes in passes if max(sizes) > 1]
    assert len(chunks) >= 900 // 32 and all(sizes[0] == 1 and sizes[1] <= 32 for sizes in chunks)


def test_prompts_take_full_batches_while_nobody_decodes(tiny, passes):
    with Model.load(tiny()) as model:
        at_once(model, [[5 + n, *PROMPT * 3] for n in range(8)], max_tokens=1)
    assert sum(map(sum, passes)) == 8 * 901 and len(passes) <= 8 * 4


@pytest.mark.parametrize("on_this_thread", [False, True])
def test_a_half_read_stream_affects_nobody(tiny, costs, on_this_thread):
    def repeating():
        return model.generate([9] * 20, max_tokens=100, ignore_eos=True).result()

    with Model.load(tiny("gemma3"), kv_memory=1) as model, ThreadPoolExecutor(1) as thread:
        alone, kept = repeating(), model.generate([5], **LONG | {"max_tokens": 8000})
        next(kept) if on_this_thread else thread.submit(next, kept).result()
        assert repeating().drafted_tokens == alone.drafted_tokens > 0
        [next(kept) for _ in range(50)]
        kept.close()
        assert kept.result().logprobs[:40] == model.generate([5], **LONG).result().logprobs


def test_closing_the_model_ends_a_wait_for_memory(tiny, passes):
    with ThreadPoolExecutor(1) as thread:
        with Model.load(tiny("llama3"), kv_memory=1) as model:
            kept = model.generate([5], **LONG | {"max_tokens": 4000})
            next(kept)
            waiting = thread.submit(model.generate([6], **LONG).result)
            assert not wait([waiting], timeout=0.2).done
        with pytest.raises(JModelsError, match="closed"):
            waiting.result(20)


def test_prompts_that_come_together_compute_their_shared_start_once(tiny, passes):
    with Model.load(tiny()) as model:
        results = at_once(model, [[*PROMPT, 5 + n] for n in range(4)], max_tokens=2)
    assert sorted(result.cached_tokens for result in results) == [0, 300, 300, 300]


def test_past_the_memory_budget_requests_wait(tiny, passes):
    with Model.load(tiny("llama3"), kv_memory=1) as model:  # room for 2,048 tokens
        results = at_once(model, [[5 + n, *PROMPT * 3] for n in range(5)])
        assert max(map(len, passes)) <= 2 and all(len(r.token_ids) == 40 for r in results)
        # Each of these is over the budget alone, and one thread reads both.
        first, second = (model.generate([5], **LONG | {"max_tokens": 4000}) for _ in range(2))
        assert [next(first), next(first)] == [next(second), next(second)]


def test_one_requests_failure_is_its_own(tmp_path, passes):
    def poison(keys, tensors):
        tensors["token_embd.weight"][7] = np.nan
        keys["tokenizer.ggml.suppress_tokens"] = [7]

    with Model.load(write_model(tmp_path / "m", TINY["llama3"], as_type("F32"), poison)) as model:
        options = LONG | {"max_tokens": 1500, "temp": 0}
        with ThreadPoolExecutor(1) as thread:
            sound = thread.submit(lambda: model.generate([5], **options, speculate=False).result())
            while not passes:
                assert not sound.done()
            with pytest.raises(JModelsError, match="not finite"):
                model.logits([7])
        assert [1, 1] in passes
        assert sound.result().logprobs == model.generate([5], **options).result().logprobs


def test_ctrl_c_in_the_thread_that_runs_the_batch_spares_the_others(tiny, passes, monkeypatch):
    forward = Program.run

    def interrupted(self, segments, *arguments):
        logits = forward(self, segments, *arguments)
        if len(segments) > 1 and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        return logits

    monkeypatch.setattr(Program, "run", interrupted)
    options = LONG | {"max_tokens": 500}
    with Model.load(tiny("qwen35")) as model, ThreadPoolExecutor(1) as thread:
        other = thread.submit(lambda: model.generate([5], **options).result())
        with pytest.raises(KeyboardInterrupt):
            while not other.done():
                model.generate([6], **options).result()
        assert other.result().logprobs == model.generate([5], **options).result().logprobs


@pytest.mark.parametrize("ending", ["abort", "close the model"])
def test_nobody_leaves_a_pass_that_holds_their_rows(tiny, costs, passes, monkeypatch, ending):
    """A request that left would free the states of its draft, which C is writing."""
    forward, streams, readers, still_inside = Program.run, {}, {}, []

    def ending_the_other(self, segments, *arguments, **options):
        if sum(segment.kind == "draft" for segment in segments) == 2 and not still_inside:
            [other] = streams.keys() - {threading.get_ident()}
            streams[other].abort() if ending == "abort" else model.close()
            still_inside.append(not readers[other].wait(0.3))
        return forward(self, segments, *arguments, **options)

    def answer(token):
        readers[threading.get_ident()] = left = threading.Event()
        stream = model.generate([token] * 20, max_tokens=2000, ignore_eos=True)
        streams[threading.get_ident()] = stream
        start.wait()
        with suppress(JModelsError):
            stream.result()
        left.set()

    monkeypatch.setattr(Program, "run", ending_the_other)
    start = threading.Barrier(2)
    with Model.load(tiny("lfm2"), draft=tiny("lfm2")) as model, ThreadPoolExecutor(2) as threads:
        list(threads.map(answer, [9, 10]))
    assert still_inside == [True]


def test_the_prompts_own_log_probabilities(tiny):
    with Model.load(tiny("qwen35"), batch_size=7) as model:
        reply = model.generate(PROMPT[:5], **LONG).result()
        options = {"max_tokens": 0, "logprobs": 0, "prompt_logprobs": True}
        scored = model.generate(PROMPT[:5] + reply.token_ids, **options).result()
    assert scored.prompt_logprobs[4:] == reply.logprobs and not scored.token_ids
