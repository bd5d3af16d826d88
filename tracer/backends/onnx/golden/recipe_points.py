"""Lays a recipe's rules over the nodes of an FP32 graph."""

from collections import defaultdict
from dataclasses import replace

from emulators.axes import for_activation, for_weight
from emulators.floats import FP16, FloatRounder
from emulators.inner_values import INSIDE, InnerRounder
from emulators.matching import is_activation
from emulators.recipes import ROLES, Recipe
from emulators.rounder import Role, Rounder
from emulators.summing import Summing
from tracer.backends.onnx.golden.inner import fact_of
from tracer.backends.onnx.golden.model import OnnxModel
from tracer.backends.onnx.golden.parts import Part
from tracer.backends.onnx.golden.program import SUM
from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph, Node, listed_nodes, nested_nodes, subgraphs
from tracer.backends.onnx.graph.ops import reduction_of
from tracer.backends.onnx.graph.products import Product, product_of
from tracer.core.protocols import Point, Setup


def recipe_setup(model: OnnxModel, recipe: Recipe) -> Setup:
    points: dict[str, list[Point]] = {}
    omitted = defaultdict(list)
    for one in model.with_bodies():
        layer = _Layer(one.graph, recipe)
        for part in one.parts:
            is_opened = part.unit.name in one.bodies
            points[part.unit.name] = [] if is_opened else layer.points(part)
            if not is_opened and (sentence := layer.omission(part.main)):
                omitted[sentence].append((part.unit.name, part.unit.op))
    not_checked = tuple(sentence.format(listed_nodes(nodes)) for sentence, nodes in omitted.items())
    return Setup(points, None, recipe.name, "none: emulated only", not_checked=not_checked)


def with_inner_points(model: OnnxModel, setup: Setup) -> Setup:
    """A recipe that names a kernel's arithmetic has said what happens inside it."""
    points = dict(setup.points)
    for part in (part for one in model.with_bodies() for part in one.parts):
        own, result = points.get(part.unit.name, ()), part.main.outputs[0]
        is_half = any(point.tensor == result and point.rounder == FloatRounder(FP16) for point in own)
        if is_half and (fact := fact_of(part.main)) and all(point.role != "accumulator" for point in own):
            points[part.unit.name] = [*own, Point(result + INSIDE, "accumulator", InnerRounder(fact))]
    return setup if points == setup.points else replace(setup, points=points)


