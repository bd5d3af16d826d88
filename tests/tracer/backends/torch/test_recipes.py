"""One recipe on a module and on its export, against values worked out with NumPy."""

import numpy as np
import pytest

import tracer
from emulators.blocks import BlockFloat, Microscaled
from emulators.floats import BF16, E2M1, FloatRounder
from tests.support.commands import case_of

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from tests.support.torch_models import normal, seeded  # noqa: E402
from tracer.backends.torch.export import export_onnx  # noqa: E402

bf16 = FloatRounder(BF16).round


@pytest.fixture(params=["torch", "onnx"])
def model_of(request, tmp_path):
    def make(module, x):
        if request.param == "onnx":
            export_onnx(module, {"x": x}, tmp_path / "model.onnx")
        return module if request.param == "torch" else tmp_path / "model.onnx"

    return make


def emulated(model, x, recipe):
    case = case_of(model, x, recipe=recipe, emulate=True)
    batch = case.data.load(tuple(range(len(x))))
    return case.model.follow(batch, lambda step: step.emulate(case.setup.points[step.unit.name])).outputs()["output"]


def parts(layer):
    return layer.weight.detach().numpy(), layer.bias.detach().numpy()


@pytest.mark.parametrize("shape", [(4, 64), (2, 3, 64)], ids=["Gemm", "MatMul and Add"])
def test_a_fused_activation_acts_on_the_unrounded_sum(model_of, shape):
    net, x = seeded(nn.Sequential, nn.Linear(64, 32), nn.Tanh()), normal(*shape)
    w, b = parts(net[0])
    got = emulated(model_of(net, x), x, "bf16-one-term")
    assert np.mean(got == bf16(np.tanh(bf16(x) @ bf16(w).T + b))) > 0.98
    assert np.mean(got == bf16(np.tanh(bf16(bf16(x) @ bf16(w).T + b)))) < 0.9


@pytest.mark.parametrize("shape", [(4, 64), (2, 3, 64)], ids=["Gemm", "MatMul and Add"])
def test_blocks_run_along_the_summed_axis(model_of, shape):
    layer, x, mx = seeded(nn.Linear, 64, 64), normal(*shape), Microscaled(FloatRounder(E2M1)).round
    w, b = parts(layer)
    np.testing.assert_allclose(emulated(model_of(layer, x), x, "mxfp4"), mx(x) @ mx(w).T + b, atol=1e-5)


def test_a_convolutions_blocks_run_along_its_channels(model_of):
    layer, x = seeded(nn.Conv2d, 32, 32, 1), normal(2, 32, 3, 3)
    w, b = parts(layer)
    got = emulated(model_of(layer, x), x, "tf32:weight=bfloat4_b,input=mxfp4")
    mx = Microscaled(FloatRounder(E2M1), axis=1).round(x)
    expected = np.einsum("nchw,oc->nohw", mx, BlockFloat(4).round(w[:, :, 0, 0].T).T) + b[:, None, None]
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("kind", [nn.Linear, nn.Conv1d, nn.ConvTranspose1d], ids=lambda kind: kind.__name__)
def test_a_bf16_accumulator_stalls(model_of, kind):
    """256 + 1 is a tie in bf16 and goes back to 256, so a sum of ones stops there."""
    layer = kind(400, 2) if kind is nn.Linear else kind(400, 2, 1)
    nn.init.ones_(layer.weight), nn.init.constant_(layer.bias, 4)
    x = np.ones((2, 400) if kind is nn.Linear else (2, 400, 3), np.float32)
    model = model_of(layer, x)
    assert np.unique(emulated(model, x, "bf16-accumulate:chunk=1")).tolist() == [260]
    assert np.unique(emulated(model, x, "bf16")).tolist() == [404]
    assert tracer.trace(model, x, recipe="bf16-accumulate:chunk=1").units[0].impact == pytest.approx(144 / 404)


def test_both_front_ends_agree_on_a_devices_arithmetic(tmp_path):
    net = seeded(nn.Sequential, nn.Conv2d(8, 16, 3, groups=2), nn.ReLU(), nn.Flatten(), nn.Linear(64, 8))
    x = normal(4, 8, 4, 4)
    export_onnx(net, {"x": x}, tmp_path / "model.onnx")
    ours, theirs = (tracer.trace(model, x, recipe="tt-bfloat4_b") for model in (net, tmp_path / "model.onnx"))
    assert ours.outputs[0].rel_l2 == pytest.approx(theirs.outputs[0].rel_l2, rel=0.01)
    assert ours.notes == theirs.notes == ("The recipe tt-bfloat4_b was not checked on hardware.",)
