"""`report.json`. Every figure is measured, unless its name or its class says that it is predicted."""

from typing import Literal, Self

from pydantic import BaseModel


class ReportRow(BaseModel, frozen=True):
    """The model after one pass, or in the first row, before any."""

    passes: str
    size: int
    """Bytes of weights."""
    seconds: float | None = None
    kl: float | None = None
    """Of a build, from the first row, on held-out text or else on the bundled passages."""
    kl_error: float | None = None
    graph_kl: float | None = None
    """Of the float graph: as a pass found it on about 1,024 calibration tokens, or in place of `kl` under `arch`."""
    added_kl: float | None = None
    """As the pass itself found it: between the compiled models before and after it."""
    tokens_per_second: float | None = None
    is_slower: bool = False
    """Slower than the previous row that was timed."""
    agreement: float | None = None
    """In place of `kl`, for an encoder: the mean of the report's `measure`."""
    texts_per_second: float | None = None


class Finalist(BaseModel, frozen=True):
    passes: str
    size: int
    kl: float
    kl_error: float
    speed: float
    """Relative to the starting point."""
    estimated_drafted_speed: float
    """The same if both speculate, from what a step of a few tokens costs. The winner is chosen by this."""
    fits: bool
    predicted_kl: float | None
    predicted_tokens_per_second: float | None


class Prediction(BaseModel, frozen=True):
    passes: str
    size: int
    kl: float
    tokens_per_second: float


class Findings(BaseModel, frozen=True):
    max_kl: float | None
    max_size: int | None
    seconds: float
    ran_out_of_time: bool
    finalists: list[Finalist]
    """In the order tried. The first is the starting point."""
    drafter_gains: dict[str, float]
    """For each that was kept, how much faster answers came with it."""
    frontier: list[Prediction]
    left_out: dict[str, str]
    """With the reason for each pass."""


class Linears(BaseModel, frozen=True):
    """The linear layers of a sublayer that share an input."""

    bits: int
    is_float: bool
    is_sparse: bool


class SublayerState(BaseModel, frozen=True):
    layer: int
    kind: Literal["attn", "recurrent", "mlp", "experts"]
    kept: float
    """The share of its heads, neurons or experts. It is 0 if the sublayer was skipped."""
    first: Linears | None = None
    last: Linears | None = None


class RooflinePoint(BaseModel, frozen=True):
    """A kind of step, as a point under the roofline."""

    name: str
    operations_per_byte: float
    operations_per_second: float
    """Multiply-adds of weights."""


class Roof(BaseModel, frozen=True):
    bytes_per_second: float
    operations_per_second: float
    """The most that the compiled model reached, which it does on a prompt."""
    loads: list[RooflinePoint]


class SampleOutput(BaseModel, frozen=True):
    prompt: str
    before: str
    after: str


class Timing(BaseModel, frozen=True):
    machine: str
    held_out_tokens: int
    start_tokens_per_second: float
    """The finalists' speeds are relative to this."""
    roof: Roof | None
    samples: list[SampleOutput]


class CompileReport(BaseModel, frozen=True):
    model: str
    passes: str
    rows: list[ReportRow]
    layers: list[SublayerState]
    measured: Timing | None = None
    search: Findings | None = None
    measure: str | None = None
    """For an encoder: cosine or rank correlation."""
    tried: list[ReportRow] = []
    """By a search for a model with an encoder, in order."""

    def with_last_row(self, **figures: float) -> Self:
        return self.model_copy(update={"rows": [*self.rows[:-1], self.rows[-1].model_copy(update=figures)]})
