"""The prompt cache in memory saves work, and never changes a token."""

from contextlib import suppress

import numpy as np
import pytest

from jmodels_cli import Model
from jmodels_cli.engine import memory
from jmodels_cli.engine.kv_cache import Sequence
from jmodels_cli.engine.program import Program
from jmodels_cli.generation import phases, prompt_cache
from jmodels_cli.generation.scheduler import Scheduler
from jmodels_cli.system.resources import free_memory
from random_model import as_type, write_model
from support import require
from tiny import PROMPT, TINY, varied

KINDS = ["llama", "gemma3", "qwen35", "lfm2"]  # attention, windows, and two recurrent models
PLAIN = {"speculate": False, "prompt_cache": False}
DOCUMENT = PROMPT + PROMPT[::-1]


@pytest.fixture(params=KINDS)
def model(tiny, request):
    with Model.load(tiny(request.param), threads=2, batch_size=100) as model:
        yield model


def answer(model, prompt, **options):
    """Log-probabilities show a change in any logit's last bit."""
    return model.generate(
        prompt, **{"max_tokens": 12, "ignore_eos": True, "logprobs": 1} | options
    ).result()


def cached_tokens(model, prompt):
    result = answer(model, prompt)
    assert result.logprobs == answer(model, prompt, **PLAIN).logprobs
    return result.cached_tokens


def test_cold_warm_and_off(model):
    assert cached_tokens(model, DOCUMENT) == 0
    assert cached_tokens(model, DOCUMENT) == len(DOCUMENT) - 1
    assert answer(model, DOCUMENT, prompt_cache=False).cached_tokens == 0


def test_a_turn_computes_only_what_is_new(model):
    prompt = PROMPT
    for _ in range(3):
        prompt = prompt + answer(model, prompt, max_tokens=150, temp=1, seed=1).token_ids
        assert cached_tokens(model, [*prompt, 5, 6]) >= len(prompt) - 1
    # A template may write the last turn's opening differently once the turn is over.
    assert cached_tokens(model, [*PROMPT[:-4], 7, 8]) >= len(PROMPT) - 8


def test_other_questions_about_one_document(model):
    cached_tokens(model, DOCUMENT + [5] * 40)
    assert cached_tokens(model, DOCUMENT + [6] * 9) >= len(DOCUMENT) - 24
    cached_tokens(model, DOCUMENT[:150] + [7] * 300)
    assert cached_tokens(model, DOCUMENT[:150] + [8] * 5) == 150


def test_any_run_of_related_prompts(model):
    random, prompts = np.random.default_rng(0), [DOCUMENT]
    for _ in range(12):
        earlier = prompts[random.integers(len(prompts))]
        prompts.append(
            earlier[: random.integers(len(earlier)) + 1] + PROMPT[: random.integers(140)]
        )
    assert sum(cached_tokens(model, prompt) for prompt in prompts) > 0


def test_old_entries_leave_other_programs_as_much_as_they_hold(model, monkeypatch):
    cached_tokens(model, PROMPT)
    monkeypatch.setattr(memory, "HEADROOM", 0)
    monkeypatch.setattr(memory, "RESERVE", 0)
    monkeypatch.setattr(phases, "RESERVE", 0)
    held = model._loaded.generator.prompt_cache.footprint().size
    monkeypatch.setattr(memory.MemoryAccount, "_free", lambda _: held)
    cached_tokens(model, PROMPT[::-1])
    assert cached_tokens(model, PROMPT) == 0


@pytest.mark.slow
def test_no_number_of_small_requests_evicts_a_conversation(model, monkeypatch):
    monkeypatch.setattr(prompt_cache, "MOST_ENTRIES", 100)
    conversation = PROMPT * 3
    cached_tokens(model, conversation)
    for token in range(5, 125):
        model.generate([token] * (20, 140)[token % 2], max_tokens=1).result()
    assert cached_tokens(model, conversation) == len(conversation) - 1
    assert len(model._loaded.generator.prompt_cache._entries) <= 100


def test_a_long_entry_that_nobody_uses_goes_in_the_end(model, monkeypatch):
    monkeypatch.setattr(prompt_cache, "MOST_ENTRIES", 8)
    cached_tokens(model, PROMPT)
    for token in range(5, 35):
        model.generate([token] * 130, max_tokens=1).result()
    assert cached_tokens(model, PROMPT) == 0


@pytest.mark.slow
def test_a_large_entry_stays_while_memory_is_free(tmp_path):
    """Each token takes 512 KiB of cache, so the conversation holds 640 MiB."""
    shape = varied(TINY["llama"], {}, layers=8, heads=32, kv_heads=32, head_size=512)
    path = write_model(tmp_path / "wide.gguf", shape, as_type("Q4_0"))
    require(free_memory() > 3 << 30, "needs 3 GiB of free memory")
    with Model.load(path) as model:
        generator = model._loaded.generator
        conversation = np.array((PROMPT * 5)[:1280], np.int32)
        generator.prompt_cache.keep(conversation, [Sequence(generator.kv_layout, 1280)])
        model.generate([7, 8], max_tokens=1).result()
        assert generator.prompt_cache.find(conversation)[0].length == 1279


def test_an_interrupted_reply_leaves_the_cache_sound(model, monkeypatch):
    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    run = Program.run
    stream = model.generate(PROMPT, ignore_eos=True)
    next(stream)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Program, "run", interrupted)
        stream.result()
    assert cached_tokens(model, PROMPT + stream.result().token_ids + [5]) >= len(PROMPT)


@pytest.mark.parametrize("how", ["abort", "ctrl-c"])
def test_a_prefill_that_is_cut_short_keeps_what_it_computed(model, monkeypatch, how):
    def cut_short(program, segments, *arguments):
        if segments[0].sequence.length >= next_stop:
            if how == "ctrl-c":
                raise KeyboardInterrupt
            stream.abort()
        return run(program, segments, *arguments)

    run = Program.run
    with monkeypatch.context() as patch:
        patch.setattr(Program, "run", cut_short)
        for next_stop in 200, 400:
            stream = model.generate(DOCUMENT)
            with suppress(KeyboardInterrupt):
                stream.result()
            assert stream.result().finish_reason == "abort"
            assert stream.result().cached_tokens >= next_stop - 200
    assert cached_tokens(model, DOCUMENT) >= 400


def test_a_prefill_that_is_aborted_in_its_last_pass_is_kept(model, monkeypatch):
    def aborting(scheduler, batch, *arguments):
        finish(scheduler, batch, *arguments)
        if any(part.sequence.length == len(PROMPT) for part in batch.values()):
            stream.abort()

    finish, stream = Scheduler._finish_pass, model.generate(PROMPT)
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "_finish_pass", aborting)
        assert stream.result().finish_reason == "abort"
    assert cached_tokens(model, [*PROMPT, 5]) == len(PROMPT)
