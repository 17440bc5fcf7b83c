"""A thin layer over onnx-ir for writing a graph node by node."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

CONTRIB = "com.microsoft"
_OPSETS = {"": 23, CONTRIB: 1}
_IR_VERSION = 11

FLOAT, INT32, INT64, UINT8 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.UINT8


class Writer:
    def __init__(self) -> None:
        self._graph = ir.Graph([], [], nodes=[], opset_imports=_OPSETS, name="infopt")
        self._inputs: dict[str, ir.Value] = {}

    def input(self, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
        """The graph's input of this name, which is added on first use."""
        if name not in self._inputs:
            self._inputs[name] = ir.val(name, dtype, shape)
            self._graph.inputs.append(self._inputs[name])
        return self._inputs[name]

    def output(self, name: str, value: ir.Value) -> None:
        value.name, value.type = name, value.type or ir.TensorType(FLOAT)
        self._graph.outputs.append(value)

    def op(self, kind: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        return self.ops(1, kind, *inputs, domain=domain, **attributes)[0]

    def ops(
        self, results: int, kind: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        node = ir.node(kind, inputs, attributes, domain=domain, num_outputs=results)
        self._graph.append(node)
        return node.outputs

    def constant(self, value: float | list[int]) -> ir.Value:
        """A float32 scalar or an int64 list, kept inside the graph where shape inference can read it."""
        return self.op(
            "Constant", value=ir.tensor(np.array(value, np.int64 if isinstance(value, list) else np.float32))
        )

    def weight(self, name: str, dtype: ir.DataType, shape: Sequence[int], make: Callable[[], NDArray[Any]]) -> ir.Value:
        """An initializer that is only computed as it is written out, so that weights are converted one at a time."""
        if name not in self._graph.initializers:
            tensor = ir.LazyTensor(lambda: ir.tensor(np.ascontiguousarray(make())), dtype, ir.Shape(shape), name=name)
            self._graph.register_initializer(ir.val(name, dtype, shape, const_value=tensor))
        return self._graph.initializers[name]

    def save(self, path: Path) -> None:
        model = ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="infopt")
        RemoveUnusedNodesPass()(model)
        ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=0)
