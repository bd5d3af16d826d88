"""One backward pass orders a language model's layers, and a 16-bit checkpoint stays in 16 bits."""

import copy

import numpy as np
import pytest
import torch

import tracer
from tests.support import hub_models
from tests.support.commands import case_of
from tracer.analysis import thresholds

FEED = hub_models.token_ids(8, 32)


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(thresholds, "CHEAP_SCAN", 0)
    monkeypatch.setattr(thresholds, "LEADERS", 3)


def rounded_to_six_bits(model):
    target = copy.deepcopy(model)
    for name, weight in target.named_parameters():
        if "_proj" in name:
            step = weight.data.abs().amax(1, keepdim=True) / 31
            weight.data = (weight.data / step).round() * step
    return target


def test_estimates_agree_with_a_scan_of_each_layer_and_are_labelled():
    model = hub_models.llama()
    target = rounded_to_six_bits(model)
    report = tracer.trace(model, FEED, target=target)
    units = [unit for unit in report.units if unit.impact]
    ids, scan = torch.from_numpy(FEED["input_ids"]), []
    with torch.no_grad():
        golden = model(ids).logits.log_softmax(-1)
        for unit in units:
            swap = {f"{unit.name}.weight": target.get_submodule(unit.name).weight}
            got = torch.func.functional_call(model, swap, ids).logits.log_softmax(-1)
            scan.append(float((golden.exp() * (golden - got)).sum(-1).mean()))
    impacts = [unit.impact for unit in units]
    assert len(units) == 14 and sum(not unit.impact_estimated for unit in units) == 3
    ratios = np.divide(impacts, scan)
    assert abs(np.median(ratios) - 1) < 0.2 and np.corrcoef(np.log(impacts), np.log(scan))[0, 1] > 0.85
    assert "estimated from gradients" in " ".join(str(report).split())


def test_estimates_are_dropped_where_a_real_run_does_not_bear_them_out(monkeypatch):
    monkeypatch.setattr("tracer.analysis.estimates._half_square", lambda *_: 1e-9)
    model = hub_models.llama(num_hidden_layers=1)
    report = tracer.trace(model, FEED, target=rounded_to_six_bits(model))
    assert sum(bool(unit.impact) for unit in report.units) == 7
    assert not any(unit.impact_estimated for unit in report.units)


@pytest.mark.parametrize("build", [hub_models.llama, hub_models.gpt2, hub_models.mixture])
def test_a_16_bit_model_gives_the_values_and_gradients_of_its_fp32_copy(build):
    narrow = build().bfloat16()
    found = []
    for module in (narrow, copy.deepcopy(narrow).float()):
        case = case_of(module, FEED, recipe="fp8-e4m3", samples=2)
        batch, names = case.data.load((0, 1)), [unit.name for unit in case.model.units]
        found.append(dict(case.model.golden(batch, lambda _: None)))
        case.model.gradients(batch, names, lambda _: found[-1].__setitem__, dict)
        if module is narrow:
            (block, _) = case.model.source.narrow
            originals = {weight.data_ptr() for weight in narrow.parameters()}
            assert all(weight.data_ptr() in originals for weight in block.parameters())  # no copy is left
    assert len(found[0]) > 20 and all(np.array_equal(found[0][name], found[1][name]) for name in found[1])
