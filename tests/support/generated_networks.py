"""Seeded networks of five families, exported from PyTorch, with stock targets and faults planted at a random layer."""

import copy
import io
import logging
import tempfile
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType
from torch import nn
from torch.nn import functional

from tests.support.onnx_models import dynamic, half, node_named, rel_l2, run, static, with_weight

SAMPLES = 16
LAYERS = ["Conv", "Gemm", "MatMul"]


def _pick(rng, options):
    return options[rng.integers(len(options))]


def _activation(rng):
    return _pick(rng, [nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.LeakyReLU])()


def _conv(rng, channels_in, channels_out, stride=1):
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, 3, stride, 1), nn.BatchNorm2d(channels_out), _activation(rng)
    )


def _images(rng):
    """Noise with a brightness for each sample and channel, so that pooling leaves the samples apart."""
    return (rng.standard_normal((SAMPLES, 3, 8, 8)) + rng.standard_normal((SAMPLES, 3, 1, 1))).astype(np.float32)


class _Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class _UNet(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.top, self.down = _conv(rng, 3, width), _conv(rng, width, 2 * width, stride=2)
        self.up, self.head = _conv(rng, 3 * width, width), nn.Conv2d(width, 4, 1)
        self.mode = _pick(rng, ["nearest", "bilinear"])

    def forward(self, x):
        skip = self.top(x)
        grown = functional.interpolate(self.down(skip), size=skip.shape[2:], mode=self.mode)
        return self.head(self.up(torch.cat([skip, grown], 1)))


class _Attention(nn.Module):
    def __init__(self, width, is_causal):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.is_causal = is_causal

    def forward(self, x):
        heads = (layer(x).reshape(*x.shape[:2], 2, -1).transpose(1, 2) for layer in (self.query, self.key, self.value))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=self.is_causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


def _transformer(rng, width, is_causal):
    layers = []
    for _ in range(rng.integers(1, 3)):
        mlp = nn.Linear(width, 2 * width), _activation(rng), nn.Linear(2 * width, width)
        layers += [_Residual(nn.LayerNorm(width), _Attention(width, is_causal)), _Residual(nn.LayerNorm(width), *mlp)]
    return [*layers, nn.LayerNorm(width)]


def _mlp(rng, width):
    hidden = [layer for _ in range(rng.integers(2, 5)) for layer in (nn.Linear(width, width), _activation(rng))]
    return nn.Sequential(*hidden, nn.Linear(width, 10)), rng.standard_normal((SAMPLES, width), np.float32)


def _cnn(rng, width):
    blocks = [_Residual(_conv(rng, width, width)) for _ in range(rng.integers(1, 4))]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    return nn.Sequential(_conv(rng, 3, width), nn.MaxPool2d(2), *blocks, *head), _images(rng)


def _unet(rng, width):
    return _UNet(rng, width // 2), _images(rng)


def _encoder(rng, width):
    layers = nn.Linear(16, width), *_transformer(rng, width, is_causal=False)
    return nn.Sequential(*layers), rng.standard_normal((SAMPLES, 8, 16), np.float32)


def _decoder(rng, width):
    layers = nn.Embedding(50, width), *_transformer(rng, width, is_causal=True), nn.Linear(width, 50)
    return nn.Sequential(*layers), rng.integers(0, 50, (SAMPLES, 8))


FAMILIES = {"mlp": _mlp, "cnn": _cnn, "unet": _unet, "encoder": _encoder, "decoder": _decoder}
EXPORTERS = ("torchscript", "dynamo")


def network(family, exporter, seed):
    """An ONNX model with random weights, and its data."""
    rng = np.random.default_rng([seed, list(FAMILIES).index(family), EXPORTERS.index(exporter)])
    with torch.random.fork_rng():
        torch.manual_seed(int(rng.integers(2**31)))
        module, x = FAMILIES[family](rng, _pick(rng, [32, 48]))
        for layer in module.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):  # by default, the signal fades beside the biases
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    arguments, names = (module.eval(), (torch.from_numpy(x[:2]),)), {"input_names": ["x"], "output_names": ["y"]}
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            if exporter == "dynamo":
                program = torch.onnx.export(*arguments, dynamic_shapes=({0: "batch"},), verbose=False, **names)
                return program.model_proto, {"x": x}
            torch.onnx.export(*arguments, file := io.BytesIO(), dynamo=False, dynamic_axes={"x": {0: "batch"}}, **names)
            return onnx.load_from_string(file.getvalue()), {"x": x}
    finally:
        logging.disable(logging.NOTSET)


def _layers_only(model, data, **settings):
    return static(model, data, op_types_to_quantize=LAYERS, **settings)


STOCK = {
    "qdq": static,
    "qdq of the layers": _layers_only,
    "qdq, int8 per tensor": lambda model, data: _layers_only(
        model, data, activation_type=QuantType.QInt8, per_channel=False, reduce_range=True
    ),
    "dynamic after fusion": lambda model, data: dynamic(
        _untyped(_fused(model)), extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT}
    ),
    "qoperator": lambda model, data: _layers_only(model, data, quant_format=QuantFormat.QOperator),
    "dynamic": lambda model, data: dynamic(_untyped(model)),
    "fp16": lambda model, data: half(model),
}


