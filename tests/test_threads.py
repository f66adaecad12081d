import os
import threading

import numpy as np
import pytest
from joblib import Parallel, delayed, parallel_config

from follmer.kernels.cpu import threads


@pytest.fixture
def cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(("asked", "used"), [("1", 1), ("4,2", 4), ("64", 8), ("", 8), ("0", 8), ("all", 8)])
def test_the_least_limit_counts(cores, monkeypatch, asked, used):
    monkeypatch.setattr(threads, "_quota", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert threads.available_threads() == used


def test_work_stays_on_the_callers_thread_under_a_limit_of_one(cores, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    running, before = [], threading.active_count()
    threads.run_pieces(lambda _: running.append(threading.active_count()), range(50), None)
    assert set(running) == {before}


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("1:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": "50000"}, 1),
        ("1:cpu,cpuacct:/\n2:memory:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, None),
    ],
)
def test_a_containers_quota(tmp_path, groups, files, quota):
    files = files | {"cpu,cpuacct/cpu.cfs_period_us": "100000"}
    tree = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads._quota(tmp_path) == quota


def test_joblib_workers_share_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with parallel_config("loky", inner_max_num_threads=1, idle_worker_timeout=1):
        assert Parallel(2)(delayed(threads.available_threads)() for _ in range(2)) == [1, 1]


def test_images_train_sample_and_distil_on_the_threads_asked_for():
    import torch

    from follmer import ImageFlow

    seen = set()

    class Watched(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.zeros(1))

        def forward(self, z, t, condition):
            seen.add(torch.get_num_threads())
            return self.gain * z

    labels, images = np.arange(8) % 2, np.random.default_rng(0).normal(size=(8, 2, 2))
    with threads.torch_threads(3):
        flow = ImageFlow(field=Watched(), max_steps=2, threads=1, backend="cpu").fit(labels, images)
        flow.sample(labels)
        flow.distill(max_steps=2)
        assert seen == {1}
        flow.sample(labels, threads=2)
        assert seen == {1, 2} and torch.get_num_threads() == 3
