"""Activations times a matrix of any format, on tensor cores, for every size of step (MARLIN, Frantar et al., 2024).

The weights are the product's 16 rows and the tokens its 8 columns, so 8 tokens cost what one does. Weights go straight
from memory to registers, where they are turned into float16. A block's warps split the inputs among them, and add
their sums in shared memory, in a fixed order.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from ..plan import CHUNK, TILE, MatrixFormat
from ..tuning import MatmulShape
from . import dsl, formats
from .dsl import WARP, Expr, Memory, checked, let, loop, unrolled, when
from .epilogues import Epilogue
from .formats import OCTET, Matrix


@dataclass(frozen=True)
class Batch:
    """The rows that a block multiplies by one matrix of the stack."""

    matrix: Expr
    """If it is negative, the results are zeros."""
    size: Expr
    result_row: Callable[[Expr], Expr]
    rows_per_input: int = 1


class Rows(Protocol):
    def batch(self, argument: Expr, most: int) -> Batch: ...


@dataclass(frozen=True)
class EveryRow:
    """Each token has a row for each matrix of the stack, which is one unless the linear is block-diagonal."""

    matrices: int = 1

    def batch(self, argument: Expr, most: int) -> Batch:
        first, matrix = let(dsl.block(0) * most), dsl.block(2) if self.matrices > 1 else dsl.constant(0)
        size = let(tirx.min(dsl.integer(argument) - first, most))
        return Batch(matrix, size, lambda row: (first + row) * self.matrices + matrix)


@dataclass(frozen=True)
class Matmul:
    """Its grid is batches of rows, by groups of tiles, by the matrices that `EveryRow` goes through."""

    format: MatrixFormat
    inputs: int
    rows: Rows
    epilogue: Epilogue
    shape: MatmulShape

    @property
    def threads(self) -> int:
        return WARP * self.shape.across * self.shape.split

    @property
    def blocks(self) -> int:
        return -(-self._tiles // self.shape.block_tiles)

    @property
    def _tiles(self) -> int:
        return -(-self.epilogue.width * self.epilogue.sums // TILE)

    def body(self, rows: Expr, x: Expr, exponent: Expr, *tensors: Expr) -> None:
        """`tensors` has the matrix and then the epilogue's. The sums are multiplied by `2**exponent`."""
        shape, epilogue, own = self.shape, self.epilogue, self.format.tensors
        if shape.starts_next_early:
            dsl.start_next_kernel()
        batch = self.rows.batch(rows, shape.rows)
        with when(batch.size > 0):
            first, stack = let(dsl.block(1) * shape.block_tiles), Matrix(self.format, tensors[:own], self._chunks)
            matrix = stack.tile(tirx.max(batch.matrix, 0) * self._tiles + first)
            sums = self._multiply(matrix, let(tirx.min(self._tiles - first, shape.block_tiles)), x, batch)
            if not shape.starts_next_early:
                dsl.start_next_kernel()
            factor = let(dsl.bitcast(let((dsl.integer(exponent) + 127) << 23), "float32"))
            for row, column, totals in self._add_up(sums):
                column = let(first * (TILE // epilogue.sums) + column)
                with when(tirx.all(row < batch.size, column < epilogue.width)):
                    values = [let(dsl.select(batch.matrix < 0, 0.0, total * factor)) for total in totals]
                    epilogue.finish(let(batch.result_row(row)), column, values, *tensors[own:])

    @property
    def _chunks(self) -> int:
        return -(-self.inputs // CHUNK)

    def _multiply(self, matrix: Matrix, tiles: Expr, x: Expr, batch: Batch) -> Memory:
        """This warp's sums. Tiles and rows past the end repeat the last, and their results are dropped."""
        shape, warp, chunks = self.shape, dsl.warp(), self._chunks
        first = let(warp % shape.split)
        numbers = (tirx.min(warp // shape.split * shape.tiles + n, tiles - 1) for n in range(shape.tiles))
        fetchers = [matrix.tile(number).fetcher(first) for number in numbers]
        rows = (batch.result_row(tirx.min(n * OCTET + dsl.lane() // 4, batch.size - 1)) for n in range(shape.octets))
        octets = [formats.activations(x, row // batch.rows_per_input, chunks, first) for row in rows]
        ahead = min(max(shape.ahead * 4 // self.format.bits, 1), -(-chunks // shape.split))
        weights = dsl.local(ahead, shape.tiles, matrix.registers, element="int32")
        sums, stride = dsl.local(shape.octets, shape.tiles, 4, zeroed=True), ahead * shape.split

        def fetch(turn: Expr, distance: Expr, is_sure: bool) -> None:
            with checked(first + distance < chunks, is_sure):
                for tile, fetcher in enumerate(fetchers):
                    fetcher(distance, weights, turn, tile)

        def multiply(start: Expr | int, is_sure: bool) -> None:
            """A round of chunks. As each is used up, its registers are sent for one of the next round."""
            inputs = dsl.local(ahead, shape.octets, 8, element="int32")
            with unrolled(ahead) as turn, checked(first + start + turn * shape.split < chunks, is_sure):
                for octet, address in enumerate(octets):
                    formats.fetch_activations(address, start + turn * shape.split, inputs, turn, octet)
            dsl.issue_loads()
            with unrolled(ahead) as turn, checked(first + start + turn * shape.split < chunks, is_sure):
                with unrolled(shape.tiles) as tile:
                    pairs = matrix.decode(weights, turn, tile)
                    for step in range(4):
                        with unrolled(shape.octets) as octet:
                            columns = [inputs[turn, octet, 2 * step + half] for half in range(2)]
                            dsl.mma(sums.pointer(octet, tile, 0), pairs[4 * step : 4 * step + 4], columns)
                fetch(turn, start + stride + turn * shape.split, is_sure)

        with unrolled(ahead) as turn:
            fetch(turn, turn * shape.split, is_sure=False)
        if shape.prefetches:
            matrix.prefetch(tiles, self.threads)
        dsl.issue_loads()
        dsl.wait_for_inputs()
        # Only the last rounds need their bounds checked, and the compiler does most of that.
        steady = max(chunks // stride - 1, 0) * stride
        with loop(0, steady, stride, unroll=False) as start:
            multiply(start, is_sure=True)
        with unrolled(-(-(chunks - steady) // stride)) as number:
            multiply(steady + number * stride, is_sure=False)
        return sums

    def _add_up(self, sums: Memory) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
        """Yields each of the block's rows and columns, with the epilogue's sums there."""
        shape, lane, warp, per_tile = self.shape, dsl.lane(), dsl.warp(), TILE // self.epilogue.sums
        # The padding spreads a warp's stores over all banks.
        partial, columns = dsl.shared(shape.split, OCTET, shape.block_tiles * TILE + 4), shape.block_tiles * per_tile
        with unrolled(shape.octets) as octet:
            with when(octet > 0):
                dsl.barrier()
            with unrolled(shape.tiles) as tile, unrolled(4) as number:
                output = (warp // shape.split * shape.tiles + tile) * TILE + number // 2 * 8 + lane // 4
                partial[warp % shape.split, lane % 4 * 2 + number % 2, output] = sums[octet, tile, number]
            dsl.barrier()
            for item in dsl.strided(OCTET * columns, self.threads):
                row, column = let(item // columns), let(item % columns)
                outputs = [let(column // per_tile * TILE + x + column % per_tile) for x in range(0, TILE, per_tile)]
                totals = [sum(partial[part, row, output] for part in range(shape.split)) for output in outputs]
                yield let(octet * OCTET + row), column, totals
