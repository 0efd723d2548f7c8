"""A call that breaks or is cut short reaches no client as a call, and streams close what they open.

A call takes several tokens, so it has begun well before it breaks.
"""

import json
import random
import re
from itertools import pairwise

import anthropic
import openai
import pytest

import serving as launcher
from clients import anthropic_client, openai_client
from jmodels_cli.chat.families import FORMS, family_of
from jmodels_cli.chat.families.gemma import GemmaForm
from jmodels_cli.chat.families.glimmer import GlimmerForm
from jmodels_cli.chat.families.glm import GlmForm
from jmodels_cli.chat.families.harmony import CALL_HEADER, HarmonyForm
from jmodels_cli.chat.families.inkling import InklingForm
from jmodels_cli.chat.families.lfm import PythonForm
from jmodels_cli.chat.families.mistral import ListedForm, MistralForm
from jmodels_cli.chat.families.qwen import TagsForm
from jmodels_cli.chat.forms import GENERIC, JsonForm
from jmodels_cli.chat.replies import Reply, Syntax
from jmodels_cli.chat.tools import Tools
from jmodels_cli.serving.job import whole_parts
from random_model import CHAT_TEMPLATE
from scripted import model_with

# The first message picks the script, and any later turn gets an empty reply.
TEMPLATE = (
    "{# <tool_call> tool_calls </think> #}{{ tools | tojson }}"
    + CHAT_TEMPLATE
    + "{% if messages | length == 1 %}<|{{ messages[0].content }}|>{% endif %}"
)
START = ['<tool_call>{"name": "remove", "arguments": {', '"path": "/a"', ', "dry_run": ']
WHOLE = [*START, "true", "}}</tool_call>"]
BROKEN = [*START, "yes", "}}</tool_call>"]
SCRIPTS = {
    "whole": WHOLE,
    "broken": BROKEN,
    "stray": [*START[:2], "}", ', "dry_run": true}}</tool_call>'],
    "ended": START,
    "mixed": ["<think>Hm</think>", "So: ", *BROKEN, *WHOLE],
    "memory": [*START, "NO MEMORY"],
    "error": ["So: ", *START, "AN ERROR"],
    "bug": ["So: ", *START, "A BUG"],
}
# The server's step fails at these tokens. A slow one shows progress between any two tokens.
FAULTS = """
from jmodels_cli.chat.replies import Reply
from jmodels_cli.errors import JModelsError
import time
faults = [(b"NO MEMORY", MemoryError), (b"AN ERROR", JModelsError), (b"A BUG", ZeroDivisionError)]
def push(self, piece, *arguments, original=Reply.push, **options):
    if fault := dict(faults).get(piece):
        raise fault("it failed")
    time.sleep(SECONDS)
    return original(self, piece, *arguments, **options)
Reply.push = push
"""
PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "dry_run": {"type": "boolean"}},
}
REMOVE = {"name": "remove", "parameters": PARAMETERS}
ARGUMENTS = {"path": "/a", "dry_run": True}

# These are the script, the limit of tokens, the stop string, and the text and calls that come.
CASES = [
    ("whole", 99, "STOP", "", [ARGUMENTS]),
    ("whole", 99, "dry_run", "", [ARGUMENTS]),
    ("whole", 2, "STOP", "".join(WHOLE[:2]), []),
    ("whole", 4, "STOP", "".join(WHOLE[:4]), []),
    ("broken", 99, "STOP", "".join(BROKEN), []),
    ("broken", 99, ', "dry_run', "".join(BROKEN[:2]), []),
    ("broken", 99, "<tool_call>", "", []),
    ("stray", 99, "STOP", "".join(SCRIPTS["stray"]), []),
    ("ended", 99, "STOP", "".join(START), []),
    ("mixed", 99, "STOP", "So: " + "".join(BROKEN), [ARGUMENTS]),
    ("memory", 99, "STOP", "".join(START), []),
]
each_case = pytest.mark.parametrize(
    ("script", "limit", "stop", "text", "calls"),
    CASES,
    ids=[f"{c[0]}-{c[1]}-{c[2]}" for c in CASES],
)


@pytest.fixture(scope="module", params=[0, 0.01], ids=["quick", "slow"])
def server(request, tmp_path_factory):
    scripts = {f"<|{name}|>": pieces for name, pieces in SCRIPTS.items()}
    path = model_with(tmp_path_factory.mktemp("calls") / "m", TEMPLATE, scripts=scripts)
    faults = FAULTS.replace("SECONDS", str(request.param))
    limits = {"KEEP_ALIVE_SECONDS": 0.001, "PROGRESS_SECONDS": 0} if request.param else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "START", launcher.START.replace("\nmain()", f"{faults}main()"))
        with launcher.serving(path, "-c", 2000, **limits) as server:
            yield server, bool(limits)


@pytest.fixture(scope="module")
def claude(server):
    return anthropic_client(server[0])


@pytest.fixture(scope="module")
def gpt(server):
    return openai_client(server[0])


