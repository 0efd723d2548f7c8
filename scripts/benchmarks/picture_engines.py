"""One engine's side of pictures.py: ENGINE MODEL PROJECTOR SETTING THREADS.

For each path that comes on stdin, it prints the seconds from that picture to the first token, and
the prompt's tokens. Each engine is imported only if it is asked for, since their Pythons differ.
"""

import ctypes
import json
import sys
import time
from collections.abc import Callable
from typing import Any

from PIL import Image

QUESTION = "What does the text say?"

# It takes a picture's path, computes the first token, and returns the prompt's length.
Engine = Callable[[str], int]


def jmodels(model: str, projector: str, isa: str, threads: int) -> Engine:
    from jmodels_cli import Model

    loaded = Model.load(model, mmproj=projector, threads=threads, isa=isa)
    loaded._loaded.sight.load()

    def look(path: str) -> int:
        stream = loaded.generate(QUESTION, images=[path], max_tokens=1, prompt_cache=False)
        return stream.result().prompt_tokens

    return look


def llama_cpp(model: str, projector: str, flash: str, threads: int) -> Engine:
    from llama_cpp import Llama, mtmd_cpp

    sizes = {"n_ctx": 4096, "n_threads": threads, "n_threads_batch": threads}
    loaded = Llama(model, flash_attn=flash == "1", verbose=False, **sizes)
    loaded.eval([5] * 8)  # This faults the weights in.
    settings = mtmd_cpp.mtmd_context_params_default()
    settings.use_gpu = settings.warmup = settings.print_timings = False
    settings.n_threads = threads
    settings.flash_attn_type = int(flash)
    context = mtmd_cpp.mtmd_init_from_file(projector.encode(), loaded.model, settings)
    prompt = mtmd_cpp.mtmd_default_marker() + QUESTION.encode()

    def look(path: str) -> int:
        loaded._ctx.kv_cache_clear()
        image = Image.open(path).convert("RGB")
        pixels = (ctypes.c_ubyte * (3 * image.width * image.height)).from_buffer_copy(
            image.tobytes()
        )
        bitmaps = (ctypes.c_void_p * 1)(mtmd_cpp.mtmd_bitmap_init(*image.size, pixels))
        text = mtmd_cpp.mtmd_input_text(prompt, len(prompt), True, True)
        chunks = mtmd_cpp.mtmd_input_chunks_init()
        assert not mtmd_cpp.mtmd_tokenize(context, chunks, ctypes.byref(text), bitmaps, 1)
        end = ctypes.byref(ctypes.c_int())
        assert not mtmd_cpp.mtmd_helper_eval_chunks(
            context, loaded.ctx, chunks, 0, 0, 512, True, end
        )
        return int(mtmd_cpp.mtmd_helper_get_n_tokens(chunks))

    return look


def transformers(model: str, _: str, dtype: str, threads: int) -> Engine:
    """`model` is a hub name, or the JSON of a configuration for random weights."""
    import torch
    import transformers as library
    from transformers.initialization import no_init_weights

    torch.set_num_threads(threads)
    auto = library.AutoModelForImageTextToText
    kind = getattr(torch, dtype)
    if model.startswith("{"):
        config = library.AutoConfig.for_model(**json.loads(model))
        with no_init_weights():
            loaded = auto.from_config(config, dtype=kind).eval()
        for weights in loaded.parameters():
            sample = torch.randn(weights.shape[-1]) * 0.02
            weights.data.copy_(sample.expand_as(weights))
    else:
        loaded = auto.from_pretrained(model, dtype=kind)
        processor = library.AutoProcessor.from_pretrained(model)

    def inputs_of(image: Image.Image) -> dict[str, Any]:
        if not model.startswith("{"):
            return dict(processor(text=f"<image>{QUESTION}", images=[image], return_tensors="pt"))
        if config.model_type == "gemma3":
            resizing = library.Gemma3ImageProcessorPil(size={"height": 896, "width": 896})
            inputs = resizing([image], return_tensors="pt")
            rows = 256
            types = "token_type_ids"
        else:
            size = {"shortest_edge": 1 << 16, "longest_edge": 1 << 22}
            resizing = library.Qwen2VLImageProcessorPil(size=size, patch_size=16)
            inputs = resizing([image], return_tensors="pt")
            rows = len(inputs["pixel_values"]) // 4
            types = "mm_token_type_ids"
        ids = torch.tensor([[5] * 16 + [config.image_token_id] * rows + [5] * 32])
        pixels = {key: value for key, value in inputs.items() if not key.startswith("num_")}
        return pixels | {"input_ids": ids, types: (ids != 5).long()}

    def look(path: str) -> int:
        inputs = inputs_of(Image.open(path))
        inputs["pixel_values"] = inputs["pixel_values"].to(kind)
        with torch.inference_mode():
            loaded(**inputs, logits_to_keep=1)
        return len(inputs["input_ids"][0])

    return look


def main() -> None:
    name, model, projector, setting, threads = sys.argv[1:]
    engines = {engine.__name__: engine for engine in (jmodels, llama_cpp, transformers)}
    look = engines[name](model, projector, setting, int(threads))
    print("ready", flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        tokens = look(line.strip())
        print(time.perf_counter() - start, tokens, flush=True)


if __name__ == "__main__":
    main()
