import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reports import stored
from reports.compare import compare
from reports.errors import ReportError
from reports.records.trace import OutputReport
from tests.support.records import awkward, finding, output, report, transformer, unit

NAN = OutputReport(name="logits", nan_count=1, missing={"rel_l2": "not_finite"})
FAULTY = report(unit("a", 1, 0.6), unit("b", 2, 0.3), outputs=(output(0.7),), findings=(finding("a", "b"),))


def diff(before, after, threshold=0.1):
    return compare(before, after, ("before.json", "after.json"), threshold)


def with_outputs(*outputs, **changes):
    return report(unit("a"), outputs=outputs, **changes)


@pytest.mark.parametrize("same", [transformer(2), with_outputs(NAN), awkward()])
def test_a_report_against_itself_shows_no_change(same):
    result = diff(same, same, threshold=0)
    assert (result.regressions, result.units, result.notes) == ((), (), ())
    assert {change.fate for change in result.findings} <= {"remains"}


@pytest.mark.parametrize(
    ("before", "after", "direction"),
    [
        (output(0.1), output(0.109), "same"),
        (output(0.1), output(0.111), "worse"),
        (output(0.1), output(0.05), "better"),
        (output(0.0), output(1e-6), "same"),
        (output(0.0), output(1e-3), "worse"),
        (output(1e9), NAN, "worse"),
        (NAN, output(5.0), "better"),
        (output(0.1), OutputReport(name="logits"), "gone"),
        (output(0.1), output(0.1, "renamed"), "gone"),
    ],
)
def test_an_output_past_the_threshold_is_a_regression(before, after, direction):
    result = diff(with_outputs(before), with_outputs(after))
    assert result.outputs[0].direction == direction
    assert bool(result.regressions) == (direction in ("worse", "gone"))


@given(st.floats(0, 1e6), st.floats(0, 1e6))
def test_swapping_the_reports_swaps_better_and_worse(one, other):
    first, second = with_outputs(output(one)), with_outputs(output(other))
    directions = {diff(first, second).outputs[0].direction, diff(second, first).outputs[0].direction}
    assert directions in ({"same"}, {"better", "worse"})


def test_a_change_that_the_pooled_figure_hides_is_a_regression():
    def small(rel_l2):
        return with_outputs(output(0.001, small_channel="axis 1, index 4", small_channel_rel_l2=rel_l2))

    assert "small channel" in diff(small(0.01), small(1.0)).regressions[0]
    assert (
        "unit by unit"
        in diff(with_outputs(output(0.001)), with_outputs(output(0.001), traced_outputs=(NAN,))).regressions[0]
    )


def test_a_fix_shows_as_mended_also_where_units_were_fused():
    after = report(unit("fused", 1, 0.001, nodes=("a", "b")), outputs=(output(0.02),))
    result = diff(FAULTY, after)
    assert [(change.name, change.direction) for change in result.units] == [("a", "mended"), ("b", "mended")]
    assert [change.fate for change in result.findings] == ["mended"]
    assert "fixed" in str(result)
    assert "| `a` | 0.600 | 0.0010 | fixed |" in result.to_markdown()
    assert stored.from_json(result.to_json()) == result


@pytest.mark.parametrize(
    ("units", "findings", "fate"),
    [
        ((unit("a", 2, 0.0), unit("b", 1, 0.3)), (finding("b"),), "partly_mended"),
        ((unit("a", 1, 0.6), unit("b", 2, 0.3)), (), "unreported"),
        ((unit("a", 1, None), unit("b", 2, None)), (), "unreported"),
        ((unit("b", 1, 0.3),), (), "unreported"),
    ],
)
def test_only_a_measured_fall_counts_as_mended(units, findings, fate):
    assert [change.fate for change in diff(FAULTY, report(*units, findings=findings)).findings] == [fate]


def test_a_new_finding_is_a_regression_unless_an_output_got_better():
    uncovered = replace(FAULTY, findings=(*FAULTY.findings, finding("b", cause="runtime")))
    assert diff(FAULTY, uncovered).regressions == ("New finding at b: the kernel differs from exact arithmetic.",)
    assert diff(FAULTY, replace(uncovered, outputs=(output(0.1),))).regressions == ()


def test_an_impact_from_other_samples_must_double_to_count():
    before = report(unit("a", impact=0.1), unit("b", impact=0.1))
    after = report(unit("a", impact=0.15), unit("b", impact=0.15, impact_samples=8))
    assert [change.name for change in diff(before, after).units] == ["a"]


def test_other_data_is_pointed_out():
    assert "samples changed from '200' to '8'" in diff(FAULTY, replace(FAULTY, samples=8)).notes[0]


def test_reports_of_different_models_are_refused():
    with pytest.raises(ReportError, match="share no unit"):
        diff(FAULTY, report(unit("z")))


@pytest.mark.parametrize("threshold", [-1, math.nan, math.inf])
def test_a_threshold_that_could_never_fail_is_refused(threshold):
    with pytest.raises(ReportError, match="threshold"):
        diff(FAULTY, FAULTY, threshold)


def test_a_finding_that_a_fix_uncovers_is_shown_with_its_size():
    later = (unit("a", 2, 0.0), unit("b", 3, 0.0), unit("c", 1, 0.02))
    result = diff(FAULTY, report(*later, outputs=(output(0.06),), findings=(finding("c", impact=0.02),)))
    assert [(change.fate, change.impact) for change in result.findings] == [("new", 0.02), ("mended", 0.41)]
    assert "Output logits went from rel-L2 0.700 to 0.0600" in str(result)
