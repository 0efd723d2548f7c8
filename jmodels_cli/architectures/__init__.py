"""One module for each family of architectures, named as in GGUF. Each has `build(network)`."""

from collections.abc import Callable

from jmodels_cli.architectures import (
    bert,
    deepseek2,
    gemma2,
    gemma3,
    gemma4,
    glm4,
    gpt2,
    gpt_oss,
    granite,
    inkling2,
    lfm2,
    lfm3,
    llama,
    mistral3,
    modern_bert,
    muse_glimmer,
    nemotron_h,
    phi3,
    qwen,
    qwen35,
    smollm3,
)
from jmodels_cli.architectures.layers.network import HiddenRows, Join, Network
from jmodels_cli.architectures.layers.unused_keys import check_unused_keys
from jmodels_cli.engine.graph import Graph
from jmodels_cli.engine.program import buffer_bytes
from jmodels_cli.engine.weights import DEFAULT_NUMERICS, Numerics
from jmodels_cli.errors import JModelsError, mebibytes
from jmodels_cli.files.adapters import Adapter, is_adapter
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.options import DEFAULT_BATCH_SIZE

BUILDERS = {
    **dict.fromkeys(("bert", "nomic-bert", "nomic-bert-moe"), bert.build),
    "deepseek2": deepseek2.build,
    "gemma2": gemma2.build,
    **dict.fromkeys(("gemma3", "gemma-embedding"), gemma3.build),
    "gemma4": gemma4.build,
    "gemma-embedding2": gemma4.build_encoder,
    "glm4": glm4.build,
    "gpt2": gpt2.build,
    "gpt-oss": gpt_oss.build,
    **dict.fromkeys(("granite", "granitehybrid", "granitemoe"), granite.build),
    **dict.fromkeys(("inkling2", "inkling2_loop"), inkling2.build),
    **dict.fromkeys(("lfm2", "lfm2moe"), lfm2.build),
    "lfm3": lfm3.build,
    "llama": llama.build,
    "mistral3": mistral3.build,
    "modern-bert": modern_bert.build,
    "muse-glimmer": muse_glimmer.build,
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), nemotron_h.build),
    "phi3": phi3.build,
    **dict.fromkeys(("qwen2", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), qwen.build),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), qwen35.build),
    "smollm3": smollm3.build,
}

# These draft from another model's hidden states. Each has that model's architecture, the rows of
# which it needs the states, and its builder.
DRAFT_HEADS: dict[str, tuple[str, HiddenRows, Callable[[Network, Network], Join]]] = {
    "gemma4-assistant": ("gemma4", "wanted", gemma4.build_draft_head),
    "qwen35": ("qwen35", "every", qwen35.build_draft_head),
    "qwen35moe": ("qwen35moe", "every", qwen35.build_draft_head),
}

# Encoders of images and sound, their projectors, and heads that draft tokens.
NOT_FOR_TEXT = "v.", "a.", "mm.", "mtp.", "model.vision_tower."
LEAST_WORKING_MEMORY = 128 << 20
LOGIT_ROWS = 32  # The longest draft has this many.


def build_network(
    file: GGUFFile,
    numerics: Numerics = DEFAULT_NUMERICS,
    ctx_size: int | None = None,
    head: GGUFFile | None = None,
    adapter: Adapter | None = None,
) -> Network:
    """Checks the file and lays the model out, without reading its matrices. `head` has the draft
    head that the model will feed."""
    name = file.metadata.text("general.architecture")
    if is_adapter(file):
        raise JModelsError("the file is a LoRA adapter; name its base model, and give it as --lora")
    if name == "clip":
        raise JModelsError("the file is a projector; name its model, and give it as --mmproj")
    if is_draft_head(file):
        raise JModelsError("the file only drafts tokens for another model; give it as --draft")
    if name not in BUILDERS:
        raise JModelsError(f"unknown architecture {name!r}; jmodels runs {', '.join(BUILDERS)}")
    network = Network(file, name, numerics, ctx_size, adapter=adapter)
    if head:
        needed, network.shows_hidden, _ = DRAFT_HEADS[head.metadata.text("general.architecture")]
        if needed != name:
            raise JModelsError(f"the draft file is for a {needed} model, and this one is {name}")
    BUILDERS[name](network)
    network.weights.skip(*NOT_FOR_TEXT)
    network.weights.check_all_used()
    network.bases.check_all_applied(network.weights.read)
    check_unused_keys(file.metadata, name)
    network.graph.finish()
    _check_network(network, file.size)
    return network


def has_draft_head(file: GGUFFile) -> bool:
    """Some publishers strip the block, and leave the key that counts it."""
    first_tensors = "nextn.eh_proj.weight", "nextn.pre_projection.weight"
    is_known = file.metadata.text("general.architecture") in DRAFT_HEADS
    return is_known and any(name.endswith(first_tensors) for name in file.tensors)


def is_draft_head(file: GGUFFile) -> bool:
    """Says whether the file has a draft head, and no model for it to draft for."""
    is_model = file.metadata.text("general.architecture") in BUILDERS
    return has_draft_head(file) and not (is_model and "blk.0.attn_norm.weight" in file.tensors)


def build_draft_head(file: GGUFFile, target: Network) -> tuple[Network, Join]:
    """Keys and tensors that it does not use are no error, since no answer depends on it."""
    name = file.metadata.text("general.architecture")
    keys = file.metadata.section(name)
    keys.integer("nextn_predict_layers")
    width = keys.integer("embedding_length" if name in BUILDERS else "embedding_length_out")
    if width != target.width:
        raise JModelsError(
            f"the draft file is for a model of width {width}, and this one's is {target.width}"
        )
    network = Network(file, name, DEFAULT_NUMERICS, None, target)
    join = DRAFT_HEADS[name][2](network, target)
    network.graph.finish()
    _check_network(network, file.size + target.weights.size)
    return network, join


def _check_network(network: Network, file_size: int) -> None:
    logits = LOGIT_ROWS * 4 * network.vocabulary_size
    check_proportions(network.graph, network.weights.padding + logits, file_size)


def check_proportions(graph: Graph, other_bytes: int, file_size: int) -> None:
    """A few kilobytes of weights can call for gigabytes of state, if their shapes are freakish.
    Trained models stay far below their own size."""
    allowed = max(file_size, LEAST_WORKING_MEMORY)
    needed = buffer_bytes(graph, DEFAULT_BATCH_SIZE) + graph.cache.size(1) + other_bytes
    if needed > allowed:
        raise JModelsError(
            f"the model's shapes call for {mebibytes(needed)} of working memory, and the limit for "
            f"a file of its size is {mebibytes(allowed)}; it is not a trained model"
        )
