"""The second stage of `ops.two_stage_linear`: finds each token's best tiles, and multiplies those again."""

from dataclasses import dataclass
from functools import partial, reduce

from tvm import tirx

from infopt.ir.ops.two_stage import RESCORED_TILES
from infopt.ir.weights.packing import TILE
from infopt.runtime.executor import MAX_STEP_TOKENS

from . import dsl
from .dsl import Array, Buffer, Expr, Row, cast, index, let, load, loop, splat, store
from .formats import Packed
from .isa import Isa
from .matmul import Tile
from .sharing import shared_loop, small_or_shared
from .top_k import insert


@dataclass(frozen=True)
class Rescore:
    """`(threads, tokens, x, y, codes, scales)`. `y` has the screen's outputs, and `x` rounded activations."""

    weight: Packed
    stride: int

    def build(self, isa: Isa) -> tirx.PrimFunc:
        rows = Array((None, self.stride)), Array((None, self.weight.tiles * TILE))
        return dsl.prim_func([None, None, *rows, *self.weight.arrays], partial(self._body, isa))

    def _body(self, isa: Isa, threads: Expr, tokens: Expr, x: Buffer, y: Buffer, *stored: Buffer) -> None:
        chosen = dsl.scratch(MAX_STEP_TOKENS, RESCORED_TILES, element="int32")
        for token in small_or_shared(tokens, threads, is_small=tokens <= 1):
            self._choose(Row(y, token), chosen)
        with shared_loop(tokens * RESCORED_TILES, threads) as task:
            token = let(tirx.truncdiv(task, RESCORED_TILES))
            tile = let(index(load(chosen, token, tirx.truncmod(task, RESCORED_TILES))))
            Tile.of(self.weight, isa, stored, tile).multiply([Row(x, token)], [Row(y, token, tile * TILE)])

    def _choose(self, outputs: Row, chosen: Buffer) -> None:
        greatest = dsl.scratch(1, RESCORED_TILES)
        store(greatest, 0, 0, value=splat(float("-inf"), RESCORED_TILES))
        with loop(RESCORED_TILES) as rank:  # In case the outputs are NaN, and none is inserted.
            store(chosen, outputs.token, rank, value=cast(rank, "int32"))
        for start, count in dsl.sweep(self.weight.shape[0], TILE):
            if count == TILE:
                best = dsl.fold(tirx.Max, outputs.read(start, TILE))
            else:
                best = let(reduce(tirx.Max, (outputs.read(start + each) for each in range(count))))
            insert(
                Row(greatest, index(0)),
                Row(chosen, outputs.token),
                index(RESCORED_TILES),
                best,
                tirx.truncdiv(start, TILE),
            )
