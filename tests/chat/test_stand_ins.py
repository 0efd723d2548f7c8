"""The templates for Ollama's files give the prompts of their families' published ones."""

import re
from contextlib import closing

import pytest

from jmodels_cli.chat.families import form_of, thinking_of
from jmodels_cli.chat.forms import GENERIC
from jmodels_cli.chat.templates import Chat, ChatFormat, Context
from jmodels_cli.files import stand_ins
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.tokenizer import Tokenizer
from scripted import function, published

TURNS = ("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
CALL = {"id": "123456789", "function": {"name": "f", "arguments": {"a": "x", "b": [1, True]}}}
CALLS = [
    {"role": "assistant", "content": "", "reasoning_content": "R", "tool_calls": [CALL]},
    {"role": "tool", "content": "done", "tool_call_id": "123456789"},
]
TOOLS = [function("f", a={"type": "string", "description": "A"})]
# Each has the signs, the architecture and the renderer that choose its stand-in.
WITH_TOOLS = {
    "GLM-4.7-Flash": ("<arg_key>", "deepseek2", "glm-4.7"),
    "Qwen-Qwen2.5-7B-Instruct": ("<|im_start|> <tool_call>", "qwen2", ""),
    "Qwen-Qwen3-0.6B": ("<|im_start|> <tool_call> <think>", "qwen3", ""),
    "Qwen3-Coder": ("<|im_start|> <tool_call> <think>", "qwen3moe", "qwen3-coder"),
    "Qwen3.5-4B": ("<|im_start|> <tool_call> <think>", "qwen35", "qwen3.5"),
    "google-gemma-4-31B-it": ("<|turn>", "gemma4", "gemma4"),
    "openai-gpt-oss-120b": ("<|channel|>", "gpt-oss", ""),
    "unsloth-mistral-Devstral-Small-2507": ("[ARGS]", "llama", ""),
}
PLAIN = {
    "LFM2.5-Instruct": "<|im_start|>",
    "ibm-granite-granite-3.3-2B-Instruct": "<|start_of_role|>",
    "microsoft-Phi-3.5-mini-instruct": "<|end|>",
}


@pytest.fixture(scope="module")
def render(tiny):
    metadata = GGUFFile(tiny()).metadata
    tokenizer = Tokenizer(metadata)

    def rendered(template, *arguments, **settings):
        with closing(
            ChatFormat(metadata, tokenizer, Context(9999), "2026-01-31", template)
        ) as chat:
            return chat.render(Chat(*arguments, **settings))[0]

    return rendered


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_family_with_tools(render, name):
    ours, theirs = stand_ins.for_signs(*WITH_TOOLS[name]), published(name)
    assert (form_of(ours), thinking_of(ours)) == (form_of(theirs), thinking_of(theirs))
    for think in None, True, False:
        assert render(ours, MESSAGES, think=think) == render(theirs, MESSAGES, think=think)
    # Only the words that introduce the tools are our own. Qwen3-Coder adds a line feed.
    prompts = [render(template, MESSAGES + CALLS, TOOLS) for template in (ours, theirs)]
    prompts = [text.replace("response>\n<|im_end|>", "response><|im_end|>") for text in prompts]
    starts = [re.search(r"U(<|\[)", prompt).start() for prompt in prompts]
    assert prompts[0][starts[0] :] == prompts[1][starts[1] :]
    if "gemma" in name or "gpt-oss" in name or "mistral" in name:
        assert prompts[0] == prompts[1]


@pytest.mark.parametrize("name", PLAIN)
def test_a_family_without(render, name):
    ours = stand_ins.for_signs(PLAIN[name], "llama", "")
    assert form_of(ours) is GENERIC
    assert render(theirs := published(name), MESSAGES).endswith(render(ours, MESSAGES)), theirs


def test_a_family_with_no_turn_for_the_system(render):
    mistral, gemma = (stand_ins.for_signs(sign, "", "") for sign in ("[INST]", "<start_of_turn>"))
    assert render(mistral, MESSAGES) == "[INST] S\n\nU [/INST] A</s>[INST] V [/INST]"
    assert render(gemma, MESSAGES).endswith(
        "<start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
        "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n"
    )
