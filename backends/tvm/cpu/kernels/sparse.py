"""Matrix products with input-major weights, which do not read the weights of inputs that are zero.

Memory gives a scattered row at full speed only if the row is long. So in a small step the threads divide the inputs
between them and read whole rows, and their partial sums are added afterwards. The division is always into the same
parts, and a prompt, where the threads divide the outputs, adds up the same parts in the same order. So a token's
result depends neither on the thread count nor on its step.
"""

import functools
import operator
from dataclasses import dataclass

from tvm import tirx

from infopt.ir.weights.packing import BLOCK, STRIP, round_up

from . import dsl
from .dsl import Array, Buffer, Expr, index, let, load, loop, splat, store, when
from .formats import FloatSheet, PackedSheet
from .isa import Isa
from .matmul import CHUNK_TOKENS
from .sharing import shared_loop
from .strips import FloatStrips, PackedStrips, Patch

_PART_INPUTS, _MOST_PARTS = 1024, 8
"""Each part costs a few microseconds, and lets one more thread read whole rows."""
_SMALL_STEP = 16
_SKIPPING_TOKENS = 4
"""Up to this many tokens each pick out their own inputs. More use nearly all between them, and share the unpacking."""
_PROMPT_STRIPS = 4
"""The sums of a chunk of a prompt, for this many strips, stay in the L2 cache."""

PARTIAL_ROWS = _MOST_PARTS * _SMALL_STEP


@dataclass(frozen=True)
class SparseMatmul:
    """`(threads, tokens, x, y, partial sums, sheet...)`: activations, `stride` apart, times some `strips` of a sheet.

    For integer weights the activations are rounded ones.
    """

    sheet: FloatSheet | PackedSheet
    strips: range
    stride: int

    @property
    def _parts(self) -> int:
        """A power of two, so that most thread counts divide it or are divided by it."""
        return min(2 ** max((self.sheet.shape[1] // _PART_INPUTS).bit_length() - 1, 1), _MOST_PARTS)

    def build(self, isa: Isa) -> tirx.PrimFunc:
        def body(threads: Expr, tokens: Expr, x: Buffer, y: Buffer, partials: Buffer, *stored: Buffer) -> None:
            sheet, parts, is_small = self.sheet, self._parts, let(tokens <= _SMALL_STEP)
            weights = (
                FloatStrips(sheet, isa, x, *stored)
                if isinstance(sheet, FloatSheet)
                else PackedStrips(sheet, isa, x, *stored)
            )
            # A round is a part of the inputs in a small step, and otherwise a chunk of the tokens.
            rounds = let(tirx.Select(is_small, index(parts), dsl.ceil_div(tokens, CHUNK_TOKENS)))
            for_prompt = tirx.max(threads, dsl.ceil_div(index(len(self.strips)), _PROMPT_STRIPS))
            pieces = let(tirx.min(tirx.Select(is_small, dsl.ceil_div(threads, parts), for_prompt), len(self.strips)))
            with shared_loop(rounds * pieces, threads) as task:
                round_, piece = let(tirx.truncdiv(task, pieces)), let(tirx.truncmod(task, pieces))
                first_token = let(tirx.Select(is_small, index(0), round_ * CHUNK_TOKENS))
                own_tokens = (first_token, let(tirx.min(first_token + CHUNK_TOKENS, tokens)))
                own_parts = (tirx.Select(is_small, round_ + end, index(end * parts)) for end in (0, 1))
                with loop(*own_parts) as part:
                    patch = self._patch(part, _share(self.strips, piece, pieces), own_tokens, isa)
                    with when(tokens <= _SKIPPING_TOKENS), loop(tokens) as token:
                        weights.add_active(patch, token)
                    with when(tokens > _SKIPPING_TOKENS):
                        weights.add_all(patch)
                    with loop(*patch.tokens) as token, loop(*patch.strips) as strip:
                        sums = let(load(*patch.at(strip, token, 0), count=STRIP))
                        column = let((strip - self.strips.start) * STRIP)
                        with when(is_small):
                            store(partials, token * parts + part, column, value=sums)
                        with when(tirx.Not(is_small)):
                            before = tirx.Select(part > 0, load(y, token, column, count=STRIP), splat(0, STRIP))
                            store(y, token, column, value=before + sums)
            with when(is_small), loop(tokens) as token, loop(len(self.strips)) as strip:
                each = [load(partials, token * parts + part, strip * STRIP, count=STRIP) for part in range(parts)]
                store(y, token, strip * STRIP, value=functools.reduce(operator.add, each))

        results = [Array((None, len(self.strips) * STRIP))] * 2
        return dsl.prim_func([None, None, Array((None, self.stride)), *results, *self.sheet.arrays], body)

    def _patch(self, part: Expr, strips: tuple[Expr, Expr], tokens: tuple[Expr, Expr], isa: Isa) -> Patch:
        blocks, count = range(round_up(self.sheet.shape[1], BLOCK) // BLOCK), tokens[1] - tokens[0]
        rows = let(tirx.Select(count <= 4, count, dsl.ceil_div(count, isa.rows) * isa.rows))  # As `row_groups` needs.
        sums = dsl.scratch(strips[1] - strips[0], rows, STRIP)
        with loop(strips[1] - strips[0]) as strip, loop(rows) as row:
            store(sums, strip, row, 0, value=splat(0, STRIP))
        return Patch(_share(blocks, part, self._parts), -(-len(blocks) // self._parts), strips, tokens, sums)


def _share(whole: range, number: Expr, shares: Expr | int) -> tuple[Expr, Expr]:
    start, stop = (let(whole.start + tirx.truncdiv(len(whole) * end, shares)) for end in (number, number + 1))
    return start, stop
