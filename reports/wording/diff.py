"""A diff in the words that every renderer uses."""

from collections.abc import Sequence

from reports.diff import Change, DiffReport, FindingChange
from reports.text import count, error_or_mark, number, printable
from reports.wording.trace import CAUSES
from reports.wording.verdict import Level


def diff_verdict(report: DiffReport) -> tuple[Level, str, str]:
    """The level, the title and the summary."""
    limit = f"{number(100 * report.threshold)}%"
    if report.regressions:
        more = f" And {len(report.regressions) - 1} more." if len(report.regressions) > 1 else ""
        return "bad", "Worse", f"{report.regressions[0]}{more} The threshold is {limit}."
    if all(output.before_missing == "not_measured" for output in report.outputs):
        return "warn", "No verdict", "No output was measured in both reports."
    better = sum(output.direction == "better" for output in report.outputs)
    if better:
        return "good", "Better", f"{count(better, 'output figure')} improved, and none got worse by more than {limit}."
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
    return fate, f"{CAUSES[finding.cause]} ({finding.cause})"
