"""Encoders that lie, as GGUF files and as folders, and the requests that they get."""

import json
from contextlib import closing

import numpy as np

from fuzzing.gguf_files import MODEL_KEYS, TOKENIZER_KEYS, mutate_key, mutate_tensor
from fuzzing.mutations import TEXTS, mutated_json, several
from jmodels_cli.files.parts import ENCODER_TYPES
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.options import POLICIES
from jmodels_cli.serving.job import Service
from jmodels_cli.serving.protocol import Cancellation, encode_json
from jmodels_cli.serving.routes import prepare
from jmodels_cli.store.convert import convert
from raw_folder import encoder_folder
from raw_gguf import RawGGUF
from tiny_encoders import ENCODERS, write_encoder


def encoders(random, folder):
    path, spoiled = folder / "model", random.choice(["folder", "file", "file", "request"])
    if spoiled == "folder" or random.random() < 0.4:
        source = encoder_folder(random.choice(ENCODER_TYPES), random.random() < 0.4)
        for _ in several(random) if spoiled == "folder" else ():
            name = random.choice(list(source.files))
            source.files[name] = mutated_json(random, source.files[name])
        convert(source.write(folder / "source"), path, "Q8_0", "name")
    else:
        write_encoder(path, random.choice(list(ENCODERS)), "mixed")
    if spoiled == "file":
        path = _spoiled(random, RawGGUF.read(path)).write(folder / "spoiled")

    texts = [text[:99] for text in random.choices(TEXTS, k=2)] + ["a " * random.choice([1, 200])]
    settings = {"policy": random.choice(POLICIES), "batch_size": random.choice([9, 256])}
    with closing(LoadedModel.load(path, LoadOptions(threads=2, **settings))) as model:
        ids = model.text_format.single([5, 6], "ids").tokens
        route, body = "/v1/embeddings", {"input": [*texts, ids], "dimensions": 3}
        if "rerank" in model.tasks:
            route, body = "/v1/rerank", {"query": "the rain", "documents": texts, "top_n": 2}
        body |= {"truncate": True}
        body = mutated_json(random, body) if spoiled == "request" else body
        response = prepare(Service(model, "name"), route, body, Cancellation()).response()
        json.dumps(json.loads(encode_json(response)), allow_nan=False)


def _spoiled(random, model):
    architecture, step = model.keys["general.architecture"], random.random()
    names = [*model.keys, *(f"{architecture}.{key}" for key in MODEL_KEYS[::4])]
    names += [f"tokenizer.ggml.{key}" for key in TOKENIZER_KEYS[:9]]
    if step < 0.15:
        words = np.array(
            [32, *random.choices([0, 0x161, 0x461, 0x574, 1 << 31, 9999], k=12)], "<u4"
        )
        model.keys["tokenizer.ggml.precompiled_charsmap"] = words.view(np.uint8)
        model.keys["tokenizer.ggml.model"] = "t5"
    elif step < 0.7:
        for _ in several(random):
            mutate_key(random, model.keys, random.choice(names))
    else:
        mutate_tensor(random, model)
    return model
