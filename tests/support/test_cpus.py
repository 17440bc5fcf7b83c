import os

import pytest

from infopt.support import cgroups, cpus

V2, V1 = "0::/pods/mine\n", "5:memory:/pods/mine\n4:cpu,cpuacct:/pods/mine\n"


@pytest.mark.parametrize(
    ("membership", "files", "affinity", "threads"),
    [
        (V2, {}, range(64), 32),
        (V2, {}, [0, 1, 32], 2),
        (V2, {"pods/mine/cpu.max": "max 100000"}, range(64), 32),
        (V2, {"pods/mine/cpu.max": "max 100000", "pods/cpu.max": "200000 100000"}, range(64), 2),
        (V2, {"cpu.max": "250000 100000"}, range(64), 3),
        ("0::/\n", {"cpu.max": "10000 100000"}, range(64), 1),
        (V2, {"cpu.max": "800000 100000"}, range(4), 4),
        (V1, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"}, range(64), 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, range(64), 32),
    ],
)
def test_default_threads_on_32_cores_with_hyperthreads(membership, files, affinity, threads, tmp_path, monkeypatch):
    siblings = {f"cpu{n}/topology/thread_siblings_list": f"{n % 32},{n % 32 + 32}" for n in range(64)}
    for name, text in (files | siblings | {"membership": membership.strip()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cpus, "_TOPOLOGY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity), raising=False)
    assert cpus.choose_threads(None) == threads
    assert cpus.choose_threads(len(affinity)) == len(affinity)
