"""What a pass is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, ClassVar

from infopt.artifact.manifest import Source
from infopt.calibration.context import Context, Record
from infopt.errors import UsageError
from infopt.support.options import Options

if TYPE_CHECKING:
    from torch import fx

    from infopt.ir import Program
    from infopt.ir.outline import Change


class Stage(IntEnum):
    """Passes run in this order, whatever order they were given in."""

    STRUCTURE = 1
    RECOVERY = 2
    SPARSIFY = 3
    QUANTIZE = 4
    CACHE = 5
    DRAFTING = 6
    FUSION = 7


@dataclass(frozen=True)
class Limits:
    """What a search has to spend. No choice that needs more is used."""

    kl: float
    minutes: float


@dataclass(frozen=True)
class Choice:
    """One way in which a pass could run."""

    step: "Pass"
    kl: float
    """What it is predicted to add. The search corrects this by what it measures, so proportions matter most."""
    change: "Change"


class Pass(Options, ABC):
    """A rewrite. Its fields are its options, and the first line of its docstring is its summary."""

    name: ClassVar[str]
    stage: ClassVar[Stage]
    rank: ClassVar[int] = 0
    """Within a stage, lower ranks run first, and equal ones in the order given."""
    takes_encoders: ClassVar[bool] = False

    @classmethod
    def subject(cls) -> str:
        return f"pass '{cls.name}'"

    def check(self, program: "Program") -> None:
        """Raise `UsageError` if the options cannot be met. Every pass is checked before the first is run."""

    def check_source(self, source: Source) -> None:
        """The same, for a pass that will read more of the checkpoint than the program holds."""

    def caveat(self, program: "Program") -> str | None:
        """A sentence on the kinds of layer that it will leave as they are, which is shown before any pass runs."""
        return None

    def preview(self, program: "Program") -> None:
        """Make what changes of shape are known without data, on a copy that later passes are checked against."""

    def foresee(self, program: "Program") -> "Change | None":
        """What it is likely to do to size and speed, judged by shapes alone. None if that cannot be said."""
        return None

    @classmethod
    def choices(cls, program: "Program", context: Context, limits: Limits) -> Sequence[Choice]:
        """What `auto` may choose from. A `UsageError` is reported as the reason that the pass was left out."""
        raise UsageError("It declares no choices, so it runs only when it is named.")

    @abstractmethod
    def run(self, program: "Program", context: Context) -> Record:
        """Rewrite `program` in place. Finding nothing to rewrite is a `UsageError`."""


class Fusion(Pass):
    """A lossless rewrite that every build applies. Naming one in a recipe is allowed and changes nothing."""

    stage, takes_encoders = Stage.FUSION, True

    def run(self, program: "Program", context: Context) -> Record:
        return {"applied": "when the backend is built"}

    @abstractmethod
    def rewrite(self, graph: "fx.Graph", program: "Program") -> None:
        """Rewrite one of `program`'s graphs in place."""
