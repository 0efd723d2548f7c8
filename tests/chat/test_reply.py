"""Thinking and tool calls come apart from the answer, wherever the tokens are cut."""

import itertools
import json
import random

import pytest

from jmodels_cli.chat.families import FORMS, gemma, harmony
from jmodels_cli.chat.family import USUAL_THINKING
from jmodels_cli.chat.forms import GENERIC
from jmodels_cli.chat.replies import Reply, Syntax
from jmodels_cli.chat.tools import Tools
from scripted import function

TAGS, CHANNEL, HARMONY = USUAL_THINKING, gemma.FAMILY.thinking, harmony.FAMILY.thinking
STRING = {"type": "string"}
TOOLS = [function("f", a=STRING, b=STRING), function("g")]
HERMES, XML, GEMMA, LLAMA = (
    "<tool_call>",
    "<function=",
    "<|tool_call>",
    "<|start_header_id|>ipython",
)
CALL = '{"name": "f", "arguments": {"a": "x"}}'
F, G = {"name": "f", "arguments": {"a": "x"}}, {"name": "g", "arguments": {}}


def parsed(text, syntax, stops=(), is_cut_short=False):
    outcomes, data, generator = [], text.encode(), random.Random(0)
    for cuts in [], range(len(data)), *(generator.sample(range(len(data)), 3) for _ in range(20)):
        reply, bounds = Reply(syntax, stops), [0, *sorted(cuts), len(data)]
        parts = [part for a, b in itertools.pairwise(bounds) for part in reply.push(data[a:b])]
        parts += reply.push(b"", last=True, is_cut_short=is_cut_short)
        texts = ("".join(p for k, p in parts if k == kind) for kind in ("reasoning", "text"))
        outcomes.append((*texts, [call["function"] for call in reply.tool_calls()]))
    assert all(outcome == outcomes[0] for outcome in outcomes)
    return outcomes[0]


@pytest.mark.parametrize(
    ("text", "syntax", "expected"),
    [
        ("\n<think>\né STOP</think>\n\nyes STOP no", Syntax(thinking=TAGS), ("é STOP", "yes ")),
        ("hm</think> yes", Syntax(thinking=TAGS, starts_thinking=True), ("hm", "yes")),
        ("<|channel>thought\nhm<channel|>yes", Syntax(thinking=CHANNEL), ("hm", "yes")),
        ("<channel|>a<|channel>b<channel|>c", Syntax(thinking=CHANNEL), ("", "abc")),
        ("a<|channel>thought\nhm<channel|>b", Syntax(thinking=CHANNEL), ("hm", "ab")),
        ("<think>cut off </thi", Syntax(thinking=TAGS), ("cut off </thi", "")),
        (" <thin", Syntax(thinking=TAGS), ("", " <thin")),
        ("a <think>b</think>", Syntax(thinking=TAGS), ("", "a <think>b</think>")),
        ("<think>raw</think>", Syntax(), ("", "<think>raw</think>")),
    ],
)
def test_thinking(text, syntax, expected):
    assert parsed(text, syntax, ["STOP"])[:2] == expected


def with_tools(sign, tools=TOOLS, parallel=True, **syntax):
    form = next(form for form in FORMS if form.sign == sign)
    return Syntax(tools=Tools.of(form, tools, None, parallel), **syntax)


@pytest.mark.parametrize(
    ("sign", "text"),
    [
        (HERMES, 'Well <tool_call>{"name": "f", "argu'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cut'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        (HERMES, " <tool_call>[1]</tool_call>"),
        (XML, "<tool_call>\n<function=f>\n<parameter=a>\ncut</parameter> short"),
        (XML, "Write <function=f> to call it."),
        (GEMMA, "<|tool_call>call:f{a:}<tool_call|>"),
        (LLAMA, '{"just": "JSON"}'),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, 'Say {"name": "f", "parameters": {}} to call it.'),
    ],
)
def test_what_is_no_call_stays_text(sign, text):
    assert parsed(text, with_tools(sign)) == ("", text, [])


