"""Owns the native worker threads."""

import os
from typing import Any

from jmodels_cli.engine.native import ffi, lib
from jmodels_cli.errors import JModelsError


class Pool:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._start()

    def handle(self) -> Any:
        """A forked child has none of its parent's workers, so it starts its own."""
        if os.getpid() != self._owner:
            self._start()
        return self._handle

    def close(self) -> None:
        ffi.release(self._handle)

    def _start(self) -> None:
        pool = lib.jm_pool_create(self._threads)
        if not pool:
            raise JModelsError(
                f"the system refused to start {self._threads} threads; ask for fewer"
            )
        self._owner = owner = os.getpid()
        self._handle = ffi.gc(pool, lambda pool: os.getpid() == owner and lib.jm_pool_destroy(pool))
