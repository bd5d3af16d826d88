"""The nodes of a target that its provider left to the CPU."""

from collections import Counter

from reports.text import abridged, count
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph
from tracer.backends.onnx.runtimes.protocols import Placement

# They give the same values wherever they run.
_EXACT = (
    ops.MOVES
    | ops.READS_ONLY_SHAPE
    | ops.op_set("ArgMax ArgMin Cast Clip Constant ConstantOfShape DequantizeLinear Loop QuantizeLinear Scan Where")
)
_MOST_NAMED = 5


def fallback_gaps(placement: Placement, graph: Graph) -> tuple[str, ...]:
    """For those that do arithmetic on the model's values: the provider's own arithmetic is not checked there."""
    if not (nodes := _computing(placement, graph)):
        return ()
    return (f"{_sentence(placement, nodes)} Its own arithmetic is not checked there.",)


def fallback_notes(placement: Placement, graph: Graph) -> tuple[str, ...]:
    """For the others."""
    computing = _computing(placement, graph)
    if not (nodes := {name: op for name, op in placement.on_cpu.items() if name not in computing}):
        return ()
    return (f"{_sentence(placement, nodes)} These only convert or move values, or compute shapes.",)


def _computing(placement: Placement, graph: Graph) -> dict[str, str]:
    indices = {name for name, dtype in graph.dtypes.items() if dtype == ops.INT64 or dtype.kind == "b"}
    copies = {node.name for node in graph.nodes if node.op == "Sum" and len(node.inputs) == 1}
    exact = copies | {node.name for node in graph.nodes if indices.issuperset(node.writes)}
    return {name: op for name, op in placement.on_cpu.items() if op not in _EXACT and name not in exact}


def _sentence(placement: Placement, nodes: dict[str, str]) -> str:
    kinds = ", ".join(f"{number} {op}" for op, number in Counter(nodes.values()).most_common())
    names = abridged(list(nodes), _MOST_NAMED)
    return f"{placement.provider} left {count(len(nodes), 'node')} to the CPU ({kinds}): {names}."
