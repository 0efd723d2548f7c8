"""Stores llama.cpp's logits for the tiny models. Run it again whenever one of them changes:

python tests/helpers/make_references.py PYTHON_WITH_LLAMA_CPP
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from jmodels_cli.files.gguf_file import GGUFFile
from random_model import as_type, random_blocks, write_model
from reference import PEER_SCRIPT, llama_cpp_logits
from tiny import PROMPT, REFERENCE_ROWS, TINY
from tiny_adapters import ADAPTED, SCALE, write_adapter
from tiny_encoders import ENCODERS, TEXTS, write_encoder


def llama_cpp_weights(python, folder):
    """Has llama.cpp turn Q2_0 into floats, which the gguf package cannot."""
    source = write_model(folder / "Q2_0.gguf", TINY["llama3"], random_blocks("Q2_0"))
    subprocess.run(
        [python, PEER_SCRIPT, "to_floats", source, "--out", folder / "floats.gguf"], check=True
    )
    return GGUFFile(folder / "floats.gguf").tensors["output.weight"].dequantize(slice(8))


if __name__ == "__main__":
    references = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, shape in TINY.items():
            model = write_model(Path(folder, "model.gguf"), shape, as_type("F32"))
            logits = llama_cpp_logits(sys.argv[1], model, PROMPT)
            references[name] = logits[REFERENCE_ROWS].astype(np.float16)
            if name in ADAPTED:
                adapter = write_adapter(Path(folder, "adapter.gguf"), name)
                options = "--lora", adapter, "--lora-scale", SCALE
                logits = llama_cpp_logits(sys.argv[1], model, PROMPT, *options)
                references[f"{name} with LoRA"] = logits[REFERENCE_ROWS].astype(np.float16)
        references["Q2_0"] = llama_cpp_weights(sys.argv[1], Path(folder))
        for name in ENCODERS:
            command = [sys.argv[1], PEER_SCRIPT, "pooled", write_encoder(Path(folder, name), name)]
            rows = subprocess.check_output(command, input=json.dumps(TEXTS).encode())
            references[f"{name}, pooled"] = np.array(json.loads(rows), np.float32)
    np.savez_compressed(
        Path(__file__).parents[1] / "architectures" / "llama_cpp_logits.npz", **references
    )
