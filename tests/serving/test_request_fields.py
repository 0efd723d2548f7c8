"""What each field of a request does to the prompt and the reply. No HTTP is needed for these."""

import json
from contextlib import ExitStack, closing

import numpy as np
import pytest

from jmodels_cli import Model
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.serving.job import Service
from jmodels_cli.serving.protocol import ApiError, Cancellation, encode_json
from jmodels_cli.serving.request_options import EFFORTS
from jmodels_cli.serving.routes import prepare
from random_model import CHAT_TEMPLATE
from scripted import CONTROL, USER_DEFINED, function, model_with, saying
from support import invoke

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def asker():
    """`asker(path)` gives a function that returns the response to a request's fields."""
    with ExitStack() as models:

        def make(path, **settings):
            model = models.enter_context(
                closing(LoadedModel.load(path, LoadOptions(threads=1, **settings)))
            )

            def ask(route, **body):
                job = prepare(Service(model, "m"), route, body, Cancellation())
                return json.loads(encode_json(job.response()))

            return ask

        yield make


def message(response):
    return response["choices"][0]["message"]


def test_an_end_token_has_its_entry_after_an_echo(asker, tmp_path):
    ask = asker(model_with(tmp_path / "m", scripts={}))
    request = {
        "prompt": [1, 70, 80],
        "max_tokens": 1,
        "logprobs": 1,
        "echo": True,
        "temperature": 0,
    }
    [choice] = ask(COMPLETE, **request)["choices"]
    assert choice["finish_reason"] == "stop"
    assert {len(values) for values in choice["logprobs"].values()} == {4}
    assert choice["logprobs"]["token_logprobs"][-1] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("name", ["llama", "llama3"])
def test_offsets_count_characters(asker, tiny, name):
    ask, text = asker(tiny(name)), "añ🐙b<|im_end|>Z"
    for special in False, True:
        response = ask(
            COMPLETE, prompt=text, max_tokens=0, logprobs=0, echo=True, parse_special=special
        )
        scores = response["choices"][0]["logprobs"]
        offsets = dict(zip(scores["tokens"], scores["text_offset"], strict=True))
        assert (offsets["b"], offsets["Z"]) == (3, len(text) - 1)
        assert scores["text_offset"][scores["tokens"].index("b") - 4 :][:4] == [2] * 4
        assert ("|" not in offsets) == special


@pytest.mark.parametrize(
    ("stop", "text"), [("<|mark|>", "one"), ("ne<|mark|>tw", "o"), ("<|mark|>x", "onetwo")]
)
def test_a_stop_may_spell_a_control_token(asker, tmp_path, stop, text):
    ask = asker(saying(tmp_path / "m", "one", "<|mark|>", "two", specials={"<|mark|>": CONTROL}))
    assert message(ask(CHAT, messages=HI, stop=stop))["content"] == text


@pytest.mark.parametrize("kind", [CONTROL, USER_DEFINED])
def test_the_token_that_ends_the_templates_turns_ends_the_reply(asker, tmp_path, kind):
    template = CHAT_TEMPLATE.replace("<|im_end|>", "<|over|>")
    path = saying(
        tmp_path / "m", "one", "<|over|>", "two", template=template, specials={"<|over|>": kind}
    )
    assert message(asker(path)(CHAT, messages=HI))["content"] == "one"


def test_penalties_and_biases_follow_openais_formula(asker, tiny):
    fields = {
        "presence_penalty": 0.7,
        "frequency_penalty": -0.4,
        "logit_bias": {"70": 3, "9": -100},
    }
    with Model.load(tiny()) as model:
        tokens = model.tokenize("rain")
        counts = np.zeros(len(model.logits(tokens)[0]))
        for _ in range(24):
            logits = model.logits(tokens, rows=[-1])[0] + 0.4 * counts - 0.7 * (counts > 0)
            logits[[70, 9]] += 3, -100
            tokens.append(int(logits.argmax()))
            counts[tokens[-1]] += 1
        expected = model.detokenize(tokens)
    ask, request = (
        asker(tiny()),
        {"prompt": "rain", "max_tokens": 24, "temperature": 0, "ignore_eos": True},
    )
    assert ask(COMPLETE, **request, **fields, echo=True)["choices"][0]["text"] == expected
    for name in fields:
        without = {key: value for key, value in fields.items() if key != name}
        assert ask(COMPLETE, **request, **without, echo=True)["choices"][0]["text"] != expected


