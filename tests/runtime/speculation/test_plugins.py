"""Drafters from another package, found through its entry points."""

import re
import sys
from pathlib import Path
from typing import ClassVar

import pytest

import infopt
from infopt.drafter import Drafter
from infopt.support import plugins
from tests.tiny import random_ids, source_greedy

PROMPT = random_ids(7, seed=1)

pytestmark = pytest.mark.usefixtures("cheap_steps")


class Scripted(Drafter):
    """Proposes the tokens of a fixed text, by position."""

    name = "scripted"
    text: ClassVar[list[int]] = []

    @classmethod
    def create(cls, target):
        return cls() if target.executor.signature.max_context >= len(cls.text) else None

    def begin(self, tokens, hidden, slot):
        self._length = len(tokens)

    def propose(self, path):
        position = self._length + len(path)
        return [(token, ()) for token in self.text[position : position + 1]]


@pytest.fixture
def register(tmp_path, monkeypatch):
    """Installs a package with this line in its group `infopt.drafters`."""

    def forget():
        plugins.installed.cache_clear()
        plugins._entry_points.cache_clear()

    def install(line):
        (folder := tmp_path / "extra-1.0.dist-info").mkdir()
        (folder / "METADATA").write_text("Name: extra\nVersion: 1.0\n")
        (folder / "entry_points.txt").write_text(f"[infopt.drafters]\n{line}\n")
        monkeypatch.syspath_prepend(tmp_path)
        forget()

    yield install
    forget()


def drafting(artifact, count=30):
    out = infopt.load(artifact).generate(PROMPT, count, ignore_eos=True)
    return out, out.stats.drafting


def test_its_correct_proposals_save_steps(register, artifact, llama, monkeypatch):
    expected, (before, _) = source_greedy(llama, PROMPT, 30), drafting(artifact)
    register(f"scripted = {__name__}:Scripted")
    monkeypatch.setattr(Scripted, "text", PROMPT + expected)
    out, counts = drafting(artifact)
    assert out.token_ids == expected
    assert counts.accepted["scripted"] > 15 and out.stats.steps < before.stats.steps / 2


def test_its_wrong_proposals_do_not_change_the_output(register, artifact, llama, monkeypatch):
    expected = source_greedy(llama, PROMPT, 30)
    register(f"scripted = {__name__}:Scripted")
    monkeypatch.setattr(Scripted, "text", [token ^ 1 for token in PROMPT + expected])
    out, counts = drafting(artifact)
    assert out.token_ids == expected
    assert counts.proposed["scripted"] > 0 and "scripted" not in counts.accepted


def test_it_may_decline_a_model(register, artifact, monkeypatch):
    register(f"scripted = {__name__}:Scripted")
    monkeypatch.setattr(Scripted, "text", [5] * 10**6)
    assert "scripted" not in drafting(artifact)[1].proposed


@pytest.mark.parametrize("token", [-1, 300])
def test_a_token_outside_the_vocabulary_is_blamed_on_its_drafter(token, register, artifact, monkeypatch):
    register(f"scripted = {__name__}:Scripted")
    monkeypatch.setattr(Scripted, "text", [token] * 40)
    with pytest.raises(infopt.InfoptError, match=f"'scripted' proposed token {token}, .* 0 to 299"):
        drafting(artifact)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("broken = no_such_module:Broken", "'broken' is registered but cannot be imported"),
        ("broken = json:loads", "'broken' must be a subclass"),
        (f"renamed = {__name__}:Scripted", "'renamed' must be a subclass .* with that `name`"),
    ],
)
def test_a_bad_entry_point_is_named(line, message, register, artifact):
    register(line)
    with pytest.raises(infopt.InfoptError, match=message):
        infopt.load(artifact)


def test_it_cannot_replace_a_built_in_drafter(register):
    register(f"lookup = {__name__}:Scripted")
    assert plugins.load("drafter", "lookup").__module__ == "infopt.runtime.speculation.lookup"


def test_the_example_in_the_docs_drafts(register, artifact, tmp_path):
    page = (Path(__file__).parents[3] / "docs/speculation.md").read_text()
    (tmp_path / "repeat_drafter.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    register(re.search(r"^repeat = .*", page, re.M)[0].replace('"', ""))
    out = infopt.load(artifact).generate(PROMPT, 30, ignore_eos=True)
    del sys.modules["repeat_drafter"]
    assert out.stats.drafting.proposed["repeat"] > 0
