import random

import pytest

from infopt.runtime.speculation import recycling
from infopt.runtime.speculation.echo import Echo
from infopt.runtime.speculation.lookup import _LENGTHS, Lookup
from infopt.runtime.speculation.recycling import Recycling


@pytest.mark.parametrize("seed", range(30))
def test_lookup_offers_what_followed_the_latest_longest_matches(seed):
    rng, lookup, tokens = random.Random(seed), Lookup(), []
    alphabet = [0, 0xD800, 262_143][: rng.randint(1, 3)]
    for _ in range(40):
        tokens += rng.choices(alphabet, k=rng.randint(1, 3))
        lookup.begin(tokens, None, 0)
        path = tuple(rng.choices(alphabet, k=rng.randint(0, 2)))
        text = [*tokens, *path]
        following = [[text[end] for end in range(n, len(text)) if text[end - n : end] == text[-n:]] for n in _LENGTHS]
        longest = next(filter(None, reversed(following)), [])
        assert [token for token, _ in lookup.propose(path)] == longest[::-1][:2]


def test_recycling_prefers_the_longest_context_and_averages():
    drafter = Recycling()
    for tokens, prediction in (([1, 2, 3], [(7, 1.0)]), ([9, 9, 3], [(8, 0.9), (7, 0.1)]), ([8, 8, 3], [(8, 1.0)])):
        drafter.begin(tokens, None, 0)
        drafter.observe(tokens, 0, {(): prediction})
    drafter.begin([1], None, 0)
    assert [token for token, _ in drafter.propose((2, 3))] == [7, 7, 8, 7]


def test_recycling_keeps_a_bounded_number_of_recent_contexts(monkeypatch):
    monkeypatch.setattr(recycling, "MAX_CONTEXTS", 30)
    drafter = Recycling()
    drafter.observe([], 0, {(n, n, n): [(5, 1.0)] for n in range(100)})
    assert [n for n in range(100) if drafter.propose((n,))] == list(range(90, 100))


def test_echo_offers_what_followed_the_rejected_siblings_of_the_chosen_token():
    drafter, tokens = Echo(), [1]
    tree = {(): 2, (2,): 3, (2, 7): 70, (2, 7, 70): 71, (2, 8): 80, (9,): 90, (9, 90): 91}
    for sequence, expected in ((tokens, [[70, 80], [71], []]), ([1, 2, 3, 2, 3], [[], [], []])):
        drafter.begin(tokens, None, 0)
        drafter.observe(tokens, 0, {path: [(token, 1.0)] for path, token in tree.items()})
        tokens += [2, 3]
        drafter.begin(sequence, None, 0)
        assert [[token for token, _ in drafter.propose(path)] for path in [(), (70,), (90,)]] == expected
