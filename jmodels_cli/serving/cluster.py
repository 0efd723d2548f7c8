"""Spreads a batch job over Ray actors, and gives the lines of a lost actor to the others."""

import logging
import os
import re
import socket
import warnings
from collections import Counter, deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import ray
from ray import exceptions

from jmodels_cli.errors import JModelsError, OutOfMemoryError, first_line
from jmodels_cli.reporting import log
from jmodels_cli.serving.batch import Check, Worker, WorkerOptions
from jmodels_cli.serving.batch_files import Fingerprint, Line
from jmodels_cli.serving.protocol import ApiError, Cancellation

CONNECT_SECONDS = 10
# A line gets an error row once this many workers have died with it. Likewise, a worker is no longer
# replaced once it has died this many times in a row as it loaded.
MAX_ATTEMPTS = 3
# Ray reports a worker that its memory monitor killed apart from other deaths.
WORKER_LOST = exceptions.RayActorError, exceptions.OutOfMemoryError, exceptions.NodeDiedError


class _Actor:
    """Loads in a call and not as it starts, so that a bad model is not taken for a lost node."""

    def load(self, options: WorkerOptions) -> Fingerprint:
        self._worker = Worker(options)
        return self._worker.fingerprint

    def answer(self, line: Line) -> bytes:
        return self._worker.answer(line, Cancellation())


@dataclass(eq=False)
class _Replica:
    """An actor, with the calls that it has not answered yet."""

    actor: Any
    calls: dict[Any, Line | None] = field(default_factory=dict)  # None is the call that loads.
    lost_loads: int = 0

    @staticmethod
    def start(options: WorkerOptions, lost_loads: int = 0) -> "_Replica":
        actors: Any = ray.remote(_Actor)
        actor = actors.options(
            num_cpus=options.load_options.threads,
            max_concurrency=options.parallel,
            scheduling_strategy="SPREAD",
        ).remote()
        return _Replica(actor, {actor.load.remote(options): None}, lost_loads)


