"""The public Python API."""

import asyncio
import dataclasses
import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pydantic
import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.engine.native import KERNELS
from jmodels_cli.generation.sampling import Sampler
from random_model import CHAT_TEMPLATE, as_type, write_model
from support import python_examples
from tiny import TINY

LONG = {"max_tokens": 40, "ignore_eos": True, "temp": 1.0, "seed": 3}


@pytest.fixture(scope="module")
def model(tiny):
    with Model.load(tiny("gemma3"), threads=2, ctx_size=100) as model:
        yield model


def test_greedy_generation_follows_the_logits(model):
    prompt = model.tokenize("the")
    result = model.generate(prompt, max_tokens=12, ignore_eos=True).result()
    best = model.logits(prompt + result.token_ids).argmax(axis=1)
    assert result.token_ids == best[len(prompt) - 1 : -1].tolist()
    assert (result.finish_reason, result.prompt_tokens, result.seed) == (
        "length",
        len(prompt),
        None,
    )
    assert result.text_sha256 == hashlib.sha256(result.text.encode()).hexdigest()
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.text = ""


def test_pieces_join_to_the_result(model):
    stream = model.generate("the", **LONG)
    assert "".join(stream) == stream.result().text == model.generate("the", **LONG).result().text


def test_a_seed_gives_the_same_tokens_everywhere(tiny, model):
    drawn = model.generate("the", **LONG | {"seed": None}).result()
    for isa in KERNELS:
        with Model.load(tiny("gemma3"), isa=isa, threads=3, batch_size=2) as other:
            assert (
                other.generate("the", **LONG | {"seed": drawn.seed}).result().token_ids
                == drawn.token_ids
            )
    assert (
        model.generate("the", **LONG | {"seed": drawn.seed + 1}).result().token_ids
        != drawn.token_ids
    )


def test_a_stop_string_ends_the_text(model):
    text = model.generate("the", **LONG).result().text
    result = model.generate("the", stop=["never", text[20:23]], **LONG).result()
    assert (result.text, result.finish_reason) == (text[: text.index(text[20:23])], "stop")


def test_an_undeclared_end_of_turn_stops_and_is_not_printed(tmp_path):
    def always_end_the_turn(keys, tensors):
        tensors["output.bias"] = np.eye(331, dtype="f")[4] * 100  # <|im_end|>; EOS is </s>

    with Model.load(
        write_model(tmp_path / "m", TINY["llama3"], as_type("F16"), always_end_the_turn)
    ) as model:
        result = model.chat([{"role": "user", "content": "Hi"}]).result()
    assert (result.text, result.token_ids, result.finish_reason) == ("", [], "stop")
    assert result.decode_tokens_per_s is None


def test_a_full_context_finishes_with_length(model):
    result = model.generate([5] * 97, ignore_eos=True).result()
    assert (len(result.token_ids), result.finish_reason) == (3, "length")


def test_closing_a_stream_keeps_what_there_was(model):
    stream = model.generate("the", **LONG)
    first = next(stream)
    stream.close()
    assert (list(stream), stream.result().text) == ([], first)
    assert stream.result().finish_reason == "abort"


@pytest.mark.parametrize("pieces", [0, 2])
@pytest.mark.parametrize("end", ["abort", "close"])
def test_a_stream_that_is_ended_early_says_so(model, end, pieces):
    stream = model.generate("the", **LONG)
    [next(stream) for _ in range(pieces)]
    getattr(stream, end)()
    assert stream.result().finish_reason == "abort"


@pytest.mark.parametrize("end", ["abort", "close"])
def test_another_thread_may_end_a_stream_that_is_being_read(model, monkeypatch, end):
    def pick(*arguments):
        reading.set()
        time.sleep(0.05)
        return original(*arguments)

    original, reading, stream = Sampler.pick, threading.Event(), model.generate("the", **LONG)
    monkeypatch.setattr(Sampler, "pick", pick)
    with ThreadPoolExecutor(1) as thread:
        text = thread.submit("".join, stream)
        reading.wait()
        getattr(stream, end)()
    assert (text.result(), stream.result().finish_reason) == (stream.result().text, "abort")


def test_ending_a_finished_stream_changes_nothing(model):
    with model.generate("the", **LONG) as stream:
        list(stream)
        stream.abort()
    assert stream.result().finish_reason == "length"


def test_threads_that_share_a_model_get_their_own_answers(model):
    def answer(seed):
        return model.generate([seed + 5] * 20, **LONG | {"seed": seed}).result().token_ids

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(answer, range(8))) == list(map(answer, range(8)))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: m.generate([5] * 101), "101 tokens.* 100"),
        (lambda m: m.generate([]), "empty"),
        (lambda m: m.generate([331]), "not a token id"),
        (lambda m: m.generate(None), "list of integers"),
        (lambda m: m.generate("a", temp=float("nan")), "temp"),
        (lambda m: m.generate("a", max_tokens=-1), "max_tokens"),
        (lambda m: m.generate("a", temperature=1), "unknown option"),
        (lambda m: m.generate("a", stop=[""]), "empty"),
        (lambda m: m.logits([1.5]), "not a token id"),
        (lambda m: m.logits([1], rows=[1]), "row"),
        (lambda m: m.tokenize(b"a"), "string"),
    ],
)
def test_misuse_is_a_jmodels_error(model, misuse, message):
    with pytest.raises(JModelsError, match=message):
        misuse(model)


@pytest.mark.parametrize(
    "option", [{"threads": 0}, {"batch_size": 1.5}, {"ctx_size": -1}, {"policy": "x"}]
)
def test_bad_load_options(tiny, option):
    with pytest.raises(JModelsError, match=next(iter(option))):
        Model.load(tiny(), **option)


