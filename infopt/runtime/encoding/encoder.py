"""An encoder's counterpart of the engine."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from infopt.artifact.folder import Artifact
from infopt.errors import UsageError
from infopt.ir.signature import MAIN, Task
from infopt.runtime.builds import Build
from infopt.runtime.encoding.executor import EncoderExecutor, Text, steps
from infopt.runtime.encoding.inputs import EncoderInputs, Input, listed
from infopt.runtime.executor import Floats
from infopt.runtime.locks import Lock

_TOKENIZED_TOGETHER = 1024
_USES = {
    "generate": "generates text. Use `generate`, or `infopt run`",
    "transcribe": "transcribes speech. Use `transcribe`, or `infopt transcribe`",
    "embed": "makes embeddings. Use `embed`, or `infopt embed`",
    "rerank": "scores documents for a query. Use `rerank`, or `infopt rerank`",
}


def wrong_task(task: Task, asked: Task) -> UsageError:
    return UsageError(f"This model does not {asked}: it {_USES[task]}.")


class Encoder:
    """Any thread may call any method. They take turns, a step at a time."""

    def __init__(self, artifact: Artifact, build: Build, executor: EncoderExecutor) -> None:
        self.artifact, self.build, self._executor, self._lock = artifact, build, executor, Lock()
        signature = artifact.manifest.signature
        self.task, self.width = signature.task, signature.graphs[MAIN].logits
        self.inputs = EncoderInputs(artifact.text_files, signature)

    def embed(self, texts: Iterable[Input], prompt: str) -> Floats:
        given, cut = listed(texts, "The texts"), 0
        results = np.empty((len(given), self.width), np.float32)
        for start in range(0, len(given), _TOKENIZED_TOGETHER):
            some = self.inputs.texts(given[start : start + _TOKENIZED_TOGETHER], prompt)
            results[start : start + len(some)], cut = self.run(some), cut + sum(text.was_cut for text in some)
        self.inputs.warn_of_cuts(cut, len(given))
        return results

    def rerank(self, query: str, documents: Iterable[str]) -> Floats:
        pairs = self.inputs.pairs(query, listed(documents, "The documents"))
        self.inputs.warn_of_cuts(sum(pair.was_cut for pair in pairs), len(pairs))
        scores = self.run(pairs)
        return scores[:, 0] if self.width == 1 else scores

    def run(self, texts: Sequence[Text]) -> Floats:
        """A row for each of the texts, which come from `inputs`."""
        results = np.empty((len(texts), self.width), np.float32)
        for group in steps(texts):
            results[group] = self._lock.run(partial(self._step, [texts[index] for index in group]))
        return results

    def _step(self, texts: Sequence[Text]) -> Floats:
        return self._executor.step(texts).copy()
