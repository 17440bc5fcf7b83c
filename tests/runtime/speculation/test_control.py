"""Draft probabilities, trees and step sizes on a simulated machine, with a drafter whose accuracy is known."""

import random
from types import SimpleNamespace

import pytest

from infopt.ir.signature import Routing
from infopt.runtime.speculation import drafters as drafters_module
from infopt.runtime.speculation.controller import Controller
from infopt.runtime.speculation.costs import SIZES, StepCosts
from infopt.runtime.speculation.discount import Discount
from infopt.runtime.speculation.drafter import Drafter
from infopt.runtime.speculation.drafters import Drafters
from infopt.runtime.speculation.tree import grow, trim

RIGHT, WRONG = 1, 2


class Simulation(Drafter):
    """Always proposes RIGHT, which is what the model takes with probability `accuracy`."""

    name = "simulated"
    prefill, horizon, overhead = 0, 100, 0

    def __init__(self, slope, propose_seconds=0):
        self.slope, self.propose_seconds, self.is_costly = slope, propose_seconds, propose_seconds > 0
        self.rng, self.controller, self.clock = random.Random(0), Controller(), 0
        self.drafters = Drafters([self], vocabulary=3)

    def begin(self, tokens, hidden, slot): ...

    def propose(self, path):
        self.clock, self.prefill = self.clock + self.propose_seconds + self.prefill, 0
        return [(RIGHT, ())]

    def prefill_seconds(self):
        return self.prefill

    def prior(self, evidence):
        return 3.5

    def cost(self, size):
        return 1 + self.slope * (size - 1)

    def speed_up(self, accuracy, steps=1500):
        tokens, start = 0, self.clock
        for _ in range(steps):
            if self.controller.take_rest():
                tokens, self.clock = tokens + 1, self.clock + self.cost(1)
                continue
            began, self.clock = self.clock, self.clock + self.overhead
            self.drafters.begin([], None, 0, self.horizon, is_alone=True)
            (nodes,) = trim([grow(0, self.drafters, self.controller, depth=99)], self.controller)
            for taken, node in enumerate(nodes, 1):  # noqa: B007
                outcome = RIGHT if self.rng.random() < accuracy else WRONG
                if node.candidates:
                    self.drafters.learn(node.candidates, outcome)
                if outcome == WRONG:
                    break
            seconds = self.cost(len(nodes)) * self.rng.lognormvariate(0, 0.1)
            self.controller.record(len(nodes), taken, self.clock - began, seconds)
            tokens, self.clock = tokens + taken, self.clock + self.cost(len(nodes))
        return tokens / (self.clock - start)


@pytest.mark.parametrize("slope", [0.05, 0.15, 0.4, 1.0])
@pytest.mark.parametrize("accuracy", [0.02, 0.3, 0.6, 0.9])
def test_the_speed_is_near_that_of_the_best_fixed_size(accuracy, slope):
    machine = Simulation(slope)
    machine.speed_up(accuracy, steps=300)
    best = max((1 - accuracy**size) / (1 - accuracy) / machine.cost(size) for size in SIZES)
    assert machine.speed_up(accuracy) > 0.94 * best


def test_drafting_backs_off_and_comes_back():
    machine = Simulation(slope=0.3)
    machine.speed_up(0, steps=200)
    assert machine.speed_up(0) == 1
    assert machine.speed_up(0.9) > 1.6


def test_drafters_that_find_nothing_rest_and_come_back():
    machine = Simulation(slope=0.3)
    machine.overhead = 0.04
    machine.speed_up(0, steps=200)
    assert machine.speed_up(0) > 0.985
    assert machine.speed_up(0.9) > 1.6


@pytest.mark.parametrize(
    ("accuracy", "propose_seconds", "least"), [(0.02, 0.3, 0.97), (0.9, 2, 0.97), (0.8, 0.1, 0.9 * 1.84)]
)
def test_a_costly_drafter_is_asked_only_where_it_pays(accuracy, propose_seconds, least, monkeypatch):
    """In the last case the best fixed size is 4, with 2.95 tokens in the time of 1.6 plain steps."""
    machine = Simulation(0.1, propose_seconds)
    monkeypatch.setattr(drafters_module, "time", SimpleNamespace(perf_counter=lambda: machine.clock))
    machine.speed_up(accuracy, steps=200)
    assert machine.speed_up(accuracy) > least


@pytest.mark.parametrize(("horizon", "least"), [(30, 0.99), (1000, 1.5)])
def test_a_long_prompt_is_read_only_for_an_answer_that_can_repay_it(horizon, least, monkeypatch):
    machine = Simulation(0.1, propose_seconds=0.1)
    monkeypatch.setattr(drafters_module, "time", SimpleNamespace(perf_counter=lambda: machine.clock))
    machine.speed_up(0.8, steps=100)
    machine.prefill, machine.horizon = 50, horizon
    assert machine.speed_up(0.8, steps=horizon // 3) > least


def test_a_costly_drafter_that_started_slowly_is_tried_again(monkeypatch):
    machine = Simulation(0.1, propose_seconds=3)
    monkeypatch.setattr(drafters_module, "time", SimpleNamespace(perf_counter=lambda: machine.clock))
    machine.speed_up(0.8, steps=50)
    machine.propose_seconds = 0.1
    assert machine.speed_up(0.8) > 1.5


def test_the_discount_follows_how_later_drafts_fare():
    """The drafters expect each token of a chain to follow with 0.9, and after the first it does with `actual`."""
    discount, rng = Discount(), random.Random(0)
    for actual in (0.65, 0.8, 0.6):
        factors = []
        for _ in range(1100):
            accepted = next((rank for rank in range(7) if rng.random() > (actual if rank else 0.9)), 7)
            discount.learn([0.9**depth for depth in range(1, 8)], accepted)
            factors.append(discount.factor)
        assert sum(factors[100:]) / 1000 == pytest.approx(actual / 0.9, abs=0.06)


@pytest.mark.parametrize("stall", [3, 30])
def test_a_stall_is_not_taken_for_the_cost_of_a_size(stall):
    costs = StepCosts()
    for step, size in enumerate([1, 4, 2] * 10):
        costs.measure(size, (1 + 0.12 * (size - 1)) * (stall if step in (0, 16) else 1))
    assert (costs.plain_seconds, costs.relative[4]) == pytest.approx((1, 1.36), rel=0.05)


@pytest.mark.parametrize("overlap", [0, 0.7])
def test_the_cost_of_a_size_follows_the_experts_that_it_wakes(overlap):
    """The machine is bound by memory. A token chooses 8 of 64 experts, and steps vary in how many they wake."""
    routing, rng = Routing(dense=4000, experts=64_000, chosen=8000), random.Random(0)
    costs = StepCosts(routing=routing)
    assert costs.relative[4] > 2

    def extra(size):
        return (routing.woken(size) - routing.chosen) * (1 - overlap)

    for size in [1, 4, 2] * 60:
        woken = round(routing.chosen + extra(size) * rng.uniform(0.8, 1.2))
        costs.measure(size, (routing.dense + woken) / 12_000, woken)
    assert (costs.plain_seconds, costs.relative[4]) == pytest.approx((1, 1 + extra(4) / 12_000), rel=0.06)
