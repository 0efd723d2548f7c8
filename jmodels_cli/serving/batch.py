"""Runs a batch job: answers a file of requests in OpenAI's batch format."""

import hashlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from jmodels_cli.engine.weights import NUMERICS_VERSION
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.reporting import progress
from jmodels_cli.serving.batch_files import Fingerprint, Input, Line, Output
from jmodels_cli.serving.job import Service
from jmodels_cli.serving.protocol import ApiError, Cancellation, Fields, as_api_errors
from jmodels_cli.serving.routes import BATCH_ROUTES, prepare


@dataclass(frozen=True)
class WorkerOptions:
    model: str
    name: str  # Rows call the model by this name.
    parallel: int
    load_options: LoadOptions
    truncate: bool = False
    has_pictures: bool = False  # Only then is the projector looked for, and fingerprinted.

    def loading_with(self, **changes: Any) -> "WorkerOptions":
        return replace(self, load_options=replace(self.load_options, **changes))


# An executor loads the model and passes its fingerprint to the check, even if there are no lines.
# It then yields a row for each line, in the order that they finish.
Check = Callable[[Fingerprint], None]
Executor = Callable[[WorkerOptions, Check, Iterator[Line]], Generator[bytes, None, None]]


def run_job(source: Path, target: Path, options: WorkerOptions, execute: Executor) -> Output:
    """Gives each line of `source` a row in `target`, and keeps the answers that are there."""
    requests = Input(source)
    if target.exists() and target.samefile(source):
        raise JModelsError(f"{target} is the input itself; choose another --output")
    with closing(Output(target, requests)) as output:
        options = options.loading_with(date=output.choose_date(options.load_options.date))
        options = replace(options, has_pictures=requests.has_pictures)
        lines = requests.unanswered(output.answered)
        total = len(requests.digests)
        rows = execute(options, lambda found: output.check_model(options.name, found), lines)
        with closing(rows), progress("answering", total - output.rows, "request") as advance:
            for row in rows:
                output.add(row)
                advance(1)
        output.finish()
    if output.rows < total or requests.has_changed():
        raise JModelsError(
            f"{source} changed during the job, and {target} has {output.rows} rows for the {total} "
            "lines that it began with; check the input, and run the same command again"
        )
    if output.errors == output.rows:
        raise JModelsError(
            f"no line succeeded, and {target} has an error for each; {output.first_error}"
        )
    return output


def execute_locally(
    options: WorkerOptions, check: Check, lines: Iterator[Line]
) -> Generator[bytes, None, None]:
    """Answers lines on threads of this process, and reads only as far ahead as it works."""
    running: dict[Future[bytes], Cancellation] = {}
    with closing(Worker(options)) as worker, ThreadPoolExecutor(options.parallel) as threads:
        check(worker.fingerprint)
        try:
            while True:
                for line in islice(lines, options.parallel - len(running)):
                    cancellation = Cancellation()
                    running[threads.submit(worker.answer, line, cancellation)] = cancellation
                if not running:
                    return
                # On Windows, Ctrl-C ends no wait.
                for future in wait(running, 0.2, FIRST_COMPLETED).done:
                    del running[future]
                    yield future.result()
        finally:
            for cancellation in running.values():
                cancellation.cancel()


class Worker:
    """Holds one copy of the model, and answers lines for any number of threads at once."""

    def __init__(self, options: WorkerOptions) -> None:
        self._model = LoadedModel.load(options.model, options.load_options)
        self._service = Service(self._model, options.name, truncate=options.truncate)
        numerics = self._model.weights.numerics_key
        adapter = self._model.weights.network.adapter
        if template := options.load_options.template or (adapter and adapter.template):
            numerics.append(f"template-{hashlib.sha256(ascii(template).encode()).hexdigest()[:16]}")
        if setup := self._model.weights.file.setup.digest:
            numerics.append(setup)
        if options.load_options.image_tokens:
            numerics.append(f"image-tokens-{options.load_options.image_tokens}")
        projector = self._model.sight.projector
        sees = options.has_pictures and not projector.blindness()
        self.fingerprint = Fingerprint(
            _hash_of(self._model.weights.file),
            "+".join(numerics),
            str(options.load_options.date),
            NUMERICS_VERSION,
            self._model.context.size,
            _hash_of(projector.encoder().file) if sees else None,
        )

    def close(self) -> None:
        self._model.close()

    def answer(self, line: Line, cancellation: Cancellation) -> bytes:
        try:
            with as_api_errors(500):
                return self._row(line, cancellation)
        except ApiError as error:
            return line.row(error)

    def _row(self, line: Line, cancellation: Cancellation) -> bytes:
        if isinstance(request := line.parsed(), ApiError):
            raise request
        fields = Fields(request)
        if not isinstance(custom_id := fields.take("custom_id"), str):
            raise fields.error("custom_id", "must be a string")
        if line.duplicate_of:
            message = f"line {line.duplicate_of} has the same custom_id"
            raise ApiError(message, code="duplicate_custom_id")
        fields.choice("method", "POST")
        route = fields.choice("url", *BATCH_ROUTES)
        # This seed makes a row the same after a kill, and on any number of workers.
        seed = int.from_bytes(hashlib.sha256(ascii(custom_id).encode()).digest()[:7], "little")
        job = prepare(self._service, route, fields.take("body"), cancellation, seed)
        fields.finish()
        if job.is_streamed:
            raise ApiError("stream is not supported in a batch", "stream")
        with job.reporting(500):
            row = line.row(job.response() | {"system_fingerprint": str(self.fingerprint)})
        if job.lacked_memory:  # As an answer, it would be kept when the job is run again.
            raise ApiError("there was no memory to finish the answer", status=503)
        return row


def _hash_of(file: GGUFFile) -> str:
    """Hashes every byte of the model, since two fine-tunes can differ in a single tensor."""
    digest = hashlib.sha256()
    block = memoryview(bytearray(1 << 20))
    for source in file.sources:
        for start in range(0, source.size, len(block)):
            part = block[: source.size - start]
            source.read_into([(part, start)])
            digest.update(part)
    return digest.hexdigest()[:16]
