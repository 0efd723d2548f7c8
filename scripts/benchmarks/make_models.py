"""Makes the benchmark files with llama.cpp's llama-quantize, which must be on the PATH.

SmolLM2 has its real weights. The others are shapes: random weights in files with the sizes and
types of the real ones, which is right for speed, memory and load time, and for nothing else.
"""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import click

from fixtures import SMOLLM2, Shape, as_type, random_blocks, stream_model, write_model

GEMMA_KEYS = {"attention.sliding_window": 512, "rope.freq_base": 1e6}
GEMMA_1B = Shape("gemma3", 26, 1152, 6912, 4, 1, 256, 262144, context=32768, keys=GEMMA_KEYS)
GEMMA_270M = replace(GEMMA_1B, layers=18, width=640, feed_forward=2048)
LLAMA_1B = Shape(
    "llama",
    16,
    2048,
    8192,
    32,
    8,
    64,
    128256,
    "gpt2",
    131072,
    {"rope.freq_base": 5e5},
    rope_divisors=("rope_freqs",),
)
QWEN3_06B = Shape(
    "qwen3", 28, 1024, 3072, 16, 8, 128, 151936, "gpt2", 40960, {"rope.freq_base": 1e6}
)
QWEN35_KEYS = {
    "rope.freq_base": 1e7,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 16,
    "ssm.inner_size": 2048,
    "full_attention_interval": 4,
}
QWEN35_08B = Shape("qwen35", 24, 1024, 3584, 8, 2, 256, 248320, "gpt2", 262144, QWEN35_KEYS)
GEMMA4_KEYS = {
    **GEMMA_KEYS,
    "feed_forward_length": [6144] * 15 + [12288] * 20,
    "attention.sliding_window_pattern": [layer % 5 < 4 for layer in range(35)],
    "attention.shared_kv_layers": 20,
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "rope.dimension_count": 512,
    "rope.dimension_count_swa": 256,
    "rope.freq_base_swa": 1e4,
    "embedding_length_per_layer_input": 256,
    "final_logit_softcapping": 30.0,
}
GEMMA4_E2B = Shape(
    "gemma4",
    35,
    1536,
    0,
    8,
    1,
    512,
    262144,
    context=131072,
    keys=GEMMA4_KEYS,
    rope_divisors=("rope_freqs",),
)
# No published model: Qwen3's mixture of experts, cut down to 1.4B weights with 0.4B in use.
EXPERT_KEYS = {"expert_count": 64, "expert_used_count": 8, "expert_feed_forward_length": 512}
SMALL_MOE = replace(
    QWEN3_06B, architecture="qwen3moe", layers=12, kv_heads=4, keys=QWEN3_06B.keys | EXPERT_KEYS
)

# These two have the real models' layers, but fewer of them.
GPT_OSS_KEYS = {
    "expert_count": 32,
    "expert_used_count": 4,
    "expert_feed_forward_length": 2880,
    "attention.sliding_window": 128,
    "rope.freq_base": 1.5e5,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
}
GPT_OSS = Shape(
    "gpt-oss",
    4,
    2880,
    2880,
    64,
    8,
    64,
    201088,
    "gpt2",
    131072,
    GPT_OSS_KEYS,
    False,
    ("attn", "ffn"),
)
GRANITE_KEYS = {
    "attention.head_count_kv": [4 * (layer % 10 == 5) for layer in range(20)],
    "attention.scale": 1 / 128,
    "embedding_scale": 12.0,
    "logit_scale": 6.0,
    "residual_scale": 0.22,
    "rope.scaling.finetuned": False,
    "ssm.conv_kernel": 4,
    "ssm.group_count": 1,
    "ssm.inner_size": 3072,
    "ssm.state_size": 128,
    "ssm.time_step_rank": 48,
}
GRANITE_HYBRID = Shape(
    "granitehybrid", 20, 1536, 4096, 12, 4, 128, 100352, "gpt2", 131072, GRANITE_KEYS
)
# Ternary Bonsai 27B's layers, which are Qwen3.5-27B's, and GLM-4.7-Flash's with a quarter of its
# experts. Their heads are small enough not to hide the layers' speed.
BONSAI_KEYS = QWEN35_KEYS | {"ssm.time_step_rank": 48, "ssm.inner_size": 6144}
BONSAI = Shape(
    "qwen35", 4, 5120, 17408, 24, 4, 256, 16384, "gpt2", 262144, BONSAI_KEYS, False, rotated_in=1024
)
GLM_FLASH_KEYS = {
    "attention.value_length": 512,
    "attention.key_length_mla": 256,
    "attention.value_length_mla": 256,
    "attention.kv_lora_rank": 512,
    "attention.q_lora_rank": 768,
    "rope.dimension_count": 64,
    "rope.freq_base": 1e6,
    "leading_dense_block_count": 1,
    "expert_count": 16,
    "expert_used_count": 4,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 1536,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.8,
}
GLM_FLASH = Shape(
    "deepseek2", 6, 2048, 10240, 20, 1, 576, 16384, "gpt2", 202752, GLM_FLASH_KEYS, False
)
# llama-quantize needs an importance matrix and an hour for most of these. So the layers are random
# blocks of one type, under a Q4_K head that is small enough not to hide their speed.
LOW_BITS = [
    "IQ3_S",
    "IQ3_XXS",
    "IQ2_S",
    "IQ2_XS",
    "IQ2_XXS",
    "IQ1_S",
    "IQ1_M",
    "TQ1_0",
    "TQ2_0",
    "NVFP4",
    "Q1_0",
]
LLAMA_LAYERS = replace(LLAMA_1B, layers=8, vocabulary=8192)