def message_request(script, limit=99, stop="STOP"):
    messages = [{"role": "user", "content": script}]
    return {"model": "m", "max_tokens": limit, "messages": messages, "stop_sequences": [stop]}


def response_request(script, limit=99, stop="STOP"):
    return {
        "model": "m",
        "input": script,
        "max_output_tokens": limit,
        "tools": [{"type": "function", **REMOVE}],
        "extra_body": {"stop": stop},
    }


def chat_request(script, limit=99, stop="STOP"):
    messages = [{"role": "user", "content": script}]
    tools = [{"type": "function", "function": REMOVE}]
    return {"model": "m", "max_tokens": limit, "messages": messages, "stop": stop, "tools": tools}


def message_events(claude, script, *limits):
    tools = [{"name": "remove", "input_schema": PARAMETERS}]
    return claude.messages.create(**message_request(script, *limits), tools=tools, stream=True)


def assert_closed_in_turn(events, opening, closing, index):
    found = [(e.type, getattr(e, index)) for e in events if e.type in (opening, closing)]
    assert found == [(kind, n) for n in range(len(found) // 2) for kind in (opening, closing)]


def assert_blocks_are_closed(events):
    assert_closed_in_turn(events, "content_block_start", "content_block_stop", "index")


def assert_items_are_closed(events):
    for kind in "response.output_item", "response.content_part":
        assert sum(e.type == f"{kind}.added" for e in events) == sum(
            e.type == f"{kind}.done" for e in events
        )
    item = "response.output_item"
    assert_closed_in_turn(events, f"{item}.added", f"{item}.done", "output_index")
    assert [event.sequence_number for event in events] == list(range(len(events)))


@each_case
@pytest.mark.slow
def test_anthropics_tool_runner(claude, script, limit, stop, text, calls):
    ran = []

    @anthropic.beta_tool
    def remove(path: str, dry_run: bool = False) -> str:
        """Remove a file."""
        ran.append({"path": path, "dry_run": dry_run})
        return "done"

    request = message_request(script, limit, stop) | {"tools": [remove]}
    for is_streamed in False, True:
        ran.clear()
        turns = claude.beta.messages.tool_runner(**request, stream=is_streamed)
        first, *_ = [turn.get_final_message() if is_streamed else turn for turn in turns]
        assert ran == calls
        assert [block.input for block in first.content if block.type == "tool_use"] == calls
        assert "".join(block.text for block in first.content if block.type == "text") == text
        assert (first.stop_reason == "tool_use") == bool(calls)
    assert_blocks_are_closed(list(message_events(claude, script, limit, stop)))


@each_case
@pytest.mark.slow
def test_openais_responses(gpt, script, limit, stop, text, calls):
    request = response_request(script, limit, stop)
    with gpt.responses.stream(**request) as stream:
        events = list(stream)
    assert_items_are_closed(events)
    added = [event.item.type for event in events if event.type == "response.output_item.added"]
    assert added == [item.type for item in events[-1].response.output]
    status = "incomplete" if limit < 99 or script == "memory" else "completed"
    for response in events[-1].response, gpt.responses.create(**request):
        made = [item.arguments for item in response.output if item.type == "function_call"]
        assert list(map(json.loads, made)) == calls
        assert response.output_text == text
        assert {response.status, *(item.status for item in response.output)} == {status}


@each_case
def test_openais_chat(gpt, script, limit, stop, text, calls):
    request = chat_request(script, limit, stop)
    with gpt.chat.completions.stream(**request) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    for completion in streamed, gpt.chat.completions.create(**request):
        [choice] = completion.choices
        made = [call.function.arguments for call in choice.message.tool_calls or ()]
        assert list(map(json.loads, made)) == calls
        assert (choice.message.content or "") == text
        assert (choice.finish_reason == "tool_calls") == bool(calls)


def events_before(error, stream):
    events = []
    with pytest.raises(error, match=r"it failed|has a fault"):
        for event in stream:
            events.append(event)
    return events


@pytest.mark.parametrize("script", ["error", "bug"])
def test_a_failure_within_a_call_closes_the_text_and_sends_no_call(claude, gpt, script):
    # After a bug, the server closes the connection, so none is kept for another request.
    claude = claude.with_options(default_headers={"Connection": "close"})
    gpt = gpt.with_options(default_headers={"Connection": "close"})

    events = events_before(anthropic.APIStatusError, message_events(claude, script))
    assert {e.content_block.type for e in events if e.type == "content_block_start"} == {"text"}
    assert_blocks_are_closed(events)

    chunks = gpt.chat.completions.create(**chat_request(script), stream=True)
    choices = [chunk.choices[0] for chunk in events_before(openai.APIError, chunks)]
    assert "".join(choice.delta.content or "" for choice in choices) == "So: "
    assert not any(choice.delta.tool_calls or choice.finish_reason for choice in choices)

    with gpt.responses.stream(**response_request(script)) as stream:
        events = list(stream)
    assert_items_are_closed(events)
    assert events[-1].type == "response.failed"
    [item] = events[-1].response.output
    assert (item.type, item.status) == ("message", "incomplete")


def test_a_call_that_is_demanded_is_the_only_block(claude):
    schema = {"properties": {"path": {"const": "/a/long/path"}}, "required": ["path"]}
    tools = [{"name": "remove", "input_schema": schema}]
    choice = {"type": "tool", "name": "remove"}
    request = message_request("ended", 999)
    with claude.messages.stream(**request, tools=tools, tool_choice=choice) as stream:
        [block] = stream.get_final_message().content
    assert block.input == {"path": "/a/long/path"}


def test_a_call_that_is_held_for_long_gets_events_meanwhile(server, claude, gpt):
    """Agents time out on a stream of nothing but comments."""
    _, is_slow = server
    deltas = [e.delta for e in message_events(claude, "whole") if e.type == "content_block_delta"]
    assert any(delta.type == "text_delta" and delta.text == "" for delta in deltas) == is_slow

    events = gpt.responses.create(**response_request("whole"), stream=True)
    assert (sum(event.type == "response.in_progress" for event in events) > 1) == is_slow

    chunks = gpt.chat.completions.create(**chat_request("whole"), stream=True)
    choices = [chunk.choices[0] for chunk in chunks]
    assert any(not choice.delta.to_dict() for choice in choices[:-1]) == is_slow


class Replayed:
    """Stands in for a generation, whose tokens are the pieces of a text."""

    def __init__(self, syntax, pieces):
        self.reply = Reply(syntax, [])
        self.pieces = pieces

    def __iter__(self):
        for piece in self.pieces:
            yield from self.reply.push(piece.encode())
        yield from self.reply.push(b"", last=True, is_cut_short=True)


def written_call(form):
    """Returns the call in the form's own notation, with its opener and closer."""
    arguments = json.dumps(ARGUMENTS)
    body = {
        JsonForm: json.dumps({"name": "remove", "arguments": ARGUMENTS}),
        ListedForm: json.dumps({"name": "remove", "arguments": ARGUMENTS}),
        GlmForm: "remove<arg_key>path</arg_key><arg_value>/a</arg_value>"
        "<arg_key>dry_run</arg_key><arg_value>true</arg_value>",
        GlimmerForm: 'remove<|message|><atem:function_calls>\n<atem:invoke name="remove">\n'
        '<atem:parameter name="path">/a</atem:parameter>\n'
        '<atem:parameter name="dry_run">true</atem:parameter>\n'
        "</atem:invoke>\n</atem:function_calls>",
        InklingForm: f'remove<|content_invoke_tool_json|>{{"name":"remove","args":{arguments}}}',
        TagsForm: "remove>\n<parameter=path>\n/a\n</parameter>\n"
        "<parameter=dry_run>\ntrue\n</parameter>\n</function>",
        MistralForm: f"remove[ARGS]{arguments}",
        PythonForm: 'remove(path="/a", dry_run=True)',
        GemmaForm: 'remove{path:"/a",dry_run:true}'.replace('"', getattr(form, "quote", "")),
        HarmonyForm: f"remove{CALL_HEADER[1]}{arguments}",
    }[type(form)]
    return body if form.is_bare else form.opener + form.lead + body + form.closer


def calls_sent(form, text, generator):
    tools = Tools.of(form, [{"function": REMOVE}], None)
    syntax = Syntax(
        tools=tools, thinking=family_of(form.sign).thinking if form.answer_opener else None
    )
    cuts = sorted(generator.sample(range(len(text)), generator.randrange(len(text))))
    pieces = [text[a:b] for a, b in pairwise([0, *cuts, len(text)])]
    generation = Replayed(syntax, pieces)
    sent = []
    for kind, piece in whole_parts(generation):
        if kind == "call":
            sent.append("")
        elif kind == "arguments":
            sent[-1] += piece
    calls = list(map(json.loads, sent))
    assert calls == [call["function"]["arguments"] for call in generation.reply.tool_calls()]
    return calls


@pytest.mark.parametrize("form", [*FORMS, GENERIC], ids=lambda form: form.sign)
def test_in_every_form_a_call_is_sent_whole_or_not_at_all(form):
    generator = random.Random(0)
    text = written_call(form)
    assert calls_sent(form, text, generator) == [ARGUMENTS]
    for end in range(1, len(text)):
        assert calls_sent(form, text[:end], generator) in ([], [ARGUMENTS]), text[:end]
    if not isinstance(form, TagsForm | GlmForm | GlimmerForm):  # Any value is valid there.
        broken = re.sub("true|True", "yes", text)
        assert calls_sent(form, broken, generator) == []
        if not form.is_single:
            assert calls_sent(form, text + broken + text, generator) == [ARGUMENTS] * 2
    for _ in range(100):
        at = generator.randrange(len(text))
        calls_sent(form, text[:at] + generator.choice('{}[]",:\\ ') + text[at + 1 :], generator)
