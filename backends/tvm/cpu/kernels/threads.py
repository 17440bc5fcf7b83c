"""Links the thread pool into a build, and exports the functions that run it."""

from functools import partial
from pathlib import Path

import tvm
from tvm import tirx
from tvm.tirx.script import builder as T

from ..thread_pool import ENTRY_POINTS
from .dsl import Expr, prim_func

_POOL = Path(__file__).parents[1] / "thread_pool.ll"
_LAUNCH = "infopt_launch_by_pointer"
_PAUSES = {"x86_64": "pause", "aarch64": "isb", "arm64": "isb"}
"""What a spinning thread runs. Arm's `yield` does not wait on most cores."""


def pool_functions(triple: str) -> dict[str, tirx.PrimFunc]:
    pause = _PAUSES.get(triple.partition("-")[0], "")
    source = _POOL.read_text("utf-8").replace("PAUSE_INSTRUCTION", pause)
    functions = {_LAUNCH: _launch(source)}
    for name, count in ENTRY_POINTS.items():
        functions[name] = prim_func([None] * count, partial(_call, name)).with_attr("global_symbol", name)
    return functions


def set_ahead(worker: Expr, address: Expr, size: Expr) -> None:
    """Name the bytes that a worker fetches into its cache between tasks."""
    _call("set_ahead", worker, address, size)


def _call(name: str, *arguments: Expr) -> None:
    T.evaluate(tirx.call_extern("int32", f"infopt_{name}", *arguments))


def _launch(source: str) -> tirx.PrimFunc:
    """A plain C function. Claiming that it is packed already keeps TVM from giving it the usual signature."""
    task, closure, tasks = (tirx.Var("", kind) for kind in ("handle", "handle", "int32"))
    launch = tirx.Evaluate(tirx.call_extern("int32", "infopt_launch", task, closure))
    imported = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(source), launch)
    body = tirx.SeqStmt([imported, tirx.Return(tirx.const(0, "int32"))])
    function = tirx.PrimFunc([task, closure, tasks], body, tvm.ir.PrimType("int32"))
    return function.with_attrs({"global_symbol": _LAUNCH, "calling_conv": int(tvm.ir.CallingConv.C_PACKED_FUNC)})