def _fused(model):
    """As ONNX Runtime's optimizer leaves it, with fused activations and other operators of its own."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with tempfile.TemporaryDirectory() as scratch:
        options.optimized_model_filepath, options.log_severity_level = f"{scratch}/fused.onnx", 3
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)


def _untyped(model):
    """The dynamic quantizer transposes a Gemm's weight, and then fails on its declared shape."""
    model = copy.deepcopy(model)
    del model.graph.value_info[:]
    return model


@dataclass(frozen=True)
class Planted:
    model: onnx.ModelProto
    target: onnx.ModelProto
    causes: tuple[str, ...]
    is_hidden: bool = False  # the CPU provider computes in FP32, so a plain run does not show it
    also_at: str = ""  # a node beside the layer that is as right a place


def _weight(model, layer):
    return next((numpy_helper.to_array(t) for t in model.graph.initializer if t.name == layer.input[1]), None)


def random_layer(model, rng):
    layers = [node for node in model.graph.node if node.op_type in LAYERS and _weight(model, node) is not None]
    return _pick(rng, layers).name


def _channels(model, name):
    """The weight's axes of input and output channels."""
    layer = node_named(model, name)
    is_transposed = layer.op_type == "Conv" or any(item.name == "transB" and item.i for item in layer.attribute)
    return (1, 0) if is_transposed else (0, 1)


def _rescaled(model, name, before, after):
    """The same function, with the layer's input `before` times and its output `after` times as large, by channel."""
    axis_in, axis_out = _channels(model, name)

    def changed(weight):
        moved = np.moveaxis(weight, (axis_out, axis_in), (-2, -1)) * np.reshape(after, (-1, 1)) / before
        return np.moveaxis(moved, (-2, -1), (axis_out, axis_in))

    model = _untyped(with_weight(model, name, changed))
    layer = node_named(model, name)
    position, added = list(model.graph.node).index(layer), []
    if len(layer.input) > 2:
        bias = next(t for t in model.graph.initializer if t.name == layer.input[2])
        added.append(numpy_helper.from_array(np.float32(numpy_helper.to_array(bias) * after), "planted_bias"))
        layer.input[2] = "planted_bias"
        if all(bias.name not in node.input for node in model.graph.node):
            model.graph.initializer.remove(bias)
    for side, factor in (("out", 1 / np.asarray(after)), ("in", before)):
        if np.all(factor == 1):
            continue
        shape = (-1, 1, 1) if layer.op_type == "Conv" else (-1,)
        added.append(numpy_helper.from_array(np.reshape(factor, shape).astype(np.float32), f"factor_{side}"))
        if side == "out":
            ends, layer.output[0] = ("planted_out", layer.output[0]), "planted_out"
        else:
            ends, layer.input[0] = (layer.input[0], "planted_in"), "planted_in"
        scaling = helper.make_node("Mul", [ends[0], f"factor_{side}"], [ends[1]], f"scale_{side}")
        model.graph.node.insert(position + (side == "out"), scaling)
        layer = node_named(model, name)
    model.graph.initializer.extend(added)
    return model


def _one_large_channel(model, name, side, rng):
    factors = np.ones(_weight(model, node_named(model, name)).shape[_channels(model, name)[side]])
    factors[rng.integers(len(factors))] = rng.uniform(150, 400)
    return factors


def _output_of(model, name, data):
    model = copy.deepcopy(model)
    model.graph.output.append(onnx.ValueInfoProto(name=node_named(model, name).output[0]))
    return run(model, data)[-1]


