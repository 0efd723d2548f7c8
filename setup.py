"""What pyproject.toml cannot express: cffi's hook into setuptools, and how the C is compiled."""

import importlib.util
import os
import platform
import runpy
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

# scripts/build_windows_wheel sets it to the folder of a Python for Windows.
WINDOWS_PYTHON = os.environ.get("JMODELS_WINDOWS_PYTHON")
FOR_WINDOWS = bool(WINDOWS_PYTHON) or platform.system() == "Windows"
OBJECTS = Path("build/objects")  # pip's own folder is gone after each build.
SME_SOURCE = "native/isa/sme/streaming.c"


def on_all_cores(compile_one: Callable[[str], str], sources: list[str]) -> list[str]:
    """setuptools would compile them in turn. The instruction sets take longest, so they start."""
    in_order = sorted(sources, key=lambda source: "isa" not in Path(source).parts)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(compile_one, in_order))


class Build(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        name: str = super().get_ext_filename(fullname)  # type: ignore[no-untyped-call]
        return name.replace(".abi3.so", ".pyd") if FOR_WINDOWS else name

    def build_extension(self, extension: Extension) -> None:
        if FOR_WINDOWS:
            self._build_with_zig(extension)
            return
        compiler: Any = self.compiler
        if not shutil.which(name := compiler.compiler_so[0]):
            raise PlatformError(
                f"jmodels needs a C compiler, and {name} is not there. Install one with "
                "`apt install build-essential`, `dnf install gcc` or `xcode-select --install`."
            )
        try:
            compiler.compile([SME_SOURCE], self.build_temp)
        except CompileError:
            self.warn("this assembler does not know Arm's SME, so jmodels is built without it")
            extension.define_macros.append(("JM_WITHOUT_SME", "1"))
        recipe = runpy.run_path("native/build.py")
        if self.editable_mode and os.environ.get("JMODELS_BUILD") != "all":
            for left_out in recipe["outranked_sets"](compiler.compiler_so):
                extension.define_macros.append((f"JM_WITHOUT_{left_out.upper()}", "1"))
        command = [*compiler.compiler_so, *extension.extra_compile_args]
        command += [f"-I{path}" for path in (*extension.include_dirs, *compiler.include_dirs)]
        for macro, value in extension.define_macros:
            command.append(f"-D{macro}={value}" if value else f"-D{macro}")
        compile_one = partial(recipe["compile_once"], command, folder=OBJECTS)
        compiler.compile = lambda sources, **_: on_all_cores(compile_one, sources)
        super().build_extension(extension)

    def _build_with_zig(self, extension: Extension) -> None:
        """Microsoft's compiler has no vector extension, and MinGW's gcc misaligns AVX spills. Zig's
        package is clang with all that it needs, and pip fetches it for the build."""
        if not (WINDOWS_PYTHON or sysconfig.get_platform() == "win-amd64"):
            raise PlatformError("on Windows, jmodels needs a Python for x86-64; install that one")
        if not importlib.util.find_spec("ziglang"):
            raise PlatformError("on Windows, jmodels needs Zig's C compiler: `pip install ziglang`")
        python = Path(WINDOWS_PYTHON or sys.base_prefix)
        folder = Path(self.build_temp)
        clang = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"]
        flags = [flag for flag in extension.extra_compile_args if flag != "-pthread"]
        flags += [f"-I{path}" for path in (*extension.include_dirs, python / "include")]
        flags += ["-DMS_WIN64", *os.environ.get("CPPFLAGS", "").split()]
        sources = list(map(str, extension.sources))

        def compile_one(source: str) -> str:
            target = str(folder / f"{sources.index(source)}.obj")
            subprocess.run([*clang, *flags, "-c", source, "-o", target], check=True)
            return target

        folder.mkdir(parents=True, exist_ok=True)
        inputs = [*on_all_cores(compile_one, sources), f"{python}/libs/python3.lib"]
        # The linker leaves files beside its output, which must not get into the wheel.
        linked = folder / "_native.dll"
        target = Path(self.get_ext_fullpath(extension.name))
        subprocess.run([*clang, "-shared", "-O2", "-s", *inputs, "-o", linked], check=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(linked, target)


setup(
    cffi_modules=["native/build.py:builder"],
    cmdclass={"build_ext": Build},
    options={
        "bdist_wheel": {"py_limited_api": "cp310"}
        | ({"plat_name": "win_amd64"} if WINDOWS_PYTHON else {})
    },
)
