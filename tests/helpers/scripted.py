"""Tiny models with a chosen chat template, whose replies are either random or a script."""

from itertools import pairwise

import numpy as np

from jmodels_cli.chat.families import FORMS, THINKING_STYLES
from random_model import CHAT_TEMPLATE, as_type, write_model
from support import shared_file
from tiny import TINY

CONTROL, USER_DEFINED, END = 3, 4, 4
MARKS = {token for form in FORMS for token in form.tokens} | {"<tool_response>"}
MARKS |= {mark for style in THINKING_STYLES for mark in style.tokens}


def published(name):
    return shared_file(f"templates/{name}.jinja").read_text("utf-8")


def model_with(path, template=CHAT_TEMPLATE, specials=(), scripts=None, keys=None):
    """`specials` maps spellings to their types. `scripts` maps the spelling of a control token to
    the pieces that follow it, each of which is one token. Any other token is followed by the end
    of the turn. A piece that is among the specials is that token, and may close a loop."""
    specials = dict(specials) | dict.fromkeys(scripts or (), CONTROL)

    def edit(found, tensors):
        tokens, types = found["tokenizer.ggml.tokens"], found["tokenizer.ggml.token_type"]
        free, ids = iter(range(len(tokens) - 1, 260, -1)), {}

        def add(spelling, kind):
            token = next(free)
            tokens[token], types[token] = spelling, kind
            return token

        for spelling, kind in specials.items():
            ids[spelling] = add(spelling, kind)
        followers = {}
        for trigger, pieces in (scripts or {}).items():
            chain = [
                ids[trigger],
                *(ids.get(piece) or add(piece, USER_DEFINED) for piece in pieces),
            ]
            followers |= {chain[-1]: END} | dict(pairwise(chain))
        merges = found["tokenizer.ggml.merges"]
        found["tokenizer.ggml.merges"] = [m for m in merges if m.replace(" ", "") in tokens]
        found |= {"tokenizer.chat_template": template, **(keys or {})}
        if scripts is not None:  # With layers of zeros, each token follows from the last alone.
            for name, values in tensors.items():
                tensors[name] = np.ones_like(values) * name.endswith(
                    ("norm.weight", "freqs.weight")
                )
            embedding, head = tensors["token_embd.weight"], tensors["output.weight"]
            embedding[:, 0] = head[END, 0] = 5
            for step, (token, follower) in enumerate(followers.items(), 1):
                embedding[token, 0], embedding[token, step], head[follower, step] = 0, 5, 5

    return write_model(path, TINY["llama3"], as_type("F32"), edit)


def saying(path, *pieces, template=CHAT_TEMPLATE, **options):
    """Writes a model that replies with the pieces to any chat."""
    return model_with(path, template + "<|go|>", scripts={"<|go|>": pieces}, **options)


def function(name, strict=None, **properties):
    """Returns a tool whose properties are all required."""
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    described = {"name": name, "description": "It does a thing.", "parameters": parameters}
    return {"type": "function", "function": described | ({"strict": True} if strict else {})}
