"""A container's limits, read from folders that are laid out as Linux lays out its own."""

import os
from types import SimpleNamespace

import pytest
import torch

from octavo.cgroups import available_memory, usable_cpus
from octavo.startup import defaults

MIB = 2**20
HOST_CPUS, HOST_BYTES = 64, 2**40
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def process(tmp_path, monkeypatch):
    """Makes the folder of a process on a large machine. `mounts` are root, folder and type."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(HOST_CPUS))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=HOST_BYTES))

    def make(groups, mounts, files):
        lines = ["21 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
        lines += [f"30 21 0:26 {root} {tmp_path / at} rw - {kind}" for root, at, kind in mounts]
        files = {"self/cgroup": groups, "self/mountinfo": "\n".join(lines), **files}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path / "self"

    return make


V2 = [("/", "fs", "cgroup2 cgroup2 rw,nsdelegate")]


def v1(root):
    kinds = ("cpuset", "cpu,cpuacct", "memory")
    return [(root, kind, f"cgroup cgroup rw,{kind}") for kind in kinds]


@pytest.mark.parametrize(
    ("quota", "cpus"),
    [("max 100000", HOST_CPUS), ("400000 100000", 4), ("125000 50000", 2), ("5000 100000", 1)],
)
def test_a_v2_quota(process, quota, cpus):
    assert usable_cpus(process("0::/", V2, {"fs/cpu.max": quota})) == cpus


def test_the_limits_of_a_group_above_hold_too(process):
    files = {
        "fs/pod/cpu.max": "300000 100000",
        "fs/pod/memory.max": 1000 * MIB,
        "fs/pod/memory.current": 700 * MIB,
        "fs/pod/memory.stat": f"anon 1\nactive_file {100 * MIB}\ninactive_file {300 * MIB}",
        "fs/pod/app/cpu.max": "800000 100000",
        "fs/pod/app/memory.max": "max",
        "fs/pod/app/memory.current": 600 * MIB,
        "fs/other/cpu.max": "100000 100000",
    }
    folder = process("0::/pod/app", V2, files)
    assert (usable_cpus(folder), available_memory(folder)) == (3, 700 * MIB)


@pytest.mark.parametrize(("root", "inner"), [("/docker/abc", ""), ("/", "docker/abc/")])
@pytest.mark.parametrize(
    ("quota", "limit", "expected"),
    [(200000, 1000 * MIB, (2, 800 * MIB)), (-1, V1_UNLIMITED, (HOST_CPUS, HOST_BYTES))],
)
def test_v1_from_inside_a_container_and_from_its_host(process, root, inner, quota, limit, expected):
    groups = "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/"
    files = {
        f"cpu,cpuacct/{inner}cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{inner}cpu.cfs_period_us": 100000,
        f"memory/{inner}memory.limit_in_bytes": limit,
        f"memory/{inner}memory.usage_in_bytes": 500 * MIB,
        f"memory/{inner}memory.stat": f"inactive_file 1\ntotal_inactive_file {300 * MIB}",
    }
    folder = process(groups, v1(root) + V2, files)
    assert (usable_cpus(folder), available_memory(folder)) == expected


def test_a_system_without_cgroups(process, tmp_path):
    absent = tmp_path / "absent"
    assert (usable_cpus(absent), available_memory(absent)) == (HOST_CPUS, HOST_BYTES)


@pytest.mark.parametrize(
    ("asked", "cpus", "num_ranks", "threads"),
    [("", 4, 1, 4), ("", 64, 1, 32), ("32", 4, 1, 32), ("", 4, 2, 2), ("", 64, 2, 16)],
)
def test_threads_keep_to_the_quota_unless_asked(monkeypatch, asked, cpus, num_ranks, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr(defaults, "usable_cpus", lambda: cpus)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    assert defaults.choose_num_threads(num_ranks) == threads
