"""Draft heads guess what other implementations guess. A wrong guess changes no answer, so nothing
else would show that one is miscomputed."""

import json
import re
import shutil
import socket
import subprocess
import time
from functools import reduce
from http.client import HTTPConnection

import numpy as np
import pytest

from jmodels_cli import Model
from jmodels_cli.generation.drafters import ModelDrafter, PromptLookup
from jmodels_cli.generation.prompt_cache import shared_length
from random_model import as_type, write_model
from support import require
from tiny import DRAFTING, GEMMA4, PROMPT, TINY, VOCABULARY

DEPTH, STEPS = 3, 16


@pytest.fixture
def drafts(monkeypatch, costs):
    """Collects the logits of each guess, by the position where its draft starts, and its depth."""
    found, pick, guesses = {}, ModelDrafter._pick, ModelDrafter.guesses

    def starting(drafter, tokens):
        drafter.start = len(tokens)
        return guesses(drafter, tokens)

    def recorded(drafter, shortlist, history):
        assert len(shortlist.tokens) == VOCABULARY  # A head this small has no sketch.
        found[drafter.start, len(history) - drafter.start] = shortlist.logits.copy()
        return pick(drafter, shortlist, history)

    monkeypatch.setattr(PromptLookup, "guesses", lambda *_: iter(()))
    monkeypatch.setattr(ModelDrafter, "guesses", starting)
    monkeypatch.setattr(ModelDrafter, "_pick", recorded)
    return found


def generate(path, prompt, draft=None):
    with Model.load(path, draft=draft) as model:
        return model.generate(prompt, max_tokens=STEPS, ignore_eos=True).result().token_ids


@pytest.mark.parametrize("name", ["qwen35-mtp", "qwen35moe"])
@pytest.mark.parametrize("has_own_tables", [False, True])
def test_qwen_drafts_as_llama_cpp_does(tmp_path, drafts, name, has_own_tables):
    def edit(_, tensors):
        random = np.random.default_rng(0)
        # Older builds of llama.cpp take the hidden state before its last norm, and newer ones
        # after it, as we do. With one gain for all dimensions, both come to the same.
        tensors["output_norm.weight"][:] = 4
        tensors["output.weight"] = tensors["token_embd.weight"][::-1].copy()
        tensors["output.weight"][:5] = tensors["output.weight"][99:261] = 0  # It wants valid text.
        if has_own_tables:
            tensors["blk.4.nextn.shared_head_norm.weight"] = np.full(64, 0.7, "f")
            for table in "embed_tokens", "shared_head_head":
                values = random.uniform(-1, 1, (VOCABULARY, 64)).astype("f")
                tensors[f"blk.4.nextn.{table}.weight"] = values

    path = write_model(tmp_path / "model.gguf", (TINY | DRAFTING)[name], as_type("F32"), edit)
    tokens = generate(path, PROMPT)
    theirs, log = llama_server_drafts(path, tmp_path)
    assert theirs == tokens

    candidates = re.findall(r"draft candidate +0, pos +(\d+): +(\d+) ", log)
    start, last, compared = len(PROMPT), [], 0
    for depth, token in candidates:
        if depth == "0":
            right = shared_length(np.array(last), np.array(tokens[start - len(PROMPT) :]))
            start, last = start + 1 + right, []
        last.append(int(token))
        if (logits := drafts.get((start, int(depth)))) is not None:
            assert logits.argmax() == int(token)
            compared += 1
    assert compared > 2 * STEPS


def llama_server_drafts(path, folder):
    """Returns the tokens that llama-server generates, and its log."""
    require(shutil.which("llama-server"), "llama.cpp's llama-server is not on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"llama-server --offline --host 127.0.0.1 --port {port} -t 1 -np 1 -c 512 -v"
    command += f" --spec-type draft-mtp --spec-draft-n-max {DEPTH} --spec-draft-p-min 0 -m"
    body = {"prompt": PROMPT, "n_predict": STEPS, "temperature": 0}
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen([*command.split(), path], stdout=log, stderr=log) as server,
    ):
        try:
            while b"server is listening" not in (folder / "log").read_bytes():
                assert server.poll() is None, (folder / "log").read_bytes()[-2000:]
                time.sleep(0.1)
            connection = HTTPConnection("127.0.0.1", port, timeout=60)
            connection.request("POST", "/completion", json.dumps(body | {"return_tokens": True}))
            tokens = json.load(connection.getresponse())["tokens"]
        finally:
            server.terminate()
    return tokens, (folder / "log").read_text("utf-8", "replace")


GEMMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "nextn.": "",
    "blk.": "model.layers.",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f".attn_{part}.": f".self_attn.{part}_proj." for part in "qkv"},
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "layer_output_scale.weight": "layer_scalar",
}


def test_gemma_drafts_as_transformers_does(tmp_path, drafts, transformers):
    import torch

    def both(name, shape, build):
        """Returns the same weights as a file, and as a model of transformers."""

        def edit(_, tensors):
            tensors["rope_freqs.weight"][:] = [1] * 8 + [1e30] * 24
            for key, values in tensors.items():
                theirs = reduce(lambda text, pair: text.replace(*pair), GEMMA_NAMES.items(), key)
                weights[theirs] = torch.tensor(values)

        weights = {}
        path = write_model(tmp_path / name, shape, as_type("F32"), edit)
        del weights["rope_freqs.weight"]
        slides = shape.keys["attention.sliding_window_pattern"]
        config = transformers.Gemma4TextConfig(
            vocab_size=VOCABULARY,
            hidden_size=shape.width,
            intermediate_size=shape.feed_forward,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            num_key_value_heads=1,
            head_dim=32,
            global_head_dim=64,
            sliding_window=shape.get("attention.sliding_window"),
            layer_types=["sliding_attention" if on else "full_attention" for on in slides],
            hidden_size_per_layer_input=0,
            vocab_size_per_layer_input=0,
        )
        model = build(config).eval()
        model.load_state_dict(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})
        return path, model

    def assistant_of(config):
        config = transformers.Gemma4AssistantConfig(text_config=config, backbone_hidden_size=64)
        return transformers.Gemma4AssistantForCausalLM(config)

    path, target = both("model", GEMMA4, transformers.Gemma4ForCausalLM)
    draft, assistant = both("assistant", DRAFTING["gemma4-assistant"], assistant_of)
    prompt = PROMPT[:268]  # The reply leaves the window's first page behind.
    tokens = prompt + generate(path, prompt, draft)
    starts = [start for start, depth in drafts if depth == DEPTH - 1]
    assert len(starts) > STEPS // 2
    for start in starts:
        with torch.no_grad():
            seen = target.model(torch.tensor([tokens[: start - 1]]), return_shared_kv_states=True)
            hidden, token = seen.last_hidden_state[:, -1:], tokens[start - 1]
            # Like llama.cpp, we count the token's own position as part of the window.
            caches = dict(seen.shared_kv_states)
            caches["sliding_attention"] = [x[:, :, -149:] for x in caches["sliding_attention"]]
            for depth in range(DEPTH):
                embedded = target.get_input_embeddings()(torch.tensor([[token]]))
                out = assistant(
                    inputs_embeds=torch.cat([embedded, hidden], dim=-1),
                    position_ids=torch.tensor([[start - 1]]),
                    shared_kv_states=caches,
                )
                np.testing.assert_allclose(drafts[start, depth], out.logits[0, 0], atol=0.02)
                hidden, token = out.last_hidden_state, int(drafts[start, depth].argmax())
