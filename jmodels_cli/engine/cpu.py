"""What the system says about its CPU, and how many threads that calls for."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from jmodels_cli.engine.limits import cpu_quotas, read_setting

# A core counts as big from this share of the fastest one's capacity. Phones have three tiers, and
# the middle one is worth using.
BIG_CORE_SHARE = 0.6


def cpu_name() -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    match = re.search(r"model name\s*: (.*)", read_setting(Path("/proc/cpuinfo")))
    return match[1] if match else platform.machine()


def default_threads() -> int:
    if sys.platform == "darwin":
        return int(_sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu"))
    return linux_threads(os.sched_getaffinity(0), Path("/"))


def linux_threads(allowed: set[int], root: Path) -> int:
    """One for each big physical core that the affinity mask allows, within the cgroup's quota."""
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in _big_cpus(allowed, root)}
    cores = {
        read_setting(folder / "topology/thread_siblings_list") or cpu
        for cpu, folder in folders.items()
    }
    # Rounded down, since a thread that runs out of quota stalls the others in mid-step.
    return max(1, int(min([len(cores), *cpu_quotas(root)])))


def _big_cpus(allowed: set[int], root: Path) -> set[int]:
    intel_big: set[int] = set()
    for first, last in re.findall(
        r"(\d+)(?:-(\d+))?", read_setting(root / "sys/devices/cpu_core/cpus")
    ):
        intel_big.update(range(int(first), int(last or first) + 1))
    capacities = {
        cpu: int(read_setting(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity") or 1)
        for cpu in allowed & intel_big or allowed
    }
    least = BIG_CORE_SHARE * max(capacities.values())
    return {cpu for cpu, capacity in capacities.items() if capacity >= least}


def _sysctl(name: str) -> str:
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
