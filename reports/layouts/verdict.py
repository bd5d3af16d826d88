"""The verdict at a trace's outputs, in words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from reports.document import Level
from reports.layouts.criteria import against_limit, deciding, doubt_about, ground, is_borderline, standing
from reports.records.measures import Criterion, severity
from reports.records.trace import OutputReport, TraceReport
from reports.records.verdict import is_lost
from reports.text import count, error, not_finite_values, number, percent

# How the outputs came about, as a sentence's start and as a title's end.
_SOURCES = {
    "target": ("Measured on the target end to end", ""),
    "traced": ("Measured on the target run unit by unit (not as a whole)", ""),
    "emulated": ("Only emulated, as no target ran,", " in emulation"),
}
_ESTIMATED = ("Estimated from the emulation and what the device added in each unit,", " by estimate")


@dataclass(frozen=True)
class VerdictText:
    level: Level
    title: str
    summary: str
    source: str  # how the metrics came about
    hidden: str | None = None  # a fault that this runtime hides
    ground: str = ""  # the measure that decided, with its interval and limits
    doubts: tuple[str, ...] = ()  # what would settle an incomplete verdict


def verdict_of(report: TraceReport) -> VerdictText:
    judged, findings = report.judged_outputs, count(len(report.findings), "finding")
    faults = "; ".join(report.faults)
    if not judged and faults:
        return VerdictText("bad", f"Faulty, with {findings}", f"The outputs could not be compared, but {faults}.", "")
    if not judged:
        title = f"No verdict on the outputs, with {findings}" if report.findings else "No verdict"
        return VerdictText("warn", title, "The model's outputs could not be compared; the notes say why.", "")
    source, basis = _SOURCES[report.outputs_from]
    if report.is_estimated:
        source, basis = _ESTIMATED
    source += f" over {count(report.samples, 'sample')}."
    if len(judged) < len(report.outputs):
        source += f" {count(len(report.outputs) - len(judged), 'output')} could not be compared."
    worst, summary = judged[0], _summary(judged, report.tolerance)
    level: Level = "bad"
    if is_lost(worst, report.tolerance):
        missed = next((criterion.measure for criterion in worst.criteria if not criterion.met), None)
        title = f"Accuracy lost{' in small channels' if missed == 'channel_rel_l2' else ''}{basis}"
    elif faults:
        title, summary = f"Faulty, with {findings}", f"{summary} But {faults}."
    elif report.hidden_fault:
        level, title = "warn", "Fault hidden by this runtime"
    elif dead := report.dead_channel:
        title = f"Accuracy lost in small channels{basis}"
        summary += f" But that norm hides {dead.name}'s {small_channel(dead)}."
    else:
        level = "good" if report.verdict == "ok" and not report.findings else "warn"
        title = f"Within tolerance{basis}" if report.verdict == "ok" else f"Incomplete{basis}"
        title += f", with {findings}" if report.findings else ""
    doubts = [doubt_about(output) for output in report.open_outputs if level != "bad"]
    if doubts and worst.verdict == "ok":
        doubts = [
            f"With every node's result rounded, as the graph asks: {doubt[0].lower()}{doubt[1:]}" for doubt in doubts
        ]
    return VerdictText(
        level, title, summary, source, _hidden(report), _deciding_ground(report, worst), tuple(doubts[:3])
    )


def _deciding_ground(report: TraceReport, worst: OutputReport) -> str:
    """Where the runtime hides a fault, the output's own figures pass, and are not what decided."""
    hidden = None if is_lost(worst, report.tolerance) else report.hidden_fault
    if hidden is None or not (strict := ground_of(hidden)):
        return ground_of(worst)
    return f"with strict rounding, {strict}"


def ground_of(output: OutputReport) -> str:
    """Returns nothing for a report from before there were intervals."""
    one = deciding(output.criteria)
    if one is None or not output.samples:
        return ""
    if strays := not_finite_values(output.nan_count, output.inf_count):
        return f"{strays}, limit 0, on {count(output.samples, 'sample')}"
    return "" if one.value is None else ground(one, output.samples)


def _summary(judged: Sequence[OutputReport], tolerance: float) -> str:
    worst = judged[0]
    is_alone = sum(one.verdict is None or bool(one.criteria) for one in judged) <= 1
    lead = _output(worst) if is_alone or is_lost(worst, tolerance) else f"At worst, output {worst.name}"
    if severity(worst) == math.inf and is_lost(worst, tolerance):
        return f"{lead} {_damage(worst)}.{_changed_answers(worst)}"
    plain = Criterion(measure="rel_l2", value=worst.rel_l2, limit=tolerance, met=not is_lost(worst, tolerance))
    main, *guards = worst.criteria or [plain]
    if is_borderline(main):  # then a limit that is shown to be missed says more
        main = next((guard for guard in guards if not guard.met), main)
    summary = f"{lead} {standing(main) if main.value is not None else _damage(worst)}, {against_limit(main)}."
    for guard in [guard for guard in guards if main.met and not guard.met][:1]:
        if guard.measure == "channel_rel_l2":
            summary += f" But that norm hides {worst.name}'s {small_channel(worst)}."
        else:
            summary += f" But it {standing(guard)}, {against_limit(guard)}."
    if worst.perplexity_ratio is not None:
        summary += f" Perplexity is {number(worst.perplexity_ratio, 4)} times FP32's."
    return summary + ("" if main.measure == "agreement" else _changed_answers(worst))


def small_channel(output: OutputReport) -> str:
    rel_l2 = output.small_channel_rel_l2
    size = "is not finite" if rel_l2 is None else f"is off by rel-L2 {error(rel_l2)}"
    return f"small channel ({output.small_channel or ''}), which {size}"


def _output(output: OutputReport) -> str:
    return "The output" if output.name == "output" else f"Output {output.name}"


def _damage(output: OutputReport) -> str:
    if strays := not_finite_values(output.nan_count, output.inf_count):
        return f"has {strays}"
    if missed := next((one for one in output.criteria if not one.met and one.value is not None), None):
        return standing(missed)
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
    noun = "token" if output.task == "tokens" else "class"
    if output.agreement == 1:
        return f" No top-1 {noun} changes."
    return f" The top-1 {noun} changes in {percent(1 - output.agreement)} of cases."


def _hidden(report: TraceReport) -> str | None:
    if (output := report.hidden_fault) is None:
        return None
    return (
        f"With every result and inner sum held in fp16, {output.name} {_damage(output)}. "
        "This runtime hides that; expect it on a device that keeps to the format."
    )
