"""Makes of plain text what an encoder is calibrated and measured on: texts, or for a cross-encoder, rankings."""

import itertools
import random
import re
from collections.abc import Iterable, Sequence

from infopt.calibration.samples import Conversation, Sample
from infopt.ir.signature import Signature
from infopt.runtime.encoding.executor import Text
from infopt.runtime.encoding.inputs import EncoderInputs, Input

RANKED_TOGETHER, _QUERY_WORDS = 10, 8
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+(?=[A-Z])")


def paragraphs(samples: Iterable[Sample]) -> list[Input]:
    """A text is cut at its line breaks if it is the only one, as that of a plain file is."""
    found = ["\n".join(message["content"] for message in x) if isinstance(x, Conversation) else x for x in samples]
    if len(found) == 1 and isinstance(found[0], str):
        return [line.strip() for line in found[0].split("\n") if line.strip()]
    return [*found]


def sentences(passages: Iterable[str]) -> list[Input]:
    return [sentence for passage in passages for sentence in _SENTENCE_END.split(passage)]


def random_ids(sizes: Signature, seed: int) -> list[Input]:
    """For a model that has no tokenizer."""
    generator, length = random.Random(seed), min(32, sizes.max_context)
    return [generator.choices(range(sizes.vocabulary), k=length) for _ in range(2 * RANKED_TOGETHER)]


def groups(given: Sequence[Input], inputs: EncoderInputs, task: str) -> list[list[Text]]:
    """For a cross-encoder, neighbours are ranked for a query: the first words of the longest among them."""
    bounds = range(0, max(len(given) - 1, 1), RANKED_TOGETHER)  # A last text does not stand alone.
    found = []
    for start, stop in itertools.pairwise([*bounds, len(given)]):
        texts = [each for each in given[start:stop] if isinstance(each, str)]
        if task == "rerank" and texts:
            found.append(inputs.pairs(" ".join(max(texts, key=len).split()[:_QUERY_WORDS]), texts))
        else:
            found.append(inputs.texts(given[start:stop], inputs.prompt() if texts else ""))
    return found
