"""What `quantize` offers a search: each mean width, from each set of widths, at each group size and table width."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from infopt.ir import Program
from infopt.ir.outline import Change, Role
from infopt.ir.weights import Encoding, IntegerEncoding
from infopt.ir.weights.packing import PLANES

from .budget import Sensitivities, allocate, by_name, count

_WIDTH_SETS = (tuple(PLANES), (4, 5, 6, 8), (4, 8))
"""A width between the powers of two is slow on some machines, and no faster than the next one up on ONNX Runtime."""
_STEPS_A_BIT = 20
_GROUP_SIZES = (32, 64)
_LEFT_COARSE = 1 / 8
"""About this share of a screen's KL divergence lies outside the tokens that are scored again."""


def options(
    program: Program, sensitivities: Sensitivities, tables: list[str]
) -> Iterator[tuple[dict[str, Any], float, dict[str, int]]]:
    """The options of each, its predicted KL divergence, and its weights' widths."""
    groups = [names for names in sensitivities if names[0] not in tables]
    own, sizes = [sensitivities[names] for names in groups], [count(program, *names) for names in groups]
    of_tables = sum(each for names, each in sensitivities.items() if names[0] in tables)
    fitting = [
        size for size in _GROUP_SIZES if all(program.weights[names[0]].shape[1] % size == 0 for names in sensitivities)
    ]

    bodies: list[tuple[dict[str, Any], list[int]]] = [({"bits": bits}, [bits] * len(groups)) for bits in PLANES]
    for allowed in _WIDTH_SETS:
        means = (step / _STEPS_A_BIT for step in range(allowed[0] * _STEPS_A_BIT, allowed[-1] * _STEPS_A_BIT))
        named = {} if allowed == tuple(PLANES) else {"widths": allowed}
        bodies += [({"bits": x, **named}, allocate(own, sizes, x, allowed)) for x in means if x not in PLANES]
    for body, widths in bodies:
        of_body = sum(each * 4.0**-width for each, width in zip(own, widths, strict=True))
        own_widths = by_name(groups, widths)
        for size, table_bits in itertools.product(fitting or _GROUP_SIZES[:1], PLANES):
            if table_bits >= min(widths):
                kl = _error_factor(size) * (of_body + of_tables * 4.0**-table_bits) / 2
                given = body | {"method": "gptq", "group_size": size, "table_bits": table_bits}
                yield given, kl, own_widths | dict.fromkeys(tables, table_bits)


def screen_kl(sensitivity: float, screen: IntegerEncoding) -> float:
    """What a two-stage head adds, if the head has this sensitivity."""
    return _LEFT_COARSE * _error_factor(screen.group_size) * sensitivity * 4.0**-screen.bits / 2


def _error_factor(group_size: int) -> float:
    """The variance of the rounding error at `bits`, over that of the weights and `4 ** -bits`.

    A step is the group's largest weight over `2 ** (bits - 1)`, and an error's variance is a twelfth of its square. The
    largest of `n` normal values has a mean square of about `2 log n - 1.3`.
    """
    return (2 * math.log(group_size) - 1.3) / 3


class Shares:
    """Says what widths, given by the names of a program's weights, do to its outline."""

    def __init__(self, program: Program, roles: Mapping[str, Role]) -> None:
        totals = Counter[Role]()
        for name, role in roles.items():
            totals[role] += count(program, name)
        self._shares = {name: (role, count(program, name) / totals[role]) for name, role in roles.items()}

    def change(self, widths: Mapping[str, int], group_size: int, calibrates: bool) -> Change:
        formats: dict[Role, dict[Encoding, float]] = defaultdict(lambda: defaultdict(float))
        for name in widths.keys() & self._shares.keys():
            role, share = self._shares[name]
            formats[role][IntegerEncoding(widths[name], group_size)] += share
        return Change(formats=dict(formats), cache_bits=16, calibrates=calibrates)
