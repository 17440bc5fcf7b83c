"""Splits a reply into reasoning, text and tool calls, as it arrives.

A grammar has held each call to its format and its schema, so a call can be cut off, but not malformed.
"""

import json
from functools import partial

from infopt.artifact.reply_format import CallFormat
from infopt.runtime.decoding.replies.pieces import Kind, Piece
from infopt.runtime.decoding.replies.plan import BREAKS, ReplyPlan, end_of_call, looks_like_text
from infopt.runtime.decoding.replies.scanner import Reading, Scanner
from infopt.runtime.decoding.replies.tagged import read_arguments
from infopt.runtime.decoding.replies.writing import short_id


class ReplyReader:
    def __init__(self, plan: ReplyPlan, seed: str) -> None:
        """The calls' ids come from `seed`."""
        self._plan, self._seed, self._scanner = plan, seed, Scanner()
        self._pieces: list[Piece] = []
        self.is_reasoning, self.calls = plan.starts_reasoning, 0
        self._reading = self._read()

    def push(self, text: str, is_last: bool = False) -> list[Piece]:
        self._scanner.text += text
        self._scanner.has_ended = is_last
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _emit(self, kind: Kind, text: str, call_id: str = "") -> None:
        if text := self._plan.markers.as_text(text):
            self._pieces.append(Piece(kind, text, call_id))

    def _read(self) -> Reading[None]:
        plan, scanner = self._plan, self._scanner
        if plan.reasoning and (self.is_reasoning or (yield from scanner.accept([plan.reasoning.open], True))):
            self.is_reasoning = True
            yield from scanner.skip_space()
            yield from scanner.until([plan.reasoning.close], partial(self._emit, "reasoning"), trims=True)
            scanner.take(len(plan.reasoning.close))
            self.is_reasoning = False
            yield from scanner.accept(BREAKS) if plan.has_answer_grammar else scanner.skip_space()

        heads = {head: (name, form) for form in plan.calls for head, name in plan.heads(form.opening, form).items()}
        starts = {
            head if plan.has_answer_grammar or looks_like_text(form) else plan.trigger(form) or form.opening
            for head, (_, form) in heads.items()
        }
        if not ((plan.tools and plan.tools.is_required) or (yield from scanner.peek(starts, True))):
            if plan.before_text:
                yield from scanner.accept([plan.before_text], True)
            triggers = [trigger for form in plan.calls if (trigger := plan.trigger(form))]
            if not (yield from scanner.until(triggers, partial(self._emit, "text"), trims=bool(triggers))):
                return

        head = yield from scanner.accept(heads, True)
        while head is not None and (yield from self._call(*heads[head])):
            if (form := heads[head][1]).between is None:
                return
            following = plan.heads(form.between.removeprefix(end_of_call(form)), form)
            heads = {head: (name, form) for head, name in following.items()}
            head = yield from scanner.accept(heads)

    def _call(self, name: str, form: CallFormat) -> Reading[bool]:
        """From its arguments on. Returns whether it was finished."""
        assert self._plan.tools
        scanner, emit = self._scanner, partial(self._emit, "tool_arguments")
        self._emit("tool_name", name, short_id(f"{self._seed} {self.calls}"))
        if form.tags:
            arguments = yield from read_arguments(scanner, form.tags, self._plan.tools.parameters[name])
            rest = arguments is not None and json.dumps(arguments, ensure_ascii=False)
        else:
            rest = (yield from scanner.json(emit)) and scanner.take(1)
        if not rest or (yield from scanner.accept([end_of_call(form)])) is None:
            return False
        emit(rest)
        self.calls += 1
        return True
