"""Ollama's API, through its own Python client."""

import json
import math

import numpy as np
import ollama
import pytest

from clients import ollama_client
from jmodels_cli import Model
from jmodels_cli.errors import JModelsError
from jmodels_cli.files import stand_ins
from jmodels_cli.serving.config import seconds_of
from scripted import USER_DEFINED, model_with
from serving import serving
from support import assert_same_bits, eventually
from tiny_seeing import drawn, saved, write_seeing

LLAMA, BERT, AGENT = "llama-Q8_0.gguf", "bert-Q8_0.gguf", "agent.gguf"
HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "num_predict": 6}
CALL = ["<tool_call>", "\n<function=weather>\n<parameter=days>\n2\n</parameter>\n</function>\n"]
SCRIPTS = {
    "<|call|>": ["<think>", "Look", " it up.", "\n</think>\n\n", *CALL, "</tool_call>"],
    "<|answer|>": ["<think> ", "Known.", "</think>", "Take", " a coat."],
}


def weather(days: int) -> str:
    """Gives a forecast."""


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return write_seeing(tmp_path_factory.mktemp("seeing"), "gemma4")


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    template = stand_ins.for_signs("<|im_start|> <tool_call> <think>", "qwen35", "")
    template += "</think>{{ '<|answer|>' if messages[-1].name == 'weather' else '<|call|>' }}"
    marks = dict.fromkeys(["<tool_call>", "</tool_call>", "</think>"], USER_DEFINED)
    path = tmp_path_factory.mktemp("agent") / AGENT
    return model_with(path, template, marks, SCRIPTS, {"llama.context_length": 4096})


@pytest.fixture(scope="module")
def server(tiny, agent, seeing):
    with serving(tiny(), tiny("bert"), agent, seeing, "-c", 1000) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return ollama_client(server)


@pytest.fixture(scope="module")
def model(tiny):
    with Model.load(tiny(), ctx_size=1000) as loaded:
        yield loaded


def test_a_chat_whole_and_streamed(client, model):
    expected = model.chat(HI, max_tokens=6).result()
    whole = client.chat(LLAMA, HI, options=GREEDY, logprobs=True, top_logprobs=2)
    *pieces, last = client.chat(f"{LLAMA}:latest", HI, options=GREEDY, stream=True)
    assert whole.message.content == "".join(p.message.content for p in pieces) == expected.text
    assert [len(entry.top_logprobs) for entry in whole.logprobs] == [2] * 6
    assert not any(piece.done for piece in pieces)
    for ending in whole, last:
        assert (ending.done, ending.done_reason, ending.model) == (True, "length", LLAMA)
        assert (ending.prompt_eval_count, ending.eval_count) == (expected.prompt_tokens, 6)
        assert ending.total_duration > ending.load_duration + ending.prompt_eval_duration > 0


def test_sampling_has_ollamas_defaults(client, model):
    def said(**options):
        return client.chat(LLAMA, HI, options={"num_predict": 30, **options}).message.content

    usual = {"temp": 0.8, "top_k": 40, "top_p": 0.9, "seed": 3, "max_tokens": 30}
    assert said(seed=3, num_gpu=0, num_thread=9) == model.chat(HI, **usual).result().text
    changes = {"top_k": 5, "min_p": 0.1, "repeat_penalty": 1.5, "presence_penalty": 1}
    assert said(seed=3, **changes) == model.chat(HI, **usual | changes).result().text
    assert said(seed=-1) != said(seed=-1)


def test_generate(client, model):
    def said(*arguments, **fields):
        return client.generate(LLAMA, *arguments, options=GREEDY, **fields)

    system = [{"role": "system", "content": "S"}]
    assert said("Hi", system="S").response == model.chat(system + HI, max_tokens=6).result().text
    raw = "<|im_start|>user"
    expected = model.generate(raw, parse_special=True, max_tokens=6).result()
    assert (said(raw, raw=True).response, said(raw, raw=True).context) == (expected.text, None)
    first = said("Hi")
    second = said("Hi", context=first.context)
    assert second.context[: len(first.context)] == first.context
    assert second.response == model.generate(second.context[:-6], max_tokens=6).result().text


def test_format(client):
    schema = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
    reply = client.chat(LLAMA, HI, format=schema | {"additionalProperties": False})
    assert json.loads(reply.message.content) == {"a": 1}
    assert client.generate(LLAMA, "Hi", format="json", options=GREEDY).response.startswith("{")


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_a_tool(client, stream):
    def ask(messages):
        reply = client.chat(AGENT, messages, tools=[weather], think=True, stream=stream)
        parts = [chunk.message for chunk in (reply if stream else [reply])]
        thinking = "".join(part.thinking or "" for part in parts).strip()
        calls = [call for part in parts for call in part.tool_calls or ()]
        return thinking, "".join(part.content for part in parts), calls

    thinking, text, [call] = ask(HI)
    assert (thinking, text, call.function.arguments) == ("Look it up.", "", {"days": 2})
    history = [
        *HI,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "Rain"},
    ]
    assert ask(history) == ("Known.", "Take a coat.", [])


def test_pictures(client, seeing):
    image = drawn()
    with Model.load(seeing) as model:
        expected = model.chat("what", images=[image], max_tokens=6).result().text
    asked = [{"role": "user", "content": "what", "images": [saved(image)]}]
    assert client.chat(seeing.name, asked, options=GREEDY).message.content == expected
    reply = client.generate(seeing.name, "what", images=[saved(image)], options=GREEDY)
    assert reply.response == expected
    with pytest.raises(ollama.ResponseError, match="cannot see"):
        client.chat(LLAMA, asked)
    assert client.chat(LLAMA, [*asked, {"role": "assistant"}, *HI], options=GREEDY).done


