"""Seconds from a picture to the first token, beside llama.cpp and transformers.

FOLDER has make_models.py's files. The engines take turns with their models loaded. The first round
warms them up and picks each peer's better variant, and does not count. Run nothing else meanwhile.
"""

import json
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import click
from PIL import Image, ImageDraw, ImageFont

from random_model import as_type
from random_projector import TowerShape, write_projector

ENGINES = Path(__file__).with_name("picture_engines.py")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWEN = {
    "model_type": "qwen3_5",
    "text_config": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "vision_config": {
        "depth": 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_heads": 12,
        "out_hidden_size": 1024,
    },
}
GEMMA = {
    "model_type": "gemma3",
    "text_config": {
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
    },
    "vision_config": {
        "num_hidden_layers": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    },
}


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    size: tuple[int, int]
    theirs: str  # transformers loads this.
    tower: TowerShape | None = None  # Without one, the model is converted with its own.


CASES = [
    Case("SmolVLM-256M, F16", "smolvlm-F16.gguf", (1024, 512), SMOLVLM),
    Case("SmolVLM-256M, Q8_0", "smolvlm-Q8_0.gguf", (1024, 512), SMOLVLM),
    Case(
        "Qwen3.5 0.8B shape, F16 projector",
        "qwen3.5-0.8b-shape-Q4_K_M.gguf",
        (1024, 1024),
        json.dumps(QWEN),
        TowerShape("qwen3vl_merger", 12, 768, 3072, 12, 16, 2, 768, 1024),
    ),
    Case(
        "Gemma 3's tower on a 1B shape, F16 projector",
        "gemma-3-1b-shape-Q4_K_M.gguf",
        (1024, 1024),
        json.dumps(GEMMA),
        TowerShape("gemma3", 27, 1152, 4304, 16, 14, 4, 896, 1152),
    ),
]


class Worker:
    def __init__(self, stack: ExitStack, python: str, *arguments: object) -> None:
        command = [python, str(ENGINES), *map(str, arguments)]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        stack.enter_context(self._process)
        self.tokens = 0
        if self._line() != "ready":
            raise click.ClickException(f"this failed: {' '.join(command)}")

    def seconds(self, picture: Path) -> float:
        print(picture, file=self._process.stdin, flush=True)
        seconds, tokens = self._line().split()
        self.tokens = int(tokens)
        return float(seconds)

    def _line(self) -> str:
        assert self._process.stdout
        return str(self._process.stdout.readline()).strip()


def prepared(folder: Path, case: Case) -> tuple[Path, Path, Path]:
    """Returns the model, its projector and the picture."""
    model, projector = folder / case.model, folder / f"mmproj-{case.model}"
    if case.tower and not projector.exists():
        write_projector(projector, case.tower, as_type("F16"))
    elif not projector.exists():
        subprocess.run([sys.executable, "-m", "jmodels_cli", "convert", SMOLVLM, model], check=True)
    image = Image.radial_gradient("L").resize(case.size).convert("RGB")
    ImageDraw.Draw(image).text((60, 80), "OPEN DAILY", "red", ImageFont.load_default(90))
    image.save(picture := folder / "picture.png")
    return model, projector, picture


def table(folder: Path, llama_cpp_python: str, rounds: int, only: str = "") -> Iterator[str]:
    yield "| Model | Tokens | jmodels, s | Over llama.cpp | Over transformers, float32 | bfloat16 |"
    yield "|---|--:|--:|--:|--:|--:|"
    for case in filter(lambda case: re.search(only, case.name), CASES):
        model, projector, picture = prepared(folder, case)
        with ExitStack() as stack:
            ours = Worker(stack, sys.executable, "jmodels", model, projector, "auto", 2)
            ours.seconds(picture)
            variants = [
                Worker(stack, llama_cpp_python, "llama_cpp", model, projector, flash, 2)
                for flash in "01"
            ]
            peers = [min(variants, key=lambda worker: worker.seconds(picture))]
            for dtype in "float32", "bfloat16":
                peers.append(
                    Worker(stack, sys.executable, "transformers", case.theirs, "", dtype, 2)
                )
                peers[-1].seconds(picture)
            times = [[worker.seconds(picture) for worker in (ours, *peers)] for _ in range(rounds)]
        ratios = [statistics.median(row[n] / row[0] for row in times) for n in range(1, 4)]
        figures = [statistics.median(row[0] for row in times), *ratios]
        click.echo(f"{case.name}: {[worker.tokens for worker in (ours, *peers)]} tokens", err=True)
        yield f"| {case.name} | {ours.tokens} | {' | '.join(f'{x:.2f}' for x in figures)} |"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--llama-cpp-python", required=True, help="A Python with llama-cpp-python and Pillow."
)
@click.option("--rounds", default=3, show_default=True)
@click.option("--only", default="", help="Only the models whose names match this pattern.")
def main(folder: Path, llama_cpp_python: str, rounds: int, only: str) -> None:
    for line in table(folder, llama_cpp_python, rounds, only):
        click.echo(line)


if __name__ == "__main__":
    main()
