"""Describes the extension module to cffi, and compiles its files. Paths are relative to the
project's root."""

import hashlib
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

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

# These passes of gcc's take time, and find nothing in the vector kernels. PRE is not among them,
# since norms and activations are slower without it.
X86_GCC_FLAGS = [
    *("-fno-tree-vrp", "-fno-tree-dominator-opts", "-fno-thread-jumps"),
    *("-fno-expensive-optimizations", "-fno-rerun-cse-after-loop"),
]


def macros_of(compiler: list[str], *options: str) -> set[str]:
    command = [*compiler, *options, "-dM", "-E", "-"]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    return {line.split()[1] for line in done.stdout.splitlines()}


def outranked_sets(compiler: list[str]) -> list[str]:
    """Returns the x86 sets that start-up would not pick on this CPU. AVX2 is never among them,
    since people compare with it."""
    own = macros_of(compiler, "-march=native")
    if "__x86_64__" not in own or not macros_of(compiler, "-mavxvnni"):  # It is too old for VNNI.
        return []
    has_avx512 = {"__AVX512BW__", "__AVX512VL__"} <= own
    runs = {  # The best comes first.
        "avx512_vnni": has_avx512 and "__AVX512VNNI__" in own,
        "avx_vnni": "__AVXVNNI__" in own,
        "avx512": has_avx512,
    }
    best = next((name for name in runs if runs[name]), None)
    return [name for name in runs if name != best]


def compile_once(compiler: list[str], source: str, folder: Path) -> str:
    """An object is named after all that decides it, so a later build can reuse it. `compiler` is
    the command with its flags."""
    macros = macros_of(compiler)
    if "__x86_64__" in macros and "__clang__" not in macros and "avx" in Path(source).parent.name:
        compiler = [*compiler, *X86_GCC_FLAGS]
    # Include paths change with each of pip's builds, and the preprocessed text shows their effect.
    flags = [word for word in compiler if not word.startswith("-I")]
    version = subprocess.check_output([*compiler, "--version"])
    text = subprocess.check_output([*compiler, "-E", "-P", source])
    target = folder / f"{hashlib.sha256(repr(flags).encode() + version + text).hexdigest()[:24]}.o"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as work:  # An interrupted build leaves no half.
            made = Path(work) / target.name
            subprocess.check_call([*compiler, "-c", source, "-o", made])
            made.replace(target)
    return str(target)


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
