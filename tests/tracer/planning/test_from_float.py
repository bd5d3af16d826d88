"""Plans that choose how to quantize. The clock is replaced, so that no test depends on a real time."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import QuantType

import tracer
from tests.support import onnx_models as models
from tests.support.onnx_models import rel_l2, run
from tracer.backends.onnx.edit.portable import store_unsigned
from tracer.backends.onnx.graph.editable import from_proto, to_proto
from tracer.cli import streams


@pytest.fixture
def clock(monkeypatch):
    """Sets the time of every model but FP32, which takes 1."""
    ratio = [0.5]

    def time_calls(calls, *_):
        return [[1.0] * 4] + [[ratio[0] * share for share in (0.9, 1, 1, 1.1)]] * (len(calls) - 1)

    monkeypatch.setattr("tracer.execution.timing.time_calls", time_calls)
    return ratio


def with_outlier_channel(samples=32):
    """One feature is in other units, and its row of the weight makes up for that."""
    net = models.Net(0)
    units = np.where(np.arange(64) == 7, 300.0, 1.0)
    x = net.op("Mul", net.input("x", net.normal(samples, 4, 64)), units)
    x = net.op("Tanh", net.op("MatMul", x, net.normal(64, 64) / 8 / units[:, None], name="first"))
    return net.model(net.op("Tanh", net.dense(x, 64, 64))), net.data


def error_of(path, model, data):
    return rel_l2(run(onnx.load(path), data)[0], run(model, data)[0])


def signed_peak(path):
    tensors = [one for one in onnx.load(path).graph.initializer if one.data_type == onnx.TensorProto.INT8]
    return max(np.abs(numpy_helper.to_array(one).astype(int)).max() for one in tensors)


def test_the_recipe_that_holds_is_chosen_and_is_portable(clock, tmp_path):
    model, data = with_outlier_channel()
    report = tracer.plan(model, data, goal="rel_l2<=0.05", output=tmp_path / "best.onnx")
    assert report.met and "smooth" in report.start and not report.kept and report.cost == "latency"
    assert [one.name for one in report.alternatives if one.chosen] == [report.start]
    assert error_of(tmp_path / "best.onnx", model, data) < 0.05 < max(one.error for one in report.alternatives)
    assert signed_peak(tmp_path / "best.onnx") <= 64
    assert (report.after.integer_kernels, report.after.float_kernels) == (2, 0)
    assert json.loads(report.to_json())["latency_ratio"] == 0.5 and report.latency_batch == 8
    assert tracer.trace(model, data, target=tmp_path / "best.onnx").verdict == "ok"


@pytest.mark.parametrize(("portable", "peak"), [(True, 64), (False, 127)])
def test_a_cnn_gets_static_scales_and_all_eight_bits_only_if_allowed(clock, portable, peak, tmp_path):
    model, data = models.convnet(samples=32)
    report = tracer.plan(model, data, goal="rel_l2<=0.2", portable=portable, output=tmp_path / "best.onnx")
    assert report.met and report.start.startswith("int8:") and signed_peak(tmp_path / "best.onnx") == peak


def test_a_target_gives_way_to_a_recipe_only_for_time(clock):
    model, data = with_outlier_channel()
    given = {"target": models.static(model, data), "goal": "rel_l2<=0.05"}
    fixed, fast = tracer.plan(model, data, **given), tracer.plan(model, data, cost="latency", **given)
    assert fixed.met and fixed.start is None and fixed.kept
    assert fast.met and fast.start and fast.holdout.goals[0].before.value > 0.05


def test_time_is_a_goal_of_every_command_and_a_slow_result_says_so(clock):
    model, data = models.mlp(samples=16)
    given = {"recipe": "int8-dynamic:reduce_range=true", "goal": ["rel_l2<=0.2", "latency_ratio<=0.6"]}
    assert tracer.plan(model, data, **given).met and tracer.check(model, data, **given).results[0].status == "PASS"
    clock[0] = 1.5
    missed = tracer.plan(model, data, **given)
    assert not missed.met and "1.50 of FP32's time" in missed.obstacles[0]
    assert tracer.check(model, data, **given).results[0].status == "FAIL"
    assert not tracer.sweep(model, data, recipe=given["recipe"], goal="latency_ratio<=0").recommended
    slow = " ".join(str(tracer.plan(model, data, **given | {"goal": "rel_l2<=0.2"})).split())
    assert "SLOWER THAN FP32" in slow and "--cost latency" in slow


def test_a_budget_goes_to_the_layer_that_needs_it(clock, tmp_path):
    net = models.Net(0)
    x = net.input("x", net.normal(16, 4, 128))
    branches = [net.dense(x, 128, 128, name, size) for name, size in (("quiet", 0.05), ("loud", 1), ("faint", 0.1))]
    model = net.model(net.op("Sum", *branches))
    report = tracer.plan(model, net.data, budget="6.8bit", output=tmp_path / "small.onnx")
    size = (tmp_path / "small.onnx").stat().st_size
    assert report.met and size <= report.budget_bytes == int(6.8 * 3 * 128 * 128 / 8)
    assert [(change.unit, change.remedy) for change in report.changes] == [("loud", "int8")]
    assert error_of(tmp_path / "small.onnx", model, net.data) < 0.02 and report.holdout.metrics
    (chosen,), (start,) = (
        [one for one in report.curve if one.chosen],
        [one for one in report.alternatives if one.chosen],
    )
    assert start.size_bytes + chosen.added_bytes == size
    too_small = tracer.plan(model, net.data, budget="1kB")
    assert not too_small.met and "larger --budget" in too_small.obstacles[0]


def test_an_embedding_table_is_quantized_for_size(clock, tmp_path):
    net = models.Net(0)
    rows = net.op("Gather", net.normal(2000, 64), net.input("ids", net.rng.integers(2000, size=(16, 6))))
    model = net.model(net.op("Tanh", net.dense(rows, 64, 64)))
    report = tracer.plan(model, net.data, goal="rel_l2<=0.03", cost="bytes", output=tmp_path / "small.onnx")
    assert report.met and report.after.size_bytes < 0.3 * model.ByteSize()
    assert error_of(tmp_path / "small.onnx", model, net.data) < 0.03


def test_a_dynamic_scale_fixes_one_layer_that_outgrows_its_calibration(tmp_path):
    net = models.Net(0)
    x = net.op("Neg", net.input("x", net.normal(32, 4, 32)))
    model = net.model(net.op("Sin", net.dense(x, 32, 32, "first", 0.2)))
    extra = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
    target = models.static(model, {"x": net.data["x"] / 4}, op_types_to_quantize=["MatMul"], extra_options=extra)
    given = {"target": target, "goal": "rel_l2<=0.03", "output": tmp_path / "fixed.onnx"}
    report = tracer.plan(model, net.data, remedies="dynamic", **given)
    assert [change.remedy for change in report.changes] == ["dynamic"] and report.after.integer_kernels == 1
    assert error_of(tmp_path / "fixed.onnx", model, net.data) < 0.03 < report.holdout.goals[0].before.value


@pytest.mark.parametrize("limit", [0.99, 0.95, 0.9])
def test_a_goal_that_a_stricter_one_reaches_is_never_out_of_reach(limit):
    model, data = models.mlp(seed=3, samples=24)
    assert tracer.plan(model, data, target=models.four_bit(model), goal=f"agreement>={limit}").met


def test_the_group_rounding_of_an_input_can_go_while_the_weight_stays_packed(tmp_path):
    model, data = with_outlier_channel()
    weight = np.random.default_rng(1).normal(size=(64, 64)) / 8 * (np.arange(64) != 7)[:, None]
    model = models.with_weight(model, "first", lambda _: weight.astype(np.float32))
    report = tracer.plan(model, data, recipe="int8-weights:accuracy_level=4", goal="rel_l2<=0.03")
    assert report.met and [(change.unit, change.part) for change in report.changes] == [("first", "input")]
    assert report.after.size_bytes <= report.before.size_bytes and report.after.integer_kernels == 1


def test_gptq_lowers_the_error_of_a_conv_on_correlated_pixels(tmp_path):
    net = models.Net(0)
    smooth = np.cumsum(np.cumsum(net.normal(16, 1, 16, 16), 2), 3) / 10 + net.normal(16, 6, 16, 16) / 20 + 2
    model = net.model(net.conv(net.input("x", smooth), 6, 8, group=2))
    errors = []
    for gptq in ("false", "true"):
        recipe = f"int8:reduce_range=true,activations=uint16,gptq={gptq}"
        (result,) = tracer.check(model, net.data, recipe=recipe, goal="rel_l2<=1", calibration_data=net.data).results
        errors.append(result.rel_l2)
    assert errors[1] < errors[0] / 2


def test_an_option_that_only_a_built_model_has_is_named_in_an_emulation():
    model, data = models.mlp(samples=4)
    report = tracer.trace(model, data, recipe="int8-dynamic:smooth=0.5", emulate=True)
    assert report.verdict == "incomplete" and "smooth" in report.not_checked[0]


@pytest.mark.parametrize("form", ["qdq", "qoperator", "dynamic"])
def test_unsigned_weights_give_the_values_of_signed_ones(form, monkeypatch):
    monkeypatch.setattr("tracer.backends.onnx.edit.portable.can_saturate", lambda _: True)  # These weights have 7 bits.
    model, data = models.convnet() if form != "dynamic" else models.mlp()
    signed = {"weight_type": QuantType.QInt8, "reduce_range": True}  # so that no CPU saturates
    formats = {"qoperator": {"quant_format": models.ortq.QuantFormat.QOperator}}.get(form, {})
    target = models.dynamic(model, **signed) if form == "dynamic" else models.static(model, data, **signed, **formats)
    store_unsigned(changed := from_proto(onnx.ModelProto.FromString(target.SerializeToString())))
    written = to_proto(changed)
    assert not [one for one in written.graph.initializer if one.data_type == onnx.TensorProto.INT8 and one.dims[1:]]
    assert rel_l2(run(written, data)[0], run(target, data)[0]) < 1e-5


def test_a_sweep_of_a_target_builds_recipes_only_if_asked():
    model, data = models.mlp(samples=4)
    given = {"target": models.dynamic(model), "latency": False}
    assert [row.source for row in tracer.sweep(model, data, **given).rows] == ["model", "target"]
    assert len(tracer.sweep(model, data, recipe="default", **given).rows) == 9


def test_a_log_gets_a_line_of_progress_now_and_then(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    with streams.progress_bar() as progress:
        for now[0] in (1, 31, 32, 62):
            progress("Screening", int(now[0]), 99)
    assert capsys.readouterr().err == "[31 s] Screening, 31 of 99\n[62 s] Screening, 62 of 99\n"


def test_a_plan_for_size_spends_a_little_more_where_only_a_default_limit_is_asked():
    net = models.Net(0)
    x = net.input("x", net.normal(64, 64))
    model = net.model(net.op("Sum", *(net.dense(x, 64, 64, factor=0.9**at) for at in range(24))))
    asked = {"target": models.four_bit(model), "cost": "bytes", "task": "tensor"}
    roomy = tracer.plan(model, net.data, **asked)
    tight = tracer.plan(model, net.data, goal=[one.goal for one in roomy.search.goals], **asked)
    assert roomy.met and tight.after.size_bytes < roomy.after.size_bytes <= 1.05 * tight.after.size_bytes
    assert roomy.search.goals[0].after.value < tight.search.goals[0].after.value


def test_only_the_weights_that_can_saturate_are_stored_as_uint8():
    net = models.Net(0)
    x = net.input("x", np.full((1, 2), 255, np.uint8))
    weights = [np.full((2, 1), level, np.int8) for level in (64, 127)]
    portable = ir.from_proto(net.model(*(net.op("MatMulInteger", x, weight) for weight in weights)))
    store_unsigned(portable)
    assert [node.inputs[1].const_value.dtype for node in portable.graph] == [ir.DataType.INT8, ir.DataType.UINT8]
    assert [one.item() for one in run(ir.to_proto(portable), net.data)] == [2 * 255 * 64, 2 * 255 * 127]
