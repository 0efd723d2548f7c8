"""Fuzzes the parsers under the guidance of coverage, and exits with 1 if there is a fault.

It prints each parser's cases, and then how many of the lines in its functions were reached, and for
each fault a command that replays it. A case is a fault if it raises anything but a JModelsError,
gets an HTTP error other than 400, warns, takes 30 seconds, needs more than 1 GiB, or breaks its
target's property. The cases that took a new branch stay in build/guided, for the next run.
"""

import gc
import importlib
import json
import logging
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha1
from pathlib import Path
from types import FunctionType

import atheris
import click
import coverage

import jmodels_cli
from jmodels_cli.files import source

PROJECT = Path(__file__).parents[2]
PACKAGE = Path(jmodels_cli.__file__).parent
sys.path.append(str(PROJECT / "tests/helpers"))

MOST_BYTES = 1 << 30
# The order of sets must not change between runs, and a process that forks must have no threads.
ENVIRONMENT = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Parser:
    target: str  # It is a class in guided_targets/.
    share: int  # Of a thousand cases. The quick targets get more.
    sources: str  # These files guide the fuzzer, and their lines are counted.

    def files(self):
        return sorted(path for glob in self.sources.split() for path in PACKAGE.glob(glob))

    def target_class(self):
        module, name = self.target.split(".")
        return getattr(importlib.import_module(f"guided_targets.{module}"), name)


PARSERS = {
    "gguf": Parser("model_files.GGUF", 180, "files/gguf_file.py"),
    "imatrices": Parser("model_files.ImportanceMatrices", 20, "store/convert/importance.py"),
    "architectures": Parser(
        "model_files.Architectures", 5, "files/metadata.py files/ollama.py architectures/**/*.py"
    ),
    "safetensors": Parser("model_files.Safetensors", 170, "files/safetensors.py"),
    "folders": Parser(
        "model_files.Folders",
        5,
        "files/parts.py store/convert/keys.py store/convert/vocabulary.py "
        "store/convert/encoders.py",
    ),
    "adapters": Parser("model_files.Adapters", 30, "files/adapters.py"),
    "packed": Parser("model_files.Packed", 15, "store/packed.py"),
    "vocabularies": Parser("tokenizers.Vocabularies", 100, "tokenizer/*.py"),
    "texts": Parser("tokenizers.Texts", 315, "tokenizer/*.py"),
    "replies": Parser(
        "replies.Replies",
        100,
        "chat/replies.py chat/scanner.py chat/calls.py chat/forms.py chat/families/*.py",
    ),
    "requests": Parser(
        "requests.Requests",
        60,
        "serving/*_api.py serving/*history.py serving/job.py serving/request_options.py "
        "serving/protocol.py serving/routes.py chat/messages.py chat/text_grammars.py "
        "chat/tools.py chat/grammar.py chat/json_schema.py chat/schemas/*.py",
    ),
}


def prepared(parser, scratch):
    """Returns the parser's target, in a process that is set up to run its cases."""
    os.environ["JMODELS_CACHE_DIR"] = str(scratch / "cache")
    os.environ["HF_HUB_CACHE"] = str(scratch / "hub")
    logging.disable()
    source.SAMPLES = 1  # Sampling a tiny file would take most of a case's time.
    warnings.simplefilter("error")  # A user would see a warning as a second line.
    # With this limit a huge allocation raises MemoryError, even if it is never written to.
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    return parser.target_class()(scratch, parser.files())


def fuzz(parser, folder, scratch, options):
    """Runs libFuzzer, which ends the process. It stops at a crash or a hang, and keeps the input.
    After an exception it goes on, and the shortest input for each place is kept."""
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stderr.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    files = set(map(str, parser.files()))
    traces_comparisons = parser.target_class().traces_comparisons
    # atheris's hook for imports would take the whole package, which is slower and guides worse.
    for function in [each for each in gc.get_objects() if type(each) is FunctionType]:
        if function.__code__.co_filename in files:
            function.__code__ = atheris.patch_code(function.__code__, traces_comparisons)
    target = prepared(parser, scratch)
    for seed in target.seeds():
        (folder / "corpus" / sha1(seed).hexdigest()).write_bytes(seed)
    words = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.dictionary())
    (scratch / "dictionary").write_text("".join(f'"{word}"\n' for word in words))

    def run(data):
        try:
            target.run(data)
        except jmodels_cli.JModelsError:
            pass
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in Rust is no Exception.
            place = traceback.extract_tb(error.__traceback__)[-1]
            name = f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
            kept = folder / "faults" / name
            if not kept.exists() or len(data) < kept.stat().st_size:
                kept.write_bytes(data)

    options |= {"dict": scratch / "dictionary", "max_len": target.most_bytes, "len_control": 0}
    options |= {"artifact_prefix": f"{folder}/faults/", "report_slow_units": options["timeout"]}
    options |= {"print_final_stats": 1, "reload": 0, "rss_limit_mb": 0}
    arguments = [f"-{name}={value}" for name, value in options.items()]
    mutator = {"custom_mutator": target.mutate} if hasattr(target, "mutate") else {}
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *arguments], run, **mutator)
    atheris.Fuzz()


