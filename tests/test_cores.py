import math
import os

import pytest

from unweight import cores
from unweight.codec.workers import thread_count

from samples import write_folder

V1 = "cpu,cpuacct/cpu.cfs_"


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/pod/box", {"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "400000 100000"}, 2),
        ("2:cpu,cpuacct:/docker/1", {V1 + "quota_us": "50000\n", V1 + "period_us": "100000"}, 0.5),
        ("2:cpu,cpuacct:/", {V1 + "quota_us": "-1\n", V1 + "period_us": "100000"}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_quota_of_either_version_of_control_groups(tmp_path, groups, files, quota):
    write_folder(tmp_path / "sys/fs/cgroup", {name: text.encode() for name, text in files.items()})
    if groups:
        write_folder(tmp_path, {"proc/self/cgroup": f"7:memory:/other\n{groups}\n".encode()})
    assert cores._cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "expected"), [(math.inf, 4), (16, 4), (2.5, 2), (0.5, 1)])
def test_the_lesser_of_the_mask_and_the_quota(monkeypatch, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 2, 4, 6}, raising=False)
    monkeypatch.setattr(cores, "_cpu_quota", lambda root: quota)
    assert cores.usable_cores() == thread_count(None) == expected
