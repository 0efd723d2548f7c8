"""How many cores and how much memory the system gives this process."""

import os
import platform
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path


def free_memory(root: Path = Path("/")) -> int:
    """In bytes: what is free or can be freed, within the cgroup's limit and the process's own."""
    kibibytes = dict(re.findall(r"(\w+): +(\d+) kB", read_setting(root / "proc/meminfo")))
    bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if "MemAvailable" in kibibytes:  # other programs' idle pages can go to swap
        bounds.append(1024 * (int(kibibytes["MemAvailable"]) + int(kibibytes.get("SwapFree", 0))))
    limits = cgroup_limits(root, "memory", ["memory.limit_in_bytes"], "memory.max")
    bounds += [int(limit) for limit in limits if limit.isdigit()]
    for kind in resource.RLIMIT_AS, resource.RLIMIT_DATA:
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            bounds.append(limit)
    return min(bounds)


def cpu_quotas(root: Path) -> Iterator[float]:
    """In cores."""
    for limit in cgroup_limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max"):
        if match := re.fullmatch(r"(\d+) (\d+)", limit):
            yield int(match[1]) / int(match[2])


def cgroup_limits(root: Path, controller: str, v1_files: list[str], v2_file: str) -> Iterator[str]:
    """For this process's cgroup and each one above it, in either version."""
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for level in relative, *relative.parents:
            folder = root / "sys/fs/cgroup" / (controller if controllers else "") / level
            files = v1_files if controllers else [v2_file]
            yield " ".join(read_setting(folder / name) for name in files)


def read_setting(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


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
