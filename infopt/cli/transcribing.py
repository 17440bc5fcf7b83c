"""The command for speech."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from infopt.cli import options
from infopt.cli.display import Backend, Bars, Device, Draft, Rebuild, Threads
from infopt.errors import AudioError, UsageError
from infopt.runtime.loading import load
from infopt.runtime.speech.audio import recordings, require_decoder
from infopt.runtime.speech.transcript import writer
from infopt.runtime.speech.transcription import TranscriptionOptions
from infopt.support.files import user_path

_SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}


def transcribe(
    context: Context,
    model: options.ModelName,
    audio: Annotated[list[Path], Argument(metavar="AUDIO...", help="Files of audio or video, or folders of them.")],
    format: Annotated[
        str | None, Option(help="text, json, srt or vtt. [default: text, or by --output's suffix]")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A file, or a folder for one from each recording. [default: print]")
    ] = None,
    language: Annotated[str | None, Option(help="The code of the spoken one, such as fr. [default: detected]")] = None,
    translate: Annotated[bool, Option("--translate", help="Write it in English.")] = False,
    prompt: Annotated[str, Option(help="Text that the speech is taken to follow, such as names to spell.")] = "",
    force: Annotated[bool, Option("--force", help="Replace transcripts that exist, instead of skipping them.")] = False,
    passes: options.Passes = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    draft: Draft = None,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
) -> None:
    """Write down what is said in recordings. One that cannot be read is named, and the exit status is then 1."""
    require_decoder()
    asked = TranscriptionOptions(language=language, task="translate" if translate else "transcribe", prompt=prompt)
    output, files = output and user_path(output), [file for path in audio for file in _files(path)]
    named = next((name for name, suffix in _SUFFIXES.items() if output and output.suffix.lower() == suffix), None)
    write = writer(format := format or named or "text")
    if output is None and len(files) > 1 and format in ("srt", "vtt"):
        raise UsageError("Subtitles for several recordings need a file each. Give a folder as --output.")
    targets = _targets(files, output, bool(named), _SUFFIXES[format]) if output else [None] * len(files)
    loaded, failures = load(options.model_spec(context).artifact(Bars()), **options.load_options(context)), 0
    for file, target in zip(files, targets, strict=True):
        if target and target.exists() and not force:
            print(f"note: {target} exists, so {file} is skipped. --force replaces it.", file=sys.stderr)
            continue
        try:
            with Bars().working(f"Transcribing {file}"):
                text = write(loaded.transcribe(file, **asked.model_dump()))
        except AudioError as error:
            print(f"error: {error}", file=sys.stderr)
            failures += 1
            continue
        if target:
            _save(text, target)
        else:
            print(_labelled(text, file, format) if len(files) > 1 else text, end="", flush=True)
    if failures:
        raise Exit(1)


def _files(path: Path) -> list[Path]:
    if not (found := recordings(path) if user_path(path).is_dir() else [path]):
        raise UsageError(f"The folder {path} has no audio files.")
    return found


def _targets(files: list[Path], output: Path, is_file: bool, suffix: str) -> list[Path | None]:
    if is_file and not output.is_dir():
        if len(files) > 1:
            raise UsageError(f"There are {len(files)} recordings, so --output must be a folder, unlike {output}.")
        targets = [output]
    else:
        stems = Counter(file.stem.casefold() for file in files)
        targets = [output / ((file.name if stems[file.stem.casefold()] > 1 else file.stem) + suffix) for file in files]
    if shared := [name for name, count in Counter(x.name.casefold() for x in targets).items() if count > 1]:
        raise UsageError(f"Two recordings would both be written to {shared[0]}. Transcribe them in separate runs.")
    targets[0].parent.mkdir(parents=True, exist_ok=True)
    return [*targets]


def _save(text: str, target: Path) -> None:
    """A file that exists is whole, so that an interrupted job can go on."""
    partial = target.with_name(f".{target.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(target)


def _labelled(text: str, file: Path, format: str) -> str:
    return json.dumps({"file": str(file)} | json.loads(text)) + "\n" if format == "json" else f"{file}: {text}"
