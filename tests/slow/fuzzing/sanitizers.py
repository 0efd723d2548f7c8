"""The native library under gcc's sanitizers, and memory that they can watch."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import runpy
import subprocess
import sysconfig
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROJECT = Path(__file__).parents[3]
SUPPRESSIONS = Path(__file__).with_name("tsan_suppressions.txt")
CHECKS = {"address": "address,undefined", "thread": "thread"}
RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
OPTIONS = {
    # Python itself leaves memory for the system to take back.
    "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=64:hard_rss_limit_mb=3000",
    "TSAN_OPTIONS": f"halt_on_error=1:suppressions={SUPPRESSIONS}",
    "OPENBLAS_NUM_THREADS": "1",
}


def environment(sanitizer, isas):
    """For a Python that is to use the build. Other instruction sets run scalar's kernels there."""
    runtime = subprocess.check_output(["gcc", f"-print-file-name={RUNTIMES[sanitizer]}"], text=True)
    build = str(_build(sanitizer, [isa.replace("-", "_") for isa in isas]))
    return os.environ | OPTIONS | {"LD_PRELOAD": runtime.strip(), "JMODELS_FUZZ_BUILD": build}


def use_build(folder):
    """Call it before anything imports the native library."""
    import jmodels_cli.engine

    jmodels_cli.engine.__path__.insert(0, folder)
    del os.environ["LD_PRELOAD"]  # a template's process has no C of ours
    from jmodels_cli.engine import _native, native, weights

    assert _native.__file__.startswith(folder)
    # Mappings have no red zones, and the weights of all matrices lie side by side in one.
    native.map_zeros = _heap_zeros
    together = weights.Layout.store

    def apart(layout, memory):
        store = {matrix: native.allocate(matrix.size) for matrix in layout.placements}
        return together(layout, memory) if memory.readonly else store

    weights.Layout.store = apart


def _heap_zeros(size):
    libc, start = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.posix_memalign(ctypes.byref(start), ctypes.c_size_t(4096), ctypes.c_size_t(size)):
        raise MemoryError
    ctypes.memset(start, 0, size)
    block = (ctypes.c_uint8 * size).from_address(start.value)
    weakref.finalize(block, libc.free, start).atexit = False
    return memoryview(block).cast("B")


def _build(sanitizer, isas):
    os.chdir(PROJECT)
    recipe = runpy.run_path("native/build.py")
    flags = [*recipe["FLAGS"], "-O1", "-g1", "-fPIC", f"-fsanitize={CHECKS[sanitizer]}"]
    flags += ["-fno-sanitize-recover=all", "-Inative", f"-I{sysconfig.get_path('include')}"]
    files = [Path("kernels.c"), *sorted(Path("native").rglob("*.[ch]"))]
    digest = hashlib.sha256(repr([flags, isas, *map(Path.read_bytes, files)]).encode())
    folder = Path.home() / ".cache" / "jmodels-sanitized" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / "_native.abi3.so"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():
            return folder
        with contextlib.redirect_stdout(None):
            recipe["builder"].emit_c_code(str(folder / "_native.c"))
        left_out = [
            path for path in Path("native/isa").glob("*/kernels.c") if path.parent.name not in isas
        ]
        sources = [s for s in [*recipe["SOURCES"], folder / "_native.c"] if Path(s) not in left_out]
        objects = [folder / f"{number}.o" for number in range(len(sources))]
        commands = [
            ["gcc", *flags, "-c", s, "-o", o] for s, o in zip(sources, objects, strict=True)
        ]
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list(threads.map(subprocess.check_call, commands))
        aliases = [f"-Wl,--defsym=jm_{p.parent.name}_kernels=jm_scalar_kernels" for p in left_out]
        subprocess.check_call(
            ["gcc", *flags, "-shared", *objects, *aliases, "-lm", "-o", folder / "new"]
        )
        (folder / "new").replace(library)
    return folder
