"""No drafter changes a token, and the controller drafts where it pays."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.engine.memory import MemoryAccount
from jmodels_cli.engine.program import Program
from jmodels_cli.errors import OutOfMemoryError
from jmodels_cli.generation import drafters, scheduler
from jmodels_cli.generation.drafters import ModelDrafter, PromptLookup
from jmodels_cli.generation.pass_costs import PassCosts
from random_model import as_type, write_model
from support import assert_refused, invoke
from tiny import DRAFTING, PROMPT, TINY

PLAIN = {"speculate": False, "prompt_cache": False}
SAMPLED = {"temp": 1, "top_p": 0.9, "repeat_penalty": 1.1, "seed": 1}
KINDS = ["llama", "gemma3", "qwen35", "lfm2"]  # attention, windows, and two recurrent models
HEADS = [("qwen35-mtp", None), ("qwen35moe", None), ("gemma4", "gemma4-assistant")]
HI = [{"role": "user", "content": "hi"}]


def answer(model, prompt=PROMPT, **options):
    """Log-probabilities show a change in any logit's last bit."""
    defaults = {"max_tokens": 100, "ignore_eos": True, "logprobs": 1}
    return model.generate(prompt, **defaults | options).result()


@pytest.fixture
def passes(monkeypatch):
    """Records each pass's program, and the length of each of its segments."""
    seen, run = [], Program.run

    def recorded(program, segments, *arguments, **options):
        seen.append((program, [len(segment.tokens) for segment in segments]))
        return run(program, segments, *arguments, **options)

    monkeypatch.setattr(Program, "run", recorded)
    return seen


@pytest.fixture
def no_lookup(monkeypatch):
    monkeypatch.setattr(PromptLookup, "guesses", lambda *_: iter(()))


def knowing(monkeypatch, tokens, share):
    """Makes a draft model, which still runs, guess a share of the tokens right."""
    random = np.random.default_rng(0)

    def pick(_, logits, history):
        right = tokens[min(len(history), len(tokens) - 1)]
        return (right if random.random() < share else 5 + (right == 5)), 0.8

    monkeypatch.setattr(ModelDrafter, "_pick", pick)


@pytest.mark.parametrize("sampling", [pytest.param({}, marks=pytest.mark.slow), SAMPLED])
@pytest.mark.parametrize(("name", "draft"), [*((kind, kind) for kind in KINDS), *HEADS])
def test_drafts_that_are_right_in_part(
    tiny, monkeypatch, costs, no_lookup, passes, name, draft, sampling
):
    costs.row = 0.05
    with Model.load(tiny(name), draft=draft and tiny(draft), batch_size=100) as model:
        expected = answer(model, **sampling, **PLAIN)
        knowing(monkeypatch, PROMPT + expected.token_ids, 0.8)
        for cached in 0, len(PROMPT) - 1:
            passes.clear()
            result = answer(model, **sampling)
            assert result.logprobs == expected.logprobs and result.cached_tokens == cached
            assert 0.2 < result.acceptance_rate < 1
        # No token is run twice, even by a recurrent model.
        rows = sum(sizes[0] for program, sizes in passes if program is passes[0][0])
        assert rows == 100 + round(result.drafted_tokens * (1 - result.acceptance_rate))

        stream = model.generate(PROMPT, **sampling, ignore_eos=True)
        [next(stream) for _ in range(10)]
        stream.close()
        longer = [*PROMPT, *stream.result().token_ids, 6]
        going_on = answer(model, longer, max_tokens=5)
        assert going_on.cached_tokens >= len(longer) - 2
        assert going_on.logprobs == answer(model, longer, max_tokens=5, **PLAIN).logprobs


@pytest.mark.parametrize("sampling", [pytest.param({}, marks=pytest.mark.slow), SAMPLED])
@pytest.mark.parametrize("name", KINDS)
def test_a_model_that_drafts_for_itself_is_always_right(tiny, costs, no_lookup, name, sampling):
    """So the drafter's own cache is sound, and it draws the target's random numbers."""
    with Model.load(tiny(name), draft=tiny(name), batch_size=50) as model:
        result = answer(model, PROMPT[:120], max_tokens=180, **sampling)
    assert result.drafted_tokens > 150 and result.acceptance_rate == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen35"])
