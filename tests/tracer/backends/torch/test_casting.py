import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracer
from emulators.recipes import NAMED_RECIPES
from tests.support.commands import case_of
from tracer.analysis.measure import MeasureJob, measure_batch
from tracer.analysis.shape_probe import ShapeProbe
from tracer.core.errors import InputError

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from tests.support import torch_models as zoo  # noqa: E402
from tests.support.torch_models import Function, by_name, causes, normal, seeded  # noqa: E402
from tracer.backends.torch.casting import apply_recipe  # noqa: E402
from tracer.backends.torch.rounding import DTYPE_OF_ROUNDER, round_tensor  # noqa: E402

FP16 = NAMED_RECIPES["fp16"]
FORMATS = {"bf16": torch.bfloat16, "fp16": torch.float16}


def every_layer(self, x):
    """x is [N, 16, 8, 8]."""
    tokens = x.flatten(2).transpose(1, 2)
    results = [layer(x) for layer in self.images] + [layer(tokens) for layer in self.tokens]
    results += [self.attention(tokens, tokens, tokens)[0], self.lstm(tokens)[0], self.gru(tokens)[0]]
    results += [F.normalize(x), F.interpolate(x, scale_factor=2, mode="bilinear"), F.glu(x), x.cumsum(-1), 1.3 - x]
    results += [x.std(1), x.sum((2, 3)), x.log_softmax(1), torch.addcmul(x, x, x), torch.lerp(x, -x, 0.3), x / 1.7]
    results += [torch.einsum("nchw,ndhw->ncd", x, x), x.abs() ** 1.5, (x.abs() + 1e-3).rsqrt(), x.topk(3, 1).values]
    return results


def layers():
    images = [
        *(nn.Conv2d(16, 8, 3), nn.Conv2d(16, 16, 3, groups=16), nn.ConvTranspose2d(16, 4, 2), nn.PReLU(16)),
        *(nn.BatchNorm2d(16), nn.GroupNorm(4, 16), nn.InstanceNorm2d(16), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)),
        *(nn.Hardswish(), nn.GELU(), nn.SiLU(), nn.Mish(), nn.ELU(), nn.LeakyReLU(), nn.Softplus(), nn.MaxPool2d(2)),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 8, 1)),
    ]
    tokens = [nn.Linear(16, 16), nn.LayerNorm(16), nn.RMSNorm(16), zoo.RmsNorm(16, True), zoo.RmsNorm(16, False)]
    tokens += [zoo.TanhGelu(), nn.Softmax(-1), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)]
    return Function(
        every_layer,
        images=nn.ModuleList(images),
        tokens=nn.ModuleList(tokens),
        attention=nn.MultiheadAttention(16, 2, batch_first=True),
        lstm=nn.LSTM(16, 16, batch_first=True),
        gru=nn.GRU(16, 16, batch_first=True),
    )


@pytest.mark.parametrize("recipe", FORMATS)
def test_pytorchs_own_kernels_do_not_depart_from_the_emulation(recipe):
    case = case_of(seeded(layers), normal(2, 16, 8, 8), recipe=recipe)
    tallies = measure_batch(case, MeasureJob((0, 1), ShapeProbe(2, {}), True)).units
    assert len(tallies) > 50
    assert [
        name for name, tally in tallies.items() if tally.target_vs_emulated is None or tally.kernel_mismatches
    ] == []


@pytest.mark.parametrize("recipe", FORMATS)
def test_the_outputs_are_those_of_the_really_cast_module(recipe):
    module, x = zoo.folding_net(), torch.tensor(normal(4, 3, 8, 8))
    with torch.no_grad():
        golden, cast = module(x), copy.deepcopy(module).to(FORMATS[recipe])(x.to(FORMATS[recipe])).float()
    report = tracer.trace(module, x, recipe=recipe)
    assert report.outputs[0].max_abs == pytest.approx(float((cast - golden).abs().max()))


@pytest.mark.parametrize("emulate", [False, True])
@pytest.mark.parametrize("upcasts", [False, True])
def test_a_norm_overflows_only_if_it_squares_in_fp16(upcasts, emulate):
    module = seeded(nn.Sequential, zoo.RmsNorm(32, upcasts), nn.Linear(32, 4))
    report = tracer.trace(module, normal(4, 32, scale=300), recipe="fp16", emulate=emulate)
    assert causes(report) == ([] if upcasts else [("overflow", "0")])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("recipe", FORMATS)
def test_a_mask_of_the_smallest_value_is_no_overflow(recipe, fused):
    data = {name: values[:3] for name, values in zoo.masked_tokens().items()}
    report = tracer.trace(seeded(zoo.Attention, fused=fused), data, recipe=recipe)
    assert causes(report) == []
    assert all(unit.rel_l2_target < 0.02 and unit.rel_l2_cumulative < 0.02 for unit in report.units)


