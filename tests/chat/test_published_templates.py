"""Published chat templates: we render them as transformers does, and read back their tool calls."""

import json

import pytest

from jmodels_cli import JModelsError
from jmodels_cli.chat.replies import Reply
from jmodels_cli.chat.templates import ChatFormat, Context
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.metadata import Metadata
from jmodels_cli.tokenizer import Tokenizer
from support import shared_file

WITH_TOOLS = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "google-gemma-4-31B-it",
]
ARGUMENTS = {"city": 'São "Paulo", {a: 1}\nBR', "code": "12", "days": 3, "exact": True, "at": [1.5]}
TYPES = {"city": "string", "code": "string", "days": "integer", "exact": "boolean", "at": "array"}
PARAMETERS = {
    "type": "object",
    "properties": {k: {"type": t, "description": "é"} for k, t in TYPES.items()},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "<Sky>", "parameters": PARAMETERS},
    }
]
CALL = {"name": "weather", "arguments": ARGUMENTS}
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]


def conversation(call=CALL):
    calls = [{"id": "1", "type": "function", "function": call}]
    return [
        *QUESTION,
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "wet"},
    ]


@pytest.fixture
def published(tiny):
    def load(name):
        source = shared_file(f"templates/{name}.jinja").read_text("utf-8")
        tokenizer = Tokenizer(GGUFFile(tiny("llama3")).metadata)
        return source, ChatFormat(
            Metadata({"tokenizer.chat_template": source}), tokenizer, Context(8192)
        )

    return load


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_TOOLS)
def test_rendering_matches_transformers(transformers, published, name):
    from transformers.utils.chat_template_utils import render_jinja_template

    source, chat = published(name)
    as_openai_sends_it = conversation(CALL | {"arguments": json.dumps(ARGUMENTS)})
    for think in None, True, False:
        variables = {"bos_token": "<s>", "add_generation_prompt": True}
        variables |= {} if think is None else {"enable_thinking": think}
        [expected], _ = render_jinja_template(
            [conversation()], TOOLS, chat_template=source, **variables
        )
        assert chat.render(conversation(), TOOLS, think) == expected
        assert chat.render(as_openai_sends_it, TOOLS, think) == expected


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_call_as_the_template_writes_it_is_read_back(published, name):
    _, chat = published(name)
    before, after = (chat.render(messages, TOOLS, True) for messages in (QUESTION, conversation()))
    written = after[next((i for i, c in enumerate(before) if after[i] != c), len(before)) :]
    for end in "<|im_end|>", "<|eot_id|>", "<|tool_response>":
        written = written.partition(end)[0]
    reply = Reply(chat.encode(QUESTION, TOOLS, True).syntax, [])
    parts = reply.push(written.encode(), last=True)
    assert (parts, [call["function"] for call in reply.tool_calls("")]) == ([], [CALL])


@pytest.mark.parametrize(
    ("name", "think", "starts_thinking"),
    [
        ("Qwen3.5-4B", None, True),
        ("Qwen3.5-4B", False, False),
        ("google-gemma-4-31B-it", False, False),
    ],
)
def test_thinking_can_be_switched_off(published, name, think, starts_thinking):
    assert (
        published(name)[1].encode(QUESTION, None, think).syntax.starts_thinking == starts_thinking
    )


def test_thinking_is_closed_where_a_template_has_no_switch(tiny):
    tokenizer = Tokenizer(GGUFFile(tiny("llama3")).metadata)
    chat = ChatFormat(Metadata({"tokenizer.chat_template": "<think>"}), tokenizer, Context(8192))
    assert chat.encode(QUESTION).syntax.starts_thinking
    assert tokenizer.decode(chat.encode(QUESTION, think=False).tokens) == "<think>\n</think>\n\n"


def test_a_template_that_would_ignore_tools_is_an_error(published):
    with pytest.raises(JModelsError, match="no tool calls"):
        published("google-gemma-2-2b-it")[1].encode(QUESTION[1:], TOOLS)
