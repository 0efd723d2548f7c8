"""Stores llama.cpp's logits for the tiny models. Run it again whenever one of them changes:

PYTHONPATH=scripts/benchmarks python tests/helpers/make_references.py PYTHON_WITH_LLAMA_CPP
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from random_model import as_type, write_model
from reference import PEER_SCRIPT, llama_cpp_logits
from tiny import PROMPT, REFERENCE_ROWS, TINY
from tiny_adapters import ADAPTED, SCALE, write_adapter
from tiny_encoders import ENCODERS, TEXTS, write_encoder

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
        for name in ENCODERS:
            command = [sys.argv[1], PEER_SCRIPT, "pooled", write_encoder(Path(folder, name), name)]
            rows = subprocess.check_output(command, input=json.dumps(TEXTS).encode())
            references[f"{name}, pooled"] = np.array(json.loads(rows), np.float32)
    np.savez_compressed(
        Path(__file__).parents[1] / "architectures" / "llama_cpp_logits.npz", **references
    )