@pytest.mark.parametrize(
    ("sign", "text", "prose", "calls"),
    [
        (
            HERMES,
            f'<tool_call>[{CALL}, {{"name": "g", "arguments": {{}}}}]</tool_call>',
            "",
            [F, G],
        ),
        (HERMES, f"Well.\n<tool_call>{CALL}</tool_call>\nDone.", "Well.\nDone.", [F]),
        (HERMES, f"\n<tool_call>\n{CALL}", "", [F]),
        (HERMES, f"Use <tool_call>. <tool_call>{CALL}</tool_call>", "Use <tool_call>. ", [F]),
        (HERMES, '<tool_call>{"arguments": {"a": "x"}, "name": "f"}</tool_call>', "", [F]),
        (HERMES, "<tool_call>{'name': 'g'}</tool_call>", "", [G]),
        (XML, "<function=f>\n<parameter=a>\nx\n</parameter>\n</function>\n</tool_call>", "", [F]),
        (XML, "<function=f><parameter=a>x</parameter></function> Done.", "Done.", [F]),
        (XML, "<tool_call><function=g></function><function=g></function></tool_call>", "", [G, G]),
        (LLAMA, ' {"type": "function", "name": "f", "parameters": {"a": "x"}}\n', "", [F]),
        ("[TOOL_CALLS]", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "123456789"}}]', "", [F]),
        ("List of tools: ", "<|tool_call_start|>[f(a='x',), g()]<|tool_call_end|>Hm", "Hm", [F, G]),
    ],
)
def test_the_ways_that_models_stray_from_their_form(sign, text, prose, calls):
    assert parsed(text, with_tools(sign)) == ("", prose, calls)


@pytest.mark.parametrize(
    ("thought", "is_cut_short", "expected"),
    [
        ("hm {call}\n{call}\n", False, ("hm ", "", [F, F])),
        ("say <tool_call>, so {call}", False, ("say <tool_call>, so ", "", [F])),
        ("hm {call}", True, ("hm {call}", "", [])),
        ("hm {call} or not", False, ("hm {call} or not", "", [])),
        ("hm {call}</think>no", False, ("hm {call}", "no", [])),
    ],
)
def test_a_call_ends_unclosed_thinking_and_a_mention_does_not(thought, is_cut_short, expected):
    call = f"<tool_call>{CALL}</tool_call>"
    syntax = with_tools(HERMES, thinking=TAGS, starts_thinking=True)
    found = parsed(thought.format(call=call), syntax, is_cut_short=is_cut_short)
    assert found == (expected[0].format(call=call), *expected[1:])


@pytest.mark.parametrize(
    "value",
    [
        "a</parameter>b",
        "a\n</parameter>\nb",
        "a\n</parameter>\n<parameter=a>\nb",
        "a</parameter><parameter=other>b",
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        "<tool_call>\n<function=g>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
        "\n\n",
    ],
)
def test_no_closing_tag_within_a_value_ends_it(value):
    text = f"<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"
    assert parsed(text, with_tools(XML)) == ("", "", [{"name": "f", "arguments": {"a": value}}])


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"anyOf": [STRING, {"type": "null"}]}, "7310", "7310"),
        ({"anyOf": [STRING, {"type": "null"}]}, "None", None),
        ({"type": ["null", "string"]}, "true", "true"),
        ({"$ref": "#/$defs/code"}, "7310", "7310"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "null", "null"),
        ({"oneOf": [{"const": "1"}, {"const": "2"}]}, "1", "1"),
        ({"enum": ["7310"]}, "7310", "7310"),
        ({"type": "STRING", "nullable": True}, "[1]", "[1]"),
        ({"type": "integer"}, "7310", 7310),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", 1.7976931348623157e308),
        ({"type": "boolean"}, "False", False),
        ({"type": ["string", "array"]}, "['a', None]", ["a", None]),
        ({}, "7310", 7310),
        ({}, "seven", "seven"),
    ],
)
def test_the_schema_decides_the_type(schema, written, expected):
    tool = function("f", a=schema)
    tool["function"]["parameters"]["$defs"] = {"code": STRING}
    text = f"<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>"
    [call] = parsed(text, with_tools(XML, [tool]))[2]
    assert json.dumps(call["arguments"]) == json.dumps({"a": expected})


def test_the_schema_decides_the_type_in_json_too():
    tool = function("f", a=STRING, n={"type": "integer"})
    text = '{"name": "f", "parameters": {"a": 7310, "n": "3"}}'
    assert parsed(text, with_tools(LLAMA, [tool]))[2][0]["arguments"] == {"a": "7310", "n": 3}


@pytest.mark.parametrize(
    ("sign", "start"),
    [
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "so far'),
        (XML, "<tool_call>\n<function=f>\n<parameter=a>\nso far"),
        (GEMMA, '<|tool_call>call:f{a:<|"|>so far'),
        ("[ARGS]", '[TOOL_CALLS]f[ARGS]{"a": "so far'),
        ("List of tools: ", '<|tool_call_start|>[f(a="so far'),
    ],
)
def test_arguments_come_before_the_call_is_over(sign, start):
    (kind, _), arguments = Reply(with_tools(sign), []).push(start.encode())
    assert (kind, arguments) == ("call", ("arguments", '{"a": "so far'))


def test_a_second_call_ends_a_reply_that_may_have_one():
    text = f"<tool_call>[{CALL}, {CALL}]</tool_call> more"
    assert parsed(text, with_tools(HERMES, parallel=False)) == ("", "", [F])


