"""Decides what a trace's outputs amount to. The sentences are in layouts/verdict.py."""

from collections.abc import Sequence
from typing import Literal

from reports.records.measures import severity
from reports.records.trace import OutputReport, TraceReport, runtime_hides_fault

Outcome = Literal["unjudged", "lost", "hidden", "lost_in_small_channels", "within_with_findings", "within"]


def outcome_of(report: TraceReport) -> Outcome:
    judged = judged_outputs(report)
    if not judged:
        return "unjudged"
    if (severity(judged[0]) or 0) > report.tolerance:
        return "lost"
    if hidden_fault(report):
        return "hidden"
    if not report.findings:
        return "within"
    if any((output.small_channel_rel_l2 or 0) > report.tolerance for output in judged):
        return "lost_in_small_channels"
    return "within_with_findings"


def worst_first(outputs: Sequence[OutputReport]) -> list[OutputReport]:
    return sorted(outputs, key=lambda output: -(severity(output) or 0))


def judged_outputs(report: TraceReport) -> list[OutputReport]:
    """Those that could be compared, worst first."""
    return [output for output in worst_first(report.outputs) if severity(output) is not None]


def hidden_fault(report: TraceReport) -> OutputReport | None:
    """The worst output of the run unit by unit whose fault the runtime hides end to end."""
    end_to_end = {output.name: severity(output) for output in report.outputs}
    for output in worst_first(report.traced_outputs):
        whole = end_to_end.get(output.name)
        if whole is not None and runtime_hides_fault(whole, severity(output) or 0, report.tolerance):
            return output
    return None
