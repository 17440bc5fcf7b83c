"""Decoding reads every weight once per token, so fewer bits per weight are that much more speed.

Each row of a matrix is cut into groups of inputs. A group keeps one float16 scale and an integer for each weight.
Rounding to the nearest level needs no data. `calibrated` changes each input's basis (`transform`, `folding`) and
rounds with error feedback (`gptq`), at widths that `budget` may choose. `experts` does the same for routed experts.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from math import ceil, prod
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from infopt.calibration.context import Context, Record
from infopt.calibration.study import Study
from infopt.calibration.usage import expert_importances
from infopt.compile.pipeline.base import Choice, Limits, Pass, Stage
from infopt.errors import NumericalError, UsageError, unknown
from infopt.ir import FloatWeight, Program, QuantizedWeight, head, linear_groups, ops
from infopt.ir.analysis import heads, routers
from infopt.ir.mixtures import Mixture, mixtures
from infopt.ir.ops.experts import fills_tiles
from infopt.ir.outline import Change, Effort, roles
from infopt.ir.ports import graph_input
from infopt.ir.program import attributes
from infopt.ir.weights import InputMajor, IntegerEncoding, input_major
from infopt.ir.weights.packing import PLANES
from infopt.ir.weights.rounding import round_to_nearest
from infopt.ir.weights.spilling import spilled
from infopt.support.options import Many

from .budget import Sensitivities, count, measure_sensitivities, spend
from .calibrated import matrix_groups, quantize_calibrated, weights_of
from .choices import Shares, options, screen_kl
from .experts import split_busy

_SHORTEST_SIDE = 16
"""A matrix with a shorter side, such as a gate, stays float: it is tiny, and every output depends on it."""
_BUSY_SHARE = 0.25
_SCREEN_GROUP, _LEAST_SCREENED = 64, 8192
"""A smaller vocabulary gains too little from a two-stage head."""
_SCREENED_BITS = 6
"""So does a table with fewer bits."""
_RTN_EFFORT, _GPTQ_EFFORT, _MIXED_EFFORT = Effort(200), Effort(7000, 1.5), Effort(9000, 2.8)


class Quantize(Pass):
    """Store the linears, the embedding and the output head as integers, and the cache as float16."""

    name = "quantize"
    stage, takes_encoders = Stage.QUANTIZE, True

    bits: int | float = Field(default=8, ge=min(PLANES), le=max(PLANES))
    """Bits for each weight of the linears: 3, 4, 5, 6 or 8, or any mean between, which is spent by sensitivity."""
    method: Literal["auto", "gptq", "rtn"] = Field(default="auto", validate_default=True)
    """rtn rounds to the nearest level in seconds. gptq calibrates, in minutes. auto is gptq below 8 bits."""
    group_size: Literal[32, 64, 128, 256] = 32
    """Inputs that share a scale."""
    table_bits: Literal["auto", 3, 4, 5, 6, 8] = Field(default="auto", validate_default=True)
    """Bits for the embedding and the output head. auto is 6, or 8 if bits is above 6."""
    widths: Many[int] = ()
    """Where bits is a mean, the widths to mix, such as 4+8 for ONNX Runtime. The default is all."""
    exclude: Many[str] = ()
    """Weights to keep in float: parts of names such as down_proj or layers.0, patterns with *, embedding, head."""
    busy_bits: int | None = None
    """Bits for the quarter of each layer's routed experts that add most. The default is the same as for the rest."""
    screen_bits: Literal["auto", 0, 3, 4] = Field(default="auto", validate_default=True)
    """Bits for a coarse head that picks the tokens to score, or 0 for none. auto is 4 with gptq up to 5 bits."""

    # A saved recipe names what ran, so that it means the same whatever `auto` comes to mean.

    @field_validator("method")
    @classmethod
    def _resolve_method(cls, method: str, others: ValidationInfo) -> str:
        bits = others.data.get("bits", 8)
        if method == "rtn" and bits not in PLANES:
            raise ValueError(f"bits={bits} is a mix of widths, and choosing them needs method=gptq")
        return ("gptq" if bits < 8 else "rtn") if method == "auto" else method

    @field_validator("table_bits")
    @classmethod
    def _resolve_table_bits(cls, table_bits: int | str, others: ValidationInfo) -> int | str:
        return (6 if others.data.get("bits", 8) <= 6 else 8) if table_bits == "auto" else table_bits

    @field_validator("screen_bits")
    @classmethod
    def _resolve_screen_bits(cls, screen_bits: int | str, others: ValidationInfo) -> int | str:
        bits, is_calibrated = others.data.get("bits", 8), others.data.get("method") == "gptq"
        table_bits = others.data.get("table_bits", 8)
        if isinstance(screen_bits, str):
            return 4 if is_calibrated and bits <= 5 and table_bits >= _SCREENED_BITS else 0
        if screen_bits and not (is_calibrated and screen_bits < table_bits):
            raise ValueError("a two-stage head needs method=gptq, and fewer bits than table_bits")
        return screen_bits

    @field_validator("widths")
    @classmethod
    def _can_be_mixed(cls, widths: tuple[int, ...], others: ValidationInfo) -> tuple[int, ...]:
        bits = others.data.get("bits", 8)
        if widths and (bits in PLANES or not PLANES.keys() >= {*widths} or not min(widths) <= bits <= max(widths)):
            raise ValueError(
                f"give some of 3, 4, 5, 6 and 8, and a mean between them that is none of those, not {bits}"
            )
        return tuple(sorted({*widths}))

    @field_validator("busy_bits")
    @classmethod
    def _is_wider(cls, busy_bits: int | None, others: ValidationInfo) -> int | None:
        if busy_bits is not None and (busy_bits not in PLANES or busy_bits <= others.data.get("bits", 8)):
            raise ValueError("it must be 4, 5, 6 or 8, and more than bits")
        return busy_bits

    def check(self, program: Program) -> None:
        chosen = [step._chosen(half)[0] for step, half in self._by_half(program)]
        if not any(chosen):
            raise UsageError("The pass 'quantize' has nothing to do: every weight is excluded or already quantized.")
        if self.busy_bits and not _splittable(program, chosen[-1]):
            raise UsageError("quantize's busy_bits is for routed experts, and there are none to quantize.")

    def foresee(self, program: Program) -> Change:
        def evenly(names: list[str]) -> Sensitivities:
            return {(name,): prod(program.weights[name].shape) for name in names}

        chosen = self._by_half(program)[-1][0]._chosen(program)[0]
        widths = self._widths(program, chosen, evenly)
        change = Shares(program, roles(program)).change(widths, self.group_size, self.method == "gptq")
        effort = _RTN_EFFORT if self.method == "rtn" else _GPTQ_EFFORT if self.bits in PLANES else _MIXED_EFFORT
        change = replace(self._with_screen(program, chosen, change), effort=effort)
        if not self.busy_bits:
            return change
        experts = Counter({form: share * (1 - _BUSY_SHARE) for form, share in change.formats["experts"].items()})
        experts.update({IntegerEncoding(self.busy_bits, self.group_size): _BUSY_SHARE})
        return replace(change, formats={**change.formats, "experts": experts}, calibrates=True)

    @classmethod
    def choices(cls, program: Program, context: Context, limits: Limits) -> list[Choice]:
        if not limits.kl:
            return []
        cls().check(program)
        chosen, shares = cls()._chosen(program)[0], Shares(program, roles(program))
        tables = [name for name in chosen if name in (*_embeddings(program), *_heads(program))]
        sensitivities, offered = measure_sensitivities(program, chosen, context), []
        for given, kl, widths in options(program, sensitivities, tables):
            offered.append((cls(**given, screen_bits=0), kl, widths))
            for step in (cls(**given, screen_bits=bits) for bits in (3, 4) if given["table_bits"] >= _SCREENED_BITS):
                if screen := step._screen(program, chosen):
                    offered.append((step, kl + screen_kl(sensitivities.get((*_heads(program),), 0), screen), widths))
        most = max(limits.kl, min(kl for _, kl, _ in offered))
        return [
            Choice(step, kl, step._with_screen(program, chosen, shares.change(widths, step.group_size, True)))
            for step, kl, widths in offered
            if kl <= most
        ]

    def run(self, program: Program, context: Context) -> Record:
        before, halves = program.size, self._by_half(program)
        excluded = [name for step, half in halves for name in step._chosen(half)[1]]
        widths = [width for step, half in halves for width in step._quantize(half, context).values()]
        return {
            "quantized": len(widths),
            "by_width": {str(width): n for width, n in sorted(Counter(widths).items())},
            "two_stage_head": any(node.target is ops.two_stage_linear for node in heads(program)),
            "excluded": list(excluded),
            "bytes_before": before,
            "bytes_after": program.size,
        }

    def _by_half(self, program: Program) -> list[tuple["Quantize", Program]]:
        """An encoder goes first, so that its decoder makes up for its errors. It rounds a mean width up."""
        if not (encoder := program.encoder):
            return [(self, program)]
        own = tuple(pattern for pattern in self.exclude if _matches(encoder, pattern))
        rest = tuple(pattern for pattern in self.exclude if pattern not in own or _matches(program, pattern))
        bits = min(width for width in self.widths or PLANES if width >= self.bits)
        first = self.model_copy(update={"exclude": own, "bits": bits, "busy_bits": None})
        return [(first, encoder), (self.model_copy(update={"exclude": rest}), program)]

    def _quantize(self, program: Program, context: Context) -> dict[str, int]:
        """Returns the width of each weight."""
        chosen = self._chosen(program)[0]
        bits = self._widths(program, chosen, lambda names: measure_sensitivities(program, names, context))
        if self.busy_bits:
            busy = self._split_experts(program, chosen, context)
            chosen = self._chosen(program)[0]
            bits = {name: bits.get(name) or bits[name.rpartition(".")[0]] for name in chosen}
            bits |= {name: max(bits[name], self.busy_bits) for name in busy}
        sheets = [weights_of(group) for group in linear_groups(program.main)]
        sheets = [x for x in sheets if x[0] in chosen and isinstance(program.weights[x[0]].layout, InputMajor)]
        if self.method == "gptq":
            quantize_calibrated(program, bits, self.group_size, context, self._screen(program, chosen))
        # After gptq, that leaves an embedding of its own: a lookup has no inputs to calibrate on.
        left = {name: weight for name in chosen if isinstance(weight := program.weights[name], FloatWeight)}
        for name in context.progress.track(left, "Rounding") if left else ():
            program.weights[name] = spilled(round_to_nearest(left[name], bits[name], self.group_size))
        for names in sheets:
            program.weights |= input_major({name: program.weights[name] for name in names})
        for name, weight in program.weights.items():
            if isinstance(weight, QuantizedWeight) and not weight.scales.isfinite().all():
                raise NumericalError(f"The weight {name} is NaN or too large for float16 scales. Exclude it.")
        for node in program.nodes(ops.attention, ops.cross_attention):
            node.update_kwarg("cache", "float16")
        program.prune()
        return bits

    def _screen(self, program: Program, chosen: list[str]) -> IntegerEncoding | None:
        """None unless the head can be two-stage."""
        if program.is_encoder:
            return None
        given = attributes(head(program.main))
        is_large = program.weights[given["weight"]].shape[0] >= _LEAST_SCREENED
        suits = is_large and not given.get("bias") and given["weight"] in chosen
        return IntegerEncoding(int(self.screen_bits), _SCREEN_GROUP) if self.screen_bits and suits else None

    def _with_screen(self, program: Program, chosen: list[str], change: Change) -> Change:
        if (screen := self._screen(program, chosen)) is None:
            return change
        table = (
            count(program, *_heads(program)) * IntegerEncoding(int(self.table_bits), self.group_size).bytes_per_weight
        )
        return replace(change, formats={**change.formats, "head": {screen: 1}}, added_bytes=round(table))

    def _split_experts(self, program: Program, chosen: list[str], context: Context) -> list[str]:
        measured = expert_importances(program, Study(program, context))
        importances = dict(zip(mixtures(program.main), measured, strict=True))
        names = []
        for mixture in _splittable(program, chosen):
            busy = importances[mixture].topk(ceil(_BUSY_SHARE * mixture.experts)).indices.sort().values
            names += split_busy(program, mixture, busy.tolist())
        program.prune()
        return names

    def _widths(
        self, program: Program, chosen: list[str], sensitivities: Callable[[list[str]], Sensitivities]
    ) -> dict[str, int]:
        tables = {*_embeddings(program), *_heads(program)}
        allowed = self.widths or (*PLANES,)
        linears = {name: max(x for x in allowed if x <= self.bits) for name in chosen if name not in tables}
        if self.bits not in PLANES:
            own = {names: each for names, each in sensitivities(chosen).items() if names[0] in linears}
            linears |= spend(program, own, self.bits, allowed)
        return {name: linears.get(name) or int(self.table_bits) for name in chosen}

    def _chosen(self, program: Program) -> tuple[list[str], list[str]]:
        """The weights to quantize, and those that stay float. Linears that read one value stay float together."""
        linears, names, named = _linears(program), _float_matrices(program), set()
        groups = [*([table] for table in _embeddings(program)), *linears]
        for pattern in self.exclude:
            if not (matches := _matches(program, pattern)):
                parts = {part for name in names for part in name.split(".") if not part.isdigit()}
                raise unknown("weight", pattern, [*parts, *_roles(program)], " to exclude")
            named.update(matches)
        excluded = {name for group in groups if named.intersection(group) for name in group}
        excluded |= {name for group in linears if _is_narrow(program, group) for name in group}
        excluded |= {*weights_of(list(routers(program.main)))}  # A rounded one would send tokens to other experts.
        stacks = map(attributes, program.nodes(ops.expert_linear))
        excluded |= {x["weight"] for x in stacks if not fills_tiles(program.weights[x["weight"]], x["experts"])}
        return [name for name in names if name not in excluded], [name for name in names if name in excluded]


def _linears(program: Program) -> list[list[str]]:
    return [weights_of(group) for graph in program.graphs.values() for group in matrix_groups(graph)]


def _float_matrices(program: Program) -> list[str]:
    used = dict.fromkeys([*_embeddings(program), *(name for group in _linears(program) for name in group)])
    return [name for name in used if isinstance(program.weights[name], FloatWeight)]


def _roles(program: Program) -> dict[str, list[str]]:
    return {"embedding": _embeddings(program), "head": _heads(program), "lm_head": _heads(program)}


def _matches(program: Program, pattern: str) -> list[str]:
    by_name = [name for name in _float_matrices(program) if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
    return _roles(program).get(pattern) or by_name


def _is_narrow(program: Program, group: list[str]) -> bool:
    return all(min(program.weights[name].shape) < _SHORTEST_SIDE for name in group)


def _splittable(program: Program, chosen: list[str]) -> list[Mixture]:
    return [x for x in mixtures(program.main) if x.experts > 1 and {*weights_of([*x.stacks])}.issubset(chosen)]


def _embeddings(program: Program) -> list[str]:
    return [attributes(lookup)["table"] for lookup in graph_input(program.main, "ids").users]


def _heads(program: Program) -> list[str]:
    return weights_of(heads(program))
