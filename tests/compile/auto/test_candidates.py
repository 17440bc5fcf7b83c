import pytest
from infopt.passes import Quantize, Sparsify

from infopt.compile.auto.candidates import Candidate, corrected_speed
from infopt.compile.pipeline.base import Choice


def candidate(kl, speed, *others):
    return Candidate((Choice(Quantize(), kl, None), *(Choice(each, 0.01, None) for each in others)), None, speed)


def test_a_speed_is_corrected_by_the_measured_candidates_most_like_it():
    measured = {candidate(0.05, 100): 70, candidate(0.001, 60): 66}
    assert corrected_speed(candidate(0.055, 110), measured) == pytest.approx(110 * 0.7, rel=0.01)
    assert corrected_speed(candidate(0.0011, 62), measured) == pytest.approx(62 * 1.1, rel=0.01)


def test_a_slow_pass_is_not_held_against_candidates_without_it():
    assert corrected_speed(candidate(0.05, 100), {candidate(0.05, 120, Sparsify()): 60}) == 100
