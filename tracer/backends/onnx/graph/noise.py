"""Gives random nodes the same noise in every run, so that a comparison shows rounding and not chance."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tracer.backends.onnx.graph.graph import nested_graphs, opsets_of

_TABLE_SIZE = 65_537  # a prime, so that the rows of a larger tensor do not repeat
PINNED = frozenset({"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli"})


def pin_noise(model: onnx.ModelProto) -> bool:
    """Replaces random nodes by look-ups in a fixed table of the same distribution. Tells whether there were any.

    A `seed` attribute would not do: the generator moves on with each run of a session.
    """
    opset = opsets_of(model).get("", 0)
    # Inner graphs first, since rewriting a graph copies them.
    graphs = [graph for graph in nested_graphs(model.graph)[::-1] if any(n.op_type in PINNED for n in graph.node)]
    # The model and its target may order their nodes differently, so the tables go by the order of the names.
    names = sorted(node.name or node.output[0] for graph in graphs for node in graph.node if node.op_type in PINNED)
    for graph in graphs:
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            is_random = node.op_type in PINNED
            nodes += _look_up(node, names.index(node.name or node.output[0]), opset) if is_random else [node]
        graph.ClearField("node")
        graph.node.extend(nodes)
    return bool(graphs)


def _look_up(node: onnx.NodeProto, seed: int, opset: int) -> list[onnx.NodeProto]:
    settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    generator = np.random.default_rng(seed)
    if "Normal" in node.op_type:
        table = generator.normal(settings.get("mean", 0.0), settings.get("scale", 1.0), _TABLE_SIZE)
    else:
        table = generator.uniform(settings.get("low", 0.0), settings.get("high", 1.0), _TABLE_SIZE)
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: object) -> str:
        name = f"{node.name or node.output[0]}/{op}{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def constant(values: object, dtype: type = np.int64) -> str:
        return add("Constant", value=onnx.numpy_helper.from_array(np.asarray(values, dtype)))

    if not node.input:
        noise = constant(np.resize(table, settings["shape"]), np.float32)
    else:
        size = add("Reshape", add("Size", node.input[0]), constant([1]))
        repeats = add("Add", add("Div", size, constant([_TABLE_SIZE])), constant([1]))
        plenty = add("Tile", constant(table, np.float32), repeats)
        if opset >= 10:
            enough = add("Slice", plenty, constant([0]), size)
        else:  # Slice cannot take a computed end yet
            ones = add("Expand", constant([1], np.float32), size)
            enough = add("Compress", plenty, add("Cast", ones, to=TensorProto.BOOL))
        noise = add("Reshape", enough, add("Shape", node.input[0]))
    if node.op_type == "Bernoulli":
        noise = add("Less", noise, add("Cast", node.input[0], to=TensorProto.FLOAT))
    if "dtype" in settings or not node.input:
        add("Cast", noise, to=settings.get("dtype", TensorProto.FLOAT))
    elif opset >= 15:
        add("CastLike", noise, node.input[0])
    nodes[-1].name, nodes[-1].output[0] = node.name, node.output[0]
    return nodes
