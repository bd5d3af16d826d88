"""A fault of a kernel that only runs fused is that kernel's, and not the optimizer's."""

import numpy as np

import tracer
from tests.support.cpus import on_both_kinds_of_cpu, saturates
from tests.support.onnx_models import Net, run


def conv_relu_pair():
    """As PyTorch and NNCF write it: the Relu stays, between the Conv and its QuantizeLinear."""
    rng = np.random.default_rng(0)
    x, codes = rng.uniform(0.8, 1, (8, 32, 4, 4)), rng.integers(100, 128, (8, 32, 1, 1), np.int8)

    def build(is_quantized):
        net = Net()

        def rounded(name, scale):
            settings = np.float32(scale), np.uint8(0)
            return net.op("DequantizeLinear", net.op("QuantizeLinear", name, *settings), *settings)

        given = net.input("x", x)
        weight = net.op("DequantizeLinear", codes, np.float32(1 / 128), np.int8(0)) if is_quantized else codes / 128
        y = net.op(
            "Relu", net.op("Conv", rounded(given, 1 / 255) if is_quantized else given, weight, name="conv"), name="relu"
        )
        return net.model(net.op("Sqrt", rounded(y, 32 / 255) if is_quantized else y, name="root")), net.data

    return build(False)[0], *build(True)


@on_both_kinds_of_cpu
def test_saturation_in_a_conv_with_a_relu_of_its_own(cpu, monkeypatch):
    does_saturate = saturates(cpu, monkeypatch)
    model, target, data = conv_relu_pair()
    assert np.shape(run(model, data)) == np.shape(run(target, data))
    report = tracer.trace(model, data, target=target, task="tensor")
    assert next(unit for unit in report.units if unit.name == "conv").kernels == ("QLinearConv",)
    if does_saturate:
        (finding,) = report.findings
        assert (finding.cause, finding.units) == ("runtime", ("conv",))
        assert "optimizer is at fault" not in finding.evidence and "7-bit weights" in finding.remedy
    else:
        assert report.findings == ()
        assert "can saturate" in report.warnings[0] and "7-bit weights" in report.warnings[0]
