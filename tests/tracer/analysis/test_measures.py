"""The five measures against NumPy and plain ONNX Runtime runs, and on random graphs."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

import tracer
from tests.support.onnx_models import Net, dynamic, half, mlp, rel_l2, run, static, with_weight
from tests.support.planted_faults import FAULTS
from tracer.analysis import thresholds
from tracer.backends.onnx.align.boundary import Boundary
from tracer.backends.onnx.align.target import OnnxTarget


def bf16(values):
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def two_blocks():
    net = Net()
    x = net.input("x", net.normal(16, 16))
    for block in "abc":
        x = net.op("Tanh", net.dense(x, 16, 16, f"/{block}/dense"), name=f"/{block}/tanh")
    model = net.model(x)
    return model, net.data, [numpy_helper.to_array(tensor) for tensor in model.graph.initializer]


def test_error_impact_and_blocks_against_numpy():
    model, data, (first, second, third) = two_blocks()
    report = tracer.trace(model, data, recipe="bf16")
    unit = next(unit for unit in report.units if unit.name == "/b/dense")
    x = np.tanh(data["x"] @ first)

    def rest(product):
        return np.tanh(np.tanh(product) @ third)

    def block(x, weight):
        return bf16(np.tanh(bf16(bf16(x) @ bf16(weight))))

    assert unit.rel_l2_emu == pytest.approx(rel_l2(bf16(bf16(x) @ bf16(second)), x @ second), rel=0.01)
    # The input's rounding is the Tanh's before it, so it has no part in this unit's impact.
    assert unit.impact == pytest.approx(rel_l2(rest(bf16(x @ bf16(second))), rest(x @ second)), rel=0.01)
    assert unit.rel_l2_cumulative == pytest.approx(
        rel_l2(bf16(block(data["x"], first) @ bf16(second)), x @ second), rel=0.01
    )
    assert [entry.name for entry in report.blocks] == ["/a", "/b", "/c"]
    assert report.blocks[1].emulated.rel_l2 == pytest.approx(rel_l2(block(x, second), np.tanh(x @ second)), rel=0.01)
    assert report.blocks[1].impact == pytest.approx(
        rel_l2(np.tanh(block(x, second) @ third), rest(x @ second)), rel=0.01
    )


def test_impact_is_the_error_of_a_target_with_only_that_unit_quantized():
    model, data = mlp()
    report = tracer.trace(model, data, target=dynamic(model), batch_size=32)
    for name in ("dense0", "dense2"):
        alone = rel_l2(run(dynamic(model, nodes_to_quantize=[name]), data)[0], run(model, data)[0])
        assert next(unit.impact for unit in report.units if unit.name == name) == pytest.approx(alone, rel=0.01)


def test_blocks_by_pattern():
    model, data, _ = two_blocks()
    assert [block.name for block in tracer.trace(model, data, target=half(model), blocks=["b"]).blocks] == ["/b"]
    with pytest.raises(tracer.InputError, match="/a, /b, /c"):
        tracer.trace(model, data, recipe="bf16", blocks=["nothing"])


@pytest.mark.parametrize(
    "name", ["one_sample_overflows", "uneven_filters", "mask_of_float_minimum", "range_set_too_narrow"]
)
def test_screening_finds_what_the_exact_scan_finds(name, monkeypatch):
    model, target, data, _ = FAULTS[name][0](0)
    monkeypatch.setattr(thresholds, "CHEAP_SCAN", 0)
    monkeypatch.setattr(thresholds, "ROUND_WORK", 0)
    screened, exact = (tracer.trace(model, data, target=target, exact=exact) for exact in (False, True))
    assert (screened.findings[0].cause, screened.findings[0].units) == (
        exact.findings[0].cause,
        exact.findings[0].units,
    )
    assert sum(unit.impact_samples == exact.samples for unit in screened.units) <= 3
    assert {unit.impact_samples for unit in exact.units} <= {0, exact.samples}


def test_a_fault_of_the_optimizer_is_called_that(monkeypatch):
    model, data = mlp()
    untouched = OnnxTarget.run_end_to_end
    monkeypatch.setattr(
        OnnxTarget, "run_end_to_end", lambda self, batch: {k: v * 1.2 for k, v in untouched(self, batch).items()}
    )
    (finding,) = tracer.trace(model, data, target=dynamic(model)).findings
    assert finding.cause == "runtime"
    assert "optimizations off" in finding.evidence


def test_a_loss_that_no_unit_shows_is_not_blamed_on_rounding(monkeypatch):
    model, data = mlp()
    whole = Boundary.run
    monkeypatch.setattr(Boundary, "run", lambda *given: {k: v * 1.2 for k, v in whole(*given).items()})
    report = tracer.trace(model, data, target=dynamic(model))
    assert [(finding.cause, finding.units) for finding in report.findings] == [("unknown", ())]
    assert any("do not explain" in note for note in report.notes)


def test_a_dead_channel_is_no_finding_and_an_embedding_has_no_class():
    net = Net()
    x = net.op("Tanh", net.input("x", net.normal(32, 16)))
    model = net.model(net.op("Mul", x, np.r_[6e-33, [1.0] * 15], name="embedding"))
    report = tracer.trace(model, net.data, recipe="fp16", emulate=True)
    assert (report.findings, report.outputs[0].small_channel, report.outputs[0].agreement) == ((), None, None)


def test_values_near_the_limit_of_fp16_are_a_warning():
    net = Net()
    large = net.op("Mul", net.op("Tanh", net.input("x", net.normal(8, 16) * 3)), 40_000.0, name="large")
    model = net.model(net.op("Mul", large, 1e-3))
    report = tracer.trace(model, net.data, target=half(model))
    assert report.findings == ()
    assert [warning.split(":")[0] for warning in report.warnings] == ["large"]


def test_a_result_that_depends_on_its_batch_is_a_warning():
    model, data = mlp()
    for target, depends in ((dynamic(model), True), (static(model, data), False)):
        warnings = tracer.trace(model, data, target=target).warnings
        assert any("depends on its batch" in warning for warning in warnings) == depends


@st.composite
def graphs(draw):
    """A random graph of products, activations and skip connections, and the names of its products."""
    net = Net(draw(st.integers(0, 10_000)))
    tensors, products = [net.input("x", net.normal(12, 16))], []
    for kind in [
        "dense",
        *draw(st.lists(st.sampled_from(["dense", "Tanh", "Relu", "Add", "Concat"]), max_size=7)),
        "dense",
    ]:
        last, other = tensors[-1], draw(st.sampled_from(tensors))
        if kind == "dense":
            products.append(f"dense{len(products)}")
            tensors.append(net.dense(last, 16, 16, products[-1]))
        elif kind == "Concat":
            tensors.append(net.dense(net.op("Concat", last, other, axis=1), 32, 16))
        else:
            tensors.append(net.op("Add", last, other) if kind == "Add" else net.op(kind, last))
    return net.model(tensors[-1]), net.data, products


@settings(max_examples=15)
@given(graphs())
def test_a_model_against_itself_has_no_error_and_no_finding(graph):
    model, data, _ = graph
    report = tracer.trace(model, data, target=model)
    assert report.findings == ()
    assert {(unit.rel_l2_target, unit.rel_l2_cumulative, unit.impact) for unit in report.units} == {(0, 0, 0)}


@settings(max_examples=15)
@given(graphs(), st.data())
def test_a_planted_fault_is_ranked_first(graph, choices):
    model, data, products = graph
    culprit = choices.draw(st.sampled_from(products))
    report = tracer.trace(model, data, target=half(with_weight(model, culprit, lambda weight: weight[::-1])))
    assert next(unit.name for unit in report.units if unit.rank == 1) == culprit
    assert (report.findings[0].cause, report.findings[0].units) == ("graph_mismatch", (culprit,))


@settings(max_examples=8)
@given(graphs(), st.sampled_from([1, 5]))
def test_the_batch_size_does_not_change_the_figures(graph, batch_size):
    model, data, _ = graph
    target = static(model, data)
    whole, split = (tracer.trace(model, data, target=target, batch_size=size) for size in (12, batch_size))
    for first, second in zip(whole.units, split.units, strict=True):
        for figure in ("rel_l2_emu", "rel_l2_target", "pcc_target", "rel_l2_cumulative", "impact"):
            assert getattr(first, figure) == pytest.approx(getattr(second, figure), rel=1e-3, abs=1e-6)
        assert first.values.bins == second.values.bins


def test_among_very_many_units_the_quiet_ones_are_tested_in_groups():
    net = Net()
    x = net.input("x", net.normal(4, 8))
    for layer in range(400):
        x = net.op("Add", x, {123: 500.0, 124: -500.0}.get(layer, 0.001), name=f"add{layer}")
    report = tracer.trace(net.model(x), net.data, recipe="bf16")
    assert report.findings[0].units[0] == "add123"
    grouped = [unit for unit in report.units if unit.impact is None]
    assert len(grouped) > 200
    assert all(unit.impact_missing == "not_measured" and "in a group" in unit.notes[0] for unit in grouped)
