"""Opens, checks and copies an artifact's folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from infopt.artifact.card import CARD, has_unedited_card
from infopt.artifact.manifest import MANIFEST, Manifest, damaged
from infopt.artifact.staging import require_space, staged
from infopt.artifact.text_files import TextFiles
from infopt.errors import UsageError
from infopt.ir.draft_tables import DraftTables
from infopt.support.files import PathLike, user_path
from infopt.support.hashing import content_key

GRAPHS = "graphs.json"
WEIGHTS = "weights.safetensors"
DRAFT_TABLES = "drafting.safetensors"
PROVENANCE = "provenance.safetensors"
ENCODER = "encoder"
"""The first half of an encoder-decoder has files of its own, which start with this, and such a folder in a build."""
ENCODER_GRAPHS, ENCODER_WEIGHTS = f"{ENCODER}.{GRAPHS}", f"{ENCODER}.{WEIGHTS}"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
BUILDS = "build"
STAMP = "build.json"
RECIPE, REPORT_DATA, REPORT_PAGE = _FOR_PEOPLE = "recipe.yaml", "report.json", "report.html"
"""Loading neither reads nor checks these."""

_OWN_NAMES = {
    MANIFEST,
    GRAPHS,
    WEIGHTS,
    DRAFT_TABLES,
    PROVENANCE,
    ENCODER_GRAPHS,
    ENCODER_WEIGHTS,
    TOKENIZER,
    CHAT_TEMPLATE,
    BUILDS,
    *_FOR_PEOPLE,
    ".DS_Store",
}


@dataclass(frozen=True)
class Artifact:
    folder: Path
    manifest: Manifest
    other_builds: tuple[str, ...] = ()
    """The labels of the builds for other CPUs that this process wrote with it. Only those are trusted in a copy."""

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Read the manifest and check every file against it."""
        folder = user_path(path)
        manifest = Manifest.read(folder)
        if unlisted := {*_program_files(manifest)} - manifest.files.keys():
            raise damaged(folder, f"{MANIFEST} does not list {min(unlisted)}")
        for name, checksum in manifest.files.items():
            if fault := checksum.fault(folder / name):
                raise damaged(folder, f"{name} {fault}")
        return cls(folder.resolve(), manifest)

    @property
    def digest(self) -> str:
        """Stands for the program: its graphs, its weights and the sizes that steps are checked against."""
        files = [self.manifest.files[name].sha256 for name in _program_files(self.manifest)]
        return content_key([*files, repr(self.manifest.signature)])

    @property
    def build_labels(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob(f"{BUILDS}/[!.]*"))

    @property
    def text_files(self) -> TextFiles:
        tokenizer, template = (
            (self.folder / name).read_bytes().decode() if name in self.manifest.files else None
            for name in (TOKENIZER, CHAT_TEMPLATE)
        )
        manifest = self.manifest
        described = manifest.special_tokens, manifest.reply_format, manifest.encoder_text, manifest.speech
        return TextFiles(tokenizer, template, *described)

    def copy_to(self, path: PathLike, force: bool, build: Path, label: str) -> None:
        """Copy the program with the build that is in use, which may lie in the user's cache."""
        destination = checked_destination(path, force)
        if not self.folder.is_dir() or Artifact.open(self.folder).manifest != self.manifest:
            raise UsageError(f"Cannot save this model: its artifact {self.folder} has been replaced or removed.")
        builds = {other: self.folder / BUILDS / other for other in self.other_builds} | {label: build}
        with staged(destination) as folder:
            self.copy_program(folder)
            for name, source in builds.items():
                shutil.copytree(source, folder / BUILDS / name, copy_function=shutil.copyfile)
                (folder / BUILDS / name).chmod(folder.stat().st_mode)  # Not that of a read-only source.

    def copy_program(self, folder: Path) -> None:
        """All but the builds, into an empty folder."""
        require_space(folder, sum(checksum.size for checksum in self.manifest.files.values()))
        for name in (*self.manifest.files, MANIFEST, *(x for x in (*_FOR_PEOPLE, CARD) if (self.folder / x).is_file())):
            shutil.copyfile(self.folder / name, folder / name)


def _program_files(manifest: Manifest) -> tuple[str, ...]:
    return (GRAPHS, WEIGHTS, ENCODER_GRAPHS, ENCODER_WEIGHTS) if manifest.signature.encoder else (GRAPHS, WEIGHTS)


def read_draft_tables(folder: Path) -> DraftTables | None:
    import safetensors.numpy

    path = folder / DRAFT_TABLES
    try:
        return DraftTables(**safetensors.numpy.load_file(path)) if path.exists() else None
    except (safetensors.SafetensorError, TypeError) as error:
        raise damaged(folder, f"{DRAFT_TABLES} does not hold draft tables") from error


def write_text_files(text: TextFiles, folder: Path) -> None:
    for name, content in ((TOKENIZER, text.tokenizer), (CHAT_TEMPLATE, text.chat_template)):
        if content is not None:
            (folder / name).write_bytes(content.encode())


def checked_destination(path: PathLike, force: bool) -> Path:
    """`path`, if an artifact may be written there: it is absent or empty, or with `force` it is only an artifact."""
    folder = user_path(path)
    if not folder.exists():
        return folder
    if folder.resolve() == Path.cwd():
        raise UsageError("The output cannot be the current folder. Name a folder inside it.")
    names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else {folder.name}
    if names and not (MANIFEST in names and names & {GRAPHS, WEIGHTS}):
        raise UsageError(f"{folder} exists and is not an artifact, so it will not be replaced. Choose another output.")
    strays = [f"{BUILDS}/{entry.name}" for entry in folder.glob(f"{BUILDS}/[!.]*") if not (entry / STAMP).is_file()]
    own = _OWN_NAMES | ({CARD} if has_unedited_card(folder) else set())
    if foreign := [*sorted(names - own), *strays]:
        raise UsageError(f"{folder} holds files that replacing it would lose: {', '.join(foreign)}. Move them first.")
    if names and not force:
        raise UsageError(f"{folder} already holds an artifact. Replace it with --force (force=True in Python).")
    return folder
