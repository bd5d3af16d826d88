"""The format is blamed only for a loss that the emulation has too."""

from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import tracer
from emulators.floats import BF16, FloatRounder

bf16 = FloatRounder(BF16).round
X = np.random.default_rng(0).standard_normal((8, 64), np.float32)
MODEL = onnx.parser.parse_model(
    """<ir_version: 9, opset_import: ["": 17]>
    net (float[N, 64] x) => (float[N, 64] y) { [first] a = Tanh(x)  [second] b = Sin(a)  [third] y = Tanh(b) }"""
)


def drifting(unit, x):
    """Right on golden inputs, and wrong in `second` on its own earlier result, which is on the bf16 grid."""
    gain = 1.5 if unit.name == "second" and np.array_equal(x, bf16(x)) else 1
    return bf16(gain * unit.function(bf16(x)))


@pytest.fixture(scope="module")
def report():
    return tracer.trace(MODEL, X, target=drifting, recipe="bf16")


def test_a_loss_that_no_unit_shows_is_placed_where_it_first_jumps(report):
    (finding,) = report.findings
    assert (finding.cause, finding.blame, finding.units) == ("unknown", "unknown", ("second",))
    assert finding.figures["emulated_error"] < 0.01 < 0.2 < finding.figures["total_error"]


def test_a_finding_without_a_place_is_shown_and_compared(report):
    placeless = replace(report, findings=(replace(report.findings[0], units=()),))
    assert all("not known" in text for text in (str(placeless), placeless.to_markdown(), placeless.to_html()))
    assert [change.fate for change in tracer.diff(placeless, placeless).findings] == ["remains"]
    assert "New finding: the format does not explain" in str(tracer.diff(replace(report, findings=()), placeless))
