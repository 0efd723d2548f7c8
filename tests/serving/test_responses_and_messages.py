"""The Responses and Messages APIs on a real server, through the official clients."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from clients import anthropic_client, openai_client
from random_model import CHAT_TEMPLATE
from scripted import function, model_with
from serving import serving

# The last message picks the script. "show" has the template refuse, and quote all that it got.
TEMPLATE = (
    "{% set last = messages[-1].content %}{# <tool_call> tool_calls </think> #}{{ tools | tojson }}"
    "{{ raise_exception(messages | tojson) if last.endswith('show') }}"
    + CHAT_TEMPLATE
    + "<|{{ last }}|>"
)
START = '<tool_call>{"name": "f", "arguments": {"a": '
SCRIPTS = {
    "<|call|>": ["<think>", "Hmm", "</think>", "Let me see.", START, '"é', '!"}}</tool_call>'],
    "<|wet|>": ["It is", " wet."],
    "<|patch|>": ['<tool_call>{"name": "n.patch", "arguments": {"input": "+a"}}</tool_call>'],
}
F = function("f", a={"type": "string"})["function"]


class Answer(pydantic.BaseModel):
    sky: Literal["wet"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(
        model_with(tmp_path_factory.mktemp("apis") / "m", TEMPLATE, scripts=SCRIPTS), "-c", 2000
    ) as server:
        yield server


@pytest.fixture(scope="module")
def responses(server):
    return openai_client(server).responses


@pytest.fixture(scope="module")
def messages(server):
    return anthropic_client(server).messages


def shown(server, route, body):
    """Returns the role, text, thinking and calls of each message that the template is given."""
    quoted = server.ask(route, body)[1]["error"]["message"].partition("messages: ")[2]
    return [
        (
            m["role"],
            m["content"],
            m.get("reasoning_content"),
            [c["function"] for c in m.get("tool_calls", [])],
        )
        for m in json.loads(quoted[1:-1].replace("\\\\", "\\"))
    ]


def test_a_response_has_thinking_text_and_calls_and_they_can_be_sent_back(server, responses):
    request = {"model": "m", "input": "call", "tools": [{"type": "function", **F}]}
    response = responses.create(**request)
    thought, _, call = response.output
    assert (thought.content[0].text, response.output_text) == ("Hmm", "Let me see.")
    assert (call.name, call.arguments, response.status) == ("f", '{"a": "é!"}', "completed")
    assert (
        response.usage.output_tokens,
        response.usage.output_tokens_details.reasoning_tokens,
    ) == (7, 2)

    with responses.stream(**request) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type.endswith("delta")]
    assert deltas == ["Hmm", "Let me see.", '{"a": ', '"é', '!"}']
    assert (streamed.output[2].call_id, streamed.output[2].arguments) == (
        call.call_id,
        call.arguments,
    )
    assert streamed.usage.input_tokens_details.cached_tokens > 0

    items = [{"role": "user", "content": "call"}, *(item.to_dict() for item in response.output)]
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": "show"})
    assert shown(server, "/v1/responses", {"instructions": "Be", "input": items}) == [
        ("system", "Be", None, []),
        ("user", "call", None, []),
        ("assistant", "Let me see.", "Hmm", [{"name": "f", "arguments": {"a": "é!"}}]),
        ("tool", "show", None, []),
    ]


def test_a_call_that_is_cut_short_is_never_done(responses, messages):
    request = {
        "model": "m",
        "input": "call",
        "tools": [{"type": "function", **F}],
        "max_output_tokens": 6,
    }
    *events, last = responses.create(**request, stream=True)
    done = [event.item.type for event in events if event.type == "response.output_item.done"]
    assert "function_call" not in done + [item.type for item in last.response.output]
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )

    tools = [{"name": "f", "input_schema": F["parameters"]}]
    reply = messages.create(
        model="m", max_tokens=6, messages=[{"role": "user", "content": "call"}], tools=tools
    )
    assert reply.stop_reason == "max_tokens" and "tool_use" not in [
        block.type for block in reply.content
    ]


def test_a_request_as_codex_sends_it(responses):
    patch = {"type": "custom", "name": "patch", "description": "d"}
    patch["format"] = {"type": "grammar", "syntax": "lark", "definition": 'start: "+a"'}
    tools = [
        {"type": "function", **F, "strict": False},
        {"type": "namespace", "name": "n", "description": "d", "tools": [patch]},
        {"type": "web_search", "external_web_access": False},
    ]
    said = [("developer", "rules"), ("user", "context"), ("user", "patch")]
    *_, last = responses.create(
        model="m",
        instructions="Be",
        input=[
            {"type": "message", "role": r, "content": [{"type": "input_text", "text": t}]}
            for r, t in said
        ],
        tools=tools,
        tool_choice="auto",
        parallel_tool_calls=False,
        reasoning={"effort": "medium", "summary": "auto"},
        store=False,
        stream=True,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="k",
        extra_body={"client_metadata": {"a": "b"}},
    )
    [call] = last.response.output
    assert (call.type, call.namespace, call.name, call.input) == (
        "custom_tool_call",
        "n",
        "patch",
        "+a",
    )


def test_typed_output(responses, messages):
    assert responses.parse(model="m", input="a", text_format=Answer).output_parsed == Answer(
        sky="wet"
    )
    question = {"model": "m", "max_tokens": 99, "messages": [{"role": "user", "content": "a"}]}
    assert messages.parse(**question, output_format=Answer).parsed_output == Answer(sky="wet")
    tools = [{"name": "f", "input_schema": Answer.model_json_schema()}]
    reply = messages.create(**question, tools=tools, tool_choice={"type": "tool", "name": "f"})
    assert (reply.stop_reason, reply.content[0].input) == ("tool_use", {"sky": "wet"})


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "fish"}}}}, "text.format"),
    ],
)
def test_what_responses_cannot_honour_is_refused_by_name(responses, fields, param):
    with pytest.raises(openai.BadRequestError) as error:
        responses.create(model="m", input="a", extra_body=fields)
    assert error.value.param == param and param in error.value.body["message"]


def test_a_message_has_thinking_text_and_calls_and_they_can_be_sent_back(server, messages):
    question = [{"role": "user", "content": "call"}]
    request = {
        "model": "m",
        "messages": question,
        "tools": [{"name": "f", "input_schema": F["parameters"]}],
    }
    request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    reply = messages.create(**request, max_tokens=2000)
    thought, text, call = reply.content
    assert (thought.thinking, text.text, call.input, reply.stop_reason) == (
        "Hmm",
        "Let me see.",
        {"a": "é!"},
        "tool_use",
    )

    with messages.stream(**request, max_tokens=2000) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        streamed = stream.get_final_message()
    assert pieces == ['{"a": ', '"é', '!"}']
    assert [block.to_dict(exclude_none=True) for block in streamed.content] == [
        b.to_dict() for b in reply.content
    ]
    usage, count = streamed.usage, messages.count_tokens(**request).input_tokens
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (
        1,
        count - 1,
        7,
    )

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "no", "is_error": True}
    later = [{"role": "assistant", "content": [block.to_dict() for block in reply.content]}]
    later.append({"role": "user", "content": [result, {"type": "text", "text": "show"}]})
    assert shown(
        server,
        "/v1/messages",
        {"system": [{"type": "text", "text": "Be"}], "messages": question + later},
    ) == [
        ("system", "Be", None, []),
        ("user", "call", None, []),
        ("assistant", "Let me see.", "Hmm", [{"name": "f", "arguments": {"a": "é!"}}]),
        ("tool", "Error: no", None, []),
        ("user", "show", None, []),
    ]


def test_how_messages_end(server, messages):
    request = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "wet"}]}
    whole, stopped = (
        messages.create(**request),
        messages.create(**request, stop_sequences=["x", "we"]),
    )
    assert (whole.content[0].text, whole.stop_reason) == ("It is wet.", "end_turn")
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "It is ",
        "stop_sequence",
        "we",
    )
    long = [{"role": "user", "content": "Z" * 3000}]
    assert messages.count_tokens(model="m", messages=long).input_tokens > 3000
    with pytest.raises(anthropic.BadRequestError, match="does not fit"):
        messages.create(**request | {"messages": long})
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\].type"):
        messages.create(
            **request | {"messages": [{"role": "user", "content": [{"type": "image"}]}]}
        )
    assert [card.max_input_tokens for card in anthropic_client(server).models.list()] == [2000]


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
def test_a_stream_that_fails_ends_with_its_apis_error(tiny, route):
    endless = {"stream": True, "ignore_eos": True}
    if route == "/v1/responses":
        endless |= {"input": "a", "max_output_tokens": 8000}
    else:
        endless |= {"messages": [{"role": "user", "content": "a"}], "max_tokens": 8000}
    with serving(tiny("gemma3-deep"), STOP_SECONDS=0) as server:
        stream = server.send(route, endless).getresponse()
        server.process.terminate()
        name, data = stream.read().decode().split("\n\n")[-2].split("\n")
    event = json.loads(data.removeprefix("data: "))
    assert name == f"event: {event['type']}" and event["type"] in ("response.failed", "error")
    assert "stopped before" in event.get("response", event)["error"]["message"]
