"""What a request's options ask of its reply, checked once for all of its prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from infopt.errors import UsageError
from infopt.runtime.decoding.constraints.grammar import Answer, reply_grammar
from infopt.runtime.decoding.constraints.matcher import Grammar
from infopt.runtime.decoding.constraints.schemas import Schema, checked_schema, resolved
from infopt.runtime.decoding.constraints.vocabulary import Vocabulary
from infopt.runtime.decoding.messages import plain_data
from infopt.runtime.decoding.options import GenerationOptions
from infopt.runtime.decoding.replies.markers import STAND_IN
from infopt.runtime.decoding.replies.plan import ReplyPlan
from infopt.runtime.decoding.replies.tools import ToolChoice, checked_tools, tool_choice
from infopt.runtime.decoding.text import Tokenizer

_BARE = {"type", "properties", "required"}
_ENDING_TOKENS = 64
"""So many of a prompt's last tokens hold any marker that it ends with."""


@dataclass(frozen=True)
class Rules:
    options: GenerationOptions
    answer: Answer | None
    tools: ToolChoice | None
    variables: dict[str, Any]
    """For the chat template."""

    @classmethod
    def of(cls, options: GenerationOptions, context: int | None) -> Self:
        schema, answer = options.json_schema, None
        if schema is not None:
            schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
            answer = Answer(checked_schema(schema, "The schema"))
        elif options.regex is not None or options.grammar is not None:
            answer = Answer(regex=options.regex, grammar=options.grammar)
        if options.tool_choice == "none":  # The model is not shown the tools, and cannot open a call.
            return cls(
                options, answer, ToolChoice({}, False, False) if options.tools else None, options.chat_template_kwargs
            )
        tools = checked_tools(plain_data(options.tools, context))
        if choice := tool_choice(tools, options.tool_choice, options.parallel_tool_calls):
            choice = replace(choice, parameters={name: _parameters(name, x) for name, x in choice.parameters.items()})
        shown = {"tools": tools} if tools else {}
        return cls(options, answer, choice, options.chat_template_kwargs | shown)

    def plan(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> ReplyPlan:
        """For the reply to a chat. The prompt's end may open the reasoning, or close it to turn it off."""
        markers, tools, eos = tokenizer.markers, self.tools, self.options.ending_tokens
        form, ending = markers.format, markers.with_stand_ins(tokenizer.spelled(prompt[-_ENDING_TOKENS:]).rstrip())
        reasoning = None if form.reasoning and ending.endswith(form.reasoning.close) else form.reasoning
        calls = []
        for each in form.calls if tools and tools.parameters else ():
            ends = [at for at, character in enumerate(each.closing) if markers.token_ids.get(character) in eos]
            # A model that was never trained on calls would go on making them, since it may write nothing else.
            between = each.between if tools and tools.is_parallel and (form.shows_tools or form.shows_calls) else None
            calls.append(replace(each, closing=each.closing[: min(ends, default=None)], between=between))
        return ReplyPlan(
            markers=markers,
            reasoning=reasoning,
            starts_reasoning=reasoning is not None and ending.endswith(reasoning.open),
            before_text="" if self.options.continue_final_message else form.before_text,
            calls=tuple(calls),
            tools=tools,
            has_answer_grammar=self.answer is not None,
        )

    def grammar(self, plan: ReplyPlan | None, vocabulary: Callable[[], Vocabulary], before: str = "") -> Grammar | None:
        """None if the reply is free. `vocabulary` is slow the first time."""
        has_budget = plan and plan.reasoning and self.options.reasoning_budget is not None
        bars_calls = plan and self.tools and STAND_IN.match(plan.markers.format.calls[0].opening)
        if not (self.answer or (plan and plan.calls) or bars_calls or has_budget):
            return None
        try:
            return Grammar(reply_grammar(plan, self.answer, before), vocabulary(), self._subject)
        except UsageError:
            for name, parameters in self.tools.parameters.items() if self.tools else ():  # To name the one at fault.
                Grammar(reply_grammar(None, Answer(parameters)), vocabulary(), f"The schema of the tool '{name}'")
            raise

    @property
    def _subject(self) -> str:
        if self.answer is None:
            return "The tools"
        return "The regex" if self.answer.regex is not None else "The grammar" if self.answer.grammar else "The schema"


def _parameters(tool: str, schema: Schema) -> Schema:
    """Always that of an object. With empty `properties`, or an empty schema, the tool takes no arguments."""
    if (checked := checked_schema(schema, f"The schema of the tool '{tool}'")) is False:
        raise UsageError(f"The schema of the tool '{tool}' allows no arguments.")
    definitions = {keyword: checked[keyword] for keyword in ("$defs", "definitions") if keyword in checked}
    checked = {"type": "object", **resolved(checked, checked), **definitions}
    if not checked.get("properties") and not checked.get("required") and checked.keys() <= _BARE:
        checked["additionalProperties"] = "properties" not in checked and bool(schema)
    return checked
