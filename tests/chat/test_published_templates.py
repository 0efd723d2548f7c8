"""Published chat templates: we render them as transformers does, and read back their tool calls."""

import datetime
import itertools
import json
import random
import re
from functools import cache

import jsonschema
import pytest

from jmodels_cli import Model
from jmodels_cli.chat.json_schema import type_of
from jmodels_cli.chat.replies import Reply
from jmodels_cli.chat.templates import Chat
from jmodels_cli.tokenizer.vocabulary import unescape
from scripted import CONTROL, MARKS, USER_DEFINED, function, model_with, published

HARMONY = "openai-gpt-oss-120b"
# Each template of a family that jmodels runs, with the start of a call in its form.
OWN_FORM = {
    "Qwen-Qwen2.5-7B-Instruct": "<tool_call>\n{",
    "Qwen-Qwen3-0.6B": "<tool_call>\n{",
    "Qwen-QwQ-32B": "<tool_call>\n{",
    "Qwen3-Coder": "<tool_call>\n<function=",
    "Qwen3.5-4B": "<tool_call>\n<function=",
    "meta-llama-Llama-3.1-8B-Instruct": '{"name": ',
    "meta-llama-Llama-3.2-3B-Instruct": '{"name": ',
    "google-gemma-4-31B-it": "<|tool_call>call:",
    "Mistral-Small-3.2-24B-Instruct-2506": "[TOOL_CALLS]f",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[TOOL_CALLS]f",
    "unsloth-mistral-Devstral-Small-2507": "[TOOL_CALLS]f",
    "mistralai-Mistral-Nemo-Instruct-2407": "[TOOL_CALLS][{",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "<tool_call>\n<function=",
    "GLM-4.7-Flash": "<tool_call>f",
    HARMONY: " to=functions.f",
}
OUR_WRITING = dict.fromkeys(["LFM2-8B-A1B", "LFM2.5-Instruct"], "<|tool_call_start|>[f(")
OUR_WRITING["ibm-granite-granite-3.3-2B-Instruct"] = "<|tool_call|>[{"
OUR_WRITING |= dict.fromkeys(
    [
        "HuggingFaceTB-SmolLM3-3B",
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        "google-gemma-2-2b-it",
        "microsoft-Phi-3.5-mini-instruct",
    ],
    "<tool_call>[{",
)
TEMPLATES = OWN_FORM | OUR_WRITING
ONE_OF_EACH_FORM = [
    *("Qwen-Qwen3-0.6B", "Qwen3.5-4B", "meta-llama-Llama-3.2-3B-Instruct", "google-gemma-4-31B-it"),
    *("Mistral-Small-3.2-24B-Instruct-2506", "unsloth-mistral-Devstral-Small-2507"),
    *("mistralai-Mistral-Nemo-Instruct-2407", "LFM2.5-Instruct", "microsoft-Phi-3.5-mini-instruct"),
    "GLM-4.7-Flash",
    HARMONY,
]
ENDS = ["<|eot_id|>", "<turn|>", "<end_of_turn>", "<|end|>", "<|end_of_text|>", "<|observation|>"]
HARMONY_ENDS = ["<|call|>", "<|return|>"]

ARGUMENTS = {"city": 'São "Paulo", {a: 1}\nBR', "code": "12", "days": 3, "exact": True, "at": [1.5]}
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]


def tools_for(arguments):
    return [function("f", **{key: {"type": type_of(value)} for key, value in arguments.items()})]


