"""The time from a process's start to its first token, and its peak memory."""

import os
import statistics
import subprocess
import sys
import time

from measuring import JMODELS, PEER_SCRIPT, THREADS, Setup, markdown

FILES = "smollm2-135m-Q4_K_M", "gemma-3-1b-shape-Q4_K_M", "llama-3.2-1b-shape-Q4_K_M"
ROUNDS = 5
PROMPT = "the sea is salt"
# ru_maxrss is in bytes on macOS and in KiB on Linux.
PEAK_UNITS_PER_MIB = 1 << (20 if sys.platform == "darwin" else 10)


def table(setup: Setup) -> str:
    rows = []
    for name in FILES:
        file = setup.model(name)
        ours = *JMODELS, "run", file, "-p", PROMPT, "-n", 1, "-t", THREADS
        theirs = setup.llama_cpp_python, PEER_SCRIPT, "first_token", file, "--text", PROMPT
        # Both get the same few tokens. The template costs only memory, so it is measured for that.
        runs = [
            (_first_output(*ours, "--raw")[0], _first_output(*theirs, "--threads", THREADS)[0])
            for _ in range(ROUNDS)
        ]
        times = (f"{statistics.median(side):.2f} s" for side in zip(*runs, strict=True))
        extra = _first_output(*ours)[1] - file.stat().st_size / (1 << 20)
        rows.append([name, *times, f"{extra:.0f} MiB"])
    return markdown(["File", "jmodels", "llama-cpp-python", "Our peak past the file's size"], rows)


def _first_output(*words: object) -> tuple[float, float]:
    """Returns the seconds until the command's first byte, and its peak in MiB."""
    command = list(map(str, words))
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    start = time.perf_counter()
    with subprocess.Popen(command, **pipes) as process:  # type: ignore[call-overload]
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return seconds, usage.ru_maxrss / PEAK_UNITS_PER_MIB
