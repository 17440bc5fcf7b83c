"""Attention over the paged cache, for any token that lists the entries it sees: chains, trees, windows and batches.

TVM's own paged kernels take neither windows by position nor softcaps, and have no form that runs on a CPU. In these,
neighbouring threads read neighbouring keys, `[pages, heads, head_size, PAGE]`, and values, `[pages, heads, PAGE,
head_size]`. Entries that are not listed are never read.
"""

from tvm import te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ..pages import PAGE
from .kernels import Expr, Tensor, table, tanh, total

_HIDDEN = -1e30


def _key(entry: Expr, head: Expr, at: Expr) -> tuple[Expr, ...]:
    return entry // PAGE, head, at, entry % PAGE


def _value(entry: Expr, head: Expr, at: Expr) -> tuple[Expr, ...]:
    return entry // PAGE, head, entry % PAGE, at


def _listed(cache: Tensor, place: tuple[Expr, ...], entry: Expr) -> Expr:
    return te.if_then_else(entry >= 0, cache[place].astype("float32"), 0.0)


def scores(query: Tensor, keys: Tensor, seen: Tensor) -> Tensor:
    """`[tokens, heads, seen]`."""
    _, kv_heads, size, _ = keys.shape
    heads = query.shape[1] // size

    def term(token: Expr, head: Expr, place: Expr, at: Expr) -> Expr:
        entry = seen[token, place].astype("int64")
        return query[token, head * size + at] * _listed(keys, _key(entry, head // (heads // kv_heads), at), entry)

    return total([query.shape[0], heads, seen.shape[1]], size, term)


def shares(scores: Tensor, seen: Tensor, scale: float, softcap: float | None, sinks: Tensor | None) -> Tensor:
    def masked(token: Expr, head: Expr, place: Expr) -> Expr:
        score = scores[token, head, place] * scale
        return te.if_then_else(seen[token, place] < 0, _HIDDEN, softcap * tanh(score / softcap) if softcap else score)

    (*rows, length), step = scores.shape, te.reduce_axis((0, scores.shape[2]))
    greatest = table(rows, lambda token, head: te.max(masked(token, head, step), step), "greatest")

    def weight(token: Expr, head: Expr, place: Expr) -> Expr:
        return te.exp(masked(token, head, place) - greatest[token, head])

    sums = total(rows, length, weight)

    def share(token: Expr, head: Expr, place: Expr) -> Expr:
        sunk = 0.0 if sinks is None else te.exp(sinks[head] - greatest[token, head])
        return weight(token, head, place) / (sums[token, head] + sunk)

    return table(scores.shape, share)


def mixed_parts(shares: Tensor, values: Tensor, seen: Tensor, parts: int) -> Tensor:
    """`[tokens, parts, width]`, to be summed over the parts, whose number divides the length of `seen`."""
    (tokens, heads, length), (_, kv_heads, _, size) = shares.shape, values.shape

    def term(token: Expr, part: Expr, at: Expr, step: Expr) -> Expr:
        head, place = at // size, step * parts + part
        entry = seen[token, place].astype("int64")
        return shares[token, head, place] * _listed(
            values, _value(entry, head // (heads // kv_heads), at % size), entry
        )

    return total([tokens, parts, heads * size], length // parts, term)


def read(keys: Tensor, values: Tensor, entries: Tensor) -> list[Tensor]:
    """The inverse of `writer`."""
    _, heads, size, _ = keys.shape

    def rows(cache: Tensor, place: Expr) -> Tensor:
        shape = [entries.shape[0], heads * size]
        return table(shape, lambda row, at: cache[place(entries[row], at // size, at % size)].astype("float32"))

    return [rows(keys, _key), rows(values, _value)]


def writer(*operands: Tensor) -> tirx.PrimFunc:
    """A function of `(keys, values, key, value, entries)` that stores in place, which no tensor expression can."""
    with IRBuilder() as builder, T.prim_func(is_private=True, s_tir=True):
        T.func_attr({"tirx.noalias": True})
        keys, values, key, value, entries = (T.arg(x.name, T.buffer(x.shape, x.dtype, layout=None)) for x in operands)
        size = keys.shape[2]
        with T.sblock("root"), T.grid(*key.shape) as loops, T.sblock("write"):
            row, at = T.axis.remap("SS", loops)
            for cache, rows, place in ((keys, key, _key), (values, value, _value)):
                where = place(entries[row].astype("int64"), at // size, at % size)
                T.buffer_store(cache, rows[row, at].astype(cache.dtype), list(where))
    return builder.get()
