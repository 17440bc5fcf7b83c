"""Activations times a matrix of any format, on tensor cores, for every size of step (MARLIN, Frantar et al., 2024).

The weights are the product's 16 rows and the tokens its 8 columns, so 8 tokens cost what one does. Weights go straight
from memory to registers, where they are turned into float16. A block's warps split the inputs among them, and add
their sums in shared memory, in a fixed order.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tvm import tirx

from ..plan import TILE, MatrixFormat
from ..tuning import MatmulShape
from . import dsl, formats
from .dsl import WARP, Expr, Memory, let, loop, unrolled, when, wide
from .formats import OCTET, Matrix, Output
from .functions import Function


@dataclass(frozen=True)
class Batch:
    """The rows that a block multiplies by one matrix of the stack."""

    matrix: Expr
    """If it is negative, the results are zeros."""
    size: Expr
    result_row: Callable[[Expr], Expr]
    rows_per_input: int = 1


@dataclass(frozen=True)
class EveryRow:
    """Each token has a row for each matrix of the stack, which is one unless the linear is block-diagonal."""

    def batch(self, count: Expr, most: int) -> Batch:
        first, matrix, matrices = let(dsl.block(0) * most), dsl.block(2), dsl.blocks(2)
        size = let(tirx.min(dsl.integer(count) - first, most))
        return Batch(matrix, size, lambda row: (first + row) * matrices + matrix)


@dataclass(frozen=True)
class Epilogue:
    """Pointwise ops on the sums. Values are numbered: the linears' results, then the vectors, then each op's result."""

    linears: int = 1
    """If there are two, as in a gated MLP, each has half of every tile's rows."""
    vectors: int = 0
    ops: tuple[tuple[Function, tuple[int, ...]], ...] = ()

    def __call__(self, values: list[Expr]) -> Expr:
        for function, operands in self.ops:
            values.append(function(*(values[number] for number in operands)))
        return values[-1]


