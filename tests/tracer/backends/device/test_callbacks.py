import numpy as np
import onnx.parser
import pytest

import tracer
from emulators.floats import BF16, TF32, FloatRounder
from tests.support.cpus import on_both_kinds_of_cpu, saturates
from tracer.core.errors import InputError

bf16, cut = FloatRounder(BF16).round, FloatRounder(BF16, "truncate").round
X = np.random.default_rng(0).standard_normal((8, 64), np.float32)


def two_products():
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17]>
        net (float[N, 64] x) => (float[N, 64] y) {
            [first] a = MatMul(x, w1)  [act] b = LeakyRelu<alpha = 0.25>(a)  [second] y = MatMul(b, w2)
        }"""
    )
    weights = np.random.default_rng(1).standard_normal((2, 64, 64), np.float32) / 8
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights, ("w1", "w2")))
    return model


def device(second):
    def run(unit, x, w=None):
        if unit.op == "LeakyRelu":
            return bf16(np.where(x < 0, unit.attributes["alpha"], 1) * bf16(x))
        return second(x, w) if unit.name == "second" else bf16(unit.function(bf16(x), bf16(w)))

    return run


def top_bits(values, bits):
    return (values.view(np.uint32) >> (23 - bits) << (23 - bits)).view(np.float32)


def chunked(x, w):
    total = np.float32(0)
    for start in range(0, 64, 8):
        total = bf16(total + bf16(x)[:, start : start + 8] @ bf16(w)[start : start + 8])
    return total


def test_a_correct_device_is_the_emulation():
    report = tracer.trace(two_products(), X, target=device(lambda x, w: bf16(bf16(x) @ bf16(w))))
    assert (report.findings, report.provenance.recipe) == ((), "bf16")
    assert all(unit.rel_l2_target_vs_emu < 0.1 * unit.rel_l2_emu for unit in report.units)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x, w: bf16(bf16(x) @ cut(w)), "truncates its weights"),
        (lambda x, w: bf16(cut(x) @ bf16(w)), "truncates its inputs"),
        (lambda x, w: cut(bf16(x) @ bf16(w)), "truncates its result"),
        (lambda x, w: cut(cut(x) @ cut(w)), "truncates every tensor"),
        (lambda x, w: bf16(top_bits(bf16(x), 6) @ top_bits(bf16(w), 4)), "fidelity LoFi"),
        (lambda x, w: bf16(top_bits(bf16(x), 6) @ bf16(w)), "fidelity HiFi2"),
        (chunked, "16-bit accumulator (bf16, rounded every 8 products)"),
        (lambda x, w: bf16(1.02 * bf16(x) @ bf16(w)), "No variant of the arithmetic"),
    ],
)
def test_a_faulty_kernel_is_found_and_its_arithmetic_named(kernel, words):
    (finding,) = tracer.trace(two_products(), X, target=device(kernel), recipe="bf16").findings
    assert (finding.cause, finding.units) == ("runtime", ("second",))
    assert words in finding.evidence


def test_the_rule_that_a_finding_offers_makes_the_device_correct(tmp_path):
    faulty = device(lambda x, w: bf16(bf16(x) @ cut(w)))
    (finding,) = tracer.trace(two_products(), X, target=faulty, recipe="bf16").findings
    rule = finding.remedy.rpartition("recipe: ")[2].removesuffix(".")
    (tmp_path / "device.toml").write_text(f'base = "bf16"\n[[rules]]\nunits = ["second"]\n{rule}\n')
    assert tracer.trace(two_products(), X, target=faulty, recipe=tmp_path / "device.toml").findings == ()


def test_a_fault_too_small_to_stand_out_is_proved_by_its_variant():
    """Inputs near 1 and weights that cancel: the inputs' rounding hides that of the result."""
    model, x = two_products(), 1 + X / 16
    weight = np.tile(np.array([[1], [-1]], np.float32), (32, 64)) + np.eye(64, dtype=np.float32) * 2
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight, "w1"))

    def run(unit, x, w=None):
        return cut(bf16(x) @ bf16(w)) if unit.name == "first" else NotImplemented

    report = tracer.trace(model, x, target=run, recipe="bf16")
    assert report.units[0].rel_l2_target < 1.1 * report.units[0].rel_l2_emu
    assert ["truncates its result" in finding.evidence for finding in report.findings] == [True]


def test_a_device_that_claims_fp32_is_caught_using_tf32():
    tf32 = FloatRounder(TF32, "away").round

    def run(unit, x, w=None):
        return NotImplemented if w is None else tf32(x) @ tf32(w)

    (finding,) = tracer.trace(two_products(), X, target=run).findings
    assert "ties away from zero in the operands of MatMuls and Convs, to tf32" in finding.evidence


