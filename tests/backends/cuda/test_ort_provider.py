"""The graphs for CUDA against what ONNX Runtime's CUDA provider takes."""

import json
import sys
from pathlib import Path

import onnx_ir as ir
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

import infopt
from tests.backends.cuda import stand_in
from tests.tiny import DATA, tiny_model

KERNELS = Path(__file__).with_name("ort_kernels.json")
GPU_WHEEL = Path(sys.prefix) / "onnxruntime-gpu"
"""Where .ci/run unpacks it."""
SCHEMAS = {
    (x.domain, x.name): x
    for x in sorted(get_all_operator_schema(), key=lambda x: x.since_version)
    if x.since_version <= 21
}


def build(source, passes, folder):
    infopt.optimize(source, passes, backend="ort", device="cuda", arch="sm_80", calibration=DATA[:4]).save(folder)
    return folder / "build/ort-cuda"


def nodes_without_kernels(graph):
    """Those that the runtime cannot fold into constants either."""
    kernels, constants = json.loads(KERNELS.read_text()), {*graph.initializers.values(), None}
    types = {value: value.dtype.name.lower() for value in [*graph.inputs, *graph.initializers.values()]}
    for node in graph:
        schema, given = SCHEMAS[node.domain, node.op_type], node.attributes
        bound = {formal.typeStr: types[x] for formal, x in zip(schema.inputs, node.inputs, strict=False) if x}
        if node.op_type in ("Cast", "Constant"):
            result = ir.DataType(given["to"].value) if "to" in given else given["value"].value.dtype
            bound[schema.outputs[0].typeStr] = result.name.lower()
        fixed = {x.type_param_str: x.allowed_type_strs[0][7:-1] for x in schema.type_constraints}
        for index, value in enumerate(node.outputs):
            types[value] = (fixed | bound)[schema.outputs[min(index, len(schema.outputs) - 1)].typeStr]
        if constants.issuperset(node.inputs):
            constants.update(node.outputs)
        elif not any(
            all(kind in kernel.get(name, [kind]) for name, kind in bound.items())
            for kernel in kernels.get(f"{node.domain}:{node.op_type}", [])
        ):
            yield node.op_type


def assert_within_limits(node, has_bias):
    given, inputs = {name: each.value for name, each in node.attributes.items()}, [*node.inputs, *[None] * 17]
    if node.op_type == "GroupQueryAttention":
        assert inputs[3].shape[3] % 8 == 0 == given["num_heads"] % given["kv_num_heads"]
        assert (inputs[10] is not None) == has_bias and not (has_bias and "local_window_size" in given)
    if node.op_type == "MatMulNBits":
        assert given["bits"] in (4, 8) and given["block_size"] in (16, 32, 64, 128, 256) and not any(inputs[3:])
    if node.op_type == "GatherBlockQuantized":
        assert given["quantize_axis"] == len(inputs[0].shape) - 1 and given["bits"] in (4, 8)


@pytest.mark.parametrize(
    ("family", "sizes", "passes"),
    [
        ("gemma2", {}, "quantize:bits=4"),
        ("qwen3", {"head_dim": 20, "hidden_size": 72}, "sparsify:allocate=false,quantize:bits=8"),
        ("gpt_neox", {}, "quantize:bits=5:method=rtn"),
        ("opt", {}, "none"),
    ],
)
@pytest.mark.parametrize("headroom", [8, 1e9], ids=["float16", "float32"])
def test_every_node_has_a_kernel_and_keeps_to_its_limits(family, sizes, passes, headroom, tmp_path, monkeypatch):
    monkeypatch.setattr("infopt.calibration.ranges._HEADROOM", headroom)
    folder = build(tiny_model(family, **sizes), passes, tmp_path)
    for name in ("0.onnx", "0-plain.onnx", "mover.onnx"):
        graph = ir.load(folder / name).graph
        assert not list(nodes_without_kernels(graph))
        for node in graph:
            assert_within_limits(node, has_bias=name == "0.onnx")


def test_the_graph_for_the_cpu_would_not_pass(llama, tmp_path):
    infopt.optimize(llama, backend="ort").save(tmp_path)
    assert set(nodes_without_kernels(ir.load(tmp_path / "build/ort/0.onnx").graph)) == {"GroupQueryAttention"}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if not GPU_WHEEL.is_dir():
        pytest.skip("onnxruntime-gpu is not unpacked, as .ci/run would do")
    return stand_in.build(tmp_path_factory.mktemp("cuda"), *GPU_WHEEL.glob("onnxruntime/capi/*_providers_*.so"))


@stand_in.needs_nvcc
def test_the_list_of_kernels_is_the_providers_own(libraries):
    assert stand_in.run(libraries, "list_kernels.py", packages=GPU_WHEEL) == KERNELS.read_text()


@stand_in.needs_nvcc
def test_the_provider_takes_every_step_and_replays_small_ones(libraries, mixed):
    """It refuses to capture a graph that has a node on the CPU."""
    after = json.loads(stand_in.run(libraries, "take_steps.py", mixed, packages=GPU_WHEEL))
    assert after["prompt"]["launches"] > 0 == after["prompt"]["captures"]
    assert after["again"] == after["token"] | {"graph_launches": after["token"]["graph_launches"] + 1}
    assert after["tree"]["captures"] == 4
