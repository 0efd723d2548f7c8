"""gpt-oss's replies, as OpenAI's guide to the Harmony format writes them, and its prompts."""

import itertools
import json
import random
import re

import pytest

from jmodels_cli import Model
from jmodels_cli.chat.families import harmony
from jmodels_cli.chat.replies import Reply
from jmodels_cli.chat.templates import Chat
from jmodels_cli.generation.loop import Generation
from scripted import CONTROL, function, model_with, published

TOKENS = dict.fromkeys([*harmony.TOKENS, "<|call|>", "<|return|>"], CONTROL)
QUESTION, TOOLS = [{"role": "user", "content": "Rain?"}], [function("f", a={"type": "string"})]
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
ANSWER = "<|channel|>final<|message|>"
CALL = '<|message|>{"a": "<|end|>"}'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("harmony") / "model"
    with Model.load(model_with(path, published("openai-gpt-oss-120b"), TOKENS)) as model:
        yield model


def render(model, *arguments, **options):
    return model._loaded.chat_format.render(Chat(*arguments, **options))


@pytest.mark.parametrize(
    ("written", "reasoning", "text", "calls"),
    [
        (f"{THOUGHT}{ANSWER}It is wet.", "Hm.", "It is wet.", 0),
        (f"{ANSWER}Wet.<|end|><|start|>user<|message|>And?", "", "Wet.", 0),
        (f"{THOUGHT}{THOUGHT}<|channel|>final <|constrain|>json<|message|>1", "Hm.\n\nHm.", "1", 0),
        (f"{THOUGHT}<|channel|>commentary to=functions.f <|constrain|>json{CALL}", "Hm.", "", 1),
        (f"{THOUGHT} to=functions.f<|channel|>commentary json{CALL}", "Hm.", "", 1),
        (f"<|channel|>analysis to=f code{CALL}", "", "", 1),
        (
            "<|channel|>commentary<|message|>I will look.<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.f<|constrain|>json{CALL}",
            "",
            "I will look.",
            1,
        ),
        ("<|channel|>analysis to=python code<|message|>1 + 1", "1 + 1", "", 0),
        ("<|channel|>commentary to=functions.f<|message|>no JSON", "", "no JSON", 0),
        (f"{THOUGHT}<|channel|>fin", "Hm.", "", 0),
        (" Text with no header.", "", " Text with no header.", 0),
    ],
)
def test_a_reply_reads_the_same_at_any_split(model, written, reasoning, text, calls):
    generator, data = random.Random(0), written.encode()
    for count in 0, 3, len(data):
        reply = Reply(render(model, QUESTION, TOOLS)[1], [])
        cuts = [0, *sorted(generator.sample(range(len(data)), count)), len(data)]
        parts = [part for a, b in itertools.pairwise(cuts) for part in reply.push(data[a:b])]
        parts += reply.push(b"", last=True)
        found = ["".join(p for k, p in parts if k == kind) for kind in ("reasoning", "text")]
        assert found == [reasoning, text]
        functions = [call["function"] for call in reply.tool_calls()]
        assert functions == [{"name": "f", "arguments": {"a": "<|end|>"}}] * calls


def test_the_end_of_a_message_does_not_end_the_turn(tmp_path):
    pieces = ["<|channel|>", "analysis<|message|>Hm.", "<|end|>", "<|start|>assistant"]
    pieces += [f"{ANSWER}Wet.", "<|return|>", "Too far."]
    template = published("openai-gpt-oss-120b") + "<|go|>"
    with Model.load(model_with(tmp_path / "m", template, TOKENS, {"<|go|>": pieces})) as model:
        result = model.chat(QUESTION).result()
    assert (result.reasoning, result.text, result.finish_reason) == ("Hm.", "Wet.", "stop")


@pytest.mark.parametrize("think", [None, True])
def test_an_answer_in_json_is_on_the_final_channel(model, think):
    schema = {"enum": ["yes", "no"]}
    chat = Chat(QUESTION, think=think, thinking_budget=3, constrains_answer=True)
    loaded = model._loaded
    prompt = loaded.chat_format.encode(chat)
    result = Generation(loaded, prompt, {"json_schema": schema, "temp": 1, "seed": 1}).result()
    assert json.loads(result.text) in schema["enum"] and bool(result.reasoning) == bool(think)
    spelled = "".join(map(loaded.tokenizer.vocabulary.spelling, prompt.tokens + result.token_ids))
    assert spelled.endswith(f"<|start|>assistant{ANSWER}{result.text}")


def test_a_spent_budget_leads_to_the_answer(model):
    messages = [*QUESTION, {"role": "assistant", "content": "", "reasoning_content": "Hm"}]
    prompt = model._loaded.chat_format.encode(Chat(messages, continues=True, thinking_budget=2))
    result = Generation(model._loaded, prompt, {"max_tokens": 30, "ignore_eos": True}).result()
    spelled = "".join(map(model._loaded.tokenizer.vocabulary.spelling, result.token_ids[2:]))
    assert spelled.startswith(f"<|end|><|start|>assistant{ANSWER}") and result.text


@pytest.mark.parametrize(
    ("options", "effort", "ending"),
    [
        ({}, "medium", ""),
        ({"variables": {"reasoning_effort": "xhigh"}}, "high", ""),
        ({"think": False}, "low", ANSWER),
        ({"think": False, "tools": TOOLS}, "low", THOUGHT.replace("Hm.", "")),
    ],
)
def test_effort_and_thinking_reach_the_prompt(model, options, effort, ending):
    text = render(model, QUESTION, **options)[0]
    assert f"Reasoning: {effort}\n" in text
    assert text.endswith(f"Rain?<|end|><|start|>assistant{ending}")


def test_tools_and_turns_as_clients_send_them_render(model):
    schema = {"properties": {"n": {"enum": [1, 2], "default": 1}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    calls = [{"id": n, "function": {"name": "f", "arguments": "{}"}} for n in "12"]
    turn = {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": calls,
    }
    results = [{"role": "tool", "tool_call_id": n, "content": f"wet {n}"} for n in "12"]
    text = render(model, [*QUESTION, turn, *results], tools)[0]
    assert re.findall(r"Hm\.|Wait\.|<\|call\|>|wet \d", text) == [
        *("Hm.", "Wait.", "<|call|>", "wet 1", "<|call|>", "wet 2")
    ]
