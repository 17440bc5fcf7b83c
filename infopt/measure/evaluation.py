"""Measures how far a compiled model's predictions are from its source's."""

import itertools
import logging
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from infopt.artifact.manifest import Source
from infopt.calibration.encoder_decoders import outputs, transcribed
from infopt.calibration.encoder_texts import RANKED_TOGETHER, groups, paragraphs
from infopt.calibration.samples import as_chats
from infopt.capture.encoder import float_encoder
from infopt.capture.float_halves import float_halves
from infopt.capture.float_model import float_model
from infopt.capture.sources.adapters import Adapter
from infopt.capture.sources.loading import Loaded, find_source, load_reference
from infopt.errors import UsageError
from infopt.measure.agreement import Agreement, agreement
from infopt.runtime.encoding.encoder import Encoder
from infopt.runtime.encoding.inputs import listed
from infopt.runtime.executor import shared_length
from infopt.runtime.model import Model
from infopt.runtime.speech.audio import recordings
from infopt.runtime.speech.features import unframed
from infopt.runtime.state.static import source_of
from infopt.support.progress import Progress
from infopt.support.torch_threads import torch_threads

_log = logging.getLogger("infopt")

WINDOW_TOKENS, _LONGEST_WINDOW = 512, 4096
_CHARACTERS_PER_TOKEN = 32
"""No more of a long text is tokenized than the windows would take at this rate."""
_REPLY_TOKENS = 256

_Scored = tuple[list[int], int]
"""Tokens, and the first position whose prediction counts."""
_Logits = Callable[[list[int]], torch.Tensor]
"""Gives the reference's, after each of some tokens."""


@dataclass(frozen=True)
class Quality:
    """Over the second half of each window, where every token has context, or over each chat's reply. KL is in nats."""

    windows: int
    tokens: int
    kl_mean: float
    kl_standard_error: float | None
    """Of the windows' means, since neighbouring tokens are not independent. None for a single window."""
    kl_p99: float
    top1_agreement: float
    perplexity: float
    reference_perplexity: float
    reference: str = ""
    """The model that was compared with, and whether it has the weights that were compiled."""


