import ctypes
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from infopt.backends.tvm import TvmBackend
from infopt.backends.tvm.cpu import thread_pool

import infopt
from infopt.artifact.folder import Artifact
from infopt.artifact.programs import read_program
from infopt.runtime.loading import open_model
from tests.tiny import random_ids, tiny_model

IDS = random_ids(40)


@pytest.fixture(scope="module")
def expected(artifact):
    return infopt.load(artifact, threads=1).logits(IDS)


def with_threads(artifact, count):
    """However few CPUs there are, so that threads are set aside at every point."""
    return open_model(Artifact.open(artifact), TvmBackend(), count)


def new_workers(model):
    before = set(threading.enumerate())
    model.logits(IDS)
    return {thread for thread in set(threading.enumerate()) - before if thread.name == "infopt-kernels"}


def test_a_step_does_not_wait_for_workers_that_never_run(artifact, expected, monkeypatch):
    monkeypatch.setattr(thread_pool._Workers, "work", lambda *_: None)
    np.testing.assert_array_equal(with_threads(artifact, 8).logits(IDS), expected)


@pytest.mark.parametrize("spins", [1, 20])
def test_models_and_callers_at_once_lose_no_task_and_no_wake_up(artifact, expected, spins, monkeypatch):
    monkeypatch.setattr(thread_pool, "_IDLE_SPINS", spins)
    monkeypatch.setattr(thread_pool, "_BUSY_SPINS", spins)
    models = [with_threads(artifact, count) for count in (2, 3, 7)]
    with ThreadPoolExecutor(6) as callers:
        for found in callers.map(lambda model: model.logits(IDS), models * 60, timeout=300):
            np.testing.assert_array_equal(found, expected)


def test_threads_spin_long_only_while_they_are_seldom_preempted(artifact, monkeypatch):
    now = SimpleNamespace(seconds=0.0, preemptions=0)
    monkeypatch.setattr(thread_pool, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(thread_pool, "_preemptions", lambda: now.preemptions)
    (pool := with_threads(artifact, 2).engine.executor._machine._thread_pool).prepare()
    for seconds, preemptions, is_idle in [(0.1, 3, True), (0.1, 20, False), (0.1, 0, True), (60, 0, False)]:
        now.seconds, now.preemptions = now.seconds + seconds, now.preemptions + preemptions
        pool.prepare()
        assert (pool._workers._seats[:, thread_pool._SPINS] > thread_pool._BUSY_SPINS).all() == is_idle


def test_after_a_step_each_worker_reads_ahead_in_its_share_of_the_first_matmul(tmp_path):
    infopt.optimize(tiny_model(num_hidden_layers=2), "quantize:bits=8").save(tmp_path)
    weights, model = read_program(tmp_path).weights, with_threads(tmp_path, 4)
    model.logits(IDS)
    codes = b"".join(weights[f"model.layers.0.self_attn.{x}_proj.weight"].codes.numpy().tobytes() for x in "qkv")
    ranges = model.engine.executor._machine._thread_pool._workers._seats[1:, 4:6].tolist()
    assert b"".join(ctypes.string_at(*each) for each in ranges) == codes[len(codes) // 4 :]


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs each thread's CPU time")
def test_workers_work_and_then_use_no_cpu_and_end_with_their_model(artifact):
    workers = new_workers(model := with_threads(artifact, 3))
    assert len(workers) == 2

    def cpu_times():
        time.sleep(0.05)
        return [time.clock_gettime_ns(time.pthread_getcpuclockid(worker.ident)) for worker in workers]

    idle = next(times for _ in range(200) if (times := cpu_times()) == cpu_times())
    model.logits(IDS)
    assert any(cpu_times() != idle for _ in range(200))
    del model
    gc.collect()
    for worker in workers:
        worker.join(60)
        assert not worker.is_alive()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_workers_of_its_own(artifact, expected):
    new_workers(model := with_threads(artifact, 3))
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            os._exit(len(new_workers(model)) != 2 or not np.array_equal(model.logits(IDS), expected))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(model.logits(IDS), expected)
