"""The greatest logits of each row, and the second stage of a two-stage head."""

import math
import operator
from dataclasses import dataclass

from tvm import tirx

from infopt.runtime.executor import MAX_TOP_K

from ..plan import CHUNK, MatrixFormat
from . import dsl
from .dsl import Expr, Memory, bitcast, guarded, let, loop, unrolled, when, wide
from .formats import Matrix

_THREADS = 256
_LAST_ID = 2**31 - 1
PART = 16 * _THREADS
"""The logits of one block."""


@dataclass(frozen=True)
class TopK:
    """Its grid is rows by parts. Each block lists its `k` greatest, in falling order, as a logit and a token.

    Only `k` threads have a value that reaches the `k`th greatest of the threads' maxima. So only those values are
    ranked. A row of several parts takes a second launch, which merges their lists.
    """

    width: int
    stride: int
    merges: bool = False
    threads = _THREADS

    def body(self, k: Expr, source: Expr, target: Expr) -> None:
        k, own, parts = dsl.integer(k), dsl.thread(), -(-self.width // PART)
        each = -(-(parts * MAX_TOP_K if self.merges else min(self.width, PART)) // _THREADS)
        maxima, finalists = dsl.shared(_THREADS, element="int64"), dsl.shared(MAX_TOP_K * each, element="int64")
        least, count = dsl.shared(1, element="int64"), dsl.shared(1, element="int32")
        keys, best = dsl.local(each, element="int64"), dsl.Register(wide(-(2**63) + 1))
        dsl.start_next_kernel()
        dsl.wait_for_inputs()
        with unrolled(each) as number:
            item = let(number * _THREADS + own)
            keys[number] = _key(*(self._listed(source, item, k, parts) if self.merges else self._logit(source, item)))
            best.value = tirx.max(best.value, keys[number])
        maxima[own] = best.value
        dsl.barrier()
        with when(_rank(best.value, maxima, _THREADS) == k - 1):
            least[0], count[0] = best.value, 0
        dsl.barrier()
        with unrolled(each) as number, when(keys[number] >= least[0]):
            finalists[dsl.increment(count.pointer(0))] = keys[number]
        dsl.barrier()
        listed = dsl.memory_at(target, "int32", MAX_TOP_K, 2)
        for item in dsl.strided(let(count[0]), _THREADS):
            key, row = let(finalists[item]), let(dsl.block(0) * dsl.blocks(1) + dsl.block(1))
            with when((rank := _rank(key, finalists, let(count[0]))) < k):
                listed[row, rank, 0] = _ordered(dsl.integer(key >> 32))
                listed[row, rank, 1] = _LAST_ID - dsl.integer(key & _LAST_ID)

    def _logit(self, source: Expr, item: Expr) -> tuple[Expr, Expr]:
        """A NaN comes first, so that it is noticed."""
        token = let(dsl.block(1) * PART + item)
        logit = guarded(token < self.width, dsl.memory_at(source)[dsl.block(0) * self.stride + token], -math.inf)
        return let(dsl.select(tirx.isnan(logit), math.inf, logit)), token

    def _listed(self, source: Expr, item: Expr, k: Expr, parts: int) -> tuple[Expr, Expr]:
        logits, tokens = (dsl.memory_at(source, kind, parts, MAX_TOP_K, 2) for kind in ("float32", "int32"))
        place, is_real = (dsl.block(0), let(item // k), let(item % k)), let(item < parts * k)
        return guarded(is_real, logits[*place, 0], -math.inf), guarded(is_real, tokens[*place, 1], _LAST_ID - item)


def _ordered(bits: Expr) -> Expr:
    """Between a float's bits and an integer of the same order. It is its own inverse."""
    return bits ^ (bits >> 31 & _LAST_ID)


def _key(logit: Expr, token: Expr) -> Expr:
    """No two are equal, and of equal logits the first token's is the greater."""
    return wide(_ordered(let(bitcast(logit, "int32")))) * wide(2**32) + wide(_LAST_ID - token)


def _rank(key: Expr, keys: Memory, count: Expr | int) -> Expr:
    rank = dsl.Register(0)
    with loop(count) as other:
        rank.value += dsl.cast(keys[other] > key, "int32")
    return rank.value


@dataclass(frozen=True)
class Rescore:
    """Its grid is rows by listed tokens. A block replaces one logit by the product with the exact table's row."""

    format: MatrixFormat
    inputs: int
    strides: tuple[int, int]
    """Of the hidden states and of the logits."""
    threads = _THREADS

    def body(self, hidden: Expr, logits: Expr, listed: Expr, *table: Expr) -> None:
        row, matrix, total = dsl.block(0), Matrix(self.format, table, -(-self.inputs // CHUNK)), dsl.Register(0.0)
        dsl.start_next_kernel()
        dsl.wait_for_inputs()
        token = let(dsl.memory_at(listed, "int32", MAX_TOP_K, 2)[row, dsl.block(1), 1])
        for column in dsl.strided(self.inputs, _THREADS):
            total.value += dsl.memory_at(hidden)[row * self.strides[0] + column] * matrix.at(token, column)
        exact = dsl.block_reduce(operator.add, total.value, _THREADS)
        with when(dsl.thread() == 0):
            dsl.memory_at(logits)[row * self.strides[1] + token] = exact