def test_other_runners_fields(asker, tiny):
    ask = asker(tiny(), ctx_size=40)
    request = {"prompt": "a", "temperature": 0, "ignore_eos": True, "max_tokens": -1}
    plain = ask(COMPLETE, **request, cache_prompt=True, keep_alive="5m")
    theirs, ours = (
        ask(COMPLETE, **request, **{name: 3}) for name in ("repetition_penalty", "repeat_penalty")
    )
    assert plain["usage"]["total_tokens"] == 40
    assert theirs["choices"] == ours["choices"] != plain["choices"]


def test_a_file_may_recommend_sampling(asker, tmp_path):
    keys = {
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 5,
        "general.sampling.top_p": 7.0,
    }
    ask = asker(path := model_with(tmp_path / "m", keys=keys))

    def served(**fields):
        return message(ask(CHAT, messages=HI, max_tokens=20, seed=1, **fields))["content"] + "\n"

    def printed(*options):
        return invoke("run", path, "Hi", "-n", 20, "--seed", 1, *options).stdout

    assert served() == printed("--recommended") == printed("--temp", 0.7, "--top-k", 5)
    assert served(top_k=0) == printed("--recommended", "--top-k", 0) != served()
    assert served(temperature=0) == printed() != served()


def test_an_effort_switches_thinking_on_and_limits_it(asker, tmp_path):
    template = CHAT_TEMPLATE + "{{ '<think>' if enable_thinking }}{# </think> #}"
    ask = asker(model_with(tmp_path / "m", template))
    request = {"messages": HI, "max_tokens": 160, "ignore_eos": True, "seed": 1}
    responses = [
        ask(CHAT, **request, reasoning_effort=level) for level in ("none", "minimal", "high")
    ]
    counts = [r["usage"]["completion_tokens_details"]["reasoning_tokens"] for r in responses]
    assert counts == [0, pytest.approx(EFFORTS["minimal"] + 5, abs=5), 160]
    assert [bool(message(response)["content"]) for response in responses] == [True, True, False]


def test_the_template_gets_the_requests_variables(asker, tmp_path):
    ask = asker(
        model_with(tmp_path / "m", "{{ raise_exception(tone ~ reasoning_effort ~ messages) }}")
    )
    with pytest.raises(ApiError, match=r"drylow.*brief"):
        ask(
            CHAT,
            messages=HI,
            chat_template_kwargs={"tone": "dry"},
            reasoning_effort="low",
            verbosity="low",
        )


def test_a_suffix_asks_for_the_middle(asker, tiny, tmp_path):
    marks = dict.fromkeys(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], CONTROL)
    ask, request = asker(model_with(tmp_path / "m", specials=marks)), {"seed": 1, "logprobs": 0}
    spelled = "<|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>"
    scores = [
        ask(COMPLETE, **request, **fields)["choices"][0]["logprobs"]["token_logprobs"]
        for fields in (
            {"prompt": "def f(", "suffix": "): pass"},
            {"prompt": spelled, "parse_special": True},
        )
    ]
    assert scores[0] == scores[1] != []
    with pytest.raises(ApiError, match="suffix needs a model"):
        asker(tiny())(COMPLETE, prompt="a", suffix="b")