def evaluate(
    model: Model,
    text: str | Iterable[Any],
    *,
    reference: Any = None,
    windows: int = 16,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> Any:
    """Compare `model`, as its backend runs it, with `reference` in float32 on the start of `text`.

    The result is a `Quality`. For an encoder it is an `Agreement`, on the lines of `text` or on a list of texts, ten
    of which count as a window. An encoder-decoder is scored on its own output for each line, or for each 30 seconds of
    the recordings that `text` then names, and each of those counts as a window.

    Args:
        text: Or chats, each a list of messages, or a dict of `messages` and `tools`. The assistant's last message
            is scored. Where a chat ends without one, the compiled model writes it.
        reference: A Hub id, a folder or a loaded transformers model. The default is the artifact's source, at the
            commit that was compiled. That is refused if its weights are not those that were compiled.
        windows: The most windows of 512 tokens to score. Under a token budget or sparse attention, they are twice
            as long as what a token reads, up to 4,096. A chat counts as one.
    """
    if windows < 1:
        raise UsageError(f"windows must be 1 or more, not {windows}.")
    progress = progress or Progress()
    if isinstance(model.runner, Encoder):
        with torch_threads(model.threads):
            return _agreement(model.runner, text, reference, windows, trust_remote_code, progress)
    if model.engine.executor.signature.encoder:
        with progress.working("Writing the outputs"):
            scored = _outputs(model, text, windows)
    else:
        scored = _windows(model, text, windows) if isinstance(text, str) else _replies(model, text, windows, progress)
    with progress.working("Loading the reference"):
        loaded, description = _load_reference(model.engine.artifact.manifest.source, reference, trust_remote_code)
        if loaded.has_two_halves != bool(model.engine.executor.signature.encoder):
            raise UsageError(f"Of the compiled model and the reference, {description}, only one has an encoder.")
        source = _both_halves(loaded) if loaded.has_two_halves else _decoder(loaded, max(len(x) - 1 for x, _ in scored))
    with torch_threads(model.threads):
        scores = [_score(model, source, *each).double() for each in progress.track(scored, "Scoring")]
    divergence, agreement, surprise, reference_surprise = torch.cat(scores, 1)
    spread = sum(float((each[0] - divergence.mean()).sum()) ** 2 for each in scores) / divergence.numel() ** 2
    return Quality(
        windows=len(scored),
        tokens=divergence.numel(),
        kl_mean=divergence.mean().item(),
        kl_standard_error=math.sqrt(spread * len(scored) / (len(scored) - 1)) if len(scored) > 1 else None,
        kl_p99=divergence.quantile(0.99).item(),
        top1_agreement=agreement.mean().item(),
        perplexity=surprise.mean().exp().item(),
        reference_perplexity=reference_surprise.mean().exp().item(),
        reference=description,
    )


@torch.no_grad()
def _agreement(
    encoder: Encoder, text: Any, reference: Any, windows: int, trust_remote_code: bool, progress: Progress
) -> Agreement:
    given = paragraphs([text]) if isinstance(text, str) else listed(text, "The texts")
    if len(given) < 2:
        raise UsageError("An encoder is measured on two or more texts, one to a line. A hundred give a steady figure.")
    grouped = groups(given[: windows * RANKED_TOGETHER], encoder.inputs, encoder.task)
    with progress.working("Loading the reference"):
        loaded, description = _load_reference(encoder.artifact.manifest.source, reference, trust_remote_code)
        if loaded.encoder is None or (loaded.encoder.ending is None) != (encoder.task == "rerank"):
            raise UsageError(f"The reference, {description}, does not {encoder.task}.")
        source = float_encoder(loaded.model, loaded.encoder, encoder.inputs.max_context)
    found, expected = [], []
    for group in progress.track(grouped, "Scoring"):
        found.append(encoder.run(group))
        expected.append(np.stack([source.result(each.ids, each.token_types, each.unpooled) for each in group]))
        if found[-1].shape != expected[-1].shape:
            raise UsageError(f"The reference's results are not {encoder.width} wide, as the compiled model's are.")
    return replace(agreement(encoder.task, found, expected), reference=description)


def _decoder(loaded: Loaded, context: int) -> _Logits:
    source = float_model(loaded.model, context)
    return lambda ids: source(torch.tensor([ids]), torch.arange(len(ids))[None])[0]


def _both_halves(loaded: Loaded) -> _Logits:
    encoder, decoder = float_halves(loaded.model, None, None)

    def logits(ids: list[int]) -> torch.Tensor:
        source = source_of(ids)
        assert source
        given = torch.tensor(source.tokens if source.ids else unframed(source.tokens))
        return decoder(torch.tensor([ids]), None, encoder.hidden(given[None]))[0]

    return logits


def _outputs(model: Model, given: Any, count: int) -> list[_Scored]:
    if model.task == "transcribe":
        is_path = isinstance(given, str | os.PathLike)
        sequences = transcribed(model, (recordings(given) or [given]) if is_path else given, count)
    else:
        sequences = outputs(
            model, (paragraphs([given]) if isinstance(given, str) else listed(given, "The texts"))[:count]
        )
    if not (scored := [(ids, 0) for ids in sequences if len(ids) > 1]):
        raise UsageError("The model wrote nothing to score. Give it some texts like its usual ones, one to a line.")
    return scored


def _windows(model: Model, text: str, windows: int) -> list[_Scored]:
    signature = model.engine.executor.signature
    budget, sparse_after = signature.token_budget, signature.sparse_after or 0
    size = min(max(WINDOW_TOKENS, 2 * budget.tokens if budget else 0, 2 * sparse_after), _LONGEST_WINDOW)
    ids = model.engine.inputs.require_tokenizer("Evaluation").encode(text[: windows * size * _CHARACTERS_PER_TOKEN])
    size = min(size, model.max_context, len(ids) - 1)
    if budget and size <= budget.tokens:
        _log.warning("Windows of %d tokens fit the cache's budget, so its evictions are not measured.", size)
    if size <= sparse_after:
        _log.warning("Windows of %d tokens are read whole, so sparse attention is not measured.", size)
    if size < 8:
        raise UsageError(f"The text has {len(ids)} tokens, too few to score. A few thousand give a steady figure.")
    return [(ids[start : start + size + 1], size // 2) for start in range(0, len(ids) - size, size)[:windows]]


def _replies(model: Model, rows: Iterable[Any], count: int, progress: Progress) -> list[_Scored]:
    tokenizer, most = model.engine.inputs.require_tokenizer("Evaluation"), min(_LONGEST_WINDOW, model.max_context)
    chats, scored = as_chats((f"Chat {number}", row) for number, row in enumerate(itertools.islice(rows, count), 1)), []
    for chat in progress.track(chats, "Preparing the chats"):
        prompt = tokenizer.encode_chat(asked := chat.as_prompt(), variables=chat.variables)
        if len(prompt) >= most:
            continue
        if asked is chat:
            ids = prompt + model.generate(prompt, _REPLY_TOKENS, temperature=0, num_beams=1).token_ids
        else:
            ids = tokenizer.encode_chat(chat, reply=False, variables=chat.variables)
        if 0 < (shared := shared_length(prompt, ids, most)) < len(ids):
            scored.append((ids[:most], shared - 1))
    if not scored:
        raise UsageError(f"No chat has a reply within its first {most:,} tokens.")
    if left_out := len(chats) - len(scored):
        _log.warning("%d chats have no reply within their first %d tokens, and are left out.", left_out, most)
    return scored


def _load_reference(source: Source, given: Any, trust_remote_code: bool) -> tuple[Loaded, str]:
    """The model, and what to call it."""
    if given is None and not source.name:
        raise UsageError("This model was compiled from one in memory, so name the reference to compare it with.")
    wanted, revision = (source.name, source.revision) if given is None else (given, None)
    adapter = Adapter.find(source.adapter, source.adapter_revision) if given is None and source.adapter else None
    found = find_source(wanted, revision, trust_remote_code, adapter)
    loaded = (model := load_reference(found, trust_remote_code)).source
    name = "a model in memory" if model.model is found else "@".join(filter(None, (loaded.name, loaded.revision)))
    name += f" with the adapter {loaded.adapter}" if loaded.adapter else ""
    if source.weights_digest is None:
        return model, f"{name} (the artifact is too old to say whether these weights were compiled)"
    if loaded.weights_digest == source.weights_digest:
        return model, f"{name} (the weights that were compiled)"
    if given is None:
        raise UsageError(
            f"{name} does not have the weights that were compiled: they were changed in memory first, as by merging "
            "an adapter or casting, or its files have changed since. Name the model to compare with, by --reference "
            "(reference= in Python, which also takes a loaded model)."
        )
    return model, f"{name} (not the weights that were compiled)"


@torch.no_grad()
def _score(model: Model, source: _Logits, ids: list[int], first: int) -> torch.Tensor:
    """For each scored token: the divergence, whether the best guesses agree, and each model's surprise."""
    window = ids[:-1]
    ours = torch.from_numpy(model.logits(window, last=len(window) - first)).log_softmax(-1)
    try:
        theirs = source(window)[first:].log_softmax(-1)
    except IndexError:
        theirs = torch.empty(0)
    if theirs.shape != ours.shape:
        raise UsageError(f"The reference does not have the compiled model's vocabulary of {ours.shape[1]} tokens.")
    following = torch.tensor(ids[first + 1 :])[:, None]
    divergence, agreement = (theirs.exp() * (theirs - ours)).sum(-1), ours.argmax(-1) == theirs.argmax(-1)
    return torch.stack([divergence, agreement, *(-each.gather(1, following)[:, 0] for each in (ours, theirs))])
