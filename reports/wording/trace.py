"""Findings, units and caveats in the words that every renderer uses."""

import math
from collections.abc import Iterable, Sequence

from reports.records.diff import FindingChange
from reports.records.measures import Comparison
from reports.records.plan import PlanReport
from reports.records.trace import Finding, Measured, OutputReport, TraceReport, Unaligned
from reports.text import (
    BROKEN,
    MISSING_MARKS,
    MISSING_WORDS,
    count,
    error,
    error_or_mark,
    figure,
    number,
    percent,
    printable,
)
from reports.wording.names import join_numbered
from reports.wording.verdict import severity, small_channel, verdict_of, worst_first

# The attribute of a unit, and its heading.
MEASURES = {
    "emulated": "emulated",
    "target": "target",
    "target_vs_emulated": "target vs emulated",
    "cumulative": "cumulative",
}
LOCAL_MEASURES = {"emulated": "emulated", "target": "target", "target_vs_emulated": "target vs emu"}
FIGURES = {
    "rel_l2": "rel-L2",
    "pcc": "PCC",
    "cosine": "cosine",
    "sqnr_db": "SQNR, dB",
    "gain": "gain",
    "max_abs": "max abs",
    "mean_abs": "mean abs",
}
IMPACT = "Impact is the rel-L2 at the model's outputs when only that {noun} is in low precision."
_ONE_LINE = 60
_BREAKAGES = {"not_finite": "an output gets NaN or infinity", "shape_mismatch": "an output changes shape"}
# Forcing every rounding moves an output's error by a few percent. That is worth a note, but no row of its own.
_ALIKE = 0.1


def finding_impact(finding: Finding) -> str | None:
    if finding.impact is not None:
        return f"impact {error(finding.impact)}"
    return _BREAKAGES.get(finding.impact_missing or "not_measured")


def finding_tags(finding: Finding) -> list[str]:
    """The cause, who is to blame, and the impact."""
    return [finding.cause, f"the {finding.blame} is to blame", *filter(None, [finding_impact(finding)])]


def mending_commands(findings: Sequence[Finding], limit: int | None = None) -> list[tuple[str, str]]:
    """A title and a command for each of the first findings. One that several share is given once."""
    served: dict[str, list[int]] = {}
    for place, finding in enumerate(findings, 1):
        if finding.command and (finding.command in served or limit is None or place <= limit):
            served.setdefault(finding.command, []).append(place)
    return [(_mending_title(numbers, len(findings)), command) for command, numbers in served.items()]


def _mending_title(numbers: Sequence[int], findings: int) -> str:
    if len(numbers) == findings:
        return "To mend it"
    return f"To mend finding{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def places(finding: Finding | FindingChange, limit: int | None) -> tuple[list[str], int]:
    """The finding's units in at most `limit` entries, unless all fit on a line, and how many that leaves out."""
    if len(", ".join(finding.units)) <= _ONE_LINE:
        return list(map(printable, finding.units)), 0
    # Where an overflow arises must not vanish into a range of layers.
    apart = 1 if finding.cause == "overflow" else 0
    joined = join_numbered(finding.units[:apart]) + join_numbered(finding.units[apart:])
    shown = joined[:limit]
    return [text for text, _ in shown], sum(size for _, size in joined[len(shown) :])


def no_findings(report: TraceReport) -> str:
    if verdict_of(report).level != "bad":
        return "No findings."
    return "No findings: no unit was found to be the cause. See the ranking and the notes."


def finding_numbers(report: TraceReport) -> dict[str, int]:
    """For each unit in a finding, the number of its first one."""
    numbered = reversed(list(enumerate(report.findings, 1)))
    return {unit: place for place, finding in numbered for unit in finding.units}


def telling_gain(comparison: Comparison | None) -> str | None:
    """The gain, where it is most of the error and PCC, which cannot see it, looks fine."""
    if comparison is None or comparison.gain is None or comparison.rel_l2 is None:
        return None
    offset = abs(comparison.gain - 1)
    looks_fine = (comparison.pcc or comparison.cosine or 0) >= 0.99
    return number(comparison.gain, 4) if looks_fine and offset >= max(0.005, 0.8 * comparison.rel_l2) else None


def gain_remark(row: Measured) -> str | None:
    for measure in ("target", "emulated"):
        if gain := telling_gain(getattr(row, measure)):
            return f"{measure} gain {gain}: an error of scale, which PCC cannot see"
    return None


