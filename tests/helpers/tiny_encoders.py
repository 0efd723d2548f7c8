"""Small seeded models that give a vector or a score for a text."""

import re

import numpy as np

from random_model import as_type, write_model
from shapes import Shape
from tiny import EXPERTS, GEMMA4, PROMPT, VOCABULARY, merge, mixed_types, varied

MEAN, FIRST, LAST, RANK = ({"pooling_type": kind} for kind in range(1, 5))
LIMIT = 320
BERT_KEYS = {
    "attention.causal": False,
    "attention.layer_norm_epsilon": 1e-12,
    "attention.layer_norm_rms_epsilon": None,
}
BERT = Shape(
    "bert", 2, 64, 96, 2, 2, 32, VOCABULARY, context=LIMIT, keys=BERT_KEYS, biases=("attn", "ffn")
)
QWEN3 = Shape("qwen3", 2, 64, 96, 4, 2, 32, VOCABULARY, context=LIMIT)
GEMMA_KEYS = {
    "attention.causal": False,
    "attention.sliding_window": 100,
    "attention.sliding_window_pattern": 2,
}
GEMMA_KEYS |= {
    "dense_2_feat_in": 64,
    "dense_2_feat_out": 96,
    "dense_3_feat_in": 96,
    "dense_3_feat_out": 64,
}
MODERN = varied(
    BERT,
    {
        "attention.sliding_window": 100,
        "attention.sliding_window_pattern": 3,
        "rope.freq_base": 1.6e5,
        "rope.freq_base_swa": 1e3,
    },
    architecture="modern-bert",
    layers=4,
    biases=(),
)
ENCODERS = {
    "bert": varied(BERT, MEAN),
    "bert-first": varied(BERT, FIRST),
    "bert-reranker": varied(BERT, RANK),
    "nomic-bert": varied(
        BERT, MEAN | {"rope.freq_base": 1e3}, architecture="nomic-bert", biases=()
    ),
    "gemma-embedding": varied(QWEN3, MEAN | GEMMA_KEYS, architecture="gemma-embedding"),
    "nomic-bert-moe": varied(
        BERT, MEAN | EXPERTS | {"moe_every_n_layers": 2}, architecture="nomic-bert-moe"
    ),
    "modern-bert": varied(MODERN, FIRST),
    "modern-bert-reranker": varied(MODERN, RANK | {"hidden_activation": "silu"}),
    "gemma-embedding2": varied(
        GEMMA4,
        MEAN
        | {
            "attention.causal": False,
            "embedding_length_per_layer_input": 32,
            "embedding_length_out": 64,
        },
        architecture="gemma-embedding2",
        context=LIMIT,
        rope_divisors=(),
    ),
    "qwen3-last": varied(QWEN3, LAST),
    "qwen3-mean": varied(QWEN3, MEAN),
    "qwen3-reranker": varied(QWEN3, RANK),
}
RERANK_TEMPLATE = "<|im_start|>Query: {query}\nDocument: {document}<|im_end|>"
# The longest crosses two pages and the window. Each is framed by BOS and EOS.
TEXTS = [[1, *PROMPT[length : 2 * length], 2] for length in (1, 6, 127, 40)]
TEXTS.append([1, *PROMPT[2:], 2])


def write_encoder(path, name, kind="F32", edit=None):
    shape, random = ENCODERS[name], np.random.RandomState(2)

    def add(tensors, stem, *size, bias=False):
        values = random.uniform(-1, 1, size) * (3 / size[-1]) ** 0.5
        tensors[f"{stem}.weight"] = (values if len(size) > 1 else 1 + values).astype("f")
        if bias:
            tensors[f"{stem}.bias"] = random.uniform(-0.3, 0.3, size[0]).astype("f")

    def make_encoder(keys, tensors):
        keys |= {"tokenizer.ggml.add_eos_token": True, "tokenizer.ggml.token_type_count": 2}
        del keys["tokenizer.chat_template"]
        layers = [f"blk.{index}." for index in range(shape.layers)]
        if shape.architecture == "modern-bert":
            del tensors["blk.0.attn_norm.weight"]
            add(tensors, "token_embd_norm", 64)
            merge(tensors, ("attn_q", "attn_k", "attn_v"), "attn_qkv")
            merge(tensors, ("ffn_gate", "ffn_up"), "ffn_up")
        elif "bert" in name:
            has_gate = name == "nomic-bert"
            for unused in [
                n for n in tensors if "norm" in n or (re.search("gate(?!_inp)", n) and not has_gate)
            ]:
                del tensors[unused]
            norms = [f"{layer}{kind}_output_norm" for layer in layers for kind in ("attn", "layer")]
            for stem in "token_embd_norm", *norms:
                add(tensors, stem, 64, bias=True)
            add(tensors, "token_types", 2, 64)
        if shape.architecture == "bert":
            add(tensors, "position_embd", LIMIT, 64)
        if name == "gemma-embedding":
            for stem in (f"{layer}attn_{side}_norm" for layer in layers for side in "qk"):
                add(tensors, stem, 32)
            add(tensors, "dense_2", 96, 64)
            add(tensors, "dense_3", 64, 96)
        if name == "nomic-bert-moe":
            for unused in [n for n in tensors if re.match(r"blk.0.ffn|.*(_exps|_inp).bias", n)]:
                del tensors[unused]
            add(tensors, "blk.0.ffn_up", 96, 64, bias=True)
            add(tensors, "blk.0.ffn_down", 64, 96, bias=True)
            add(tensors, "blk.1.ffn_up_exps", 6, 96, 64)
            add(tensors, "blk.1.ffn_down_exps", 6, 64, 96)
        if name == "gemma-embedding2":
            for unused in [n for n in tensors if n.startswith(("nextn", "per_layer_token"))]:
                del tensors[unused]
            add(tensors, "output", 64, 64)
        if name == "modern-bert-reranker":
            add(tensors, "cls", 64, 64)
            add(tensors, "cls.norm", 64)
            add(tensors, "cls.output", 1, 64, bias=True)
        if name == "bert-reranker":
            add(tensors, "cls", 64, 64, bias=True)
            add(tensors, "cls.output", 1, 64, bias=True)
        if name == "qwen3-reranker":
            add(tensors, "cls.output", 2, 64)
            keys["qwen3.classifier.output_labels"] = ["yes", "no"]
            keys["tokenizer.chat_template.rerank"] = RERANK_TEMPLATE
        if edit:
            edit(keys, tensors)

    return write_model(
        path, shape, mixed_types() if kind == "mixed" else as_type(kind), make_encoder
    )
