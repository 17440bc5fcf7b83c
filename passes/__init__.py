"""The built-in passes, and what is needed to write another."""

from infopt.pipeline.base import Context, Pass, Record, Stage

from .quantize import Quantize

__all__ = ["Context", "Pass", "Quantize", "Record", "Stage"]
