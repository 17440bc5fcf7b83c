"""The bodies and replies of /v1/embeddings, in OpenAI's shape, and of /v1/rerank, in that of Cohere and Jina."""

import base64
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from infopt.ir.signature import Task
from infopt.runtime.encoding.encoder import Encoder
from infopt.runtime.encoding.executor import Text
from infopt.runtime.encoding.inputs import Input
from infopt.runtime.executor import Floats
from infopt.serve.api.protocol import ApiError, Body, Items, Json, Part

MAX_TEXTS = 2048


class EncoderBody(Body):
    task: ClassVar[Task]
    stream: Literal[False] = False

    def texts(self, encoder: Encoder) -> list[Text]:
        raise NotImplementedError

    def reply(self, results: Floats) -> Json:
        raise NotImplementedError


def _require_few(count: int, param: str) -> None:
    if count > MAX_TEXTS:
        raise ApiError(400, f"There are {count:,} texts, and the limit is {MAX_TEXTS:,}.", "invalid_value", param)


class EmbeddingsBody(EncoderBody):
    task = "embed"

    input: str | Items[str] | Items[int] | Items[Items[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1)
    prompt_name: str | None = None

    def texts(self, encoder: Encoder) -> list[Text]:
        if (self.dimensions or 0) > encoder.width:
            raise ApiError(400, f"This model has only {encoder.width} dimensions.", "invalid_value", "dimensions")
        is_one = isinstance(self.input, str) or any(isinstance(each, int) for each in self.input[:1])
        given: list[Input] = [self.input] if is_one else self.input  # type: ignore[assignment, list-item]
        _require_few(len(given), "input")
        return encoder.inputs.texts(given, encoder.inputs.prompt(self.prompt_name))

    def reply(self, results: Floats) -> Json:
        """A shortened embedding keeps its length, so that one of unit length still has it."""
        if self.dimensions:
            whole, kept = (np.linalg.norm(x, axis=1, keepdims=True) for x in (results, results[:, : self.dimensions]))
            results = results[:, : self.dimensions] * (whole / np.maximum(kept, 1e-12))
        is_packed = self.encoding_format == "base64"
        rows = (
            base64.b64encode(row.astype("<f4").tobytes()).decode() if is_packed else row.tolist() for row in results
        )
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return {"object": "list", "data": data}


class _Document(Part, frozen=True):
    text: str


class RerankBody(EncoderBody):
    task = "rerank"

    query: str
    documents: Items[str | _Document]
    top_n: int | None = Field(default=None, ge=1)
    return_documents: bool = True

    @property
    def _strings(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def texts(self, encoder: Encoder) -> list[Text]:
        if encoder.width > 1:
            raise ApiError(400, f"This model gives {encoder.width} scores for a document, so it ranks in no one order.")
        _require_few(len(self.documents), "documents")
        return encoder.inputs.pairs(self.query, self._strings)

    def reply(self, results: Floats) -> Json:
        strings, scores = self._strings, results[:, 0].tolist()
        return {
            "results": [
                {"index": index, "relevance_score": scores[index]}
                | ({"document": {"text": strings[index]}} if self.return_documents else {})
                for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n]
            ]
        }


ENCODER_ROUTES: dict[str, type[EncoderBody]] = {"/v1/embeddings": EmbeddingsBody, "/v1/rerank": RerankBody}
