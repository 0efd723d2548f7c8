"""Sound inputs, made once for each process."""

import atexit
import copy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from random_model import write_model
from raw_gguf import RawGGUF
from tiny import DRAFTING, TINY, mixed_types

NAMES = [name for name in TINY if name != "gemma3-deep"]  # whose 62 layers would only cost time
_FOLDER = TemporaryDirectory()
atexit.register(_FOLDER.cleanup)


@cache
def model_path(name):
    return write_model(Path(_FOLDER.name, name), (TINY | DRAFTING)[name], mixed_types(len(name)))


def raw_model(name):
    seed = _raw(name)
    return RawGGUF(dict(seed.keys), copy.deepcopy(seed.tensors), seed.data)


@cache
def _raw(name):
    return RawGGUF.read(model_path(name))
