"""Runs of the sketch change no token, and are made only where they pay."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from jmodels_cli import Model
from jmodels_cli.engine import sketch
from jmodels_cli.engine.memory import MemoryAccount
from jmodels_cli.engine.program import Program
from jmodels_cli.generation import scheduler, sketching
from jmodels_cli.generation.drafters import PromptLookup
from jmodels_cli.generation.sketching import Sketcher, SketchRecords
from support import force_sketch, invoke
from tiny import PROMPT

PLAIN = {"speculate": False, "prompt_cache": False}
SAMPLERS = {
    "greedy": {},
    "top-k": {"temp": 0.7, "top_k": 40, "seed": 1},
    "penalties": {"temp": 1, "top_p": 0.9, "repeat_penalty": 1.3, "seed": 2},
    "bias": {"presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {9: 2, 200: -1}},
}
KINDS = ["llama", "gemma3", "qwen35", "lfm2"]  # attention, windows, and two recurrent models


def answer(model, prompt=PROMPT, **options):
    """Log-probabilities show a change in any logit's last bit."""
    defaults = {"max_tokens": 100, "ignore_eos": True, "logprobs": 1}
    return model.generate(prompt, **defaults | options).result()


@pytest.fixture
def no_lookup(monkeypatch):
    monkeypatch.setattr(PromptLookup, "guesses", lambda *_: iter(()))


@pytest.fixture
def head_reads(monkeypatch):
    """Records the rows of each pass that reads the real head."""
    seen, run = [], Program.run

    def recorded(*arguments, **options):
        outputs = run(*arguments, **options)
        seen.extend([len(outputs["logits"])] if "logits" in outputs else [])
        return outputs

    monkeypatch.setattr(Program, "run", recorded)
    return seen


@pytest.mark.parametrize(("name", "sampler"), [*zip(KINDS, SAMPLERS, strict=True)])
def test_a_whole_shortlist_never_misses(tiny, monkeypatch, no_lookup, head_reads, name, sampler):
    """So the guess applies the sampler's penalties, and draws its random numbers."""
    force_sketch(monkeypatch)
    with Model.load(tiny(name)) as model:
        expected = answer(model, **SAMPLERS[sampler], **PLAIN)
        head_reads.clear()
        result = answer(model, **SAMPLERS[sampler])
    assert result.logprobs == expected.logprobs
    assert result.sketched_tokens > 70 and result.sketch_acceptance_rate == 1
    assert head_reads.count(6) == 15 and not result.drafted_tokens
    assert (expected.sketched_tokens, expected.sketch_acceptance_rate) == (0, None)


@pytest.mark.parametrize("sampler", ["greedy", "penalties"])
@pytest.mark.parametrize("name", KINDS)
def test_a_miss_rewinds(tiny, monkeypatch, name, sampler):
    def spoiled(*arguments):
        return (pick(*arguments) + (next(picks) % 7 == 0)) % 300

    pick, picks, options = Sketcher._pick, count(), SAMPLERS[sampler]
    monkeypatch.setattr(Sketcher, "_pick", spoiled)
    monkeypatch.setattr(sketching, "FIRST_PROBES", 2)
    force_sketch(monkeypatch, 16)
    with Model.load(tiny(name)) as model:
        prompt = PROMPT[:240]  # The reply crosses a page, and its window leaves one.
        result = answer(model, prompt, **options)
        assert result.logprobs == answer(model, prompt, **options, **PLAIN).logprobs
        assert 0 < result.sketch_acceptance_rate < 1

        # A stream that is closed in the middle of a run leaves the cache no guess.
        stream = model.generate(prompt, **options, ignore_eos=True)
        [next(stream) for _ in range(10)]
        stream.close()
        longer = [*prompt, *stream.result().token_ids, 6]
        going_on = answer(model, longer, max_tokens=5)
        assert going_on.cached_tokens >= len(longer) - 2
        assert going_on.logprobs == answer(model, longer, max_tokens=5, **PLAIN).logprobs


def test_guesses_follow_a_grammar(tiny, monkeypatch, no_lookup):
    force_sketch(monkeypatch, panels=6)
    digits = {"type": "string", "pattern": "^[0-9]{60}$"}
    schema = {"type": "object", "properties": {"number": digits}, "required": ["number"]}
    schema["additionalProperties"] = False
    options = {"json_schema": schema, "logprobs": 1, "temp": 1, "seed": 1}
    with Model.load(tiny()) as model:
        fast, plain = (model.chat("hi", speculate=on, **options).result() for on in (True, False))
    assert fast.logprobs == plain.logprobs and len(json.loads(fast.text)["number"]) == 60
    assert fast.sketched_tokens > 20 and fast.sketch_acceptance_rate > 0.9


def test_a_run_ends_at_the_end_of_the_turn(tiny, monkeypatch, no_lookup):
    force_sketch(monkeypatch, 16)
    with Model.load(tiny()) as model:
        end = min(model._loaded.tokenizer.vocabulary.ends)
        answer(model, max_tokens=20)
        for seed in range(6):
            options = {"temp": 1, "seed": seed, "logit_bias": {end: 3}, "ignore_eos": False}
            result = answer(model, **options)
            assert result.logprobs == answer(model, **options, **PLAIN).logprobs
            assert result.finish_reason == "stop" and result.sketch_acceptance_rate in (None, 1)


