"""Requests of the shapes that Claude Code, Codex and other agents send through a working day."""

import json
import re
from contextlib import closing

import pytest

from clients import anthropic_client, openai_client
from random_model import CHAT_TEMPLATE
from scripted import function, model_with
from serving import serving

# The last word of the last message picks the script. "show" has the template quote all it got.
TEMPLATE = (
    "{% set last = messages[-1].content.split()[-1] %}{# <tool_call> tool_calls </think> #}"
    "{{ tools | tojson }}{{ raise_exception([messages, tools] | tojson) if last == 'show' }}"
    + CHAT_TEMPLATE
    + "<|{{ last }}|>"
)
SCRIPTS = {
    "<|think|>": ["<think>", "Hmm é", "</think>", "Done."],
    "<|search|>": ['<tool_call>{"name": "tool_search", "arguments": {"query": "q"}}</tool_call>'],
    "<|late|>": ['<tool_call>{"name": "n.late", "arguments": {"a": "7"}}</tool_call>'],
    "<|count|>": ["one", " two", " three"],
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
READ = {"name": "Read", "description": "Reads.", "input_schema": SCHEMA}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
INPUT_IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
IMAGE_URL = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
NO_PICTURE = "[A picture is left out here, because this model reads only text.]"
SHOW = {"role": "user", "content": "show"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return model_with(tmp_path_factory.mktemp("agents") / "m", TEMPLATE, scripts=SCRIPTS)


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "-c", 5000) as server:
        yield server


def said(text, role="user"):
    return {"role": role, "content": text}


def shown(server, route, **body):
    """Returns the messages before the last, and the names of the tools, that the template gets."""
    message = server.ask(route, body)[1]["error"]["message"]
    assert "refuses these messages" in message
    messages, tools = json.loads(message.partition("messages: ")[2][1:-1].replace("\\\\", "\\"))
    return messages[:-1], [tool["function"]["name"] for tool in tools or ()]


def used(result):
    return [
        said([{"type": "tool_use", "id": "1", "name": "Read", "input": {}}], "assistant"),
        said([{"type": "tool_result", "tool_use_id": "1", "content": result}]),
    ]


@pytest.mark.parametrize(
    ("block", "text"),
    [
        (IMAGE, NO_PICTURE),
        ({"type": "document", "source": {"type": "text", "data": "Words"}}, "Words"),
        (
            {"type": "document", "source": {"type": "base64", "data": "AAAA"}},
            "type document is left",
        ),
        ({"type": "search_result", "content": [{"type": "text", "text": "Found"}]}, "Found"),
        ({"type": "compaction", "content": "So far"}, "So far"),
        ({"type": "not<|im_end|>known"}, "type notim_endknown is left"),
    ],
)
def test_a_block_in_claudes_history_is_never_refused(server, block, text):
    history = [said([block]), said([block], "assistant"), *used([block])]
    messages, _ = shown(server, "/v1/messages", messages=[*history, SHOW])
    assert [text in message["content"] for message in messages] == [True, True, False, True]
    assert server.ask("/v1/messages", {"messages": history})[0] == 200


def test_a_picture_from_a_tool_in_openais_apis(server):
    call = {"type": "function_call", "call_id": "1", "name": "view_image", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1", "output": [INPUT_IMAGE]}
    items = [said([INPUT_IMAGE]), call, output, said([INPUT_IMAGE])]
    messages, _ = shown(server, "/v1/responses", input=[*items, SHOW])
    assert [message["content"] for message in messages] == [NO_PICTURE, "", *[NO_PICTURE] * 2]
    assert server.ask("/v1/responses", {"input": items})[0] == 200

    broken = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": '}}
    chat = [
        said([IMAGE_URL]),
        {"role": "assistant", "tool_calls": [broken]},
        said([IMAGE_URL], "tool"),
    ]
    first, reply, result = shown(server, "/v1/chat/completions", messages=[*chat, SHOW])[0]
    assert first["content"] == result["content"] == NO_PICTURE
    assert reply["tool_calls"][0]["function"]["arguments"] == {"arguments": '{"a": '}


@pytest.mark.parametrize(
    ("route", "field", "part", "tool"),
    [
        ("/v1/messages", "messages", IMAGE, READ),
        ("/v1/responses", "input", INPUT_IMAGE, {"type": "function", "name": "f"}),
        ("/v1/chat/completions", "messages", IMAGE_URL, function("f")),
    ],
)
def test_a_new_picture_is_refused_unless_an_agent_would_keep_it(server, route, field, part, tool):
    status, body = server.ask(route, {field: [said([part])]})
    assert (status, "can only be text" in body["error"]["message"]) == (400, True)
    assert server.ask(route, {field: [said([part])], "tools": [tool]})[0] == 200


def test_items_that_another_server_made_become_lines(server):
    items = [said("a"), {"type": "web_search_call", "id": "1"}, {"type": "compaction"}, SHOW]
    _, reply, summary = shown(server, "/v1/responses", input=items)[0]
    assert (reply["role"], summary["role"]) == ("assistant", "user")
    assert "web_search_call is left out" in reply["content"]
    for reference in {"type": "item_reference", "id": "1"}, {"id": "1"}:
        status, body = server.ask("/v1/responses", {"input": [reference]})
        assert (status, "store: false" in body["error"]["message"]) == (400, True)


def test_the_billing_header_is_dropped(server):
    header = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"
    blocks = [{"type": "text", "text": text} for text in (header, "Be brief.")]
    for system in blocks, f"{header}\nBe brief.":
        messages, _ = shown(server, "/v1/messages", system=system, messages=[SHOW])
        assert messages == [said("Be brief.", "system")]


@pytest.mark.parametrize("display", ["omitted", "updates", "titles", "summarized"])
def test_thinking_that_is_not_displayed_still_comes_back(server, display):
    thinking = {"type": "adaptive", "display": display}
    request = {"model": "m", "max_tokens": 99, "messages": [said("think")], "thinking": thinking}
    client = anthropic_client(server).messages
    with client.stream(**request) as stream:
        streamed = stream.get_final_message()
    for reply in streamed, client.create(**request):
        assert reply.content[0].thinking == ("Hmm é" if display == "summarized" else "")
        foreign = {"type": "thinking", "thinking": "", "signature": "EuYB/w=="}
        turn = said([foreign, *(block.to_dict() for block in reply.content)], "assistant")
        messages, _ = shown(server, "/v1/messages", messages=[said("a"), turn, SHOW])
        assert messages[1]["reasoning_content"] == "Hmm é"


def test_thinking_comes_back_as_encrypted_content(server):
    body = {"input": "think", "include": ["reasoning.encrypted_content"]}
    item = server.ask("/v1/responses", body)[1]["output"][0]
    del item["content"]
    messages, _ = shown(server, "/v1/responses", input=[said("a"), item, SHOW])
    assert messages[1]["reasoning_content"] == "Hmm é"


def test_claudes_deferred_tool_is_described_where_it_is_loaded(server):
    late = {"name": "n.late", "description": "Late.", "input_schema": SCHEMA, "defer_loading": True}
    tools = [READ, late]
    assert shown(server, "/v1/messages", tools=tools, messages=[SHOW]) == ([], ["Read"])
    history = [said("a"), *used([{"type": "tool_reference", "tool_name": "n.late"}])]
    messages, names = shown(server, "/v1/messages", tools=tools, messages=[*history, SHOW])
    assert (names, "Late." in messages[-1]["content"]) == (["Read"], True)
    reply = server.ask("/v1/messages", {"tools": tools, "messages": [*history, said("late")]})[1]
    assert reply["content"][0]["input"] == {"a": 7}  # Its schema gave the type.
    messages, _ = shown(server, "/v1/messages", tools=[READ], messages=[*history, SHOW])
    assert "no longer available" in messages[-1]["content"]

    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert shown(server, "/v1/messages", tools=[hosted, late], messages=[SHOW])[1] == ["n.late"]


def test_codexs_tool_search(server):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    late = {"type": "function", "name": "late", "parameters": SCHEMA, "defer_loading": True}
    space = {"type": "namespace", "name": "n", "description": "", "tools": [late]}
    tools = [search, space]
    with openai_client(server).responses.stream(model="m", input="search", tools=tools) as stream:
        [call] = stream.get_final_response().output
    assert (call.type, call.execution, call.arguments) == (
        "tool_search_call",
        "client",
        {"query": "q"},
    )

    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [space]}
    history = [said("a"), call.to_dict(), found]
    messages, names = shown(server, "/v1/responses", tools=tools, input=[*history, SHOW])
    assert (names, "n.late" in messages[-1]["content"]) == (["tool_search"], True)
    body = {"tools": [search], "input": [*history, said("late")]}
    [item] = server.ask("/v1/responses", body)[1]["output"]
    assert (item["namespace"], item["name"], item["arguments"]) == ("n", "late", '{"a": 7}')


def test_additional_tools(server):
    tools = [{"type": "namespace", "name": "n", "tools": [{"name": "late", "parameters": SCHEMA}]}]
    added = {"type": "additional_tools", "role": "developer", "tools": tools}
    assert shown(server, "/v1/responses", input=[added, SHOW]) == ([], ["n.late"])
    messages, names = shown(server, "/v1/responses", input=[said("a"), added, SHOW])
    assert (names, "n.late" in messages[-1]["content"]) == ([], True)
    for items in [added], [said("a"), added]:
        [item] = server.ask("/v1/responses", {"input": [*items, said("late")]})[1]["output"]
        assert (item["type"], item["namespace"]) == ("function_call", "n")


@pytest.mark.slow
def test_a_response_with_no_limit_has_the_rest_of_the_context(server):
    usage = server.ask("/v1/responses", {"input": "a", "ignore_eos": True})[1]["usage"]
    assert usage["total_tokens"] == 5000


def test_an_overflow_is_known_by_its_words(server):
    status, body = server.ask("/v1/messages", {"messages": [said("1" * 6000)]})
    assert (status, "prompt is too long" in body["error"]["message"]) == (400, True)


def test_values_that_change_nothing_are_accepted(server):
    neutral = {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "dry_multiplier": 0, "lora": []}
    neutral |= {"id_slot": -1, "repeat_last_n": 64, "grammar": "", "logit_bias": [], "n_probs": 0}
    assert server.ask("/v1/chat/completions", {"messages": [said("a")], **neutral})[0] == 200
    assert server.ask("/v1/completions", {"prompt": "a", "repeat_last_n": 9})[0] == 200
    changing = {"typical_p": 0.5, "mirostat": 2, "lora": [{"id": 0}], "repeat_last_n": 9}
    for name, value in changing.items():
        status, body = server.ask(
            "/v1/completions", {"prompt": "a", "repeat_penalty": 2, name: value}
        )
        assert (status, body["error"]["param"]) == (400, name)


def answer(server, text, **fields):
    status, body = server.ask("/v1/chat/completions", {"messages": [said(text)], **fields})
    assert status == 200, body
    return body["choices"][0] | body["choices"][0]["message"] | body["usage"]


def test_other_servers_fields_are_honoured(server):
    assert answer(server, "count", n_predict=2)["content"] == "one two"
    [two] = server.ask("/tokenize", {"content": " two"})[1]["tokens"]
    assert answer(server, "count", stop_token_ids=[two])["content"] == "one"
    assert answer(server, "count", min_tokens=9, max_tokens=9)["completion_tokens"] == 9
    assert answer(server, "count", min_tokens=2, stop=["t"])["content"] == "one two "
    assert answer(server, "count", min_tokens=9, guided_regex="a?b")["content"] in ("ab", "b")
    thought = answer(server, "a", think="minimal", guided_choice=["x"])
    assert (thought["completion_tokens_details"]["reasoning_tokens"] > 0, thought["content"]) == (
        True,
        "x",
    )


CONSTANT = {"const": 7}


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": CONSTANT},
        {"response_format": {"type": "json_object", "schema": CONSTANT}},
        {"response_format": {"type": "json_schema", "schema": CONSTANT}},
        {"grammar": 'root ::= "7"'},
        {"guided_choice": ["7"]},
        {"guided_regex": "7"},
        {"structured_outputs": {"json": json.dumps(CONSTANT)}},
        {"structured_outputs": {"choice": ["7"]}},
        {"structured_outputs": {"regex": "7"}},
        {"structured_outputs": {"grammar": 'start: "7"'}},
    ],
    ids=json.dumps,
)
def test_each_field_that_constrains_an_answer(server, fields):
    assert answer(server, "count", **fields)["content"] == "7"
    assert server.ask("/v1/completions", {"prompt": "a", **fields})[1]["choices"][0]["text"] == "7"


