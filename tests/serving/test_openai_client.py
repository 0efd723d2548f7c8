"""A real server on loopback, through the official client, whose types check every response."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from clients import openai_client
from jmodels_cli import Model
from random_model import CHAT_TEMPLATE, as_type, write_model
from scripted import function, model_with
from serving import serving
from tiny import TINY

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client warns of completions.

HI = [{"role": "user", "content": "Hi"}]
SHORT = {"model": "any", "max_tokens": 12, "seed": 3, "extra_body": {"ignore_eos": True}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CALL = '<tool_call>{"name": "f", "arguments": {"a": "é"}}</tool_call>'


@pytest.fixture(scope="module")
def client(tiny):
    with serving(tiny("qwen35"), "-c", 800) as server:
        yield openai_client(server)


@pytest.fixture(scope="module")
def model(tiny):
    with Model.load(tiny("qwen35")) as model:
        yield model


def test_models(client):
    [card] = client.models.list()
    assert card.id == "qwen35-Q8_0.gguf" == client.models.retrieve(card.id).id
    assert card.context_length == 800


def test_chat_gives_the_answer_of_the_python_api(client, model):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be"}]}, *HI]
    response = client.chat.completions.create(
        messages=messages, logprobs=True, top_logprobs=2, **SHORT
    )
    messages[0]["role"] = "system"
    expected = model.chat(
        messages, max_tokens=12, temp=1, seed=3, ignore_eos=True, logprobs=2
    ).result()
    [choice], usage = response.choices, response.usage
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, 12)
    assert [e.logprob for e in choice.logprobs.content] == [e["logprob"] for e in expected.logprobs]
    assert (
        b"".join(bytes(e.bytes) for e in choice.logprobs.content).decode(errors="replace")
        == expected.text
    )


def test_a_stream_adds_up_to_the_whole(client):
    request = {"messages": HI, "logprobs": True, "n": 2, **SHORT}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens > 0
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [
            e for part in parts if part.logprobs for e in part.logprobs.content
        ] == choice.logprobs.content
        assert [part.finish_reason for part in parts if part.finish_reason] == ["length"]
    assert whole.choices[0].message != whole.choices[1].message


def test_stop_strings_and_both_limits(client):
    text = client.chat.completions.create(messages=HI, **SHORT).choices[0].message.content
    [stopped] = client.chat.completions.create(messages=HI, stop=text[5:8], **SHORT).choices
    assert (stopped.message.content, stopped.finish_reason) == (
        text[: text.index(text[5:8])],
        "stop",
    )
    assert (
        client.chat.completions.create(
            messages=HI, max_completion_tokens=2, **SHORT
        ).usage.completion_tokens
        == 2
    )


def test_completions_echo_the_prompt_with_its_log_probabilities(client, model):
    client = client.with_options()
    client._strict_response_validation = False  # Its types lack the nulls that OpenAI sends.
    tokens = model.tokenize("the rain")
    [choice] = client.completions.create(prompt="the rain", echo=True, logprobs=1, **SHORT).choices
    rows = model.logits(tokens)[:-1].astype(np.float64)
    expected = rows[range(len(rows)), tokens[1:]] - np.log(np.exp(rows).sum(axis=1))
    scores = choice.logprobs
    assert scores.token_logprobs[: len(tokens)] == [
        None,
        *(pytest.approx(e, abs=1e-5) for e in expected),
    ]
    assert choice.text.startswith("the rain") and len(scores.tokens) == len(tokens) + 12
    assert scores.text_offset[len(tokens)] == len("the rain")

    chunks = client.completions.create(prompt=[tokens, [9]], stream=True, **SHORT)
    first = "".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == 0)
    assert "the rain" + first == choice.text
    [scored] = client.completions.create(
        prompt=tokens, echo=True, logprobs=0, model="", max_tokens=0
    ).choices
    assert scored.logprobs.token_logprobs == scores.token_logprobs[: len(tokens)]


def test_response_format(client):
    schema = {
        "type": "object",
        "properties": {"a": {"enum": [1, 2]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": schema}}
    response = client.chat.completions.create(model="", messages=HI, response_format=wanted)
    assert json.loads(response.choices[0].message.content) in ({"a": 1}, {"a": 2})
    response = client.chat.completions.create(
        messages=HI, response_format={"type": "json_object"}, **SHORT
    )
    assert response.choices[0].message.content.startswith("{")


def test_eight_at_once_equal_each_alone(client):
    def ask(number):
        messages = [{"role": "user", "content": "rain " * (1 + 7 * number)}]
        return client.chat.completions.create(
            messages=messages, logprobs=True, **SHORT | {"max_tokens": 60}
        ).choices

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, range(8))) == list(map(ask, range(8)))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"logit_bias": {"5000": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"temperature": 3}, "temperature"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "g"}}},
            "tool_choice",
        ),
        ({"tools": [function("f", True, a={"type": "string", "pattern": "(?=a)"})]}, "tools"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ({"mirostat": 2}, "mirostat"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
        ),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"$ref": "file:///x"}},
                }
            },
            "response_format",
        ),
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(client, fields, param):
    with pytest.raises(openai.BadRequestError) as error:
        client.chat.completions.create(model="", messages=HI, extra_body=fields)
    assert error.value.param == param and param in error.value.body["message"]


def test_a_prompt_that_does_not_fit(client):
    with pytest.raises(openai.BadRequestError, match=r"801 tokens.* 800") as error:
        client.completions.create(model="", prompt=[5] * 801, stream=True)
    assert error.value.code == "context_length_exceeded"


def test_the_template_sees_the_date_option(tmp_path):
    def dated(keys, tensors):
        keys["tokenizer.chat_template"] = "{{ raise_exception(strftime_now('%d %B %Y')) }}"

    path = write_model(tmp_path / "m", TINY["llama"], as_type("F32"), dated)
    with (
        serving(path, "--date", "2001-02-03") as server,
        pytest.raises(openai.BadRequestError, match="03 February 2001"),
    ):
        openai_client(server).chat.completions.create(model="", messages=HI)


def test_reasoning_and_tool_calls_come_apart(tmp_path):
    template = "{# <tool_call> </think> #}{{ tools | length if tools }}" + CHAT_TEMPLATE
    template += "{{ '<|b|>' if enable_thinking is false else '<|a|>' }}"
    calls = [CALL[:40], CALL[40:], f"\n{CALL}"]
    scripts = {"<|a|>": ["<think>hm</think>", *calls], "<|b|>": calls}
    with serving(model_with(tmp_path / "m", template, scripts=scripts)) as server:
        create, request = (
            openai_client(server).chat.completions.create,
            {"model": "", "messages": HI, "tools": TOOLS},
        )
        [choice] = create(**request).choices
        message = choice.message
        assert (message.content, message.reasoning_content, choice.finish_reason) == (
            None,
            "hm",
            "tool_calls",
        )
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == [
            {"a": "é"}
        ] * 2

        with openai_client(server).chat.completions.stream(**request) as stream:
            [streamed] = stream.get_final_completion().choices
        assert [(call.id, call.function.arguments) for call in streamed.message.tool_calls] == [
            (call.id, call.function.arguments) for call in message.tool_calls
        ]

        answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
        request["messages"] = [*HI, message, answer]
        [brief] = create(**request, reasoning_effort="none", parallel_tool_calls=False).choices
        assert len(brief.message.tool_calls) == 1 and not hasattr(
            brief.message, "reasoning_content"
        )
        assert create(**request, tool_choice="none").choices[0].message.content == f"{CALL}\n{CALL}"
