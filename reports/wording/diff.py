"""A diff in the words that every renderer uses."""

from collections.abc import Sequence

from reports.records.diff import Change, DiffReport, FindingChange
from reports.text import error, error_or_mark, number, printable
from reports.wording.verdict import Level

NO_CHANGE = "No unit's impact changed notably."


def diff_verdict(report: DiffReport) -> tuple[Level, str, str]:
    """The level, the title and the summary."""
    limit = f"{number(100 * report.threshold)}%"
    if report.regressions:
        more = f" And {len(report.regressions) - 1} more." if len(report.regressions) > 1 else ""
        return "bad", "Worse", f"{report.regressions[0]}{more} The threshold is {limit}."
    if all(output.before_missing == "not_measured" for output in report.outputs):
        return "warn", "No verdict", "No output was measured in both reports."
    if better := [output for output in report.outputs if output.direction == "better"]:
        name, was, now, _ = change_cells(better)[0]
        summary = f"Output {name} went from rel-L2 {was} to {now}, and none got worse by more than {limit}."
        if any(finding.fate == "new" for finding in report.findings):
            summary += " New findings do not count against it: mending a large fault uncovers smaller ones."
        return "good", "Better", summary
    return "good", "No regression", f"No output's error changed by more than {limit}."


def change_cells(changes: Sequence[Change]) -> list[list[str]]:
    return [
        [
            printable(change.name),
            error_or_mark(change.before, change.before_missing),
            error_or_mark(change.after, change.after_missing),
            change.direction,
        ]
        for change in changes
    ]


def fate_and_cause(finding: FindingChange) -> tuple[str, str]:
    fate = "no longer reported" if finding.fate == "unreported" else finding.fate.replace("_", " ")
    verb = "" if finding.fate == "new" else " was"
    impact = "" if finding.impact is None else f", impact{verb} {error(finding.impact)}"
    return fate, f"{finding.title} ({finding.cause}{impact})"
