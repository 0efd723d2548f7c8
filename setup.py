"""cffi hooks into setuptools through a keyword that pyproject.toml cannot express."""

from setuptools import setup

setup(
    cffi_modules=["native/build.py:builder"],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