def test_a_drafter_forgets_its_wrong_guesses(tiny, monkeypatch, costs, no_lookup, name):
    def spoiled(drafter, logits, history):
        token, confidence = pick(drafter, logits, history)
        if history == tokens[: len(history)]:
            agreed.append(token == tokens[len(history)])
        return (token + 1) % 300 if len(history) % 5 == 0 else token, confidence

    pick, agreed = ModelDrafter._pick, []
    with Model.load(tiny(name), draft=tiny(name)) as model:
        tokens = PROMPT[:200] + answer(model, PROMPT[:200], **SAMPLED, **PLAIN).token_ids
        monkeypatch.setattr(ModelDrafter, "_pick", spoiled)
        assert answer(model, PROMPT[:200], **SAMPLED).acceptance_rate < 1
    assert len(agreed) > 70 and all(agreed)


@pytest.mark.parametrize(("name", "draft"), [("llama", "llama"), ("qwen35-mtp", None)])
def test_a_drafter_starts_again_past_its_context(tiny, monkeypatch, costs, no_lookup, name, draft):
    monkeypatch.setattr(drafters, "SMALL_MODEL_WINDOW", 10)
    monkeypatch.setattr(drafters, "HEAD_WINDOW", 10)
    costs.row, lengths, run = 0.01, [], drafters.DraftModel.run

    def recorded(model, sequence, tokens, *others):
        lengths.append(sequence.length + len(tokens))
        return run(model, sequence, tokens, *others)

    monkeypatch.setattr(drafters.DraftModel, "run", recorded)
    with Model.load(tiny(name), draft=draft and tiny(draft)) as model:
        expected = answer(model, **PLAIN)
        knowing(monkeypatch, PROMPT + expected.token_ids, 0.9)
        assert answer(model).logprobs == expected.logprobs
    assert lengths.count(10) > 2 and max(lengths) <= 40


@pytest.mark.slow
@pytest.mark.parametrize(("name", "draft"), [("llama", "llama"), ("lfm2", "lfm2"), *HEADS])
def test_requests_that_share_a_pass_draft_too(tiny, monkeypatch, costs, passes, name, draft):
    monkeypatch.setattr(scheduler, "PATIENCE", 1e9)
    monkeypatch.setattr(scheduler, "LONGEST_WAIT_SECONDS", 30)
    start, prompts = threading.Barrier(3), [PROMPT[:size] for size in (5, 20, 40)]

    def at_once(prompt):
        start.wait()
        return answer(model, prompt, max_tokens=30, **SAMPLED).logprobs

    with (
        Model.load(tiny(name), draft=draft and tiny(draft)) as model,
        ThreadPoolExecutor(3) as threads,
    ):
        expected = [answer(model, p, max_tokens=30, **SAMPLED, **PLAIN).logprobs for p in prompts]
        assert list(threads.map(at_once, prompts)) == expected
    assert any(len(sizes) > 1 and 1 < min(sizes) <= max(sizes) <= 16 for _, sizes in passes[-40:])


@pytest.mark.parametrize(("name", "draft"), [("llama", "llama"), *HEADS])
def test_drafters_change_nothing_under_a_schema(tiny, costs, name, draft):
    fields = {"name": {"type": "string", "maxLength": 12}, "age_in_years": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    options = {"json_schema": schema, "max_tokens": 60, "logprobs": 1, **SAMPLED}
    with Model.load(tiny(name), draft=draft and tiny(draft)) as model:
        fast, plain = (model.chat(HI, speculate=on, **options).result() for on in (True, False))
    assert fast.logprobs == plain.logprobs and fast.drafted_tokens


def test_tokens_that_a_schema_forces_need_no_pass_of_their_own(tiny, costs, passes):
    costs.row = 1  # No guess would be worth its row.
    with Model.load(tiny()) as model:
        result = model.chat(HI, json_schema={"const": "a rather long constant"}).result()
    assert len(result.token_ids) > 15 and result.acceptance_rate == 1
    assert len(passes) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "step", "share", "least", "most"),
    [(0.1, 0.1, 0.8, 1.5, 3), (0.1, 0.1, 0, 0.97, 1), (0.1, 1, 1, 0.9, 1), (1, 0.1, 0.8, 0.97, 1)],
    ids=["a good drafter", "a wrong one", "a slow one", "dear rows"],
)
def test_the_controller_drafts_only_where_it_pays(
    tiny, monkeypatch, costs, no_lookup, passes, row, step, share, least, most
):
    costs.row, costs.step = row, step
    with Model.load(tiny(), draft=tiny()) as model:
        knowing(monkeypatch, PROMPT + answer(model, max_tokens=300, **PLAIN).token_ids, share)
        target = passes[0][0]
        answer(model, max_tokens=1)
        passes.clear()
        answer(model, max_tokens=300)
    spent = sum(1 + row * (sizes[0] - 1) if p is target else step for p, sizes in passes)
    assert least < 300 / spent <= most


