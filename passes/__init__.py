"""The built-in passes, and what is needed to write another."""

from infopt.pipeline.base import Context, Pass, Record, Stage

from .draft_heads import DraftHeads
from .quantize import Quantize

__all__ = ["Context", "DraftHeads", "Pass", "Quantize", "Record", "Stage"]
