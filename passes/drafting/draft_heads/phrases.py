"""Averages the model's predictions over each short context in its text."""

import numpy as np
from numpy.typing import NDArray

from infopt.calibration.recorder import Transcript
from infopt.ir.draft_tables import LONGEST_CONTEXT, DraftTables, longer_key
from infopt.runtime.speculation.drafter import DRAFT_TOP_K

MAX_CONTEXTS = 2**19
"""12 MiB. The commonest are kept."""
_PLACES = 3
_LEAST_PERCENT = 8


def count_phrases(text: Transcript, vocabulary: NDArray[np.int32], temperature: float) -> DraftTables:
    rows, keys = _contexts(text)
    contexts, owners, counts = np.unique(keys, return_inverse=True, return_counts=True)

    # One sum for each pair of a context and a token.
    top_ids, shares = text.top_ids[rows, :DRAFT_TOP_K], text.probabilities(temperature)[rows, :DRAFT_TOP_K]
    span = int(text.top_ids.max()) + 1
    pairs, which = np.unique(owners[:, None] * span + top_ids, return_inverse=True)
    owners, following = np.divmod(pairs, span)
    means = np.rint(100 * np.bincount(which.ravel(), shares.ravel()) / counts[owners])

    order = np.lexsort((-means, owners))
    places = np.arange(len(owners)) - np.searchsorted(owners, owners)
    chosen = (places < _PLACES) & (means[order] >= _LEAST_PERCENT)
    tokens, percents = np.zeros((len(contexts), _PLACES), np.int32), np.zeros((len(contexts), _PLACES), np.uint8)
    tokens[owners[chosen], places[chosen]] = following[order][chosen]
    percents[owners[chosen], places[chosen]] = means[order][chosen]

    # A context's ending is as common and has a smaller key, so it is kept too. The drafter relies on that.
    kept = np.sort(np.argsort(-counts, kind="stable")[:MAX_CONTEXTS])
    return DraftTables(
        vocabulary, contexts[kept], counts[kept].clip(max=255).astype(np.uint8), tokens[kept], percents[kept]
    )


def _contexts(text: Transcript) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row once for each length of context that it has, and those contexts' keys."""
    rows, keys, found = np.arange(len(text.tokens)), np.zeros(len(text.tokens), np.int64), []
    for length in range(LONGEST_CONTEXT):
        has_more = text.places[rows] > length
        rows = rows[has_more]
        keys = longer_key(keys[has_more], length, text.tokens[rows - length - 1].astype(np.int64))
        found.append((rows, keys))
    return np.concatenate([rows for rows, _ in found]), np.concatenate([keys for _, keys in found])