def test_a_drafter_that_was_given_up_is_taken_back(tiny, monkeypatch, costs, no_lookup):
    costs.row = costs.step = 0.15
    with Model.load(tiny(), draft=tiny()) as model:
        tokens = PROMPT + answer(model, max_tokens=200, **PLAIN).token_ids
        knowing(monkeypatch, tokens, 0)
        assert answer(model).drafted_tokens < 20
        knowing(monkeypatch, tokens, 1)
        assert answer(model, max_tokens=200).drafted_tokens > 60


@pytest.mark.parametrize("factors", [(1, 1.05, 1.1, 1.3), (1, 1.6, 2.6, 5)])
def test_pass_costs_are_learnt_through_noise_and_drift(factors):
    random, costs = np.random.default_rng(0), PassCosts()
    for step in range(150):
        index = random.integers(4)
        noise = random.lognormal(0, 0.1) * (10 if step % 37 == 36 else 1)
        costs.observe(1 << index, 0.002 * (1 + step / 100) * factors[index] * noise)
    seconds = np.array(costs.seconds(slice(9)))[[1, 2, 4, 8]]
    np.testing.assert_allclose(seconds / seconds[0], factors, rtol=0.12)
    assert seconds[0] == pytest.approx(0.005, rel=0.2)


def test_lookup_is_surer_of_a_longer_match():
    history, lookup = [*range(100), 0, 1], PromptLookup()
    assert not list(lookup.guesses(history))
    token, short = next(lookup.guesses([*history, 2]))
    assert token == 3
    token, long = next(lookup.guesses([*history, *range(2, 40)]))
    assert token == 40 and short < 0.5 and long > 0.9


def test_a_model_that_repeats_itself_is_drafted_from_its_own_text(tiny, costs):
    with Model.load(tiny("gemma3")) as model:
        result, plain = (answer(model, [9] * 20, **options) for options in ({}, PLAIN))
    assert result.logprobs == plain.logprobs
    assert result.drafted_tokens > 0 and result.acceptance_rate > 0
    assert (plain.drafted_tokens, plain.acceptance_rate) == (0, None)


@pytest.mark.parametrize(("name", "draft"), [("llama", "llama"), ("qwen35", None)])
def test_nothing_is_drafted_that_memory_cannot_spare(tiny, monkeypatch, costs, name, draft):
    monkeypatch.setattr(MemoryAccount, "has_spare", lambda *_: False)
    monkeypatch.setattr(PromptLookup, "guesses", lambda *_: iter([] if draft else [(5, 0.9)]))
    with Model.load(tiny(name), draft=draft and tiny(draft)) as model:
        assert answer(model, max_tokens=10).drafted_tokens == 0


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_draft_model_comes_back_after_a_lack_of_memory(tiny, monkeypatch, costs, no_lookup, name):
    def lacking(*arguments):
        steps.append(arguments)
        if len(steps) in (1, 2, 9):
            raise OutOfMemoryError("the system refused memory")
        return run(*arguments)

    steps, run = [], drafters.DraftModel.run
    monkeypatch.setattr(drafters.DraftModel, "run", lacking)
    with Model.load(tiny(name), draft=tiny(name)) as model:
        plain, first, second = (answer(model, [5, 6], **options) for options in (PLAIN, {}, {}))
    assert first.logprobs == second.logprobs == plain.logprobs
    assert min(first.drafted_tokens, second.drafted_tokens) > 50
    assert first.acceptance_rate > 0.9


def edited(path, shape, edit):
    return write_model(path, shape, as_type("Q8_0"), lambda _, tensors: edit(tensors))


def without(*starts):
    return lambda tensors: [tensors.pop(n) for n in list(tensors) if n.startswith(starts)]


