"""What the TVM backend promises beyond the executor contract."""

import os
import signal
import threading

import numpy as np
import pytest
import tvm

import infopt
from infopt.backend import usable_cpus
from infopt.runtime.executor import Span
from tests.tiny import random_ids, tiny_model


@pytest.fixture(scope="module", params=["none", "quantize:bits=4:method=rtn"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exact")
    infopt.optimize(tiny_model("gemma2", max_position_embeddings=2048), request.param).save(folder)
    return folder


def test_a_tokens_bits_do_not_depend_on_the_rest_of_its_step(folder):
    alone, together = infopt.load(folder, threads=1)._executor, infopt.load(folder)._executor
    ids = random_ids(75)
    expected = np.concatenate([alone.step([Span(0, [token])]).logits for token in ids])
    prompt = together.step([Span(5, random_ids(3, 1), ()), Span(2, ids[:29], range(29))]).logits
    np.testing.assert_array_equal(prompt, expected[:29])
    # The true path is every other token of a tree that crosses several pages.
    tokens = [token for true in ids[29:] for token in (9, true)]
    parents = [index - 1 - index % 2 for index in range(len(tokens))]
    tree = together.step([Span(2, tokens, range(1, len(tokens), 2), parents), Span(5, [7], ())]).logits
    np.testing.assert_array_equal(tree, expected[29:])


def test_cache_memory_follows_the_tokens_in_use(folder):
    model = infopt.load(folder)

    def size():
        return sum(array.nbytes for array in model._executor._cache.arrays)

    empty = size()
    model.generate(random_ids(1500), 1)
    assert size() > empty
    model.reset()
    assert size() == empty


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_each_calling_thread_gets_the_models_threads_and_keeps_its_affinity(artifact):
    seen = []

    def run(threads):
        before = os.sched_getaffinity(0)
        infopt.load(artifact, threads=threads).generate([5], 2)
        seen.append((tvm.runtime.num_threads(), os.sched_getaffinity(0) == before))

    run(1)
    run(None)
    worker = threading.Thread(target=run, args=[None])
    worker.start()
    worker.join()
    assert seen == [(1, True), (usable_cpus(), True), (usable_cpus(), True)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_generate(model):
    expected = model.generate([5], 4).token_ids
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(model.generate([5], 4).token_ids != expected)
    assert os.waitpid(child, 0)[1] == 0
