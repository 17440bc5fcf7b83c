"""A program reduced to what its size and speed depend on, so that recipes can be weighed without being run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from statistics import fmean
from typing import Literal, Self, get_args

from infopt.ir import ops
from infopt.ir.analysis import heads, shares_read
from infopt.ir.ports import graph_input
from infopt.ir.program import Program, attributes
from infopt.ir.residual import Kind, sublayers
from infopt.ir.state import CACHE_BITS
from infopt.ir.verifier import kv_caches, recurrent_states
from infopt.ir.weights import Encoding

Role = Literal["attn", "recurrent", "mlp", "experts", "head", "lookup", "other"]
"""What a matrix is for. A table that is tied to the head is the head, and a shared expert is an MLP.

Of a two-stage head, the screen is the head. Its full table is hardly read, and counts as a lookup.
"""


@dataclass(frozen=True)
class Effort:
    """How long a pass takes. Work is counted in multiply-adds of a float32 matmul that would take as long."""

    per_weight: float = 0
    per_token: float = 0
    """For each token of calibration text, and each weight that a token reads."""
    seconds: float = 0
    """A budget, which is the same on any machine."""


@dataclass(frozen=True)
class Change:
    """What a pass does to an outline. A role that is not named stays as it is."""

    kept: Mapping[Role, float] = field(default_factory=dict)
    """The share of the weights that is left."""
    read: Mapping[Role, float] = field(default_factory=dict)
    """The share that a generated token reads."""
    formats: Mapping[Role, Mapping[Encoding, float]] = field(default_factory=dict)
    """The share that takes each new encoding."""
    sublayers_kept: float = 1
    cache_kept: float = 1
    cache_bits: int | None = None
    added_bytes: int = 0
    calibrates: bool = False
    """Whether the pass learns from data, which takes memory while it runs."""
    routed: float = 1
    """The factor by which the share of the experts that a token chooses changes."""
    effort: Effort | None = None
    """Without it, a pass that calibrates is said to be left out of the estimate of time."""


@dataclass(frozen=True)
class Outline:
    weights: Mapping[tuple[Role, Encoding], float]
    """How many there are of each kind."""
    read: Mapping[Role, float]
    other_bytes: float
    """Vectors, position tables and drafters."""
    sublayers: float
    cache_values: float
    """For each token."""
    cache_bits: int
    routed: float = 1
    """The share of the experts that a token chooses."""
    state_values: float = 0
    """Of recurrent state, which every step reads and writes."""

    @classmethod
    def of(cls, program: Program) -> Self:
        """Taken as dense, since how much `sparsify` skips is not in the program."""
        counts, rest, found = Counter[tuple[Role, Encoding]](), dict(program.weights), roles(program)
        for name, role in found.items():
            weight = rest.pop(name)
            counts[role, weight.encoding] += prod(weight.shape)
        caches, shares = kv_caches(program).values(), shares_read(program, program.main)
        stacks = {name: prod(program.weights[name].shape) for name, role in found.items() if role == "experts"}
        return cls(
            weights=counts,
            read={"lookup": 0},
            other_bytes=sum(weight.nbytes for weight in rest.values()),
            sublayers=len(sublayers(program.main)),
            cache_values=sum(cache.values_per_token for cache in caches),
            cache_bits=max((CACHE_BITS[cache.dtype] for cache in caches), default=16),
            routed=fmean(map(shares.__getitem__, stacks), list(stacks.values())) if stacks else 1,
            state_values=sum(state.size for state in recurrent_states(program).values()),
        )

    def after(self, change: Change) -> "Outline":
        counts: dict[tuple[Role, Encoding], float] = {}
        for (role, old), count in self.weights.items():
            shares = change.formats.get(role, {})
            for new, share in (*shares.items(), (old, 1 - sum(shares.values()))):
                if share > 1e-9:
                    counts[role, new] = counts.get((role, new), 0) + count * share * change.kept.get(role, 1)
        return Outline(
            weights=counts,
            read={**self.read, **change.read},
            other_bytes=self.other_bytes + change.added_bytes,
            sublayers=self.sublayers * change.sublayers_kept,
            cache_values=self.cache_values * change.cache_kept,
            cache_bits=min(change.cache_bits or 32, self.cache_bits),
            routed=self.routed * change.routed,
            state_values=self.state_values * change.kept.get("recurrent", 1),
        )

    def deepened(self, factor: float) -> "Outline":
        """With so many times the layers."""
        weights = {kind: count * (factor if kind[0] in get_args(Kind) else 1) for kind, count in self.weights.items()}
        by_layer = {name: getattr(self, name) * factor for name in ("sublayers", "cache_values", "state_values")}
        return replace(self, weights=weights, **by_layer)

    def share_read(self, role: Role) -> float:
        """By a generated token."""
        return self.read.get(role, 1) * (self.routed if role == "experts" else 1)

    @property
    def size(self) -> int:
        """In bytes."""
        return round(self.other_bytes + sum(n * form.bytes_per_weight for (_, form), n in self.weights.items()))


def roles(program: Program) -> dict[str, Role]:
    """Of the main graph's matrices."""
    graph = program.main
    found: dict[str, Role] = {attributes(node)["table"]: "lookup" for node in graph_input(graph, "ids").users}
    found |= {attributes(node)["weight"]: "other" for node in graph.find_nodes(op="call_function", target=ops.linear)}
    for each in sublayers(graph):
        found |= {attributes(x)["weight"]: "mlp" if each.kind == "experts" else each.kind for x in each.matrices}
    found |= {attributes(node)["weight"]: "experts" for node in graph.nodes if node.target is ops.expert_linear}
    for given in map(attributes, heads(program)):
        found[given["weight"]] = "lookup"
        found[given.get("screen", given["weight"])] = "head"
    return found
