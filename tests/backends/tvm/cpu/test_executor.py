"""What the TVM backend promises beyond the executor contract."""

import numpy as np
import pytest
from infopt.backends.tvm import TvmBackend

import infopt
from infopt.artifact.folder import Artifact
from infopt.runtime.executor import Span
from infopt.runtime.loading import open_model
from tests.tiny import DATA, SLIDING, random_ids, relative_error, source_logits, tiny_model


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


def test_a_cache_that_has_grown_once_grows_in_place(folder):
    model, ids = infopt.load(folder), random_ids(1500)
    expected = model.generate(ids, 4, temperature=0).token_ids
    before = model._executor._cache.arrays[0]
    model.generate(random_ids(1500, 1), 1)
    after = model._executor._cache.arrays[0]
    assert len(after) > len(before) and after.ctypes.data == before.ctypes.data
    again = model.generate(ids, 4, temperature=0)
    assert (again.token_ids, again.stats.cached_tokens) == (expected, 1499)


@pytest.mark.parametrize("cache", ["float32", "int8"])
def test_threads_share_out_a_long_context_without_changing_a_bit(cache, tmp_path):
    """One layer sees all and one a window, of several segments each. The tree straddles the end of one."""
    sizes = {"max_position_embeddings": 1024, "sliding_window": 300, "num_hidden_layers": 2, "layer_types": SLIDING[:2]}
    source, ids = tiny_model("gemma2", **sizes), random_ids(800)
    infopt.optimize(source, "compress-kv" if cache == "int8" else "none", calibration=DATA[:1]).save(tmp_path)
    alone, many = (open_model(Artifact.open(tmp_path), TvmBackend(), threads)._executor for threads in (1, 16))
    expected = np.concatenate(
        [alone.step([Span(0, ids[at : at + 200], range(200))]).logits for at in range(0, 800, 200)]
    )
    assert relative_error(expected, source_logits(source, ids)) < (0.05 if cache == "int8" else 1e-4)
    for start in range(0, 750, 250):
        many.step([Span(0, ids[start : start + 250], ())])
    for index in range(750, 762):
        found = many.step([Span(1, [9]), Span(0, [ids[index]])]).logits
        np.testing.assert_array_equal(found[1], expected[index])
    tokens = [token for true in ids[762:774] for token in (9, true)]
    parents = [index - 1 - index % 2 for index in range(len(tokens))]
    tree = many.step([Span(0, tokens, range(1, len(tokens), 2), parents)]).logits
    np.testing.assert_array_equal(tree, expected[762:774])


@pytest.mark.parametrize(
    ("family", "kv_heads", "passes"),
    [("llama", 4, "quantize"), ("llama", 1, "compress-kv"), ("qwen2", 2, "none")],
)
def test_sequences_that_share_a_prefix_have_the_bits_that_they_have_alone(family, kv_heads, passes, tmp_path):
    """They part at and between the ends of segments, and one has nothing in common with the others."""
    source = tiny_model(family, num_key_value_heads=kv_heads, max_position_embeddings=1024)
    infopt.optimize(source, passes, calibration=[random_ids(60)]).save(tmp_path)
    executor, ids = infopt.load(tmp_path, threads=1).engine.executor, random_ids(800)
    for start in range(0, 800, 200):
        executor.step([Span(0, ids[start : start + 200], ())])
    lengths = dict(enumerate([800] * 7 + [768, 513, 512, 511, 300, 0, 800, 256], 1))
    for slot, length in lengths.items():
        executor.copy_prefix(0, slot, length)
    executor.keep(2, [*range(100), *range(101, 800)])
    spans = [Span(slot, [slot, 7, 8][: 1 + slot % 3], parents=[-1, 0, 0][: 1 + slot % 3]) for slot in lengths]
    before, alone = {slot: executor.length(slot) for slot in lengths}, []
    for span in spans:
        alone.append(executor.step([span]).logits[0])
        executor.truncate(span.slot, before[span.slot])
    np.testing.assert_array_equal(executor.step(spans).logits, alone)
