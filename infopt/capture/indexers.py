"""Attention that sees only the tokens that a learned indexer selects (DeepSeek-V3.2, 2025).

While a sequence is within the indexer's budget, every token is selected. So such a model is plain attention up to that
length, and its context ends there.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function

from infopt.capture.stand_ins import calling, forwarding, names_called

_SELECTORS = {"select_indexer_tokens", "select_compression_indices"}
_MASK_BUILDER = "build_attention_mask_from_topk"


def indexer_budget(model: nn.Module) -> int | None:
    return min(_budgets(model).values(), default=None)


def without_indexers(model: nn.Module) -> AbstractContextManager[None]:
    """Within it, an indexer computes nothing, and attention gets a causal mask."""
    forwards: dict[nn.Module, Callable[..., Any]] = dict.fromkeys(_budgets(model), lambda *_, **__: "every token")
    for module in model.modules() if forwards else ():
        if _MASK_BUILDER in names_called(module):
            forwards[module] = calling(module, {_MASK_BUILDER: _causal_mask})
    return forwarding(forwards)


def _causal_mask(config: Any, query_states: Tensor, kv_length: int, **_: Any) -> Any:
    sizes = {"batch_size": 1, "q_length": query_states.shape[2], "kv_length": kv_length}
    return ALL_MASK_ATTENTION_FUNCTIONS[config._attn_implementation](mask_function=causal_mask_function, **sizes)


def _budgets(model: nn.Module) -> dict[nn.Module, int]:
    """Of the indexers that select for attention which builds its mask from them."""
    attentions = (module for module in model.modules() if _MASK_BUILDER in names_called(module))
    indexers = (child for module in attentions for child in module.children() if _SELECTORS & names_called(child))
    budgets = {each: getattr(each, "index_topk", None) or getattr(each, "token_budget", None) for each in indexers}
    return {indexer: budget for indexer, budget in budgets.items() if budget}
