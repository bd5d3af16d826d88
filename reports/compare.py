"""Works out what got better or worse between two traces."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from reports.errors import ReportError
from reports.layouts.criteria import shortfall
from reports.measures import MEASURES
from reports.records.diff import NOISE, DiffReport, Direction, Fate, FindingChange, MetricChange
from reports.records.measures import BROKEN, Missing, severity
from reports.records.trace import Finding, OutputReport, PointReport, TraceReport, UnitReport
from reports.text import error_or_mark, printable

DEFAULT_THRESHOLD = 0.1
# An impact measured on another number of samples moves for that reason alone, so it must double to count.
_RESAMPLED_THRESHOLD = 1.0
# A unit is listed only if its impact reaches this share of the tolerance in one of the reports.
_NOTABLE = 0.1

_Error = tuple[float | None, Missing | None]
_Rounding = tuple[str | float | None, ...]
_ABSENT: _Error = (None, "not_measured")


def compare(before: TraceReport, after: TraceReport, names: tuple[str, str], threshold: float) -> DiffReport:
    """`threshold` is the share by which an error may grow. `names` says where the two reports came from."""
    if not 0 <= threshold < math.inf:
        raise ReportError(f"The threshold is {threshold}. Give a share of 0 or more, such as 0.1 for 10%.")
    successors = _successors(before, after)
    if before.units and after.units and not any(successors.values()):
        raise ReportError(f"{names[0]} and {names[1]} share no unit and no node. Give two reports of one model.")
    outputs = tuple(_output_changes(before, after, threshold))
    # Impacts in two measures, as from before and after an output's task was known, cannot be compared.
    units = _unit_changes(before, after, successors, threshold) if before.impact_measure == after.impact_measure else {}
    findings = tuple(_finding_changes(before, after, successors, units))
    notable = _NOTABLE * before.tolerance
    if scaled := next((unit for unit in before.units if unit.task_error and unit.impact), None):
        power = 2 if scaled.impact_measure in ("kl", "cosine_distance") else 1  # those go as a squared error
        notable = (scaled.impact or 0) * (notable / (scaled.task_error or 1)) ** power
    changed = [unit for unit in units.values() if unit.direction != "same" and max(_sizes(unit)) >= notable]
    return DiffReport(
        before=names[0],
        after=names[1],
        threshold=threshold,
        regressions=(*_newly_lost(before, after), *_regressions(outputs, findings)),
        outputs=outputs,
        findings=findings,
        units=tuple(sorted(changed, key=_movement, reverse=True)),
        impact_measure=after.impact_measure,
        notes=tuple(_differences(before, after)),
        samples=after.samples,
        after_output=next(iter(after.judged_outputs), None),
        not_checked=after.not_checked,
        before_provenance=before.provenance,
        after_provenance=after.provenance,
    )


def _size(error: _Error) -> float | None:
    return math.inf if error[1] in BROKEN else error[0]


def _sizes(change: MetricChange) -> tuple[float, float]:
    return _size((change.before, change.before_missing)) or 0, _size((change.after, change.after_missing)) or 0


def _movement(change: MetricChange) -> float:
    before, after = _sizes(change)
    return 0 if before == after else abs(after - before)


def _direction(before: _Error, after: _Error, threshold: float) -> Direction:
    old, new = _size(before), _size(after)
    if old is None or new is None:
        return "same" if old is new else "new" if old is None else "gone"
    if new > old * (1 + threshold) + NOISE:
        return "worse"
    return "better" if old > new * (1 + threshold) + NOISE else "same"


def _change(name: str, before: _Error, after: _Error, direction: Direction) -> MetricChange:
    return MetricChange(
        name=name,
        direction=direction,
        before=before[0],
        before_missing=before[1],
        after=after[0],
        after_missing=after[1],
    )


def _output_error(output: OutputReport | None) -> _Error:
    size = severity(output) if output else None
    if output is None or size is None:
        return _ABSENT
    if size == math.inf:
        return None, "shape_mismatch" if output.why_missing("rel_l2") == "shape_mismatch" else "not_finite"
    return size, None


def _text_error(output: OutputReport | None) -> _Error:
    return _output_error(output) if output is None or output.wer is None else (output.wer, None)


def _small_channel_error(output: OutputReport) -> _Error:
    if output.small_channel is None:
        return _ABSENT
    return output.small_channel_rel_l2, "not_finite" if output.small_channel_rel_l2 is None else None


def _output_changes(before: TraceReport, after: TraceReport, threshold: float) -> Iterator[MetricChange]:
    old, new = ({output.name: output for output in report.outputs} for report in (before, after))
    old_strict, new_strict = ({output.name: output for output in report.traced_outputs} for report in (before, after))
    for name in old | new:
        rows = {name: (_output_error(old.get(name)), _output_error(new.get(name)))}
        if name in old and name in new:
            # A pooled norm, or a runtime that skips roundings, can hide a change. These count past the tolerance.
            hidden = {f"{name}, small channel": (_small_channel_error(old[name]), _small_channel_error(new[name]))}
            if name in old_strict or name in new_strict:
                hidden[f"{name}, unit by unit"] = (
                    _output_error(old_strict.get(name, old[name])),
                    _output_error(new_strict.get(name, new[name])),
                )
            rows |= {
                label: pair
                for label, pair in hidden.items()
                if _ABSENT not in pair and max(_size(error) or 0 for error in pair) > before.tolerance
            }
        is_text = any(one.wer is not None and severity(one) is None for one in (old.get(name), new.get(name)) if one)
        if is_text:
            rows = {name: (_text_error(old.get(name)), _text_error(new.get(name)))}
        for label, (was, now) in rows.items():
            change = _change(label, was, now, _direction(was, now, threshold))
            yield replace(change, measure="wer") if is_text else change


def _successors(before: TraceReport, after: TraceReport) -> dict[str, list[UnitReport]]:
    """For each earlier unit, the later ones with its name or its nodes: another target cuts a model differently."""
    by_name = {unit.name: unit for unit in after.units}
    by_node = {node: unit for unit in after.units for node in unit.nodes}
    successors = {}
    for unit in before.units:
        found = [by_name.get(unit.name), *(by_node.get(node) for node in unit.nodes)]
        successors[unit.name] = list({other.name: other for other in found if other}.values())
    return successors


def _impact(unit: UnitReport | None) -> _Error:
    return (unit.impact, unit.missing.get("impact")) if unit else _ABSENT


def _identity(point: PointReport) -> _Rounding:
    return point.tensor, point.format, point.grid_low, point.grid_high, point.step_low, point.step_high


def _owners(report: TraceReport) -> dict[_Rounding, set[str]]:
    owners: dict[_Rounding, set[str]] = defaultdict(set)
    for unit in report.units:
        for point in unit.points:
            if point.owned:
                owners[_identity(point)].add(unit.name)
    return dict(owners)


def _donors(unit: UnitReport, owners: Mapping[_Rounding, set[str]]) -> set[str]:
    """The units that had this one's rounding points before. A rounding belongs to its writer or to its reader."""
    formerly = (owners.get(_identity(point), set()) for point in unit.points if point.owned)
    return {name for names in formerly if unit.name not in names for name in names}


