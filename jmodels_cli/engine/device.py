"""The machine as programs see it: one instruction set, one thread pool and one memory account."""

import os
import platform
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jmodels_cli import options
from jmodels_cli.engine.memory import MemoryAccount
from jmodels_cli.engine.native import BUILT_ISAS, KERNELS, allocate, ffi, lib, pointer
from jmodels_cli.errors import JModelsError
from jmodels_cli.reporting import log
from jmodels_cli.system import forks
from jmodels_cli.system.resources import default_threads

# Batches of up to this many rows are bound by memory, and count as decode.
DECODE_ROWS = 8
# Half of a large machine's cores are enough to saturate its memory.
ALL_CORES_DECODE_UP_TO = 16


class AbortedError(Exception):
    """Nobody wants the result any more."""


def never() -> bool:
    """Stands for `cancelled` where nothing can cancel."""
    return False


@dataclass(frozen=True)
class Settings:
    """How a model runs. None of it changes a logit."""

    isa: str
    threads: int
    decode_threads: int
    batch_size: int
    rival_isa: str | None = None  # Each program times both, and keeps the faster.

    @staticmethod
    def choose(
        isa: str | None = None,
        threads: int | None = None,
        decode_threads: int | None = None,
        batch_size: int = options.DEFAULT_BATCH_SIZE,
        disable_neon: bool = False,
        disable_avx2: bool = False,
    ) -> "Settings":
        """Checks what is given, and takes the rest from the machine."""
        threads = options.checked("threads", threads)
        usual_for_decode = threads
        if threads is None:
            threads = default_threads()
            usual_for_decode = min(threads, max(ALL_CORES_DECODE_UP_TO, threads // 2))
        chosen = choose_isa(isa, disable_neon, disable_avx2)
        # Cores share an SME unit, so with many threads their own multipliers may be faster.
        is_in_doubt = chosen == "sme" and _wanted_isa(isa) == "auto"
        return Settings(
            chosen,
            threads,
            options.checked("decode_threads", decode_threads) or usual_for_decode,
            options.checked("batch_size", batch_size),
            "neon-i8mm" if is_in_doubt else None,
        )


class Device:
    """Programs that share a device take turns on its threads."""

    def __init__(self, settings: Settings, memory: MemoryAccount | None = None) -> None:
        self.settings = settings
        self.kernels = KERNELS[settings.isa]
        self.memory = memory or MemoryAccount()
        self.most_threads = max(settings.threads, settings.decode_threads)
        self._is_closed = False
        self.after_fork()
        self._pool = _start_pool(self.most_threads)
        forks.register(self)

    def after_fork(self) -> None:
        """A forked child has none of its parent's workers, and starts its own on first use."""
        self._lock = threading.Lock()
        self._pool = None

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._pool = None

    def threads_for(self, rows: int) -> int:
        return self.settings.decode_threads if rows <= DECODE_ROWS else self.settings.threads

    def run(
        self, isa: str, ops: Any, call: Any, cancelled: Callable[[], bool] | None = never
    ) -> None:
        """Makes the native call. A long one ends early on Ctrl-C, or once `cancelled()` is true.
        None says that it is too short to be worth watching."""
        with self._lock:
            if self._is_closed:
                raise JModelsError("the model is closed")
            self._pool = self._pool or _start_pool(self.most_threads)
            if call.row_count <= DECODE_ROWS or cancelled is None:
                lib.jm_forward(self._pool, KERNELS[isa], ops, len(ops), call)
            else:
                self._run_interruptibly(isa, ops, call, cancelled)

    def _run_interruptibly(
        self, isa: str, ops: Any, call: Any, cancelled: Callable[[], bool]
    ) -> None:
        """Python handles Ctrl-C only between native calls, so another thread makes this one."""
        running = threading.RLock()

        def run() -> None:
            with running:
                if not call.cancel:
                    lib.jm_forward(self._pool, KERNELS[isa], ops, len(ops), call)

        helper = threading.Thread(target=run)
        try:
            helper.start()
            while helper.is_alive():
                if cancelled():
                    raise AbortedError
                helper.join(0.05)  # A signal that lands on another thread does not end the wait.
        finally:
            lib.jm_cancel(call)
            # C must be done with our buffers before we leave, however often Ctrl-C comes.
            while True:
                with suppress(KeyboardInterrupt), running:
                    break


def _start_pool(threads: int) -> Any:
    """Returns a jm_pool, whose workers stop when this process drops it."""
    pool = lib.jm_pool_create(threads)
    owner = os.getpid()
    if not pool:
        raise JModelsError(f"the system refused to start {threads} threads; ask for fewer")
    return ffi.gc(pool, lambda pool: os.getpid() == owner and lib.jm_pool_destroy(pool))


def choose_isa(
    name: str | None = None, disable_neon: bool = False, disable_avx2: bool = False
) -> str:
    """An option wins over the environment, and `auto` is the fastest that the CPU runs."""
    is_arm = platform.machine() in ("aarch64", "arm64")
    own = "neon" if is_arm else "avx2"
    other = "avx2" if is_arm else "neon"
    flags = {"neon": disable_neon, "avx2": disable_avx2}
    if flags[other] or _disabled_by_environment(other):
        log.warning("--disable-%s changes nothing on %s", other, platform.machine())
    if flags[own]:
        if name not in (None, "auto", "scalar"):
            raise JModelsError(f"--disable-{own} and --isa {name} contradict each other")
        return "scalar"
    name = "scalar" if name is None and _disabled_by_environment(own) else _wanted_isa(name)
    if name not in options.ISAS:
        raise JModelsError(
            f"unknown instruction set {name!r}; choose from {', '.join(options.ISAS)}"
        )
    if name.startswith("avx") and "avx2" in KERNELS and name not in BUILT_ISAS:
        raise JModelsError(
            f"this install has no {name} kernels, and runs {', '.join(KERNELS)}; "
            "`JMODELS_BUILD=all pip install -e .` builds every set"
        )
    if name not in ("auto", *KERNELS):
        raise JModelsError(f"this CPU cannot run {name} kernels; it runs {', '.join(KERNELS)}")
    candidates = isas_up_to(name)
    while candidates[-1] != "scalar" and not matches_scalar(KERNELS[candidates[-1]]):
        failed = candidates.pop()
        log.warning("the %s kernels give wrong results here; trying %s", failed, candidates[-1])
    return candidates[-1]


def isas_up_to(name: str) -> list[str]:
    """Lists the instruction sets that this CPU runs, from the slowest up to `name`."""
    names = list(KERNELS)
    return names if name == "auto" else names[: names.index(name) + 1]


def matches_scalar(kernels: Any) -> bool:
    memory = allocate(lib.jm_self_check_bytes())
    return bool(lib.jm_self_check(kernels, pointer(memory, "uint8_t")))


def _wanted_isa(name: str | None) -> str:
    if name is not None:
        return name
    return os.environ.get("JMODELS_ISA") or "auto"


def _disabled_by_environment(family: str) -> bool:
    value = os.environ.get(f"JMODELS_KERNELS_DISABLE_{family.upper()}", "")
    return value.lower() not in ("", "0", "false", "no", "off")
