"""Each encoder and its language model against transformers, from the pixels to the logits.

The random checkpoints get the names that the gguf package gives them.
"""

import re

import numpy as np
import pytest
from gguf import MODEL_ARCH_NAMES, TensorNameMap
from PIL import Image

from jmodels_cli import Model
from jmodels_cli.files.safetensors import neighbouring_pairs
from random_projector import GEMMA4_POSITIONS
from reference import mean_kl
from tiny import VOCABULARY
from tiny_seeing import SEEING, answer_logits, drawn, prompt_of, write_seeing

IMAGE, START = VOCABULARY - 9, VOCABULARY - 1
HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PICTURES = [drawn(150, 83, 1), drawn(41, 70, 2)]
QUESTION = "what is in these"
SEES = re.compile(r"vis(ual|ion)|multi_modal")


def rope(theta=1e4, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **more}}


def configuration(name):
    """Returns the model's type, what its text has beside the sizes, its tower, and the rest."""
    text, tower = SEEING[name]
    sections = text.keys.get("rope.dimension_sections", [])[:3]
    sizes = {"hidden_size": tower.width, "intermediate_size": tower.feed_forward}
    sizes["patch_size"] = tower.patch
    usual = sizes | {"num_hidden_layers": tower.blocks, "num_attention_heads": tower.heads}
    qwen = sizes | {"depth": tower.blocks, "num_heads": tower.heads, "out_hidden_size": text.width}
    qwen3 = qwen | {"num_position_embeddings": (tower.image_size // tower.patch) ** 2}
    marks = {"image_token_id": IMAGE, "vision_start_token_id": START}
    if name == "qwen2.5":
        windows = {"window_size": 32, "fullatt_block_indexes": [1]}
        return "qwen2_5_vl", rope(mrope_section=sections), qwen | windows, marks
    if name == "qwen3":
        deep = {"deepstack_visual_indexes": list(tower.deep_blocks)}
        return "qwen3_vl", rope(mrope_section=sections), qwen3 | deep, marks
    if name == "qwen3.5":
        delta = {f"linear_{kind}_head_dim": 32 for kind in ("key", "value")}
        delta |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
        own = rope(mrope_section=sections, partial_rotary_factor=0.5) | delta
        return "qwen3_5", own, qwen3, marks
    if name == "glm":
        own = rope(mrope_section=sections, partial_rotary_factor=0.5)
        return "glm_ocr", own, qwen | {"rms_norm_eps": 1e-6}, {"image_token_id": IMAGE}
    if name == "gemma3":
        whole = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
        ropes = {"full_attention": whole, "sliding_attention": rope()["rope_parameters"]}
        own = {"sliding_window": 150, "query_pre_attn_scalar": 32, "rope_parameters": ropes}
        vision = usual | {"image_size": tower.image_size, "vision_use_head": False}
        return "gemma3", own, vision, {"image_token_index": IMAGE, "mm_tokens_per_image": 64}
    if name == "lfm2":
        kv_heads = text.keys["attention.head_count_kv"]
        own = rope() | {"norm_eps": 1e-6, "block_auto_adjust_ff_dim": False}
        own["layer_types"] = ["full_attention" if count else "conv" for count in kv_heads]
        own["num_key_value_heads"] = max(kv_heads)
        own["conv_L_cache"] = text.keys["shortconv.l_cache"]
        vision = usual | {"num_patches": 100, "vision_use_head": False}
        return "lfm2_vl", own, vision, {"image_token_id": IMAGE, "projector_hidden_size": 96}
    if name == "pixtral":
        vision = usual | {"image_size": tower.image_size, "hidden_act": "silu"}
        own = rope() | {"sliding_window": None}
        return "mistral3", own, vision | {"model_type": "pixtral"}, {"image_token_index": IMAGE}

    is_small = name == "gemma4-small"
    own = {
        "head_dim": 32,
        "global_head_dim": 64,
        "sliding_window": 150,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "final_logit_softcapping": 30.0,
        "use_bidirectional_attention": None if is_small else "vision",
    }
    if name == "gemma4-unified":
        vision = {"mm_embed_dim": 64, "output_proj_dims": 64, "patch_size": tower.patch}
        return "gemma4_unified", own, vision, {"image_token_id": IMAGE}
    own["hidden_size_per_layer_input"] = 32 * is_small
    own["vocab_size_per_layer_input"] = VOCABULARY
    vision = usual | {"num_key_value_heads": tower.heads, "head_dim": tower.width // tower.heads}
    vision |= {"use_clipped_linears": is_small, "standardize": not is_small}
    return (
        "gemma4",
        own,
        vision | {"position_embedding_size": GEMMA4_POSITIONS},
        {"image_token_id": IMAGE},
    )


def random_model(transformers, name):
    import torch

    shape = SEEING[name][0]
    kind, own, vision, rest = configuration(name)
    text = {
        "vocab_size": VOCABULARY,
        "hidden_size": shape.width,
        "intermediate_size": shape.feed_forward,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "rms_norm_eps": 1e-6,
        "pad_token_id": 0,
    }
    if name == "pixtral":
        text["model_type"] = "mistral"
    config = transformers.AutoConfig.for_model(
        kind, text_config=text | own, vision_config=vision, **rest
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for key, values in model.state_dict().items():
        noise = torch.randn_like(values)
        if re.search("_(min|max)$", key):
            values.copy_((2 + noise.abs()) * (1 if key.endswith("max") else -1))
        elif values.ndim <= 1:
            values += 0.2 * noise
            values *= 0.2 if kind.startswith("gemma4") and "q_norm" in key else 1
        else:
            is_table = re.search("pos(ition)?_embed|conv(1d)?\\.weight", key)
            values.copy_(noise * (0.4 if is_table else values[0].numel() ** -0.5))
    return model


def inputs_of(transformers, name, tiles):
    """transformers resizes, but for LFM2, whose processor needs torchvision. That gets our tiles,
    which test_layouts.py holds to its sizes."""
    tower = SEEING[name][1]
    patch = {"patch_size": tower.patch}
    if name.startswith(("qwen", "glm")):
        least, most = {"qwen2.5": 4, "glm": 8}.get(name, 4), 4096
        frames = 1 + (name == "glm")
        size = {"shortest_edge": frames * least * 64, "longest_edge": frames * most * 64}
        kind = "Glm46V" if name == "glm" else "Qwen2VL"
        processor = getattr(transformers, f"{kind}ImageProcessorPil")(size=size, **patch, **HALF)
    elif name == "gemma3":
        size = dict.fromkeys(("height", "width"), tower.image_size)
        processor = transformers.Gemma3ImageProcessorPil(size=size)
    elif name == "gemma4-unified":  # Its own needs torchvision too, and cuts the same patches.
        processor = transformers.Gemma4ImageProcessorPil(patch_size=12, pooling_kernel_size=1)
    elif name.startswith("gemma4"):
        processor = transformers.Gemma4ImageProcessorPil(**patch)
    elif name == "pixtral":
        size = {"longest_edge": tower.image_size}
        processor = transformers.PixtralImageProcessorPil(size=size, patch_size=8, **HALF)
    else:
        processor = transformers.Siglip2ImageProcessorPil(
            do_resize=False, max_num_patches=1024, **patch
        )
    found = dict(processor(tiles if name == "lfm2" else PICTURES, return_tensors="pt"))
    return {key: value for key, value in found.items() if not key.startswith("num_")}


def tiles_of(prompt):
    for placed in prompt.pictures:
        for _, run in placed.runs:
            tile = run.tile
            resized = placed.layout.picture.pixels().resize(*tile.sizes, Image.Resampling.BILINEAR)
            corners = tile.left, tile.top, tile.left + tile.columns, tile.top + tile.rows
            yield resized.crop([4 * corner for corner in corners])


def names_of(architecture):
    [key] = (key for key, name in MODEL_ARCH_NAMES.items() if name == architecture)
    suffixes = ".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"
    names = TensorNameMap(key, 8)
    return lambda *spellings: next(
        filter(None, (names.get_name(s, suffixes) for s in spellings)), None
    )


def text_tensors(model, shape):
    name_of, tensors = names_of(shape.architecture), {}
    for key, tensor in model.state_dict().items():
        if SEES.search(key):
            continue
        key = key.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
        name = (
            name_of(key, f"{key}.weight") if "layer_scalar" not in key else name_of(f"{key}.weight")
        )
        values = tensor.numpy()
        if "conv" in name:
            values = values.squeeze()
        if name.endswith("ssm_a"):
            values = -np.exp(values)
        if shape.architecture in ("qwen35", "gemma3") and re.search(r"(?<!ssm_)norm\.weight", name):
            values = values + 1
        if re.search(r"attn_[qk]\.", name) and shape.architecture == "mistral3":
            values = values[neighbouring_pairs(len(values), shape.head_size)]
        if re.search(r"attn_[qk]\.", name) and shape.architecture == "glm4":
            head = [*range(0, 16, 2), *range(1, 16, 2), *range(16, 32)]
            values = values.reshape(-1, 32, shape.width)[:, head].reshape(values.shape)
        tensors[name] = np.ascontiguousarray(values)
    if shape.architecture == "gemma4":
        tensors["rope_freqs.weight"] = np.array([1] * 8 + [1e30] * 24, np.float32)
    return tensors


# The converter does these itself, and the gguf package knows the rest.
PROJECTOR_NAMES = {
    r".*merger\.(linear_fc1|mlp\.0)": "mm.0",
    r".*merger\.(linear_fc2|mlp\.2)": "mm.2",
    r".*visual\.merger\.norm": "v.post_ln",
    r".*deepstack_merger_list\.0\.(linear_)?": "v.deepstack.0.",
    r".*deepstack_merger_list\.1\.(linear_)?": "v.deepstack.2.",
    r".*mm_input_projection_weight": "mm.input_projection.weight",
    r".*projector\.layer_norm": "mm.input_norm",
    r".*(position_embedding_table|pos_embedding)$": "v.position_embd.weight",
    r".*patch_ln": "v.patch_norm.",
    r".*pos_norm": "v.patch_norm.3",
    r".*patch_dense": "v.patch_embd",
    r".*embedding_projection": "mm.input_projection",
}


def projector_tensors(model, tower):
    name_of, tensors = names_of("clip"), {}
    for key, tensor in model.state_dict().items():
        if not SEES.search(key):
            continue
        values = np.atleast_1d(tensor.numpy())
        key = key.replace(".linear.weight", ".weight")
        bare = key.removeprefix("model.")
        own = (re.sub(old, new, key) for old, new in PROJECTOR_NAMES.items() if re.match(old, key))
        gemma4 = key.replace("model.vision_tower.encoder.", "vision_model.model.")
        siglip = bare.replace("vision_tower.", "vision_tower.vision_model.")
        name = next(own, None) or name_of(
            gemma4 if tower.kind == "gemma4v" else "", bare, key, siglip
        )
        assert name, key
        if "soft_emb_norm" in name:
            values = values + 1
        if tower.kind == "pixtral" and re.search(r"attn_[qk]\.", name):
            values = values[neighbouring_pairs(len(values), tower.width // tower.heads)]
        if tower.kind == "gemma4uv" and name == "v.position_embd.weight":
            values = values.swapaxes(0, 1)
        if values.ndim == 5:
            values, tensors[f"{name}.1"] = values[:, :, 0], values[:, :, 1].copy()
        elif name.startswith("v.patch_norm.1") or (
            name == "v.patch_embd.weight" and values.ndim == 2
        ):
            by_channel = values.reshape(*values.shape[:-1], -1, 3).swapaxes(-1, -2)
            square = len(values), 3, tower.patch, tower.patch
            values = by_channel.reshape(values.shape if tower.kind == "gemma4uv" else square)
        tensors[name] = np.ascontiguousarray(values)
    return tensors


def replacing(tensors):
    return lambda _, found: (found.clear(), found.update(tensors))


@pytest.mark.parametrize("name", [name for name in SEEING if name != "idefics3"])
def test_logits(transformers, tmp_path, monkeypatch, name):
    import torch

    theirs = random_model(transformers, name)
    text, tower = SEEING[name]
    edits = replacing(text_tensors(theirs, text)), replacing(projector_tensors(theirs, tower))
    with Model.load(write_seeing(tmp_path, name, "F32", *edits)) as model:
        prompt = prompt_of(model, QUESTION, PICTURES)
        found, result = answer_logits(model, QUESTION, monkeypatch, images=PICTURES)
        swapped, _ = answer_logits(model, QUESTION, monkeypatch, images=PICTURES[::-1])

    ids = torch.tensor([prompt.tokens + result.token_ids[:-1]])
    inputs = inputs_of(transformers, name, list(tiles_of(prompt)) if name == "lfm2" else None)
    if name.startswith(("qwen", "glm", "gemma")):
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (ids < 0).long()
    with torch.no_grad():
        logits = theirs(input_ids=ids.where(ids >= 0, IMAGE), **inputs).logits
    expected = logits[0, -len(found) :].numpy()
    assert mean_kl(expected, found) < 2e-6
    assert mean_kl(expected[:1], swapped[:1]) > 1e-4
