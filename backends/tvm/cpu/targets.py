"""The kinds of CPU that a build can be made for, and which of them this machine is. None of this needs TVM."""

import platform
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from infopt.errors import unknown
from infopt.support.cpus import host_architecture
from infopt.support.hashing import content_key

X86, ARM = "x86_64", "aarch64"

_NUMPY_NAMES = {"sse4.2": "SSE42", "fma": "FMA3", "dotprod": "ASIMDDP", "neon": "ASIMD"}
"""Where they are not LLVM's in capitals."""
_IDENTITY_FIELDS = {"vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features"}


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    llvm_cpu: str
    features: tuple[str, ...]
    """What a CPU needs to run its builds, in LLVM's names."""

    def missing(self) -> list[str]:
        """What this machine lacks of it."""
        if self.architecture != host_architecture():
            return [self.architecture]
        return [feature for feature in self.features if feature not in host_features()]


_V2 = ("sse4.2", "popcnt")
_V3 = (*_V2, "avx2", "fma", "f16c")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

TARGETS = {
    target.name: target
    for target in (
        Target("x86-64-v4-vnni", X86, "x86-64-v4", (*_V4, "avx512vnni")),
        Target("x86-64-v3-vnni", X86, "x86-64-v3", (*_V3, "avxvnni")),
        Target("x86-64-v4", X86, "x86-64-v4", _V4),
        Target("x86-64-v3", X86, "x86-64-v3", _V3),
        Target("x86-64-v2", X86, "x86-64-v2", _V2),
        Target("armv8-dotprod", ARM, "generic", ("neon", "dotprod")),
        Target("armv8", ARM, "generic", ("neon",)),
    )
}
"""The fastest first."""
_USUAL = ["x86-64-v3", "x86-64-v4-vnni", "armv8-dotprod"]


def named(names: list[str]) -> list[Target]:
    for name in names:
        if name not in TARGETS:
            raise unknown("CPU target", str(name), TARGETS)
    return [target for name, target in TARGETS.items() if name in names]


def fitting() -> list[Target]:
    """Those that this machine can run, the fastest first."""
    return [target for target in TARGETS.values() if not target.missing()]


def common() -> list[Target]:
    """This machine's best, and the usual ones of its architecture."""
    usual = [target for target in named(_USUAL) if target.architecture == host_architecture()]
    return [*fitting()[:1], *usual]


@cache
def host_features() -> frozenset[str]:
    """Of those that targets need. NumPy has asked the CPU and the system, and knows all but AVX-VNNI.

    LLVM cannot be asked: that takes TVM's compiler, and on Arm it never lists the dot product.
    """
    needed = {feature for target in TARGETS.values() for feature in target.features}
    found = {feature for feature in needed if __cpu_features__.get(_NUMPY_NAMES.get(feature, feature.upper()))}
    return frozenset(found | ({"avxvnni"} if "avx_vnni" in _first_cpu().get("flags", "").split() else set()))


@cache
def host_identity() -> str:
    """Differs between any two machines of which one might not run what is tuned for the other."""
    described = [f"{field}: {text}" for field, text in _first_cpu().items() if field in _IDENTITY_FIELDS]
    features = [name for name, is_present in __cpu_features__.items() if is_present]
    return content_key([*(described or [platform.processor()]), *features])[:16]


@cache
def _first_cpu() -> dict[str, str]:
    """As Linux describes it."""
    fields = {}
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        while line := lines.readline().strip():
            field, _, text = line.partition(":")
            fields[field.strip()] = text.strip()
    return fields