@dataclass(frozen=True)
class Cluster:
    address: str
    workers: int | None

    def execute(
        self, options: WorkerOptions, check: Check, lines: Iterator[Line]
    ) -> Generator[bytes, None, None]:
        """Does what `execute_locally` does, on the cluster."""
        self._connect()
        try:
            count, cpus = self._plan(options.load_options.threads)
            yield from _Dispatcher(options.loading_with(threads=cpus), count).run(check, lines)
        except exceptions.RayTaskError as error:
            raise JModelsError(f"on a worker: {first_line(error.cause)}") from None
        except exceptions.RayError as error:
            raise JModelsError(f"Ray failed: {first_line(error)}") from None
        finally:
            ray.shutdown()

    def _connect(self) -> None:
        try:
            # Ray itself would try a wrong address for many minutes.
            if named := re.fullmatch(r"(?:\w+://)?\[?(.+?)\]?:(\d{1,5})", self.address):
                socket.create_connection((named[1], int(named[2])), CONNECT_SECONDS).close()
            # Some versions of Ray warn of changes that concern only GPUs.
            warnings.filterwarnings("ignore", category=FutureWarning, module=r"ray\.")
            ray.init(self.address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, RuntimeError, ValueError, exceptions.RayError) as error:
            raise JModelsError(f"cannot reach Ray at {self.address}: {first_line(error)}") from None
        # Before 2.61, a cluster ignores its token unless it is told to ask for it.
        is_token_default = tuple(map(int, ray.__version__.split(".")[:2])) >= (2, 61)
        if os.environ.get("RAY_AUTH_MODE", "token" if is_token_default else "").lower() != "token":
            log.warning(
                "anyone who can reach this Ray cluster can run code on it; "
                "set RAY_AUTH_MODE=token here and before `ray start` on every node"
            )

    def _plan(self, threads: int | None) -> tuple[int, int]:
        """Returns the number of workers and the CPUs of each. By default, each node gets one."""
        known = ray.nodes()  # type: ignore[no-untyped-call]
        alive = [node["Resources"].get("CPU", 0) for node in known if node["Alive"]]
        nodes = [int(cpus) for cpus in alive if cpus >= 1]
        if not nodes:
            raise JModelsError(f"the Ray cluster at {self.address} has no node with a CPU")
        count = self.workers or len(nodes)
        cpus = threads or max(1, min(nodes) // -(-count // len(nodes)))
        if cpus > max(nodes):
            raise JModelsError(f"--threads is {cpus}, and the largest node has {max(nodes)} CPUs")
        return count, cpus


class _Dispatcher:
    """Keeps every worker supplied with lines, and replaces the workers that die."""

    def __init__(self, options: WorkerOptions, count: int) -> None:
        self._options = options
        self._replicas = [_Replica.start(options) for _ in range(count)]
        self._backlog = deque[Line]()
        self._deaths = Counter[int]()  # It counts the workers that died with each line.

    def run(self, check: Check, lines: Iterator[Line]) -> Iterator[bytes]:
        fingerprint = None
        window = len(self._replicas) * self._options.parallel
        while True:
            self._backlog += islice(lines, max(0, window - len(self._backlog)))
            for replica in self._replicas:
                while self._backlog and self._has_room(replica, self._backlog[0]):
                    line = self._backlog.popleft()
                    replica.calls[replica.actor.answer.remote(line)] = line
            owners = {call: replica for replica in self._replicas for call in replica.calls}
            is_busy = self._backlog or any(owner.calls[call] for call, owner in owners.items())
            if fingerprint and not is_busy:
                return
            [call], _ = ray.wait(list(owners))
            try:
                result = ray.get(call)
            except WORKER_LOST as error:
                yield from self._replace(owners[call], first_line(error))
                continue
            except exceptions.RayTaskError as error:
                # A node that has just lost a worker for memory may lack the room for a new one.
                if not isinstance(error.cause, OutOfMemoryError):
                    raise
                yield from self._replace(owners[call], str(error.cause))
                continue
            if owners[call].calls.pop(call):
                yield result
            elif fingerprint is None:
                fingerprint = result
                check(fingerprint)
            elif result != fingerprint:
                raise JModelsError(
                    f"{self._options.model} is not the same file on every node: "
                    f"one has {fingerprint}, and another has {result}"
                )

    def _has_room(self, replica: _Replica, line: Line) -> bool:
        """Says whether a worker can take a line now. A line on its last attempt runs alone, so that
        one which exhausts a worker's memory takes no other line down with it."""
        held = replica.calls.values()
        is_loading = None in held
        if is_loading or len(held) >= self._options.parallel:
            return False
        deaths = max(self._deaths[other.number] for other in (line, *held) if other)
        return not held or deaths < MAX_ATTEMPTS - 1

    def _replace(self, lost: _Replica, reason: str) -> Iterator[bytes]:
        """Starts another worker, and yields error rows for the lines that have no attempt left."""
        ray.kill(lost.actor)
        self._replicas.remove(lost)
        lost_loads = lost.lost_loads + 1 if None in lost.calls.values() else 0
        if lost_loads < MAX_ATTEMPTS:
            # The new worker gets lines only once it has loaded, which may be never.
            self._replicas.append(_Replica.start(self._options, lost_loads))
        elif not self._replicas:
            raise JModelsError(f"no worker could load the model: {reason}")
        log.warning("a worker was lost; its lines go to the others, or to the next node that joins")
        for line in filter(None, lost.calls.values()):
            self._deaths[line.number] += 1
            if self._deaths[line.number] < MAX_ATTEMPTS:
                self._backlog.append(line)
            else:
                message = f"{MAX_ATTEMPTS} workers died while they answered it: {reason}"
                yield line.row(ApiError(message, status=500))
