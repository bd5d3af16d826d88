from dataclasses import replace

import pytest

from reports.layouts.verdict import verdict_of
from reports.records.measures import Criterion
from reports.records.side_by_side import Configuration, SideBySideReport
from reports.records.trace import OutputReport
from tests.support.records import finding, output, report

NAN = OutputReport(name="y", nan_count=3, missing={"rel_l2": "not_finite"})
SHORTER = OutputReport(name="y", missing={"rel_l2": "shape_mismatch"})
DEAD_SCORES = output(0.001, small_channel="axis 1, index 4", small_channel_rel_l2=1.0)


@pytest.mark.parametrize(
    ("changes", "level", "words"),
    [
        ({"outputs": (output(0.05),)}, "good", "within the tolerance of 0.05"),
        ({"outputs": (output(0.01, "a"), output(0.051, "b"))}, "bad", "b is off by rel-L2 0.0510, past"),
        ({"outputs": (output(90.0), NAN)}, "bad", "y has 3 NaN values"),
        ({"outputs": (output(0.0, inf_count=1),)}, "bad", "has 1 infinite value."),
        ({"outputs": (SHORTER,)}, "bad", "another shape"),
        ({"outputs": (OutputReport(name="y", max_abs=2.0, missing={"rel_l2": "undefined"}),)}, "bad", "zero in FP32"),
        ({"outputs": (output(0.3, agreement=0.75),)}, "bad", "changes in 25% of cases"),
        ({"outputs": (DEAD_SCORES,), "findings": (finding("a"),)}, "bad", "axis 1, index 4"),
        ({"findings": (finding("a"),)}, "warn", "with 1 finding"),
        ({"outputs": ()}, "warn", "No verdict"),
        ({"outputs": (OutputReport(name="y"),)}, "warn", "No verdict"),
        ({"outputs": (output(0.01), OutputReport(name="y"))}, "warn", "1 output could not be compared"),
        ({"outputs_from": "target"}, "good", "target end to end over 200 samples"),
        ({"outputs_from": "emulated"}, "good", "Within tolerance in emulation"),
        (
            {"outputs_from": "emulated", "is_estimated": True},
            "good",
            "Estimated from the emulation and what the device",
        ),
        ({"outputs": (), "findings": (finding("a"),)}, "warn", "No verdict on the outputs, with 1 finding"),
    ],
)
def test_the_verdict(changes, level, words):
    verdict = verdict_of(report(**changes))
    assert verdict.level == level
    assert words in f"{verdict.title} {verdict.summary} {verdict.source}"


def test_a_fault_that_the_runtime_hides_is_no_pass():
    verdict = verdict_of(report(outputs=(output(0.001, "y"),), traced_outputs=(NAN,)))
    assert verdict.level == "warn"
    assert "y has 3 NaN values" in verdict.hidden


@pytest.mark.parametrize(("end_to_end", "strict"), [(0.001, 0.02), (0.04, 0.06)])
def test_a_little_more_error_unit_by_unit_is_no_hidden_fault(end_to_end, strict):
    assert verdict_of(report(outputs=(output(end_to_end),), traced_outputs=(output(strict),))).hidden is None


def test_over_twice_the_error_unit_by_unit_is_a_hidden_fault():
    assert report(outputs=(output(0.04),), traced_outputs=(output(0.1),)).hidden_fault


def test_the_ground_of_a_hidden_fault_is_the_run_that_shows_it():
    def judged(value, **others):
        criterion = Criterion(measure="rel_l2", value=value, limit=0.05, met=value < 0.05)
        return replace(output(value), criteria=(criterion,), samples=8, **others)

    for strict, ground in (
        (judged(0.5), "rel-L2 0.500, limit 0.05"),
        (judged(0.5, nan_count=3), "3 NaN values, limit 0"),
    ):
        trace = report(outputs=(judged(0.01),), traced_outputs=(strict,))
        both = SideBySideReport(configurations=(Configuration(name="fp16", trace=trace),))
        assert all(
            f"with strict rounding, {ground}, on 8 samples" in " ".join(str(one).split()) for one in (trace, both)
        )
