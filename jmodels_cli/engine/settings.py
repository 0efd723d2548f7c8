"""How a model runs. None of it changes a logit."""

from dataclasses import dataclass

from jmodels_cli.engine.isa import choose_isa
from jmodels_cli.errors import check_integer
from jmodels_cli.options import DEFAULT_BATCH_SIZE, MAX_BATCH_SIZE, MAX_THREADS
from jmodels_cli.system.resources import default_threads

# Decode is bound by memory, which half of a large machine's cores are enough to saturate.
ALL_CORES_DECODE_UP_TO = 16


@dataclass(frozen=True)
class Settings:
    isa: str
    threads: int
    decode_threads: int
    batch_size: int

    @staticmethod
    def choose(
        isa: str | None = None,
        threads: int | None = None,
        decode_threads: int | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        disable_neon: bool = False,
        disable_avx2: bool = False,
    ) -> "Settings":
        """Checks what is given, and takes the rest from the machine."""
        fitting = threads
        if threads is None:
            threads = default_threads()
            fitting = min(threads, max(ALL_CORES_DECODE_UP_TO, threads // 2))
        decode_threads = fitting if decode_threads is None else decode_threads
        return Settings(
            choose_isa(isa, disable_neon, disable_avx2),
            check_integer("threads", threads, 1, MAX_THREADS),
            check_integer("decode_threads", decode_threads, 1, MAX_THREADS),
            check_integer("batch_size", batch_size, 1, MAX_BATCH_SIZE),
        )
