"""A forked child has only the thread that forked. Locks that others held would stay locked."""

import os
import sys
from typing import Protocol
from weakref import WeakSet


class Resettable(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, where it makes its locks anew and forgets other threads' work."""


_registered: WeakSet[Resettable] = WeakSet()


def register(owner: Resettable) -> None:
    _registered.add(owner)


def _reset_all() -> None:
    for owner in list(_registered):
        owner.after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_all)
