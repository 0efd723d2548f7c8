"""A pytest plugin that offers the kernels in $JMODELS_TEST_KERNELS, as if this CPU ran them."""

import ctypes
import os
from pathlib import Path

from jmodels_cli.engine.native import KERNELS, ffi

# The ordinary run has already tested the sets that this CPU really has.
for name in list(KERNELS)[1:]:
    del KERNELS[name]
for path in Path(os.environ["JMODELS_TEST_KERNELS"]).glob("*.so"):
    table = ctypes.c_char.in_dll(ctypes.CDLL(str(path)), f"jm_{path.stem}_kernels")
    KERNELS[path.stem.replace("_", "-")] = ffi.cast("jm_kernels *", ctypes.addressof(table))
