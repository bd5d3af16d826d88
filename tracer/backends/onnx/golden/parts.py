"""Cuts the FP32 graph into units."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph, Guard, Node, free_inputs
from tracer.core.protocols import Unit


@dataclass(frozen=True, eq=False)
class Part:
    unit: Unit
    nodes: tuple[Node, ...]  # the last one writes the unit's taps
    main: Node  # the one that the unit is named after

    @property
    def guard(self) -> Guard:
        return self.nodes[-1].guard


def cut(
    graph: Graph, taps: Collection[str], also_reads: Mapping[str, Sequence[str]], loop: Part | None = None
) -> list[Part]:
    """Each node joins the one unit that needs it. A node that writes a tap, or that several units need, ends one.

    `also_reads` gives, by tap, the taps that the target computes it from, which need not be golden's.
    The units in the body of a `loop` lie in its blocks, since they cannot run apart from it.
    """
    needed_outside = {*graph.outputs.values(), *(name for node in graph.nodes for name, _ in node.guard)}
    ends: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        users = {ends[reader] for name in node.writes for reader in graph.readers(name)}
        is_tap = any(name in taps or name in needed_outside for name in node.writes)
        ends[node] = node if is_tap or len(users) != 1 else users.pop()
    members = defaultdict(list)
    for node in graph.nodes:
        members[ends[node]].append(node)
    channels_first = _channels_first(graph)
    parts = [_part(graph, members[end], also_reads, channels_first) for end in graph.nodes if ends[end] is end]
    if loop is None:
        return parts
    carried = _carried(loop.main, graph)

    def in_loop(unit: Unit) -> Unit:
        own = tuple(tap for tap in (*unit.inputs, *unit.outputs) if tap in carried)
        return replace(unit, scope=loop.unit.scope, carried=own)

    return [replace(part, unit=in_loop(part.unit)) for part in parts]


def _carried(loop: Node, body: Graph) -> set[str]:
    """The state of a Loop or Scan, as its body reads and writes it."""
    proto, is_scan = loop.attribute("body"), loop.op == "Scan"
    inputs = proto.input[: len(proto.input) - loop.attribute("num_scan_inputs")] if is_scan else proto.input[2:]
    outputs = proto.output[0 if is_scan else 1 :][: len(inputs)]
    return {value.name for value in inputs} | {body.outputs[value.name] for value in outputs}


def _part(graph: Graph, nodes: list[Node], also_reads: Mapping[str, Sequence[str]], channels_first: set[str]) -> Part:
    outputs = nodes[-1].writes
    main = max(nodes, key=lambda node: (graph.is_float(node.writes[0]), _weight_size(graph, node)))
    listed = [*nodes, *(idle for node in nodes for name in node.writes for idle in graph.passed_on.get(name, ()))]
    inputs = [*free_inputs(nodes, graph.constants), *(tap for name in outputs for tap in also_reads.get(name, ()))]
    unit = Unit(
        name=main.name,
        op=main.op,
        nodes=tuple(node.name for node in listed),
        tensors=tuple(name for node in listed for name in node.writes),
        inputs=tuple(dict.fromkeys(inputs)),
        outputs=outputs,
        scope=_scope(main.name),
        channel_axis=1 if outputs[0] in channels_first else -1,
        joins=main.op == "Concat",
    )
    return Part(unit, tuple(nodes), main)


def _weight_size(graph: Graph, node: Node) -> int:
    """Scalars do not count."""
    sizes = (graph.constants[name].size for name in node.reads if name in graph.constants and graph.is_float(name))
    return sum(size for size in sizes if size > 1)


def _scope(name: str) -> tuple[str, ...]:
    separator = "/" if "/" in name else "."
    pieces = name.split(separator)
    return tuple(separator.join(pieces[:end]) for end in range(1, len(pieces)) if pieces[end - 1])


def _channels_first(graph: Graph) -> set[str]:
    tensors = {node.inputs[0] for node in graph.nodes if node.op in ops.CHANNELS_FIRST}
    for node in graph.nodes:
        if node.op in ops.CHANNELS_FIRST or (node.op in ops.KEEPS_LAYOUT and not tensors.isdisjoint(node.reads)):
            tensors.update(node.writes)
    return tensors
