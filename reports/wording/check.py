"""A check in the words that every renderer uses."""

from collections import Counter
from typing import get_args

from reports.records.check import CheckReport, CheckResult, Status
from reports.text import count
from reports.wording.closeness import HEADINGS, figure_cell, goal_line
from reports.wording.trace import finding_tags, places
from reports.wording.verdict import Level

LEVELS: dict[Status, Level] = {"PASS": "good", "FAIL": "bad", "XFAIL": "warn", "XPASS": "warn", "ERROR": "bad"}
COMMANDS = ("Mend", "Trace")  # the labels of details that are for a shell
_PLACES = 3


def check_verdict(report: CheckReport) -> tuple[Level, str, str]:
    found = Counter(result.status for result in report.results)
    tally = ", ".join(f"{found[status]} {status}" for status in get_args(Status) if found[status])
    summary = f"{count(len(report.results), 'check')}: {tally}."
    if report.suite is None and len(report.results) == 1:
        only = report.results[0]
        summary = f"{only.name} against {only.model}" + (
            f", on {count(only.samples, 'sample')}." if only.samples else "."
        )
    if report.passed:
        return "warn" if found["XPASS"] else "good", "Pass", summary
    return "bad", "Error" if found["ERROR"] else "Fail", summary


def result_grid(report: CheckReport) -> tuple[list[str], list[list[str]]]:
    """The headings and cells of the figures that any result has."""
    figures = ["rel_l2", "pcc", "cosine", "max_abs"]
    figures += [
        name
        for name in ("agreement", "accuracy", "metric")
        if any(getattr(r, name) is not None for r in report.results)
    ]
    return [HEADINGS[name] for name in figures], [[figure_cell(r, name) for name in figures] for r in report.results]


def details(result: CheckResult) -> list[tuple[str, str]]:
    """Labelled lines that say why a result is what it is."""
    lines = [("Reason", reason) for reason in result.reasons]
    lines += [("Goal", goal_line(goal)) for goal in result.goals if goal.met and not result.is_broken]
    if result.known_limit is not None:
        but = {"XPASS": " It now passes: remove xfail.", "FAIL": " That excuses no NaN, infinity or failure to run."}
        lines.append(("Known", f"{result.known_limit.rstrip('.')}.{but.get(result.status, '')}"))
    if finding := result.finding:
        names, left_out = places(finding, _PLACES)
        lines += [
            ("Finding", f"{finding.title} ({', '.join(finding_tags(finding))})"),
            ("Where", ", ".join(names) + (f" and {count(left_out, 'more unit')}" if left_out else "")),
            ("Why", finding.evidence),
            ("Fix", finding.advice),
            *([("Mend", finding.command)] if finding.command else []),
        ]
    return lines + ([("Trace", result.trace_command)] if result.trace_command else [])


def explained(report: CheckReport, everything: bool = False) -> list[CheckResult]:
    """The results whose details are shown. A suite's passes need none."""
    return [result for result in report.results if everything or report.suite is None or result.status != "PASS"]


def check_notes(report: CheckReport) -> list[str]:
    """Each note once, with the checks that it is about unless that is all of them."""
    about: dict[str, list[str]] = {}
    for result in report.results:
        emulated = ["Only emulated: no runtime ran it."] * result.emulated
        for note in (*emulated, *result.notes):
            about.setdefault(note, []).append(result.title)
    return [
        note if len(titles) == len(report.results) else f"{note} ({_some(titles)})" for note, titles in about.items()
    ]


def _some(titles: list[str]) -> str:
    return "; ".join(titles[:2]) + (f"; and {len(titles) - 2} more" if len(titles) > 2 else "")
