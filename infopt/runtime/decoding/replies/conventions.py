"""What models are documented to write, where their templates do not show it. Markers select these, not model names."""

from collections.abc import Collection
from dataclasses import replace

from infopt.artifact.reply_format import TAGGED_JSON, CallFormat, Delimiters, Tags

_REASONING = (Delimiters("<think>", "</think>"), Delimiters("[THINK]", "[/THINK]"))

_CALLS = {
    # Granite 3
    "<|tool_call|>": CallFormat('<|tool_call|>[{"name": "', '", "arguments": ', "}]", '}, {"name": "'),
    # LFM2
    "<|tool_call_start|>": CallFormat(
        "<|tool_call_start|>[", "(", ")]<|tool_call_end|>", "), ", Tags("", None, Delimiters("=", ""), ", ")
    ),
    "<tool_call>": TAGGED_JSON,
}


def reasoning(source: str) -> Delimiters | None:
    """Many templates name these only to cut the reasoning out of earlier turns."""
    return next((each for each in _REASONING if each.open in source or each.close in source), None)


def calls(added_tokens: Collection[str]) -> CallFormat | None:
    return next((form for marker, form in _CALLS.items() if marker in added_tokens), None)


def spellings(form: CallFormat, source: str) -> tuple[CallFormat, ...]:
    """The template's own, and any other that its models use as well."""
    if form.middle.startswith("<|channel|>commentary"):  # In OpenAI's harmony, the recipient may follow the channel.
        opening, middle = f"<|channel|>commentary {form.opening}", " <|constrain|>json<|message|>"
        return form, replace(form, opening=opening, middle=middle)
    if form.opening.startswith("{") and "<|python_tag|>" in source:  # Llama 3 may announce a call with this.
        return form, replace(form, opening=f"<|python_tag|>{form.opening}")
    if form == _CALLS["<|tool_call|>"]:  # Granite 3.1 often spells its marker out, without the bars.
        return form, replace(form, opening=form.opening.replace("|", ""))
    return (form,)
