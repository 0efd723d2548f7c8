"""The time from a process's start to its first token, and its peak memory."""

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
# A child's peak starts at its parent's size, so a small process stands between.
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def table(setup: Setup) -> str:
    rows = []
    for name in FILES:
        file = setup.model(name)
        ours = *JMODELS, "run", file, "-p", PROMPT, "-n", 1, "-t", THREADS
        theirs = setup.llama_cpp_python, PEER_SCRIPT, "first_token", file, "--text", PROMPT
        # Both get the same few tokens. The template costs only memory, so it is measured for that.
        runs = [
            (_first_output(*ours, "--raw"), _first_output(*theirs, "--threads", THREADS))
            for _ in range(ROUNDS)
        ]
        times = (f"{statistics.median(side):.2f} s" for side in zip(*runs, strict=True))
        extra = _peak_mib(*ours) - file.stat().st_size / (1 << 20)
        rows.append([name, *times, f"{extra:.0f} MiB"])
    return markdown(["File", "jmodels", "llama-cpp-python", "Our peak past the file's size"], rows)


def _first_output(*words: object) -> float:
    """Returns the seconds until the command's first byte."""
    command = list(map(str, words))
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    start = time.perf_counter()
    with subprocess.Popen(command, **pipes) as process:  # type: ignore[call-overload]
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        sys.exit(f"failed: {' '.join(command)}")
    return seconds


def _peak_mib(*words: object) -> float:
    command = [sys.executable, "-c", PRINT_PEAK, *map(str, words)]
    return int(subprocess.check_output(command, stdin=subprocess.DEVNULL)) / PEAK_UNITS_PER_MIB