class _Layer:
    def __init__(self, graph: Graph, recipe: Recipe) -> None:
        self._graph, self._recipe = graph, recipe
        self._written_as: dict[str, Rounder] = {}
        # Tensors between a MatMul or Conv and the bias or activation that a device fuses into it, with that node.
        self._fused: dict[str, Node] = {}

    def points(self, part: Part) -> list[Point]:
        node, graph = part.main, self._graph
        if node.op in ops.READS_ONLY_SHAPE or node.is_noise:
            return []
        operands = {name: slot for slot, name in enumerate(node.inputs + node.captures) if graph.is_float(name)}
        if node.op in ("Resize", "Upsample"):  # their scales stay in FP32 in every format
            operands = {name: slot for name, slot in operands.items() if slot == 0}
        linear = (
            node
            if node.op in ops.MATMULS_AND_CONVS
            else next((self._fused[n] for n in operands if n in self._fused), None)
        )
        found = [point for name, slot in operands.items() if (point := self._operand(part, name, slot, linear))]
        if (
            node.op in ops.MATMULS_AND_CONVS
            and operands
            and (arithmetic := self._recipe.arithmetic(node.name, node.op))
        ):
            found.append(Point(node.outputs[0] + SUM, "accumulator", Summing(arithmetic)))
        role: Role = "output"
        rounder = self._recipe.rounder(node.name, node.op, role)
        if linear is not None and not is_activation(node.op) and self._has_fused_reader(node):
            inner = self._recipe.rounder(linear.name, linear.op, "preactivation")
            if inner != rounder and self._recipe.rule(linear.name, linear.op, "preactivation"):
                role, rounder = "preactivation", inner
                self._fused[node.outputs[0]] = linear
        if rounder is not None:
            rounder = for_activation(rounder, part.unit.channel_axis)
            inherited = node.op in ops.MOVES and [point.rounder for point in found] == [rounder] * len(operands)
            for name in filter(graph.is_float, node.writes):
                self._written_as[name] = rounder
                found.append(Point(name, role, rounder, owned=not inherited))
        return found

    def omission(self, node: Node) -> str | None:
        """What the recipe asks of the node, and no point can do. It has a place for the names."""
        inner = (inner for body in subgraphs(node.attributes) for inner in nested_nodes(body.node))
        if any(self._recipe.rounder(one.name, one.op_type, role) for one in inner for role in ROLES):
            return "Nothing is rounded inside the body of {}."
        if (product := self._product(node)) is None or not any(map(self._graph.is_float, node.reads)):
            return None
        rounds_inputs = self._rounder(node, product, "input")
        if not product.operands and (rounds_inputs or self._rounder(node, product, "weight")):
            return "The matrix products inside {} cannot be reached, and are not rounded."
        if self._recipe.arithmetic(node.name, product.like):
            return "The matrix products in {} are summed in FP32, not as the recipe says."
        if product.has_inner and rounds_inputs:
            return "The inputs and weights of {} are rounded, but not the operands that arise inside."
        return None

    def _product(self, node: Node) -> Product | None:
        constants = self._graph.constants
        has_matrix = any(name in constants and constants[name].ndim > 1 for name in node.reads)
        return product_of(node.op, node.domain, node.attribute, has_matrix)

    def _rounder(self, node: Node, product: Product, role: Role) -> Rounder | None:
        """By the first rule for the node's own operator, or for the one that it is like."""
        rules = (rule for rule in self._recipe.rules if role in rule.rounders)
        matching = (rule for rule in rules if rule.matches(node.name, node.op) or rule.matches(node.name, product.like))
        return next((rule.rounders[role] for rule in matching), None)

    def _operand(self, part: Part, name: str, slot: int, linear: Node | None) -> Point | None:
        node = ruled = part.main
        role: Role = "input" if name not in self._graph.constants else "bias" if ops.is_bias(node, slot) else "weight"
        if role == "weight" and node.op == "Add" and linear is not None:
            role, ruled = "bias", linear
        if name in self._fused:
            rounder = self._written_as.get(name)
            return None if rounder is None else Point(name, role, rounder, owned=False)
        summed, axis = part.unit.channel_axis if role == "input" else -1, ops.weight_channel_axis(node, slot)
        if (product := self._product(node)) is not None and slot in product.operands:
            rounder, (summed, axis) = self._rounder(node, product, role), product.operands[slot]
        else:
            rounder = self._recipe.rounder(ruled.name, ruled.op, role)
        if rounder is None:
            return None
        if node.op in ops.MATMULS_AND_CONVS and slot < 2:
            summed = reduction_of(node, 2).w_axis if slot else reduction_of(node, 2).x_axis
        if role == "input":
            rounder = for_activation(rounder, summed)
            return Point(name, role, rounder, owned=self._written_as.get(name) != rounder)
        if self._graph.constants[name].ndim < 2:
            return Point(name, role, rounder, channel_axis=axis)
        return Point(name, role, for_weight(rounder, 0 if axis is None else axis, summed), channel_axis=axis)

    def _has_fused_reader(self, node: Node) -> bool:
        readers = [reader for reader in self._graph.readers(node.outputs[0]) if reader.op not in ops.READS_ONLY_SHAPE]
        if len(readers) != 1 or node.outputs[0] in self._graph.outputs.values():
            return False
        adds_bias = readers[0].op == "Add" and any(name in self._graph.constants for name in readers[0].inputs)
        return is_activation(readers[0].op) or (adds_bias and node.op == "MatMul")
