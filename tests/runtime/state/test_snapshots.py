"""Prefix reuse and memory limits for a hybrid. The oracle is the same model with an empty cache."""

import pytest

import infopt
from infopt.errors import UsageError
from tests.tiny import random_ids, tiny_of

EOS = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid") / "artifact"
    infopt.optimize(tiny_of("delta rule", max_position_embeddings=4096), "none").save(folder)
    return folder


def message(length, seed):
    return [*random_ids(length - 1, seed), EOS]


def answer(model, prompt, count=8):
    return model.generate(prompt, count, temperature=0, ignore_eos=True)


def cached_and_checked(model, folder, prompt):
    found = answer(model, prompt)
    assert found.token_ids == answer(infopt.load(folder), prompt).token_ids
    return found.stats.cached_tokens


def test_a_second_turn_reads_only_the_new_message(folder, cheap_steps):
    model, chat = infopt.load(folder), message(60, 1) + message(940, 2) + [5, 6]
    chat += answer(model, chat, 40).token_ids
    assert cached_and_checked(model, folder, [*chat, EOS, *message(20, 3)]) == len(chat) - 1


def test_a_template_that_rewrites_a_long_reply_goes_back_to_the_last_message(folder):
    model, chat = infopt.load(folder), message(60, 1) + message(940, 2)
    answer(model, [*chat, 5, 6, 7], 1800)
    assert cached_and_checked(model, folder, [*chat, 5, *message(30, 3), *message(20, 4)]) == len(chat)


def test_other_chats_share_the_system_message(folder):
    model = infopt.load(folder)
    answer(model, [*message(100, 1), *message(50, 2), *message(50, 3), *message(50, 4), 5])
    assert cached_and_checked(model, folder, message(100, 1) + message(50, 5)) == 100


def test_a_place_where_prompts_have_parted_is_kept(folder):
    model, document = infopt.load(folder), random_ids(700)
    prompts = [[*document, first, *random_ids(40, first)] for first in (3, 4, 5)]
    assert [cached_and_checked(model, folder, each) for each in prompts] == [0, 512, 700]


def test_a_batch_reads_its_common_prefix_once(folder):
    prompts = [[*random_ids(150), first, *random_ids(10, first)] for first in (3, 4, 5)]
    found = infopt.load(folder).generate_batch(prompts, 8, temperature=0, ignore_eos=True)
    assert sorted(each.stats.cached_tokens for each in found) == [0, 150, 150]
    assert [each.token_ids for each in found] == [answer(infopt.load(folder), each).token_ids for each in prompts]


@pytest.mark.parametrize("states", [1, 3])
def test_states_and_snapshots_keep_within_the_memory_limit(folder, states):
    unlimited, prompts = infopt.load(folder), [message(40, seed) + message(40, 9) + [5] for seed in range(5)]
    executor = unlimited.engine.executor
    limit = states * (executor.state_bytes + 128 * executor.entry_bytes)
    engine = infopt.load(folder, cache_memory=limit).engine
    requests = [engine.request(each, max_new_tokens=8, ignore_eos=True, speculate=False) for each in prompts]
    engine.submit(*requests)
    while not all(each.has_left for each in requests):
        engine.step()
        assert executor.state_bytes <= engine.statistics().cache_bytes <= limit
    assert [each.result().token_ids for each in requests] == [answer(unlimited, each).token_ids for each in prompts]


def test_a_limit_below_one_state_is_refused(folder):
    executor = infopt.load(folder).engine.executor
    with pytest.raises(UsageError, match="cache_memory must be at least"):
        infopt.load(folder, cache_memory=32 * executor.entry_bytes + executor.state_bytes // 2)
