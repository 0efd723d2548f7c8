"""Estimates decode on more cores than this machine has. It measures only one thread.

It times each operation of a real pass, and then plays the thread pool's rules: the library's own
units, teams and claims, with every atomic operation waiting its turn for a cache line. A unit takes
its measured time, or longer if the cores together would outrun the memory. Operations of one unit
and Python's share of a step stay serial. Caches that hold weights, and NUMA, are left out.
"""

import heapq
import statistics
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from time import perf_counter

import click
import numpy as np

from jmodels_cli.engine import ops
from jmodels_cli.engine.batch import Segment
from jmodels_cli.engine.native import ffi, lib
from jmodels_cli.engine.program import Program
from jmodels_cli.engine.weights import Matrix
from jmodels_cli.generation.load_options import LoadOptions
from jmodels_cli.generation.loaded_model import LoadedModel
from jmodels_cli.generation.loop import Generation
from jmodels_cli.measure import fixed_tokens

STEPS = 15
MACHINES = "8:60,16:100,64:300"


@dataclass(frozen=True)
class Work:
    """One operation of a pass."""

    seconds: float
    bytes: int
    units: int
    most: int


@dataclass
class Counter:
    """An atomic integer on a cache line of its own."""

    value: int
    free_at: float = 0

    def subtract(self, amount: int, now: float, latency: float) -> tuple[int, float]:
        """Returns the value before, and when the thread has it."""
        self.free_at = max(now, self.free_at) + latency
        self.value -= amount
        return self.value + amount, self.free_at


@dataclass
class Step:
    """One operation on the pool, as native/runtime/pool.c runs it."""

    work: Work
    cores: int
    unit_seconds: float
    latency: float
    shares: list[Counter] = field(init=False)

    def seconds(self) -> float:
        teams = lib.jm_team_count(self.cores)
        ends = [self.work.units * team // teams for team in range(teams + 1)]
        self.shares = [Counter(size) for size in np.diff(ends).tolist()]
        unfinished = Counter(self.work.units)
        threads = [self._thread(index, unfinished) for index in range(self.cores)]
        queue = [(next(thread), index) for index, thread in enumerate(threads)]
        while queue:
            _, index = heapq.heappop(queue)
            if (time := next(threads[index], None)) is not None:
                heapq.heappush(queue, (time, index))
        assert unfinished.value == 0
        return unfinished.free_at

    def _thread(self, index: int, unfinished: Counter) -> Generator[float, None, None]:
        """Yields the time of each of its accesses to shared memory."""
        teams = len(self.shares)
        own = index * teams // self.cores
        now = self.latency  # The step is published.
        done = 0
        for share in self.shares[own:] + self.shares[:own]:
            now += self.latency  # It reads the counter.
            yield now
            while share.value > 0:
                size = lib.jm_claim_size((0, self.work.most), share.value, -(-self.cores // teams))
                left, now = share.subtract(size, now, self.latency)
                done += min(size, left)
                now += min(size, left) * self.unit_seconds + self.latency
                yield now
        if done:
            unfinished.subtract(done, now, self.latency)


def pass_seconds(works: list[Work], cores: int, rate: float, latency: float) -> dict[str, float]:
    """Returns the time of the parallel operations, and of the serial ones."""
    seconds = {"parallel": 0.0, "serial": 0.0}
    for work in works:
        if work.units <= 1:
            seconds["serial"] += work.seconds
            continue
        starved = work.bytes / rate * min(cores, work.units)
        unit_seconds = max(work.seconds, starved) / work.units
        seconds["parallel"] += Step(work, cores, unit_seconds, latency).seconds()
    return seconds


def measure(model: LoadedModel, depth: int) -> tuple[list[Work], float]:
    """Returns a pass's operations, and the seconds of a step that are spent outside them."""
    program = model.generator.program
    prompt = model.plain_prompt(fixed_tokens(depth, program.graph.token_limit))
    generation = Generation(model, prompt, {"ignore_eos": True, "max_tokens": STEPS + 2})
    generation.step()
    profiles = []
    outside = []
    for _ in range(STEPS):
        program.profile = np.zeros(len(program.graph.ops), np.int64)
        start = perf_counter()
        generation.step()
        outside.append(perf_counter() - start - program.profile.sum() / 1e9)
        profiles.append(program.profile / 1e9)
    segment = Segment("token", generation._request.sequence, [0], [0])
    return _works(program, segment, np.median(profiles, axis=0).tolist()), statistics.median(
        outside
    )


def _works(program: Program, segment: Segment, seconds: list[float]) -> list[Work]:
    call = program._calls.make([segment], 1)
    works = []
    for index, op in enumerate(program.graph.ops):
        plan = lib.jm_plan_op(ffi.addressof(program._ops, index), call)
        size = 0
        if isinstance(op, ops.Matmul | ops.Gated):
            used = op.routes.width if op.routes else 1
            size = sum(used * matrix.size // matrix.stack for matrix in op.find(Matrix))
        works.append(Work(seconds[index], size, plan.units, plan.most))
    return works


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True)
@click.option("--machines", default=MACHINES, show_default=True, help="Cores, and GB/s of memory.")
@click.option("--latency", default=80, show_default=True, help="A cache line's journey, in ns.")
@click.option("--depth", default=256, show_default=True, help="Tokens in the context.")
def main(files: tuple[str, ...], machines: str, latency: int, depth: int) -> None:
    click.echo("| File | Cores | GB/s | Tokens/s | Of the limit | Serial operations | Python |")
    click.echo("|---|--:|--:|--:|--:|--:|--:|")
    for file in files:
        with closing(LoadedModel.load(file, LoadOptions(threads=1, speculate=False))) as model:
            works, python = measure(model, depth)
        for machine in machines.split(","):
            cores, rate = map(int, machine.split(":"))
            seconds = pass_seconds(works, cores, rate * 1e9, latency / 1e9)
            total = sum(seconds.values()) + python
            limit = sum(work.bytes for work in works) / (rate * 1e9)
            shares = (f"{part / total:.0%}" for part in (limit, seconds["serial"], python))
            name = file.rpartition("/")[2].removesuffix(".gguf")
            click.echo(f"| {name} | {cores} | {rate} | {1 / total:.0f} | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