def test_a_closed_model_says_so(tiny):
    model = Model.load(tiny())
    stream = model.generate("the")
    model.close()
    model.close()
    for use in lambda: model.logits([1]), stream.result:
        with pytest.raises(JModelsError, match="closed"):
            use()


def test_listed_tokens_are_suppressed_or_end_the_turn(tiny, tmp_path):
    def tokens(keys):
        path = write_model(
            tmp_path / "m", TINY["llama"], as_type("Q8_0"), lambda k, _: k.update(keys)
        )
        with Model.load(path) as model:
            return model.generate("the", max_tokens=3).result().token_ids

    first = tokens({})[0]
    assert first not in tokens({"tokenizer.ggml.suppress_tokens": [first, 1 << 30]})
    assert tokens({"tokenizer.ggml.eos_token_ids": [2, first]}) == []


def test_log_probabilities_are_the_models_own(model):
    result = model.generate([5, 6], logprobs=3, top_k=9, **LONG).result()
    rows = model.logits([5, 6, *result.token_ids])[1:-1].astype(np.float64)
    rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
    for token, row, entry in zip(result.token_ids, rows, result.logprobs, strict=True):
        found = [(item["token_id"], item["logprob"]) for item in (entry, *entry["top_logprobs"])]
        assert found == [
            (t, pytest.approx(row[t], abs=1e-5)) for t in (token, *np.argsort(-row)[:3])
        ]


def test_a_tool_call_comes_back_parsed_and_can_be_answered(tmp_path, monkeypatch):
    def add_tools(keys, tensors):
        keys["tokenizer.chat_template"] = "{{ tools | tojson }}<tool_call>" + CHAT_TEMPLATE
        keys["tokenizer.ggml.tokens"][-2:] = "<tool_call>", "</tool_call>"
        keys["tokenizer.ggml.token_type"][-2:] = 3, 3

    tools = [{"type": "function", "function": {"name": "f"}}]
    messages = [{"role": "user", "content": "Hi"}]
    with Model.load(
        write_model(tmp_path / "m", TINY["llama3"], as_type("F16"), add_tools)
    ) as model:
        text = 'Ok.<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call><|im_end|>'
        script = iter(model.tokenize(f"{text * 2}Done.<|im_end|>", special=True)[1:])
        monkeypatch.setattr(Sampler, "pick", lambda *_: next(script))
        exec(python_examples()[-1], example := {})
        assert (
            example["answer_with_tools"](model, messages, tools, {"f": lambda a: a + 1}) == "Done."
        )
    _, first, answer, second, _, _ = messages
    [call] = first["tool_calls"]
    assert (first["content"], call["function"]) == ("Ok.", {"name": "f", "arguments": {"a": 1}})
    assert answer["content"] == "2" and second["tool_calls"][0]["id"] != call["id"]


def test_a_huge_prompt_is_refused_before_all_of_it_is_counted(tiny):
    text = "a" * 200_000
    with Model.load(tiny(), ctx_size=100) as model:
        with pytest.raises(JModelsError, match=r"more than \d+ tokens.* 100$"):
            model.generate(text)
        with pytest.raises(JModelsError, match=r"more than \d+ tokens.* 100$"):
            model.chat([{"role": "user", "content": text}])
        for ask in model.generate, model.logits:
            with pytest.raises(JModelsError, match=r"has 2000000 tokens.* 100$"):
                ask([None] * 2_000_000)


def test_a_plain_string_is_a_users_message_and_can_be_counted(model):
    result = model.chat("hi", **LONG).result()
    assert result.text == model.chat([{"role": "user", "content": "hi"}], **LONG).result().text
    assert model.count_tokens("hi") == result.prompt_tokens
    assert model.count_tokens("rain " * 200) > model.ctx_size == 100


def test_many_prompts_give_what_each_would_alone(model):
    prompts = ["the " * n for n in (9, 1, 5, 1, 3)]
    for raw, alone in (False, model.chat), (True, model.generate):
        together = model.batch(iter(prompts), raw=raw, parallel=3, **LONG)
        assert [r.text for r in together] == [alone(p, **LONG).result().text for p in prompts]
    assert model.batch([]) == []
    with pytest.raises(JModelsError, match=r"prompts\[1\]: .*100"):
        model.batch(["hi", "rain " * 200])
    with pytest.raises(JModelsError, match="must be a list"):
        model.batch("hi")


def test_streams_are_read_with_async_for(model):
    async def read(stream):
        return "".join([piece async for piece in stream])

    async def both():
        return await asyncio.gather(*(read(model.generate(p, **LONG)) for p in ("a", "the")))

    assert asyncio.run(both()) == [model.generate(p, **LONG).result().text for p in ("a", "the")]


def test_a_cancelled_task_aborts_its_stream(model):
    async def cancelled(stream):
        task = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancelled(stream := model.generate("the", **LONG)))
    assert stream.result().finish_reason == "abort"


def test_a_pydantic_class_is_a_schema(model):
    class Inner(pydantic.BaseModel):
        kind: Literal["a", "b"]

    class Outer(pydantic.BaseModel):
        inner: Inner
        done: bool

    for seed in range(5):
        text = model.chat("hi", json_schema=Outer, temp=1, seed=seed).result().text
        assert Outer.model_validate_json(text).inner.kind in "ab"
    with pytest.raises(JModelsError, match="Pydantic"):
        model.chat("hi", json_schema=int)


def test_an_unknown_option_names_the_near_one(tiny, model):
    for wrong, meant in ("temperature", "temp"), ("max_token", "max_tokens"):
        with pytest.raises(JModelsError, match=f"did you mean {meant}\\?"):
            model.chat("hi", **{wrong: 1})
    with pytest.raises(JModelsError, match="did you mean ctx_size"):
        Model.load(tiny(), n_ctx=10)
