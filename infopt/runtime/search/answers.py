"""Picks answers out of texts. A regex is run by RE2, which never backtracks, so a client's cannot stall a server."""

import collections
import re
import time
from collections.abc import Callable, Hashable
from typing import Annotated, Any

from pydantic import AfterValidator

from infopt.errors import UsageError
from infopt.runtime.request import Request

MAX_PATTERN_CHARACTERS, MAX_INSTRUCTIONS = 1024, 4096
MAX_CHARACTERS = 4096
"""A regex reads so much of a text's end."""
MAX_SECONDS = 0.5
"""For all of a search's texts. One match takes linear time, but finding the last may not."""


def _compiled(pattern: str) -> Any:
    import re2

    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise ValueError(f"the limit is {MAX_PATTERN_CHARACTERS:,} characters")
    options = re2.Options()
    options.log_errors, options.max_mem = False, 2**20
    try:
        compiled = re2.compile(pattern, options)
    except (re2.error, UnicodeError) as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise ValueError(f"{cause}. It must be a regex with no lookarounds or backreferences") from None
    if compiled.programsize > MAX_INSTRUCTIONS or compiled.groups > 16:
        raise ValueError("this regex is too complex. Give it fewer groups, or shorter repeats")
    return compiled


def _checked(answer: Any) -> Any:
    if not (answer is None or callable(answer) or isinstance(answer, str | re.Pattern)):
        raise ValueError("it should be a regex or a function")
    if isinstance(answer, str):
        _compiled(answer)
    return answer


Answer = Annotated[Any, AfterValidator(_checked)]
"""A regex as a string, one that Python's `re` has compiled, or a function."""


class AnswerReader:
    def __init__(self, answer: Answer) -> None:
        self._pattern = _compiled(answer) if isinstance(answer, str) else answer
        self._function: Callable[[str], Any] | None = answer if callable(answer) else None
        self._seconds = 0.0

    def __call__(self, branch: Request) -> Hashable:
        """None if the branch's text has no answer."""
        if self._pattern is None:
            return None
        text = "".join(branch.pieces)
        found = self._function(text) if self._function else self._last_match(text[-MAX_CHARACTERS:])
        if not isinstance(found, Hashable):
            raise UsageError(f"answer= must give something hashable, such as a string, not a {type(found).__name__}.")
        return found

    def _last_match(self, text: str) -> str | None:
        """Of that match, the first group that took part, or all of it if there are no groups."""
        last, start = collections.deque[str](maxlen=1), time.thread_time()
        for match in self._pattern.finditer(text):
            last += filter(None, [next(filter(None, match.groups() or [match.group()]), "").strip()])
            if self._seconds + time.thread_time() - start > MAX_SECONDS:
                raise UsageError(f"The regex of answer= was stopped after {MAX_SECONDS} s. Give a simpler one.")
        self._seconds += time.thread_time() - start
        return last[0] if last else None
