"""Every spelling of a matrix product, against values worked out with NumPy."""

import numpy as np
import pytest

import tracer
from emulators.blocks import Microscaled
from emulators.floats import E2M1, FloatRounder
from tests.support.commands import case_of

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from tests.support.torch_models import Function, normal, seeded  # noqa: E402
from tracer.backends.torch.quick_linear import QuickLinears  # noqa: E402

mx = Microscaled(FloatRounder(E2M1)).round
X = normal(4, 64)
W = np.random.default_rng(1).standard_normal((64, 64), np.float32) / 8  # [K, N]


def with_weight(body, weight=W):
    return Function(lambda self, x: body(x, self.w), w=nn.Parameter(torch.tensor(weight)))


def emulated(model, x, recipe="mxfp4"):
    """The first output, and what was not checked."""
    case = case_of(model, x, recipe=recipe, emulate=True)
    batch = case.data.load(tuple(range(len(x))))
    outputs = case.model.follow(batch, lambda step: step.emulate(case.setup.points[step.unit.name])).outputs()
    return next(iter(outputs.values())), case.setup.not_checked


@torch.library.custom_op("tests::project", mutates_args=())
def project(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


@torch.library.custom_op("tests::foreign", mutates_args=())
def foreign(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() @ w.detach().numpy())


SPELLINGS = {
    "einsum": lambda x, w: torch.einsum("bk,kn->bn", x, w),
    "einsum, transposed": lambda x, w: torch.einsum("nk,kb->bn", w.T, x.T),
    "tensordot": lambda x, w: torch.tensordot(x, w, 1),
    "linalg.matmul": lambda x, w: torch.linalg.matmul(x, w),
    "inner": lambda x, w: torch.inner(x, w.T),
    "multi_dot": lambda x, w: torch.linalg.multi_dot([x, w]),
    "addbmm": lambda x, w: torch.addbmm(torch.zeros(()), x[None], w[None]),
    "addbmm_": lambda x, w: torch.zeros(len(x), 64).addbmm_(x[None], w[None]),
    "addmv": lambda x, w: torch.stack([torch.addmv(torch.zeros(64), w.T, row) for row in x]),
    "rmatmul": lambda x, w: w.__rmatmul__(x),
    "grouped": lambda x, w: torch._grouped_mm(x, w[None], torch.tensor([len(x)], dtype=torch.int32)),
    "inference mode": lambda x, w: torch.inference_mode()(torch.einsum)("bk,kn->bn", x, w),
    "custom operator": project,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_product_is_rounded_along_its_summed_axis_however_it_is_spelled(spelling):
    got, not_checked = emulated(with_weight(SPELLINGS[spelling]), X)
    np.testing.assert_allclose(got, mx(X) @ mx(W.T).T, atol=1e-5)
    assert not_checked == ()


def test_a_rule_for_weights_leaves_the_other_operand_alone():
    got, _ = emulated(with_weight(SPELLINGS["einsum"]), X, "mxfp4:input=fp32")
    np.testing.assert_allclose(got, X @ mx(W.T).T, atol=1e-5)


def test_an_einsum_has_the_recipes_accumulator():
    """256 + 1 is a tie in bf16 and goes back to 256."""
    model = with_weight(SPELLINGS["einsum"], np.ones((400, 2), np.float32))
    assert np.unique(emulated(model, np.ones((2, 400), np.float32), "bf16-accumulate:chunk=1")[0]).tolist() == [256]


def test_both_products_of_fused_attention_are_rounded():
    x = normal(2, 1, 32, 32) / 2
    got, _ = emulated(Function(lambda _, x: functional.scaled_dot_product_attention(x, x, x)), x)
    weights = torch.tensor(mx(x) @ mx(x).swapaxes(-1, -2) / 32**0.5).softmax(-1).numpy()
    np.testing.assert_allclose(got, mx(weights) @ mx(x.swapaxes(-1, -2)).swapaxes(-1, -2), atol=1e-5)


def test_a_recurrent_layer_rounds_its_state_at_every_step():
    layer, x = seeded(nn.RNN, 32, 32, bias=False, batch_first=True), normal(2, 3, 32)
    w, u = (mx(weight.detach().numpy()) for weight in layer.parameters())
    state = np.zeros((2, 32), np.float32)
    for step in range(3):
        state = np.tanh(mx(x[:, step]) @ w.T + mx(state) @ u.T)
    np.testing.assert_allclose(emulated(layer, x)[0][:, -1], state, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "call", "weights"),
    [
        (lambda: nn.LSTM(32, 32, batch_first=True, bidirectional=True), lambda layer, x: layer(x)[0], 4),
        (lambda: nn.GRU(32, 32, 2, batch_first=True), lambda layer, x: layer(x)[0], 4),
        (lambda: nn.LSTMCell(32, 32), lambda layer, x: layer(x[:, 0])[0], 2),
        (lambda: nn.GRUCell(32, 32), lambda layer, x: layer(x[:, 0]), 2),
        (lambda: nn.Bilinear(32, 32, 8), lambda layer, x: layer(x, x), 1),
        (
            lambda: nn.MultiheadAttention(32, 2, batch_first=True),
            lambda layer, x: layer(x, x, x, need_weights=False)[0],
            2,
        ),
    ],
)
def test_every_weight_of_a_layer_with_inner_products_is_rounded(make, call, weights):
    model = Function(lambda self, x: call(self.layer, x), layer=seeded(make))
    report = tracer.trace(model, normal(2, 3, 32), recipe="mxfp4")
    assert sum(point.role == "weight" for unit in report.units for point in unit.points) == weights
    assert 0.02 < report.outputs[0].rel_l2 < 0.5


class Experts(nn.Module):
    """A leaf that runs more products where more experts are chosen."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(np.stack([W, W.T])))

    def forward(self, x):
        choices, y = (x[:, 0] > 0).long(), torch.zeros_like(x)
        for expert in choices.unique():
            y[choices == expert] = x[choices == expert] @ self.w[expert]
        return y


def test_experts_that_the_first_sample_does_not_reach_are_rounded():
    assert 0 < (X[:, 0] > 0).sum() < len(X)
    expected = np.where(X[:, :1] > 0, mx(X) @ mx(W).T, mx(X) @ mx(W.T).T)
    np.testing.assert_allclose(emulated(nn.Sequential(Experts()), X)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (foreign, "that foreign computes"),
        (lambda x, w: (x.double() @ w.double()).float(), "in matmul"),
        (lambda x, w: torch.vmap(lambda row: row @ w)(x) + 1, "Not rounded"),
        (lambda x, w: (x.cfloat() @ w.cfloat()).real + 1, "outside all units"),
    ],
)
def test_a_product_that_cannot_be_rounded_is_named(body, words):
    (sentence,) = emulated(with_weight(body), X)[1]
    assert words in sentence


def test_golden_is_fp32_under_the_models_own_autocast_and_a_callback_keeps_its_own():
    def device(unit, *args):
        with torch.autocast("cpu", torch.bfloat16):
            return unit.function(*args)

    model = with_weight(torch.autocast("cpu", torch.bfloat16)(lambda x, w: x @ w))
    rounded = model(torch.tensor(X)).detach().float().numpy()
    for target in (None, device):
        report = tracer.trace(model, X, recipe="bf16", target=target)
        assert report.outputs[0].rel_l2 == pytest.approx(np.linalg.norm(rounded - X @ W) / np.linalg.norm(X @ W), 0.02)
        assert "autocast was switched off" in " ".join(report.notes)
    assert model(torch.tensor(X)).dtype == torch.bfloat16


@pytest.mark.parametrize("emulate", [False, True])
def test_a_weight_that_is_widened_before_its_product_was_still_stored_in_16_bits(emulate):
    model = with_weight(lambda x, w: x.float() @ w.float())
    (unit,) = tracer.trace(model, X, recipe="bf16", emulate=emulate).units
    stored = torch.tensor(W).bfloat16().float().numpy()
    assert unit.rel_l2_emu == pytest.approx(np.linalg.norm(X @ (stored - W)) / np.linalg.norm(X @ W), rel=0.01)


def test_compiled_modules_are_traced_like_plain_ones():
    plain, compiled = (seeded(lambda: nn.Sequential(nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 8))) for _ in range(2))
    compiled[0] = torch.compile(compiled[0])
    compiled[2].compile()
    compiled.compile()
    assert tracer.trace(compiled, X, recipe="bf16").outputs == tracer.trace(plain, X, recipe="bf16").outputs


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_quick_linear_and_its_gradient_are_those_of_float64(has_bias):
    torch.manual_seed(0)
    x, weight, seed = torch.randn(300, 2, 40).movedim(0, -1), torch.randn(256, 300), torch.randn(2, 40, 256)
    bias = torch.randn(256) if has_bias else None
    with QuickLinears():
        result = torch.nn.functional.linear(x.requires_grad_(), weight, bias)
    assert "_Linear" in type(result.grad_fn).__name__
    expected = x.double() @ weight.double().T + (bias if has_bias else 0)
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=1e-4)
    (gradient,) = torch.autograd.grad(result, x, seed)
    torch.testing.assert_close(gradient.double(), seed.double() @ weight.double(), rtol=0, atol=1e-4)
