"""Writes an artifact as ONNX files that other runtimes load. Formats are in the entry point group `infopt.formats`."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel

from infopt.artifact.checksums import Checksum
from infopt.artifact.folder import Artifact, write_text_files
from infopt.artifact.manifest import Manifest
from infopt.artifact.programs import read_program
from infopt.artifact.staging import staged
from infopt.artifact.text_files import TextFiles
from infopt.compile.pipeline.run import fuse
from infopt.errors import UsageError
from infopt.ir import MAIN, Program, ops
from infopt.ir.reencoding import with_plain_encodings
from infopt.runtime.decoding.options import default_options
from infopt.runtime.decoding.text import Tokenizer
from infopt.runtime.speculation.head import HEAD
from infopt.support import plugins
from infopt.support.files import PathLike, user_path
from infopt.support.version import VERSION

_log = logging.getLogger("infopt")

RECORD = "infopt-export.json"


class Format(ABC):
    native_ops: ClassVar[frozenset[str]] = frozenset()
    """As for a backend."""

    @abstractmethod
    def write(self, program: Program, settings: dict[str, Any], folder: Path) -> list[str]:
        """Write a fused program and its config, and return a sentence on each thing that the format cannot carry.

        `settings` are the generation defaults and the special tokens' ids, by their names in transformers.
        """

    def write_encoder(self, program: Program, folder: Path) -> list[str]:
        """The same for an encoder."""
        raise UsageError("This format is only for models that generate. For an encoder, use 'genai' or 'standard'.")

    def write_encoder_decoder(self, program: Program, settings: dict[str, Any], folder: Path) -> list[str]:
        raise UsageError("This format is only for a decoder alone. For an encoder-decoder, use 'standard'.")


class ExportManifest(BaseModel):
    infopt: str = VERSION
    format: str
    source: str
    recipe: list[Any]
    notes: list[str]
    files: dict[str, Checksum]


def export(path: PathLike, output: PathLike, *, format: str = "genai", force: bool = False) -> list[str]:
    """Export the artifact at `path`. Returns, and logs, what the export does otherwise than the artifact.

    Args:
        output: A new or empty folder, or an earlier export, which is replaced.
        format: "genai" for ONNX Runtime GenAI, "standard" for any ONNX runtime, or "web" for transformers.js.
        force: Replace an earlier export even if its files have been edited.
    """
    chosen: Format = plugins.load("format", format)()
    artifact, destination = Artifact.open(path), _checked_destination(output, force)
    if destination.resolve().is_relative_to(artifact.folder):
        raise UsageError("The output must lie outside the artifact.")
    manifest, text = artifact.manifest, artifact.text_files
    program, notes = with_plain_encodings(fuse(stored := read_program(artifact.folder), native_ops=chosen.native_ops))
    with staged(destination) as folder:
        if program.is_encoder:
            notes += chosen.write_encoder(program, folder)
        else:
            write = chosen.write_encoder_decoder if program.encoder else chosen.write
            notes += write(program, settings := _settings(manifest, text), folder)
            write_json(folder / "generation_config.json", settings)
        notes += _left_out(program, text)
        if any(stored.nodes(ops.two_stage_linear)) and not any(program.nodes(ops.two_stage_linear)):
            notes.append("The two-stage head is left out of this format, so every token is scored with the full table.")
        if text.tokenizer:
            _write_tokenizer(text, program, folder)
        files = {name: Checksum.of(folder / name) for name in _files(folder)}
        record = ExportManifest(
            format=format, source=manifest.source.name, recipe=manifest.recipe, notes=notes, files=files
        )
        write_json(folder / RECORD, record.model_dump())
        _checked_destination(output, force=True)  # Files may have been added meanwhile.
    for note in notes:
        _log.warning(note)
    return notes


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _settings(manifest: Manifest, text: TextFiles) -> dict[str, Any]:
    tokenizer = Tokenizer(text) if text.tokenizer else None
    special = {f"{role}_id": tokenizer and tokenizer.special_id(role) for role in ("bos_token", "pad_token")}
    settings: dict[str, Any] = {name: token for name, token in special.items() if token is not None}
    settings |= default_options(manifest.generation, tokenizer) | {
        "do_sample": bool(manifest.generation.get("temperature"))
    }
    if manifest.signature.encoder:
        settings["decoder_start_token_id"] = manifest.signature.start_token
    return {"top_k": 0} | settings if settings["do_sample"] else settings  # Others take a missing top_k for 50.


def _write_tokenizer(text: TextFiles, program: Program, folder: Path) -> None:
    write_text_files(text, folder)
    max_context, has_types = program.max_context, program.separator is not None
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    config |= {"truncation_side": "left"} if text.encoder_text and text.encoder_text.cuts_start else {}
    config |= {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]} if has_types else {}
    template = {"chat_template": text.chat_template} if text.chat_template else {}
    write_json(
        folder / "tokenizer_config.json", {**config, "model_max_length": max_context, **text.special_tokens, **template}
    )


def _left_out(program: Program, text: TextFiles) -> Iterator[str]:
    if HEAD in program.graphs:
        yield "The draft head is exported as a second graph, which no stock runtime uses. Its phrase table is left out."
    for name in sorted(program.graphs.keys() - {MAIN, HEAD}):
        yield f"The draft graph '{name}' is left out, since it needs infopt's runtime. The output is the same."
    if program.token_budget:
        yield "The cache's token budget is left out, since it needs infopt's runtime. The export keeps every token."
    if text.encoder_text and any((prompts := text.encoder_text.prompts).values()):
        yield f"The export does not put a prompt before a text. The model's own are {prompts}."
    if not text.tokenizer:
        yield "The artifact has no tokenizer, so the export takes token ids only."


def _files(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if not path.is_dir() or path.is_symlink())
    return sorted({path.relative_to(folder).as_posix() for path in found} - {RECORD, ".DS_Store"})


def _checked_destination(path: PathLike, force: bool) -> Path:
    folder = user_path(path)
    if folder.resolve() == Path.cwd():
        raise UsageError("The output cannot be the current folder. Name a folder inside it.")
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return folder
    try:
        record = ExportManifest.model_validate_json((folder / RECORD).read_bytes())
    except (OSError, ValueError):
        raise UsageError(f"{folder} exists and is not an export, so it will not be replaced. Choose another.") from None
    present = _files(folder)
    if foreign := [name for name in present if name not in record.files]:
        raise UsageError(f"{folder} holds files that replacing it would lose: {', '.join(foreign)}. Move them first.")
    if not force and (edited := [name for name in present if record.files[name].fault(folder / name)]):
        raise UsageError(
            f"{folder} holds an export with edited files: {', '.join(edited)}. "
            "Replace it with --force (force=True in Python)."
        )
    return folder
