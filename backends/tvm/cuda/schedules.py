"""Maps each kernel onto the GPU's threads, by one of TVM's dlight rules wherever one serves."""

import inspect
import traceback
from enum import Enum
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.dlight import gpu

from infopt.errors import InfoptError

ATTRIBUTE = "infopt.kind"
_SPARSE_OUTPUTS, _SPARSE_THREADS = 8, 128


class Kind(Enum):
    PARALLEL = "parallel"
    """A thread for each result."""
    ROW_SUMS = "row_sums"
    ONE_ROW = "one_row"
    FEW_ROWS = "few_rows"
    MANY_ROWS = "many_rows"
    SPARSE = "sparse"


class _Sparse:
    """dlight's products would read the weights ahead of the test for zero. Here a thread takes a word's outputs."""

    def apply(self, function: tirx.PrimFunc, target: Any, _: bool) -> s_tir.Schedule:
        schedule = s_tir.Schedule(function)
        (block,) = schedule.get_child_blocks(schedule.get_sblock("root"))
        token, part, output, step = schedule.get_loops(block)
        word, lane = schedule.split(output, [None, _SPARSE_OUTPUTS])
        blocks, threads = schedule.split(word, [None, _SPARSE_THREADS])
        schedule.reorder(step, lane)
        schedule.reverse_compute_at(schedule.cache_write(block, 0, "local"), threads)
        for loop, axis in (
            (token, "blockIdx.z"),
            (part, "blockIdx.y"),
            (blocks, "blockIdx.x"),
            (threads, "threadIdx.x"),
        ):
            schedule.bind(loop, axis)
        schedule.unroll(lane)
        schedule.decompose_reduction(block, step)
        return schedule


_RULES = {
    Kind.PARALLEL: [gpu.Fallback()],
    Kind.ROW_SUMS: [gpu.GeneralReduction()],
    Kind.ONE_ROW: [gpu.GEMV(), gpu.Fallback()],  # The first declines a matrix whose rows are a single group.
    Kind.FEW_ROWS: [gpu.LowBatchGEMV(), gpu.Fallback()],
    Kind.MANY_ROWS: [gpu.Matmul()],
    Kind.SPARSE: [_Sparse()],
}


def _name_fileless_frames() -> None:
    """TVM inspects the stack for each of the hundreds of tensor intrinsics that it defines on first use.

    For a frame with no file, `inspect` would search every loaded module each time, which takes over a minute in all.
    """
    callers = {frame.f_code.co_filename: frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)}
    importers = {f"<frozen {name}>": name for name in ("importlib._bootstrap", "importlib._bootstrap_external")}
    parsed = {"<ast>": ""}  # The expressions of TVMScript, which belong to no module.
    inspect.modulesbyfile |= {file: name for file, name in (callers | importers | parsed).items() if file[:1] == "<"}


def schedule(module: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    _name_fileless_frames()
    module = module.clone()
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            with target:
                tries = (rule.apply(function, target, False) for rule in _RULES[Kind(function.attrs[ATTRIBUTE])])
                done = next((each for each in tries if each is not None), None)
            if done is None:
                raise InfoptError(f"TVM cannot schedule the kernel {name.name_hint} for CUDA. Use the backend 'ort'.")
            module[name] = done.mod["main"]
    return module
