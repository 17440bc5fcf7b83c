"""The built-in passes, and what is needed to write another."""

from infopt.calibration.context import Context, Record
from infopt.compile.pipeline.auto import Auto
from infopt.compile.pipeline.base import Choice, Limits, Pass, Stage
from infopt.ir.outline import Change

from .cache.compress_kv import CompressKv
from .cache.sparse_attention import SparseAttention
from .drafting.draft_heads import DraftHeads
from .drafting.draft_layers import DraftLayers
from .quantize import Quantize
from .structure.distill import Distill
from .structure.prune_experts import PruneExperts
from .structure.prune_heads import PruneHeads
from .structure.prune_mlp import PruneMlp
from .structure.skip_layers import SkipLayers
from .structure.sparsify import Sparsify

__all__ = [
    "Auto",
    "Change",
    "Choice",
    "CompressKv",
    "Context",
    "Distill",
    "DraftHeads",
    "DraftLayers",
    "Limits",
    "Pass",
    "PruneExperts",
    "PruneHeads",
    "PruneMlp",
    "Quantize",
    "Record",
    "SkipLayers",
    "SparseAttention",
    "Sparsify",
    "Stage",
]