def test_skips_and_failures_are_shown_and_the_trace_goes_on():
    def run(unit, x, w=None):
        x[:] = 0  # only a copy
        if unit.name == "second":
            raise OSError("device lost")
        return NotImplemented if w is None else bf16(bf16(X[: len(x)]) @ bf16(w))

    report = tracer.trace(two_products(), X, target=run, recipe="bf16")
    first, act, second = report.units
    assert first.rel_l2_target < 0.005
    assert (act.target, second.target) == (None, None)
    assert "the callback skips it" in act.notes[0]
    assert "OSError at line" in second.notes[0] and "device lost" in second.notes[0]


def test_a_result_of_the_wrong_shape_is_a_finding():
    (finding,) = tracer.trace(two_products(), X, target=device(lambda x, w: (x @ w)[:, :32]), recipe="bf16").findings
    assert (finding.cause, finding.units, finding.impact_missing) == ("runtime", ("second",), "shape_mismatch")


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (lambda unit, *args: NotImplemented, "runs none of the units"),
        (lambda unit, *args: 1 / 0, "ZeroDivisionError"),
        (lambda unit, *args: None, "return NotImplemented"),
        (lambda x: x, r"def <lambda>\(unit, \*args"),
        ("device.py", "device.py:function"),
    ],
)
def test_a_callback_that_cannot_work_is_refused(target, words):
    with pytest.raises(InputError, match=words):
        tracer.trace(two_products(), X, target=target)


@on_both_kinds_of_cpu
def test_int16_saturation_is_named_where_the_cpu_has_it_and_a_session_entry_fixes_it(cpu, monkeypatch):
    is_saturating = saturates(cpu, monkeypatch)
    model, x = two_products(), np.abs(X) + 3
    weight = np.sign(onnx.numpy_helper.to_array(model.graph.initializer[0]))
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight, "w1"))

    def traced(**options):
        report = tracer.trace(model, x, recipe="int8", **options)
        return report.outputs[0].rel_l2, [finding.evidence for finding in report.findings if finding.cause == "runtime"]

    error, faults = traced(provider="cpu")
    exact_error, exact_faults = traced(session_options={"session.x64quantprecision": 1})
    assert 0 < exact_error < 0.03 and not exact_faults
    if is_saturating:
        assert error > 3 * exact_error
        assert len(faults) == 1 and "saturating int16" in faults[0]
    else:
        assert error == pytest.approx(exact_error, rel=0.01) and not faults


def test_calibration_data_of_a_smaller_range_clips():
    report = tracer.trace(two_products(), X, recipe="int8:weights=uint8", calibration_data=X / 4)
    assert report.findings[0].cause == "clipping"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"provider": "quantum"}, "CPUExecutionProvider"),
        ({"session_options": {"threads": 2}}, "not a session entry"),
        ({"recipe": "bf16", "calibration_data": X}, "--calibration-data is for"),
        ({"device": "cpu"}, "--device is for PyTorch"),
        ({"dump_mode": "free-running"}, "describes a dump"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        tracer.trace(two_products(), X, **{"recipe": "int8"} | options)


def test_side_by_side_gives_the_separate_traces_for_less_work(monkeypatch):
    from tracer.backends.onnx.runtimes.interpreter import Interpreter

    runs, run_node = [], Interpreter.run_node
    monkeypatch.setattr(Interpreter, "run_node", lambda *args: runs.append(1) or run_node(*args))
    model, targets = two_products(), [device(lambda x, w: bf16(bf16(x) @ bf16(w))), device(chunked)]
    alone = [tracer.trace(model, X, target=target, recipe="bf16") for target in targets]
    separately = len(runs)
    together = tracer.trace(model, X, target=targets, recipe="bf16")
    assert [configuration.trace for configuration in together.configurations] == alone
    assert len(runs) - separately < separately


def test_side_by_side_has_every_form(tmp_path):
    report = tracer.trace(two_products(), X, recipe=["bf16", "int8:weights=uint8", "mxfp4"])
    assert [one.name for one in report.configurations] == ["bf16", "int8:weights=uint8", "mxfp4"]
    tracer.show(report, json=tmp_path / "report.json")
    assert tracer.show(tmp_path / "report.json") == report
    assert all("mxfp4" in text and "second" in text for text in (str(report), report.to_html(), report.to_markdown()))
    assert len(report.to_records()) == sum(len(one.trace.units) for one in report.configurations)
