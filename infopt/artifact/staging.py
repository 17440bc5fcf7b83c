"""Writes a folder beside its destination and renames it into place, so that a failure leaves what was there."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from infopt.errors import ArtifactError
from infopt.support.hashing import content_key

if TYPE_CHECKING:
    from filelock import FileLock


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yields an empty folder that replaces `destination` if the block ends without an exception."""
    destination = destination.resolve()
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        workspace = Path(tempfile.mkdtemp(prefix=f".{destination.name}.partial-", dir=destination.parent))
    except OSError as error:
        raise ArtifactError(f"Cannot write {destination}: {error.strerror}.") from error
    new, old = workspace / "new", workspace / "old"
    try:
        new.mkdir()
        yield new
        if destination.exists():
            _flush(new)
            destination.rename(old)
        new.rename(destination)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise ArtifactError(f"Cannot write {destination}: {error.strerror}. Nothing there was changed.") from error
        raise
    finally:
        if old.exists() and not destination.exists():
            old.rename(destination)
        shutil.rmtree(workspace, ignore_errors=True)


def require_space(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(errno.ENOSPC, f"it needs {size / 2**20:,.0f} MiB and the disk has {free / 2**20:,.0f} MiB free")


def _flush(folder: Path) -> None:
    """Get the new files onto the disk before the old ones go."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def lock_for(path: Path) -> "FileLock":
    """Among this machine's processes. Its file lies elsewhere, so that nothing is left beside `path`."""
    from filelock import FileLock  # It imports asyncio, which a quick start has no time for.

    return FileLock(Path(tempfile.gettempdir()) / f"infopt-{content_key([str(path)])[:32]}.lock", mode=0o666)
