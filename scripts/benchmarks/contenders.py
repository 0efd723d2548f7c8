"""Each engine's way to time a prompt and then single tokens. Every call is a process of its own."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from reference import PEER_SCRIPT

OURS = "jmodels"


@dataclass(frozen=True)
class Case:
    file: Path
    prompt: int
    decodes_after_prompt: bool
    threads: int
    decode: int

    @property
    def tests(self) -> tuple[str, str]:
        depth = f" @ d{self.prompt}" if self.decodes_after_prompt else ""
        return f"pp{self.prompt}", f"tg{self.decode}{depth}"


@dataclass(frozen=True)
class Contender:
    engine: str
    variant: str
    # Tokens/s of the tests asked for: 0 is the prompt, and 1 is decode.
    measure: Callable[[Case, set[int]], dict[int, float]]


def contenders(llama_cpp_python: str | None, ik_bench: str | None) -> list[Contender]:
    found = [Contender(OURS, "", _jmodels)]
    for on in 0, 1:
        if ik_bench:
            found.append(Contender("ik_llama.cpp", f"-rtr {on}", partial(_ik, ik_bench, on)))
        if llama_cpp_python:
            found.append(
                Contender("llama.cpp", f"-fa {on}", partial(_llama_cpp, llama_cpp_python, on))
            )
    return found


def _jmodels(case: Case, tests: set[int]) -> dict[int, float]:
    command = [
        sys.executable,
        "-m",
        "jmodels_cli",
        "bench",
        case.file,
        "-t",
        case.threads,
        "-r",
        1,
        "-o",
        "json",
    ]
    depth = case.prompt * case.decodes_after_prompt
    options = ["-p", case.prompt, "-n", 0], ["-p", 0, "-n", case.decode, "-d", depth]
    return {test: _json(*command, *options[test])[0]["avg_ts"] for test in tests}


def _ik(program: str, repack: int, case: Case, tests: set[int]) -> dict[int, float]:
    command = [program, "-m", case.file, "-t", case.threads, "-r", 1, "-rtr", repack, "-o", "json"]
    command += ["-p", case.prompt if 0 in tests else 0]
    if case.decodes_after_prompt and 1 in tests:
        command += ["-n", 0, "-gp", f"{case.prompt},{case.decode}"]
    else:
        command += ["-n", case.decode if 1 in tests else 0]
    return {int(row["n_gen"] > 0): row["avg_ts"] for row in _json(*command)}


def _llama_cpp(python: str, flash_attention: int, case: Case, tests: set[int]) -> dict[int, float]:
    prompt = case.prompt if 0 in tests or case.decodes_after_prompt else 0
    rates = _json(
        *(python, PEER_SCRIPT, "bench", case.file, "--threads", case.threads),
        *("--prompt", prompt, "--generate", case.decode if 1 in tests else 0),
        *("--after-prompt", int(case.decodes_after_prompt), "--flash-attention", flash_attention),
    )
    return {test: rates[test] for test in tests}


class FailedError(Exception):
    pass


def _json(*command: object) -> Any:
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False, text=True)
    if done.returncode:
        raise FailedError(f"{command[0]} failed: {done.stderr[-2000:]}")
    return json.loads(done.stdout)
