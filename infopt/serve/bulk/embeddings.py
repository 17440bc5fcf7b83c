"""Embeds many texts into a .npy file, and resumes where an earlier run stopped.

Rows are appended to a hidden file that already has the whole array's header, so its size says how many are done. It
takes the output's name once it is whole. A hidden record beside it then says which job made it.
"""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from infopt.artifact.checksums import Checksum
from infopt.errors import UsageError
from infopt.runtime.encoding.encoder import Encoder
from infopt.runtime.executor import Floats
from infopt.serve.bulk.output_file import sole_writer
from infopt.support.files import user_path
from infopt.support.hashing import content_key
from infopt.support.progress import Progress

BLOCK_TEXTS = 256
"""A kill loses only the blocks in progress."""
_FLOAT = np.dtype("<f4")

Block = tuple[Floats, int]
"""The embeddings of some texts, and how many of those were cut."""


@dataclass(frozen=True)
class EmbeddingSummary:
    rows: int
    width: int
    resumed: int
    """Rows that an earlier run had made."""
    cut: int
    """Of this run's texts, those that were past the model's limit."""


def embed_block(encoder: Encoder, texts: Sequence[str], prompt: str) -> Block:
    tokenized = encoder.inputs.texts(texts, prompt)
    return encoder.run(tokenized), sum(text.was_cut for text in tokenized)


def run_embedding_job(
    texts: list[str],
    output: Path,
    settings: str,
    width: int,
    embed: Callable[[list[list[str]]], Iterator[Block]],
    force: bool,
    progress: Progress,
) -> EmbeddingSummary:
    """`embed` gives each block's result, in order. `settings` stands for all else that the result depends on."""
    output, key = user_path(output).resolve(), content_key([settings, *map(ascii, texts)])[:16]
    partial, record = (output.with_name(f".{output.name}.{ending}") for ending in (f"{key}.partial", "job"))
    header, cut = _header(len(texts), width), 0
    with sole_writer(output, "infopt embed"):
        if output.exists() and not force:
            if not record.is_file() or record.read_bytes() != _record(key, output):
                raise UsageError(f"{output} exists, and is not this job's result. Replace it with --force.")
            progress.say(f"All {len(texts):,} rows are in {output} already.")
            return EmbeddingSummary(len(texts), width, len(texts), 0)
        with partial.open("ab") as file:
            done = max(file.tell() - len(header), 0) // (width * _FLOAT.itemsize)
            done = len(texts) if done >= len(texts) else done // BLOCK_TEXTS * BLOCK_TEXTS
            file.truncate(len(header) + done * width * _FLOAT.itemsize if done else 0)
            file.write(b"" if done else header)
            if done:
                progress.say(f"{done:,} of {len(texts):,} rows were made by an earlier run.")
            blocks = [texts[start : start + BLOCK_TEXTS] for start in range(done, len(texts), BLOCK_TEXTS)]
            results = embed(blocks) if blocks else iter(())
            for _ in progress.track(blocks, "Embedding"):
                rows, own_cut = next(results)
                file.write(rows.astype(_FLOAT).tobytes())
                file.flush()
                os.fsync(file.fileno())
                cut += own_cut
        record.write_bytes(_record(key, partial))
        partial.replace(output)
    return EmbeddingSummary(len(texts), width, done, cut)


def _header(rows: int, width: int) -> bytes:
    described = {"descr": _FLOAT.str, "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), described)
    return header.getvalue()


def _record(key: str, path: Path) -> bytes:
    return f"{key} {Checksum.of(path).sha256}\n".encode()