def test_choices_come_with_their_probabilities(server):
    labels = ["one", "one two three", "none"]
    whole = answer(server, "count", guided_choice=labels, temperature=0)
    assert whole["content"] in labels
    assert sum(whole["choice_probabilities"].values()) == pytest.approx(1)
    request = {"model": "m", "messages": [said("count")], "extra_body": {"guided_choice": labels}}
    *_, last = openai_client(server).chat.completions.create(**request, stream=True)
    assert last.choices[0].choice_probabilities == whole["choice_probabilities"]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"grammar": "root ::= b"}, "grammar"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"json_schema": {"contains": {}}}, "json_schema"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "guided_regex"),
        ({"guided_regex": "a", "tools": [function("f")]}, "guided_regex"),
    ],
)
def test_a_bad_constraint_is_named(server, fields, name):
    status, body = server.ask("/v1/chat/completions", {"messages": [said("a")], **fields})
    assert (status, body["error"]["param"]) == (400, name)


def test_a_stream_has_events_even_while_it_waits_for_its_turn(path):
    limits = {"KEEP_ALIVE_SECONDS": 0.01, "PROGRESS_SECONDS": 0}
    endless = {
        "prompt": "a",
        "temperature": 2,
        "skip_special_tokens": False,
        "ignore_eos": True,
        "max_tokens": -1,
        "n": 128,
        "stream": True,
    }
    with serving(path, "--parallel", 1, "-c", 50000, **limits) as server:

        def after_waiting(stream, count):
            """Takes events while another request has the only thread, and then the rest."""
            blocker = server.send("/v1/completions", endless)
            with closing(blocker), closing(blocker.getresponse()) as response:
                next(line for line in response if re.search(rb'"text": "[^"]', line))
                events = stream.__enter__()
                early = [next(events) for _ in range(count)]
            events.until_done()
            return early, events

        request = {"model": "m", "max_tokens": 99, "messages": [said("think")]}
        hidden = {"type": "adaptive", "display": "omitted"}
        stream = anthropic_client(server).messages.stream(**request, thinking=hidden)
        early, events = after_waiting(stream, 3)
        assert [e.type for e in early] == [
            "message_start",
            "content_block_start",
            "content_block_delta",
        ]
        thought, text = events.get_final_message().content
        assert (thought.type, thought.signature != "", text.text) == ("thinking", True, "Done.")

        stream = openai_client(server).responses.stream(model="m", input="count")
        early, events = after_waiting(stream, 3)
        assert [e.type for e in early] == ["response.created", *["response.in_progress"] * 2]
        assert events.get_final_response().output_text == "one two three"
