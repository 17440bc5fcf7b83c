"""How a chat model writes reasoning and tool calls in a reply. It is data, so that no code knows a model family.

A reply is its reasoning, then its text, then its calls. Any of the three may be missing.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Delimiters:
    open: str
    close: str


@dataclass(frozen=True)
class Tags:
    """Arguments that are written one by one, like `<parameter=city>Paris</parameter>` or `city="Paris"`."""

    before_key: str
    string: Delimiters | None
    """Around a string that follows its key, unescaped. None if strings are JSON like other values."""
    other: Delimiters
    separator: str
    quote: str | None = None
    """If set, a nested object's keys are bare, and a nested string has this on both sides. If not, they are JSON."""
    is_sorted: bool = False
    """Whether keys come in alphabetical order, rather than the schema's."""


@dataclass(frozen=True)
class CallFormat:
    """`opening NAME middle ARGUMENTS`, then `between NAME middle ARGUMENTS` for each further call, then `closing`."""

    opening: str
    middle: str
    closing: str
    between: str | None = None
    """None if the model makes one call at a time."""
    tags: Tags | None = None
    """None if the arguments are a JSON object."""


TAGGED_JSON = CallFormat(
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    closing="}\n</tool_call>",
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
)
"""Hermes's format, the most widely trained. A model that has none of its own is asked for this one."""


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: Delimiters | None = None
    before_text: str = ""
    calls: tuple[CallFormat, ...] = (TAGGED_JSON,)
    """The ways in which the model may write calls. The first is the template's."""
    shows_tools: bool = False
    """Whether the template writes the tools into the prompt. If not, infopt does. So too for the next two."""
    shows_calls: bool = False
    shows_results: bool = False
    needs_short_ids: bool = False
    """Whether the template refuses a call's id unless it is nine letters or digits."""