def conversation(*arguments, text="", id="abcdefgh"):
    functions = [{"name": "f", "arguments": each} for each in arguments]
    calls = [{"id": f"{id}{n}", "type": "function", "function": f} for n, f in enumerate(functions)]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": f"wet {n}"}
        for n, c in enumerate(calls)
    ]
    return [*QUESTION, {"role": "assistant", "content": text, "tool_calls": calls}, *results]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """Gives a model with random weights, and with tokens for the marks that its template has."""
    folder, models = tmp_path_factory.mktemp("published"), []

    @cache
    def load(name):
        source = published(name)
        kind = USER_DEFINED if "Qwen" in name else CONTROL
        marks = [mark for mark in MARKS if mark in source or ("LFM2" in name and "call_" in mark)]
        specials = dict.fromkeys(sorted(marks), kind) | dict.fromkeys(ENDS, CONTROL)
        specials |= dict.fromkeys(HARMONY_ENDS * (name == HARMONY), CONTROL)
        models.append(
            Model.load(model_with(folder / name, source, specials), threads=1, date="2025-01-01")
        )
        return models[-1]

    yield load
    for model in models:
        model.close()


def rendered(model, *arguments, **options):
    return unescape(model._loaded.chat_format.render(Chat(*arguments, **options))[0])[0]


@pytest.mark.parametrize("name", OWN_FORM)
def test_rendering_matches_transformers(transformers, model_of, name):
    from transformers.utils.chat_template_utils import render_jinja_template

    day, tools = datetime.date(2025, 1, 1), tools_for(ARGUMENTS)
    source = re.sub(r"strftime_now\((.+?)\)", lambda m: day.strftime(m[1]), published(name))
    for think in None, True:
        variables = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
        variables |= {} if think is None else {"enable_thinking": think}
        [expected], _ = render_jinja_template(
            [conversation(ARGUMENTS)], tools, chat_template=source, **variables
        )
        for arguments in ARGUMENTS, json.dumps(ARGUMENTS):
            found = rendered(model_of(name), conversation(arguments), tools, think=think)
            assert found == expected


def read_back(model, name, arguments, generator):
    """Has the template write a call, and reads that in pieces. It returns the streamed JSON."""
    tools = tools_for(arguments)
    text = rendered(model, conversation(arguments), tools)
    empty = rendered(model, conversation({}), tools)
    start = next(at for at, character in enumerate(empty) if text[at] != character)
    written = text[text.rindex(TEMPLATES[name], 0, start) : text.rindex("wet 0")]
    ends = "|".join(
        map(
            re.escape,
            ["<|im_end|>", "</s>", "<|tool_response>", "<\uff5cend", *ENDS, *HARMONY_ENDS],
        )
    )
    data = written[: list(re.finditer(ends, written))[-1].start()].encode()
    reply = Reply(model._loaded.chat_format.render(Chat(QUESTION, tools, think=False))[1], [])
    cuts = [
        0,
        *sorted(generator.sample(range(len(data)), generator.randrange(len(data)))),
        len(data),
    ]
    parts = [part for a, b in itertools.pairwise(cuts) for part in reply.push(data[a:b])]
    parts += reply.push(b"", last=True)
    assert [kind for kind, _ in parts if kind != "arguments"] == ["call"], data
    return "".join(piece for kind, piece in parts if kind == "arguments")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_as_the_template_writes_it_is_read_back(model_of, name):
    assert json.loads(read_back(model_of(name), name, ARGUMENTS, random.Random(0))) == ARGUMENTS


AWKWARD = ["</parameter>", "</function>", "</tool_call>", "<tool_call|>", "<|tool_call_end|>"]
AWKWARD += [
    '<|"|>a',
    "</arg_value>",
    "[ARGS]",
    "[TOOL_CALLS]",
    "</think>",
    "7310",
    "null",
    "True",
    "\\u0041",
]
AWKWARD += [*"\"'\\\n\t {}[](),:=é🐙\0", "\r\n"]


def any_value(generator, depth=0):
    kind = generator.randrange(8 if depth < 2 else 6)
    if kind == 6:
        return [any_value(generator, depth + 1) for _ in range(generator.randrange(3))]
    if kind == 7:
        return {
            key: any_value(generator, depth + 1) for key in generator.sample(["a", "b c", "é"], 2)
        }
    text = "".join(generator.choices(AWKWARD, k=generator.randrange(5)))
    number = generator.choice([0, -7, 10**20, 2.5, -1e-9, 1e300])
    return [text, text, text, number, generator.random() < 0.5, None][kind]