def _narrow_range(model, data, name, rng):
    values, factor = _output_of(model, name, data), np.float32(rng.uniform(5, 10))
    overrides = {node_named(model, name).output[0]: [{"rmin": values.min() / factor, "rmax": values.max() / factor}]}
    return Planted(model, _layers_only(model, data, extra_options={"TensorQuantOverrides": overrides}), ("clipping",))


def _outlier_channel(model, data, name, rng):
    model = _rescaled(model, name, _one_large_channel(model, name, 0, rng), 1.0)
    # With a few input channels, as an image has, one large channel is a second range and no outlier.
    return Planted(
        model, STOCK[_pick(rng, ["qdq of the layers", "dynamic"])](model, data), ("outliers", "mixed_ranges")
    )


def _uneven_weight(model, data, name, rng):
    model = _rescaled(model, name, 1.0, _one_large_channel(model, name, 1, rng))
    return Planted(model, dynamic(model), ("weight_range",))


def _overflow(model, data, name, rng):
    after = rng.uniform(2, 5) * 65504 / np.abs(_output_of(model, name, data)).max()
    model = _rescaled(model, name, 100.0, after)
    return Planted(model, half(model), ("overflow",), is_hidden=True)


def _underflow(model, data, name, rng):
    model = _rescaled(model, name, 1000.0, rng.uniform(2e-4, 5e-4))
    return Planted(model, half(model), ("underflow",))


def _four_bits(model, data, name, rng):
    overrides = {node_named(model, name).input[1]: [{"quant_type": QuantType.QInt4, "symmetric": True}]}
    settings = {"TensorQuantOverrides": overrides, "UseQDQContribOps": True}
    return Planted(model, _layers_only(model, data, per_channel=False, extra_options=settings), ("resolution",))


def _dropped_bias(model, data, name, rng):
    """The model gets a large offset after the layer, and the target is made without it."""
    other, model = model, _untyped(model)
    layer, values = node_named(model, name), _output_of(model, name, data)
    shape = (-1, 1, 1) if layer.op_type == "Conv" else (-1,)
    offset = rng.standard_normal(values.shape[-len(shape)]).reshape(shape) * values.std()
    model.graph.initializer.append(numpy_helper.from_array(offset.astype(np.float32), "offset"))
    add = helper.make_node("Add", ["planted_out", "offset"], [layer.output[0]], "planted")
    layer.output[0] = "planted_out"
    model.graph.node.insert(list(model.graph.node).index(layer) + 1, add)
    return Planted(model, _any_stock(other, data, rng), ("graph_mismatch",), also_at="planted")


def _any_stock(model, data, rng):
    return STOCK[_pick(rng, list(STOCK))](model, data)


def _stale_weight(model, data, name, rng):
    other = with_weight(model, name, lambda weight: weight + rng.standard_normal(weight.shape) * weight.std() / 2)
    return Planted(model, _any_stock(other, data, rng), ("graph_mismatch",))


def _with_weight_setting(model, data, name, slot, change):
    target = _layers_only(model, data)
    dequantize = next(node for node in target.graph.node if node_named(target, name).input[1] in node.output)
    return Planted(model, with_weight(target, dequantize.name, change, slot), ("graph_mismatch",))


def _wrong_scale(model, data, name, rng):
    return _with_weight_setting(model, data, name, 1, lambda scale: scale * _pick(rng, [0.5, 2]))


def _wrong_zero_point(model, data, name, rng):
    return _with_weight_setting(model, data, name, 2, lambda zero_point: zero_point + int(rng.integers(2, 20)))


FAULTS = {
    "narrow range": _narrow_range,
    "outlier channel": _outlier_channel,
    "uneven weight": _uneven_weight,
    "fp16 overflow": _overflow,
    "fp16 underflow": _underflow,
    "one layer in int4": _four_bits,
    "stale weight": _stale_weight,
    "dropped bias": _dropped_bias,
    "wrong scale": _wrong_scale,
    "wrong zero point": _wrong_zero_point,
}


def plain_error(model, target, data):
    """The output's rel-L2 in two plain sessions, with no part of the tracer."""
    with np.errstate(invalid="ignore"):
        return float(np.nan_to_num(rel_l2(run(target, data)[0], run(model, data)[0]), nan=np.inf))
