"""Real models' tokenizers and chat templates, against the tokenizers package and transformers.

They need nothing from outside a clone but a few megabytes from the hub: no weights, and no torch.
"""

import random
from contextlib import closing

import pytest

from jmodels_cli import JModelsError
from jmodels_cli.chat.templates import Chat, ChatFormat, Context
from jmodels_cli.files import stand_ins
from jmodels_cli.store.hub import Repository
from jmodels_cli.store.offers import choose
from jmodels_cli.tokenizer import Tokenizer
from reference import GPT2, SMOLLM2
from scripted import function
from support import require

DOCLING = "ibm-granite/granite-docling-258M"
NAMES = SMOLLM2, GPT2, DOCLING, "sentence-transformers/all-MiniLM-L6-v2"
PIECES = [
    "the",
    "Rain",
    "don't",
    "'S",
    "1234567",
    "3.14",
    "naïve",
    "日本語",
    "🦙",
    "a_b",
    "->",
    "...",
]
PIECES += [" ", "  ", "\n", "\n\n", "\t", "\r\n", " (", "Ünï", "привет"]
TURNS = ("system", "Be brief."), ("user", " Rain?\n"), ("assistant", "Yes."), ("user", "Où 🦙?")
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


@pytest.fixture(scope="module", params=NAMES)
def pair(request):
    """The keys that `convert` would write for a model, and its name."""
    try:
        keys = choose(Repository(request.param), None).preview.metadata
    except JModelsError as error:
        require(False, f"needs the hub: {error}")
    return keys, Tokenizer(keys), request.param


def test_seeded_texts(pair):
    """transformers rebuilds some splitters, so the model's own tokenizer.json is the reference."""
    import tokenizers

    _, ours, name = pair
    theirs = tokenizers.Tokenizer.from_pretrained(name)
    theirs.no_padding()
    chance = random.Random(0)
    for _ in range(300):
        text = "".join(chance.choices(PIECES, k=chance.randint(1, 12)))
        expected = theirs.encode(text, add_special_tokens=False).ids
        assert ours.encode(text, False, False) == expected, text


def test_chats(pair):
    """A model with no template gets one of ours, which tries our Jinja against theirs."""
    from transformers import AutoTokenizer

    keys, ours, name = pair
    theirs = AutoTokenizer.from_pretrained(name)
    template, tools = None, None
    if "tokenizer.chat_template" not in keys:
        template = stand_ins.for_signs("<|im_start|> <tool_call> <think>", "qwen35", "")
        tools = [function("f", city={"enum": ["São Paulo", "<b>"]})]
    with closing(ChatFormat(keys, ours, Context(9999), None, template)) as chat:
        for messages in MESSAGES, MESSAGES[1:], MESSAGES[1:2]:
            expected = theirs.apply_chat_template(
                messages, tools, chat_template=template, add_generation_prompt=True, tokenize=False
            )
            assert chat.render(Chat(messages, tools))[0] == expected
