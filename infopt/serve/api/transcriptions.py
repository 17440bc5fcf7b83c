"""The uploads and replies of /v1/audio/transcriptions and /v1/audio/translations, in OpenAI's shape."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any, BinaryIO, ClassVar, Literal, Self

from pydantic import ConfigDict
from starlette.datastructures import FormData, Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response

from infopt.runtime.speech.transcript import Transcript
from infopt.runtime.speech.transcription import TranscriptionOptions
from infopt.serve.api.protocol import ApiError, Body, Json

MAX_UPLOAD_BYTES = 64 * 2**20
MAX_UPLOADS = 32
"""At once. Each is kept in a temporary file until it has been answered."""
_MOST_FIELDS = 32
SPEECH_ROUTES = {"/v1/audio/transcriptions": "transcribe", "/v1/audio/translations": "translate"}


class SpeechBody(Body):
    model_config = ConfigDict(strict=False)  # A form has only strings.
    no_op_values: ClassVar = {"timestamp_granularities[]": ["segment"], "chunking_strategy": ["auto"]}

    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    temperature: float = 0

    @classmethod
    def of(cls, form: FormData) -> Self:
        fields = [(name, value) for name, value in form.multi_items() if name != "file" and value != ""]
        for name, value in fields:  # A list comes as several fields of one name.
            cls.parse({name: value})
        if (body := cls.parse(dict(fields))).stream:
            raise ApiError(400, "A transcript is not streamed.", "unsupported_parameter", "stream")
        return body

    def options(self, task: Any) -> TranscriptionOptions:
        """For OpenAI, a temperature of 0 is one that may rise."""
        return TranscriptionOptions(
            language=self.language, task=task, prompt=self.prompt, temperature=self.temperature or None
        )

    def reply(self, transcript: Transcript, task: str) -> Response:
        if self.response_format not in ("json", "verbose_json"):
            return Response(transcript.formatted(self.response_format), media_type="text/plain")
        content: Json = {"text": transcript.text} | ({"warning": transcript.warning} if transcript.warning else {})
        if self.response_format == "verbose_json":
            segments = [{"id": number} | asdict(each) for number, each in enumerate(transcript.segments)]
            content = {"task": task} | asdict(transcript) | {"segments": segments}
        return Response(json.dumps(content), media_type="application/json")


@asynccontextmanager
async def upload(headers: Headers, chunks: AsyncGenerator[bytes, None]) -> AsyncIterator[tuple[SpeechBody, BinaryIO]]:
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "Send the audio as multipart/form-data, in a field called 'file'.")
    try:
        form = await MultiPartParser(headers, chunks, max_files=1, max_fields=_MOST_FIELDS).parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(400, f"The form cannot be read: {getattr(error, 'message', 'it is malformed.')}") from None
    try:
        file: Any = form.get("file")
        if not isinstance(file, UploadFile):
            raise ApiError(400, "The form has no 'file'.", "invalid_value", "file")
        yield SpeechBody.of(form), file.file
    finally:
        await form.close()