def _only_took_over(
    unit: UnitReport, later: UnitReport, owners: Mapping[_Rounding, set[str]], threshold: float
) -> bool:
    """Whether nothing is new in a unit but rounding points that were a neighbour's."""

    def has_grown(was: float | None, now: float | None) -> bool:
        return _direction((was, None), (now, None), threshold) == "worse"

    earlier = {_identity(point): point for point in unit.points if point.role in ("weight", "bias")}
    owned = {_identity(point): point for point in later.points if point.owned}
    # A correct kernel differs from the emulation by ties, which is less than the format's own error.
    kernel = max(unit.rel_l2_target_vs_emu or 0, later.rel_l2_emu or 0)
    return (
        bool(_donors(later, owners))
        and owned.keys() <= owners.keys()
        and not any(has_grown(earlier[key].rel_l2, point.rel_l2) for key, point in owned.items() if key in earlier)
        and not has_grown(kernel, severity(later.target_vs_emulated) if later.target_vs_emulated else None)
    )


def _unit_changes(
    before: TraceReport, after: TraceReport, successors: Mapping[str, list[UnitReport]], threshold: float
) -> dict[str, MetricChange]:
    was_blamed, is_blamed = ({name for item in report.findings for name in item.units} for report in (before, after))
    changes, owners = {}, _owners(before)
    for unit in before.units:
        later = min(successors[unit.name], key=lambda other: other.rank, default=None)
        alike = later is not None and later.impact_samples == unit.impact_samples
        direction = _direction(
            _impact(unit), _impact(later), threshold if alike else max(threshold, _RESAMPLED_THRESHOLD)
        )
        if direction == "worse" and later is not None and _only_took_over(unit, later, owners, threshold):
            direction = "same"
        cleared = is_blamed.isdisjoint(other.name for other in successors[unit.name])
        harmless = ((later and later.task_error) or _size(_impact(later)) or 0) <= after.tolerance
        if direction == "better" and unit.name in was_blamed and cleared and harmless:
            direction = "mended"
        changes[unit.name] = _change(unit.name, _impact(unit), _impact(later), direction)
    followed = {other.name for others in successors.values() for other in others}
    for unit in after.units:
        if unit.name not in followed:
            changes[unit.name] = _change(unit.name, _ABSENT, _impact(unit), "new")
    return changes


