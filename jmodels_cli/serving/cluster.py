"""Spreads lines over Ray actors, and gives a lost actor's lines to the others."""

import logging
import re
import socket
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from jmodels_cli.errors import JModelsError, first_line
from jmodels_cli.reporting import log
from jmodels_cli.serving.batch import Line, Worker
from jmodels_cli.serving.job import Json

CONNECT_SECONDS = 10
MOST_LOSSES = 3  # for each worker, with no row in between


class _Actor:
    """It loads in a call and not as it starts, so that a bad model is not taken for a lost node."""

    def load(self, model: str, name: str, options: dict[str, Any]) -> None:
        self._worker = Worker(model, name, options)

    def answer(self, line: Line) -> Json:
        return self._worker.answer(line)


@dataclass(eq=False)
class _Member:
    actor: Any
    calls: dict[Any, Line | None] = field(default_factory=dict)  # None is the call that loads

    @property
    def is_ready(self) -> bool:
        return None not in self.calls.values()


class Cluster:
    def __init__(
        self,
        address: str,
        workers: int | None,
        parallel: int,
        loading: tuple[str, str, dict[str, Any]],
    ) -> None:
        """`loading` are Worker's arguments."""
        self._address, self._workers = address, workers
        self._parallel, self._loading = parallel, loading

    def answer_all(self, lines: Iterator[Line]) -> Generator[Json, None, None]:
        try:
            # Ray itself would try a wrong address for many minutes.
            if named := re.fullmatch(r"(?:\w+://)?\[?(.+?)\]?:(\d{1,5})", self._address):
                socket.create_connection((named[1], int(named[2])), CONNECT_SECONDS).close()
            ray.init(self._address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, RuntimeError, ValueError) as error:
            raise JModelsError(
                f"cannot reach Ray at {self._address}: {first_line(error)}"
            ) from None
        try:
            yield from self._spread(lines)
        except RayTaskError as error:
            raise JModelsError(f"on a worker: {first_line(error.cause)}") from None
        except RayError as error:
            raise JModelsError(f"Ray failed: {first_line(error)}") from None
        finally:
            ray.shutdown()

    def _spread(self, lines: Iterator[Line]) -> Iterator[Json]:
        count, cpus = self._plan()
        members, backlog, losses = [self._start(cpus) for _ in range(count)], deque[Line](), 0
        while True:
            backlog += islice(lines, max(0, count * self._parallel - len(backlog)))
            for member in members:
                while backlog and member.is_ready and len(member.calls) < self._parallel:
                    member.calls[member.actor.answer.remote(backlog[0])] = backlog[0]
                    backlog.popleft()
            if not backlog and not any(
                line for member in members for line in member.calls.values()
            ):
                return
            owners = {call: member for member in members for call in member.calls}
            [call], _ = ray.wait(list(owners))
            member = owners[call]
            try:
                row = ray.get(call)
            except RayActorError as error:
                if (losses := losses + 1) > MOST_LOSSES * count:
                    raise JModelsError(f"workers keep dying: {first_line(error)}") from None
                log.warning(
                    "a worker was lost; its lines go to the others, or to the next node that joins"
                )
                backlog += filter(None, member.calls.values())
                ray.kill(member.actor)
                # The new one gets lines only once it has loaded, which may be never.
                members[members.index(member)] = self._start(cpus)
                continue
            if member.calls.pop(call):
                losses = 0
                yield row

    def _plan(self) -> tuple[int, int]:
        """How many actors, and the CPUs of each. By default, one for each node that has any."""
        known = ray.nodes()  # type: ignore[no-untyped-call]
        alive = [node["Resources"].get("CPU", 0) for node in known if node["Alive"]]
        nodes = [int(cpus) for cpus in alive if cpus >= 1]
        if not nodes:
            raise JModelsError(f"the Ray cluster at {self._address} has no node with a CPU")
        count = self._workers or len(nodes)
        cpus = self._loading[2]["threads"] or max(1, min(nodes) // -(-count // len(nodes)))
        if cpus > max(nodes):
            raise JModelsError(f"--threads is {cpus}, and the largest node has {max(nodes)} CPUs")
        return count, cpus

    def _start(self, cpus: int) -> _Member:
        model, name, options = self._loading
        actors: Any = ray.remote(_Actor)
        actor = actors.options(
            num_cpus=cpus, max_concurrency=self._parallel, scheduling_strategy="SPREAD"
        ).remote()
        return _Member(actor, {actor.load.remote(model, name, options | {"threads": cpus}): None})
