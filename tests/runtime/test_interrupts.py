"""Ctrl-C and fork at any moment. The oracle is the same call when nothing disturbs it."""

import gc
import multiprocessing
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

import infopt
from infopt.errors import InfoptError
from infopt.runtime import locks
from tests.conftest import BACKENDS
from tests.tiny import random_ids

ROOT = Path(infopt.__file__).parent.parent
WATCHED = (str(ROOT / "infopt"), str(ROOT / "backends"))
STATEFUL = ("cache", "engine", "locks", "request", "scheduler")
"""Modules in which every line is tried."""
PROMPTS = [random_ids(6) * 6, random_ids(6) * 6 + [7, 8], [9]]
SAMPLED = {"temperature": 1, "seed": 5, "logprobs": 1, "ignore_eos": True}


@contextmanager
def interrupt_at(chosen):
    """Raises KeyboardInterrupt when a line of infopt is reached for the nth time. Yields the visits to each line."""
    visits = {}

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(WATCHED):
            return None
        if event == "line":
            line = (frame.f_code.co_filename, frame.f_lineno)
            visits[line] = visits.get(line, 0) + 1
            if (line, visits[line]) == chosen:
                raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield visits
    finally:
        sys.settrace(earlier)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # From a generator that is closing.
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_model_goes_on_working_after_an_interrupt_at_any_line(artifact, backend, cheap_steps):
    model, rng = infopt.load(artifact, backend=backend, threads=1), random.Random(0)

    def work():
        return [out.token_ids for out in model.generate_batch(PROMPTS, 5, ignore_eos=True)], model.logits([5, 6])

    def attempt(chosen):
        """Beside a request that must not notice."""
        model.reset()
        model.engine.submit(bystander := model.engine.request("Hi", max_new_tokens=8, **SAMPLED))
        with suppress(KeyboardInterrupt), interrupt_at(chosen) as visits:
            work()
        pool.submit(model.engine.run, [bystander]).result(60)  # Another thread, which a lock left held would stop.
        return visits, bystander.result()

    with ThreadPoolExecutor(1) as pool:
        (tokens, logits), (visits, expected) = work(), attempt(None)
        books = [line for line in visits if Path(line[0]).stem in STATEFUL]
        for line in books + rng.sample(sorted(visits.keys() - set(books)), 100):
            _, found = attempt(chosen := (line, rng.randint(1, visits[line])))
            assert (found.token_ids, found.text) == (expected.token_ids, expected.text), chosen
            assert [each.token_id for each in found.logprobs] == found.token_ids, chosen
            again = work()
            assert again[0] == tokens, chosen
            np.testing.assert_allclose(again[1], logits, atol=1e-4)
            model.reset()
            assert model.engine.executor.held_entries() == 0, chosen


def in_child(action):
    """What `action` returns or raises in a forked process."""

    def run():
        try:
            sender.send(action())
        except InfoptError as error:
            sender.send(str(error))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    (child := multiprocessing.get_context("fork").Process(target=run)).start()
    try:
        assert receiver.poll(60), "The child hangs."
        return receiver.recv()
    finally:
        child.kill()
        child.join()


forks = pytest.mark.skipif(
    sys.platform != "linux", reason="Elsewhere fork is missing, or unsafe with system libraries."
)


@forks
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_process_forked_while_a_thread_generates_works(artifact, backend):
    model, done = infopt.load(artifact, backend=backend, threads=2), threading.Event()
    chat, options = [{"role": "user", "content": "Hi"}], {"ignore_eos": True, "speculate": False}
    expected = infopt.load(artifact, backend=backend).generate(chat, 30, **options).text

    def keep_generating():
        while not done.is_set():
            assert model.generate(chat, 30, **options).text == expected

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_generating)
        try:
            for _ in range(6):
                assert in_child(lambda: model.generate(chat, 30, **options).text) == expected
            first = next(stream := model.stream(chat, 30, **options))
            assert first + in_child(lambda: "".join(stream)) == first + "".join(stream) == expected
        finally:
            done.set()
        busy.result()


@forks
def test_a_forked_process_can_drop_a_model_whose_threads_it_lacks(artifact):
    models = [infopt.load(artifact, backend="ort", threads=2)]
    models[0].generate(random_ids(100), 2)
    assert in_child(lambda: models.clear() or gc.collect() >= 0)


@forks
def test_a_process_forked_in_a_step_that_does_not_end_is_told_why(model, monkeypatch):
    monkeypatch.setattr(locks, "_FORK_WAIT_SECONDS", 0)
    with model.engine._lock, ThreadPoolExecutor(1) as pool:
        assert "forked while another thread" in pool.submit(in_child, lambda: model.generate([5])).result()
