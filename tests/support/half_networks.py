"""Seeded networks whose tensors all fit in fp16, with a kernel in the middle whose inner value may not."""

import numpy as np

from tests.support.onnx_models import Net

SAMPLES = 8


def _level(rng, terms, power=1):
    """A size of values at which a sum of so many terms is between a tenth of and ten times fp16's largest."""
    return min((65504 * np.exp(rng.uniform(np.log(0.1), np.log(10))) / terms) ** (1 / power), 8000)


def _features(net, side, level, channels=8):
    x = net.input("x", net.normal(SAMPLES, 3, side, side) + net.normal(SAMPLES, 3, 1, 1))
    weight, bias = 0.05 * level * net.normal(channels, 3, 3, 3), level * np.linspace(0.3, 1, channels)
    return net.op("Relu", net.op("Conv", x, weight, bias, pads=[1] * 4))


def _rows(net, width, level, offset=1.0):
    x = net.input("x", net.normal(SAMPLES, 4, 16))
    return net.op("Add", net.op("MatMul", x, level / 12 * net.normal(16, width)), np.full(width, offset * level))


def _head(net, x, width, size):
    return net.model(net.op("MatMul", net.op("Flatten", x), net.normal(width, 12) / (size * width**0.5)))


def global_pool(net, rng):
    side = int(rng.choice([14, 28, 56, 112]))
    level = _level(rng, side**2)
    return _head(net, net.op("GlobalAveragePool", _features(net, side, level), name="kernel"), 8, level)


def window_pool(net, rng):
    window = int(rng.choice([4, 8, 16]))
    level, shape = _level(rng, window**2), [window] * 2
    pool = net.op("AveragePool", _features(net, 2 * window, level), name="kernel", kernel_shape=shape, strides=shape)
    return _head(net, pool, 32, level)


def squeeze_excite(net, rng):
    """From 256 by 256 on, the count of the terms overflows."""
    side = int(rng.choice([32, 96, 256]))
    level = _level(rng, side**2)
    x = _features(net, side, level, 4)
    means = net.op("ReduceMean", x, name="kernel", axes=[2, 3])
    gated = net.op("Mul", x, net.op("Sigmoid", net.op("Conv", means, net.normal(4, 4, 1, 1) / level)))
    return _head(net, net.op("ReduceMax", gated, axes=[2, 3]), 4, level)


def spelled_norm(net, rng):
    width = int(rng.choice([256, 768]))
    x = _rows(net, width, _level(rng, width, 2))
    squares = net.op("ReduceMean", net.op("Mul", x, x), name="kernel", axes=[-1])
    return _head(net, net.op("Div", x, net.op("Sqrt", squares)), 4 * width, 1)


def layer_norm(net, rng):
    """Its specification keeps the sums in FP32, so it is always sound."""
    x = _rows(net, 256, _level(rng, 256, 2))
    return _head(net, net.op("LayerNormalization", x, np.ones(256), np.zeros(256), name="kernel"), 1024, 1)


def l2_norm(net, rng):
    x = _rows(net, 128, _level(rng, 128, 2) if rng.random() < 0.75 else 10 ** rng.uniform(-4, -2))
    return _head(net, net.op("Div", x, net.op("ReduceL2", x, name="kernel", axes=[-1])), 512, 0.1)


def log_sum_exp(net, rng):
    x = _rows(net, 64, 1, offset=np.log(_level(rng, 64)))
    return _head(net, net.op("ReduceLogSumExp", x, name="kernel", axes=[-1]), 4, 5)


def wide_softmax(net, rng):
    width = int(rng.choice([1000, 30000, 90000]))
    x = net.op("MatMul", net.input("x", net.normal(SAMPLES, 4)), 0.02 * net.normal(4, width))
    return net.model(net.op("LogSoftmax", x, name="kernel"))


def cancelling_product(net, rng):
    """The first half of the terms are positive, and the second half take most of their sum away."""
    level = _level(rng, 32)
    signs = np.repeat([1, -0.6], 32)[:, None] * rng.uniform(0.5, 1.5, (64, 8))
    return _head(net, net.op("MatMul", _rows(net, 64, level), signs, name="kernel"), 32, 12 * level)


def long_product(net, rng):
    """Nothing overflows, but a long sum of positive terms stops growing."""
    depth = int(rng.choice([128, 512, 1024, 4096]))
    x = net.op("Relu", _rows(net, depth, 1))
    weight = rng.random((depth, 16)) if rng.random() < 0.5 else net.normal(depth, 16)
    return _head(net, net.op("MatMul", x, weight / depth**0.5, name="kernel"), 64, 1)


def long_conv(net, rng):
    channels = int(rng.choice([16, 64, 384]))
    shape = (8, channels, 3, 3)
    weight = (rng.random(shape) if rng.random() < 0.5 else net.normal(*shape)) / channels**0.5
    return _head(net, net.op("Conv", _features(net, 6, 1, channels), weight, name="kernel"), 128, 1)


def softplus(net, rng):
    """Its inputs stay under 11, past which only another runtime's kernel overflows."""
    x = _rows(net, 32, 1, offset=rng.uniform(-9, 6))
    return _head(net, net.op("Softplus", x, name="kernel"), 128, 1)


FAMILIES = {
    build.__name__: build
    for build in (
        *(global_pool, window_pool, squeeze_excite, spelled_norm, layer_norm, l2_norm, log_sum_exp, wide_softmax),
        *(cancelling_product, long_product, long_conv, softplus),
    )
}


def half_network(family, seed):
    """A model and its data. The kernel in question is the node `kernel`."""
    net = Net(seed)
    return FAMILIES[family](net, np.random.default_rng([seed, len(family)])), net.data