def _finding_changes(
    before: TraceReport,
    after: TraceReport,
    successors: Mapping[str, list[UnitReport]],
    units: Mapping[str, MetricChange],
) -> Iterator[FindingChange]:
    owners = _owners(before)
    donors = {unit.name: _donors(unit, owners) for unit in after.units}

    def later_names(finding: Finding) -> set[str]:
        """A finding moves along with its rounding point."""
        heirs = {name for name, names in donors.items() if not names.isdisjoint(finding.units)}
        return heirs | {other.name for name in finding.units for other in successors.get(name, ())}

    known = {(finding.cause, name) for finding in before.findings for name in later_names(finding)}
    later_impacts = {unit.name: unit.impact for unit in after.units}
    for finding in after.findings:
        if not finding.units and all(old.cause != finding.cause for old in before.findings):
            yield FindingChange(fate="new", cause=finding.cause, title=finding.title, units=(), impact=finding.impact)
        if fresh := tuple(name for name in finding.units if (finding.cause, name) not in known):
            impact = finding.impact if fresh[0] == finding.units[0] else later_impacts.get(fresh[0])
            yield FindingChange(fate="new", cause=finding.cause, title=finding.title, units=fresh, impact=impact)
    blamed = {name for finding in after.findings for name in finding.units}
    for finding in before.findings:
        fixed = [name in units and units[name].direction == "mended" for name in finding.units]
        fate: Fate
        if not finding.units:
            fate = "remains" if any(new.cause == finding.cause for new in after.findings) else "unreported"
        elif later_names(finding) & blamed:
            fate = "partly_mended" if any(fixed) else "remains"
        else:
            fate = "mended" if all(fixed) else "partly_mended" if any(fixed) else "unreported"
        yield FindingChange(
            fate=fate, cause=finding.cause, title=finding.title, units=finding.units, impact=finding.impact
        )


def _newly_lost(before: TraceReport, after: TraceReport) -> Iterator[str]:
    """Answers can be lost while the rel-L2 hardly moves. Where that is the measure, its own change tells."""
    held = {output.name: output.task for output in before.outputs if output.verdict == "ok"}
    for output in after.outputs:
        missed = next((one for one in output.criteria if not one.met and one.value is not None), None)
        if (
            output.verdict == "lost"
            and held.get(output.name) == output.task
            and missed
            and "rel_l2" not in missed.measure
        ):
            yield f"Output {printable(output.name)} held before, and now {printable(shortfall(output))}."


def _regressions(outputs: tuple[MetricChange, ...], findings: tuple[FindingChange, ...]) -> Iterator[str]:
    for output in outputs:
        was, now = (
            error_or_mark(output.before, output.before_missing),
            error_or_mark(output.after, output.after_missing),
        )
        if output.direction == "worse":
            yield f"Output {printable(output.name)} went from {MEASURES[output.measure].label} {was} to {now}."
        elif output.direction == "gone":
            yield f"Output {printable(output.name)} is no longer measured."
    # Fixing a large fault uncovers smaller ones that were there all along.
    if not any(output.direction == "better" for output in outputs):
        for finding in findings:
            if finding.fate == "new":
                where = f" at {printable(finding.units[0])}" if finding.units else ""
                yield f"New finding{where}: {printable(finding.title).lower()}."


def _differences(before: TraceReport, after: TraceReport) -> Iterator[str]:
    """What else changed, and may explain a change."""
    old, new = before.provenance, after.provenance
    unlike = " The metrics may differ for that reason alone."
    pairs = [
        ("data", old.data, new.data, unlike),
        ("number of samples", str(before.samples), str(after.samples), unlike),
        ("source of the outputs", before.outputs_from, after.outputs_from, unlike),
        ("measure of impact", before.impact_measure, after.impact_measure, " So the units are not compared."),
        ("tolerance", str(before.tolerance), str(after.tolerance), " Findings depend on it."),
        ("model", old.model, new.model, ""),
        ("recipe", old.recipe, new.recipe, ""),
        ("runtime", old.runtime, new.runtime, ""),
        ("CPU", old.cpu, new.cpu, ""),
        *(
            (f"version of {name}", version, new.versions[name], "")
            for name, version in old.versions.items()
            if name in new.versions
        ),
    ]
    if before.samples == after.samples and old.positions != new.positions:
        was, now = (set(range(before.samples) if one.positions is None else one.positions) for one in (old, new))
        yield f"{len(now - was)} of the {after.samples} samples are other ones than before.{unlike}"
    for what, earlier, later, remark in pairs:
        if earlier != later:
            yield f"The {what} changed from '{earlier}' to '{later}'.{remark}"
