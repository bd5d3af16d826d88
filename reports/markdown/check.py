"""A check as Markdown."""

from reports.markdown.parts import bullets, code, document, prose, table
from reports.records.check import CheckReport, CheckResult
from reports.text import count
from reports.wording.check import COMMANDS, check_notes, check_verdict, details, explained, result_grid

_MOST_EXPLAINED = 20


def check_markdown(report: CheckReport) -> str:
    _, title, summary = check_verdict(report)
    headings, cells = result_grid(report)
    rows = (
        [f"**{r.status}**", code(r.model), code(r.name), *row] for r, row in zip(report.results, cells, strict=True)
    )
    results = explained(report)
    return document(
        f"## {title}",
        prose(summary),
        table(["", "model", "checked", *headings], rows, words=[0, 1, 2]),
        *map(_details, results[:_MOST_EXPLAINED]),
        f"And {count(len(results) - _MOST_EXPLAINED, 'more check')}." if len(results) > _MOST_EXPLAINED else "",
        bullets("Notes", check_notes(report)),
    )


def _details(result: CheckResult) -> str:
    lines = (
        f"- {label}: {code(text) if label in ('Where', *COMMANDS) else prose(text)}" for label, text in details(result)
    )
    return f"### {result.status}: {code(result.title)}\n\n" + "\n".join(lines)
