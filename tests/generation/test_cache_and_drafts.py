"""The prompt cache in memory and speculation save work, and never change a token."""

from contextlib import suppress

import numpy as np
import pytest

from jmodels_cli import Model
from jmodels_cli.engine.program import Program
from jmodels_cli.generation import prompt_cache
from jmodels_cli.generation.drafters import PromptLookup
from jmodels_cli.generation.scheduler import Scheduler
from tiny import PROMPT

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


def test_old_entries_give_way(model, monkeypatch):
    monkeypatch.setattr(prompt_cache, "MOST_OLD_BYTES", 0)
    cached_tokens(model, PROMPT)
    cached_tokens(model, PROMPT[::-1])
    assert cached_tokens(model, PROMPT) == 0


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


@pytest.mark.parametrize("sampling", [{}, {"temp": 1, "top_p": 0.9, "repeat_penalty": 1.1}])
def test_drafts_that_are_right_in_part(model, monkeypatch, sampling):
    options, random = {"max_tokens": 200, "seed": 1, **sampling}, np.random.default_rng(0)
    expected = answer(model, PROMPT, **options, **PLAIN)

    def propose(self, tokens, most):
        draft = (PROMPT + expected.token_ids)[len(tokens) :][: min(most, random.integers(20))]
        return [token if random.random() < 0.9 else 5 for token in draft]

    monkeypatch.setattr(PromptLookup, "propose", propose)
    result = answer(model, PROMPT, **options)
    assert result.logprobs == expected.logprobs and 0.2 < result.acceptance_rate < 1

    stream = model.generate(PROMPT, **options, ignore_eos=True)
    [next(stream) for _ in range(10)]
    stream.close()
    assert cached_tokens(model, PROMPT + stream.result().token_ids + [6]) >= len(PROMPT)


def test_a_model_that_repeats_itself_is_drafted_from_its_own_text(tiny):
    with Model.load(tiny("gemma3")) as model:
        result, plain = (answer(model, [9] * 20, max_tokens=100, **o) for o in ({}, PLAIN))
    assert result.logprobs == plain.logprobs
    assert result.drafted_tokens > 0 and result.acceptance_rate > 0
    assert (plain.drafted_tokens, plain.acceptance_rate) == (0, None)


def test_drafts_grow_with_the_match_and_back_off_after_a_miss():
    history = list(range(100)) + list(range(4))
    drafter = PromptLookup()
    assert drafter.propose(history, 99) == []
    history.append(4)
    assert drafter.propose(history, 99) == [5, 6, 7] and drafter.propose(history, 2) == [5, 6]
    drafter.record(3, 0)
    assert drafter.propose(history, 99) == []
    history += range(5, 40)
    assert drafter.propose(history, 99) == list(range(40, 71))
