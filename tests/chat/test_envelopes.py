"""The replies of Muse Glimmer and Inkling. The templates here end as the published ones do."""

import itertools
import json
import random

import jsonschema
import pytest

from jmodels_cli import Model
from jmodels_cli.chat.families.glimmer import Glimmer
from jmodels_cli.chat.families.inkling import Inkling
from jmodels_cli.chat.replies import Reply
from jmodels_cli.chat.templates import Chat
from scripted import CONTROL, function, model_with

TEMPLATES = {
    "glimmer": "{# to=self<|message|> <atem:function_calls> tool_calls #}"
    "<|start|>system<|message|>Reasoning strength: {{ reasoning_strength or 'high' }}."
    "{{ tools | tojson }}<|eot|>{% for m in messages %}<|start|>{{ m.role }}<|message|>"
    "{{ m.content }}<|eot|>{% endfor %}<|start|>assistant",
    "inkling": "{# <|content_thinking|> <|content_invoke_tool_json|> tool_calls #}"
    "{{ tools | tojson }}Thinking effort level: {{ reasoning_effort or 'high' }}"
    "{% for m in messages %}<|message_user|><|content_text|>{{ m.content }}<|end_message|>"
    "{% endfor %}",
}
TOKENS = {
    "glimmer": [*Glimmer.tokens, "<|eot|>"],
    "inkling": [*Inkling.tokens, "<|content_model_end_sampling|>"],
}
QUESTION = [{"role": "user", "content": "Rain?"}]
TOOLS = [function("f", a={"type": "string", "maxLength": 9}, n={"type": "integer"})]
ARGUMENTS = {"a": ' "7"\n', "n": 7}

NEXT = "<|eom|><|start|>assistant"
INVOKE = (
    '<atem:invoke name="f">\n<atem:parameter name="a"> "7"\n</atem:parameter>\n'
    '<atem:parameter name="n">7</atem:parameter>\n</atem:invoke>\n'
)
ATEM = " to=f<|message|><atem:function_calls>\n{}</atem:function_calls>"
THINKS, SAYS = (f"<|message_model|><|content_{kind}|>" for kind in ("thinking", "text"))
END = "<|end_message|>"
CALL = "<|message_model|>f<|content_invoke_tool_json|>"
CALL += json.dumps({"name": "f", "args": ARGUMENTS}) + END


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("envelopes")
    loaded = {
        name: Model.load(model_with(folder / name, source, dict.fromkeys(TOKENS[name], CONTROL)))
        for name, source in TEMPLATES.items()
    }
    yield loaded
    for model in loaded.values():
        model.close()


@pytest.mark.parametrize(
    ("name", "written", "reasoning", "text", "calls"),
    [
        ("glimmer", f" to=self<|message|>Hm.{NEXT} to=user<|message|>Wet.", "Hm.", "Wet.", 0),
        ("glimmer", "<|message|>Wet.", "", "Wet.", 0),
        ("glimmer", f" to=self<|message|>Hm.{NEXT}{ATEM.format(INVOKE)}", "Hm.", "", 1),
        ("glimmer", NEXT.join([ATEM.format(INVOKE)] * 2), "", "", 2),
        ("glimmer", ATEM.format(2 * INVOKE.replace('"f"', '"f.f"')), "", "", 2),
        ("glimmer", f" to=user<|message|>Wait.{NEXT}{ATEM.format(INVOKE)}", "", "Wait.", 1),
        ("glimmer", " to=f<|message|>no tags", "", "no tags", 0),
        ("inkling", f"{THINKS}Hm.{END}{SAYS}Wet.{END}", "Hm.", "Wet.", 0),
        ("inkling", f"{THINKS}Hm.{END}{SAYS}Wait.{END}{CALL}{CALL}", "Hm.", "Wait.", 2),
        ("inkling", f"{SAYS}One.{END}{SAYS}Two.{END}", "", "One.\n\nTwo.", 0),
        ("inkling", f"{CALL}{SAYS}Done.{END}", "", "Done.", 1),
        ("inkling", f"{THINKS}Hm.{END}<|message_model|>", "Hm.", "", 0),
    ],
)
def test_a_reply_reads_the_same_at_any_split(models, name, written, reasoning, text, calls):
    generator, data = random.Random(0), written.encode()
    for count in 0, 3, len(data):
        reply = Reply(models[name]._loaded.chat_format.render(Chat(QUESTION, TOOLS))[1], [])
        cuts = [0, *sorted(generator.sample(range(len(data)), count)), len(data)]
        parts = [part for a, b in itertools.pairwise(cuts) for part in reply.push(data[a:b])]
        parts += reply.push(b"", last=True)
        found = ["".join(p for k, p in parts if k == kind) for kind in ("reasoning", "text")]
        assert found == [reasoning, text]
        functions = [call["function"] for call in reply.tool_calls()]
        assert functions == [{"name": "f", "arguments": ARGUMENTS}] * calls


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_random_weights_make_valid_calls_and_answers(models, name, think):
    options = {"think": think, "max_tokens": 600, "temp": 1}
    for seed in range(3):
        result = (
            models[name]
            .chat(QUESTION, tools=TOOLS, tool_choice="required", seed=seed, **options)
            .result()
        )
        assert result.tool_calls and (result.text, result.finish_reason) == ("", "stop")
        assert bool(result.reasoning) == think
        for call in result.tool_calls:
            jsonschema.validate(call["function"]["arguments"], TOOLS[0]["function"]["parameters"])
    result = models[name].chat(QUESTION, json_schema={"enum": ["yes", "no"]}).result()
    assert json.loads(result.text) in ("yes", "no")


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        (
            "glimmer",
            [
                " to=self",
                "<|message|>",
                "Hm.",
                "<|eom|>",
                "<|start|>assistant to=user<|message|>",
                "Wet.",
                "<|eot|>",
            ],
        ),
        ("inkling", [THINKS, "Hm.", END, SAYS, f"Wet.{END}", "<|content_model_end_sampling|>"]),
    ],
)
def test_only_the_last_token_ends_the_turn(tmp_path, name, pieces):
    specials = dict.fromkeys(TOKENS[name], CONTROL)
    script = {"<|go|>": [*pieces, "Too far."]}
    path = model_with(tmp_path / "m", TEMPLATES[name] + "<|go|>", specials, script)
    with Model.load(path) as model:
        result = model.chat(QUESTION).result()
    assert (result.reasoning, result.text, result.finish_reason) == ("Hm.", "Wet.", "stop")


@pytest.mark.parametrize(
    ("name", "options", "words", "ending"),
    [
        ("glimmer", {}, "strength: high", "assistant"),
        ("glimmer", {"variables": {"reasoning_effort": "max"}}, "strength: xhigh", "assistant"),
        ("glimmer", {"think": False}, "strength: low", Glimmer.answer_header),
        ("inkling", {"variables": {"reasoning_effort": "low"}}, "level: low", END),
        ("inkling", {"think": False}, "level: none", SAYS),
    ],
)
def test_effort_and_thinking_reach_the_prompt(models, name, options, words, ending):
    text = models[name]._loaded.chat_format.render(Chat(QUESTION, **options))[0]
    assert words in text and text.endswith(ending)


def test_glimmer_gets_later_system_messages_as_the_users(models):
    messages = [*QUESTION, {"role": "system", "content": "Be brief."}]
    text = models["glimmer"]._loaded.chat_format.render(Chat(messages, TOOLS))[0]
    assert "<|start|>user<|message|>Rain?\n\nBe brief.<|eot|>" in text
