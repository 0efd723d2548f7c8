"""What the tables of docs/performance.md share."""

import statistics
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from make_models import model_file

THREADS = 2
JMODELS = sys.executable, "-m", "jmodels_cli"
PEER_SCRIPT = Path(__file__).with_name("llama_cpp_peer.py")

Row = Sequence[str]


@dataclass(frozen=True)
class Setup:
    folder: Path
    text: Path
    ik_bench: str
    llama_cpp_python: str

    def model(self, name: str) -> Path:
        return model_file(self.folder, name)


def median_ratio(first: Iterable[float], second: Iterable[float]) -> float:
    """Each round has its own ratio, since the machine's speed drifts between rounds."""
    return statistics.median(a / b for a, b in zip(first, second, strict=True))


def markdown(header: Row, rows: Iterable[Row], labels: int = 1) -> str:
    """The first `labels` columns are text, and the others are figures."""
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    lines = [f"| {' | '.join(row)} |\n" for row in (header, *rows)]
    lines.insert(1, f"|{'|'.join(rule)}|\n")
    return "".join(lines)
