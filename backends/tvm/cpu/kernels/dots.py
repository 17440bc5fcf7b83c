"""The arithmetic of one block of rounded activations, which is the same whatever the weights' layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from infopt.ir.weights.packing import QUADS, TILE

from . import dsl
from .dsl import Expr, Row, bitcast, cast, fma, let, splat
from .formats import BLOCK_WORDS, OFFSET, SCALE
from .isa import Isa

Key = tuple[int, int]
"""A token among those multiplied together, and an output of the tile."""


@dataclass(frozen=True)
class Block:
    """32 of each token's rounded activations, about to meet weights of `bits`."""

    isa: Isa
    bits: int
    number: Expr

    def word(self, x: Row, word: Expr | int) -> Expr:
        return x.read(self.number * BLOCK_WORDS + word)

    def dots(self, quad: Callable[[Expr, int, int], Expr], rows: Sequence[Row]) -> dict[Key, Expr]:
        """The int32 sums of code times activation, for a tile whose codes come from `quad(pair, half, output)`."""
        isa, outputs = self.isa, range(0, TILE, self.isa.lanes)
        running = {(row, output): isa.zero(self.bits) for row in range(len(rows)) for output in outputs}
        for pair in map(dsl.index, range(QUADS // 2)):
            operands = {o: [isa.operand(quad(pair, half, o), self.bits) for half in (0, 1)] for o in outputs}
            for row, x in enumerate(rows):
                inputs = [self.spread(self.word(x, 2 * pair + half)) for half in (0, 1)]
                for output, quads in operands.items():
                    terms = list(zip(quads, inputs, strict=True))
                    running[row, output] = isa.settle(isa.multiply_add(running[row, output], terms, self.bits))
        return {key: isa.widen(total) for key, total in running.items()}

    def spread(self, quad: Expr) -> Expr:
        """Four activations, in every lane."""
        return let(bitcast(splat(bitcast(quad, "int32"), self.isa.lanes), "int8"))

    def add(self, total: Expr, dot: Expr, x: Row, steps: Expr) -> Expr:
        """`total` plus the block's share, for weights whose scales are `steps`."""
        # sum((code - zero_point) * x) * x_scale = dot * x_scale + offset
        x_scale, offset = (splat(self.word(x, word), self.isa.lanes) for word in (SCALE, OFFSET))
        whole = cast(dot, "float32")
        return fma(fma(whole, x_scale, offset) if self.isa.zero_point(self.bits) else whole * x_scale, steps, total)
