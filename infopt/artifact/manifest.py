"""`infopt.json`, which says what an artifact is and what files it has."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, JsonValue, ValidationError

from infopt.artifact.checksums import Checksum
from infopt.artifact.encoder_text import EncoderText
from infopt.artifact.reply_format import ReplyFormat
from infopt.artifact.speech_tokens import SpeechTokens
from infopt.errors import ArtifactError
from infopt.ir.signature import Signature
from infopt.support.version import VERSION

FORMAT_VERSION = 2
"""Format 2 has more ops, attributes and inputs, and names its outputs. Format 1 is read as it is."""
MANIFEST = "infopt.json"


class Source(BaseModel, frozen=True):
    name: str
    """A Hub id or a folder's absolute path. Empty for a model that was only ever in memory."""
    model_type: str
    revision: str | None = None
    """The commit that a Hub id resolved to."""
    weights_digest: str | None = None
    """A hash of the weights that were compiled, which may since have changed under `name`, or before, in memory."""
    adapter: str | None = None
    """The Hub id or absolute path of one that was merged in."""
    adapter_revision: str | None = None


class PassReport(BaseModel, frozen=True):
    name: str
    stage: str
    options: dict[str, JsonValue]
    record: dict[str, JsonValue]
    seconds: float
    size: int | None = None
    """Bytes of weights after it."""


class Report(BaseModel, frozen=True):
    passes: list[PassReport]
    parameters: int
    bytes_by_format: dict[str, int]
    bytes_per_step: int
    """The weights that decoding one token reads, or would without `sparsify`."""


class Manifest(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    source: Source
    recipe: list[dict[str, dict[str, JsonValue]]]
    seed: int
    backend: str
    versions: dict[str, str]
    signature: Signature
    generation: dict[str, JsonValue]
    special_tokens: dict[str, str]
    reply_format: ReplyFormat | None = None
    """For a model with a chat template. Older artifacts lack it."""
    encoder_text: EncoderText | None = None
    speech: SpeechTokens | None = None
    report: Report
    files: dict[str, Checksum]

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).is_file():
            found = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise ArtifactError(f"{folder} is not an artifact: {found}. Make one with `infopt compile MODEL -o DIR`.")
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise ArtifactError(
                    f"{folder} has format {fields['format_version']}, and infopt {VERSION} reads formats up to "
                    f"{FORMAT_VERSION}. Upgrade infopt."
                )
            manifest = cls.model_validate(fields)
        except (ValueError, ValidationError, KeyError, TypeError) as error:
            raise damaged(folder, f"{MANIFEST} cannot be parsed") from error
        if any(Path(name).name != name for name in manifest.files):
            raise damaged(folder, f"{MANIFEST} lists a file outside the folder")
        return manifest

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def with_record(self, **record: JsonValue) -> Self:
        """A copy whose last pass has recorded this too."""
        *earlier, last = self.report.passes
        passes = [*earlier, last.model_copy(update={"record": last.record | record})]
        return self.model_copy(update={"report": self.report.model_copy(update={"passes": passes})})


def damaged(folder: Path, fault: str) -> ArtifactError:
    return ArtifactError(f"The artifact {folder} is damaged: {fault}. Copy or compile it again.")
