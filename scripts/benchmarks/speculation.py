"""The decode rate of `jmodels run`, with and without each kind of speculation."""

import json
import statistics
import subprocess
from typing import Any

from measuring import JMODELS, THREADS, Setup, markdown, median_ratio

ROUNDS = 5
QUESTION = "Tell me about the history of Rome."
PASSAGE = (
    "The harbour town woke early on market days. Fishermen carried their crates up the stone "
    "steps while the baker on the corner opened her shutters and set out the first warm loaves. "
    "By seven the square was full of voices, and the smell of coffee drifted between the stalls. "
    "Children ran along the sea wall, counting the boats that had come in overnight. An old man "
    "sold maps of islands that nobody had visited for years, and he had a story for each of them."
    " When the church bell rang at noon, the traders packed away what was left, swept the "
    "cobbles, and went down to the quay to eat their lunch in the sun. In the afternoon the wind "
    "turned, the gulls came back to the roofs, and the town grew quiet again until the evening "
    "ferry arrived from the mainland."
)
COPYING = f"{PASSAGE}\n\nThe same text again:\n\n{PASSAGE[:30]}"
# A penalty keeps random weights from repeating themselves, which lookup would profit from.
UNREPEATING = QUESTION, "--repeat-penalty", "2"


def table(setup: Setup) -> str:
    draft = "--draft", str(setup.model("smollm2-135m-Q4_0"))
    cases = [
        ("gemma-3-270m-shape-Q5_K_M", "The sketch", UNREPEATING),
        ("gemma-3-1b-shape-Q4_K_M", "The sketch", UNREPEATING),
        ("llama-3.2-1b-shape-Q4_K_M", "The sketch", UNREPEATING),
        ("smollm2-135m-Q4_K_M", "Defaults, on a question", (QUESTION,)),
        ("smollm2-135m-Q4_K_M", "Lookup, copying a passage", (COPYING, "--raw")),
        ("smollm2-1.7b-Q4_K_M", "SmolLM2-135M Q4_0 as `--draft`", (QUESTION, *draft)),
    ]
    rows = []
    for name, label, options in cases:
        runs: dict[str, list[Any]] = {"--no-speculate": [], "--speculate": []}
        for turn in range(ROUNDS):
            for switch in [*runs][:: -1 if turn % 2 else 1]:
                runs[switch].append(_run(str(setup.model(name)), *options, switch))
        assert len({run["text_sha256"] for side in runs.values() for run in side}) == 1
        off, on = ([run["decode_tokens_per_s"] for run in side] for side in runs.values())
        rates = (f"{statistics.median(side):.1f}" for side in (off, on))
        rows.append([name, label, *rates, f"{median_ratio(on, off):.2f}"])
    return markdown(["File", "Case", "Off", "On", "Ratio"], rows, 2)


def _run(*arguments: str) -> Any:
    command = [*JMODELS, "run", *arguments, "-n", "128", "-t", str(THREADS), "--ignore-eos"]
    command += ["--no-prompt-cache", "--json", "-q"]
    return json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))
