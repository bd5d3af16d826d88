"""Reports as flat rows, for pandas and for spreadsheets."""

import csv
import io
from collections.abc import Sequence
from dataclasses import asdict

from reports.records.check import CheckReport
from reports.records.closeness import FIGURES, TASK_FIGURES, Closeness
from reports.records.diff import DiffReport
from reports.records.plan import PlanReport
from reports.records.record import Row
from reports.records.side_by_side import SideBySideReport
from reports.records.sweep import SweepReport
from reports.records.trace import FLAT_FIELDS, TraceReport, finding_numbers
from reports.text import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


def trace_rows(report: TraceReport) -> list[Row]:
    """One a unit, in execution order."""
    found = finding_numbers(report)
    return [
        {
            "name": unit.name,
            "op": unit.op,
            "block": unit.block,
            "position": position,
            "rank": unit.rank,
            "impact": unit.impact,
            "impact_samples": unit.impact_samples,
            **{flat: getattr(unit, flat) for flat in FLAT_FIELDS},
            "gain_target": unit.target.gain if unit.target else None,
            "gain_emu": unit.emulated.gain if unit.emulated else None,
            "finding": found.get(unit.name),
            "cause": report.findings[found[unit.name] - 1].cause if unit.name in found else None,
            "missing": " ".join(f"{flat}:{why}" for flat, why in unit.missing.items()) or None,
            "impact_estimated": unit.impact_estimated,
        }
        for position, unit in enumerate(report.units)
    ]


def diff_rows(report: DiffReport) -> list[Row]:
    parts = {"output": report.outputs, "unit": report.units}
    return [{"part": part, **asdict(change)} for part, changes in parts.items() for change in changes]


def side_by_side_rows(report: SideBySideReport) -> list[Row]:
    return [{"configuration": one.name, **row} for one in report.configurations for row in trace_rows(one.trace)]


def plan_rows(report: PlanReport) -> list[Row]:
    """One for each change, in execution order."""
    return [asdict(change) | {"nodes": " ".join(change.nodes)} for change in report.changes]


def sweep_rows(report: SweepReport) -> list[Row]:
    rows = []
    for row in report.rows:
        flat: Row = {
            "name": row.name,
            "source": row.source,
            "size_bytes": row.size_bytes,
            "compression": row.compression,
        }
        for size in report.rows[0].latency_ms:
            flat[f"latency_ms_{size}"] = row.latency_ms.get(size)
            flat[f"latency_q1_ms_{size}"], flat[f"latency_q3_ms_{size}"] = row.latency_quartiles_ms.get(
                size, (None, None)
            )
        flat |= {"relative_latency": row.relative_latency, **_metrics(row), "unbeaten": row.unbeaten}
        rows.append(flat | {"meets_goal": row.meets_goal, "recommended": row.name == report.recommended})
    return rows


def check_rows(report: CheckReport) -> list[Row]:
    return [
        {
            "model": result.model,
            "name": result.name,
            "status": result.status,
            "goals": " ".join(goal.goal for goal in result.goals),
            "samples": result.samples,
            **_metrics(result),
            "reasons": "; ".join(result.reasons) or None,
            "known_limit": result.known_limit,
            "cause": result.finding.cause if result.finding else None,
            "unit": next(iter(result.finding.units), None) if result.finding else None,
        }
        for result in report.results
    ]


def _metrics(run: Closeness) -> Row:
    names = (*FIGURES, "nan_count", "inf_count", "reshaped", "emulated", "error", "error_node", *TASK_FIGURES)
    return {name: getattr(run, name) for name in names}


def to_csv(rows: Sequence[Row]) -> str:
    buffer = io.StringIO()
    # Text is always quoted, so that a spreadsheet which splits at semicolons does not split a name.
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([rows[0]] if rows else [])
    writer.writerows([_cell(value) for value in row.values()] for row in rows)
    return buffer.getvalue()


def _cell(value: str | float | None) -> str | float | None:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
