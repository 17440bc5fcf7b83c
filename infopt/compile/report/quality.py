"""The quick measurement of KL divergence that every lossy compile makes, and the warning when it is large."""

import logging
from collections.abc import Sequence

from infopt.artifact.manifest import PassReport
from infopt.artifact.text_files import TextFiles
from infopt.calibration.data import bundled_lines
from infopt.calibration.divergence import Reference
from infopt.calibration.encoder_decoders import outputs
from infopt.calibration.stream import Sequences, Stream
from infopt.compile.pipeline.base import Stage
from infopt.errors import NumericalError
from infopt.ir import Program
from infopt.ir.analysis import signature
from infopt.measure.evaluator import ReferenceLogits
from infopt.runtime.decoding.text import Tokenizer
from infopt.runtime.model import Model
from infopt.support.progress import Progress
from infopt.support.units import nats

_log = logging.getLogger("infopt")

LARGE_KL = 0.15
"""The budget of `fast`, the loosest preset."""
COMPILED_KL = "compiled_kl"
"""The key under which a compilation's last pass records the figure, so that the manifest keeps it."""
_MOST_TOKENS, _SAMPLED_TOKENS = 160, 64
"""Of each passage, and of each text that stands in for one."""


def is_lossy(passes: Sequence[PassReport]) -> bool:
    return any(Stage[each.stage] < Stage.DRAFTING for each in passes)


def compiled_kl(original: Program, model: Model, text: TextFiles) -> tuple[float, float] | None:
    """With its standard error. A model that cannot read the passages is scored on text that it samples."""
    if original.task == "transcribe":  # No speech is bundled.
        return None
    try:
        passages = _passages(original.halves[0], text)
        passages = outputs(model, passages or [[0]], seed=0) if original.encoder else passages or _sampled(model)
        return ReferenceLogits(original, passages, Progress()).divergence(model)
    except NumericalError as fault:
        _log.warning("The compiled model failed on plain text, so its KL divergence is unknown. %s", fault)
        return None


def graph_kl(original: Program, program: Program, text: TextFiles) -> float:
    """For a build that cannot run here. It leaves out the backend's own rounding of activations and of the cache."""
    sizes = signature(original)
    ids = [token % sizes.vocabulary for token in range(min(_SAMPLED_TOKENS, sizes.max_context))]
    passages = _passages(original, text) or [ids]
    return Reference(original, passages).divergence(Stream(program, passages))


def warn_if_large(kl: float, earlier: Sequence[PassReport], passes: Sequence[PassReport]) -> None:
    """`kl` is from an artifact that had been through the `earlier` passes, whose own figure adds to it."""
    total = kl + sum(own for each in earlier if isinstance(own := each.record.get(COMPILED_KL), float))
    if total > LARGE_KL:
        _log.warning(
            "The compiled model is at a KL divergence of about %s from its source. Past %s, answers get visibly worse "
            "and tool calls may break. %s, or let --passes auto:max-kl=0.05 choose.",
            *(nats(total), LARGE_KL, _remedy([*earlier, *passes])),
        )


def _remedy(passes: Sequence[PassReport]) -> str:
    stages = {Stage[each.stage] for each in passes}
    if Stage.STRUCTURE in stages:
        return "Remove less" if Stage.RECOVERY in stages else "Remove less, add distill"
    if any(each.options.get("method") == "rtn" and each.options.get("bits") != 8 for each in passes):
        return "Use quantize's method=gptq or more bits"
    return "Use more bits" if stages.isdisjoint({Stage.SPARSIFY, Stage.CACHE}) else "Compress less"


def _passages(program: Program, text: TextFiles) -> Sequences:
    if not text.tokenizer:
        return []
    tokenizer, sizes = Tokenizer(text), signature(program)
    encoded = (tokenizer.encode(line) for line in bundled_lines(__package__, "passages.txt"))
    return [ids[: min(_MOST_TOKENS, sizes.max_context)] for ids in encoded if ids and max(ids) < sizes.vocabulary]


def _sampled(model: Model) -> Sequences:
    sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}
    samples = model.generate_batch(
        [[0]], min(_SAMPLED_TOKENS, model.max_context) - 1, n=4, seed=0, speculate=False, num_beams=1, **sampling
    )
    return [[0, *each.token_ids] for each in samples]