def test_the_sketch_gives_way_to_a_lookup(tiny, monkeypatch, costs):
    force_sketch(monkeypatch, 16)
    monkeypatch.setattr(sketching, "FIRST_PROBES", 1)
    with Model.load(tiny()) as model:
        result = answer(model, [*[9] * 20, 5, 6], logit_bias={9: 100})
    assert result.token_ids == [9] * 100
    assert 0 < result.sketched_tokens < 8 and result.drafted_tokens > 80


@pytest.mark.parametrize(
    ("name", "draft"), [("llama", "llama"), ("qwen35-mtp", None), ("gemma4", "gemma4-assistant")]
)
def test_drafters_read_no_head(tiny, monkeypatch, costs, no_lookup, head_reads, name, draft):
    with Model.load(tiny(name), draft=draft and tiny(draft)) as model:
        expected = answer(model, PROMPT[:50])
    force_sketch(monkeypatch)
    with Model.load(tiny(name), draft=draft and tiny(draft)) as model:
        speculation = model._loaded.generator.speculation
        assert (speculation.model.sketch is speculation.sketching.sketch) == (draft is None)
        head_reads.clear()
        result = answer(model, PROMPT[:50])
    assert result.logprobs == expected.logprobs and result.drafted_tokens
    assert sum(head_reads) <= 100 + result.drafted_tokens + result.sketched_tokens
    assert name != "llama" or result.acceptance_rate == 1


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_requests_share_the_layers_of_their_runs(tiny, monkeypatch, no_lookup, name):
    force_sketch(monkeypatch, panels=4)
    monkeypatch.setattr(scheduler, "PATIENCE", 1e9)
    monkeypatch.setattr(scheduler, "LONGEST_WAIT_SECONDS", 30)
    start = threading.Barrier(3)

    def at_once(size, options):
        start.wait()
        return answer(model, PROMPT[:size], **options)

    sizes, options = (5, 20, 40), [{}, {}, {"max_tokens": 30, "speculate": False}]
    with Model.load(tiny(name)) as model, ThreadPoolExecutor(3) as threads:
        results = list(threads.map(at_once, sizes, options))
        for result, size in zip(results, sizes, strict=True):
            alone = answer(model, PROMPT[:size], max_tokens=len(result.token_ids), **PLAIN)
            assert result.logprobs == alone.logprobs
    assert all(result.sketched_tokens > 20 for result in results[:2])


def test_no_sketch_is_made_for_a_short_reply_or_without_memory(tiny, monkeypatch, no_lookup):
    force_sketch(monkeypatch)
    with Model.load(tiny()) as model:
        footprint = model._loaded.generator.speculation.sketching.sketch.footprint
        assert not answer(model, max_tokens=8).sketched_tokens and not footprint().size
        with monkeypatch.context() as patch:
            patch.setattr(MemoryAccount, "has_spare", lambda *_: False)
            assert not answer(model).sketched_tokens and not footprint().size
        assert answer(model).sketched_tokens and footprint().size


def test_a_slow_run_is_cut_short(tiny, monkeypatch, no_lookup):
    """Each reading of the clock takes 20 ms here."""
    force_sketch(monkeypatch, 16)
    monkeypatch.setattr(sketching, "LONGEST_HOLD_SECONDS", 0.3)
    ticks, lengths, draft = count(), [], Sketcher.draft

    def timed(*arguments):
        start = next(ticks)
        result = draft(*arguments)
        lengths.append((len(result.guesses), (next(ticks) - start) * 0.02))
        return result

    monkeypatch.setattr(sketching, "perf_counter", lambda: next(ticks) * 0.02)
    monkeypatch.setattr(Sketcher, "draft", timed)
    with Model.load(tiny()) as model:
        answer(model)
    guesses, seconds = map(max, zip(*lengths, strict=True))
    assert guesses >= 2 and seconds < 0.4


@pytest.mark.parametrize(
    ("layers", "head", "hit_rate", "crowd", "lengths"),
    [
        (0.004, 0.008, 0.99, 1, range(8, 17)),
        (0.004, 0.008, 0.8, 1, range(2, 5)),
        (0.004, 0.008, 0.3, 1, [1]),
        (0.004, 0.008, 0.99, 3, [1]),
        (0.040, 0.020, 0.99, 1, range(4, 7)),
        (0.200, 0.100, 0.99, 1, [1]),
        (0.020, 0.001, 0.99, 1, [1]),
    ],
    ids=["a large head", "misses", "many misses", "a crowd", "slow", "too slow", "a small head"],
)
def test_runs_are_as_long_as_pays(layers, head, hit_rate, crowd, lengths):
    shared = SketchRecords(None)
    shared.layer_seconds.append(layers)
    shared.head_costs.observe(1, head)
    record = shared.greedy
    record.tries, record.hits = 100, 100 * hit_rate
    assert shared.best_run(record, 0.25, sketch.MOST_ROWS, crowd).length in lengths


def test_run_reports_the_sketch_apart_from_drafts(tiny, monkeypatch, no_lookup):
    force_sketch(monkeypatch)
    arguments = "run", tiny(), "hi", "-n", 40, "--ignore-eos"
    assert "100% of 25 sketched confirmed" in invoke(*arguments).stderr
    assert "sketched" not in invoke(*arguments, "--no-speculate").stderr
