"""The arithmetic of one block of rounded activations, which is the same whatever the weights' layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from infopt.ir.weights import IntegerEncoding
from infopt.ir.weights.packing import QUADS, TILE

from . import dsl
from .dsl import Expr, Row, bitcast, cast, fma, let, splat
from .formats import SCALE, SUMS, Rounded
from .isa import Isa

Key = tuple[int, int]
"""A token among those multiplied together, and an output of the tile."""


@dataclass(frozen=True)
class Block:
    """32 of each token's rounded activations, about to meet weights of this encoding."""

    isa: Isa
    encoding: IntegerEncoding
    number: Expr

    @property
    def bits(self) -> int:
        return self.encoding.bits

    def word(self, x: Row, word: Expr | int) -> Expr:
        return x.read(self.number * Rounded.of(self.encoding, self.isa).block_words + word)

    def dots(self, quad: Callable[[Expr, int, int], Expr], rows: Sequence[Row], group: int = 0) -> dict[Key, Expr]:
        """The int32 sums of code times activation, for a tile whose codes come from `quad(pair, half, output)`.

        They are over one of the block's groups, which is usually all of it.
        """
        isa, outputs, pairs = self.isa, range(0, TILE, self.isa.lanes), QUADS // 2 // self.encoding.groups_per_block
        running = {(row, output): isa.zero(self.bits) for row in range(len(rows)) for output in outputs}
        for pair in map(dsl.index, range(group * pairs, (group + 1) * pairs)):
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

    def add(self, total: Expr, dot: Expr, x: Row, steps: Expr, bases: Expr | None = None, group: int = 0) -> Expr:
        """`total` plus a group's share. `steps` are its scales, and `bases` what an operand of 0 is with offsets."""
        x_scale, x_sum = (splat(self.word(x, word), self.isa.lanes) for word in (SCALE, SUMS + group))
        whole = cast(dot, "float32")
        if bases is not None:  # sum((operand * step + base) * x) = dot * x_scale * step + base * sum(x)
            return fma(whole * x_scale, steps, fma(bases, x_sum, total))
        # sum((operand - zero_point) * x) = dot * x_scale - zero_point * sum(x)
        return fma(fma(whole, x_scale, x_sum) if self.isa.zero_point(self.bits) else whole * x_scale, steps, total)
