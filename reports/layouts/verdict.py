"""The verdict at a trace's outputs, in words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from reports.document import Level
from reports.records.measures import severity
from reports.records.trace import OutputReport, TraceReport
from reports.records.verdict import Outcome, hidden_fault, judged_outputs, outcome_of
from reports.text import count, error, not_finite_values, number, percent

# How the outputs came about, as a sentence's start and as a title's end.
_SOURCES = {
    "target": ("Measured on the target end to end", ""),
    "traced": ("Measured on the target run unit by unit (not as a whole)", ""),
    "emulated": ("Only emulated, as no target ran,", " in emulation"),
}
# A teacher-forced dump has run, but never as a whole.
_ESTIMATED = ("Estimated from the emulation and what the device added in each unit,", " by estimate")


@dataclass(frozen=True)
class Verdict:
    level: Level
    title: str
    summary: str
    source: str  # how the metrics came about
    hidden: str | None = None  # a fault that this runtime hides


def verdict_of(report: TraceReport) -> Verdict:
    outcome, judged, findings = outcome_of(report), judged_outputs(report), count(len(report.findings), "finding")
    if outcome == "unjudged":
        title = f"No verdict on the outputs, with {findings}" if report.findings else "No verdict"
        return Verdict("warn", title, "The model's outputs could not be compared; the notes say why.", "")
    source, basis = _SOURCES[report.outputs_from]
    if report.outputs_from == "emulated" and report.provenance.target_kind == "dump":
        source, basis = _ESTIMATED
    source += f" over {count(report.samples, 'sample')}."
    is_partial = len(judged) < len(report.outputs)
    if is_partial:
        source += f" {count(len(report.outputs) - len(judged), 'output')} could not be compared."
    headlines: dict[Outcome, tuple[Level, str]] = {
        "lost": ("bad", f"Accuracy lost{basis}"),
        "hidden": ("warn", "Fault hidden by this runtime"),
        "lost_in_small_channels": ("bad", f"Accuracy lost in small channels{basis}"),
        "within_with_findings": ("warn", f"Within tolerance{basis}, with {findings}"),
        "within": ("warn" if is_partial else "good", f"Within tolerance{basis}"),
    }
    return Verdict(*headlines[outcome], _summary(outcome, judged, report.tolerance), source, _hidden(report))


def _summary(outcome: Outcome, judged: Sequence[OutputReport], tolerance: float) -> str:
    worst = judged[0]
    if outcome == "lost":
        past = f", past the tolerance of {number(tolerance)}" if severity(worst) != math.inf else ""
        return f"{_output(worst)} {_damage(worst)}{past}.{_changed_answers(worst)}"
    lead = _output(worst) if len(judged) == 1 else f"At worst, output {worst.name}"
    summary = f"{lead} {_damage(worst)}, within the tolerance of {number(tolerance)}.{_changed_answers(worst)}"
    if outcome == "lost_in_small_channels":
        small = max(judged, key=lambda output: output.small_channel_rel_l2 or 0)
        summary += f" But that norm hides {small.name}'s {small_channel(small)}."
    return summary


def small_channel(output: OutputReport) -> str:
    rel_l2 = output.small_channel_rel_l2
    size = "is not finite" if rel_l2 is None else f"is off by rel-L2 {error(rel_l2)}"
    return f"small channel ({output.small_channel or ''}), which {size}"


def _output(output: OutputReport) -> str:
    return "The output" if output.name == "output" else f"Output {output.name}"


def _damage(output: OutputReport) -> str:
    if strays := not_finite_values(output.nan_count, output.inf_count):
        return f"has {strays}"
    if output.rel_l2 is not None:
        return f"is off by rel-L2 {error(output.rel_l2)}"
    if output.why_missing("rel_l2") == "shape_mismatch":
        return "has another shape than in FP32"
    if output.max_abs is not None:
        return f"is zero in FP32 and off by up to {error(output.max_abs)}"
    return "has an error that is not finite"


def _changed_answers(output: OutputReport) -> str:
    if output.agreement is None:
        return ""
    if output.agreement == 1:
        return " No top-1 class changes."
    return f" The top-1 class changes in {percent(1 - output.agreement)} of cases."


def _hidden(report: TraceReport) -> str | None:
    if (output := hidden_fault(report)) is None:
        return None
    return (
        f"With strict rounding, as the graph asks, {output.name} {_damage(output)}. "
        "This runtime hides that; expect it on a device that keeps to the format."
    )