def test_a_draft_block_may_be_in_a_file_of_its_own(tiny, tmp_path, monkeypatch, costs, no_lookup):
    def recorded(drafter, shortlist, history):
        guesses[-1].append(shortlist.logits.tobytes())
        return pick(drafter, shortlist, history)

    shape, guesses, pick = DRAFTING["qwen35-mtp"], [], ModelDrafter._pick
    stripped = edited(tmp_path / "stripped.gguf", shape, without("blk.4."))
    block = edited(tmp_path / "mtp-a.gguf", shape, without(*(f"blk.{n}." for n in range(4))))
    monkeypatch.setattr(ModelDrafter, "_pick", recorded)
    for path, draft in (tiny("qwen35-mtp"), None), (stripped, block), (stripped, None):
        guesses.append([])
        with Model.load(path, draft=draft) as model:
            answer(model, max_tokens=5)
    assert guesses[0] == guesses[1] != guesses[2] == []
    assert_refused(invoke("run", block, "hi"), "--draft")


@pytest.mark.parametrize(
    ("damage", "notice"),
    [
        (without("blk.4.attn_k.weight"), "lacks the tensor blk.4.attn_k"),
        (lambda tensors: tensors["blk.4.nextn.enorm.weight"].fill(3e38), "not finite"),
    ],
)
def test_a_model_runs_without_a_draft_block_that_is_damaged(tiny, tmp_path, costs, damage, notice):
    path = edited(tmp_path / "damaged.gguf", DRAFTING["qwen35-mtp"], damage)
    done, sound = (invoke("run", p, "hi", "-n", 9, "--json") for p in (path, tiny("qwen35-mtp")))
    assert json.loads(done.stdout)["token_ids"] == json.loads(sound.stdout)["token_ids"]
    assert done.stderr.count(notice) == 1


@pytest.mark.parametrize("change", [-2, 2])
def test_vocabularies_may_differ_in_their_last_few_tokens(tiny, tmp_path, costs, change):
    shape = replace(TINY["llama"], vocabulary=TINY["llama"].vocabulary + change)
    draft = write_model(tmp_path / "draft.gguf", shape, as_type("Q8_0"))
    options = {"max_tokens": 20, "logit_bias": {330: 3}, **SAMPLED}
    with Model.load(tiny(), draft=draft) as model:
        result, plain = (answer(model, [330, 5, 329], **options | how) for how in ({}, PLAIN))
    assert result.logprobs == plain.logprobs and result.drafted_tokens


@pytest.mark.parametrize(
    ("name", "draft", "cause"),
    [
        ("llama", "qwen2", "vocabulary differs"),
        ("llama", "gemma4-assistant", "for a gemma4 model, and this one is llama"),
        ("llama", None, "does not exist"),
    ],
)
def test_a_drafter_that_does_not_fit_is_one_line(tiny, name, draft, cause):
    arguments = "run", tiny(name), "hi", "-n", 2, "--draft", tiny(draft) if draft else "absent.gguf"
    assert_refused(invoke(*arguments), cause)
    assert invoke(*arguments, "--no-speculate").returncode == 0


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"embedding_length_out": 96}, "width 96"),
        ({"attention.key_length_swa": 64}, "shares its cache"),
        ({"nextn_predict_layers": None}, "nextn_predict_layers"),
    ],
)
def test_an_assistant_of_another_model_is_refused(tiny, tmp_path, keys, cause):
    shape = DRAFTING["gemma4-assistant"]
    draft = write_model(tmp_path / "a.gguf", replace(shape, keys=shape.keys | keys), as_type("F32"))
    with pytest.raises(JModelsError, match=cause):
        Model.load(tiny("gemma4"), draft=draft)


def test_batch_takes_a_drafter(tiny, tmp_path, costs, passes):
    body = {"prompt": "rain", "max_tokens": 20, "seed": 1, "ignore_eos": True}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    (source := tmp_path / "in.jsonl").write_text(json.dumps(line))
    texts, programs = set(), []
    for name, options in ("on", ["--draft", tiny()]), ("off", ["--no-speculate"]):
        passes.clear()
        assert not invoke("batch", tiny(), source, "--output", tmp_path / name, *options).returncode
        row = json.loads((tmp_path / name).read_text())
        texts.add(row["response"]["body"]["choices"][0]["text"])
        programs.append(len({program for program, _ in passes}))
    assert len(texts) == 1 and programs == [2, 1]
