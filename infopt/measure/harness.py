"""An artifact as a model for lm-evaluation-harness."""

import hashlib
from typing import Any

import numpy as np

from infopt.errors import UsageError
from infopt.runtime.loading import load
from infopt.runtime.model import Model
from infopt.support.files import PathLike

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise UsageError("This needs lm-evaluation-harness: pip install '.[eval]' in infopt's folder.") from error
from tqdm import tqdm


@register_model("infopt")
class HarnessModel(TemplateLM):
    """`path` is an artifact's folder, or a loaded model. Scoring sees at most `max_length` tokens at a time."""

    def __init__(
        self,
        path: PathLike | Model,
        max_length: int = 2048,
        threads: int | None = None,
        backend: str = "auto",
        *,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
    ) -> None:
        """The harness passes the last three to every model. They mean nothing to this one.

        Its `device` is "cuda:0" even where there is no GPU. For CUDA, give a model that was loaded there.
        """
        super().__init__()
        self._model = path if isinstance(path, Model) else load(path, threads=threads, backend=backend)
        self._tokenizer = self._model.engine.inputs.require_tokenizer("The harness")
        self.max_length = min(max_length, self._model.max_context)
        self._start = self._model.engine.executor.signature.start_token
        self.backend = "causal" if self._start is None else "seq2seq"  # By which the harness tokenizes a pair.

    @property
    def eot_token_id(self) -> int:
        return self._special_token("eos_token")

    @property
    def prefix_token_id(self) -> int:
        return self._special_token("bos_token", "eos_token")

    @property
    def tokenizer_name(self) -> str:
        return hashlib.sha256(repr(self._model.engine.artifact.text_files).encode()).hexdigest()[:16]

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the harness wants the last message continued, so that is left open."""
        return self._tokenizer.render_chat(chat_history, add_generation_prompt, continues=not add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **unused: Any) -> list[int]:
        if add_special_tokens is None:  # A chat template may have written the BOS already.
            bos = self._model.engine.artifact.manifest.special_tokens.get("bos_token")
            add_special_tokens = not (bos and string.startswith(bos))
        return self._tokenizer.encode_rendered(string, add_special_tokens)

    def _loglikelihood_tokens(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        return [self._score(context, ending) for _, context, ending in tqdm(requests, disable=disable_tqdm)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in tqdm(requests, disable=disable_tqdm):
            ids = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1)
            totals.append(sum(self._score(*make_disjoint_window(window))[0] for window in windows))
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        return [self._generate(*request.args) for request in tqdm(requests, disable=disable_tqdm)]

    def _score(self, context: list[int], ending: list[int]) -> tuple[float, bool]:
        """The log probability of `ending`, and whether greedy decoding gives it."""
        if not ending:
            return 0.0, True
        if len(ending) > self.max_length:
            raise UsageError(f"A continuation has {len(ending)} tokens, and max_length is {self.max_length}.")
        if self._start is None:
            logits = self._model.logits((context + ending)[-self.max_length - 1 : -1], last=len(ending))
        else:
            logits = self._model.logits([self._start, *ending[:-1]], source=context[-self.max_length :])
        logits -= logits.max(1, keepdims=True)
        chosen = logits[np.arange(len(ending)), ending]
        return float((chosen - np.log(np.exp(logits, out=logits).sum(1))).sum()), bool((chosen == 0).all())

    def _generate(self, context: str, settings: dict[str, Any]) -> str:
        options = dict(normalize_gen_kwargs(settings, default_max_gen_toks=256))
        count, stop = options.pop("max_gen_toks"), [text for text in options.pop("until") if text]
        if eos := self._model.engine.artifact.manifest.special_tokens.get(
            "eos_token"
        ):  # As the harness does for others.
            stop.append(eos)
        if not options.pop("do_sample"):
            options["temperature"] = 0
        options.setdefault("seed", int(np.random.randint(2**31)))  # The harness seeds NumPy.
        if (room := self._model.max_context - count * (self._start is None)) < 1:
            raise UsageError(f"The task asks for {count} new tokens, and the context holds {self._model.max_context}.")
        prompt = self.tok_encode(context)[-room:] or [self.prefix_token_id]
        out = self._model.generate(prompt, count, stop=stop, **options)
        # Tasks are written for an answer that is decoded alone, for which some tokenizers drop the first space.
        return out.text if self._tokenizer.decode(out.token_ids).startswith(" ") else out.text.removeprefix(" ")

    def _special_token(self, *roles: str) -> int:
        for role in roles:
            if (token := self._tokenizer.special_id(role)) is not None:
                return token
        raise UsageError(f"The task needs the tokenizer's {' or '.join(roles)}, and it has none.")
