"""Turns chat messages into a prompt's text, in which only the template has written control tokens."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

from infopt.artifact.reply_format import ReplyFormat
from infopt.errors import UsageError
from infopt.runtime.decoding.control_tokens import ControlTokens, escaper
from infopt.runtime.decoding.messages import Message, map_strings, strings_in, with_parts, with_parts_joined
from infopt.runtime.decoding.replies.derivation import derive_format
from infopt.runtime.decoding.replies.writing import for_template
from infopt.runtime.decoding.template import ChatTemplate

_TRUSTED = ("system", "developer", "assistant")
"""These may use control tokens that are not special, such as `<think>`. The model writes those, and is told of them."""
_END = "END_OF_THE_MESSAGE_TO_CONTINUE"


class Chat:
    def __init__(self, template: str, special_tokens: Mapping[str, str], controls: ControlTokens) -> None:
        self._template, self._special_tokens, self._controls = ChatTemplate(template), special_tokens, controls

    def derive_format(self, added: Collection[str], response_template: Any = None) -> ReplyFormat:
        def render(messages: list[Message], reply: bool, variables: dict[str, Any]) -> str:
            return self._render(self._with_needed_parts(messages), reply, variables)

        return derive_format(render, self._template.source, added, response_template)

    def render(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        form: ReplyFormat,
        reply: bool,
        continues: bool,
        check: Callable[[str], None],
    ) -> str:
        """The text, with escapes for `ControlTokens.encode`. `check` may refuse it before the work of escaping.

        `variables` are for the template, and include any tools. They are no more trusted than a user's message.
        """
        if any(isinstance(message["content"], list) for message in messages) and self._takes_strings():
            messages = list(map(with_parts_joined, messages))

        def render(messages: list[Message], variables: dict[str, Any]) -> str:
            messages = self._with_needed_parts(for_template(messages, variables.get("tools", []), form))
            variables = {name: value for name, value in variables.items() if name != "tools" or form.shows_tools}
            return self._continued(messages, variables) if continues else self._render(messages, reply, variables)

        check(text := render(messages, variables))
        if (escaped := self._escaped(messages, variables, self._controls.all)) != (messages, variables):
            text = render(*escaped)
        # A template that cuts or joins text can make a control token of pieces that a user has left for it.
        said = "".join(strings_in([[each for each in escaped[0] if each["role"] not in _TRUSTED], escaped[1]]))
        if spelled := [word for word in self._controls.all if word in text and _is_spelled(word, said)]:
            strict = render(*self._escaped(messages, variables, [*{word[0] for word in spelled}, *self._controls.all]))
            if any(text.count(word) > strict.count(word) for word in spelled):
                return strict
        return text

    def _render(self, messages: list[Message], reply: bool, variables: Mapping[str, Any] | None = None) -> str:
        return self._template.render(messages, add_generation_prompt=reply, **self._special_tokens, **variables or {})

    def _with_needed_parts(self, messages: list[Message]) -> list[Message]:
        return [with_parts(each) if each["role"] in self._roles_needing_parts else each for each in messages]

    def _continued(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Up to the end of the last message's content. If the template trims that, so is the text trimmed."""
        last, content = messages[-1], messages[-1]["content"]
        if isinstance(content, str):
            last = last | {"content": f"{content}{_END} "}
        elif content and isinstance(content, list) and isinstance(part := content[-1], dict) and "text" in part:
            last = last | {"content": [*content[:-1], part | {"text": f"{part['text']}{_END} "}]}
        before, end, after = self._render([*messages[:-1], last], False, variables).rpartition(_END)
        if not end:
            raise UsageError("The last message cannot be continued, since the chat template does not write its text.")
        return before if after.startswith(" ") else before.rstrip()

    def _escaped(
        self, messages: list[Message], variables: dict[str, Any], words: list[str]
    ) -> tuple[list[Message], dict[str, Any]]:
        """`words` are for what is not trusted. That includes a call's arguments, which often copy a user's text."""
        said = "".join(strings_in([messages, variables]))
        in_trusted, in_others = escaper(self._controls.special, said), escaper(words, said)
        escaped = [map_strings(each, in_trusted if each["role"] in _TRUSTED else in_others) for each in messages]
        for message, own in zip(messages, escaped, strict=True):
            if "tool_calls" in message:
                own["tool_calls"] = map_strings(message["tool_calls"], in_others)
        return escaped, map_strings(variables, in_others)

    def _takes_strings(self) -> bool:
        """Some templates, made for several media, read only lists of parts."""
        try:
            return _END in self._render([{"role": "user", "content": _END}], reply=False)
        except UsageError:
            return "text" not in self._template.source

    @cached_property
    def _roles_needing_parts(self) -> set[str]:
        """The roles whose text the template drops or refuses as a string, and writes as a list of parts."""
        question = {"role": "user", "content": "Hi"}
        question = question if self._writes([question | {"content": _END}]) else with_parts(question)
        roles = set()
        for role, before, after in (("user", [], []), ("system", [], [question]), ("assistant", [question], [])):
            probe = {"role": role, "content": _END}
            if not self._writes([*before, probe, *after]) and self._writes([*before, with_parts(probe), *after]):
                roles.add(role)
        return roles

    def _writes(self, messages: list[Message]) -> bool:
        try:
            return _END in self._render(messages, reply=False)
        except UsageError:
            return False


def _is_spelled(word: str, text: str) -> bool:
    """Whether its characters occur in order, with anything between them."""
    position = 0
    return all(position := text.find(character, position) + 1 for character in word)