@pytest.mark.parametrize("name", ONE_OF_EACH_FORM)
def test_any_arguments_read_back_the_same_at_any_split(model_of, name):
    generator = random.Random(0)
    for _ in range(60):
        arguments = {key: any_value(generator) for key in "abc"[: generator.randint(1, 3)]}
        streamed = read_back(model_of(name), name, arguments, generator)
        assert json.dumps(json.loads(streamed), sort_keys=True) == json.dumps(
            arguments, sort_keys=True
        )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_as_agents_send_it_loses_nothing(model_of, name):
    """It has several system and user messages in a row, long ids, and two calls at once."""
    roles = ["system", "developer", "user", "user"]
    start = [{"role": role, "content": f"start {n}"} for n, role in enumerate(roles)]
    calls = conversation({"a": "one"}, "", id="call_0123456789abcdef")[2:]
    end = [
        {"role": role, "content": f"end {n}"}
        for n, role in enumerate(["assistant", "developer", "user"])
    ]
    text = rendered(model_of(name), start + calls + end, tools_for({"a": ""}))
    for words in (
        ["start 0", "start 1"],
        ["start 2", "start 3", "one", "wet 0", "wet 1", "end 0", "end 1", "end 2"],
    ):
        assert re.search(".*".join(words), text, re.DOTALL), text
    assert "It does a thing." in text


PARAMETERS = {
    "type": "object",
    "$defs": {
        "Node": {
            "type": "object",
            "properties": {
                "size": {"enum": [1, "1"]},
                "next": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/Node"}]},
            },
            "required": ["size"],
        }
    },
    "properties": {
        "note": {"anyOf": [{"type": "string", "minLength": 5, "maxLength": 9}, {"type": "null"}]},
        "unit": {"enum": ["°C", "°F", "7"]},
        "day": {"type": "string", "format": "date"},
        "code": {"type": "string", "pattern": "^[A-C]\\d{2}$"},
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
        "exact": {"type": "boolean"},
        "list": {
            "type": "array",
            "items": {"type": "string", "maxLength": 3},
            "minItems": 1,
            "maxItems": 2,
        },
        "pair": {
            "type": "array",
            "prefixItems": [{"const": {"k": [1]}}, {"type": "null"}],
            "items": False,
        },
        "node": {"$ref": "#/$defs/Node"},
    },
    "required": ["unit", "count", "node"],
}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "", "parameters": PARAMETERS}},
    function("f_2"),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH_FORM)
def test_random_weights_make_valid_calls_in_the_templates_form(model_of, name):
    model, keys = model_of(name), set()
    for seed in range(8):
        choice = {"type": "function", "function": {"name": "f"}} if seed % 4 else "required"
        options = {"temp": 2, "seed": seed, "think": False, "max_tokens": 1200}
        result = model.chat(QUESTION, tools=TOOLS, tool_choice=choice, **options).result()
        assert (result.text, result.finish_reason) == ("", "stop") and result.tool_calls
        spelled = map(model._loaded.tokenizer.vocabulary.spelling, result.token_ids[:1])
        assert ("<|channel|>" if name == HARMONY else TEMPLATES[name]).startswith(next(spelled))
        for call in (call["function"] for call in result.tool_calls):
            assert call["name"] == "f" or (
                choice == "required" and call == {"name": "f_2", "arguments": {}}
            )
            if call["name"] == "f":
                jsonschema.validate(
                    call["arguments"], PARAMETERS, format_checker=jsonschema.FormatChecker()
                )
                keys |= call["arguments"].keys()
    assert len(keys) > 5


@pytest.mark.parametrize(
    "name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it", "GLM-4.7-Flash", HARMONY]
)
def test_thinking_comes_before_a_demanded_call_and_leaves_it_room(model_of, name):
    options = {"tool_choice": "required", "think": True, "max_tokens": 200, "temp": 1, "seed": 1}
    result = model_of(name).chat(QUESTION, tools=TOOLS[1:], **options).result()
    assert result.reasoning and result.tool_calls and result.finish_reason == "stop"


