"""What pyproject.toml cannot express: cffi's hook into setuptools, and a build on all cores."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class ParallelBuild(build_ext):
    """Each instruction set takes most of a minute, and setuptools would compile them in turn."""

    def build_extension(self, extension: Extension) -> None:
        compiler: Any = self.compiler
        compile_in_turn = compiler.compile

        def compile_at_once(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                return list(threads.map(lambda s: compile_in_turn([s], **options)[0], sources))

        compiler.compile = compile_at_once
        super().build_extension(extension)


setup(
    cffi_modules=["native/build.py:builder"],
    cmdclass={"build_ext": ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
