"""How much memory and CPU time the system lets this process have."""

import os
import re
import resource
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
