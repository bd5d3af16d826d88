"""A check: each result, and why it is what it is."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import get_args

from reports.document import Block, Card, Code, Column, Document, Facts, Headline, Inline, Level, Name, Span, Table
from reports.layouts.closeness import goal_line, grounds, metric_columns
from reports.layouts.criteria import own_score
from reports.layouts.findings import finding_facts, finding_tags
from reports.layouts.parts import and_more, bullets, document, legend, made_from, more, task_metrics, with_lists
from reports.measures import LATENCY
from reports.records.check import CheckReport, CheckResult, Status
from reports.text import abridged, count
from reports.view import View

_LEVELS: dict[Status, Level] = {"PASS": "good", "FAIL": "bad", "ERROR": "bad"}
_URGENCY: tuple[Status, ...] = ("FAIL", "ERROR", "INCOMPLETE", "XPASS", "XFAIL", "PASS")


def layout(report: CheckReport, view: View) -> Document:
    # A suite's passes need no details.
    everything = report.suite is None or (view.form == "terminal" and not view.is_brief)
    explained = [result for result in report.results if everything or result.status != "PASS" or result.not_checked]
    explained.sort(key=lambda result: _URGENCY.index(result.status))
    shown = explained[: view.most(None, markdown=20)]
    headline, table = Headline(*_verdict(report), subject=report.provenance.model), _results(report, shown, view)
    rest = [
        more(len(explained) - len(shown), "check", view),
        bullets("Notes", _notes(report), view, view.top),
        made_from(report.provenance, view),
    ]
    if report.suite is None:
        facts = [Facts(lines) for result in shown if (lines := details(result, view))]
        steps = [Code([line], title) for result in shown for title, line in commands(result)]
        return document(replace(headline, blocks=[table, *facts]), *rest, steps=steps, view=view)
    cards = [_card(result, view) for result in shown]
    steps = [Code([line], f"{title}, for {one.title}") for one in shown for title, line in commands(one)][:1]
    if view.form == "terminal":  # A CI log is read from its end.
        return Document([table, *reversed(cards), *rest, replace(headline, lines=steps)])
    return document(replace(headline, blocks=[table]), *cards, *rest, steps=steps, view=view)


def _verdict(report: CheckReport) -> tuple[Level, str, str]:
    found = Counter(result.status for result in report.results)
    tally = ", ".join(f"{found[status]} {status}" for status in get_args(Status) if found[status])
    summary = f"{count(len(report.results), 'check')}: {tally}."
    if report.suite is None and len(report.results) == 1:
        only = report.results[0]
        summary = f"{only.name} against {only.model}" + (
            f", on {count(only.samples, 'sample')}." if only.samples else "."
        )
    if report.is_incomplete and report.verdict != "lost":
        if report.passed:
            return "warn", "Pass, but incomplete", summary
        return "warn", "Incomplete", f"{summary} That is no pass; --allow-incomplete accepts it."
    if report.passed:
        return "warn" if found["XPASS"] else "good", "Pass", summary
    return "bad", "Error" if found["ERROR"] else "Fail", summary


def _status(result: CheckResult) -> Span:
    return Span(result.status, _LEVELS.get(result.status, "warn"))


def _results(report: CheckReport, explained: Sequence[CheckResult], view: View) -> Table:
    """A result that is not explained below has its ground here."""
    results = report.results
    scores = ["agreement"] if any(result.has_classes for result in results) else []
    scores += [name for name in ("accuracy", "metric") if any(getattr(r, name) is not None for r in results)]
    errors = [*task_metrics(results), "rel_l2", "pcc", "cosine", "max_abs"]
    # On a phone only the first columns are in view.
    metrics = metric_columns(results, [*scores, *errors] if view.is_page else [*errors, *scores])
    names = [Name(result.title if report.suite else PurePath(result.name).name) for result in results]
    statuses = [_status(result) for result in results]
    told = set(map(id, explained))
    remarks = [Span("" if id(one) in told else "".join(grounds(one, one.samples)[:1]), "quiet") for one in results]
    columns = [Column("", statuses, words=True), Column("check", names, words=True), *metrics]
    return Table(columns, legend(metrics), remarks if any(one.text for one in remarks) else ())


def _card(result: CheckResult, view: View) -> Block:
    lines = details(result, view)
    blocks = [Facts(lines) if lines else None, *(Code([line], title) for title, line in commands(result))]
    return Card((_status(result), "  ", Name(result.title)), blocks)


def details(result: CheckResult, view: View) -> list[tuple[Inline, Inline]]:
    """Labelled lines that say why a result is what it is."""
    lines: list[tuple[Inline, Inline]] = [("Reason", with_lists(reason, view)) for reason in result.reasons]
    found = grounds(result, result.samples)
    lines += [("Ground", line) for line in found[: view.most(3)]]
    if left_out := len(found) - len(found[: view.most(3)]):
        lines.append(("Ground", and_more(f"{left_out:,} more", view)))
    lines += [("Goal", goal_line(goal)) for goal in result.goals if goal.met and goal.goal.startswith(LATENCY)]
    lines += [("Score", own_score(one)) for one in result.own_scores]
    lines += [("Not checked", with_lists(gap, view)) for gap in result.not_checked]
    if result.known_limit is not None:
        but = {"XPASS": " It now passes: remove xfail.", "FAIL": " That excuses no NaN, infinity or failure to run."}
        lines.append(("Known", f"{result.known_limit.rstrip('.')}.{but.get(result.status, '')}"))
    if finding := result.finding:
        lines.append(("Finding", f"{finding.title} ({', '.join(finding_tags(finding))})"))
        lines += finding_facts(finding, view).entries
    return lines


def commands(result: CheckResult) -> list[tuple[str, str]]:
    titled = [("To trace it", result.trace_command), ("To fix it", result.finding.command if result.finding else None)]
    titled += [(one.title, one.line) for one in result.next_commands]
    return [(title, line) for title, line in titled if line]


def _notes(report: CheckReport) -> list[str]:
    """Each note once, with the checks that it is about unless that is all of them."""
    about: dict[str, list[str]] = {}
    for result in report.results:
        emulated = ["Only emulated: no runtime ran it."] if result.emulated else []
        for note in (*emulated, *result.notes):
            about.setdefault(note, []).append(result.title)
    return [
        note if len(titles) == len(report.results) else f"{note} ({abridged(titles, 2)})"
        for note, titles in about.items()
    ]
