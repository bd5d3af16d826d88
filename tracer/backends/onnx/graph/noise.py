"""Gives random nodes the same noise in every run, so that a comparison shows rounding and not chance."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tracer.backends.onnx.graph.graph import nested_graphs, nested_nodes, opsets_of
from tracer.backends.onnx.graph.ops import RANDOM

_TABLE_SIZE = 65_537  # a prime, so that the rows of a larger tensor do not repeat
NOISE_MARK = "tracer.noise"  # the doc string of the nodes that draw it


def random_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """A Dropout is one unless its training mode is a constant False."""
    nodes = list(nested_nodes(graph.node))
    modes = {node.input[2] for node in nodes if _may_train(node)}
    stored = {tensor.name: tensor for inner in nested_graphs(graph) for tensor in inner.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant" and node.attribute}
    flags = {name: stored[name] for name in modes & stored.keys() if not stored[name].data_location}
    off = {name for name, flag in flags.items() if not any(flag.raw_data) and not any(flag.int32_data)}
    return [node for node in nodes if node.op_type in RANDOM or (_may_train(node) and node.input[2] not in off)]


def _may_train(node: onnx.NodeProto) -> bool:
    return node.op_type == "Dropout" and len(node.input) > 2 and bool(node.input[2])


def pin_noise(model: onnx.ModelProto) -> bool:
    """Replaces random nodes by look-ups in a fixed table of the same distribution. Tells whether there were any.

    A `seed` attribute would not do: the generator moves on with each run of a session.
    """
    opset = opsets_of(model).get("", 0)
    # The model and its target may order their nodes differently, so the tables go by the order of the names.
    seeds = {name: seed for seed, name in enumerate(sorted(map(_name, random_nodes(model.graph))))}
    # Inner graphs first, since rewriting a graph copies them.
    for graph in nested_graphs(model.graph)[::-1]:
        if any(_name(node) in seeds for node in graph.node):
            nodes: list[onnx.NodeProto] = []
            for node in graph.node:
                nodes += _look_up(node, seeds[_name(node)], opset) if _name(node) in seeds else [node]
            graph.ClearField("node")
            graph.node.extend(nodes)
    return bool(seeds)


def _name(node: onnx.NodeProto) -> str:
    return node.name or next(iter(node.output), "")


def _look_up(node: onnx.NodeProto, seed: int, opset: int) -> list[onnx.NodeProto]:
    settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    generator = np.random.default_rng(seed)
    if "Normal" in node.op_type:
        table = generator.normal(settings.get("mean", 0.0), settings.get("scale", 1.0), _TABLE_SIZE)
    elif node.op_type == "Multinomial":  # the largest logit after this noise is a sample of the softmax
        table = generator.gumbel(size=_TABLE_SIZE)
    else:
        table = generator.uniform(settings.get("low", 0.0), settings.get("high", 1.0), _TABLE_SIZE)
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: object) -> str:
        name = f"{_name(node)}/{op}{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], name, NOISE_MARK, **attributes))  # type: ignore[arg-type]
        return name

    def constant(values: object, dtype: type = np.int64) -> str:
        return add("Constant", value=onnx.numpy_helper.from_array(np.asarray(values, dtype)))

    def noise_like(tensor: str) -> str:
        size = add("Reshape", add("Size", tensor), constant([1]))
        repeats = add("Add", add("Div", size, constant([_TABLE_SIZE])), constant([1]))
        plenty = add("Tile", constant(table, np.float32), repeats)
        if opset >= 10:
            enough = add("Slice", plenty, constant([0]), size)
        else:  # Slice cannot take a computed end yet
            ones = add("Expand", constant([1], np.float32), size)
            enough = add("Compress", plenty, add("Cast", ones, to=TensorProto.BOOL))
        return add("Reshape", enough, add("Shape", tensor))

    def as_float(tensor: str) -> str:
        return add("Cast", tensor, to=TensorProto.FLOAT)

    def in_own_type(tensor: str) -> str:
        return add("CastLike", tensor, node.input[0]) if opset >= 15 else tensor

    if not node.input:
        add(
            "Cast",
            constant(np.resize(table, settings["shape"]), np.float32),
            to=settings.get("dtype", TensorProto.FLOAT),
        )
    elif node.op_type == "Dropout":
        ratio = as_float(node.input[1]) if node.input[1] else constant(0.5, np.float32)
        ratio = add("Mul", ratio, as_float(node.input[2]))
        mask = add("GreaterOrEqual", noise_like(node.input[0]), ratio)
        if len(node.output) > 1 and node.output[1]:
            mask = nodes[-1].output[0] = node.output[1]
        add("Mul", node.input[0], in_own_type(add("Div", as_float(mask), add("Sub", constant(1, np.float32), ratio))))
    elif node.op_type == "Multinomial":
        logits = add("Reshape", as_float(node.input[0]), constant([0, 1, -1]))
        logits = add("Tile", logits, constant([1, settings.get("sample_size", 1), 1]))
        picked = add("ArgMax", add("Add", logits, noise_like(logits)), axis=2, keepdims=0)
        add("Cast", picked, to=settings.get("dtype", TensorProto.INT32))
    else:
        noise = noise_like(node.input[0])
        if node.op_type == "Bernoulli":
            noise = add("Less", noise, as_float(node.input[0]))
        if "dtype" in settings:
            add("Cast", noise, to=settings["dtype"])
        else:
            in_own_type(noise)
    nodes[-1].name, nodes[-1].output[0], nodes[-1].doc_string = node.name, node.output[0], ""
    return nodes
