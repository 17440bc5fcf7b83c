"""A lock that neither Ctrl-C nor a fork leaves held.

A fork copies only the thread that calls it. So it first waits for each of these locks, and the child gets what they
guard in one piece.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from infopt.errors import UsageError

T = TypeVar("T")

_WAIT_SECONDS, _GIVE_WAY_SECONDS, _FORK_WAIT_SECONDS = 0.02, 0.002, 10

_LOCKS: weakref.WeakKeyDictionary["Lock", None] = weakref.WeakKeyDictionary()
_forking = threading.local()


class Lock:
    """Reentrant. Prefer `run` to `with`, which an interrupt can leave between its last line and the release."""

    def __init__(self, in_child: Callable[[], None] | None = None, survives_fork: bool = True) -> None:
        """`in_child` is called in a forked process."""
        self._lock = cast(Any, threading.RLock())
        self._is_owned: Callable[[], bool] = self._lock._is_owned  # noqa: SLF001 (RLock has no public way to ask)
        self._in_child, self._survives_fork = in_child, survives_fork
        self._is_wanted = False
        self._refusal: str | None = None
        _LOCKS[self] = None

    def __enter__(self) -> None:
        while not self._acquire():
            self._is_wanted = True

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def run(self, action: Callable[[], T]) -> T:
        results: list[T] = []
        while not self._attempt(lambda: results.append(action())):
            self._is_wanted = True
        return results[0]

    def run_if_free(self, action: Callable[[], None]) -> None:
        """Waits only a moment. A thread that calls this in a loop keeps the lock, but gives way to `run`."""
        if self._is_wanted:
            self._is_wanted = False
            time.sleep(_GIVE_WAY_SECONDS)
        self._attempt(action)

    def _attempt(self, action: Callable[[], None]) -> bool:
        if self._is_owned():
            action()
            return True
        try:
            if is_held := self._acquire():
                action()
                self._lock.release()
        except BaseException:
            if self._is_owned():
                self._lock.release()
            raise
        return is_held

    def _acquire(self) -> bool:
        if self._refusal:
            raise UsageError(f"{self._refusal} Start processes with 'spawn', and load the model in each.")
        return self._lock.acquire(timeout=_WAIT_SECONDS)

    def hold_for_fork(self) -> bool:
        deadline = time.monotonic() + _FORK_WAIT_SECONDS
        while not self._lock.acquire(timeout=_WAIT_SECONDS):
            self._is_wanted = True
            if time.monotonic() > deadline:
                return False
        return True

    def resume_in_parent(self) -> None:
        self._lock.release()

    def resume_in_child(self, is_held: bool) -> None:
        if not self._survives_fork:
            self._refusal = "A model on a GPU cannot be used in a forked process."
        elif not is_held:
            self._refusal = "This process was forked while another thread was in the middle of using the model."
        elif self._in_child:
            self._in_child()
        if is_held:
            self._lock.release()


def _before_fork() -> None:
    locks = [lock for reference in reversed(_LOCKS.keyrefs()) if (lock := reference())]
    _forking.is_held = {lock: lock.hold_for_fork() for lock in locks}


def _after_fork_in_parent() -> None:
    for lock, is_held in vars(_forking).pop("is_held", {}).items():
        if is_held:
            lock.resume_in_parent()


def _after_fork_in_child() -> None:
    for lock, is_held in vars(_forking).pop("is_held", {}).items():
        lock.resume_in_child(is_held)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)

_MAKING = Lock()


class made_once(Generic[T]):
    """A `cached_property` that a fork waits for. One that is cut off while it imports would hang the child."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        def make() -> T:
            if (name := self._make.__name__) not in vars(instance):
                setattr(instance, name, self._make(instance))
            return vars(instance)[name]

        return _MAKING.run(make)
