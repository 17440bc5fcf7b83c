"""Models that have not been saved: the result of `optimize`, and those that passes and searches build on the way."""

import logging
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from infopt.artifact.folder import Artifact
from infopt.artifact.staging import staged
from infopt.errors import UsageError
from infopt.runtime.backend import Backend
from infopt.runtime.model import Model
from infopt.support.cache import cache_folder

_log = logging.getLogger("infopt")


@contextmanager
def without_notices() -> Iterator[None]:
    """What a backend has to say of a helper model, in this thread, is not about the user's."""
    thread = threading.get_ident()
    _log.addFilter(is_shown := lambda record: record.thread != thread)
    try:
        yield
    finally:
        _log.removeFilter(is_shown)


def temporary_model(
    write: Callable[[Path], Artifact], load: Callable[[Artifact, Backend, int], Model], backend: Backend, threads: int
) -> Model:
    """A model whose artifact lasts as long as its engine. It is kept in the cache, since /tmp is often in memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        home = Path(tempfile.mkdtemp(prefix="unsaved-", dir=cache_folder()))
    except OSError as error:
        raise UsageError(f"Cannot write to {cache_folder()}: {error.strerror}. Set INFOPT_CACHE to another.") from error
    try:
        with staged(home / "model") as folder:
            artifact = write(folder)
        model = load(replace(artifact, folder=home / "model"), backend, threads)
    except BaseException:
        shutil.rmtree(home, ignore_errors=True)
        raise
    weakref.finalize(model.runner, shutil.rmtree, home, ignore_errors=True)
    return model