def test_a_continued_message_goes_on_as_the_whole_did(asker, tiny):
    ask, begun = asker(tiny("llama3")), {"role": "assistant", "content": "It is"}
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistantIt is"
    request = {"temperature": 0, "max_tokens": 9}
    expected = ask(COMPLETE, prompt=prompt, parse_special=True, **request)["choices"][0]["text"]
    assert (
        message(ask(CHAT, messages=[*HI, begun], continue_final_message=True, **request))["content"]
        == expected
    )
    assert ask("/v1/messages", messages=[*HI, begun], **request)["content"][0]["text"] == expected
    assert message(ask(CHAT, messages=[*HI, begun], **request))["content"] != expected


def test_ids_differ_between_calls_and_conversations(asker, tmp_path):
    call = '{"name": "f", "arguments": {}}'
    ask = asker(saying(tmp_path / "m", f"<tool_call>[{call}, {call}]</tool_call>"))

    def ids(text, earlier_id):
        earlier = {"id": earlier_id, "function": {"name": "f", "arguments": ""}}
        messages = [
            *HI,
            {"role": "assistant", "tool_calls": [earlier]},
            {"role": "tool", "content": text},
        ]
        return [
            c["id"]
            for c in message(ask(CHAT, messages=messages, tools=[function("f")]))["tool_calls"]
        ]

    assert len({*ids("1", "a"), *ids("2", "a"), *ids("1", "b")}) == 6


@pytest.mark.parametrize(
    ("sign", "strict", "expected"),
    [("<tool_call>", False, 9), ("<tool_call>", True, 1), ("", False, 1), ("", True, 1)],
)
def test_a_strict_tool_or_the_generic_form_holds_a_call_to_its_schema(
    asker, tmp_path, sign, strict, expected
):
    template = f"{{# {sign} #}}{{{{ tools | length if tools }}}}{CHAT_TEMPLATE}"
    pieces = "Well. ", "<tool_call>", '[{"name": "f", "arguments": {"a": 9}}]'
    ask = asker(saying(tmp_path / "m", *pieces, template=template))
    reply = message(ask(CHAT, messages=HI, tools=[function("f", strict, a={"const": 1})], seed=1))
    assert reply["content"] == "Well. "
    assert json.loads(reply["tool_calls"][0]["function"]["arguments"]) == {"a": expected}


def test_the_generic_form_takes_a_schema_that_cannot_be_enforced(asker, tmp_path):
    ask = asker(saying(tmp_path / "m", "<tool_call>", '{"name": "f", "arguments": {"a": "b"}}'))
    tools = [function("f", a={"type": "string", "pattern": "(?=b)"})]
    assert message(ask(CHAT, messages=HI, tools=tools))["tool_calls"][0]["function"]["name"] == "f"


def test_a_model_may_open_its_own_thinking_before_a_demanded_call(asker, tmp_path):
    marks = dict.fromkeys(["<think>", "</think>"], USER_DEFINED)
    template = "{# </think> #}" + CHAT_TEMPLATE
    ask = asker(
        saying(tmp_path / "m", "<think>", "Hmm", "</think>", template=template, specials=marks)
    )
    for effort, thought in (None, "Hmm"), ("none", None):
        fields = {"tools": [function("f")], "tool_choice": "required", "reasoning_effort": effort}
        reply = message(ask(CHAT, messages=HI, **fields, parallel_tool_calls=False))
        assert (reply.get("reasoning_content"), len(reply["tool_calls"])) == (thought, 1)


def test_the_tokenizers_routes(asker, tiny):
    ask, text = asker(tiny("llama3")), "é<|im_end|>a"
    tokens = ask("/tokenize", content=text)["tokens"]
    assert ask("/tokenize", content=text, add_special=True)["tokens"] == [1, *tokens]
    assert 4 in tokens and 4 not in ask("/tokenize", content=text, parse_special=False)["tokens"]
    pieces = [
        entry["piece"] for entry in ask("/tokenize", content=text, with_pieces=True)["tokens"]
    ]
    assert pieces == [[0xC3], [0xA9], "<|im_end|>", "a"]
    assert ask("/detokenize", tokens=tokens) == {"content": text}
