"""Small ONNX models, and low-precision versions of them made by ONNX Runtime's own tools."""

import copy
import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tracer  # noqa: F401  (turns the runtime's telemetry off)

import onnxruntime as ort  # isort: skip
from onnxruntime import quantization as ortq  # isort: skip


class Net:
    """Builds a graph one node at a time. Arrays and floats among a node's inputs become initializers."""

    def __init__(self, seed=0, opset=17):
        self.rng = np.random.default_rng(seed)
        self.opset = opset
        self.nodes, self.initializers, self.inputs, self.data = [], [], [], {}
        self._count = 0

    def input(self, name, values):
        values = np.asarray(values)
        self.data[name] = values = values.astype(np.float32) if values.dtype == np.float64 else values
        code = helper.np_dtype_to_tensor_dtype(values.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, code, ["batch", *values.shape[1:]]))
        return name

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def constant(self, values):
        values = np.asarray(values)
        name = f"w{len(self.initializers)}"
        values = values.astype(np.float32) if values.dtype == np.float64 else values
        self.initializers.append(numpy_helper.from_array(values, name))
        return name

    def op(self, op, *inputs, name=None, outputs=1, **attributes):
        self._count += 1
        name = name or f"{op.lower()}{self._count}"
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        written = [f"{name}_out{slot or ''}" for slot in range(outputs)]
        self.nodes.append(helper.make_node(op, names, written, name, **attributes))
        return written[0] if outputs == 1 else written

    def dense(self, x, rows, columns, name=None, factor=1.0):
        return self.op("MatMul", x, self.normal(rows, columns) / np.sqrt(rows) * factor, name=name)

    def layer(self, x, rows, columns):
        return self.op("Tanh", self.dense(x, rows, columns))

    def conv(self, x, channels_in, channels_out, size=3, name=None, factor=1.0, group=1, bias=0.1):
        fan_in = channels_in // group
        weight = self.normal(channels_out, fan_in, size, size) * np.sqrt(2 / fan_in) / size * factor
        return self.op(
            "Conv", x, weight, self.normal(channels_out) * bias, name=name, pads=[size // 2] * 4, group=group
        )

    def subgraph(self, build, inputs=(), types=None):
        """A branch or a body, from a function that adds its nodes and returns its outputs."""
        outer, self.nodes = self.nodes, []
        outputs = build()
        inner, self.nodes = self.nodes, outer
        infos = [helper.make_tensor_value_info(n, (types or {}).get(n, TensorProto.FLOAT), None) for n in outputs]
        return helper.make_graph(inner, f"graph{self._count}", list(inputs), infos)

    def model(self, *outputs):
        infos = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, infos, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(domain, 1) for domain in {node.domain for node in self.nodes} - {""}]
        model = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets, ir_version=10))
        for output in model.graph.output:
            if not output.HasField("type") or not output.type.WhichOneof("value"):
                output.type.tensor_type.elem_type = TensorProto.FLOAT
        del model.graph.value_info[:]
        return model


def mlp(seed=0, width=32, samples=32, opset=17):
    net = Net(seed, opset)
    x = net.input("x", net.normal(samples, 4, width))
    for index in range(3):
        x = net.op("Add", net.dense(x, width, width, f"dense{index}"), net.normal(width) * 0.1, name=f"bias{index}")
        x = net.op("Tanh", x, name=f"tanh{index}")
    return net.model(net.dense(x, width, 8, "head")), net.data


