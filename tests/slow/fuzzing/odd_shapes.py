"""Models whose sizes agree with each other, and are odd: what gets past the checks and into C."""

import math
from dataclasses import replace

from fuzzing.seeds import NAMES
from jmodels_cli import Model
from jmodels_cli.options import KV_TYPES, POLICIES
from random_model import write_model
from support import assert_same_bits
from tiny import PROMPT, TINY, mixed_types

WIDTHS = [1, 2, 7, 16, 31, 32, 33, 64, 96, 128, 255, 256, 257, 288, 512]
SIZES = {
    "width": WIDTHS,
    "feed_forward": WIDTHS,
    "heads": [1, 2, 4, 6, 12, 64, 128],
    "kv_heads": [1, 2],
    "head_size": [1, 2, 3, 17, 32, 33, 66, 511, 512, 576],
    "vocabulary": [300, 320, 321],
}
KEYS = {
    "attention.kv_lora_rank": [32, 96, 512],
    "attention.q_lora_rank": WIDTHS,
    "attention.relative_extent": [1, 5, 128, 129],
    "attention.relative_length": [1, 3, 32, 33],
    "attention.value_length_mla": [1, 17, 64],
    "attn_res.block_size": [1, 2, 3],
    "loop.gate_rank": WIDTHS,
    "attention.key_length_swa": [2, 33, 64, 512],
    "attention.shared_kv_layers": [0, 1, 2, 4, 6],
    "attention.sliding_window": [1, 2, 127, 128, 129],
    "embedding_length_per_layer_input": WIDTHS,
    "expert_count": [2, 3, 33, 70],
    "expert_feed_forward_length": WIDTHS,
    "expert_shared_feed_forward_length": WIDTHS,
    "expert_used_count": [1, 2, 3, 33],
    "full_attention_interval": [1, 2, 9],
    "moe_latent_size": WIDTHS,
    "rope.scaling.original_context_length": [3, 128],
    "rope.dimension_count": [2, 3, 6, 32],
    "rope.dimension_count_swa": [2, 3, 32],
    "shortconv.l_cache": [1, 2, 9, 200],
    "ssm.conv_kernel": [1, 2, 9],
    "ssm.group_count": [1, 3, 7],
    "ssm.inner_size": [32, 96, 480],
    "ssm.state_size": [2, 32, 96, 512],
    "ssm.time_step_rank": [1, 5],
}
MOST_WEIGHTS = 1 << 21


def shapes(random, folder):
    shape = _odd_shape(random)
    path = write_model(folder / "model", shape, mixed_types(random.randrange(99)))
    tokens = [token % shape.vocabulary for token in PROMPT[: random.choice([1, 9, 14, 40, 131])]]
    policy, rows = random.choice(POLICIES), sorted({random.randrange(len(tokens)), len(tokens) - 1})
    kv_type = random.choice(KV_TYPES)

    def logits(**settings):
        with Model.load(path, policy=policy, kv_type=kv_type, **settings) as model:
            return model.logits(tokens, rows=rows)

    first = logits(threads=random.randint(2, 5), batch_size=random.choice([13, 50, 256]))
    isa = "scalar" if len(tokens) < 10 else "auto"
    assert_same_bits(
        logits(isa=isa, threads=3, decode_threads=2, batch_size=random.choice([1, 3, 9])), first
    )


def _odd_shape(random):
    while True:
        shape = TINY[random.choice(NAMES)]
        sizes = {name: random.choice(SIZES[name]) for name in random.sample(list(SIZES), 2)}
        keys = {
            key: random.choice(KEYS[key]) if key in KEYS and random.random() < 0.3 else value
            for key, value in shape.keys.items()
        }
        if random.random() < 0.2:
            keys["attention.value_length"] = random.choice(SIZES["head_size"])
        shape = replace(shape, **sizes, keys=keys)
        counts = [math.prod(size) for _, size in shape.tensors()]
        if all(counts) and sum(counts) < MOST_WEIGHTS:
            return shape
