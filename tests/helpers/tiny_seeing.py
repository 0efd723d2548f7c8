"""Small seeded models that see, and pictures to show them."""

import base64
import io
from dataclasses import replace

import numpy as np
from PIL import Image

from jmodels_cli.chat.messages import user_message
from jmodels_cli.chat.templates import Chat
from jmodels_cli.files.pictures import Picture
from jmodels_cli.generation.answer import Answer
from random_model import as_type, write_model
from random_projector import TowerShape, add_markers, write_projector
from tiny import GEMMA4, TINY, varied


def tower(kind, patch, merge, image_size, text_width=64, **more):
    """Its heads of 24 fill no whole vector, as the real ones of 72 do not."""
    return TowerShape(kind, 3, 96, 80, 4, patch, merge, image_size, text_width, **more)


QWEN3 = tower("qwen3vl_merger", 4, 2, 24, keys={"image_min_pixels": 256})
SEEING = {
    "idefics3": (
        replace(TINY["smollm3"], architecture="llama", layers=2),
        tower("idefics3", 4, 2, 32, keys={"preproc_image_size": 96}),
    ),
    "qwen2.5": (
        TINY["qwen2vl"],
        tower("qwen2.5vl_merger", 4, 2, 24, 128, keys={"n_wa_pattern": 2, "window_size": 32}),
    ),
    "qwen3": (
        varied(TINY["qwen3vl"], {"n_deepstack_layers": 2}, layers=3),
        replace(QWEN3, deep_blocks=(0, 2)),
    ),
    "qwen3.5": (varied(TINY["qwen35"], {"ssm.time_step_rank": 2, "ssm.inner_size": 64}), QWEN3),
    "gemma3": (TINY["gemma3"], tower("gemma3", 4, 2, 64)),
    "gemma4": (GEMMA4, tower("gemma4v", 4, 3, 224)),
    "gemma4-small": (
        varied(GEMMA4, {"embedding_length_per_layer_input": 32}),
        tower("gemma4v", 4, 3, 224),
    ),
    "gemma4-unified": (GEMMA4, replace(tower("gemma4uv", 4, 3, 224, 64), blocks=0, width=64)),
    "glm": (TINY["glm4-ocr"], tower("glm4v", 4, 2, 24)),
    "lfm2": (TINY["lfm2"], tower("lfm2", 2, 2, 20)),
    "pixtral": (
        replace(TINY["mistral3"], keys={}),
        tower("pixtral", 4, 2, 100),
    ),
}


def write_seeing(folder, name, kind="Q8_0", edit_model=None, edit_projector=None):
    """Returns the model's path. Its projector lies beside it."""
    shape, tower_shape = SEEING[name]

    def edit(keys, tensors):
        add_markers(keys, tower_shape.kind)
        if edit_model:
            edit_model(keys, tensors)

    folder.mkdir(exist_ok=True)
    write_projector(
        folder / f"mmproj-{name}-{kind}.gguf", tower_shape, as_type(kind), edit_projector
    )
    return write_model(folder / f"{name}-{kind}.gguf", shape, as_type(kind), edit)


def drawn(width=90, height=60, seed=0):
    """Blocks of colour under noise, so that every patch differs, as does every way up."""
    random = np.random.RandomState(seed)
    blocks = random.randint(200, size=(height // 7 + 1, width // 7 + 1, 3))
    pixels = blocks.repeat(7, 0).repeat(7, 1)[:height, :width]
    return Image.fromarray((pixels + random.randint(56, size=pixels.shape)).astype(np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def prompt_of(model, text, images):
    message = user_message(text, list(map(Picture.of, images)))
    return model._loaded.chat_format.encode(Chat([message]))


def answer_logits(model, messages, patch, **options):
    """Returns the logits from which each token of an answer was picked, and the result."""
    rows = []
    take = Answer.take

    def watched(self, logits, attempt):
        rows.append(logits.copy())
        return take(self, logits, attempt)

    with patch.context() as within:
        within.setattr(Answer, "take", watched)
        result = model.chat(messages, **{"max_tokens": 6, "ignore_eos": True, **options}).result()
    return np.array(rows), result