@pytest.mark.parametrize(
    ("sign", "thinking", "text"),
    [
        (HERMES, TAGS, f"<think>a</think>b<tool_call>{CALL}"),
        ("<|channel|>commentary", HARMONY, '<|channel|>final to=functions.f<|message|>{"a": "x"}'),
    ],
)
def test_a_control_token_of_a_stop_string_never_gets_into_a_call(sign, thinking, text):
    places_with_a_call = 0
    for at in range(len(text)):
        reply = Reply(with_tools(sign, thinking=thinking), ["<s>!"], ["<s>"])
        reply.push(text[:at].encode())
        reply.push_control("<s>")
        reply.push(text[at:].encode(), last=True)
        calls = [call["function"] for call in reply.tool_calls()]
        assert calls in ([], [F])
        places_with_a_call += len(calls)
    assert places_with_a_call > len(text) / 2  # Within a mark, the token breaks it.


def test_functiongemma():
    """The form in Google's "FunctionGemma formatting and best practices"."""
    call = "<start_function_call>call:f{city:<escape>Tokyo, {a:1}<escape>,n:[1,2.5],o:{x:true}}"
    text = f"{call}<end_function_call>" * 2 + "<start_function_response>"
    expected = {"name": "f", "arguments": {"city": "Tokyo, {a:1}", "n": [1, 2.5], "o": {"x": True}}}
    assert parsed(text, with_tools("<start_function_call>")) == ("", "", [expected] * 2)
    reply = Reply(with_tools("<start_function_call>"), [])
    reply.push(text.encode())
    assert reply.stopped


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.sign)
def test_any_jumble_of_marks_gives_valid_json_at_any_split(form):
    generator = random.Random(0)
    pieces = [form.opener, form.opener + form.lead, form.closer, *form.tokens, CALL, "</think>"]
    pieces += ["f", "(", ")", "{", "}", "a", ":", "=", '"', "1", "\\u", "\n", ">", "<parameter=a>"]
    pieces += ["</parameter>", "</function>", "f>"]
    for _ in range(40):
        text = "".join(generator.choices(pieces, k=14))
        syntax = with_tools(form.sign, thinking=TAGS, starts_thinking=generator.random() < 0.3)
        json.dumps(parsed(text + "...", syntax), allow_nan=False)


def test_the_generic_forms_result_tags_never_reach_the_user():
    text, generic = "<tool_response>It rains.</tool_response>", Tools.of(GENERIC, TOOLS, None, True)
    assert parsed(text, Syntax(tools=generic)) == ("", "It rains.", [])
    assert parsed(text, with_tools(HERMES)) == ("", text, [])


@pytest.mark.parametrize(
    ("sign", "text"),
    [
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "x"}, "b": yes}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "x"}, "b": "y"}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "x"}}, "b": "y"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "x"} "b": "y"}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "a": "x"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "args": {"a": "x"}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "parameters": {}, "arguments": {"a": "x"}}</tool_call>'),
        (LLAMA, '{"name": "f", "parameters": {"a": "x"}, "b": "y"}'),
        (GEMMA, "<|tool_call>call:f{a:1},b:2}<tool_call|>"),
        ("[ARGS]", '[TOOL_CALLS]f[ARGS]{"a": "x"}, "b": "y"}'),
        ("List of tools: ", "<|tool_call_start|>[f(a='x'), b='y')]<|tool_call_end|>"),
    ],
)
def test_a_call_that_would_lose_an_argument_stays_text(sign, text):
    assert parsed(text, with_tools(sign)) == ("", text, [])


@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>{CALL[:-1]}\n</tool_call>",
        f"<tool_call>[{CALL[:-1]}]</tool_call>",
        f"<tool_call>{CALL[:-1]}",
        f'<tool_call>{CALL[:-1]}, "reason": "none"}}</tool_call>',
    ],
)
def test_a_slip_that_loses_no_argument_is_forgiven(text):
    assert parsed(text, with_tools(HERMES)) == ("", "", [F])


@pytest.mark.parametrize(
    ("sign", "text"),
    [
        (HERMES, """<tool_call>{"name": "f", "arguments": {"a": "<tool_call>{'name': 'g'} and"""),
        (XML, "<tool_call>\n<function=f>\n<parameter=a>\nWrite <function=g></function> and"),
        (GEMMA, '<|tool_call>call:f{a:<|"|>Write <|tool_call>call:g{}<tool_call|> and'),
        ("[ARGS]", '[TOOL_CALLS]f[ARGS]{"a": "Write [TOOL_CALLS]g[ARGS]{} and'),
    ],
)
def test_a_call_that_a_broken_one_quotes_is_no_call(sign, text):
    assert parsed(text, with_tools(sign), is_cut_short=True) == ("", text, [])
