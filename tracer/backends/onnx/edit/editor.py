"""Rewrites the units that a plan touches, and leaves every other node and scale of the target as it is.

A touched unit is written again as float nodes with explicit roundings, whatever form it had. Its old readers get
the new result in the type that they expect, and what nobody reads any more is dropped.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from emulators.affine import INT32, Affine
from emulators.rounder import Rounder
from tracer.backends.onnx.align.lifted import Chain, CodeView
from tracer.backends.onnx.align.target import OnnxTarget
from tracer.backends.onnx.edit.graph_builder import GraphBuilder
from tracer.backends.onnx.edit.roundings import DYNAMIC_UINT8, Roundings
from tracer.backends.onnx.golden.model import OnnxModel
from tracer.backends.onnx.golden.weights import Weight
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph, Node, free_inputs
from tracer.core.errors import CannotRun
from tracer.core.protocols import Point
from tracer.planning.groups import Points, Revision

_LARGEST_RATIO = 1000


class NodePairing:
    """What every edit of one target needs to know of it."""

    def __init__(self, model: OnnxModel, target: OnnxTarget, points: Points, random_nodes: Sequence[str] = ()) -> None:
        self._random = tuple(f"{name}/" for name in random_nodes)
        self.golden, self.lifted, self.points = model.graph, target.lifted, points
        self.parts = {part.unit.name: part for part in model.parts}
        self.pieces = target.counterparts
        self.bases = {
            tap: base for piece in self.pieces.values() for base, tap in (*piece.inputs.items(), *piece.outputs.items())
        }
        self.writers = {base: name for name, piece in self.pieces.items() for base in piece.outputs}
        self.tensors = target.tensors

    def is_noise(self, node: Node) -> bool:
        """Whether it is part of the fixed noise that stands in for a random node. That must never be written."""
        return f"{node.name}/".startswith(self._random)

    def obstacle(self, unit: str) -> str | None:
        """Why a unit cannot be written again."""
        piece = self.pieces.get(unit)
        if piece is None:
            return "the target has no tensor that matches it"
        if any(node.is_merge for node in (*piece.nodes, *self.parts[unit].nodes)):
            return "it is an If"
        if any(map(self.is_noise, (*piece.nodes, *self.parts[unit].nodes))):
            return "it draws random numbers"
        if not all(base in self.lifted.real.producers for base in piece.outputs):
            return "it lies inside one operator of the target"
        return None


def edit(model: ir.Model, pairing: NodePairing, revision: Revision) -> ir.Model:
    """Changes `model`, a fresh copy of the target. Raises CannotRun."""
    return _Editor(GraphBuilder(model, pairing.lifted.real), pairing, revision).run()


def _ends_in_a_byte(chain: Chain) -> bool:
    return bool(chain) and chain[-1].significant_bits <= 8


def _is_in_bytes(weight: Weight) -> bool:
    return isinstance(weight.rounder, Affine) and weight.rounder.format.bits == 8 and not weight.rounder.block_size


class _Editor:
    def __init__(self, builder: GraphBuilder, pairing: NodePairing, revision: Revision) -> None:
        self.builder, self.pairing, self.revision = builder, pairing, revision
        self.golden, self.lifted, self.real = pairing.golden, pairing.lifted, pairing.lifted.real
        self.roundings = Roundings(builder)
        self.fresh: dict[str, ir.Value] = {}  # by lifted tensor: its new, unrounded value
        self.made: dict[tuple[ir.Graph, CodeView], ir.Value] = {}
        self.constants: dict[str, ir.Value] = {}
        self.decoded: dict[tuple[ir.Graph, Weight], ir.Value] = {}

    def run(self) -> ir.Model:
        touched = {unit for unit in self.revision.points if not self._reset_accuracy_level(unit)}
        touched |= self.revision.in_float
        for unit in filter(touched.__contains__, self.pairing.parts):
            piece = self.pairing.pieces.get(unit)
            if piece is None:
                continue
            if self.pairing.obstacle(unit):
                self._rewire_branches(unit)
                continue
            scope = self.builder.scope_of(self.real.producers[next(iter(piece.outputs))])
            results = self._from_model(unit, scope) if unit in self.revision.in_float else self._reopened(unit, scope)
            for base, value in results.items():
                self._hand_over(scope, base, value)
        self._rewire_outputs()
        return self.builder.finished()

    def _reset_accuracy_level(self, unit: str) -> bool:
        """Where only the rounding inside a MatMulNBits goes, sets the attribute for that. Tells whether it did."""
        piece = self.pairing.pieces.get(unit)
        pairs = zip(self.pairing.points.get(unit, ()), self.revision.points[unit], strict=True)
        changed = [(was, now) for was, now in pairs if was is not now]
        if piece is None or unit in self.revision.in_float or len(changed) != 1:
            return False
        (was, now), nodes = changed[0], {self.real.producers.get(base) for base in piece.outputs}
        node = next((node for node in nodes if node is not None and node.op == "MatMulNBits"), None)
        if node is None or now is not None or was.role != "input" or was.rounder.encoding.scaling != "dynamic":
            return False
        self.builder.set_attribute(node, "accuracy_level", 0)
        return True

    def _chain(self, unit: str, role: str, tap: str | None, otherwise: Chain) -> Chain:
        """The roundings of a unit's input or output under the plan."""
        old = self.pairing.points.get(unit, ())
        pairs = zip(old, self.revision.points.get(unit, old), strict=True)
        ours = [(was, now) for was, now in pairs if was.role == role and was.tensor == tap]
        if all(was is now for was, now in ours):
            return otherwise
        return tuple(dict.fromkeys(now.rounder for _, now in ours if now is not None))

    def _written_chain(self, base: str) -> Chain:
        unit = self.pairing.writers.get(base)
        if unit is None:
            return ()
        piece = self.pairing.pieces[unit]
        return self._chain(unit, "output", piece.outputs[base], piece.output_chains[base])

    def _read(self, scope: ir.Graph, base: str, chain: Chain) -> ir.Value:
        """A lifted tensor after these roundings, in float32, through the target's own nodes as far as they go."""
        view = CodeView(base, chain)
        if not chain and base in self.fresh:
            return self.fresh[base]
        if (scope, view) not in self.made:
            value = self._existing(scope, view)
            if value is None and chain:
                value = self.roundings.round(scope, self._read(scope, base, chain[:-1]), chain[-1])
            elif value is None and base in self.lifted.weights:
                value = self.roundings.weight(scope, base.partition("#")[0], self.lifted.weights[base])
            elif value is None and base in self.lifted.born_rounded:
                value = self._existing(scope, self.lifted.views[base])
            if value is None:
                raise CannotRun(f"the target has no tensor for {base}")
            self.made[scope, view] = value
        return self.made[scope, view]

    def _existing(self, scope: ir.Graph, view: CodeView) -> ir.Value | None:
        weight = self.lifted.weights.get(view.base)
        rounder = view.chain[-1] if view.chain else None if weight is None else weight.rounder
        for name in sorted(self.pairing.tensors.get(view, ()), key=lambda name: self.real.dtypes.get(name) != "f4"):
            value = self.builder.find(name)
            # Another reader's conversion may lie in a branch that cannot be seen from here.
            if value is None or (name != view.base and value.graph not in (scope, self.builder.model.graph)):
                continue
            if rounder is None or self.real.dtypes.get(name) == ops.FLOAT32:
                return value
            if rounder != DYNAMIC_UINT8:
                return self.roundings.decode(scope, value, rounder)
        return None

    def _hand_over(self, scope: ir.Graph, base: str, value: ir.Value) -> None:
        old, born = self.builder.find(base), self.lifted.views[base].chain
        assert old is not None
        self.fresh[base] = value
        self.builder.replace(old, self.roundings.encode(scope, value, born[-1]) if born else value)

    def _from_model(self, unit: str, scope: ir.Graph) -> dict[str, ir.Value]:
        """The FP32 model's own nodes and weights, which also fixes a wrong graph and goes round a wrong kernel."""
        piece, bases = self.pairing.pieces[unit], self.pairing.bases
        nodes, border = self.golden.region(piece.outputs.values(), bases.__contains__)
        if any(node.is_merge or self.pairing.is_noise(node) for node in nodes):
            raise CannotRun(f"{unit} is computed through an If or a random node that the target lacks")
        given = {}
        for tap in border:
            base = bases.get(tap, tap)
            value = self._read(scope, base, self._chain(unit, "input", tap, self._written_chain(base)))
            given[tap] = self._fenced(scope, value)
        results = self._copy_golden(scope, nodes, given)
        return {base: results[tap] for base, tap in piece.outputs.items()}

    def _copy_golden(self, scope: ir.Graph, nodes: Sequence[Node], given: dict[str, ir.Value]) -> dict[str, ir.Value]:
        for name in free_inputs(nodes, given):
            if name not in self.constants:
                self.constants[name] = self.builder.constant(name, self.golden.constants[name])
        return self.builder.splice(scope, nodes, self.constants | given, self.golden)

    def _fenced(self, scope: ir.Graph, value: ir.Value) -> ir.Value:
        """ONNX Runtime quantizes a float node again if a DequantizeLinear feeds it. It does not see through a Sum."""
        source = value.producer()
        while source is not None and source.op_type in ops.MOVES and source.inputs[0] is not None:
            source = source.inputs[0].producer()
        if source is None or source.op_type != "DequantizeLinear":
            return value
        return self.builder.add(scope, "Sum", [value], f"{value.name}_in_float")

    def _reopened(self, unit: str, scope: ir.Graph) -> dict[str, ir.Value]:
        """The target's own nodes and weights, between other roundings."""
        piece = self.pairing.pieces[unit]
        weights = self._new_weights(unit)
        for node in piece.nodes:
            if node in self.lifted.opaque:
                raise CannotRun(f"the rounding inside {node.name} cannot be changed")
            names = node.inputs + node.captures
            edges = [
                (name, self._chain(unit, "input", piece.inputs.get(name), chain))
                for name, chain in zip(names, self.lifted.chains[node], strict=True)
            ]
            self.fresh.update(self._reopened_node(scope, node, edges, weights, self._loses_a_mask(unit)))
        return {base: self._clamped(scope, unit, base) for base in piece.outputs}

    def _reopened_node(
        self,
        scope: ir.Graph,
        node: Node,
        edges: Sequence[tuple[str, Chain]],
        weights: dict[str, Weight],
        in_float: bool,
    ) -> dict[str, ir.Value]:
        (first, chain), weight = edges[0], weights.get(node.input(1), self.lifted.weights.get(node.input(1)))
        if chain[-1:] == (DYNAMIC_UINT8,) and node.op in ("MatMul", "Conv") and len(node.reads) == 2 and weight:
            attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attributes}
            value = self._read(scope, first, chain[:-1])
            output = node.outputs[0]
            return {output: self.roundings.dynamic_integer_op(scope, node.op, output, attributes, value, weight)}
        if chain and weight and (bias := self._rescaled_bias(node, chain[-1], weight.rounder)):
            weights = {**weights, node.inputs[2]: bias}
        is_float_matmul = node.op in ("MatMul", "Gemm") and weight and weight.rounder and not _ends_in_a_byte(chain)
        # One tensor may reach two inputs through different roundings, so each input gets a name of its own.
        slots = tuple(name and f"input#{slot}" for slot, name in enumerate(node.inputs))
        given = {
            slot: self.roundings.weight(scope, name.partition("#")[0], weights[name])
            if name in weights
            else self._read(scope, name, chain)
            for slot, (name, chain) in zip(slots + node.captures, edges, strict=True)
            if name
        }
        # From a float or 16-bit input and a quantized weight, the runtime makes a kernel that rounds that input again.
        if is_float_matmul and weight and _is_in_bytes(weight):
            given[slots[0]] = self._fenced(scope, given[slots[0]])
            given[slots[1]] = self._decoded_at_load(scope, node.inputs[1], weight)
        elif is_float_matmul:
            given[slots[1]] = self._fenced(scope, given[slots[1]])
        elif in_float:
            given = {slot: self._fenced(scope, value) for slot, value in given.items()}
        source = Graph((), {}, (), {}, self.real.opsets)
        return self.builder.splice(scope, [replace(node, inputs=slots)], given, source)

    def _decoded_at_load(self, scope: ir.Graph, name: str, weight: Weight) -> ir.Value:
        if (scope, weight) not in self.decoded:
            stem = name.partition("#")[0].removesuffix("_quantized")
            self.decoded[scope, weight] = self.roundings.weight_decoded_at_load(scope, stem, weight)
        return self.decoded[scope, weight]

    def _loses_a_mask(self, unit: str) -> bool:
        """An integer kernel works with the ratio of its scales, which cancels or overflows if a mask sets one."""
        reads: list[float] = []
        writes: list[float] = []
        for point in self.revision.points[unit]:
            if point is not None and isinstance(point.rounder, Affine):
                (writes if point.role == "output" else reads).append(float(np.max(point.rounder.scale)))
        return max(reads, default=0) > _LARGEST_RATIO * min(writes, default=np.inf)

    def _rescaled_bias(self, node: Node, activation: Rounder, weight: Rounder | None) -> Weight | None:
        """An integer kernel takes the bias's scale for the input's times the weight's, whatever the graph says."""
        bias = self.lifted.weights.get(node.input(2))
        if node.op not in ("Conv", "Gemm") or bias is None:
            return None
        if not isinstance(bias.rounder, Affine) or bias.rounder.format != INT32:
            return None
        if not isinstance(activation, Affine) or not isinstance(weight, Affine) or activation.format.bits > 8:
            return None
        scale = (activation.scale * weight.scale).astype(np.float32).ravel()
        if scale.size == bias.rounder.scale.size and np.allclose(scale, bias.rounder.scale.ravel(), 1e-6, 0):
            return None
        shape = bias.shape if scale.size == 1 else (scale.size,)
        rounder = Affine(INT32, scale, np.zeros((), np.int32), None if scale.size == 1 else 0)
        return Weight(shape, lambda: np.broadcast_to(bias.decode().reshape(bias.shape[-len(shape) :]), shape), rounder)

    def _new_weights(self, unit: str) -> dict[str, Weight]:
        old, weights = self.pairing.points[unit], {}
        for was, now in zip(old, self.revision.points[unit], strict=True):
            if was.role == "weight" and now is not None and now is not was:
                values = now.stored() if now.stored else self.golden.constants[now.tensor]
                weight = Weight(values.shape, values.view, now.rounder)
                name, is_transposed = self._lifted_weight(unit, was)
                weights[name] = weight.transposed() if is_transposed else weight
        return weights

    def _lifted_weight(self, unit: str, point: Point) -> tuple[str, bool]:
        stored = point.stored() if point.stored else None
        for name in (name for node in self.pairing.pieces[unit].nodes for name in node.reads):
            if stored is not None and name in self.lifted.weights:
                values = self.lifted.weights[name].decode()
                if np.array_equal(values, stored) or (values.ndim == 2 and np.array_equal(values.T, stored)):
                    return name, not np.array_equal(values, stored)
        raise CannotRun(f"the target does not hold the weight {point.tensor} as the model does")

    def _clamped(self, scope: ir.Graph, unit: str, base: str) -> ir.Value:
        """A quantizer lets a range do the work of a Relu or Clip. With that range gone, the node must come back."""
        piece = self.pairing.pieces[unit]
        clamp = self.golden.producers[piece.outputs[base]]
        is_folded = clamp.op in ops.CLAMPS and self.lifted.graph.producers[base].op not in ops.CLAMPS
        if not is_folded or self._written_chain(base) == piece.output_chains[base]:
            return self.fresh[base]
        return self._copy_golden(scope, [clamp], {clamp.inputs[0]: self.fresh[base]})[clamp.outputs[0]]

    def _rewire_branches(self, unit: str) -> None:
        """An If passes on what its branches end with."""
        piece = self.pairing.pieces[unit]
        for node in (node for node in piece.nodes if node.is_merge):
            merge = self.real.producers[node.outputs[0]]
            ends = [(branch, at) for branch in self.builder.branches(merge) for at in range(len(merge.outputs))]
            edges = list(zip(merge.inputs, node.inputs, self.lifted.chains[node], strict=True))[1:]
            for (branch, at), (name, base, chain) in zip(ends, edges, strict=True):
                revised = self._chain(unit, "input", piece.inputs.get(base), chain)
                if revised != chain and self.real.dtypes.get(name) == ops.FLOAT32:
                    value = self._read(branch, base, revised)
                    branch.outputs[at] = self.builder.add(branch, "Identity", [value], name)

    def _rewire_outputs(self) -> None:
        graph = self.builder.model.graph
        for at, (name, tensor) in enumerate(self.real.outputs.items()):
            view = self.lifted.output_view(name)
            unit = self.pairing.writers.get(view.base)
            if unit is not None and self.real.dtypes.get(tensor) == ops.FLOAT32:
                old, new = self.pairing.pieces[unit].output_chains[view.base], self._written_chain(view.base)
                if new != old:
                    graph.outputs[at] = self._read(graph, view.base, new + view.chain[len(old) :])
