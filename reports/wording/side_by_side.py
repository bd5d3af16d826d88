"""Several traces in the tables that set them beside each other."""

from reports.records.side_by_side import SideBySideReport
from reports.records.trace import Measured
from reports.text import error_or_mark, figure
from reports.view import View, matching
from reports.wording.trace import mending_commands, origin, places
from reports.wording.verdict import verdict_of, worst_first

_SHARED = ("Model", "Data", "CPU")

Table = tuple[list[str], list[list[str]]]

LEGEND = (
    "Error is a unit's own rel-L2 on golden inputs: the target's, or with ~ the emulation's. Impact is the rel-L2 at "
    "the outputs when only that unit is in low precision."
)


def letter(position: int) -> str:
    return chr(ord("A") + position) if position < 26 else str(position + 1)


def summary_table(report: SideBySideReport) -> Table:
    """Each configuration at its worst output."""
    rows = []
    for position, configuration in enumerate(report.configurations):
        trace = configuration.trace
        worst = next(iter(worst_first(trace.outputs)), None)
        figures = [figure(worst, name) for name in ("rel_l2", "pcc", "max_abs")]
        rows.append([letter(position), configuration.name, verdict_of(trace).title, *figures])
    return ["", "configuration", "verdict", "rel-L2", "PCC", "max abs"], rows


def finding_lines(report: SideBySideReport) -> list[str]:
    lines = []
    for position, configuration in enumerate(report.configurations):
        for finding in configuration.trace.findings:
            names, left_out = places(finding, 3)
            where = ", ".join(names) + (f" and {left_out} more" if left_out else "")
            lines.append(f"{letter(position)}: {finding.cause} at {where}. {finding.evidence} {finding.advice}")
    return lines


def first_commands(report: SideBySideReport) -> list[tuple[str, str]]:
    """For each configuration, a title and the command that mends its worst finding."""
    return [
        (f"{letter(position)}: {title}", line)
        for position, configuration in enumerate(report.configurations)
        for title, line in mending_commands(configuration.trace.findings, 1)
    ]


def note_lines(report: SideBySideReport) -> list[str]:
    """Each once, with the configurations that it is about."""
    holders: dict[str, list[str]] = {}
    for position, configuration in enumerate(report.configurations):
        for note in (*configuration.trace.warnings, *configuration.trace.notes):
            holders.setdefault(note, []).append(letter(position))
    everyone = len(report.configurations)
    return [note if len(who) == everyone else f"{', '.join(who)}: {note}" for note, who in holders.items()]


def unit_table(report: SideBySideReport, view: View) -> Table:
    """The units or blocks that rank highest in any configuration."""
    columns = [{row.name: row for row in matching(one.trace, view)} for one in report.configurations]
    names = list(dict.fromkeys(name for column in columns for name in column))
    ranked = sorted(names, key=lambda name: min(column[name].rank for column in columns if name in column))[: view.top]
    shown = ranked if view.order == "impact" else list(filter(set(ranked).__contains__, names))
    headings = [f"{letter(at)} {what}" for at in range(len(columns)) for what in ("error", "impact")]
    rows = [[name, *(cell for column in columns for cell in _cells(column.get(name)))] for name in shown]
    return ["block" if view.blocks else "unit", *headings], rows


def _cells(row: Measured | None) -> tuple[str, str]:
    if row is None:
        return "-", "-"
    own = figure(row.target, "rel_l2") if row.target or not row.emulated else f"~{figure(row.emulated, 'rel_l2')}"
    return own, error_or_mark(row.impact, row.impact_missing)


def shared_origin(report: SideBySideReport) -> list[tuple[str, str]]:
    return [(label, text) for label, text in origin(report.configurations[0].trace) if label in _SHARED]
