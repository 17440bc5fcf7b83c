"""Rewrites an exported graph over the IR's ops, working back from the logits so that dead code is never seen."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from infopt.capture.arithmetic import Arithmetic, Operand
from infopt.capture.attention import AttentionWriter
from infopt.capture.cross_attention import CrossAttentionWriter
from infopt.capture.export import TOKENS
from infopt.capture.float_model import FloatModel
from infopt.capture.lookups import Lookups
from infopt.capture.patterns import CausalConv, match_activation, match_causal_conv, match_norm
from infopt.capture.rotary import probe_positions, turned, with_rotary
from infopt.capture.routing import RoutingWriter
from infopt.capture.scores import Scores, match_attention
from infopt.capture.terms import LAYOUT_OPS, NoCanonicalForm, Term, scalar, terms
from infopt.capture.views import View, Views, join, split, tokens_along, unmerged
from infopt.errors import UnsupportedModelError
from infopt.ir import MAIN, Program, WeightName, ops
from infopt.ir.analysis import calls
from infopt.ir.mixtures import mixtures
from infopt.ir.ops.spec import SPECS, Op
from infopt.ir.ports import new_graph
from infopt.ir.program import operands
from infopt.ir.provenance import Provenance

_MATRIX_OPS = {"linear", "addmm", "matmul", "bmm", "attention", "cross_attention", "expert_linear"}


@dataclass(frozen=True)
class Canonical:
    program: Program
    attentions: list[fx.Node]
    """One for each of the model's calls, in order."""
    follows_positions: bool
    """False if the model numbers its tokens by itself, so that it cannot be run on late positions alone."""
    static_weight: torch.Tensor | None
    """With cross-attention, the matrix with which the encoder must end."""


def canonicalize(exported: ExportedProgram, source: FloatModel) -> Canonical:
    program = Program({MAIN: new_graph()}, {}, source.max_context, task=source.task, frame_width=source.frame_width)
    rewriter = _Rewriter(program)
    if program.is_encoder:
        exported.graph.eliminate_dead_code()  # Such as a pooler whose result is not used.
    *body, output = terms(exported, TOKENS, source.encoded)
    for term in body:
        if term.op in _MATRIX_OPS and "ids" in term.sources and not _is_scores(term):
            rewriter.view(term)  # Going through these in order keeps the recursion shallow.
    logits = rewriter.node(output.first[-1])
    hidden = rewriter.node(output.first[-2]) if program.is_encoder else _before_head(logits, output.first[-1])
    program.main.output((hidden, logits))
    program.prune()
    for mixture in mixtures(program.main):
        mixture.hoist_router()
    if not any(ops.spec_of(node).mixes_tokens for node in calls(program.main)):
        raise UnsupportedModelError("Cannot compile this model: it has no attention layer and no recurrent one.")
    return Canonical(program, rewriter.attention.nodes, rewriter.follows_positions, rewriter.cross_attention.finish())


def _before_head(logits: fx.Node, term: Term) -> fx.Node:
    while logits.target in (ops.scale, ops.activation):
        logits = operands(logits)[0]
    if logits.target is not ops.linear:
        raise _refusal(term, "makes the logits, which must come from a linear head")
    return operands(logits)[0]


def _refusal(term: Term, fault: str) -> UnsupportedModelError:
    modules = list(term.node.meta.get("nn_module_stack", {}).values())
    place = f" in {modules[-1][0].removeprefix('model.')} ({modules[-1][1]})" if modules else ""
    return UnsupportedModelError(f"Cannot compile this model: the op {term.node.target}{place} {fault}.")


