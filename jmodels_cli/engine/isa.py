"""Chooses the instruction set from the options, the environment and the CPU."""

import os
import platform
from typing import Any

from jmodels_cli.engine.native import KERNELS, allocate, lib, pointer
from jmodels_cli.errors import JModelsError
from jmodels_cli.options import ISAS
from jmodels_cli.reporting import log


def choose_isa(
    name: str | None = None, disable_neon: bool = False, disable_avx2: bool = False
) -> str:
    """An option wins over the environment, and `auto` is the fastest that the CPU runs."""
    own, other = (
        ("neon", "avx2") if platform.machine() in ("aarch64", "arm64") else ("avx2", "neon")
    )
    flags = {"neon": disable_neon, "avx2": disable_avx2}
    if flags[other] or _disabled_by_environment(other):
        log.warning("--disable-%s changes nothing on %s", other, platform.machine())
    if flags[own]:
        if name not in (None, "auto", "scalar"):
            raise JModelsError(f"--disable-{own} and --isa {name} contradict each other")
        return "scalar"
    if name is None:
        name = (
            "scalar" if _disabled_by_environment(own) else os.environ.get("JMODELS_ISA") or "auto"
        )
    if name not in ISAS:
        raise JModelsError(f"unknown instruction set {name!r}; choose from {', '.join(ISAS)}")
    if name not in ("auto", *KERNELS):
        raise JModelsError(f"this CPU cannot run {name} kernels; it runs {', '.join(KERNELS)}")
    candidates = isas_up_to(name)
    while candidates[-1] != "scalar" and not matches_scalar(KERNELS[candidates[-1]]):
        failed = candidates.pop()
        log.warning("the %s kernels give wrong results here; trying %s", failed, candidates[-1])
    return candidates[-1]


def isas_up_to(name: str) -> list[str]:
    """Those that this CPU runs, from the slowest."""
    names = list(KERNELS)
    return names if name == "auto" else names[: names.index(name) + 1]


def matches_scalar(kernels: Any) -> bool:
    memory = allocate(lib.jm_self_check_bytes())
    return bool(lib.jm_self_check(kernels, pointer(memory, "uint8_t")))


def _disabled_by_environment(family: str) -> bool:
    value = os.environ.get(f"JMODELS_KERNELS_DISABLE_{family.upper()}", "")
    return value.lower() not in ("", "0", "false", "no", "off")
