"""The tokens that a picture of each size gets, and its place in a template."""

import random
import re
from dataclasses import replace
from functools import cache

import pytest

from jmodels_cli import JModelsError, Model
from jmodels_cli.chat.pictures import MARK, Run
from jmodels_cli.chat.templates import Chat
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.files.pictures import Picture
from jmodels_cli.vision import ENCODERS
from random_model import as_type
from random_projector import write_projector
from scripted import function, model_with, published
from tiny_seeing import SEEING, drawn, prompt_of, write_seeing

# These are the patch, the image size and any further keys of the published files.
REAL_SIZES = {
    "idefics3": (16, 512, 4, {"preproc_image_size": 2048}),
    "qwen2.5": (14, 28, 2, {}),
    "qwen3": (16, 32, 2, {}),
    "gemma3": (14, 896, 4, {}),
    "gemma4": (16, 224, 3, {}),
    "glm": (14, 28, 2, {}),
    "lfm2": (16, 256, 2, {}),
    "pixtral": (14, 1540, 2, {}),
}
# Lfm2VlImageProcessor gives each size these columns and rows of tiles, and this thumbnail.
LFM2 = {
    (30, 20): ((1, 1), (320, 224)),
    (300, 200): ((1, 1), (320, 224)),
    (700, 700): ((1, 1), (512, 512)),
    (740, 740): ((2, 2), (512, 512)),
    (1300, 1300): ((3, 3), (512, 512)),
    (1600, 400): ((4, 1), (1024, 256)),
    (900, 1200): ((2, 3), (416, 576)),
    (4000, 3000): ((3, 2), (576, 416)),
    (333, 2500): ((1, 8), (160, 1376)),
    (1920, 1080): ((4, 2), (672, 384)),
    (1000, 500): ((1, 1), (704, 352)),
    (2200, 1100): ((4, 2), (704, 352)),
}
PICTURE = Picture.of(drawn())


@pytest.fixture(scope="module")
def encoder_of(tmp_path_factory):
    @cache
    def make(name):
        patch, size, merge, keys = REAL_SIZES[name]
        shape = replace(SEEING[name][1], patch=patch, image_size=size, merge=merge, keys=keys)
        path = write_projector(tmp_path_factory.mktemp("real") / "p", shape, as_type("F16"))
        return ENCODERS[shape.kind](GGUFFile(path), "packed")

    return make


def runs(encoder, size, most=None):
    return [piece for piece in encoder.pieces(size, most) if isinstance(piece, Run)]


def sizes(count, ratio):
    generator = random.Random(0)
    for _ in range(count):
        long = round(2 ** generator.uniform(4, 11.5))
        size = long, max(1, round(long / ratio ** generator.random() ** 2))
        yield size if generator.random() < 0.5 else size[::-1]


@pytest.mark.parametrize("name", REAL_SIZES)
def test_any_size_gets_some_tokens_within_the_limit(encoder_of, name):
    least = {"idefics3": 64, "gemma3": 256}.get(name, 1)
    generator = random.Random(1)
    for size in *sizes(300, 5000), (1, 1), (100_000_000, 1):
        most = least + generator.choice([0, 5, 70, 300, 1000])
        assert 0 < sum(run.count for run in runs(encoder_of(name), size, most)) <= most
        assert 0 < sum(run.count for run in runs(encoder_of(name), size)) <= 4096
    if least > 1:
        with pytest.raises(JModelsError, match=f"at least {least} tokens"):
            runs(encoder_of(name), (50, 50), least - 1)


@pytest.mark.parametrize("name", ["idefics3", "qwen2.5", "qwen3", "gemma4", "pixtral"])
def test_token_counts_are_transformers(transformers, encoder_of, name):
    from PIL import Image

    edges = {"qwen2.5": (14, 4), "qwen3": (16, 64)}
    if name in edges:
        patch, least = edges[name]
        size = {"shortest_edge": least * 4 * patch**2, "longest_edge": 4096 * 4 * patch**2}
        processor = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=patch)
    elif name == "idefics3":
        edge = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
        processor = transformers.Idefics3ImageProcessorPil(**edge)
    elif name == "gemma4":
        processor = transformers.Gemma4ImageProcessorPil()
    else:
        processor = transformers.PixtralImageProcessorPil(
            size={"longest_edge": 1540}, patch_size=28
        )
    for size in sizes(12 if name == "idefics3" else 30, 12):
        found = processor([Image.new("RGB", size)], do_rescale=False, do_normalize=False)
        if name in edges:
            expected = len(found["pixel_values"]) // 4
        elif name == "idefics3":
            expected = 64 * len(found["pixel_values"][0])
        elif name == "gemma4":
            expected = found["num_soft_tokens_per_image"][0]
        else:
            expected = found["image_sizes"][0][0] * found["image_sizes"][0][1] // 28**2
        assert sum(run.count for run in runs(encoder_of(name), size)) == expected, size


def test_lfm2s_tiles(encoder_of):
    for size, (grid, thumbnail) in LFM2.items():
        *tiles, whole = runs(encoder_of("lfm2"), size)
        assert whole.tile.sizes == (thumbnail,)
        assert (tiles[0].tile.sizes if tiles else ((512, 512),)) == (tuple(512 * n for n in grid),)
        assert len(tiles) == (0 if grid == (1, 1) else grid[0] * grid[1])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen3.5-4B", "user\n[0]one [1]two<|im_end|>"),
        ("google-gemma-4-31B-it", "user\n[0]one[1]two<turn|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[INST][0]one [1]two[/INST]"),
        ("LFM2.5-Instruct", "user\n[0]one [1]two<|im_end|>"),
        ("google-gemma-2-2b-it", "user\n[0]one [1]two<end_of_turn>"),
    ],
)
def test_published_templates_keep_every_picture_in_its_place(tmp_path, name, expected):
    one, two = ({"type": "text", "text": text} for text in ("one ", "two"))
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {}}}
    messages = [
        {"role": "user", "content": [PICTURE, one, PICTURE, two]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": [one, PICTURE]},
        {"role": "assistant", "content": "seen"},
        # A user may write a template's own placeholder.
        {"role": "user", "content": [{"type": "text", "text": "[IMG] <|image|>"}, PICTURE]},
    ]
    with Model.load(model_with(tmp_path / "m", published(name))) as model:
        for chosen in messages[:4], messages:
            text, _ = model._loaded.chat_format.render(Chat(chosen, [function("look")]))
            assert list(map(int, MARK.findall(text))) == list(range(len(chosen) - 1))
        text, _ = model._loaded.chat_format.render(Chat(messages[:1]))
    assert expected in MARK.sub(lambda match: f"[{int(match[1])}]", text)


def test_no_text_can_stand_for_a_picture(tmp_path):
    with Model.load(write_seeing(tmp_path, "qwen3")) as model:
        prompt = prompt_of(model, "\ud801000 <|vision_start|>", [drawn()])
        assert len(prompt.pictures) == 1
        assert prompt.tokens.count(model.tokenize("<|vision_start|>", special=True)[-1]) == 1
        assert model.count_tokens("a", images=[drawn()]) == len(
            prompt_of(model, "a", [drawn()]).tokens
        )
        with pytest.raises(JModelsError, match=re.escape("the prompt is too long")):
            model.chat("a", images=[drawn(512, 512)] * 200)
