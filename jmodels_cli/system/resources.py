"""The cores, memory and open files that the system gives this process."""

import mmap
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from ctypes import CDLL, addressof, c_char
from pathlib import Path

from jmodels_cli.errors import OutOfMemoryError, mebibytes

if sys.platform == "win32":
    from jmodels_cli.system import windows
else:
    import resource

HUGE_PAGE = 2 << 20
_M_ARENA_MAX = -8
# A forked child must not share it. Windows has no fork, and would charge for a copy.
_PRIVATE = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
# A core counts as big from this share of the fastest one's capacity. Phones have three tiers, and
# the middle one is worth using.
BIG_CORE_SHARE = 0.6
# Each version of cgroups has its own names for a limit, its use, and the pages that can be dropped.
_CGROUP_MEMORY = (
    ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def map_zeros(size: int) -> memoryview:
    """Maps anonymous memory, on huge pages if it can. It takes up room only once it is written."""
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    start = 0
    try:
        mapping = mmap.mmap(-1, max(size + slack, 1), access=_PRIVATE)
    except (OSError, OverflowError):
        raise OutOfMemoryError(f"out of memory: the system refused {mebibytes(size)}") from None
    if slack and sys.platform == "linux":
        start = -addressof(c_char.from_buffer(mapping)) % HUGE_PAGE
        with suppress(OSError):  # A kernel may be built without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memoryview(mapping)[start : start + size]


def use_one_heap() -> None:
    """glibc gives threads heaps of their own, whose free ends it cannot be made to return. Under
    Python's global lock, they would hardly contend for one."""
    if sys.platform == "linux" and (set_option := getattr(CDLL(None), "mallopt", None)):
        set_option(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    """glibc keeps what a program has freed, in case it asks again."""
    if sys.platform == "linux" and (trim := getattr(CDLL(None), "malloc_trim", None)):
        trim(0)


def physical_memory() -> int:
    if sys.platform == "win32":
        return windows.memory().physical
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_memory(root: Path = Path("/")) -> int:
    """Returns the bytes that are free or can be freed, under the machine's, the cgroups' and the
    process's own limits."""
    if sys.platform == "win32":
        return min(physical_memory(), windows.memory().committable)
    bounds = [page_cache_room(root, with_swap=True)]  # Other programs' idle pages can go to swap.
    for kind, usage in (resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"):
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            bounds.append(most - 1024 * _figures(root / "proc/self/status").get(usage, 0))
    return max(0, min(bounds))


def page_cache_room(root: Path = Path("/"), with_swap: bool = False) -> int:
    """Returns the bytes of mapped files that the machine and the cgroups can hold at once."""
    if sys.platform == "win32":
        return windows.memory().available
    bounds = [physical_memory()]
    machine = _figures(root / "proc/meminfo")
    if "MemAvailable" in machine:
        swap = machine.get("SwapFree", 0) if with_swap else 0
        bounds.append(1024 * (machine["MemAvailable"] + swap))
    for folder in _cgroups(root, "memory"):
        for limit_file, usage_file, reclaimable in _CGROUP_MEMORY:
            if (limit := _read(folder / limit_file)).isdigit() and int(limit) < 1 << 62:
                pages = _figures(folder / "memory.stat")
                droppable = sum(pages.get(kind, 0) for kind in reclaimable)
                used = int(_read(folder / usage_file) or 0) - droppable
                bounds.append(int(limit) - max(used, 0))
    return max(0, min(bounds))


def allow_open_files(wanted: int) -> int:
    """Raises this process's limit on open files towards `wanted`, and returns how many of those it
    may have. Windows has no such limit on sockets."""
    if sys.platform == "win32":
        return wanted
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    while raised > soft:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            return raised
        except (OSError, OverflowError, ValueError):
            raised //= 2  # macOS has a further ceiling, which the hard limit does not show.
    return soft


def cpu_name() -> str:
    if sys.platform == "win32":
        return windows.cpu_name()
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    match = re.search(r"model name\s*: (.*)", _read(Path("/proc/cpuinfo")))
    return match[1] if match else platform.machine()


def default_threads() -> int:
    if sys.platform == "win32":
        classes = windows.core_classes() or [0]
        return classes.count(max(classes))
    if sys.platform == "darwin":
        return apple_threads(_sysctl)
    return linux_threads(os.sched_getaffinity(0), Path("/"))


def apple_threads(sysctl: Callable[[str], str]) -> int:
    """Counts the cores of every tier but the efficiency one. Some chips have two fast tiers."""
    tiers = [f"hw.perflevel{level}" for level in range(int(sysctl("hw.nperflevels") or 0))]
    fast = tiers[:1] + [
        tier for tier in tiers[1:] if sysctl(f"{tier}.name") not in ("Efficiency", "")
    ]
    return sum(int(sysctl(f"{tier}.physicalcpu")) for tier in fast) or int(sysctl("hw.physicalcpu"))


def linux_threads(allowed: set[int], root: Path) -> int:
    """Counts the big physical cores that the affinity mask allows, within the cgroup's quota."""
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in _big_cpus(allowed, root)}
    cores = {
        _read(folder / "topology/thread_siblings_list") or cpu for cpu, folder in folders.items()
    }
    # This rounds down, since a thread that runs out of quota stalls the others in mid-step.
    return max(1, int(min([len(cores), *_cpu_quotas(root)])))


def _big_cpus(allowed: set[int], root: Path) -> set[int]:
    intel_big: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", _read(root / "sys/devices/cpu_core/cpus")):
        intel_big.update(range(int(first), int(last or first) + 1))
    capacities = {
        cpu: int(_read(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity") or 1)
        for cpu in allowed & intel_big or allowed
    }
    least = BIG_CORE_SHARE * max(capacities.values())
    return {cpu for cpu, capacity in capacities.items() if capacity >= least}


def _cpu_quotas(root: Path) -> Iterator[float]:
    """Yields each cgroup's quota, in cores."""
    for folder in _cgroups(root, "cpu"):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            if match := re.fullmatch(r"(\d+) (\d+)", " ".join(_read(folder / f) for f in files)):
                yield int(match[1]) / int(match[2])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of each one above it, in either version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup"
            if controllers:  # Version 1 has a tree for each controller.
                top /= controller
            own = Path(group.lstrip("/"))
            yield from (top / level for level in (own, *own.parents))


def _figures(path: Path) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"(?m)^(\w+):?\s+(\d+)", _read(path))}


def _read(path: Path) -> str:
    """Returns a file of the kernel's, or nothing where the system has no such file."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
