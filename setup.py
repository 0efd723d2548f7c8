"""What pyproject.toml cannot express: cffi's hook into setuptools, and how the C is compiled."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

# scripts/build_windows_wheel sets it to the folder of a Python for Windows.
WINDOWS_PYTHON = os.environ.get("JMODELS_WINDOWS_PYTHON")
FOR_WINDOWS = bool(WINDOWS_PYTHON) or platform.system() == "Windows"
SME_SOURCE = "native/isa/sme/streaming.c"


def on_all_cores(compile_one: Callable[[str], str], sources: list[str]) -> list[str]:
    """Each instruction set takes most of a minute, and setuptools would compile them in turn."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(compile_one, sources))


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
        compile_in_turn = compiler.compile
        try:
            compile_in_turn([SME_SOURCE], self.build_temp)
        except CompileError:
            self.warn("this assembler does not know Arm's SME, so jmodels is built without it")
            extension.define_macros.append(("JM_WITHOUT_SME", "1"))
        compiler.compile = lambda sources, **options: on_all_cores(
            lambda source: compile_in_turn([source], **options)[0], sources
        )
        super().build_extension(extension)

    def _build_with_zig(self, extension: Extension) -> None:
        """Microsoft's compiler has no vector extension, and MinGW's gcc misaligns AVX spills. Zig's
        package is clang with all that it needs, and pip fetches it for the build."""
        if not (WINDOWS_PYTHON or sysconfig.get_platform() == "win-amd64"):
            raise PlatformError("on Windows, jmodels needs a Python for x86-64; install that one")
        if not importlib.util.find_spec("ziglang"):
            raise PlatformError("on Windows, jmodels needs Zig's C compiler: `pip install ziglang`")
        python, folder = Path(WINDOWS_PYTHON or sys.base_prefix), Path(self.build_temp)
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
        linked, target = folder / "_native.dll", Path(self.get_ext_fullpath(extension.name))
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
