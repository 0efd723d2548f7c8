"""What the benchmarks borrow from the tests: the writers of models, a server, and a reference."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests" / "helpers"))

from random_model import as_type, random_blocks, stream_model, write_model
from random_projector import TowerShape, write_projector
from reference import GPT2, SMOLLM2, llama_cpp_logits, mean_kl
from serving import Server, serving
from shapes import Shape

__all__ = [
    "GPT2",
    "SMOLLM2",
    "Server",
    "Shape",
    "TowerShape",
    "as_type",
    "llama_cpp_logits",
    "mean_kl",
    "random_blocks",
    "serving",
    "stream_model",
    "write_model",
    "write_projector",
]
