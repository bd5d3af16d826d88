"""Causes that are particular to PyTorch: fp16 kernels elsewhere, autocast, a compiler, and state in `forward`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tracer
from tests.support.torch_models import Function, normal, seeded

SIGNS = torch.tensor([1.0, -0.9]).repeat_interleave(32)[:, None].expand(64, 4)
OVERFLOWING = {
    "adaptive_avg_pool2d": (lambda _, x: F.adaptive_avg_pool2d(x, 1), 300, (2, 16, 16)),
    "avg_pool2d": (lambda _, x: F.avg_pool2d(x, 4), 5000, (2, 8, 8)),
    "mean": (lambda _, x: x.mean(dim=(1, 2)), 300, (16, 16)),
    "norm": (lambda _, x: x.norm(dim=-1), 20, (256,)),
    "normalize": (lambda _, x: F.normalize(x), 20, (256,)),
    "logsumexp": (lambda _, x: x.logsumexp(1), 12, (8,)),
    "softplus": (lambda _, x: F.softplus(x), 14, (8,)),
    "matmul": (lambda _, x: x @ SIGNS.to(x.dtype), 3000, (64,)),
}


@pytest.mark.parametrize("op", OVERFLOWING)
def test_a_cast_to_fp16_must_hold_inside_the_kernels_too(op):
    body, level, shape = OVERFLOWING[op]
    model, data = Function(body).eval(), {"x": level * (1 + normal(4, *shape, scale=0.1))}
    report = tracer.trace(model, data, recipe="fp16", task="tensor")
    assert (report.verdict, report.findings[0].cause, report.findings[0].units) == ("lost", "overflow", (op,))
    assert report.outputs[0].rel_l2 < 0.01  # PyTorch's own kernel sums in FP32
    assert tracer.check(model, data, recipe="fp16", task="tensor").verdict != "ok"


def test_the_emulation_has_the_inner_overflow_too():
    model = seeded(lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1)))
    report = tracer.trace(model, {"input": 300 + normal(4, 2, 16, 16)}, recipe="fp16", emulate=True)
    assert (report.verdict, report.findings[0].cause) == ("lost", "overflow")


def test_a_plan_keeps_such_a_unit_and_a_sum_in_fp32_needs_none():
    data = {"x": 300 + normal(8, 2, 16, 16)}
    model = seeded(lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 4)))
    assert tracer.plan(model, {"input": data["x"]}, recipe="fp16", goal="rel_l2<=0.01").kept == ("0",)
    widened = Function(lambda _, x: x.mean((2, 3), dtype=torch.float32)).eval()
    assert tracer.trace(widened, data, recipe="fp16", task="tensor").verdict == "ok"


def test_autocast_is_named_where_it_undoes_a_float():
    def phases(is_on, _, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_on):
            return (x.float() @ torch.linspace(0.1, 1, 8)[None].float()).float().sin()

    model, target = (Function(lambda module, x, on=on: phases(on, module, x)).eval() for on in (False, True))
    finding = tracer.trace(model, {"x": 3000 + normal(8, 1, scale=100)}, target=target, task="tensor").findings[0]
    assert finding.units == ("matmul",)
    assert "torch.autocast" in finding.evidence and "enabled=False" in finding.remedy
    assert "not enough" not in finding.remedy


def without_casts(graph, _):
    """A compiler that computes in FP32 throughout, as Inductor does inside a fused kernel."""
    for node in graph.graph.find_nodes(op="call_method", target="bfloat16"):
        node.target = "float"
    graph.recompile()
    return graph


def test_a_compiler_that_drops_the_models_own_cast_is_not_blamed():
    model = Function(lambda _, x: (x + 500).bfloat16() - torch.full((1,), 500.0)).eval()
    target = torch.compile(copy.deepcopy(model), backend=without_casts)
    (finding,) = tracer.trace(model, {"x": normal(8, 16)}, target=target, task="tensor").findings
    assert (finding.blame, finding.units) == ("format", ("sub",))
    assert "the more exact" in finding.evidence


def test_llm_int8_warns_of_its_dependence_on_the_batch():
    bnb = pytest.importorskip("bitsandbytes")
    model, x = seeded(lambda: nn.Sequential(nn.Linear(32, 16))), normal(8, 32)
    layer = bnb.nn.Linear8bitLt(32, 16, has_fp16_weights=False, threshold=6.0)
    layer.load_state_dict(model[0].state_dict())
    x[0, :16] = 7
    (warning,) = tracer.trace(model, {"input": x}, target=nn.Sequential(layer.to("cpu")).eval()).warnings
    assert "depends on its batch" in warning and "columns that stay in float" in warning


class Fused(nn.Module):
    """A layer of some unknown library, which keeps integer codes and does the ReLU's work too."""

    def __init__(self, layer):
        super().__init__()
        self.codes, self.bias = (layer.weight.detach() * 8).round().to(torch.int8), layer.bias

    def forward(self, x):
        return F.linear(x, self.codes / 8, self.bias).relu()


def test_a_layer_that_an_unread_one_may_have_absorbed_is_not_blamed():
    model = seeded(lambda: nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)))
    target = nn.Sequential(Fused(model[0]), nn.Identity(), model[2]).eval()
    report = tracer.trace(model, {"input": normal(16, 16)}, target=target, task="tensor")
    assert {finding.cause for finding in report.findings} == {"unknown"}
    assert "0" in report.findings[0].units


WRITES = {
    "in place": lambda layer: layer.weight.mul_(0.5),
    "through data": lambda layer: layer.weight.data.mul_(0.5),
    "other data": lambda layer: setattr(layer.weight, "data", layer.weight.data / 2),
}


@pytest.mark.parametrize("write", WRITES)
def test_parameters_that_forward_writes_to_are_put_back(write):
    class Decaying(nn.Linear):
        def forward(self, x):
            WRITES[write](self)
            return super().forward(x)

    model, data = seeded(lambda: nn.Sequential(Decaying(8, 8), nn.Linear(8, 4))), {"input": normal(16, 8)}
    before = model[0].weight.detach().clone()
    report = tracer.trace(model, data, recipe="bf16", task="tensor", batch_size=4)
    assert (report.verdict, report.findings) == ("ok", ())
    assert torch.equal(model[0].weight, before)
