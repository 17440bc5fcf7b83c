"""Turns prompts and options into requests: checks them, applies the chat template and tokenizes."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from infopt.artifact.folder import Artifact
from infopt.errors import ContextError, UsageError, unknown
from infopt.ir.signature import MAIN
from infopt.runtime.decoding.constraints.matcher import Grammar
from infopt.runtime.decoding.constraints.rules import Rules
from infopt.runtime.decoding.constraints.vocabulary import Vocabulary
from infopt.runtime.decoding.messages import Messages
from infopt.runtime.decoding.options import GenerationOptions, default_options
from infopt.runtime.decoding.replies.plan import ReplyPlan
from infopt.runtime.decoding.text import Tokenizer
from infopt.runtime.encoding.encoder import wrong_task
from infopt.runtime.encoding.inputs import EncoderInputs
from infopt.runtime.executor import NO_ADAPTER
from infopt.runtime.locks import made_once
from infopt.runtime.request import Request
from infopt.runtime.state.static import Conditioned, SourceSequence, source_of

Prompt = str | Messages | Sequence[int]
"""Text that is used as it is, chat messages for the model's template, or token ids. An encoder-decoder takes it as its
source."""

MAX_SAMPLES = 128
_MOST_TOKENIZED = 2**17


class InputProcessor:
    """Any thread may use it, even during a step."""

    def __init__(self, artifact: Artifact, max_context: int, adapters: Sequence[str] = ()) -> None:
        self.adapters = list(adapters)
        text = artifact.text_files
        self.tokenizer = Tokenizer(text) if text.tokenizer else None
        self.defaults = default_options(artifact.manifest.generation, self.tokenizer)
        """The model's own generation options."""
        self.max_context, self._vocabulary = max_context, artifact.manifest.signature.vocabulary
        self._signature = signature = artifact.manifest.signature
        self._logits = signature.graphs[MAIN].logits
        self._sources = EncoderInputs(text, signature.encoder) if signature.encoder else None

    def requests(
        self,
        prompts: Iterable[Prompt],
        samples: int,
        options: Mapping[str, Any],
        group: Hashable = None,
        for_beams: bool = False,
    ) -> list[Request]:
        """`samples` in a row for each prompt. They form a new group for fair scheduling, unless one is named."""
        if not isinstance(samples, int) or not 1 <= samples <= MAX_SAMPLES:
            raise UsageError(f"n must be a whole number from 1 to {MAX_SAMPLES}, not {samples!r}.")
        checked = self.options(options)
        if for_beams:
            checked.check_beams()
        elif checked.num_beams > 1 and options.get("num_beams") is not None:
            raise UsageError("Beams cannot be a single request or part of another strategy. Use `generate` for them.")
        elif checked.num_beam_groups > 1 and options.get("num_beam_groups") is not None:
            raise UsageError("num_beam_groups needs num_beams, of which it must be a divisor.")
        rules = Rules.of(checked, self.max_context)
        # An encoder-decoder has never seen an output without it.
        opening = self.tokenizer.hidden_opening if self._sources and self.tokenizer and rules.answer else ""
        grammar = functools.cache(lambda plan: rules.grammar(plan, lambda: self._grammar_vocabulary, opening))
        requests = [
            request for prompt in prompts for request in self._samples(prompt, samples, checked, rules, grammar)
        ]
        for request in requests:
            request.group = requests[0].group if group is None else group
        return requests

    def encode(self, prompt: Any, continues: bool = False, variables: Mapping[str, Any] | None = None) -> list[int]:
        """The token ids of a `Prompt`. With `continues`, a chat's last message is left open.

        For an encoder-decoder they are the source of the result, which has just the start token.
        """
        if self._sources is None or isinstance(prompt, Conditioned):
            return self._encode(prompt, continues, variables)
        if self._signature.task != "generate":
            raise wrong_task(self._signature.task, "generate")
        if not (isinstance(prompt, str) and prompt) or continues or variables:
            prompt = self._encode(prompt, continues, variables)
        (text,) = self._sources.texts([prompt])
        self._sources.warn_of_cuts(text.was_cut, 1)
        source = SourceSequence(np.array(text.ids), self._sources.cut_notice(1, 1) if text.was_cut else None)
        assert self._signature.start_token is not None
        return Conditioned([self._signature.start_token], source)

    def decoder_ids(self, token_ids: Sequence[int], source: Prompt | None) -> list[int]:
        """Checked, and joined with the `source` that an encoder-decoder needs."""
        ids = self._encode(token_ids)
        found = source_of(ids if source is None else self.encode(source))
        if self._sources and found is None:
            raise UsageError("An encoder-decoder's logits depend on a source. Give it as source=.")
        if source is not None and found is None:
            raise UsageError("Only an encoder-decoder takes a source.")
        return ids if found is None else Conditioned(ids, found)

    def _encode(self, prompt: Any, continues: bool = False, variables: Mapping[str, Any] | None = None) -> list[int]:
        if _is_chat(prompt):
            ids = self.require_tokenizer("A chat").encode_chat(prompt, True, continues, self.max_context, variables)
        elif variables:
            raise UsageError("Tools and chat_template_kwargs need chat messages, rather than a text or token ids.")
        elif continues:
            raise UsageError("continue_final_message needs chat messages. Any other prompt is continued anyway.")
        elif isinstance(prompt, str):
            ids = self._tokenize(prompt) if prompt else []
        else:
            ids = self._token_ids(prompt)
        if not ids:
            raise UsageError("The prompt is empty.")
        if len(ids) > self.max_context:
            raise self._overlong(len(ids))
        self._require_known(ids)
        return Conditioned(ids, prompt.source) if isinstance(prompt, Conditioned) else ids

    def tokenize(self, prompt: str | Messages, options: Mapping[str, Any]) -> list[int]:
        """The ids that a request would start from. They may be more than the context holds, so that it can be cut."""
        tokenizer, most = self.require_tokenizer("Tokenizing"), max(self.max_context, _MOST_TOKENIZED)
        if isinstance(prompt, str):
            tokenizer.refuse_overlong(prompt, most)
            return tokenizer.encode(prompt, options.get("add_special_tokens", True))
        variables = Rules.of(checked := self.options(options), most).variables
        return tokenizer.encode_chat(prompt, True, checked.continue_final_message, most, variables)

    def adapter_number(self, name: str | None) -> int:
        if name is None:
            return NO_ADAPTER
        if not self.adapters:
            raise UsageError(f"There is no adapter {name[:100]!r}, since the model was loaded without any.")
        if name not in self.adapters:
            raise unknown("adapter", name, self.adapters)
        return self.adapters.index(name) + 1

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise UsageError(f"{purpose} needs a tokenizer, and this model has none. Pass tokenizer= to optimize.")
        return self.tokenizer

    def options(self, asked: Mapping[str, Any]) -> GenerationOptions:
        """Checked, with the model's own for those that are left out."""
        given = {name: value for name, value in asked.items() if value is not None}
        options = GenerationOptions(**self.defaults | given)
        if options.prompt_logprobs and self._sources:
            raise UsageError("An encoder-decoder does not predict its prompt, so that has no log probabilities.")
        if options.stop:
            self.require_tokenizer("A stop string")
        for name in ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"):
            if name in given:
                self._require_known(np.hstack([0, *getattr(options, name)]).tolist(), f" in {name}")
        for name in ("forced_bos_token_id", "forced_eos_token_id"):
            self._require_known([getattr(options, name) or 0], f" in {name}")
        if wrong := [token for token in options.logit_bias if token >= self._logits]:
            raise UsageError(f"Token id {wrong[0]} in logit_bias is out of range: the last is {self._logits - 1}.")
        return options

    def _samples(
        self,
        prompt: Prompt,
        samples: int,
        options: GenerationOptions,
        rules: Rules,
        grammar: Callable[[ReplyPlan | None], Grammar | None],
    ) -> list[Request]:
        ids, tokenizer = self.encode(prompt, options.continue_final_message, rules.variables), self.tokenizer
        plan = rules.plan(tokenizer, ids) if tokenizer and _is_chat(prompt) else None
        # A tokenizer that marks spaces drops the one that a reply starts with, but a grammar counts it.
        is_reply = bool(self._sources) or (_is_chat(prompt) and not (options.continue_final_message or rules.answer))
        if grammar(plan) and options.forces_tokens:  # A grammar knows only of text, and says itself when to end.
            ids += [options.forced_bos_token_id] if options.forced_bos_token_id is not None and len(ids) == 1 else []
            options = options.model_copy(update={"forced_bos_token_id": None, "forced_eos_token_id": None})
        adapter = self.adapter_number(options.adapter)
        new = functools.partial(Request, ids, options, tokenizer, self.max_context, adapter=adapter)
        return [new(sample, is_reply, plan, grammar(plan)) for sample in range(samples)]

    @made_once
    def _grammar_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.require_tokenizer("A grammar"), self._logits)

    def _tokenize(self, text: str) -> list[int]:
        tokenizer = self.require_tokenizer("A text prompt")
        tokenizer.refuse_overlong(text, self.max_context)
        return tokenizer.encode(text)

    def _token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, bytes):
            raise UsageError("A prompt cannot be bytes. Decode it first.")
        try:
            ids = [operator.index(token) for token in itertools.islice(prompt, self.max_context + 1)]
        except TypeError:
            raise UsageError("A prompt is a string, a list of chat messages or a flat list of token ids.") from None
        if len(ids) > self.max_context:
            raise self._overlong(len(prompt) if isinstance(prompt, Sized) else f"over {self.max_context}")
        return ids

    def _overlong(self, tokens: int | str) -> ContextError:
        return ContextError(f"The prompt has {tokens} tokens, and the model's context holds {self.max_context}.")

    def _require_known(self, ids: Iterable[int], place: str = "") -> None:
        vocabulary = self._vocabulary
        if (wrong := next((token for token in ids if not 0 <= token < vocabulary), None)) is not None:
            raise UsageError(
                f"Token id {wrong}{place} is out of range: the model's ids run from 0 to {vocabulary - 1}."
            )


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
