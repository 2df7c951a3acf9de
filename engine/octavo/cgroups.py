"""A container's limits. The machine's counts of processors and memory know nothing of them."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")
# The files with the limit and the use, and the prefix of the totals in memory.stat.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # cgroup v1
]


def usable_cpus(process: Path = _PROCESS) -> int:
    """How many threads can run all the time. More would be throttled, and wait for each other."""
    counts = [len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1]
    for group in _groups("cpu", process):
        v1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or v1:
            case [quota, period] if quota.isdigit():  # no quota is "max" or "-1"
                counts.append(max(int(quota) // int(period), 1))
    return min(counts)


def available_memory(process: Path = _PROCESS) -> int:
    """In bytes. Cached files count as available, since the kernel drops them before it kills."""
    amounts = [psutil.virtual_memory().available]
    for group in _groups("memory", process):
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            match _words(group / limit_file) + _words(group / usage_file):
                case [limit, usage] if limit.isdigit():
                    cached = sum(stat.get(f"{prefix}{k}_file", 0) for k in ("active", "inactive"))
                    amounts.append(int(limit) - max(int(usage) - cached, 0))
    return min(amounts)


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of the process's group and of those above it, whose limits hold too."""
    paths: dict[str, PurePosixPath] = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))  # v2 names none
    for line in _read(process / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1]
        is_v1 = kind == "cgroup" and controller in options.split(",")
        if (is_v1 or kind == "cgroup2") and (own := paths.get(controller if is_v1 else "")):
            # A container may see only its own part of the tree, mounted as if it were the whole.
            inner = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (mount_point / each for each in (inner, *inner.parents))


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # the system has no cgroups, or the group lacks this controller
        return ""
