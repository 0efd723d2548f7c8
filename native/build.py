"""Describes the extension module to cffi. Paths are relative to the project's root."""

from pathlib import Path

from cffi import FFI

NATIVE = Path("native")
SOURCES = ["kernels.c", *sorted(map(str, NATIVE.rglob("*.c")))]
FLAGS = [
    "-std=gnu11",
    "-O2",
    "-g0",
    "-ftree-vectorize",
    # Every fma is written out. One that the compiler made would change the logits.
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    # On Arm, gcc's early scheduling hoists a tile's loads until they spill. clang has no such pass.
    "-fno-schedule-insns",
    "-Wno-ignored-optimization-argument",
    "-fvisibility=hidden",
    "-pthread",
    "-Wall",
]

builder = FFI()
for header in sorted(NATIVE.glob("abi/*.h")):
    builder.cdef(header.read_text(encoding="utf-8"))
builder.set_source(
    "jmodels_cli.engine._native",
    '#include "jmodels.h"',
    sources=SOURCES,
    depends=sorted(map(str, NATIVE.rglob("*.h"))),
    include_dirs=[str(NATIVE)],
    libraries=["m"],
    extra_compile_args=FLAGS,
    extra_link_args=["-pthread"],
)