@dataclass(frozen=True)
class Matmul:
    """Its grid is batches of rows, by groups of tiles, by the matrices that `EveryRow` goes through."""

    format: MatrixFormat
    shape: MatmulShape
    rows: "EveryRow | Routed" = field(default_factory=EveryRow)
    epilogue: Epilogue = field(default_factory=Epilogue)
    output: Output = field(default_factory=Output)

    @property
    def threads(self) -> int:
        return WARP * self.shape.across * self.shape.split

    def body(self, rows: Expr, x: Expr, y: Expr, chunks: Expr, width: Expr, exponent: Expr, *tensors: Expr) -> None:
        """`tensors` has the epilogue's vectors and then the matrix. The sums are multiplied by `2**exponent`."""
        shape, vectors, width = self.shape, tensors[: self.epilogue.vectors], dsl.integer(width)
        if shape.starts_next_early:
            dsl.start_next_kernel()
        batch = self.rows.batch(rows, shape.rows)
        with when(batch.size > 0):
            tiles, first = let(dsl.ceil_div(width * self.epilogue.linears, TILE)), let(dsl.block(1) * shape.block_tiles)
            stack = Matrix(self.format, tensors[len(vectors) :], dsl.integer(chunks))
            matrix = stack.tile(tirx.max(batch.matrix, 0) * tiles + first)
            sums = self._multiply(matrix, let(tirx.min(tiles - first, shape.block_tiles)), x, batch)
            if not shape.starts_next_early:
                dsl.start_next_kernel()

            def finish(row: Expr, column: Expr, totals: list[Expr]) -> None:
                column = let(first * (TILE // self.epilogue.linears) + column)
                with when(tirx.all(row < batch.size, column < width)):
                    values = [total * formats.power_of_two(exponent) for total in totals]
                    value = self.epilogue(values + [dsl.memory_at(vector)[column] for vector in vectors])
                    self.output.write(y, width, let(batch.result_row(row)), column, value)

            self._add_up(sums, finish)

    def _multiply(self, matrix: Matrix, tiles: Expr, x: Expr, batch: Batch) -> Memory:
        """This warp's sums. Tiles and rows past the end repeat the last, and their results are dropped."""
        shape, lane, warp = self.shape, dsl.lane(), dsl.warp()
        ahead, start = max(shape.ahead * 4 // self.format.bits, 1), let(warp % shape.split)
        stop = let(dsl.select(batch.matrix < 0, 0, matrix.chunks))
        own = [matrix.tile(tirx.min(warp // shape.split * shape.tiles + n, tiles - 1)) for n in range(shape.tiles)]
        rows = (batch.result_row(tirx.min(n * OCTET + lane // 4, batch.size - 1)) for n in range(shape.octets))
        offsets = [formats.chunk_offset(let(row // batch.rows_per_input), matrix.chunks) for row in rows]
        weights = dsl.local(ahead, shape.tiles, matrix.registers, element="int32")
        sums = dsl.local(shape.octets, shape.tiles, 4, zeroed=True)

        def fetch(turn: Expr, chunk: Expr) -> None:
            with when(chunk < stop):
                for number, tile in enumerate(own):
                    tile.fetch(chunk, lane, weights, turn, number)

        if shape.prefetches:
            matrix.prefetch(tiles, self.threads)
        with unrolled(ahead) as turn:
            fetch(turn, let(start + turn * shape.split))
        dsl.wait_for_inputs()
        with loop(start, stop, ahead * shape.split, unroll=False) as chunk:
            inputs = dsl.local(ahead, shape.octets, 8, element="int32")
            with unrolled(ahead) as turn:
                clamped = let(tirx.min(chunk + turn * shape.split, stop - 1))
                for octet, offset in enumerate(offsets):
                    formats.fetch_activations(x + wide(offset), clamped, lane, inputs, turn, octet)
            with unrolled(ahead) as turn:
                with when(chunk + turn * shape.split < stop), unrolled(shape.tiles) as tile:
                    pairs = matrix.decode(weights, turn, tile)
                    for step in range(4):
                        with unrolled(shape.octets) as octet:
                            columns = [inputs[turn, octet, 2 * step + half] for half in range(2)]
                            dsl.mma(sums.pointer(octet, tile, 0), pairs[4 * step : 4 * step + 4], columns)
                fetch(turn, let(chunk + (ahead + turn) * shape.split))
        return sums

    def _add_up(self, sums: Memory, finish: Callable[[Expr, Expr, list[Expr]], None]) -> None:
        """Calls `finish` with each of the block's rows and columns, and each linear's total there."""
        shape, lane, warp, linears = self.shape, dsl.lane(), dsl.warp(), self.epilogue.linears
        # The padding spreads a warp's stores over all banks.
        partial = dsl.shared(shape.split, OCTET, shape.block_tiles * TILE + 4)
        per_tile = TILE // linears
        with unrolled(shape.octets) as octet:
            with when(octet > 0):
                dsl.barrier()
            with unrolled(shape.tiles) as tile, unrolled(4) as number:
                output = (warp // shape.split * shape.tiles + tile) * TILE + number // 2 * 8 + lane // 4
                partial[warp % shape.split, lane % 4 * 2 + number % 2, output] = sums[octet, tile, number]
            dsl.barrier()
            for item in dsl.strided(OCTET * shape.block_tiles * per_tile, self.threads):
                row, column = let(item // (shape.block_tiles * per_tile)), let(item % (shape.block_tiles * per_tile))
                outputs = [let(column // per_tile * TILE + n * per_tile + column % per_tile) for n in range(linears)]
                totals = [sum(partial[part, row, output] for part in range(shape.split)) for output in outputs]
                finish(let(octet * OCTET + row), column, totals)


# Routed experts. Their choices are grouped by expert, so that a step reads each expert once.

BATCH_HEADER = 2
"""A batch's record has its expert and its size, and then its choices' numbers."""


@dataclass(frozen=True)
class GroupChoices:
    """One block, which fills a record for each of the matmuls' `batches`. Those left over have a size of 0."""

    experts: int
    k: int
    stride: int
    """Of the rows of choices."""
    most: int
    """Choices in a batch."""
    threads = 256

    def body(self, tokens: Expr, batches: Expr, choices: Expr, records: Expr) -> None:
        chosen, table = dsl.memory_at(choices), dsl.memory_at(records, "int32", BATCH_HEADER + self.most)
        used = dsl.shared(1, element="int32")
        dsl.start_next_kernel()
        dsl.wait_for_inputs()
        with when(dsl.thread() == 0):
            used[0] = 0
        for batch in dsl.strided(dsl.integer(batches), self.threads):
            table[batch, 1] = 0
        dsl.barrier()
        for number in dsl.strided(self.experts + 1, self.threads):
            expert, own, size = let(number - 1), dsl.Register(0), dsl.Register(self.most)
            with loop(dsl.integer(tokens) * self.k) as choice:
                with when(dsl.integer(chosen[choice // self.k * self.stride + choice % self.k]) == expert):
                    with when(size.value == self.most):
                        own.value, size.value = dsl.increment(used.pointer(0)), 0
                        table[own.value, 0] = expert
                    table[own.value, BATCH_HEADER + size.value] = choice
                    size.value += 1
                    table[own.value, 1] = size.value


@dataclass(frozen=True)
class Routed:
    """The batches are the records of `GroupChoices`, whose address takes the place of the count of rows."""

    rows_per_input: int
    """1 if each choice has an input of its own, and otherwise a token's number of choices."""

    def batch(self, records: Expr, most: int) -> Batch:
        table, own = dsl.memory_at(records, "int32", BATCH_HEADER + most), dsl.block(0)
        dsl.wait_for_inputs()
        expert, size = let(table[own, 0]), let(table[own, 1])
        return Batch(expert, size, lambda row: table[own, BATCH_HEADER + row], self.rows_per_input)
