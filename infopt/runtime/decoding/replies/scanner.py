"""Reads text that is still arriving. Each method is a generator, which yields while it needs more of the text."""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SCALAR = re.compile(r"[\w.+-]*")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and has not been read."""
        self.has_ended = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def peek(self, choices: Collection[str], after_space: bool = False) -> Reading[str | None]:
        """The longest choice that comes next, if any does. Only then is white space before it dropped."""
        while True:
            text = self.text.lstrip() if after_space else self.text
            if self.has_ended or not any(len(each) > len(text) and each.startswith(text) for each in choices):
                found = max(filter(text.startswith, choices), key=len, default=None)
                self.text = self.text if found is None else text
                return found
            yield

    def accept(self, choices: Collection[str], after_space: bool = False) -> Reading[str | None]:
        found = yield from self.peek(choices, after_space)
        self.take(len(found or ""))
        return found

    def skip_space(self) -> Reading[None]:
        while not (self.text.strip() or self.has_ended):
            yield
        self.text = self.text.lstrip()

    def until(self, ends: Collection[str], sink: Sink, trims: bool = False) -> Reading[bool]:
        """Pass text on, up to one of `ends`, and say whether one came. With `trims`, space before it is dropped."""
        while not (places := [at for end in ends if (at := self.text.find(end)) >= 0]):
            if self.has_ended:
                sink(self.take(len(self.text)))
                return False
            text = self.text
            starts = range(max(len(text) - max(map(len, ends), default=0), 0), len(text))
            safe = next((at for at in starts if any(end.startswith(text[at:]) for end in ends)), len(text))
            sink(self.take(len(text[:safe].rstrip()) if trims else safe))
            yield
        before = self.take(min(places))
        sink(before.rstrip() if trims else before)
        return True

    def scalar(self) -> Reading[str]:
        """A number or a word."""
        while (length := len(_SCALAR.findall(self.text)[0])) == len(self.text) and not self.has_ended:
            yield
        return self.take(length)

    def json(self, sink: Sink) -> Reading[bool]:
        """Pass on a JSON object, array or string but for its last character, and say whether that came."""
        depth, in_string, is_escaped = 0, False, False
        while True:
            for at, character in enumerate(self.text):
                if is_escaped or character == "\\":
                    is_escaped = not is_escaped
                elif character == '"':
                    in_string = not in_string
                elif not in_string:
                    depth += (character in "[{") - (character in "]}")
                if not (depth or in_string):
                    sink(self.take(at))
                    return True
            sink(self.take(len(self.text)))
            if self.has_ended:
                return False
            yield
