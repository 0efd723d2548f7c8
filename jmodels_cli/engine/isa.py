"""Chooses the instruction set from the options, the environment and the CPU."""

import os
import platform

from jmodels_cli.choices import ISAS
from jmodels_cli.engine.native import KERNELS
from jmodels_cli.errors import JModelsError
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
    if name == "auto":
        return list(KERNELS)[-1]
    if name not in KERNELS:
        raise JModelsError(f"this CPU cannot run {name} kernels; it runs {', '.join(KERNELS)}")
    return name


def _disabled_by_environment(family: str) -> bool:
    value = os.environ.get(f"JMODELS_KERNELS_DISABLE_{family.upper()}", "")
    return value.lower() not in ("", "0", "false", "no", "off")