def _is_scores(term: Term) -> bool:
    """Whether it may be the first product of spelled-out attention, which is rewritten along with the second."""
    return term.op in ("matmul", "bmm") and term.shape[-2:] == (TOKENS, TOKENS)


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self.views = Views(program)
        self.math, self.attention, self.lookups = (
            Arithmetic(self.views),
            AttentionWriter(self.views),
            Lookups(self.views),
        )
        self.routing = RoutingWriter(self.views, self.math)
        self.cross_attention = CrossAttentionWriter(self.views, self.math)
        self._found: dict[Term, Any] = {}
        self._aten = {spec.aten: op for op, spec in SPECS.items() if spec.aten}

    @property
    def follows_positions(self) -> bool:
        return not self.lookups.counts_tokens

    def node(self, term: Term) -> fx.Node:
        return self.views.gather(split(self.value(term))[0])

    def view(self, term: Term) -> Any:
        """A view, or a list of them after a split. It may hold a rotation that has only been noted."""
        if term not in self._found:
            try:
                found = self._rewrite(term)
                is_computed = isinstance(found, torch.Tensor) and term.op not in LAYOUT_OPS
                self._found[term] = found.reshape(term.shape) if is_computed else found
            except NoCanonicalForm as fault:
                raise _refusal(term, str(fault)) from None
        return self._found[term]

    def value(self, term: Term) -> View:
        """A view that an op can compute on."""
        return with_rotary(self.views, unmerged(self.view(term)))

    def operand(self, argument: Any) -> Operand:
        if isinstance(argument, Term) and argument.is_positional:
            return self.lookups.of_positions(argument)
        return self.value(argument) if isinstance(argument, Term) and argument.sources else argument

    def _rewrite(self, term: Term) -> Any:
        if term.op == "embedding" and term.first.is_constant and (view := self.lookups.embedding(term)) is not None:
            return view
        if "ids" not in term.sources:
            return self.lookups.of_positions(term)
        if convolution := match_causal_conv(term):
            return self._causal_conv(convolution)
        if term.op in LAYOUT_OPS:
            return term.call(self.view)
        if norm := match_norm(term):
            return self._norm(norm.x, norm.kind, norm.eps)
        if activation := match_activation(term):
            return self.views.pointwise(ops.activation, self.value(activation[0]), kind=activation[1])
        if (view := self._rotation(term)) is not None:
            return view
        if spelled_out := match_attention(term):
            return self._spelled_out(*spelled_out)
        if (view := self._routing(term)) is not None:
            return view
        match term:
            case Term("linear", x, weight, bias) if weight.is_constant:
                return self._linear(self.value(x), self._noted(weight, self._weight(weight)), bias)
            case Term("addmm", bias, x, weight) | Term("matmul", x, weight, bias) if _is_matrix(weight):
                return self._linear(self.value(x), self._transposed(weight), bias)
            case Term("mm", x, weight) if _is_matrix(weight):
                return self._linear(self.value(x), self._transposed(weight), None)
            case Term("matmul", weight, x) if _is_matrix(weight):
                return self._linear(self.value(x).mT, self._weight(weight), None).mT
            case Term("matmul", x, y) if "ids" in x.sources & y.sources:
                return self.math.matmul(self.value(x), self.value(y))
            case Term("layer_norm", x, [_]):
                weight, bias, eps = term.argument(2, "weight"), term.argument(3, "bias"), term.argument(4, "eps", 1e-5)
                return self._norm(x, "layer", eps, weight, bias)
            case Term("rms_norm", x, [_], weight):
                return self._norm(x, "rms", term.argument(3, "eps") or torch.finfo().eps, weight)
            case Term("attention"):
                *inputs, scale, softcap, sinks = term.args
                given = {"scale": scale, "softcap": softcap or None} | ({"sinks": self._weight(sinks)} if sinks else {})
                query, key, value = (self.view(x)[0] for x in inputs)
                return self.attention.write(query, key, value, **given).transpose(0, 1)[None]
            case Term("cross_attention", query, key, value):
                return self.cross_attention.write(self.value(query)[0], key, value, term.args[3])
            case Term("placeholder") if "frames" in term.sources:
                return join(self.views.columns(self.views.input("frames", term.shape[-1])), tokens_along(-2))
            case Term("linear_attention", query, _, value):
                nodes = (self.views.gather(split(self.value(x))[0]) for x in term.args if x is not None)
                sizes = {"heads": value.shape[2], "key_heads": query.shape[2]}
                mixed = self.views.emit(ops.linear_attention, self.views.positions, *nodes, **sizes)
                return join(self.views.columns(mixed), tokens_along(-2))
            case Term("pool", x, kind, pools_prompt):
                pooled = [] if pools_prompt else [self.views.input("pooled", 1)]
                node = self.views.emit(ops.pool, self.node(x), self.views.positions, *pooled, kind=kind)
                return join(self.views.columns(node), tokens_along(-2))
            case Term("index", x, indexes) if all(each and "ids" not in each.sources for each in indexes):
                return self.view(x)[tuple(each.value() for each in indexes)]
            case Term("sum" | "mean" | "var" | "std" | "logsumexp", x, [int(axis)]):
                return self._reduction(term, axis % len(x.shape) - len(x.shape))
        return self._pointwise(term)

    def _routing(self, term: Term) -> Any:
        routing, value = self.routing, self.value
        match term:
            case Term("topk", x, k) if _is_last(x, term.argument(2, "dim", -1)) and term.argument(3, "largest", True):
                return routing.top_k(value(x), k)
            case Term("max", x, int(axis)) if _is_last(x, axis):
                return [each if term.argument(2, "keepdim") else each[..., 0] for each in routing.top_k(value(x), 1)]
            case Term("softmax" | "_softmax", x, axis) if _is_last(x, axis):
                return self.views.along_rows(ops.composites.softmax, value(x), size=x.shape[-1])
            case Term("gather", x, axis, places) if _is_last(x, axis):
                return routing.take(value(x), value(places))
            case Term("scatter", x, axis, places) if _is_last(x, axis) and isinstance(term.args[3], int | float):
                marks = routing.marks(value(places), x.shape[-1])
                return self.math.apply(ops.select, marks, term.args[3], self.operand(x))
            case Term("masked_fill", x, mask, fill):
                return self.math.apply(ops.select, self._truth(mask), self.operand(fill), self.operand(x))
            case Term("index", table, [Term() as choices]) if table.is_constant:
                return routing.rows(table, value(choices))
            case Term("expert_linear", x, choices, stack) if stack.is_constant:
                return routing.expert_linear(value(x), value(choices), stack)
            case Term("mix", x, shares):
                return routing.mix(value(x), value(shares))
        return None

    def _truth(self, mask: Term) -> View:
        """Positive where the mask is set."""
        match mask:
            case Term("bitwise_not" | "logical_not", x):
                return self.math.apply(ops.select, self._truth(x), 0.0, 1.0)
            case Term("to" | "_to_copy", x) if "ids" in x.sources:
                return self.math.apply(ops.composites.absolute, self.value(x))
        raise NoCanonicalForm("has a mask that is not supported")

    def _causal_conv(self, found: CausalConv) -> View:
        views, columns = self.views, split(self.value(found.x))[0]
        taps = views.store(found.name, found.taps)
        mixed = views.emit(ops.causal_conv, views.positions, views.gather(columns), weight=taps)
        result = join(views.columns(mixed), tokens_along(-2))
        return (self.math.add(result, found.bias) if found.bias else result).T[None]

    def _pointwise(self, term: Term) -> View:
        math, views, operand = self.math, self.views, self.operand
        if term.kwargs.keys() - {"approximate"}:
            raise NoCanonicalForm("is not supported")
        match term:
            case Term("silu" | "relu" | "tanh" as kind, x):
                return views.pointwise(ops.activation, self.value(x), kind=kind)
            case Term("gelu", x):
                kind = "gelu_tanh" if term.kwargs.get("approximate") == "tanh" else "gelu"
                return views.pointwise(ops.activation, self.value(x), kind=kind)
            case Term("add" | "sub" | "mul" | "div" as op, x, y, None):
                return getattr(math, op)(operand(x), operand(y))
            case Term("multiply", x, y):
                return math.mul(operand(x), operand(y))
            case Term("rsub", x, y, None):
                return math.sub(operand(y), operand(x))
            case Term("square" | "pow" as op, Term() as x, exponent):
                return math.power(self.value(x), 2 if op == "square" else scalar(exponent))
            case Term("relu6", x):
                return views.pointwise(ops.clamp, self.value(x), low=0.0, high=6.0)
            case Term("max" | "maximum" | "clamp_min", x, y) if isinstance(y, Term) or term.op != "max":
                return math.apply(ops.composites.maximum, operand(x), operand(y))
            case Term("min" | "minimum" | "clamp_max", x, y) if isinstance(y, Term) or term.op != "min":
                return math.apply(ops.composites.minimum, operand(x), operand(y))
            case Term("where", Term("gt" | "lt" | "ge" | "le" as test, left, right), x, y):
                left, right = (left, right) if test in ("gt", "le") else (right, left)
                x, y = (x, y) if test in ("gt", "lt") else (y, x)
                return math.apply(ops.select, math.sub(operand(left), operand(right)), operand(x), operand(y))
            case Term(name, x) if name in self._aten:
                return views.pointwise(self._aten[name], self.value(x), **_attributes(self._aten[name], term.args[1:]))
        raise NoCanonicalForm("is not supported")

    def _reduction(self, term: Term, axis: int) -> View:
        x = self.value(term.first)
        if term.op == "logsumexp":
            greatest = self.routing.top_k(x.movedim(axis, -1), 1)[0].movedim(-1, axis)
            total = self.math.sum(self.math.apply(ops.exp, self.math.sub(x, greatest)), axis)
            return self.math.add(self.math.apply(ops.log, total), greatest)
        if term.op in ("sum", "mean"):
            return getattr(self.math, term.op)(x, axis)
        correction = term.kwargs.get("correction", term.argument(2, "unbiased", True))
        variance = self.math.variance(x, axis, int(correction))
        return variance if term.op == "var" else self.math.power(variance, 0.5)

    def _linear(self, view: View, weight: WeightName, bias: Term | None) -> View:
        given = {"weight": weight, "bias": bias and self._weight(bias)}
        if split(view)[0].numel() != view.shape[-1]:
            raise NoCanonicalForm("takes several rows for each token")
        return self.views.along_rows(ops.linear, view, **given)

    def _norm(self, x: Term, kind: str, eps: float, weight: Term | None = None, bias: Term | None = None) -> View:
        gain, shift = (vector and self._weight(vector) for vector in (weight, bias))
        return self.views.along_rows(
            ops.norm, self.value(x), kind=kind, size=x.shape[-1], eps=eps, weight=gain, bias=shift
        )

    def _rotation(self, term: Term) -> View | None:
        positions = probe_positions(self.views.program.max_context)
        match term:
            case Term("add" | "sub" as op, Term("mul") as first, Term("mul") as second):
                pairs = [sorted(each.args, key=_is_positional) for each in (first, second)]
                if not all(_is_positional(wave) and isinstance(x, Term) and "ids" in x.sources for x, wave in pairs):
                    return None
                (x, cos), (y, sin) = ((self._signed(x), wave.value_at(positions)) for x, wave in pairs)
                products, waves = [(x, cos), (y, sin if op == "add" else -sin)], [wave for _, wave in pairs]
            case Term("view_as_real", Term("mul", Term("view_as_complex", x), wave)) if _is_positional(wave):
                factors, pairs_of_columns = wave.value_at(positions)[..., None], self.view(x)
                sines = factors.imag * torch.tensor([-1, 1])
                products, waves = [(pairs_of_columns, factors.real), (pairs_of_columns.flip(-1), sines)], [wave]
            case _:
                return None
        self.lookups.counts_tokens |= any("count" in wave.sources for wave in waves)
        return turned(self.views, products)

    def _signed(self, term: Term) -> Any:
        """A view that is negative where its numbers are negated."""
        if term.op == "neg":
            return -self._signed(term.first)
        return term.call(self._signed) if term.op in LAYOUT_OPS and "ids" in term.sources else self.view(term)

    def _spelled_out(self, scores: Scores, values: Term) -> View:
        views = self.view(scores.query), self.view(scores.key).mT, self.view(values)
        query, key, value = (view.reshape(-1, *view.shape[-2:]) for view in views)
        if self.views.program.is_encoder:  # Its bias is read along with its mask.
            return self.attention.write(query, key, value, scale=scores.scale)
        if scores.seen() is None:
            raise NoCanonicalForm("is attention whose scores have a bias other than ALiBi's")
        slopes = {"slopes": tuple(scores.slopes.tolist())} if scores.slopes.any() else {}
        return self.attention.write(query, key, value, scale=scores.scale, **slopes)

    def _transposed(self, matrix: Term) -> WeightName:
        name = self.views.store(matrix.parameter, matrix.value().T)
        return self._noted(matrix.first if matrix.is_transposition else matrix, name)

    def _noted(self, matrix: Term, name: WeightName) -> WeightName:
        """Records the provenance of a linear's weight that is a parameter, and not computed from one."""
        program = self.views.program
        if matrix.op == "placeholder" and matrix.parameter:
            program.provenance[name] = Provenance(matrix.parameter, program.weights[name].shape[0])
        return name

    def _weight(self, constant: Term) -> WeightName:
        if not constant.is_constant:
            raise NoCanonicalForm("has a weight that depends on the input")
        return self.views.store_integers(constant) or self.views.store(constant.parameter, constant.value())


def _is_positional(argument: Any) -> bool:
    return isinstance(argument, Term) and argument.is_positional


def _is_last(x: Term, axis: int) -> bool:
    return axis in (-1, len(x.shape) - 1)


def _is_matrix(term: Term) -> bool:
    return term.is_constant and len(term.shape) == 2


def _attributes(op: Op, arguments: tuple[Any, ...]) -> dict[str, float | None]:
    names = [name for name, each in inspect.signature(op).parameters.items() if each.kind is each.KEYWORD_ONLY]
    if len(arguments) > len(names) or any(x is not None and scalar(x) is None for x in arguments):
        raise NoCanonicalForm("is not supported with these arguments")
    return dict(zip(names, map(scalar, arguments), strict=False))
