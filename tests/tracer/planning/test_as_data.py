"""A plan as a recipe, and as settings for ONNX Runtime's own tools: do they have the plan's effect?"""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

import tracer
from tests.support import onnx_models as models
from tests.support.onnx_models import rel_l2, run
from tests.support.planted_faults import FAULTS
from tracer.backends.onnx.align.strict import strict_run
from tracer.backends.onnx.opening.file import open_onnx
from tracer.commands.apply_plan import apply_plan

GOAL = "rel_l2<=0.05"
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8, "per_channel": False}


def settings_of(report):
    scope = {}
    exec(report.settings.code, scope)
    return scope["settings"]


def float_model(fault):
    if fault != "idle_weight":
        model, _, data, _ = FAULTS[fault][0](0)
        return model, data
    # One huge weight, in a column of its own, that meets only zeros: it sets the weights' scale and no other.
    net = models.Net(0)
    weight = net.normal(32, 32) / 6
    weight[:, 0] = np.r_[60, np.zeros(31)]
    return net.model(net.op("MatMul", net.input("x", net.normal(16, 32) * np.r_[0, np.ones(31)]), weight)), net.data


@pytest.mark.parametrize(
    ("fault", "remedies", "form"),
    [
        ("mask_of_float_minimum", "float", QuantFormat.QDQ),
        ("mask_of_ten_thousand_on_last_token", "range", QuantFormat.QDQ),
        ("uneven_filters", "float", QuantFormat.QDQ),
        ("uneven_filters", "float", QuantFormat.QOperator),
        ("idle_weight", "per_channel", QuantFormat.QDQ),
    ],
)
def test_the_static_quantizer_takes_the_settings(fault, remedies, form):
    model, data = float_model(fault)
    target = models.static(model, data, quant_format=form, **UNSIGNED)
    golden = run(model, data)[0]
    report = tracer.plan(model, data, target=target, goal="rel_l2<=0.07", remedies=remedies)
    again = models.static(model, data, quant_format=form, **UNSIGNED, **settings_of(report))
    disabled = ["WeightBiasQuantization"] * any("WeightBiasQuantization" in gap for gap in report.settings.gaps)
    got = ort.InferenceSession(again.SerializeToString(), disabled_optimizers=disabled).run(None, data)[0]
    assert report.met and rel_l2(got, golden) < 0.07 < rel_l2(run(target, data)[0], golden)


@pytest.mark.parametrize("convert", [models.dynamic, models.four_bit])
def test_the_other_quantizers_make_the_very_same_model(convert, tmp_path):
    model, data = models.mlp()
    report = tracer.plan(
        model, data, target=convert(model), goal="rel_l2<=1", keep="dense1", output=tmp_path / "a.onnx"
    )
    again = run(convert(model, **settings_of(report)), data)[0]
    assert not report.settings.gaps
    assert (
        rel_l2(again, run(onnx.load(tmp_path / "a.onnx"), data)[0]) < 1e-3 < rel_l2(again, run(convert(model), data)[0])
    )


def test_the_fp16_converter_is_said_to_fall_short_where_it_does():
    model, data = float_model("square_overflows")
    report = tracer.plan(model, data, target=models.half(model), goal="rel_l2<=0.01")
    again = strict_run(open_onnx(models.half(model, **settings_of(report)), "model").graph)(data)
    assert not rel_l2(*again.values(), run(model, data)[0]) < 0.01
    assert report.met and "casts to fp16 and back" in report.settings.gaps[0]


@pytest.mark.parametrize(
    ("fault", "remedies"),
    [
        ("mask_of_float_minimum", "float"),
        ("uneven_filters", "float"),
        ("uneven_filters", "all"),
        ("large_phase", "all"),
    ],
)
def test_trace_and_plan_read_the_recipe_back(fault, remedies, tmp_path):
    model, target, data, _ = FAULTS[fault][0](0)
    saved, goal = tmp_path / "plan.toml", "rel_l2<=0.01" if fault == "large_phase" else GOAL
    first = tracer.plan(model, data, target=target, goal=goal, remedies=remedies, save_recipe=saved)
    own = {} if fault == "large_phase" else {"calibration_data": data}  # The target was calibrated on it too.
    assert first.kept and not tracer.trace(model, data, recipe=saved, **own).findings
    rebuilt = tracer.plan(model, data, recipe=saved, goal=goal, **own)
    assert rebuilt.met and not rebuilt.kept
    if all(change.remedy == "float" for change in first.changes):
        replayed = tracer.plan(model, data, target=target, recipe=saved, goal=goal)
        assert (replayed.kept, replayed.plans_tried) == (first.kept, 1)
        assert replayed.holdout.goals[0].after.value == first.holdout.goals[0].after.value


def test_a_format_without_a_runtime_gets_a_recipe_and_says_that_it_is_emulated(tmp_path):
    model, data = float_model("offset_is_subtracted")
    report = tracer.plan(model, data, recipe="bf16", goal=GOAL, output=tmp_path / "plan.toml")
    assert report.met and report.judged == "emulated" and "offset" in report.kept and "Emulated" in str(report)
    assert tracer.trace(model, data, recipe=tmp_path / "plan.toml").outputs[0].rel_l2 < 0.05


class TestModules:
    @pytest.fixture
    def module(self):
        torch = pytest.importorskip("torch")

        class Loud(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.loud, self.last = (torch.nn.Linear(16, 16) for _ in range(3))
                self.norm = torch.nn.LayerNorm(16)
                self.loud.weight.data *= 2e5

            def forward(self, x):
                x = self.first(x).relu()
                return self.last(self.norm(x + self.loud(4 * x)))

        torch.manual_seed(0)
        return Loud().eval(), {"x": torch.randn(16, 16).numpy()}, torch

    def test_one_call_applies_the_plan_to_a_really_cast_module(self, module, tmp_path):
        module, data, torch = module
        report = tracer.plan(module, data, recipe="fp16", goal="rel_l2<=0.01", output=tmp_path / "plan.toml")
        assert report.met and report.kept == ("loud", "add", "norm")
        assert report.float_mac_share == pytest.approx(1 / 3)
        x = torch.from_numpy(data["x"])
        for plan in (report, tmp_path / "plan.toml"):
            cast = apply_plan(module, plan)
            assert (cast.first.weight.dtype, cast.loud.weight.dtype) == (torch.float16, torch.float32)
            with torch.no_grad():
                assert rel_l2(cast(x).numpy(), module(x).numpy()) < 0.01
        with torch.no_grad():
            assert not np.isfinite(module.half()(x.half()).numpy()).all()
        with pytest.raises(tracer.InputError, match="which this module lacks"):
            apply_plan(torch.nn.Sequential(module), report)

    def test_a_callbacks_bad_unit_is_kept_off_the_device(self, module):
        module, data, _ = module

        def device(unit, *args, **kwargs):
            return 1.5 * unit.module.forward(*args, **kwargs) if unit.name == "last" else NotImplemented

        report = tracer.plan(module, data, target=device, goal="rel_l2<=0.01")
        assert report.met and report.kept == ("last",)
