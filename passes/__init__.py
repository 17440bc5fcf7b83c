"""The built-in passes, and what is needed to write another."""

from infopt.pipeline.base import Context, Pass, Record, Stage

from .distill import Distill
from .draft_heads import DraftHeads
from .draft_layers import DraftLayers
from .prune_heads import PruneHeads
from .prune_mlp import PruneMlp
from .quantize import Quantize
from .skip_layers import SkipLayers
from .sparsify import Sparsify

__all__ = [
    "Context",
    "Distill",
    "DraftHeads",
    "DraftLayers",
    "Pass",
    "PruneHeads",
    "PruneMlp",
    "Quantize",
    "Record",
    "SkipLayers",
    "Sparsify",
    "Stage",
]
