"""Models with one known fault each. Every builder returns the model, its target, the data and the culprit's node."""

import numpy as np
from onnxruntime.quantization import QuantType

from tests.support.onnx_models import (
    Net,
    convnet,
    dynamic,
    four_bit,
    half,
    mlp,
    node_named,
    static,
    with_weight,
    without_node,
)

FAULTS = {}


def fault(*causes):
    def register(build):
        FAULTS[build.__name__] = build, causes
        return build

    return register


def _start(seed, samples=32):
    net = Net(seed)
    return net, net.layer(net.input("x", net.normal(samples, 6, 16)), 16, 32)


def _finish(net, x, width=32):
    return net.model(net.dense(net.layer(x, width, 32), 32, 8))


def _rms_norm(net, x, epsilon=1e-6):
    mean = net.op("ReduceMean", net.op("Mul", x, x, name="square"), axes=[-1], name="mean")
    return net.op("Div", x, net.op("Sqrt", net.op("Add", mean, epsilon, name="epsilon")))


@fault("overflow")
def square_overflows(seed):
    net, x = _start(seed)
    model = _finish(net, _rms_norm(net, net.dense(x, 32, 32, factor=200)))
    return model, half(model), net.data, "square"


@fault("overflow")
def exponential_overflows(seed):
    net, x = _start(seed)
    powers = net.op("Exp", net.dense(x, 32, 32, factor=7), name="exp")
    model = _finish(net, net.op("Div", powers, net.op("ReduceSum", powers, [-1])))
    return model, half(model), net.data, "exp"


@fault("overflow")
def one_sample_overflows(seed):
    net = Net(seed)
    values = net.normal(64, 6, 16)
    values[41] *= 400
    model = _finish(net, _rms_norm(net, net.dense(net.input("x", values), 16, 32)))
    return model, half(model), net.data, "square"


@fault("overflow")
def bias_saturates(seed):
    net = Net(seed)
    x = net.op("Relu", net.conv(net.input("x", net.normal(16, 3, 8, 8)), 3, 12))
    x = net.op(
        "Conv",
        x,
        net.normal(12, 12, 1, 1) * np.r_[[1e-9] * 4, [0.3] * 8][:, None, None, None],
        np.ones(12) * 2,
        name="dead",
    )
    model = net.model(net.conv(net.op("Relu", x), 12, 4))
    return model, static(model, net.data, extra_options={"QDQDisableWeightAdjustForInt32Bias": True}), net.data, "dead"


@fault("underflow")
def square_underflows(seed):
    net, x = _start(seed)
    model = _finish(net, _rms_norm(net, net.dense(x, 32, 32, factor=2e-4), 1e-12))
    return model, half(model), net.data, ("square", "mean", "epsilon")


@fault("underflow")
def tiny_weights(seed):
    net, x = _start(seed)
    x = net.dense(net.op("Mul", x, 1000.0), 32, 32, "tiny", factor=3e-7)
    model = _finish(net, net.op("Mul", x, 3000.0))
    return model, half(model), net.data, "tiny"


@fault("underflow")
def log_of_flushed_probability(seed):
    net, x = _start(seed)
    logs = net.op("Log", net.op("Softmax", net.dense(x, 32, 32, factor=7), name="softmax"))
    model = net.model(net.dense(logs, 32, 8))
    return model, half(model), net.data, "softmax"


@fault("clipping")
def input_outgrows_calibration(seed):
    model, data = convnet(seed)
    return model, static(model, {"x": data["x"] / 6}), data, "stem"


@fault("clipping")
def range_set_too_narrow(seed):
    model, data = mlp(seed)
    overrides = {"dense1_out": [{"rmin": np.float32(-0.3), "rmax": np.float32(0.3)}]}
    return model, static(model, data, extra_options={"TensorQuantOverrides": overrides}), data, "dense1"


def _attention(seed, mask_value, shortest):
    net, x = _start(seed)
    lengths = net.rng.integers(shortest, 7, 32)
    mask = net.input("mask", np.where(np.arange(6) < lengths[:, None, None], 0.0, mask_value))
    query, key, value = (net.dense(x, 32, 32) for _ in range(3))
    scores = net.op("Add", net.op("MatMul", query, net.op("Transpose", key, perm=[0, 2, 1])), mask, name="masked")
    model = _finish(net, net.op("MatMul", net.op("Softmax", scores), value))
    return model, static(model, net.data), net.data, "masked"


@fault("outliers")
def mask_of_float_minimum(seed):
    return _attention(seed, np.finfo(np.float32).min, shortest=2)


@fault("outliers")
def mask_of_minus_infinity(seed):
    with np.errstate(invalid="ignore"):
        return _attention(seed, -np.inf, shortest=2)


@fault("clipping")
def mask_that_calibration_never_saw(seed):
    model, _, data, culprit = _attention(seed, -30.0, shortest=2)
    target = static(model, data | {"mask": np.zeros_like(data["mask"])})
    return model, target, data | {"mask": np.where(data["mask"] < 0, -np.inf, 0).astype(np.float32)}, culprit


@fault("outliers")
def mask_of_ten_thousand_on_last_token(seed):
    return _attention(seed, -10_000.0, shortest=5)


@fault("outliers")
def rare_spikes(seed):
    net = Net(seed)
    values = net.normal(32, 6, 32)
    values[net.rng.random(values.shape) < 0.002] = 300
    model = _finish(net, net.op("Tanh", net.dense(net.input("x", values), 32, 32, "reader")))
    return model, dynamic(model), net.data, "reader"


