"""Runs an encoder's TVM build on texts that are laid end to end."""

from collections.abc import Sequence

import numpy as np

from infopt.ir.signature import MAIN, Signature
from infopt.runtime.encoding.executor import EncoderExecutor, Text
from infopt.runtime.executor import Floats

from .machine import Machine, for_vm


class TvmEncoder(EncoderExecutor):
    def __init__(self, machine: Machine, signature: Signature) -> None:
        self._machine, self._width, self._no_caches = machine, signature.graphs[MAIN].logits, for_vm([])
        self._gives_all_rows, self._counting = signature.task == "encode", np.arange(signature.max_context)

    def _run(self, texts: Sequence[Text]) -> Floats:
        plan, arrays, stop = self._machine.plan, self._machine.arrays, 0
        for number, text in enumerate(texts):
            span = slice(stop, stop := stop + len(text.ids))
            positions = self._counting[: len(text.ids)]
            arrays[plan.io.ids][span, 0], arrays[plan.io.token_types][span, 0] = text.ids, text.token_types
            arrays[plan.io.positions][span, 0], arrays[plan.io.pooled][span, 0] = positions, positions >= text.unpooled
            if text.frames is not None:
                arrays[plan.io.frames][span, : text.frames.shape[1]] = text.frames
            arrays[plan.io.wanted][number : number + 2, 0] = span.start, span.stop
        self._machine.run(MAIN, self._no_caches, stop, len(texts), len(texts), 0)
        return arrays[plan.outputs[MAIN].logits][: stop if self._gives_all_rows else len(texts), : self._width]
