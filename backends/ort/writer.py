"""A thin layer over onnx-ir for writing graphs node by node, and their weights one at a time."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from infopt.support.version import VERSION

CONTRIB = "com.microsoft"
_OPSETS = {"": 21, CONTRIB: 1}
"""21 is the first with blocks of 4-bit integers. Runtimes lag behind the later ones."""
_IR_VERSION = 10
_ALIGNMENT = 64

FLOAT, FLOAT16, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64


class DataFile:
    """The external data of any number of graphs, which holds each weight once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, ir.ExternalTensor] = {}
        path.write_bytes(b"")

    def tensor(self, name: str, make: Callable[[], NDArray[Any]]) -> ir.ExternalTensor:
        if name not in self.tensors:
            new = ir.tensor(np.ascontiguousarray(make()))
            with self.path.open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                place = (self.path.name, file.tell(), new.nbytes)
                file.write(new.tobytes())
            self.tensors[name] = ir.ExternalTensor(*place, new.dtype, shape=ir.Shape(new.shape.numpy()), name=name)
        return self.tensors[name]


class Writer:
    def __init__(self, data: DataFile) -> None:
        self.graph, self._data = ir.Graph([], [], nodes=[], opset_imports=dict(_OPSETS), name="infopt"), data
        self._inputs: dict[str, ir.Value] = {}

    def subgraph(self) -> "Writer":
        return Writer(self._data)

    def input(self, name: str, dtype: ir.DataType, *shape: int | str | None) -> ir.Value:
        """The graph's input of this name, which is added on first use."""
        if name not in self._inputs:
            self._inputs[name] = ir.val(name, dtype, shape)
            self.graph.inputs.append(self._inputs[name])
        return self._inputs[name]

    def output(self, name: str, value: ir.Value, dtype: ir.DataType, *shape: int | str | None) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
        self.graph.outputs.append(value)

    def op(self, kind: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        return self.ops(1, kind, *inputs, domain=domain, **attributes)[0]

    def ops(
        self, results: int, kind: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        node = ir.node(kind, inputs, attributes, domain=domain, num_outputs=results)
        self.graph.append(node)
        return node.outputs

    def constant(self, value: float | list[int], dtype: ir.DataType = INT64) -> ir.Value:
        """It is kept inside the graph, where shape inference can read it."""
        return self.op("Constant", value=ir.tensor(np.array(value, dtype.numpy())))

    def weight(self, name: str, make: Callable[[], NDArray[Any]]) -> ir.Value:
        if name not in self.graph.initializers:
            tensor = self._data.tensor(name, make)
            self.graph.register_initializer(ir.val(name, tensor.dtype, tensor.shape, const_value=tensor))
        return self.graph.initializers[name]

    def save(self, name: str) -> None:
        """Beside the data."""
        model = ir.Model(self.graph, ir_version=_IR_VERSION, producer_name="infopt", producer_version=VERSION)
        RemoveUnusedNodesPass()(model)
        RemoveUnusedOpsetsPass()(model)
        NameFixPass()(model)  # A subgraph numbers its values afresh.
        ir.save(model, self._data.path.with_name(name))