@fault("outliers", "mixed_ranges")
def one_huge_feature(seed):
    net, x = _start(seed)
    factors = np.r_[150.0, np.ones(31)]
    x = net.op("Relu", net.op("MatMul", x, net.normal(32, 32) / 5 * factors, name="writer"))
    model = _finish(net, net.op("MatMul", x, net.normal(32, 32) / 5 / factors[:, None], name="reader"))
    return model, dynamic(model, per_channel=True), net.data, "reader"


@fault("mixed_ranges")
def boxes_beside_scores_in_one_output(seed):
    net = Net(seed)
    x = net.op("Relu", net.conv(net.input("x", net.normal(16, 3, 8, 8)), 3, 12))
    boxes = net.op("Mul", net.op("Sigmoid", net.conv(x, 12, 4, 1)), 640.0)
    joined = net.op("Concat", boxes, net.op("Sigmoid", net.conv(x, 12, 2, 1)), axis=1, name="joined")
    model = net.model(net.op("Transpose", net.op("Reshape", joined, [0, 6, 64]), perm=[0, 2, 1]))
    return model, static(model, net.data), net.data, "joined"


@fault("mixed_ranges")
def features_in_other_units(seed):
    net = Net(seed)
    factors = np.r_[np.full(8, 300.0), np.ones(8)]
    x = net.op("Mul", net.input("x", net.normal(64, 16) * factors), 1 / factors, name="normalize")
    model = _finish(net, x, 16)
    return model, static(model, net.data), net.data, "normalize"


@fault("weight_range")
def uneven_filters(seed):
    net = Net(seed)
    factors = np.r_[100.0, 100.0, np.ones(10)][:, None, None, None]
    x = net.op("Relu", net.conv(net.input("x", net.normal(16, 3, 8, 8)), 3, 12))
    x = net.op("Div", x, factors[None, ..., 0])
    x = net.op("Relu", net.conv(x, 12, 12, name="depthwise", factor=factors, group=12))
    model = net.model(net.conv(x, 12, 4))
    keep_input = {
        "TensorQuantOverrides": {node_named(model, "depthwise").input[0]: [{"quant_type": QuantType.QUInt16}]}
    }
    target = static(model, net.data, per_channel=False, op_types_to_quantize=["Conv"], extra_options=keep_input)
    return model, target, net.data, "depthwise"


@fault("weight_range")
def uneven_columns(seed):
    net, x = _start(seed)
    factors = np.r_[200.0, np.ones(31)]
    x = net.op("Div", net.op("MatMul", x, net.normal(32, 32) / 5 * factors, name="uneven"), factors)
    model = _finish(net, x)
    return model, dynamic(model), net.data, "uneven"


@fault("amplification")
def offset_is_subtracted(seed):
    net, x = _start(seed)
    x = net.op("Add", net.dense(x, 32, 32), 900.0, name="offset")
    model = _finish(net, net.op("Sub", x, net.op("ReduceMean", x, axes=[-1], name="mean")))
    return model, half(model), net.data, "offset"


@fault("amplification")
def large_phase(seed):
    net, x = _start(seed)
    position = net.input("position", net.rng.integers(500, 2000, (32, 6, 1)))
    angles = net.op("Mul", net.op("Cast", position, to=1), 10000.0 ** -np.linspace(0, 1, 32), name="angles")
    model = _finish(net, net.op("Mul", x, net.op("Cos", angles)))
    return model, half(model), net.data, "angles"


@fault("resolution")
def one_layer_in_four_bits(seed):
    model, data = mlp(seed)
    return model, four_bit(model, block_size=32, nodes_to_exclude=["dense0", "dense2", "head"]), data, "dense1"


@fault("graph_mismatch")
def relu_lost_to_symmetric_range(seed):
    model, data = convnet(seed)
    overrides = {"TensorQuantOverrides": {"relu1_out": [{"symmetric": True}]}}
    return model, static(model, data, extra_options=overrides), data, "relu1"


@fault("graph_mismatch")
def weight_transposed(seed):
    model, data = mlp(seed)
    return model, static(with_weight(model, "dense1", np.transpose), data), data, "dense1"


@fault("graph_mismatch")
def weight_stale(seed):
    model, data = mlp(seed)
    noise = np.random.default_rng(seed).standard_normal((32, 32)) * 0.03
    return model, dynamic(with_weight(model, "dense2", lambda weight: weight + noise)), data, "dense2"


@fault("graph_mismatch")
def weight_doubled(seed):
    model, data = convnet(seed)
    return model, half(with_weight(model, "first", lambda weight: weight * 2)), data, "first"


@fault("graph_mismatch")
def activation_dropped(seed):
    model, data = mlp(seed)
    return model, without_node(model, "tanh0"), data, "tanh0"


@fault("graph_mismatch")
def activation_swapped(seed):
    model, data = mlp(seed)
    other = mlp(seed)[0]
    node_named(other, "tanh1").op_type = "Sigmoid"
    return model, static(other, data), data, "tanh1"


@fault("graph_mismatch")
def padding_moved(seed):
    model, data = convnet(seed)
    other = convnet(seed)[0]
    next(item for item in node_named(other, "second").attribute if item.name == "pads").ints[:] = [0, 0, 2, 2]
    return model, static(other, data), data, "second"
