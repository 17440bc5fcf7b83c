"""The matmul of routed experts.

A pair is a token and one of its choices. The step's pairs are sorted by expert, so that each chosen expert is read
once, however many tokens chose it, and no other is read at all. A pair's arithmetic is that of the dense kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from infopt.ir.weights.packing import TILE, round_up
from infopt.runtime.executor import MAX_STEP_TOKENS

from . import dsl
from .dsl import Array, Buffer, Expr, Register, Row, cast, index, let, load, loop, splat, store, when
from .formats import Floats, Packed
from .isa import Isa
from .matmul import CHUNK_TOKENS, FLOAT_OUTPUTS, FLOAT_TOKENS, Tile, float_sums
from .sharing import shared_loop

_EXPERT, _FIRST, _STOP = range(3)
"""The columns of a chunk, which is up to `CHUNK_TOKENS` sorted pairs of one expert."""


@dataclass(frozen=True)
class ExpertMatmul:
    """`(threads, tokens, x, choices, y, bytes_read, *stack)`. It adds the bytes of the experts that it reads.

    Choice `c` of a token reads its row of `x` from column `c * run`, and writes from column `c * outputs` of `y`.
    """

    stack: Floats | Packed
    experts: int
    expert_bytes: int
    k: int
    run: int
    strides: tuple[int, int, int]
    """Of `x`, `choices` and `y`."""

    @property
    def _outputs(self) -> int:
        return self.stack.shape[0] // self.experts

    def build(self, isa: Isa) -> tirx.PrimFunc:
        rows = [Array((None, stride)) for stride in self.strides]
        return dsl.prim_func([None, None, *rows, Array((None,), "int64"), *self.stack.arrays], partial(self._body, isa))

    def _body(self, isa: Isa, threads: Expr, tokens: Expr, *buffers: Buffer) -> None:
        x, choices, y, bytes_read, *stored = buffers
        places, chunks, count = self._sort(tokens, choices, bytes_read)
        tiles = round_up(self._outputs, TILE) // TILE
        with shared_loop(count * tiles, threads) as task:
            chunk, column = let(tirx.truncdiv(task, tiles)), let(tirx.truncmod(task, tiles) * TILE)
            expert, first, stop = (let(load(chunks, chunk, field)) for field in (_EXPERT, _FIRST, _STOP))

            def rows(pair: Expr) -> tuple[Row, Row]:
                """A group may run past `stop`, and then computes the last pair again."""
                token, choice = (let(load(places, tirx.min(pair, stop - 1), part)) for part in range(2))
                return Row(x, token, let(choice * self.run)), Row(y, token, let(choice * self._outputs + column))

            real = let(tirx.min(self._outputs - column, TILE))
            with when(expert < 0), loop(first, stop) as pair, loop(real) as output:
                rows(pair)[1].write(output, splat(0, 1))
            with when(expert >= 0):
                row = let(expert * self._outputs + column)
                if isinstance(self.stack, Packed):
                    self._packed(isa, self.stack, stored, row, (first, stop), rows)
                else:
                    self._floats(isa, self.stack, stored[0], row, real, (first, stop), rows)

    def _sort(self, tokens: Expr, choices: Buffer, bytes_read: Buffer) -> tuple[Buffer, Buffer, Expr]:
        """By counting. Returns each sorted pair's token and choice, the chunks, and how many of those there are."""
        most = MAX_STEP_TOKENS * self.k
        places, ends = dsl.scratch(most, 2, element="int64"), dsl.scratch(self.experts + 1, element="int64")
        chunks = dsl.scratch(self.experts + 1 + most // CHUNK_TOKENS, 3, element="int64")

        def bucket(token: Expr, choice: Expr) -> Expr:
            return let(cast(load(choices, token, choice), "int64") + 1)

        with loop(self.experts + 1) as number:
            store(ends, number, value=index(0))
        with loop(tokens) as token, loop(self.k) as choice:
            store(ends, number := bucket(token, choice), value=load(ends, number) + 1)
        pairs, count = Register(index(0)), Register(index(0))
        with loop(self.experts + 1) as number:
            first, stop = let(pairs.value), let(pairs.value + load(ends, number))
            with loop(dsl.ceil_div(stop - first, CHUNK_TOKENS)) as part:
                start = let(first + part * CHUNK_TOKENS)
                for field, value in enumerate((number - 1, start, tirx.min(start + CHUNK_TOKENS, stop))):
                    store(chunks, count.value, field, value=value)
                count.value += 1
            with when(tirx.all(number > 0, stop > first)):
                store(bytes_read, 0, value=load(bytes_read, 0) + self.expert_bytes)
            store(ends, number, value=first)
            pairs.value = stop
        with loop(tokens) as token, loop(self.k) as choice:
            pair = let(load(ends, number := bucket(token, choice)))
            store(places, pair, 0, value=token)
            store(places, pair, 1, value=choice)
            store(ends, number, value=pair + 1)
        return places, chunks, let(count.value)

    @staticmethod
    def _packed(
        isa: Isa,
        form: Packed,
        stored: list[Buffer],
        row: Expr,
        pairs: tuple[Expr, Expr],
        rows: Callable[[Expr], tuple[Row, Row]],
    ) -> None:
        for tile, pair, count in Tile.of(form, isa, stored, tirx.truncdiv(row, TILE)).groups(*pairs):
            inputs, results = zip(*(rows(pair + each) for each in range(count)), strict=True)
            sums = dsl.scratch(count, TILE)  # The results lie too far apart to share the cache well.
            tile.multiply(inputs, [Row(sums, index(each), 0) for each in range(count)])
            for each, result in enumerate(results):
                result.write(0, load(sums, each, 0, count=TILE))

    @staticmethod
    def _floats(
        isa: Isa,
        form: Floats,
        stored: Buffer,
        row: Expr,
        real: Expr,
        pairs: tuple[Expr, Expr],
        rows: Callable[[Expr], tuple[Row, Row]],
    ) -> None:
        with loop(dsl.ceil_div(real, FLOAT_OUTPUTS)) as step:
            outputs = [let(tirx.min(step * FLOAT_OUTPUTS + each, real - 1)) for each in range(FLOAT_OUTPUTS)]
            weights = [dsl.buffer_at(dsl.address(stored, row + x, 0), form.shape[1:], form.element) for x in outputs]
            for pair, count in dsl.row_groups(*pairs, FLOAT_TOKENS):
                inputs, results = zip(*(rows(pair + each) for each in range(count)), strict=True)
                for (each, output), total in float_sums(form, isa.lanes, weights, inputs).items():
                    results[each].write(outputs[output], total)
