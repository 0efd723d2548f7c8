"""What the machine may do to a process, and the errors that each such event excuses."""

import re
from contextlib import contextmanager
from random import Random

from jmodels_cli import JModelsError
from jmodels_cli.engine import kv_cache, memory
from jmodels_cli.errors import OutOfMemoryError
from jmodels_cli.generation import speculation
from jmodels_cli.generation.drafters import DraftModel
from jmodels_cli.generation.pass_costs import PassCosts
from jmodels_cli.system import sandbox
from support import force_sketch

PLENTY = 8 << 30
SHORTAGES = [memory.HEADROOM + (300 << 10), memory.RESERVE + (1 << 20), memory.RESERVE, 0]


class Mishaps:
    def __init__(self, random, patch):
        self.patch = patch
        self.has_lacked_memory = False
        self._random = Random(random.random())
        self._excuses = set()
        self._free = PLENTY
        self._refused_share = 0
        self._workers = []
        allocate, start = kv_cache.allocate, sandbox._Worker.__init__

        def allocating(size):
            if size and self._random.random() < self._refused_share:
                raise OutOfMemoryError("the system refused memory")
            return allocate(size)

        def starting(worker, task):
            start(worker, task)
            self._workers.append(worker._process)

        patch.setattr(memory, "free_memory", lambda: self._free)
        patch.setattr(kv_cache, "allocate", allocating)
        patch.setattr(sandbox._Worker, "__init__", starting)
        if random.random() < 0.8:  # By the clock, a tiny model's drafts would hardly ever pay.
            patch.setattr(PassCosts, "seconds", lambda _, span: [1.0] * len(range(1000)[span]))
            patch.setattr(DraftModel, "step_seconds", 0)
            patch.setattr(speculation, "MOST_GUESSES", random.choice([1, 2, 3, 9]))
        if random.random() < 0.5:
            force_sketch(patch, random.choice([2, 5, 16]), panels=random.choice([2, 32]))

    def events(self):
        return [self._take_memory, self._refuse_allocations, self._kill_a_sandbox]

    def end_shortage(self):
        self._free = PLENTY
        self._refused_share = 0

    def excuse(self, pattern):
        self._excuses.add(pattern)

    @contextmanager
    def excusing(self):
        try:
            yield
        except JModelsError as error:
            if not any(re.search(pattern, str(error)) for pattern in list(self._excuses)):
                raise

    def _take_memory(self):
        self.excuse("memory")
        self.has_lacked_memory = True
        self._free = self._random.choice(SHORTAGES)

    def _refuse_allocations(self):
        self.excuse("memory")
        self.has_lacked_memory = True
        self._refused_share = 0.3

    def _kill_a_sandbox(self):
        """A task is tried twice, so only a second death in a row may reach the user."""
        alive = [process for process in self._workers if process.poll() is None]
        if alive:
            if len(alive) < len(self._workers):
                self.excuse("needs too much memory|Broken pipe")
            self._random.choice(alive).kill()
