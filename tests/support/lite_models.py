"""Small .tflite models, built without TensorFlow, and their quantized forms."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import tracer
from tests.support.onnx_models import Net
from tracer.backends.litert.graph import ACTIVATIONS, TYPES, LiteGraph, LiteTensor, Operator
from tracer.backends.litert.reading import open_tflite
from tracer.backends.litert.sessions import LiteSession
from tracer.backends.litert.writing import serialize

KERNELS = ("xnnpack", "builtin", "reference")
_OPTIONS = {
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "FULLY_CONNECTED": "FullyConnected",
    "AVERAGE_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "MEAN": "Reducer",
    "BATCH_MATMUL": "BatchMatMul",
    **{op: op.capitalize() for op in ("ADD", "SUB", "MUL", "SOFTMAX", "CONCATENATION", "IF")},
}
_NO_FILE = SimpleNamespace(metadata=None, subgraphs=[], operatorCodes=[], buffers=[schema.BufferT()])


def operator(op, inputs, outputs, **options):
    original = schema.OperatorT()
    if op in _OPTIONS:
        original.builtinOptionsType = getattr(schema.BuiltinOptions, f"{_OPTIONS[op]}Options")
        original.builtinOptions = getattr(schema, f"{_OPTIONS[op]}OptionsT")()
        vars(original.builtinOptions).update(options)
    return Operator(op, tuple(inputs), tuple(outputs), original)


class LiteNet:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.tensors, self.operators, self.data = {}, [], {}

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def input(self, name, samples):
        self.data[name] = samples.astype(np.float32)
        self.tensors[name] = LiteTensor(name, TYPES.FLOAT32, (1, *samples.shape[1:]))
        return name

    def shape(self, x):
        return self.tensors[x].shape

    def op(self, op, *inputs, name=None, shape=None, **options):
        """An array among the inputs is a constant. The result has the first input's shape, unless one is given."""
        name, names = name or f"{op.lower()}{len(self.operators)}", []
        for slot, given in enumerate(inputs):
            names.append(given if isinstance(given, str) else f"{name}/constant{slot}")
            if not isinstance(given, str):
                values = np.asarray(given)
                values = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
                self.tensors[names[-1]] = LiteTensor.holding(names[-1], values)
        self.tensors[name] = LiteTensor(name, TYPES.FLOAT32, tuple(shape or self.shape(names[0])))
        self.operators.append(operator(op, names, [name], **options))
        return name

    def dense(self, x, width, name=None, factor=1.0, offset=0.0, relu=False):
        *rest, depth = self.shape(x)
        weight = self.normal(width, depth) * np.reshape(factor, (-1, 1)) / depth**0.5
        options = {"keepNumDims": True, "fusedActivationFunction": ACTIVATIONS["RELU"] * relu}
        bias = 0.1 * self.normal(width) + offset
        return self.op("FULLY_CONNECTED", x, weight, bias, name=name, shape=(*rest, width), **options)

    def conv(self, x, width, name=None, relu=False):
        *rest, depth = self.shape(x)
        weight = self.normal(width, 3, 3, depth) / (9 * depth) ** 0.5
        options = {"strideW": 1, "strideH": 1, "fusedActivationFunction": ACTIVATIONS["RELU"] * relu}
        return self.op("CONV_2D", x, weight, 0.1 * self.normal(width), name=name, shape=(*rest, width), **options)

    def depthwise(self, x, name=None, factor=1.0):
        depth = self.shape(x)[-1]
        weight, options = self.normal(1, 3, 3, depth) * factor / 3, {"strideW": 1, "strideH": 1, "depthMultiplier": 1}
        return self.op("DEPTHWISE_CONV_2D", x, weight, np.zeros(depth), name=name, **options)

    def graph(self, *outputs, **named):
        ports = {name: name for name in outputs} | named
        return LiteGraph(self.tensors, self.operators, {name: name for name in self.data}, ports, _NO_FILE)


def convnet(seed=0, samples=24):
    """Returns a healthy network, with most kinds of operator that a phone's vision model has."""
    net = LiteNet(seed)
    x = net.op("RELU", net.conv(net.input("x", net.normal(samples, 8, 8, 3)), 16, "stem"), name="relu")
    y = net.conv(net.op("HARD_SWISH", net.depthwise(x, "depthwise"), name="swish"), 16, "project")
    x = net.op("ADD", x, y, name="sum")
    pooled = net.op("MEAN", x, [1, 2], name="mean", shape=(1, 1, 1, 16), keepDims=True)
    x = net.op("MUL", x, net.op("LOGISTIC", net.conv(pooled, 16, "excite"), name="gate"), name="gated")
    window = {"strideW": 2, "strideH": 2, "filterWidth": 2, "filterHeight": 2}
    x = net.op("MAX_POOL_2D", x, name="pool", shape=(1, 4, 4, 16), **window)
    x = net.op("RESHAPE", x, [1, 16, 16], name="rows", shape=(1, 16, 16))
    return net, net.graph(y=net.dense(net.dense(x, 64, "hidden", relu=True), 24, "head"))


