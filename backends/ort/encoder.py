"""Runs an encoder's ONNX Runtime build. Only texts of one length share a run, so none is padded."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from infopt.runtime.encoding.executor import EncoderExecutor, Text
from infopt.runtime.executor import Floats

from .plan import ENCODER, ENCODER_INPUTS
from .session import Runtime


class OrtEncoder(EncoderExecutor):
    def __init__(self, folder: Path, threads: int) -> None:
        self._runtime = Runtime(folder / ENCODER, threads)

    def _run(self, texts: Sequence[Text]) -> Floats:
        return np.concatenate(
            [self._of_one_length([*each]) for _, each in itertools.groupby(texts, lambda x: len(x.ids))]
        )

    def _of_one_length(self, texts: list[Text]) -> Floats:
        ids, session = np.array([text.ids for text in texts], np.int64), self._runtime.session()
        given = {
            "attention_mask": np.ones_like(ids),
            ENCODER_INPUTS["ids"]: ids,
            ENCODER_INPUTS["token_types"]: [text.token_types for text in texts],
            ENCODER_INPUTS["pooled"]: [np.arange(len(text.ids)) >= text.unpooled for text in texts],
        }
        inputs = {name: np.asarray(value, np.int64) for name, value in given.items()}
        inputs[ENCODER_INPUTS["frames"]] = np.array([text.frames for text in texts])
        (result,) = session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})
        return result.reshape(-1, result.shape[-1])