def all_in_bf16(unit, *args, **kwargs):
    def cast(value):
        return value.bfloat16() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    function = unit.function if unit.module is None else unit.module.bfloat16()
    return function(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})


@pytest.mark.parametrize("kind", [zoo.Attention, zoo.Awkward])
def test_a_callback_that_runs_every_unit_in_bf16_is_correct(kind):
    data = {name: x[:3] for name, x in zoo.masked_tokens().items()} if kind is zoo.Attention else normal(16, 8)
    report = tracer.trace(seeded(kind), data, target=all_in_bf16, recipe="bf16")
    assert causes(report) == []
    # Only its own copy gets the values of an assignment.
    assert {unit.name for unit in report.units if unit.target is None} <= {"setitem"}


def test_a_mask_that_is_fp32s_in_any_type_is_an_overflow():
    module = Function(lambda _, x: (x + (x > -9).to(x.dtype) * torch.finfo(torch.float32).min).softmax(-1))
    assert causes(tracer.trace(module, normal(4, 32), recipe="fp16")) == [("overflow", "mul")]


def test_a_number_that_the_kernel_flushes_is_the_formats_fault():
    module = Function(lambda _, x: x / (x.abs().sum(-1, keepdim=True) + 1e-12))
    x = normal(4, 32)
    x[2] = 0
    assert causes(tracer.trace(module, x, recipe="fp16")) == [("underflow", "add")]


def spiking(self, x):
    """Past fp16's range from `up` to the norm, with a cast of the model's own on the way."""
    hidden = self.drop(self.up(x)).to(self.down.weight.dtype)
    hidden += x @ self.skip.t()
    return self.down(self.norm(hidden))


def spiking_net():
    torch.manual_seed(0)
    parts = {"up": nn.Linear(8, 8), "drop": nn.Dropout(), "norm": nn.LayerNorm(8), "down": nn.Linear(8, 4)}
    net = Function(spiking, skip=nn.Parameter(torch.randn(8, 8) * 3e4), **parts).eval()
    net.up.weight.data *= 1e6
    return net


def test_kept_units_stay_in_fp32_with_no_cast_between_them():
    net, x = spiking_net(), torch.tensor(normal(4, 8))
    with torch.no_grad():
        assert not apply_recipe(net, FP16)(x).isfinite().all()
        hidden = net.norm(net.up(x) + x @ net.skip.t())
        expected = copy.deepcopy(net.down).half()(hidden.half())
        mixed = apply_recipe(net, FP16.keeping(["up", "matmul", "add", "norm"]))
        assert torch.equal(mixed(x), expected)
        assert torch.equal(copy.deepcopy(mixed)(x), expected)
    assert (mixed.up.weight.dtype, mixed.down.weight.dtype) == (torch.float32, torch.float16)
    assert net.down.weight.dtype == torch.float32


def test_a_plan_as_a_recipe_file_is_really_cast(tmp_path):
    plan = tmp_path / "plan.toml"
    plan.write_text('base = "fp16"\n[[rules]]\nunits = ["up", "matmul", "add", "norm", "typo"]\nall = "fp32"\n')
    report = tracer.trace(spiking_net(), normal(4, 8), recipe=plan)
    assert (report.outputs_from, causes(report)) == ("target", [])
    assert [unit.name for unit in report.units if unit.rel_l2_target] == ["down"]
    assert by_name(report)["down"].rel_l2_target_vs_emu < 1e-4
    assert report.notes == ("The recipe's rule for units typo matches no unit. Check its spelling.",)


@pytest.mark.parametrize("kept", ["first", "relu", "mul", "setitem", "shared#2", "memory", "add#3", "softmax"])
def test_any_one_unit_of_an_awkward_module_can_be_kept(kept):
    report = tracer.trace(seeded(zoo.Awkward), normal(4, 8), recipe=FP16.keeping([kept]))
    assert (report.outputs_from, causes(report)) == ("target", [])
    assert by_name(report)[kept].rel_l2_target == 0
    assert max(output.rel_l2 for output in report.outputs) < 0.003


def test_a_module_that_does_not_run_cast_is_emulated():
    report = tracer.trace(Function(lambda _, x: x @ torch.ones(8, 2)).eval(), normal(4, 8), recipe="bf16")
    assert report.outputs_from == "emulated"
    assert "does not run when it is cast" in report.notes[0]


def test_only_a_plain_cast_can_be_applied():
    with pytest.raises(InputError, match="can only be emulated"):
        apply_recipe(nn.Linear(2, 2), NAMED_RECIPES["bf16-two-term"])


@given(st.lists(st.floats(width=32), min_size=1, max_size=20), st.sampled_from(list(DTYPE_OF_ROUNDER)))
def test_the_fast_cast_is_the_emulators_rounding(values, rounder):
    x = np.array(values, np.float32)
    np.testing.assert_array_equal(round_tensor(torch.tensor(x), rounder, False), rounder.round(x))
