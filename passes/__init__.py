"""The built-in passes, and what is needed to write another."""

from infopt.ir.outline import Change
from infopt.pipeline.auto import Auto
from infopt.pipeline.base import Choice, Context, Limits, Pass, Record, Stage

from .compress_kv import CompressKv
from .distill import Distill
from .draft_heads import DraftHeads
from .draft_layers import DraftLayers
from .prune_heads import PruneHeads
from .prune_mlp import PruneMlp
from .quantize import Quantize
from .skip_layers import SkipLayers
from .sparsify import Sparsify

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
    "PruneHeads",
    "PruneMlp",
    "Quantize",
    "Record",
    "SkipLayers",
    "Sparsify",
    "Stage",
]
