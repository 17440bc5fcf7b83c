"""A program as files: its graphs as JSON, and its weights and any draft tables as safetensors."""

import json
from pathlib import Path
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError
from torch import fx

from infopt.artifact.folder import (
    DRAFT_TABLES,
    ENCODER_GRAPHS,
    ENCODER_WEIGHTS,
    GRAPHS,
    PROVENANCE,
    WEIGHTS,
    read_draft_tables,
)
from infopt.artifact.manifest import damaged
from infopt.artifact.provenance import read_provenance, write_provenance
from infopt.artifact.tensors import map_tensors, write_tensors
from infopt.artifact.weights import describe_weight, make_weight
from infopt.errors import InvalidProgramError
from infopt.ir import Program, WeightName, ops, verify
from infopt.ir.ops.spec import SPECS
from infopt.ir.ports import FEATURES, OUTPUTS, all_outputs, graph_input, new_graph
from infopt.ir.program import operands
from infopt.ir.signature import TokenBudget

_OPTIONAL_FIELDS = ("rope_switch", "task", "separator", "start_token", "frame_width")


def write_program(program: Program, folder: Path) -> None:
    _write_half(program, folder / GRAPHS, folder / WEIGHTS)
    if program.encoder:
        _write_half(program.encoder, folder / ENCODER_GRAPHS, folder / ENCODER_WEIGHTS)
    if program.provenance:
        write_provenance(program.provenance, folder / PROVENANCE)
    if program.draft_tables:
        (folder / DRAFT_TABLES).write_bytes(safetensors.numpy.save(vars(program.draft_tables)))


def _write_half(program: Program, graphs: Path, weights: Path) -> None:
    description = {
        "max_context": program.max_context,
        "token_budget": program.token_budget and vars(program.token_budget),
        **{name: getattr(program, name) for name in _OPTIONAL_FIELDS},
        "graphs": {name: _describe_graph(graph) for name, graph in program.graphs.items()},
        "weights": {name: describe_weight(weight) for name, weight in program.weights.items()},
    }
    graphs.write_text(json.dumps(description), encoding="utf-8")
    write_tensors(weights, program.tensors())


def read_program(folder: Path) -> Program:
    try:
        return _read(folder)
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
        InvalidProgramError,
        SafetensorError,
    ) as error:
        raise damaged(folder, f"{GRAPHS} and its weights are not a program ({error!r})") from error


def _read(folder: Path) -> Program:
    program = _read_half(folder / GRAPHS, folder / WEIGHTS)
    program.draft_tables = read_draft_tables(folder)
    if program.start_token is not None:
        program.encoder = _read_half(folder / ENCODER_GRAPHS, folder / ENCODER_WEIGHTS)
    if (folder / PROVENANCE).exists():
        program.provenance = read_provenance(folder / PROVENANCE)
    verify(program)
    return program


def _read_half(graphs_file: Path, weights_file: Path) -> Program:
    description, arrays = json.loads(graphs_file.read_bytes()), map_tensors(weights_file)
    graphs = {name: _make_graph(graph) for name, graph in description["graphs"].items()}
    weights = {name: make_weight(name, weight, arrays) for name, weight in description["weights"].items()}
    added = {name: description[name] for name in _OPTIONAL_FIELDS if name in description}
    program = Program(graphs, weights, description["max_context"], **added)
    if budget := description.get("token_budget"):
        program.token_budget = TokenBudget(**budget)
    return program


def _describe_graph(graph: fx.Graph) -> dict[str, Any]:
    nodes = []
    for node in graph.nodes:
        if callable(node.target):
            if ops.spec_of(node).is_fused:
                raise InvalidProgramError(f"A pass left the fused op '{node.name}' in the program; use canonical ops.")
            given = {key: _describe_attribute(x) for key, x in node.kwargs.items()}
            inputs = [operand.name for operand in operands(node)]
            nodes.append({"name": node.name, "op": node.target.__name__, "inputs": inputs, "attributes": given})
    return {"nodes": nodes, "outputs": {port: result.name for port, result in all_outputs(graph).items()}}


def _make_graph(description: dict[str, Any]) -> fx.Graph:
    graph, known = new_graph(), {op.__name__: op for op, spec in SPECS.items() if not spec.is_fused}
    made = {node.name: node for node in graph.nodes}
    for node in description["nodes"]:
        given = {key: _make_attribute(x) for key, x in node["attributes"].items()}
        inputs = tuple(made.get(name) or graph_input(graph, name) for name in node["inputs"])
        made[node["name"]] = graph.call_function(known[node["op"]], inputs, given, name=node["name"])
    outputs = description["outputs"]
    ports = (*OUTPUTS, FEATURES) if FEATURES in outputs else OUTPUTS
    names = outputs if isinstance(outputs, list) else [outputs[port] for port in ports]  # Format 1 has a list.
    graph.output(tuple(made[name] for name in names))
    return graph


def _describe_attribute(value: Any) -> Any:
    if isinstance(value, ops.Piece):
        return {"piece": list(value)}
    if isinstance(value, tuple | list):
        return [_describe_attribute(item) for item in value]
    return {"weight": value} if isinstance(value, WeightName) else value


def _make_attribute(description: Any) -> Any:
    if isinstance(description, dict):
        return ops.Piece(*description["piece"]) if "piece" in description else WeightName(description["weight"])
    return tuple(map(_make_attribute, description)) if isinstance(description, list) else description
