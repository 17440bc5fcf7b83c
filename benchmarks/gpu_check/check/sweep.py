"""The launch shapes to try. Each part of a tuning is timed on steps that it decides, so one build tries one of each."""

import itertools
import math
from collections.abc import Mapping, Sequence

from infopt.backends.tvm.cuda.tuning import AttentionShape, MatmulShape, Tuning

from .timing import Step

_MATMULS = [
    ((1, 1, 1, 8, 4), (2, 2, 1, 8, 2), (2, 4, 1, 8, 1), (4, 4, 2, 2, 1)),
    ((1, 1, 1, 4, 4), (1, 2, 1, 8, 2), (2, 4, 1, 4, 1), (4, 4, 4, 1, 1)),
    ((1, 1, 1, 8, 2), (2, 2, 1, 4, 2), (4, 4, 1, 4, 1), (2, 8, 4, 1, 1)),
    ((1, 1, 1, 16, 2), (2, 2, 1, 16, 1), (2, 8, 1, 8, 1), (4, 4, 1, 4, 1)),
    ((2, 1, 1, 8, 2), (2, 2, 1, 8, 1), (2, 4, 2, 4, 2), (2, 8, 4, 2, 1)),
    ((2, 1, 1, 4, 4), (1, 2, 2, 4, 2), (4, 4, 1, 8, 1), (2, 4, 4, 1, 1)),
    ((2, 1, 1, 16, 2), (4, 2, 1, 8, 1), (2, 4, 2, 2, 1), (2, 4, 2, 2, 1)),
]
"""For each of `_MATMUL_STEPS`, the sizes of a `MatmulShape`."""
_ATTENTIONS = [(4, 1, 256), (4, 2, 256), (4, 1, 512), (2, 1, 512), (4, 1, 128), (2, 2, 1024)]
_ROW_THREADS = [256, 512]

_MATMUL_STEPS = {8: [(1, 64), (8, 64)], 16: [(16, 64)], 64: [(48, 64)], 256: [(256, 0)]}
_ATTENTION_STEPS = [(1, 512), (1, 2048), (8, 2048)]
STEPS = [*itertools.chain(*_MATMUL_STEPS.values()), *_ATTENTION_STEPS]


def candidates(base: Tuning) -> list[Tuning]:
    """The first is `base`. Each of the others changes its matmuls, or its attention, or its row kernels."""
    matmuls = [
        {most: MatmulShape(*sizes, *flags) for most, sizes in zip(_MATMUL_STEPS, row, strict=True)}
        for row in _MATMULS
        for flags in itertools.product((True, False), repeat=2)
    ]
    changes = [
        *({"matmul": each} for each in matmuls),
        *({"attention": AttentionShape(*each)} for each in _ATTENTIONS),
        *({"row_threads": each} for each in _ROW_THREADS),
    ]
    return [base, *(tried for change in changes if (tried := base.model_copy(update=change)) != base)]


def best(tunings: Sequence[Tuning], seconds: Sequence[Sequence[Mapping[Step, float]]]) -> Tuning:
    """From `seconds[model][tuning][step]`, by the geometric mean over the models and over a part's steps."""

    def fastest(part: str, steps: Sequence[Step]) -> Tuning:
        base = tunings[0]
        own = (n for n, each in enumerate(tunings) if each.model_copy(update={part: getattr(base, part)}) == base)
        return tunings[min(own, key=lambda n: math.prod(model[n][step] for model in seconds for step in steps))]

    return Tuning(
        matmul={most: fastest("matmul", steps).matmul[most] for most, steps in _MATMUL_STEPS.items()},
        attention=fastest("attention", _ATTENTION_STEPS).attention,
        row_threads=fastest("row_threads", _MATMUL_STEPS[8]).row_threads,
    )
