"""What an encoder-decoder is calibrated and measured on: sources, each with the output that the model gives it."""

import itertools
from collections.abc import Iterable, Sequence

from infopt.errors import UsageError
from infopt.ir.signature import MAIN
from infopt.runtime.encoding.inputs import Input
from infopt.runtime.model import Model
from infopt.runtime.speech.audio import Audio
from infopt.runtime.state.static import Conditioned

OUTPUT_TOKENS = 64
_MOST_STATIC_BYTES = 2**31
"""Memory holds the static state of every source, in float32."""


def outputs(model: Model, sources: Sequence[Input], seed: int | None = None) -> list[list[int]]:
    """Greedy ones. With a `seed` they are samples that do not end early, which gives a pass more to learn from."""
    prompts = [model.engine.inputs.encode(source) for source in sources]
    sampling = {} if seed is None else {"temperature": 1, "top_k": 0, "top_p": 1, "min_new_tokens": OUTPUT_TOKENS}
    results = model.generate_batch(prompts, OUTPUT_TOKENS, **{"temperature": 0} | sampling, seed=seed, num_beams=1)
    for prompt, result in zip(prompts, results, strict=True):
        prompt += result.token_ids
    return prompts


def transcribed(model: Model, recordings: Iterable[Audio], most: int) -> list[list[int]]:
    """The first windows that have speech."""
    windows = (window for audio in recordings for window in model.transcription().windows(audio) if window)
    if not (found := [window.sequence for window in itertools.islice(windows, most)]):
        raise UsageError("There is no speech in these recordings.")
    return [*found]


def within_memory(model: Model, sequences: list[list[int]]) -> list[list[int]]:
    """The first ones, and at least two."""
    encoder = model.engine.executor.signature.encoder
    assert encoder
    sizes = (4 * encoder.graphs[MAIN].logits * len(x.source) for x in sequences if isinstance(x, Conditioned))
    return sequences[: max(2, sum(total <= _MOST_STATIC_BYTES for total in itertools.accumulate(sizes)))]
