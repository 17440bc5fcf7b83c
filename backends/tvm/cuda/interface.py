"""What all of a program's graphs share: the step's tables, the cache's layout and the weights."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from torch import fx

from infopt.calibration.ranges import float16_exponent
from infopt.ir import Program, ops
from infopt.ir.analysis import windows
from infopt.ir.program import attributes, operands
from infopt.ir.state import NO_STATE
from infopt.ir.verifier import kv_caches, recurrent_states

from .calls import Tensor
from .pages import CacheFormat, PageLayout
from .plan import Address, MatrixFormat, MatrixSource, Region, table_width
from .tuning import Tuning
from .weights import exponent_of, format_of


@dataclass(frozen=True)
class Matrix:
    format: MatrixFormat
    tensors: list[Tensor]
    exponent: int


class Interface:
    def __init__(self, program: Program, peaks: Mapping[fx.Node, float], tuning: Tuning) -> None:
        self.program, self.tuning, self._peaks = program, tuning, peaks
        self.windows = windows(program)
        self.tokens = Tensor(address=Address(Region.TOKENS), width=table_width(len(self.windows)), dtype="int32")
        self.matrices: dict[MatrixSource, Matrix] = {}
        self.vectors: dict[str, Tensor] = {}
        self.region = cache(lambda name, offset=0: Tensor(address=Address(name, offset)))

        exponents = {layer: [0, 0] for layer in kv_caches(program)}
        for node in program.nodes(ops.attention):
            own = exponents[attributes(node)["layer"]]
            own[:] = map(max, own, map(self.exponent, operands(node)[1:3]))
        self._layers = list(exponents)
        self.pages = PageLayout.of(
            [
                CacheFormat(each.kv_heads, each.head_size, each.dtype == "int8", (keys, values))
                for each, (keys, values) in zip(kv_caches(program).values(), exponents.values(), strict=True)
            ]
        )
        states = recurrent_states(program)
        self.offsets = dict(zip(states, itertools.accumulate(states.values(), initial=NO_STATE), strict=False))
        """Where each recurrent node's part of the state and of the log starts."""

    def exponent(self, node: fx.Node) -> int:
        """The power of two that its values are divided by in float16."""
        return float16_exponent(self._peaks.get(node, 0.0))

    def layer(self, name: int) -> tuple[CacheFormat, list[Tensor]]:
        number = self._layers.index(name)
        return self.pages.formats[number], [self.region(Region.CACHE, x) for x in self.pages.offsets[number]]

    def matrix(self, names: Sequence[str], stacked: int = 1, paired: int = 0) -> Matrix:
        weights = [self.program.weights[name] for name in names]
        source = MatrixSource(tuple(map(str, names)), format_of(weights[0]), stacked, paired)
        if source not in self.matrices:
            self.matrices[source] = Matrix(source.format, [*map(self.region, source.tensors)], exponent_of(weights))
        return self.matrices[source]

    def vector(self, name: str) -> Tensor:
        """A small table is one too, but is not read as a row."""
        shape = self.program.weights[name].shape
        own = Tensor(address=Address(str(name)), width=shape[0] * (len(shape) == 1), is_vector=len(shape) == 1)
        return self.vectors.setdefault(str(name), own)
