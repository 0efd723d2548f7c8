"""Thinking and tool calls come apart from the answer, wherever the tokens are cut."""

import itertools
import random

import pytest

from jmodels_cli.chat.replies import THINKING_STYLES, Reply, Syntax
from jmodels_cli.chat.tools import Tools

TAGS, CHANNEL = THINKING_STYLES
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]


def parsed(text, syntax, stops=()):
    outcomes, data, generator = [], text.encode(), random.Random(0)
    for cuts in [], range(len(data)), *(generator.sample(range(len(data)), 3) for _ in range(20)):
        reply, bounds = Reply(syntax, stops), [0, *sorted(cuts), len(data)]
        parts = [part for a, b in itertools.pairwise(bounds) for part in reply.push(data[a:b])]
        parts += reply.push(b"", last=True)
        texts = ("".join(p for k, p in parts if k == kind) for kind in ("reasoning", "text"))
        outcomes.append((*texts, [call["function"] for call in reply.tool_calls("")]))
    assert all(outcome == outcomes[0] for outcome in outcomes)
    return outcomes[0]


@pytest.mark.parametrize(
    ("text", "syntax", "expected"),
    [
        ("\n<think>\né STOP</think>\n\nyes STOP no", Syntax(thinking=TAGS), ("é STOP", "yes ")),
        ("hm</think> yes", Syntax(thinking=TAGS, starts_thinking=True), ("hm", "yes")),
        ("<|channel>thought\nhm<channel|>yes", Syntax(thinking=CHANNEL), ("hm", "yes")),
        ("<think>cut off </thi", Syntax(thinking=TAGS), ("cut off </thi", "")),
        (" <thin", Syntax(thinking=TAGS), ("", " <thin")),
        ("a <think>b</think>", Syntax(thinking=TAGS), ("", "a <think>b</think>")),
        ("<think>raw</think>", Syntax(), ("", "<think>raw</think>")),
    ],
)
def test_thinking(text, syntax, expected):
    assert parsed(text, syntax, ["STOP"])[:2] == expected


def with_tools(sign):
    return Syntax(tools=Tools(sign, TOOLS))


@pytest.mark.parametrize(
    ("sign", "text"),
    [
        ("<tool_call>", 'Well <tool_call>{"name": "f", "argu'),
        ("<tool_call>", "<tool_call>[1]</tool_call>"),
        ("<|tool_call>", "<|tool_call>call:f{a:}<tool_call|>"),
        ("<|start_header_id|>ipython", '{"just": "JSON"}'),
        ("<|start_header_id|>ipython", 'Say {"name": "f", "parameters": {}} to call it.'),
    ],
)
def test_what_is_no_call_stays_text(sign, text):
    assert parsed(text, with_tools(sign)) == ("", text, [])


def test_functiongemma():
    """The form in Google's "FunctionGemma formatting and best practices"."""
    call = "<start_function_call>call:f{city:<escape>Tokyo, {a:1}<escape>,n:[1,2.5],o:{x:true}}"
    text = f"{call}<end_function_call>" * 2 + "<start_function_response>"
    expected = {"name": "f", "arguments": {"city": "Tokyo, {a:1}", "n": [1, 2.5], "o": {"x": True}}}
    assert parsed(text, with_tools("<start_function_call>")) == ("", "", [expected] * 2)
    reply = Reply(with_tools("<start_function_call>"), [])
    reply.push(text.encode())
    assert reply.stopped
