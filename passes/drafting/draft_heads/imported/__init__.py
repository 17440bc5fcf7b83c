"""Draft heads that others trained: a checkpoint's own multi-token prediction layer (`mtp`), `eagle` and `medusa`.

Each kind writes its graphs in float, with a `builder`. The `fitting` then rounds them on the model's own hidden states.
"""

import torch

from infopt.calibration.context import Context
from infopt.errors import UsageError
from infopt.ir import Program
from infopt.ir.draft_tables import DraftTables

from .builder import ImportedHead, require_whole_cache
from .eagle import Eagle3
from .files import HeadFiles
from .fitting import Sample, fit
from .medusa import Medusa
from .mtp import MultiTokenLayer

__all__ = ["OWN", "MultiTokenLayer", "import_head", "open_head", "require_whole_cache"]

OWN = "model"
"""The source that stands for the checkpoint's own layer."""


def open_head(source: str) -> ImportedHead:
    """One in a folder or on the Hub."""
    files = HeadFiles.find(source)
    if any(name.startswith("medusa") for name in files.config):
        return Medusa(files)
    if "fc.weight" in files.tensors:
        return Eagle3(files)
    raise UsageError(
        f"{source} is neither an EAGLE-3 head nor a Medusa one: it has no fc.weight and no medusa_num_heads."
    )


def import_head(program: Program, head: ImportedHead, most_tokens: int, context: Context) -> float:
    """Returns its accuracy."""
    head.add_features(program)
    sample = Sample.of(program, context)
    candidates = head.tokens(program)
    rows = sample.popularity[candidates].argsort(descending=True, stable=True)[:most_tokens]
    with context.progress.working("Quantizing the draft head"):
        graphs = head.graphs(program, rows)
        program.graphs |= graphs
        program.draft_tables = DraftTables.without_phrases(candidates[rows].to(torch.int32).numpy())
        accuracy = fit(program, [*graphs], sample, candidates[rows])
    program.prune()
    return accuracy