def convnet(seed=0, samples=16, opset=17):
    net = Net(seed, opset)
    x = net.input("x", net.normal(samples, 3, 8, 8))
    x = net.op("Relu", net.conv(x, 3, 12, name="stem"), name="relu0")
    y = net.op("Relu", net.conv(x, 12, 12, name="first"), name="relu1")
    y = net.op("Relu", net.op("Add", x, net.conv(y, 12, 12, name="second"), name="join"), name="relu2")
    y = net.op("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2], name="pool")
    y = net.op("Flatten", net.op("GlobalAveragePool", y, name="mean"), name="flat")
    return net.model(net.op("Gemm", y, net.normal(10, 12) / 3, net.normal(10), transB=1, name="head")), net.data


class _Reader(ortq.CalibrationDataReader):
    def __init__(self, data):
        self._feeds = iter(data if isinstance(data, list) else [data])

    def get_next(self):
        return next(self._feeds, None)


def _through_files(tool, model, *arguments, **settings):
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            source, result = Path(scratch) / "float.onnx", Path(scratch) / "target.onnx"
            onnx.save(model, source)
            tool(source, result, *arguments, **settings)
            return onnx.load(result)
    finally:
        logging.disable(logging.NOTSET)


def static(model, data, **settings):
    """uint8 throughout, so that no CPU saturates, unless the settings say otherwise."""
    usual = {"activation_type": ortq.QuantType.QUInt8, "weight_type": ortq.QuantType.QInt8, "per_channel": True}
    target = _through_files(ortq.quantize_static, model, _Reader(data), **usual | settings)
    return target if {"weight_type", "activation_type"} & settings.keys() else _with_unsigned_weights(target)


def dynamic(model, **settings):
    return _with_unsigned_weights(_through_files(ortq.quantize_dynamic, model, **settings))


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _with_unsigned_weights(model):
    for tensor in (tensor for graph in _graphs(model.graph) for tensor in graph.initializer):
        if tensor.data_type == TensorProto.INT8:
            shifted = (numpy_helper.to_array(tensor).astype(np.int16) + 128).astype(np.uint8)
            tensor.CopyFrom(numpy_helper.from_array(shifted, tensor.name))
    del model.graph.value_info[:]
    return model


def four_bit(model, **settings):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(copy.deepcopy(model), **{"block_size": 16} | settings)
    quantizer.process()
    return quantizer.model.model


def half(model, **settings):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(copy.deepcopy(model), **{"keep_io_types": True} | settings)


def scrambled(model, seed=0):
    """The same model with no node names, and its inner tensors' names dealt out anew."""
    model = copy.deepcopy(model)
    graphs = list(_graphs(model.graph))
    outer = {value.name for value in (*model.graph.input, *model.graph.output)}
    names = [name for graph in graphs for node in graph.node for name in node.output if name not in outer]
    names += [tensor.name for graph in graphs for tensor in graph.initializer]
    new = dict(zip(names, np.random.default_rng(seed).permutation(names).tolist(), strict=True))
    for graph in graphs:
        del graph.value_info[:]
        for value in (*graph.initializer, *graph.output):
            value.name = new.get(value.name, value.name)
        for node in graph.node:
            node.name = ""
            node.input[:] = [new.get(name, name) for name in node.input]
            node.output[:] = [new.get(name, name) for name in node.output]
    return model


def node_named(model, name):
    return next(node for graph in _graphs(model.graph) for node in graph.node if node.name == name)


def with_weight(model, node_name, change, slot=1):
    model = copy.deepcopy(model)
    tensor = next(t for t in model.graph.initializer if t.name == node_named(model, node_name).input[slot])
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(change(values), values.dtype), tensor.name))
    return model


def without_node(model, name):
    model = copy.deepcopy(model)
    gone = node_named(model, name)
    for node in model.graph.node:
        node.input[:] = [gone.input[0] if item == gone.output[0] else item for item in node.input]
    model.graph.node.remove(gone)
    return model


def run(model, data):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    return ort.InferenceSession(model.SerializeToString(), options).run(None, data)


def rel_l2(got, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(np.asarray(got, np.float64) - expected) / np.linalg.norm(expected)


def offset_classifier(last):
    """Ten classes, with an offset that ruins the rounding before it is taken off again. Returns int8 and data too."""
    net = Net(0)
    x = net.layer(net.input("x", net.normal(128, 16)), 16, 32)
    shifted = net.op("Gemm", x, net.normal(32, 32) / 6, np.full(32, 200.0), name="shifted")
    model = net.model(net.dense(net.op("Tanh", net.op("Sub", shifted, 200.0)), 32, 10, last))
    return model, static(model, net.data), net.data
