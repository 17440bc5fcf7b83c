"""The errors that infopt raises. Each message gives the cause and, where there is one, the remedy."""

import difflib
from collections.abc import Iterable


class InfoptError(Exception):
    """The base of every error that infopt raises on purpose."""


class UsageError(InfoptError, ValueError):
    """An argument, option or input file is wrong."""


class ContextError(UsageError):
    """A prompt is longer than the model's context."""


class AudioError(UsageError):
    """A recording cannot be read."""


class UnsupportedModelError(InfoptError):
    """The source model has an op or a trait that infopt cannot reproduce."""


class DeviceError(InfoptError):
    """The device that was asked for, or something that it needs, is missing."""


class ResourceError(InfoptError):
    """This machine has too little memory or disk space."""


class BudgetError(InfoptError):
    """A search found no recipe within its budget."""


class ArtifactError(InfoptError):
    """An artifact cannot be read or written."""


class InvalidProgramError(InfoptError):
    """A program breaks a rule of the IR, which is the fault of the pass that made it."""


class NumericalError(InfoptError):
    """The model computed something that is not a finite number."""


def unknown(kind: str, name: str, known: Iterable[str], place: str = "") -> UsageError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return UsageError(f"Unknown {kind} '{name}'{place}.{hint} Choices: {', '.join(choices) or 'none'}.")


def first_line(error: BaseException) -> str:
    """The gist of another library's error, whose full text may run to pages."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
