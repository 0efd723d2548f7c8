"""Seconds from a picture to the first token, beside llama.cpp and transformers.

The engines take turns with their models loaded. The first round tries both variants of each peer,
and keeps the better.
"""

import json
import statistics
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import click
from PIL import Image, ImageDraw, ImageFont

from fixtures import TowerShape, as_type, write_projector
from measuring import JMODELS, THREADS, Row, Setup, markdown, median_ratio

ROUNDS = 3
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


def prepared(setup: Setup, case: Case) -> tuple[Path, Path, Path]:
    """Returns the model, its projector and the picture."""
    folder = setup.folder
    model = setup.model(Path(case.model).stem) if case.tower else folder / case.model
    projector = folder / f"mmproj-{case.model}"
    if case.tower and not projector.exists():
        write_projector(projector, case.tower, as_type("F16"))
    elif not projector.exists():
        subprocess.run([*JMODELS, "convert", SMOLVLM, model], check=True)
    image = Image.radial_gradient("L").resize(case.size).convert("RGB")
    ImageDraw.Draw(image).text((60, 80), "OPEN DAILY", "red", ImageFont.load_default(90))
    image.save(picture := folder / "picture.png")
    return model, projector, picture


def table(rows: list[Row]) -> str:
    return markdown(("Model", "Tokens", "jmodels", "Over llama.cpp", "Over transformers"), rows)


def row(setup: Setup, case: Case) -> list[str]:
    model, projector, picture = prepared(setup, case)
    engines = [
        ((sys.executable, "jmodels", model, projector), ["auto"]),
        ((setup.llama_cpp_python, "llama_cpp", model, projector), ["0", "1"]),
        ((sys.executable, "transformers", case.theirs, ""), ["float32", "bfloat16"]),
    ]
    times: dict[Worker, list[float]] = {}
    with ExitStack() as stack:
        for arguments, settings in engines:
            workers = [Worker(stack, *arguments, setting, THREADS) for setting in settings]
            firsts = {worker: worker.seconds(picture) for worker in workers}
            best = min(firsts, key=firsts.__getitem__)
            times[best] = [firsts[best]]
        for _ in range(1, ROUNDS):
            for worker, seconds in times.items():
                seconds.append(worker.seconds(picture))
    counts = [worker.tokens for worker in times]
    click.echo(f"{case.name}: {counts} tokens, and {list(times.values())} s", err=True)
    ours, *theirs = times.values()
    ratios = (f"{median_ratio(side, ours):.2f}" for side in theirs)
    return [case.name, str(counts[0]), f"{statistics.median(ours):.1f} s", *ratios]
