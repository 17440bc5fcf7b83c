"""Decoding reads every weight once per token, so fewer bits per weight are that much more speed.

Each row of a matrix is cut into groups of inputs. A group keeps one float16 scale and an integer for each weight.
"""

from fnmatch import fnmatchcase
from typing import Literal

from infopt.errors import NumericalError, UsageError, unknown
from infopt.ir import FloatWeight, Program, head, linear_groups, ops
from infopt.ir.program import attributes, graph_input
from infopt.options import Many
from infopt.pipeline.base import Context, Pass, Record, Stage

from .rounding import round_to_nearest


class Quantize(Pass):
    """Store the linears, the embedding and the output head as integers, and the cache as float16."""

    name = "quantize"
    stage = Stage.QUANTIZE

    bits: Literal[4, 8] = 8
    """Bits for each weight."""
    method: Literal["rtn"] = "rtn"
    """rtn rounds each weight to the nearest level."""
    group_size: Literal[32, 64, 128, 256] = 32
    """Inputs that share a scale."""
    exclude: Many[str] = ()
    """Weights to keep in float: parts of names such as down_proj or layers.0, patterns with *, embedding, head."""

    def check(self, program: Program) -> None:
        self._chosen(program)

    def run(self, program: Program, context: Context) -> Record:
        chosen, excluded = self._chosen(program)
        before = sum(weight.nbytes for weight in program.weights.values())
        for name in context.progress.track(chosen, "Quantizing"):
            weight = program.weights[name]
            assert isinstance(weight, FloatWeight)
            program.weights[name] = quantized = round_to_nearest(weight, self.bits, self.group_size)
            if not quantized.scales.isfinite().all():
                raise NumericalError(f"The weight {name} is NaN or too large for float16 scales. Exclude it.")
        for node in program.nodes(ops.attention):
            node.update_kwarg("cache", "float16")
        after = sum(weight.nbytes for weight in program.weights.values())
        return {"quantized": len(chosen), "excluded": list(excluded), "bytes_before": before, "bytes_after": after}

    def _chosen(self, program: Program) -> tuple[list[str], list[str]]:
        """The weights to quantize, and those excluded. Linears that read one value are excluded together."""
        tables = [attributes(lookup)["table"] for lookup in graph_input(program.main, "ids").users]
        groups = [[table] for table in tables]
        for graph in program.graphs.values():
            groups += [[attributes(node)["weight"] for node in group] for group in linear_groups(graph)]
        used = dict.fromkeys(name for group in groups for name in group)
        names = [name for name in used if isinstance(program.weights[name], FloatWeight)]
        output = [attributes(head(program.main))["weight"]]
        roles = {"embedding": tables, "head": output, "lm_head": output}
        named = set()
        for pattern in self.exclude:
            matches = roles.get(pattern) or [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
            if not matches:
                parts = {part for name in names for part in name.split(".") if not part.isdigit()}
                raise unknown("weight", pattern, [*parts, *roles], " to exclude")
            named.update(matches)
        excluded = {name for group in groups if named.intersection(group) for name in group}
        if excluded.issuperset(names):
            raise UsageError("The pass 'quantize' has nothing to do: every weight is excluded or already quantized.")
        return [name for name in names if name not in excluded], [name for name in names if name in excluded]
