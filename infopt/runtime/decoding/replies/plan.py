"""What one request's reply may consist of. Its grammar and its reader are both made from this, so they agree."""

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property

from infopt.artifact.reply_format import CallFormat, Delimiters
from infopt.runtime.decoding.replies.markers import MARKER, STAND_IN, Markers, common_start
from infopt.runtime.decoding.replies.tools import ToolChoice

BREAKS = ("\n", "\n\n")
"""What may lie between the reasoning and an answer that has a grammar."""


@dataclass(frozen=True)
class ReplyPlan:
    """Its texts have stand-ins for the markers that are tokens."""

    markers: Markers
    reasoning: Delimiters | None
    starts_reasoning: bool
    """Whether the prompt has opened the reasoning already."""
    before_text: str
    calls: tuple[CallFormat, ...]
    tools: ToolChoice | None = field(hash=False)
    has_answer_grammar: bool

    @property
    def is_plain(self) -> bool:
        return not (self.reasoning or self.before_text or self.calls)

    @cached_property
    def stand_ins(self) -> dict[int, str]:
        """By token id, for the markers that mean something in this reply."""
        parts = [dataclasses.astuple(each) for each in (self.reasoning, *self.calls) if each]
        return self.markers.stand_ins("".join(_strings([self.before_text, *parts])))

    def trigger(self, form: CallFormat) -> str | None:
        """What opens a call after some text. None if a call can only start the reply."""
        if self.before_text or self.has_answer_grammar or looks_like_text(form):
            return None
        marker = STAND_IN.match(form.opening) or MARKER.match(form.opening)
        return marker[0] if marker else form.opening

    def closes_reasoning(self, stop: str) -> bool:
        marker = self.markers.with_stand_ins(stop.strip())
        return bool(self.reasoning and MARKER.fullmatch(stop.strip()) and self.reasoning.close.startswith(marker))

    def heads(self, before: str, form: CallFormat) -> dict[str, str]:
        """Each tool's name, by the text from `before` up to its arguments."""
        assert self.tools
        return {before + name + form.middle: name for name in self.tools.parameters}


def looks_like_text(form: CallFormat) -> bool:
    """Such a call counts as opened only once it has named a tool, since an answer in JSON may start the same way."""
    return not (STAND_IN.match(form.opening) or MARKER.match(form.opening) or form.opening.startswith("<"))


def end_of_call(form: CallFormat) -> str:
    """What follows a call's arguments, whether or not another call follows it."""
    return form.closing if form.between is None else "".join(common_start(form.closing, form.between))


def _strings(value: object) -> list[str]:
    if isinstance(value, list | tuple):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []
