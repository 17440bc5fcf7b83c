"""Adds LoRA adapters to an artifact's program, beside its weights, so that each request may choose one."""

import logging
import os
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, fx

from infopt.artifact.folder import PROVENANCE, Artifact
from infopt.capture.sources.adapters import Adapter
from infopt.capture.sources.lora import Factors, lora_factors, must_merge
from infopt.compile.pipeline.base import Stage
from infopt.errors import NumericalError, UsageError
from infopt.ir import FloatWeight, Program, QuantizedWeight, Weight, ops
from infopt.ir.decomposition import DERIVED
from infopt.ir.ports import graph_input
from infopt.ir.program import attributes, operands
from infopt.ir.provenance import Provenance
from infopt.ir.weights.packing import BLOCK
from infopt.ir.weights.rounding import round_to_nearest
from infopt.ir.weights.spilling import spilled
from infopt.runtime.backend import Backend
from infopt.runtime.builds import Build, rewritten_build
from infopt.support.files import PathLike
from infopt.support.hashing import content_key

_log = logging.getLogger("infopt")


def adapted_build(artifact: Artifact, backend: Backend, sources: Iterable[PathLike], rebuild: bool) -> Build:
    """The adapters are numbered from 1, in order."""
    _require_adaptable(artifact)
    adapters = [Adapter.find(os.fspath(source)) for source in sources]
    for adapter in adapters:
        adapter.warn_if_another_base(artifact.manifest.source.name)
    if merged := artifact.manifest.source.adapter:
        if any(adapter.name == merged for adapter in adapters):
            raise UsageError(f"The adapter {merged} is already merged into {artifact.folder}, so it would count twice.")
        _log.warning("The adapter %s is merged into this artifact, so the others are added on top of it.", merged)
    key = content_key(adapter.digest for adapter in adapters)
    rewrite = partial(add_adapters, adapters=adapters, has_kernel=ops.low_rank.__name__ in backend.native_ops)
    return rewritten_build(artifact, backend, key, rewrite, rebuild)


def add_adapters(program: Program, adapters: Sequence[Adapter], has_kernel: bool) -> None:
    """If the backend `has_kernel` for `low_rank`, a quantized linear's factors are rounded to 8 bits."""
    linears = program.main.find_nodes(op="call_function", target=ops.linear)
    provenance = program.provenance or _by_name(program)
    known = {node: made for node in linears if (made := provenance.get(attributes(node)["weight"]))}
    factors = [_fitting_factors(adapter, program, known) for adapter in adapters]
    for node, made in known.items():
        own = [each.get(made.parameter) for each in factors]
        if any(own):
            downs, ups = zip(*(made.of_factors(each.down, each.up) for each in own if each), strict=True)
            ranks = tuple(len(each.down) if each else 0 for each in own)
            as_integers = has_kernel and isinstance(program.resolve(node)["weight"], QuantizedWeight)
            _add_update(program, node, _stored_factors(torch.cat(downs), torch.cat(ups, 1).T, as_integers), ranks)


def _require_adaptable(artifact: Artifact) -> None:
    manifest = artifact.manifest
    if removals := [each.name for each in manifest.report.passes if Stage[each.stage] <= Stage.RECOVERY]:
        raise UsageError(
            f"{artifact.folder} takes no adapters, since '{removals[0]}' has changed the model that they were trained "
            "on. Merge one before that pass, with `infopt compile MODEL --adapter`."
        )
    is_calibrated = any(each.options.get("method") == "gptq" for each in manifest.report.passes)
    if PROVENANCE not in manifest.files and (is_calibrated or manifest.format_version > 1):
        raise UsageError(
            f"{artifact.folder} takes no adapters. It comes from an older infopt, which did not record the changes "
            "to its weights, so an adapter could give wrong answers. Compile it again from its source."
        )


def _by_name(program: Program) -> dict[str, Provenance]:
    """Format 1 has no record. Without calibration, a weight that has a parameter's name is that parameter."""
    return {name: Provenance(name, weight.shape[0]) for name, weight in program.weights.items()}


def _fitting_factors(adapter: Adapter, program: Program, known: dict[fx.Node, Provenance]) -> dict[str, Factors]:
    factors, covered = lora_factors(adapter), dict[str, Tensor]()
    for node, made in known.items():
        if own := factors.get(made.parameter):
            theirs, ours = (len(own.up), own.down.shape[1]), (made.outputs, program.resolve(node)["weight"].shape[1])
            if theirs != ours:
                raise adapter.misfit(f"its {made.parameter} has the shape {theirs}, and the model's has {ours}")
            rows = covered.setdefault(made.parameter, torch.zeros(made.outputs, dtype=torch.bool))
            rows[slice(None) if made.rows is None else made.rows] = True
    for name in factors:
        if name not in covered or not covered[name].all():
            cause = "which the artifact lacks, or has as a tied table, an expert or the like"
            raise must_merge(adapter, f"it changes {name}, {cause}")
    return factors


def _stored_factors(down: Tensor, up: Tensor, as_integers: bool) -> dict[str, Weight]:
    """Both have a row for each rank. Reading them bounds a step's speed, so fewer bytes are quicker."""
    down_size, up_size = (each.abs().amax(1, keepdim=True).clamp(min=1e-12) for each in (down, up))
    balance = (up_size / down_size).sqrt()  # With the two of equal size, float16 has the range for both.
    down, up = (down * balance).half(), (up / balance).half().contiguous()
    if not (down.isfinite().all() and up.isfinite().all()):
        raise NumericalError("An adapter's weights are NaN or too large for float16.")
    if as_integers:
        sides = {"down": down, "up": up}
        return {side: spilled(round_to_nearest(FloatWeight(x), 8, BLOCK).in_byte_rows()) for side, x in sides.items()}
    return {"down": spilled(FloatWeight(down)), "up": spilled(FloatWeight(up[None]))}


def _add_update(program: Program, linear: fx.Node, factors: dict[str, Weight], ranks: tuple[int, ...]) -> None:
    names = {side: program.store(f"{DERIVED}{linear.name}.{side}", each) for side, each in factors.items()}
    graph, readers = linear.graph, list(linear.users)
    inputs = (linear, operands(linear)[0], graph_input(graph, "adapter"))
    with graph.inserting_after(linear):
        updated = graph.call_function(ops.low_rank, inputs, {**names, "ranks": ranks})
    for reader in readers:
        reader.replace_input_with(linear, updated)
