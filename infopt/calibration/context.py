"""What a pass is given to learn from and to try its work on, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from pydantic import JsonValue

from infopt.artifact.manifest import Source
from infopt.support.cache import ResultCache
from infopt.support.progress import Progress

if TYPE_CHECKING:
    from infopt.ir import Program
    from infopt.runtime.model import Model

Record = dict[str, JsonValue]
"""What a pass did, for the artifact's report."""


@dataclass(frozen=True)
class Context:
    original: "Program"
    """The program before any of this compilation's passes. Do not change it."""
    seed: int
    cache: ResultCache
    progress: Progress
    compile: Callable[["Program"], "Model"]
    """Makes a runnable model of a program, so that a pass can generate text or measure speed."""
    make_calibration: Callable[[], list[list[int]]] = field(repr=False)
    make_prompts: Callable[[], list[list[int]]] = field(repr=False)
    source: Source = field(default_factory=lambda: Source(name="", model_type=""))
    """Where the model came from."""

    def with_progress(self, progress: Progress) -> "Context":
        return replace(self, progress=progress, make_calibration=lambda: self.calibration)

    @cached_property
    def calibration(self) -> list[list[int]]:
        """Sequences of token ids like those that the model will see. They are made on first use."""
        return self.make_calibration()

    @cached_property
    def prompts(self) -> list[list[int]]:
        """The user's calibration data as prompts for the model to answer. There are none if none was given."""
        return self.make_prompts()
