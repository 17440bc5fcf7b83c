"""The command that holds a conversation."""

import sys
from typing import Any

from typer import Context

from infopt.cli import options
from infopt.cli.display import Backend, Device, Draft, Rebuild, Threads
from infopt.cli.running import load_model, opening, print_answer
from infopt.errors import UsageError
from infopt.runtime.encoding.encoder import wrong_task
from infopt.runtime.model import Model


def chat(
    context: Context,
    model: options.ModelName,
    system: options.System = None,
    max_new_tokens: options.MaxNewTokens = 512,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    top_n_sigma: options.TopNSigma = None,
    repetition_penalty: options.Penalty = None,
    presence_penalty: options.Presence = None,
    frequency_penalty: options.Frequency = None,
    logit_bias: options.LogitBias = None,
    min_new_tokens: options.MinNewTokens = None,
    no_repeat_ngram_size: options.NoRepeat = None,
    suppress_tokens: options.Suppress = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    reasoning_budget: options.ReasoningBudget = None,
    chat_template_kwargs: options.TemplateKwargs = None,
    speculate: options.Speculate = True,
    passes: options.Passes = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    draft: Draft = None,
    threads: Threads = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    rebuild: Rebuild = False,
) -> None:
    """Talk with a model. /reset starts again, /exit or Ctrl-D leaves, and Ctrl-C stops an answer.

    From a pipe, each line is a message.
    """
    sampling = options.generation_options(context)
    conversation = Conversation(load_model(context), system, sampling)
    if sys.stdin is None:
        return
    if sys.stdin.isatty():
        from infopt.cli.terminal import converse

        converse(conversation.take)
    else:
        for line in sys.stdin:
            if not conversation.take(line.removeprefix("\ufeff").strip()):
                return


class Conversation:
    def __init__(self, model: Model, system: str | None, sampling: dict[str, Any]) -> None:
        if model.task != "generate":
            raise wrong_task(model.task, "generate")
        if not model.engine.inputs.require_tokenizer("A chat").has_chat_template:
            raise UsageError("This model has no chat template. Use `infopt run` to continue a text.")
        self._model, self._system, self._sampling = model, system, sampling
        self._messages = opening(system)

    def take(self, text: str) -> bool:
        """Obey a command or answer a message, and say whether the conversation goes on."""
        if text == "/reset":
            self._messages = opening(self._system)
        elif text and text != "/exit":
            try:
                self._answer({"role": "user", "content": text})
            except UsageError as error:
                print(f"error: {error} Type /reset to start again.", file=sys.stderr)
        return text != "/exit"

    def _answer(self, question: dict[str, str]) -> None:
        """An answer that is interrupted stays in the conversation as far as it got."""
        request = self._model.engine.request([*self._messages, question], **self._sampling)
        try:
            print_answer(self._model, request)
        finally:
            if (text := "".join(request.pieces)) or request.finish_reason:
                self._messages += [question, {"role": "assistant", "content": text}]
