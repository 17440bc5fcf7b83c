"""The second stage of `ops.two_stage_linear`. A row of weights is spread over its tile, so that is multiplied."""

from dataclasses import dataclass
from functools import partial

from tvm import tirx

from infopt.ir.ops.two_stage import RESCORED
from infopt.ir.weights.packing import TILE
from infopt.runtime.executor import MAX_TOP_K

from . import dsl
from .dsl import Array, Buffer, Expr, Row, index, let, load, store
from .formats import Packed
from .isa import Isa
from .matmul import Tile
from .sharing import shared_loop


@dataclass(frozen=True)
class Rescore:
    """`(threads, tokens, x, chosen, y, codes, scales)`: overwrites the `chosen` outputs. `x` is rounded."""

    weight: Packed
    stride: int

    def build(self, isa: Isa) -> tirx.PrimFunc:
        rows = Array((None, self.stride)), Array((None, MAX_TOP_K), "int32"), Array((None, self.weight.tiles * TILE))
        return dsl.prim_func([None, None, *rows, *self.weight.arrays], partial(self._body, isa))

    def _body(self, isa: Isa, threads: Expr, tokens: Expr, *buffers: Buffer) -> None:
        x, chosen, y, *stored = buffers
        with shared_loop(tokens * RESCORED, threads) as task:
            token, sums = let(tirx.truncdiv(task, RESCORED)), dsl.scratch(1, TILE)
            output = let(index(load(chosen, token, tirx.truncmod(task, RESCORED))))
            tile = Tile.of(self.weight, isa, stored, tirx.truncdiv(output, TILE))
            tile.multiply([Row(x, token)], [Row(sums, index(0))])
            store(y, token, output, value=load(sums, 0, tirx.truncmod(output, TILE)))