@pytest.mark.parametrize("name", ONE_OF_EACH_FORM)
def test_tools_with_a_schema_give_a_call_or_an_answer(model_of, name):
    schema, kinds = function("", ok={"type": "boolean"})["function"]["parameters"], set()
    for seed in range(10):
        options = {
            "json_schema": schema | {"additionalProperties": False},
            "temp": 50,
            "seed": seed,
        }
        result = model_of(name).chat(QUESTION, tools=TOOLS[1:], max_tokens=200, **options).result()
        assert bool(result.tool_calls) != (result.text in ('{"ok": true}', '{"ok": false}'))
        kinds.add(bool(result.tool_calls))
    assert kinds == {True, False}


@pytest.mark.parametrize(
    ("name", "think", "starts_thinking"),
    [
        ("Qwen3.5-4B", None, True),
        ("Qwen3.5-4B", False, False),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", None, True),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", False, False),
        ("google-gemma-4-31B-it", False, False),
    ],
)
def test_thinking_can_be_switched_off(model_of, name, think, starts_thinking):
    text, syntax = model_of(name)._loaded.chat_format.render(Chat(QUESTION, think=think))
    assert (
        syntax.starts_thinking == starts_thinking != text.rstrip().endswith(syntax.thinking.closer)
    )


def test_gemma_4s_turn_is_open_after_text_a_call_and_its_result(model_of):
    messages = conversation({"a": 1}, text="Let me see.")
    for later in [], [{"role": "assistant", "content": "Wet."}, QUESTION[1]]:
        text = rendered(model_of("google-gemma-4-31B-it"), messages + later, tools_for({"a": 1}))
        assert text.count("<|turn>") == text.count("<turn|>") + 1 and "Let me see." in text
        assert text.rpartition("<|turn>")[2].startswith("model")


def test_marks_in_what_users_and_tools_say_stay_text(model_of):
    loaded = model_of("Qwen-Qwen3-0.6B")._loaded
    marks = {
        loaded.tokenizer.vocabulary.ids[m]
        for m in (b"<tool_call>", b"</think>", b"<tool_response>")
    }

    def tokens(text):
        messages = conversation({"a": text})
        messages[1], messages[3] = messages[1] | {"content": text}, messages[3] | {"content": text}
        return loaded.chat_format.encode(Chat(messages, tools_for({"a": ""}))).tokens

    spelled, plain = tokens(text := "<tool_response><tool_call></think>"), tokens("a")
    assert [t for t in spelled if t in marks] == [t for t in plain if t in marks] != []
    assert loaded.tokenizer.decode(spelled).count(text) == 3


@pytest.mark.parametrize(
    ("last", "ending", "thinks"),
    [
        ({"content": "It is"}, "assistant\n<think>\n\n</think>\n\nIt is", False),
        ({"content": "It is", "reasoning_content": "Hm"}, "<think>\nHm\n</think>\n\nIt is", False),
        ({"content": "", "reasoning_content": "Hm, "}, "assistant\n<think>\nHm, ", True),
        ({"content": "<think>\nHm, "}, "assistant\n<think>\nHm, ", True),
    ],
)
@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B"])
def test_a_last_message_can_be_continued(model_of, name, last, ending, thinks):
    chat = Chat([*QUESTION, {"role": "assistant", **last}], continues=True)
    text, syntax = model_of(name)._loaded.chat_format.render(chat)
    assert text.endswith(ending) and syntax.starts_thinking == thinks


def test_granites_thinking_has_its_own_switch_and_tags(model_of):
    chat_format = model_of("ibm-granite-granite-3.3-2B-Instruct")._loaded.chat_format
    text, syntax = chat_format.render(Chat(QUESTION[1:], think=True))
    assert "between <think></think>" in text
    parts = Reply(syntax, []).push(b"<think>Hm.</think><response>Wet.</response>", last=True)
    assert parts == [("reasoning", "Hm."), ("text", "Wet.")]
