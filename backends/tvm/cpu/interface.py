"""The tensors and caches through which the runtime talks to a program's graphs."""

import itertools
from dataclasses import dataclass, field

from torch import fx

from infopt.ir import Program, widths
from infopt.ir.analysis import windows
from infopt.ir.ports import INPUTS, graph_outputs
from infopt.ir.signature import Window
from infopt.ir.state import NO_STATE, RecurrentState
from infopt.ir.verifier import kv_caches, recurrent_states, static_state
from infopt.ir.weights.packing import BLOCK, round_up
from infopt.runtime.encoding.executor import STEP_TOKENS
from infopt.runtime.executor import MAX_STEP_TOKENS, MAX_TOP_K

from ..pages import Pool, most_pages
from ..updates import MAX_UPDATES, Spans, Updates
from .calls import Cache, Call, Tensor
from .kernels.append import FillStatic
from .kernels.matmul import CHUNK_TOKENS
from .plan import Place


def step_tokens(program: Program) -> int:
    return round_up(max(STEP_TOKENS, program.max_context), CHUNK_TOKENS) if program.is_encoder else MAX_STEP_TOKENS


def _per_token(*inner: int, dtype: str = "int32") -> Tensor:
    return Tensor((MAX_STEP_TOKENS, *inner), dtype, pinned=True)


@dataclass
class Interface:
    """What all of a program's graphs share: the tensors of `plan.Io`, and the layout of the cache."""

    inputs: dict[str, Tensor]
    pages: Tensor
    places: Tensor = field(default_factory=lambda: _per_token(len(Place)))
    paths: Tensor = field(default_factory=lambda: _per_token(MAX_STEP_TOKENS))
    spans: Tensor = field(default_factory=lambda: _per_token(len(Spans), dtype="int64"))
    updates: Tensor = field(default_factory=lambda: Tensor((MAX_UPDATES, len(Updates)), "int64", pinned=True))
    expert_bytes: Tensor = field(default_factory=lambda: Tensor((1,), "int64", pinned=True))
    top_logits: Tensor = field(default_factory=lambda: _per_token(MAX_TOP_K, dtype="float32"))
    top_ids: Tensor = field(default_factory=lambda: _per_token(MAX_TOP_K))
    too_old: dict[Window, Tensor] = field(default_factory=dict)
    pools: list[Pool] = field(default_factory=list)
    layers: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For each layer, its pool and its first head there."""
    offsets: dict[fx.Node, RecurrentState] = field(default_factory=dict)
    """Where each recurrent node's part of the state and of the log starts."""
    static_pool: Pool | None = None
    static_pages: Tensor = field(default_factory=lambda: Tensor((1,), "int32", pinned=True))
    static_places: Tensor = field(default_factory=lambda: _per_token(len(Place)))

    @classmethod
    def of(cls, program: Program) -> "Interface":
        hidden = widths(program, program.main)[graph_outputs(program.main)["hidden"]]
        rows = step_tokens(program) + program.is_encoder  # After an encoder's wanted rows comes the number of tokens.
        floats = ("generated", "is_long", "adapter", "pooled")
        inputs = {name: Tensor((rows, 1), "float32" if name in floats else "int32", pinned=True) for name in INPUTS}
        inputs["states"] = _per_token(round_up(hidden, BLOCK), dtype="float32")
        inputs["frames"] = Tensor((rows, round_up(program.frame_width or 1, BLOCK)), pinned=True)
        interface = cls(inputs, Tensor((MAX_STEP_TOKENS * most_pages(program.max_context),), "int32", pinned=True))
        heads: dict[tuple[int, str], int] = {}
        for layer, cache in kv_caches(program).items():
            first = heads.setdefault(kind := (cache.head_size, cache.dtype), 0)
            interface.layers[layer] = (list(heads).index(kind), first)
            heads[kind] += cache.kv_heads
        interface.too_old = {window: _per_token() for window in windows(program)}
        interface.pools = [Pool(count, *kind) for kind, count in heads.items()]
        states = recurrent_states(program)
        interface.offsets = dict(zip(states, itertools.accumulate(states.values(), initial=NO_STATE), strict=False))
        if program.encoder and (static := static_state(program)):
            interface.static_pool = Pool(static.heads, static.head_size, static.dtype)
            pages = MAX_STEP_TOKENS * most_pages(program.encoder.max_context)
            interface.static_pages = Tensor((pages,), "int32", pinned=True)
            interface.too_old.setdefault(Window(), _per_token())
            inputs["static"] = _per_token(static.values_per_token, dtype="float32")
        return interface

    def caches(self, pool: int) -> list[Cache]:
        """The static pool's number comes after those of the others."""
        sizes = [len(each.page_arrays) for each in (*self.pools, self.static_pool) if each]
        return [Cache(sum(sizes[:pool]) + number) for number in range(sizes[pool])]

    def static_filling(self) -> Call:
        assert self.static_pool
        rows, caches = self.inputs["static"], self.caches(len(self.pools))
        tensors: list[Tensor | Cache] = [rows, self.static_pages, self.static_places, *caches]
        return Call(FillStatic(self.static_pool, rows.shape[1]), ("threads", "tokens", *tensors))
