"""What a recipe asks of each node."""

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from emulators.affine import DynamicAffine
from emulators.axes import for_weight
from emulators.matching import op_family
from emulators.recipes import ROLES, Recipe
from emulators.rounder import Role, Rounder
from tracer.backends.onnx.graph.ops import MATMULS_AND_CONVS
from tracer.backends.onnx.graph.products import Product, product_of
from tracer.backends.onnx.graph.writing import float_weight, input_at, shape_of
from tracer.core.errors import InputError


def check_rules(model: ir.Model, recipe: Recipe) -> None:
    """A rule or a `keep` that matches nothing is most likely a typing mistake, and would go unseen."""
    nodes = [(node.name or "", node.op_type) for node in model.graph.all_nodes()]
    named = tuple(rule for rule in recipe.rules[len(recipe.own_rules) :] if rule.name != "*")
    if missing := Recipe("", recipe.own_rules + named).unmatched(nodes):
        example = next((name for name, op in nodes[len(nodes) // 2 :] if op != "Constant"), "node")
        raise InputError(
            f"In the recipe {recipe.name}, no node of the model matches: {'; '.join(missing)}. "
            f"A pattern must match a whole name, such as {example!r}; * stands for any text."
        )


def other_product(node: ir.Node) -> Product | None:
    """For a matrix product that is no MatMul, Gemm or Conv."""
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    return product_of(node.op_type, node.domain, settings.get, any(len(shape_of(value)) > 1 for value in node.inputs))


def weight_slot(node: ir.Node) -> int | None:
    """Where a node has the weight that makes it large."""
    slots = (0,) if node.op_type == "Gather" else (1, 0) if node.op_type in ("MatMul", "Gemm") else (1,)
    if node.op_type not in MATMULS_AND_CONVS and op_family(node.op_type) not in ("gather", "lstm", "attention"):
        return None
    return next((slot for slot in slots if float_weight(node.inputs[slot])), None)


@dataclass(frozen=True)
class Selection:
    recipe: Recipe
    min_weight_size: int

    def rounder(self, node: ir.Node, role: Role) -> Rounder | None:
        return self.recipe.rounder(node.name or "", node.op_type, role)

    def format(self, node: ir.Node, role: Role) -> DynamicAffine | None:
        rounder = self.rounder(node, role)
        return rounder if isinstance(rounder, DynamicAffine) else None

    def is_exempt(self, node: ir.Node, *roles: Role) -> bool:
        """Whether a rule says FP32 for one of these roles, as against saying nothing."""
        rules = ((role, self.recipe.rule(node.name or "", node.op_type, role)) for role in roles or ROLES)
        return any(rule is not None and rule.rounders[role] is None for role, rule in rules)

    def weight_format(self, node: ir.Node) -> DynamicAffine | None:
        """The format of the weight in that slot, or None if it stays in FP32."""
        slot = weight_slot(node)
        if slot is None or math.prod(shape_of(node.inputs[slot])) < max(1, self.min_weight_size):
            return None
        return self.format(node, "weight")

    def placed_weight_formats(self, node: ir.Node) -> dict[int, DynamicAffine]:
        """By slot, also for the other matrix products, which follow the rules for a MatMul or Conv."""
        if (product := other_product(node)) is None:
            format, slot = self.placed_weight_format(node), weight_slot(node)
            return {} if format is None or slot is None else {slot: format}
        rounder = self.recipe.rounder(node.name or "", product.like, "weight")
        formats = {}
        for slot, axes in product.operands.items():
            weight = float_weight(input_at(node, slot))
            if weight is not None and weight.size >= max(1, self.min_weight_size) and not self.is_exempt(node):
                rank = len(weight.shape)
                placed = rounder and for_weight(rounder, axes.channels % rank, axes.summed % rank)
                if isinstance(placed, DynamicAffine):
                    formats[slot] = placed
        return formats

    def placed_weight_format(self, node: ir.Node) -> DynamicAffine | None:
        """The same with the real axis: of the output channels, or for blocks the one that is summed over."""
        format, slot = self.weight_format(node), weight_slot(node)
        if format is None or slot is None or format.axis is None:
            return format
        rank = len(shape_of(node.inputs[slot]))
        if rank < 2:
            return replace(format, axis=None, block_size=0)
        if node.op_type in ("MatMul", "Gemm"):
            by_rows = (slot == 0) != bool(node.attributes.get_int("transB" if slot else "transA"))
            channels, summed = (rank - 2, rank - 1) if by_rows else (rank - 1, rank - 2)
        else:
            channels, summed = {"ConvTranspose": (1, 0), "Gather": (0, rank - 1)}.get(node.op_type, (0, 1))
        return replace(format, axis=summed if format.block_size else channels)
