"""The verdict at a trace's outputs, in the words that every renderer uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from reports.records.measures import Comparison
from reports.records.trace import OutputReport, TraceReport, runtime_hides_fault
from reports.text import BROKEN, count, error, number, percent, printable

Level = Literal["good", "warn", "bad"]


_SOURCES = {
    "target": "Measured on the untouched target",
    "traced": "Measured on the target run unit by unit (not as a whole)",
    "emulated": "Only emulated, as no target ran,",
}
_ESTIMATED = "Estimated from the emulation and what the device added in each unit,"


@dataclass(frozen=True)
class Verdict:
    level: Level
    title: str
    summary: str
    source: str  # how the figures came about
    hidden: str | None = None  # a fault that this runtime hides


def severity(comparison: Comparison) -> float | None:
    """The rel-L2, with a NaN, an infinity or a changed shape above any number. None where nothing is known."""
    if comparison.nan_count or comparison.inf_count:
        return math.inf
    if comparison.rel_l2 is not None:
        return math.inf if math.isnan(comparison.rel_l2) else comparison.rel_l2
    # Against a reference of zeros rel-L2 is undefined, and any difference is unbounded.
    if comparison.why_missing("rel_l2") in BROKEN or comparison.max_abs:
        return math.inf
    return comparison.max_abs


def worst_first(outputs: Sequence[OutputReport]) -> list[OutputReport]:
    return sorted(outputs, key=lambda output: -(severity(output) or 0))


def verdict_of(report: TraceReport) -> Verdict:
    # A teacher-forced dump has run, but never as a whole.
    is_estimate = report.outputs_from == "emulated" and report.provenance.target_kind == "dump"
    source = f"{_ESTIMATED if is_estimate else _SOURCES[report.outputs_from]} over {count(report.samples, 'sample')}."
    judged = [output for output in worst_first(report.outputs) if severity(output) is not None]
    if not judged:
        title = f"No verdict on the outputs, with {count(len(report.findings), 'finding')}"
        summary = "The model's outputs could not be compared; the notes say why."
        return Verdict("warn", title if report.findings else "No verdict", summary, "")
    if len(judged) < len(report.outputs):
        source += f" {count(len(report.outputs) - len(judged), 'output')} could not be compared."
    worst, tolerance, hidden = judged[0], number(report.tolerance), _hidden_fault(report)
    emulated = " by estimate" if is_estimate else " in emulation" if report.outputs_from == "emulated" else ""
    if (severity(worst) or 0) > report.tolerance:
        past = f", past the tolerance of {tolerance}" if severity(worst) != math.inf else ""
        summary = f"{_output(worst)} {_damage(worst)}{past}.{_changed_answers(worst)}"
        return Verdict("bad", f"Accuracy lost{emulated}", summary, source, hidden)
    lead = _output(worst) if len(judged) == 1 else f"At worst, output {printable(worst.name)}"
    summary = f"{lead} {_damage(worst)}, within the tolerance of {tolerance}.{_changed_answers(worst)}"
    if hidden:
        return Verdict("warn", "Fault hidden by this runtime", summary, source, hidden)
    if not report.findings:
        return Verdict(
            "good" if len(judged) == len(report.outputs) else "warn", f"Within tolerance{emulated}", summary, source
        )
    small = max(judged, key=_small_channel_error)
    if _small_channel_error(small) > report.tolerance:
        summary += f" But that norm hides {printable(small.name)}'s {small_channel(small)}."
        return Verdict("bad", f"Accuracy lost in small channels{emulated}", summary, source)
    return Verdict(
        "warn", f"Within tolerance{emulated}, with {count(len(report.findings), 'finding')}", summary, source
    )


def small_channel(output: OutputReport) -> str:
    rel_l2 = output.small_channel_rel_l2
    size = "is not finite" if rel_l2 is None else f"is off by rel-L2 {error(rel_l2)}"
    return f"small channel ({printable(output.small_channel or '')}), which {size}"


def _small_channel_error(output: OutputReport) -> float:
    return output.small_channel_rel_l2 or 0.0


def _output(output: OutputReport) -> str:
    return "The output" if output.name == "output" else f"Output {printable(output.name)}"


def _damage(output: OutputReport) -> str:
    strays = [
        f"{amount:,} {kind}" for amount, kind in ((output.nan_count, "NaN"), (output.inf_count, "infinite")) if amount
    ]
    if strays:
        return f"has {' and '.join(strays)} value{'' if output.nan_count + output.inf_count == 1 else 's'}"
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


def _hidden_fault(report: TraceReport) -> str | None:
    untouched = {output.name: severity(output) for output in report.outputs}
    for output in worst_first(report.traced_outputs):
        plain = untouched.get(output.name)
        if plain is not None and runtime_hides_fault(plain, severity(output) or 0, report.tolerance):
            return (
                f"With every rounding in the graph forced, {printable(output.name)} {_damage(output)}. "
                "This runtime hides that; expect it on a device that keeps to the format."
            )
    return None