def measure(parser, folder, scratch):
    """Replays the corpus under coverage.py. What the target does to set itself up is left out."""
    target = prepared(parser, scratch)
    tracer = coverage.Coverage(folder / "coverage", include=f"{PACKAGE}/*", config_file=False)
    with tracer.collect():
        for path in sorted((folder / "corpus").iterdir()):
            with suppress(Exception):  # The fuzzer has kept those that are faults.
                target.run(path.read_bytes())
    tracer.save()


def in_a_process(function, parser, folder, *arguments):
    """Returns the exit status. libFuzzer exits before Python can remove its temporary files."""

    def run(scratch):
        tempfile.tempdir = scratch
        function(parser, folder, Path(scratch), *arguments)

    parser.target_class()  # It is imported once, here.
    with tempfile.TemporaryDirectory(prefix="jmodels-guided-") as scratch:
        process = multiprocessing.get_context("fork").Process(target=run, args=[scratch])
        process.start()
        process.join()
    return process.exitcode


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_parser(name, folder, options):
    """Prints the parser's row, and returns how many cases it ran and whether all was well."""
    for part in "corpus", "faults":
        (folder / part).mkdir(parents=True, exist_ok=True)
    start = children_seconds()
    status = in_a_process(fuzz, PARSERS[name], folder, options)
    seconds = children_seconds() - start
    log = (folder / "log").read_text(errors="replace")
    count = re.search(r"number_of_executed_units: (\d+)", log)
    cases = int(count[1]) if count else 0
    faults = sorted((folder / "faults").iterdir())
    click.echo(f"{name}: {cases} cases in {seconds:.1f} s of CPU, {len(faults)} faults")
    if status:
        click.echo(f"  it ended with status {status}; see {folder / 'log'}")
    for path in faults:
        click.echo(f"  python {sys.argv[0]} {name} --replay {path}")
    return cases, not (status or faults)


def report_coverage(names, folder, verbose):
    """Prints the lines that any corpus reaches. Lines outside functions always run, and are not
    counted. Targets that have the same sources share a row."""
    rows = {}
    for name in names:
        if in_a_process(measure, PARSERS[name], folder / name):
            raise click.ClickException(f"the corpus of {name} cannot be replayed")
        rows.setdefault(tuple(PARSERS[name].files()), []).append(name)
    tracer = coverage.Coverage(folder / "coverage", config_file=False)
    tracer.combine([str(folder / name / "coverage") for name in names])
    for files, sharers in rows.items():
        tracer.json_report(list(map(str, files)), outfile=str(folder / "coverage.json"))
        reached = 0
        missed = {}
        for file, about in json.loads((folder / "coverage.json").read_text())["files"].items():
            functions = [lines for function, lines in about["functions"].items() if function]
            reached += sum(len(lines["executed_lines"]) for lines in functions)
            missed[file] = sorted(line for lines in functions for line in lines["missing_lines"])
        total = reached + sum(map(len, missed.values()))
        click.echo(f"{' and '.join(sharers)}: {reached} of {total} lines, {reached / total:.0%}")
        for file, lines in missed.items():
            if verbose and lines:
                click.echo(f"  not reached in {file}: {' '.join(map(str, lines))}")


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(PARSERS)))
@click.option("--cases", default=100_000, show_default=True, help="For all the parsers together.")
@click.option("--seed", default=1, show_default=True, type=click.IntRange(1))
@click.option("--timeout", default=30, show_default=True, help="Seconds that make a case a hang.")
@click.option(
    "--folder",
    default=PROJECT / "build" / "guided",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keeps the corpora and the faults. Default: build/guided.",
)
@click.option("--replay", type=click.File("rb"), help="Run this one input, with a traceback.")
@click.option("--verbose", is_flag=True, help="List the lines that no case reached.")
def main(names, cases, seed, timeout, folder, replay, verbose):
    if os.environ | ENVIRONMENT != os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | ENVIRONMENT)
    if replay:
        if len(names) != 1:
            raise click.UsageError("--replay needs the name of one parser")
        with tempfile.TemporaryDirectory() as scratch:
            target = prepared(PARSERS[names[0]], Path(scratch))
            try:
                target.run(replay.read())
            except jmodels_cli.JModelsError as error:
                click.echo(f"refused: {error}")
        return
    names = names or list(PARSERS)
    shares = sum(PARSERS[name].share for name in names)
    results = []
    for name in names:
        runs = -(-cases * PARSERS[name].share // shares)
        options = {"runs": runs, "seed": seed, "timeout": timeout}
        results.append(run_parser(name, folder / name, options))
    click.echo(f"in all: {sum(count for count, _ in results)} cases\n")
    report_coverage(names, folder, verbose)
    sys.exit(not all(is_well for _, is_well in results))


if __name__ == "__main__":
    main()