def converted():
    """Returns an ONNX model with its channels first, its data, and the graph of its conversion."""
    source, net = Net(), LiteNet()
    x, y = source.input("image", images := source.normal(8, 3, 8, 8)), net.input("x", np.moveaxis(images, 1, -1))
    for layer, width in enumerate((6, 10, 5)):
        y = net.op("TANH", net.conv(y, width, f"conv{layer}"))
        weight, bias = (net.tensors[f"conv{layer}/constant{slot}"].values() for slot in (1, 2))
        x = source.op("Conv", x, np.moveaxis(weight, -1, 1), bias, pads=[1] * 4, name=f"/conv{layer}")
        x = source.op("Tanh", x)
    return source.model(x), source.data, net.graph(y=y)


def save(graph, path, signature="serving_default"):
    path.write_bytes(serialize(graph, signature))
    return path


def quantized(model, data, recipe="int8", name="target"):
    """Returns the file that a recipe builds."""
    folder, calibration = model.parent / f"built-{name}", data if recipe.partition(":")[0] == "int8" else None
    tracer.sweep(model, data, recipe=[recipe], calibration_data=calibration, keep=folder, latency=False, samples=1)
    return next(folder.glob("*.tflite")).rename(model.parent / f"{name}.tflite")


def edit(path, change):
    """`change` takes the file's graph, and returns the one to save in its place."""
    return save(change(open_tflite(path, "target").graph), path)


def without(graph, name):
    """Those that read the result of this operator read its input."""
    source = graph.producers[name].inputs[0]
    kept = [one for one in graph.operators if one.outputs[0] != name]
    return replace(
        graph, operators=[replace(one, inputs=tuple(source if x == name else x for x in one.inputs)) for one in kept]
    )


def with_options(graph, name, **options):
    original = copy.deepcopy(graph.producers[name].original)
    vars(original.builtinOptions).update(options)
    operators = [replace(one, original=original) if one.outputs[0] == name else one for one in graph.operators]
    return replace(graph, operators=operators)


def edit_flatbuffer(path, change):
    """`change` edits the file's ModelT in place."""
    import flatbuffers

    change(model := schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def run(path, data):
    """Returns the first output on stock LiteRT, with nothing of the tracer in between."""
    runner, results = Interpreter(str(path)).get_signature_runner(), []
    inputs, (output, details) = runner.get_input_details(), next(iter(runner.get_output_details().items()))

    def encoded(values, port):
        scale, zero_point = port["quantization"]
        return np.clip(np.rint(values / scale) + zero_point, -128, 127).astype(port["dtype"]) if scale else values

    for at in range(len(next(iter(data.values())))):
        results.append(
            runner(**{name: encoded(data[name][at : at + 1], port) for name, port in inputs.items()})[output]
        )
    scale, zero_point = details["quantization"]
    return (np.concatenate(results).astype(np.float32) - zero_point) * (scale or 1)


def error_of(path, model, data):
    expected = run(model, data)
    return float(np.linalg.norm(run(path, data) - expected) / np.linalg.norm(expected))


def values_of(graph, name, data):
    session = LiteSession.of(graph, graph.operators, [name])
    samples = range(len(next(iter(data.values()))))
    return np.concatenate([session.run({x: one[at : at + 1] for x, one in data.items()})[name] for at in samples])


def _body(net, x):
    return net.dense(net.dense(x, 32, relu=True), 24)


def attention_mask(net):
    x = net.input("x", net.normal(24, 8, 16))
    mask = net.input("mask", np.where(np.arange(8) < net.rng.integers(3, 8, (24, 1, 1)), 0, -1e4))
    weights = net.op("SOFTMAX", net.op("ADD", net.dense(x, 8, factor=3), mask, name="culprit"), beta=1.0)
    return _body(net, net.op("BATCH_MATMUL", weights, x, shape=(1, 8, 16)))


def joined_ranges(net):
    x = net.dense(net.input("x", net.normal(24, 20, 16)), 32, relu=True)
    boxes, scores = net.dense(x, 4, factor=100, offset=320), net.op("LOGISTIC", net.dense(x, 8))
    return net.op("CONCATENATION", boxes, scores, name="culprit", shape=(1, 20, 12), axis=2)


def uneven_filters(net):
    factor = np.where(np.arange(16) < 2, 150, 1)
    x = net.conv(net.input("x", net.normal(24, 8, 8, 3)), 16)
    return net.conv(net.depthwise(net.op("MUL", x, 1 / factor**0.5), "culprit", factor), 8)


def offset_and_decoy(net):
    """The decoy has the largest error of its own, and hardly reaches the output."""
    x = net.dense(net.input("x", net.normal(24, 6, 16)), 32)
    decoy = net.op("TANH", net.dense(x, 32, "decoy", np.where(np.arange(32) < 1, 300, 1)))
    main = net.op("SUB", net.dense(x, 32, "culprit", offset=120), np.full(32, 120.0))
    return _body(net, net.op("ADD", main, net.op("MUL", decoy, np.full(32, 0.002))))


def two_inputs(net):
    content, style = (net.input(name, net.normal(24, 6, 16)) for name in ("x", "style"))
    return _body(net, net.op("ADD", net.dense(content, 32), net.dense(style, 32, "culprit")))


def saved(build, folder, seed=0):
    """Returns the path of the float model, and its data."""
    net = LiteNet(seed)
    return save(net.graph(y=build(net)), folder / "float.tflite"), net.data
