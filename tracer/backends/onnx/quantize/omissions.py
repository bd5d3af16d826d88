"""What a recipe asks for and its builder has left in FP32."""

import math

import onnx_ir as ir

from tracer.backends.onnx.graph.graph import listed_nodes
from tracer.backends.onnx.graph.ops import MATMULS_AND_CONVS, is_quantizing
from tracer.backends.onnx.graph.writing import input_at, shape_of
from tracer.backends.onnx.quantize.selecting import Selection, other_product


def unrounded_products(built: ir.Model, selection: Selection, is_static: bool) -> tuple[str, ...]:
    """Only static int8 takes a product that has no weight."""
    fixed, recipe = _fixed_values(built), selection.recipe

    def is_left(node: ir.Node) -> bool:
        product = other_product(node)
        if (product is None and node.op_type not in MATMULS_AND_CONVS) or is_quantizing(node.op_type):
            return False
        name, op = node.name or "", node.op_type if product is None else product.like
        if selection.is_exempt(node) or recipe.rounder(name, op, "weight") is None:
            return False
        if product is not None and (not product.operands or (is_static and product.has_inner)):
            return True
        operands = [value for slot in (product.operands if product else (0, 1)) if (value := input_at(node, slot))]
        if any(value.is_initializer() and math.prod(shape_of(value)) < selection.min_weight_size for value in operands):
            return False
        return any(value in fixed for value in operands) or (is_static and not any(map(_is_dequantized, operands)))

    left = [(node.name or "", node.op_type) for node in built.graph.all_nodes() if is_left(node)]
    if not left:
        return ()
    return (f"Building {recipe.name} left the matrix products in {listed_nodes(left)} in FP32.",)


def _is_dequantized(value: ir.Value) -> bool:
    return (producer := value.producer()) is not None and producer.op_type == "DequantizeLinear"


def _fixed_values(model: ir.Model) -> set[ir.Value]:
    """The weights, and what is computed from them alone without a rounding."""
    fixed = {value for graph in model.graphs() for value in graph.initializers.values()}
    for node in model.graph.all_nodes():
        has_body = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        if not has_body and not is_quantizing(node.op_type) and fixed.issuperset(filter(None, node.inputs)):
            fixed.update(node.outputs)
    return fixed