def test_a_long_chat_loses_whole_old_turns(server, client, model):
    system = [{"role": "system", "content": "S"}]
    turns = [
        [{"role": "user", "content": f"{n}" * 150}, {"role": "assistant", "content": "a"}]
        for n in range(9)
    ]

    def last(count):
        return [*system, *(m for turn in turns[9 - count :] for m in turn), *HI]

    for size in model.ctx_size, 500:
        kept = max(n for n in range(10) if model.count_tokens(last(n)) <= size - 6)
        reply = client.chat(LLAMA, last(9), options=GREEDY | {"num_ctx": size})
        assert reply.message.content == model.chat(last(kept), max_tokens=6).result().text
        note = f"dropped {9 - kept} of 10 turns to fit {size} tokens"
        eventually(lambda: any(note in line and LLAMA in line for line in server.lines))  # noqa: B023
    long = [{"role": "user", "content": "1" * 1200}]
    for route, body in [
        ("chat", {"messages": last(9), "truncate": False}),
        ("chat", {"messages": [*last(2), *long]}),
        ("generate", {"prompt": "1" * 1200}),
    ]:
        status, response = server.ask(f"/api/{route}", body | {"model": LLAMA})
        assert status == 400 and str(model.ctx_size) in response["error"]


def test_progress_through_a_prompt(agent):
    messages = [{"role": "user", "content": "1" * 4000}]
    body = {"model": AGENT, "messages": messages, "return_progress": True}
    with serving(agent, "-b", 1, "-t", 1, PROMPT_PROGRESS_SECONDS=0.01) as slow:
        response = slow.send("/api/chat", body).getresponse()
        chunks = list(map(json.loads, response))
    assert response.headers["content-type"] == "application/x-ndjson"
    counts = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert counts and counts == sorted(counts, key=lambda count: count["processed"])
    assert 0 < counts[-1]["processed"] <= counts[-1]["total"] == chunks[-1]["prompt_eval_count"]


def test_embeddings(server, client, tiny):
    texts = ["the rain", "1" * 400]
    with Model.load(tiny("bert")) as model:
        expected = model.embed(texts, truncate=True)
    assert_same_bits(np.array(client.embed(BERT, texts).embeddings, np.float32), expected)
    eventually(lambda: any("cut 1 of 2 texts" in line for line in server.lines))
    assert_same_bits(np.array(client.embeddings(BERT, texts[0]).embedding, np.float32), expected[0])
    [short] = client.embed(BERT, texts[0], dimensions=8).embeddings
    assert (len(short), np.linalg.norm(short)) == (8, pytest.approx(1))
    assert client.embed(BERT, []).embeddings == client.embeddings(BERT, "").embedding == []
    with pytest.raises(ollama.ResponseError, match=r"input\[1\] has 403 tokens"):
        client.embed(BERT, texts, truncate=False)


def test_descriptions(server, client, seeing, tiny):
    rows = {row.model: row for row in client.list().models}
    assert list(rows) == [LLAMA, BERT, AGENT, seeing.name]
    assert (rows[LLAMA].size, rows[LLAMA].details.family) == (tiny().stat().st_size, "llama")
    abilities = {name: set(client.show(name).capabilities) for name in rows}
    assert (abilities[LLAMA], abilities[BERT]) == ({"completion", "tools"}, {"embedding"})
    assert "thinking" in abilities[AGENT] and "vision" in abilities[seeing.name]
    assert client.show(LLAMA).modelinfo["llama.context_length"] == 1000
    for route, body in ("tags", None), ("ps", None), ("show", {"name": LLAMA}):
        assert str(tiny().parent) not in json.dumps(server.ask(f"/api/{route}", body)[1])


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("chat", {"model": "other.gguf"}, 404, "no such model"),
        ("chat", {"options": {"mirostat": 2}}, 400, "options.mirostat is not supported"),
        ("chat", {"options": {"typical_p": 0.7}}, 400, "options.typical_p"),
        ("chat", {"options": {"temprature": 1}}, 400, "options.temprature"),
        ("chat", {"think": True}, 400, "does not support thinking"),
        ("chat", {"format": "yaml"}, 400, "format must be"),
        ("chat", {"format": {"type": "cat"}}, 400, "in format"),
        ("chat", {"keep_alive": "soon"}, 400, "keep_alive must be"),
        ("chat", {"messages": [{"role": "cat"}]}, 400, "messages[0].role"),
        ("chat", {"messages": [{"role": "user", "images": "a"}]}, 400, "images must be a list"),
        ("generate", {"template": "{{ .Prompt }}"}, 400, "template is not supported"),
        ("generate", {"context": [-1]}, 400, "context cannot be used"),
        ("generate", {"suffix": "a"}, 400, "filling in the middle"),
        ("embed", {"input": "a"}, 400, "generates text"),
        ("pull", {}, 403, "jmodels pull"),
        ("create", {}, 403, "--config"),
        ("other", {}, 404, "Not Found"),
    ],
)
def test_refusals(server, route, body, status, words):
    usual = {"chat": {"messages": HI}, "generate": {"prompt": "a"}}.get(route, {})
    found, response = server.ask(f"/api/{route}", {"model": LLAMA} | usual | body)
    assert found == status and words in response["error"]


def test_durations():
    given = {"5m": 300, "1h30m": 5400, "1.5s": 1.5, "250ms": 0.25, "0": 0, "20": 20, 7: 7}
    given |= dict.fromkeys([-1, "-1", "-1m"], math.inf)
    assert {duration: seconds_of(duration) for duration in given} == given
    for bad in "", "m", "5d", "1 m", True, [], math.nan:
        with pytest.raises(JModelsError, match="keep_alive"):
            seconds_of(bad)
