"""A plan on a terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.text import Text

from reports.records.plan import Change, PlanReport, Settings
from reports.terminal.parts import bullets, headline, labelled, plain, sections, table
from reports.text import count, printable
from reports.view import View
from reports.wording import plan as words
from reports.wording.names import shorten
from reports.wording.trace import origin

_FIGURES_WIDTH = 60
_REASONS = 3
_CURVE_POINTS = 6


@dataclass(frozen=True)
class _Changes:
    changes: Sequence[Change]
    in_full: bool

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        labels = shorten((change.unit for change in self.changes), max(options.max_width - _FIGURES_WIDTH, 24))
        rows = ([plain(labels[one.unit], "cyan"), *map(plain, words.change_cells(one))] for one in self.changes)
        yield table(words.CHANGE_HEADINGS, rows, words=3)
        yield plain(words.CHANGES, "dim")
        firsts = list({change.cause: change for change in reversed(self.changes) if change.cause}.values())
        explained = self.changes if self.in_full else words.by_impact(firsts)[:_REASONS]
        yield labelled((("•", plain(f"{labels[c.unit]}: {words.reason(c)}", "dim")) for c in explained), gap=1)


def plan_screen(report: PlanReport, view: View) -> RenderableType:
    in_full = view.top is None
    shown = words.by_impact(report.changes)[: view.top]
    title = count(len(report.changes), "change")
    if len(shown) < len(report.changes):
        title += f"; the {len(shown)} that matter most (--all lists them)"
    curve = table(*words.curve_table(report, None if in_full else _CURVE_POINTS), words=0)
    return sections(
        headline(*words.verdict(report)),
        Group(table(*words.goal_table(report), words=2), *(plain(line, "dim") for line in words.remarks(report))),
        bullets("In the way", report.obstacles, style="bold red"),
        table(*words.footprint_table(report)),
        Group(plain(title, "bold"), _Changes(shown, in_full)) if shown else None,
        Group(plain("Error against cost", "bold"), curve, plain(words.CURVE, "dim")) if len(report.curve) > 1 else None,
        _settings(report.settings, in_full),
        bullets("Warnings", report.warnings, style="bold yellow"),
        bullets("Notes", report.notes),
        labelled((label, plain(text, "dim")) for label, text in origin(report) if in_full or label != "Versions"),
    )


def _settings(settings: Settings | None, in_full: bool) -> RenderableType | None:
    if settings is None:
        return None
    if not in_full:
        return plain("--all shows this plan as settings for ONNX Runtime's own tools.", "dim")
    # Unwrapped, so that it can be pasted.
    code = (Text(printable(line), no_wrap=True, overflow="ignore") for line in settings.code.splitlines())
    gaps = bullets("Where that differs", settings.gaps)
    return Group(plain(f"For {settings.tool}", "bold"), *code, *filter(None, [gaps]))
