"""Targets from torch.ao.quantization: eager and FX, static and dynamic, converted and prepared."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx
from torch.nn import functional as F

import tracer
from tests.support.torch_models import by_name, normal, seeded

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
IMAGES = torch.from_numpy(normal(16, 3, 8, 8) + normal(16, 3, 1, 1))
DATA = {"x": IMAGES}


class Residual(nn.Module):
    """It has a BatchNorm to fold, a ReLU with two callers, and functions between its layers."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.relu = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
        self.middle, self.head = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(128, 6)
        self.norm.running_mean.normal_(0, 0.2)
        self.norm.running_var.uniform_(0.2, 1)

    def forward(self, x):
        x = self.relu(self.norm(self.stem(x)))
        return self.head(F.max_pool2d(self.relu(self.middle(x) + x), 2).flatten(1))


def with_fx(model, calibration=IMAGES):
    prepared = quantize_fx.prepare_fx(copy.deepcopy(model), ao.get_default_qconfig_mapping("x86"), (IMAGES,))
    prepared(calibration)
    return quantize_fx.convert_fx(prepared)


def traced(model, target, data=DATA):
    return tracer.trace(model, data, target=target, task="tensor")


def first_finding(report):
    return report.findings[0].cause, report.findings[0].units


def test_a_sound_fx_module_is_emulated_to_within_a_tie():
    model = seeded(Residual)
    report = traced(model, target := with_fx(model))
    assert (report.verdict, report.findings) == ("ok", ())
    assert report.outputs[0].rel_l2 == pytest.approx(
        float((target(IMAGES) - model(IMAGES)).norm() / model(IMAGES).norm().detach()), 1e-3
    )
    for name in ("stem", "middle", "head"):
        assert by_name(report)[name].rel_l2_target_vs_emu < by_name(report)[name].rel_l2_emu / 5
    assert isinstance(model.norm, nn.BatchNorm2d)  # it was folded in a copy


def test_narrow_calibration_is_clipping():
    model = seeded(Residual)
    assert first_finding(traced(model, with_fx(model, IMAGES / 10))) == ("clipping", ("stem",))


def test_a_stale_weight_is_a_fault_of_the_graph():
    model, other = seeded(Residual), seeded(Residual)
    other.middle.weight.data *= 2
    assert first_finding(traced(model, with_fx(other))) == ("graph_mismatch", ("middle",))


def test_one_scale_for_uneven_channels_is_blamed_and_the_fused_relus_are_not():
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)))
    model[2].weight.data[3] = -40
    target, data = ao.QuantWrapper(ao.fuse_modules(model, [["0", "1"], ["2", "3"]])), {"input": normal(32, 8)}
    target.qconfig = ao.default_qconfig
    ao.prepare(target, inplace=True)(torch.from_numpy(data["input"]))
    report = traced(model, ao.convert(target), data)
    assert [(finding.cause, finding.units) for finding in report.findings] == [("weight_range", ("2",))]
    assert "qconfig" in report.findings[0].remedy


def prepared_for_qat(model):
    mapping = ao.get_default_qat_qconfig_mapping("x86")
    prepared = quantize_fx.prepare_qat_fx(copy.deepcopy(model).train(), mapping, (IMAGES,)).eval()
    prepared(IMAGES)
    return prepared.apply(ao.disable_observer)


def test_a_prepared_model_is_paired_with_its_converted_form():
    prepared = prepared_for_qat(seeded(Residual))
    assert traced(prepared, quantize_fx.convert_fx(copy.deepcopy(prepared))).findings == ()
    (after,) = next(node for node in prepared.graph.nodes if node.target == "middle").users
    quantizer = prepared.get_submodule(after.target)
    quantizer.disable_fake_quant()
    quantizer.activation_post_process.min_val /= 20
    quantizer.activation_post_process.max_val /= 20
    report = traced(prepared, quantize_fx.convert_fx(copy.deepcopy(prepared)))
    assert (report.verdict, first_finding(report)) == ("lost", ("clipping", ("middle",)))
    assert any(f"off in {after.target}" in note for note in report.notes)


def test_a_prepared_model_can_be_the_target():
    model = seeded(Residual)
    report = traced(model, prepared_for_qat(model))
    assert (report.verdict, report.findings) == ("ok", ())
    assert by_name(report)["middle"].rel_l2_emu > 0.002


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def test_dynamic_layers_are_read_and_an_unread_one_gets_no_cause():
    model, data = seeded(Recurrent), {"x": normal(16, 4, 8)}
    model.lstm.weight_ih_l0.data[0, 0] = 200
    report = traced(model, ao.quantize_dynamic(model), data)
    assert {(finding.cause, finding.units) for finding in report.findings} == {("unknown", ("lstm",))}
    assert by_name(report)["head"].rel_l2_target_vs_emu < 1e-5 < by_name(report)["head"].rel_l2_emu
    assert "depends on its batch" in report.warnings[0]


def test_a_converted_module_is_refused_as_the_model():
    model = seeded(Residual)
    with pytest.raises(tracer.InputError, match="is quantized"):
        traced(with_fx(model), model)