def pooling_remark(rows: Sequence[Measured], tolerance: float) -> str:
    """Explains rows with a large impact whose own figures look perfect."""
    ranks = [
        str(row.rank)
        for row in rows
        if (row.impact or 0) > tolerance
        and (local := row.target or row.emulated)
        and local.rel_l2 is not None
        and local.rel_l2 < 0.01
        and any((channel.rel_l2 or 0) >= 0.5 for channel in local.worst_channels)
    ]
    where = f"rank{'s' if len(ranks) > 1 else ''} {', '.join(ranks)}"
    return f"At {where}, rel-L2 and PCC look fine but hide channels that are off by half or more." if ranks else ""


def ranked_by(report: TraceReport) -> str:
    """Without the model no impact can be measured."""
    is_measured = any(unit.impact is not None or unit.impact_missing in BROKEN for unit in report.units)
    return "by impact" if is_measured else "by error"


def impact_basis(rows: Sequence[Measured], samples: int) -> str:
    """On how many samples these rows' impact was measured."""
    sizes = sorted({row.impact_samples for row in rows if row.impact_samples})
    if not sizes:
        return ""
    if len(sizes) > 1:
        return f"It was measured on {sizes[0]:,} to {sizes[-1]:,} of the {samples:,} samples (n)."
    if sizes[0] == samples:
        return f"It was measured on {'all ' if samples > 1 else ''}{count(samples, 'sample')}."
    return f"It was measured on {sizes[0]:,} of the {samples:,} samples."


def legend(cells: Iterable[str]) -> str:
    """What the marks among these cells stand for."""
    used = set(cells)
    return " ".join(f'"{mark}": {MISSING_WORDS[why]}.' for why, mark in MISSING_MARKS.items() if mark in used)


def unaligned_line(entry: Unaligned, limit: int | None) -> str:
    shown = entry.nodes[:limit]
    more = f" and {len(entry.nodes) - len(shown):,} more" if len(shown) < len(entry.nodes) else ""
    return printable(f"{', '.join(shown)}{more} (in the {entry.side}): {entry.reason}")


def origin(report: TraceReport | PlanReport) -> list[tuple[str, str]]:
    """What the report was made from."""
    made = report.provenance
    entries = [
        ("Model", made.model),
        ("Target", made.target),
        ("Recipe", made.recipe),
        ("Data", made.data),
        ("Runtime", made.runtime),
        ("CPU", made.cpu),
        ("Versions", ", ".join(f"{name} {version}" for name, version in made.versions.items())),
    ]
    return [(label, printable(text)) for label, text in entries if text]


def output_table(report: TraceReport, limit: int | None) -> tuple[list[str], list[list[str]], list[str]]:
    """The headings, the rows and the remarks of the table of outputs, worst first."""
    outputs = worst_first(report.outputs)[:limit]
    traced = {output.name: output for output in report.traced_outputs}
    named = []
    for output in outputs:
        named.append((printable(output.name), output))
        if output.name in traced and (limit is None or not _are_alike(output, traced[output.name])):
            named.append((f"{printable(output.name)}, unit by unit", traced[output.name]))
    figures = ["rel_l2", "pcc", "cosine", "max_abs"]
    if any(telling_gain(output) for _, output in named):
        figures.append("gain")
    headings = ["output", *(FIGURES[name] for name in figures)]
    rows = [[label, *(figure(output, name) for name in figures)] for label, output in named]
    if any(output.agreement is not None for _, output in named):
        headings.append("same top-1")
        for row, (_, output) in zip(rows, named, strict=True):
            row.append("" if output.agreement is None else percent(output.agreement))
    remarks = [
        f"{printable(output.name)} has a {small_channel(output)}."
        for output in outputs
        if (output.small_channel_rel_l2 or 0) > max(report.tolerance, 2 * (output.rel_l2 or 0))
    ]
    if len(outputs) < len(report.outputs):
        remarks.append(f"These are the worst {len(outputs)} of {len(report.outputs):,} outputs.")
    return headings, rows, remarks


def _are_alike(first: OutputReport, second: OutputReport) -> bool:
    return math.isclose(severity(first) or 0, severity(second) or 0, rel_tol=_ALIKE)


STEPS_TITLE = "Error at each step, with the state fed back"


def step_table(report: TraceReport, limit: int | None) -> tuple[list[str], list[list[str]]]:
    """Past the limit, evenly spaced steps and the last."""
    stride = -(-len(report.steps) // limit) if limit and report.steps else 1
    rows = [
        [str(step.step), printable(step.failure), ""]
        if step.failure
        else [str(step.step), *(error_or_mark(size, step.missing) for size in (step.rel_l2, step.state_rel_l2))]
        for step in dict.fromkeys(report.steps[::stride] + report.steps[-1:])
    ]
    return ["step", "output rel-L2", "state rel-L2"], rows
