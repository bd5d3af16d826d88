"""A loss that the emulation does not reproduce is not the format's. All that can be said is where it first jumps."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from reports.records.trace import Finding
from reports.text import count
from tracer.analysis import thresholds
from tracer.analysis.causes.unknown import Unknown
from tracer.analysis.evidence import Evidence
from tracer.analysis.feedback import emulate_steps
from tracer.analysis.measure import MeasureJob, Measurement, measure_batch
from tracer.analysis.shape_probe import probe_shapes
from tracer.analysis.trials import TrialRunner, whole_trial
from tracer.core.case import Case
from tracer.core.protocols import Jump, Unit

_MOST_PLACES = 3


def emulation_short_of(runner: TrialRunner, evidence: Evidence, samples: Sequence[int]) -> Measurement | None:
    """The emulation by itself on the measured samples, if it falls short of the target's loss there. Else None."""
    setup, data = runner.case.setup, runner.case.data
    if setup.target is None:
        return None
    least = evidence.total_error / thresholds.REPRODUCED
    trial = whole_trial(setup.points)
    # A few samples nearly always settle it.
    if trial and runner.run("The emulation alone", {trial: trial}, samples)[trial].size >= least:
        return None
    if runner.case.state and emulate_steps(runner.case, setup.points).size >= least:
        return None
    (shape_probe,) = runner.workers.map("First look", probe_shapes, data.split([0], 1))
    jobs = [MeasureJob(batch, shape_probe, False) for batch in evidence.batches]
    emulation = sum(runner.workers.map("The emulation alone", _emulate_batch, jobs), Measurement())
    return None if emulated_error(emulation) >= evidence.measured_error / thresholds.REPRODUCED else emulation


def _emulate_batch(case: Case, job: MeasureJob) -> Measurement:
    return measure_batch(replace(case, setup=replace(case.setup, target=None)), job)


def emulated_error(emulation: Measurement) -> float:
    return emulation.traced.size if emulation.traced else 0.0


def unexplained_loss(case: Case, evidence: Evidence, emulation: Measurement) -> Finding:
    cause, alone = Unknown(), emulated_error(emulation)
    text = (
        f"At the outputs the target is {_off(evidence.measured_error)}, and the emulation by itself is {_off(alone)}."
    )
    figures = {"total_error": evidence.measured_error, "emulated_error": alone}
    drifts = {name: tally.cumulative.size for name, tally in evidence.tallies.items() if tally.cumulative}
    names: tuple[str, ...] = ()
    kind, where = "nowhere", "No unit shows where the two diverge."
    for unit in case.model.units:
        tally = emulation.units.get(unit.name)
        expected = tally.cumulative.size if tally and tally.cumulative else math.inf
        if drifts.get(unit.name, 0) > max(thresholds.REPRODUCED * expected, thresholds.SUSPECT * evidence.tolerance):
            names, kind = tuple(one.name for one in stretch_before(unit, case.model.units, drifts)), ""
            where = (
                f"The error first jumps at {unit.name}: free-running, the target is {_off(drifts[unit.name])} there, "
                f"and the emulation is {_off(expected)}."
            )
            if unread := next(filter(None, (evidence.tallies[n].facts.unread for n in names if n in drifts)), None):
                kind, where = "unread", f"{where} {unread}"
            break
    remedy = cause.remedy(kind, case.setup.target)
    return cause.finding(names, f"{text} {where} The cause is not known.", remedy, None, figures, kind)


def stretch_before(last: Unit, units: Sequence[Unit], seen: Collection[str]) -> list[Unit]:
    """A unit and all that feed it, back to those in `seen`, in execution order."""
    found, wanted = [last], set(last.inputs)
    for unit in reversed(units):
        if unit.name not in seen and unit is not last and not wanted.isdisjoint(unit.outputs):
            found.append(unit)
            wanted.update(unit.inputs)
    return found[::-1]


def jump_findings(case: Case) -> list[Finding]:
    """Stretches of the same operations, such as the layers of a transformer, make one finding."""
    cause, target = Unknown(), case.setup.target
    ops = {unit.name: unit.op for unit in case.model.units}
    groups: dict[tuple[str, ...], list[Jump]] = defaultdict(list)
    for jump in target.jumps() if target else ():
        groups[tuple(ops[name] for name in jump.units)].append(jump)
    findings: list[Finding] = []
    for first, *later in groups.values():
        text = (
            f"The error {'also' if findings else 'first'} jumps at {first.place}. On the same inputs, the target "
            f"is {_off(first.error)} there, and the emulation is {_off(first.emulated_error)}."
        )
        if len(first.units) > 1:
            text += f" The target shows nothing inside the {len(first.units)} units that lead to it."
        if later:
            places = ", ".join(jump.place for jump in later[:_MOST_PLACES])
            text += f" It jumps again in {count(len(later), 'later place')}, starting with {places}."
        names = [name for jump in (first, *later) for name in jump.units]
        figures = {"rel_l2_target": first.error, "rel_l2_emu": first.emulated_error}
        remedy = cause.remedy("stretch" if len(first.units) > 1 else "", target)
        findings.append(cause.finding(names, f"{text} The cause is not known.", remedy, None, figures))
    return findings


def _off(error: float) -> str:
    return "exact" if not error else f"off by {error:.2g}" if math.isfinite(error) else "broken"
