"""What users write to ask for a search. `infopt.compile.auto` does the searching."""

from typing import ClassVar, Self

from pydantic import ByteSize, Field, field_validator, model_validator

from infopt.compile.pipeline.base import Stage
from infopt.errors import unknown
from infopt.support import plugins
from infopt.support.options import Many, Options

PRESETS = {"lossless": 0.0, "balanced": 0.05, "fast": 0.15}
"""Each stands for `auto` with this `max_kl`."""

_LEAST_BYTES = 10_000


class Auto(Options):
    """Search for the passes that make the model fastest within a budget. Its presets: lossless, balanced, fast."""

    name: ClassVar[str] = "auto"
    stage: ClassVar[Stage] = Stage.STRUCTURE
    rank: ClassVar[int] = -100

    max_kl: float | None = Field(default=None, ge=0)
    """The most KL divergence from the source, in nats. It is 0.05 unless max_size is given."""
    max_size: ByteSize | None = None
    """The most that the weights may take, such as 200MB or 1.5GiB. Alone, it asks for the closest model that fits."""
    min_agreement: float | None = Field(default=None, gt=0, le=1)
    """For an encoder, in place of max_kl: the least mean cosine or rank correlation. The presets ask 1, 0.99, 0.95."""
    minutes: float = Field(default=30, gt=0, le=7 * 24 * 60)
    """The time to allow. What the search leaves of it may go to training a drafter."""
    exclude: Many[str] = ()
    """Passes to leave out."""

    @classmethod
    def subject(cls) -> str:
        return "'auto'"

    @field_validator("max_size")
    @classmethod
    def _has_a_unit(cls, size: int | None) -> int | None:
        if size is not None and size < _LEAST_BYTES:
            raise ValueError(f"that is {size:,} bytes. Give a unit, as in 200MB")
        return size

    @field_validator("exclude")
    @classmethod
    def _are_passes(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in plugins.installed("pass"):
                raise ValueError(str(unknown("pass", name, plugins.installed("pass"))).rstrip("."))
        return names

    @model_validator(mode="after")
    def _has_a_budget(self) -> Self:
        if self.max_kl is None and self.max_size is None and self.min_agreement is None:
            object.__setattr__(self, "max_kl", PRESETS["balanced"])
        return self
