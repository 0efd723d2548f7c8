"""Runs fuzzing cases, and exits with 1 if any is a fault. A case's number is its seed.

Each target's module in fuzzing/ says what it changes. A case goes on to a forward pass unless it is
refused. It is a fault if it raises anything but a JModelsError, warns, takes five minutes, or
brings the process past 1,500 MiB.
"""

import faulthandler
import importlib
import itertools
import logging
import os
import random
import re
import resource
import subprocess
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from fuzzing import sanitizers
from jmodels_cli import JModelsError

sys.path.append(str(sanitizers.PROJECT / "tests/helpers"))

TARGETS = {
    "metadata": "gguf_files",
    "shapes": "odd_shapes",
    "tokenizers": "gguf_files",
    "safetensors": "folders",
    "adapters": "adapters",
    "encoders": "encoders",
    "prompt_cache": "cache_entries",
    "packed": "cache_entries",
    "requests": "bodies",
    "schedule": "schedules",
}
CASE_SECONDS = 300
MOST_BYTES = 1500 << 20
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT


def outcome_of(target, number, faults):
    # After a crash or a hang, the folder stays, and its name tells the case.
    faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
    with TemporaryDirectory(prefix=f"jmodels-fuzz-{target.__name__}-{number}-") as folder:
        try:
            target(random.Random(number), Path(folder))
        except JModelsError as error:
            return "refused: " + re.sub(r"/\S+|'.*'|[\d.]+", "_", str(error))[:70]
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            place = traceback.extract_tb(error.__traceback__)[-1][:2]
            if place not in faults:
                faults.add(place)
                click.echo(f"case {number}: {traceback.format_exc(-4)[-2000:]}")
            return "fault"
    return "ran"


@click.command(help=__doc__)
@click.argument("targets", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--first", default=0, help="The first case.")
@click.option("--cases", type=int, help="For each target.")
@click.option("--seconds", default=600, show_default=True, help="For each target.")
@click.option(
    "--sanitizer",
    "chosen",
    multiple=True,
    type=click.Choice(list(sanitizers.CHECKS)),
    help="Needs gcc on Linux. If it is repeated, each runs in a process of its own.",
)
@click.option("--isa", "isas", multiple=True, help="Build only these. Default: all that run here.")
@click.option("--verbose", is_flag=True, help="List the kinds of refusal.")
def main(targets, first, cases, seconds, chosen, isas, verbose):
    if build := os.environ.get("JMODELS_FUZZ_BUILD"):
        sanitizers.use_build(build)
    elif chosen:
        from jmodels_cli.engine.native import KERNELS

        command = [sys.executable, str(Path(__file__).absolute()), *sys.argv[1:]]
        environments = [sanitizers.environment(name, isas or KERNELS) for name in chosen]
        runs = [subprocess.Popen(command, env=environment) for environment in environments]
        sys.exit(any([run.wait() for run in runs]))  # noqa: C419 (each must be waited for)
    faulthandler.enable()
    warnings.simplefilter("error")  # a user would see it as a second line
    logging.disable()
    faults, most_bytes = set(), max(MOST_BYTES, peak_bytes())  # Linux starts at the parent's peak.
    for name in targets or TARGETS:
        target = getattr(importlib.import_module(f"fuzzing.{TARGETS[name]}"), name)
        outcomes, end = Counter(), time.monotonic() + seconds
        for number in itertools.islice(itertools.count(first), cases):
            outcomes[outcome_of(target, number, faults)] += 1
            if (peak := peak_bytes()) > most_bytes:
                sys.exit(f"case {number} of {name} took {peak >> 20} MiB")
            if time.monotonic() > end:
                break
        ran, failed = outcomes.pop("ran", 0), outcomes.pop("fault", 0)
        click.echo(
            f"{name}: {ran} ran, {outcomes.total()} were refused in {len(outcomes)} ways, "
            f"{failed} faults; peak {peak >> 20} MiB"
        )
        for reason, count in sorted(outcomes.items()) if verbose else ():
            click.echo(f"{count:8} {reason}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