MODELS: dict[str, tuple[Shape | str, tuple[str, ...]]] = {
    "smollm2-135m": (SMOLLM2, ("Q8_0", "Q4_K_M", "Q4_0")),
    "smollm2-1.7b": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", ("Q4_K_M",)),
    "gemma-3-270m-shape": (GEMMA_270M, ("Q5_K_M",)),
    "gemma-3-1b-shape": (GEMMA_1B, ("Q4_K_M",)),
    "llama-3.2-1b-shape": (LLAMA_1B, ("Q4_K_M", "Q4_0", "Q8_0", "IQ4_XS")),
    "qwen3-0.6b-shape": (QWEN3_06B, ("Q4_K_M",)),
    "qwen3.5-0.8b-shape": (QWEN35_08B, ("Q4_K_M",)),
    "qwen3moe-1.4b-shape": (SMALL_MOE, ("Q4_K_M",)),
    "gemma-4-e2b-shape": (GEMMA4_E2B, ("Q4_K_M",)),
    "granite-4-h-20-layers-shape": (GRANITE_HYBRID, ("Q4_K_M",)),
    "glm-4.7-flash-6-layers-shape": (GLM_FLASH, ("Q4_K_M",)),
}
# Each of these files has a shape, a type for the matrices whose names match, and one for the rest.
RANDOM_BLOCKS = {
    "gpt-oss-4-layers-shape-MXFP4": (GPT_OSS, "_exps", "MXFP4", "Q8_0"),
    "bonsai-4-layers-shape-Q2_0": (BONSAI, "blk", "Q2_0", "Q2_0"),
    **{f"llama-8-layers-shape-{kind}": (LLAMA_LAYERS, "blk", kind, "Q4_K") for kind in LOW_BITS},
}


def write_random_blocks(path: Path, shape: Shape, pattern: str, matching: str, other: str) -> None:
    encoders = {kind: random_blocks(kind) for kind in (matching, other)}
    stream_model(
        path,
        shape,
        lambda name, values: encoders[matching if pattern in name else other](name, values),
    )


def model_file(folder: Path, name: str) -> Path:
    """Makes the file if it is not there yet."""
    file = folder / f"{name}.gguf"
    partial = folder / "partial.gguf"
    if file.exists():
        return file
    folder.mkdir(parents=True, exist_ok=True)
    if name in RANDOM_BLOCKS:
        write_random_blocks(partial, *RANDOM_BLOCKS[name])
        return partial.replace(file)
    model, _, kind = name.rpartition("-")
    shape, _ = MODELS[model]
    source = folder / "source.gguf"
    if isinstance(shape, Shape):
        write_model(source, shape, as_type("F16"))
    else:
        convert = [sys.executable, "-m", "jmodels_cli", "convert", shape, str(source)]
        subprocess.run([*convert, "--type", "F16", "--force"], check=True)
    subprocess.run(["llama-quantize", source, partial, kind], check=True, capture_output=True)
    source.unlink()
    return partial.replace(file)


NAMES = [f"{name}-{kind}" for name, (_, kinds) in MODELS.items() for kind in kinds] + [
    *RANDOM_BLOCKS
]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, required=True, type=click.Choice(NAMES), metavar="NAME...")
def main(folder: Path, names: tuple[str, ...]) -> None:
    for name in names:
        click.echo(model_file(folder, name))


if __name__ == "__main__":
    main()
