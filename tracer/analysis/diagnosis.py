"""Why a unit hurts: which of its roundings causes the error, and what about the values there."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracer.analysis import thresholds
from tracer.analysis.causes import CAUSES, Cause, Effect, PointValues, Symptom
from tracer.analysis.causes.unknown import Unknown, not_emulated
from tracer.analysis.causes.values import telling_rows
from tracer.analysis.feedback import state_tensors
from tracer.analysis.flips import find_flips
from tracer.analysis.impact import Impact
from tracer.analysis.measure import Tally
from tracer.analysis.trials import Perturbation, Trial, TrialRunner, perturb
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.core.protocols import Point, Step, Unit, visit_units
from tracer.metrics.comparing import compare_taps
from tracer.metrics.stats import Sums


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    symptom: Symptom
    tensor: str | None  # where the rounding is; None where it cannot be seen
    role: str | None
    share: float  # of the unit's impact that is this fault's, where the target adds a fault of its own
    point: Point | None = None
    impact: float = 0.0  # of that rounding alone, on the samples that were looked at


@dataclass(frozen=True)
class _Look:
    local: Sums  # the unit's output with the one perturbation on
    symptoms: Sequence[tuple[int, Cause, Symptom]]  # with their points; for each point the likeliest first
    scalars: Mapping[int, tuple[str, float]]  # by point: constants of one value that rounding changes


@dataclass(frozen=True)
class _Telling:
    samples: tuple[int, ...]  # that carry nearly all of a unit's impact
    factor: float = 1.0  # its impact on all that are looked at, over that on these


def diagnose(
    runner: TrialRunner,
    perturbations: Mapping[str, Perturbation],
    impacts: Mapping[str, Impact],
    samples: Sequence[int],
    thorough: bool = False,
    tallies: Mapping[str, Tally] | None = None,
) -> dict[str, Diagnosis]:
    """A unit whose impact is all the target's own doing gets no diagnosis: that is no matter of format.

    `tallies` are of all the data, and tell how far a tensor reaches outside these samples.
    """
    points = runner.case.setup.points
    pieces = {name: _pieces(perturbation, points.get(name) or ()) for name, perturbation in perturbations.items()}
    telling = {
        name: _Telling(tuple(samples)) if thorough else _telling_samples(impacts[name], samples) for name in pieces
    }
    sizes = _piece_sizes(runner, pieces, impacts, len(samples), telling, thorough)
    worst, shares = {}, {}
    for name, split in pieces.items():
        if roundings := [piece for piece in split if piece.points]:
            worst[name] = max(roundings, key=sizes.__getitem__)
            shares[name] = _share_of_rounding(
                [sizes[piece] for piece in roundings], sizes.get(Perturbation(name, (), True), 0)
            )
    peaks = _peaks(runner, [points[name][at] for name, piece in worst.items() for at in piece.points], tallies)
    looks = _look(runner, worst, {name: impacts[name].size for name in worst}, peaks, samples, telling)
    confirmed = _confirm(runner, looks, {name: sizes[perturbation] for name, perturbation in worst.items()}, telling)
    seen = {}
    for name, look in looks.items():
        proven = [(at, c, s) for at, c, s in look.symptoms if Perturbation(name, (at,), region=s.region) in confirmed]
        seen[name] = proven + [(at, cause, symptom) for at, cause, symptom in look.symptoms if not symptom.region]
    open_cases = {name: worst[name] for name in looks if not seen[name] or seen[name][0][2].is_fallback}
    can_decide = tallies is None or any(tally.decides for tally in tallies.values())
    flips, diagnoses = find_flips(runner, open_cases if can_decide else {}, samples), {}
    state = state_tensors(runner.case)
    for name, look in looks.items():
        at = seen[name][0][0] if seen[name] else worst[name].points[0]
        point, readers = points[name][at], _ops_after(runner.case.model.units, name)
        scalar, is_state = look.scalars.get(at), point.tensor in state
        effect = Effect(
            point, look.local.size, sizes[worst[name]], impacts[name].scores, flips.get(name), scalar, readers, is_state
        )
        effects = [(cause, symptom) for cause in CAUSES.values() if (symptom := cause.in_effect(effect))]
        definite = [(cause, symptom) for cause, symptom in effects if not symptom.is_fallback]
        cause, symptom = (definite or [entry[1:] for entry in seen[name]] or effects)[0]
        diagnoses[name] = Diagnosis(cause, symptom, point.tensor, point.role, shares[name], point, effect.impact)
    for name in perturbations.keys() - points.keys():
        unread = (
            target.describe(runner.case.model.units[runner.positions[name]]).unread
            if (target := runner.case.setup.target)
            else None
        )
        diagnoses[name] = Diagnosis(Unknown(), not_emulated(unread), None, None, 1.0)
    return {name: diagnoses[name] for name in perturbations if name in diagnoses}


def _ops_after(units: Sequence[Unit], name: str) -> set[str]:
    reached = [unit for unit in units if unit.name == name]
    for _ in range(thresholds.NEIGHBOUR_HOPS):
        taps = {tap for unit in reached for tap in unit.outputs}
        reached += [unit for unit in units if not taps.isdisjoint(unit.inputs)]
    return {unit.op for unit in reached}


def _peaks(runner: TrialRunner, points: Sequence[Point], tallies: Mapping[str, Tally] | None) -> dict[str, float]:
    """By tensor, the value furthest from 0 in all of the data. Of the model's inputs, only for static scales."""
    if tallies is None:
        return {}
    units, data = runner.case.model.units, runner.case.data
    spreads = ((unit, tallies[unit.name].golden) for unit in units if unit.name in tallies and len(unit.outputs) == 1)
    peaks = {unit.outputs[0]: max(spread.low, spread.high, key=abs) for unit, spread in spreads if spread}
    inputs = {tap for unit in units for tap in unit.inputs} - {tap for unit in units for tap in unit.outputs}
    wanted = inputs & {point.tensor for point in points if point.rounder.encoding.scaling == "static"}
    for batch in runner.batches(range(len(data))) if wanted else ():
        for name, values in data.load(batch).feed.items():
            if name in wanted and values.size:
                peaks[name] = max(peaks.get(name, 0.0), float(values.min()), float(values.max()), key=abs)
    return peaks


def _pieces(perturbation: Perturbation, points: Sequence[Point]) -> list[Perturbation]:
    """What the target adds, each activation by itself, and the constants together."""
    groups = defaultdict(list)
    for position in perturbation.points:
        groups[None if points[position].is_constant else points[position].tensor].append(position)
    pieces = [Perturbation(perturbation.unit, tuple(group)) for group in groups.values()]
    return [Perturbation(perturbation.unit, (), True), *pieces] if perturbation.mismatch else pieces


def _piece_sizes(
    runner: TrialRunner,
    pieces: Mapping[str, Sequence[Perturbation]],
    impacts: Mapping[str, Impact],
    count: int,
    telling: Mapping[str, _Telling],
    thorough: bool,
) -> dict[Perturbation, float]:
    """The impact of each piece. Where screening has the whole on `count` samples, the last piece is what remains."""
    wholes = {name: impacts[name].history.get(count, math.inf) for name in pieces}
    inferred = {name for name, split in pieces.items() if wholes[name] < math.inf and (len(split) == 1 or not thorough)}
    trials = [piece for name, split in pieces.items() for piece in split[: -1 if name in inferred else None]]
    sizes = _sizes(runner, "Which rounding", trials, telling)
    for name in inferred:
        *others, last = pieces[name]
        sizes[last] = math.sqrt(max(wholes[name] ** 2 - sum(sizes[piece] ** 2 for piece in others), 0))
    return sizes


def _telling_samples(impact: Impact, samples: Sequence[int]) -> _Telling:
    """A unit's impact often comes from one sample, and the others then say nothing of its cause."""
    rounds = {span: size for span, size in impact.rounds.items() if span.stop <= len(samples)}
    squares = {span: len(span) * size**2 for span, size in rounds.items()}
    span = max(squares, key=squares.__getitem__, default=range(0))
    whole = impact.history.get(len(samples), math.inf)
    if whole < math.inf and squares.get(span, 0) > thresholds.TELLING * sum(squares.values()):
        return _Telling(tuple(samples[at] for at in span), whole / rounds[span])
    return _Telling(tuple(samples))


def _sizes(
    runner: TrialRunner, stage: str, trials: Sequence[Perturbation], telling: Mapping[str, _Telling]
) -> dict[Perturbation, float]:
    """Returns the impact of each, as it would be on all the samples that are looked at."""
    by_samples: dict[tuple[int, ...], dict[Perturbation, Trial]] = defaultdict(dict)
    for trial in trials:
        by_samples[telling[trial.unit].samples][trial] = (trial,)
    return {
        trial: scores.size * telling[trial.unit].factor
        for samples, chosen in by_samples.items()
        for trial, scores in runner.run(stage, chosen, samples).items()
    }


def _share_of_rounding(roundings: Sequence[float], mismatch: float) -> float:
    rounding = math.hypot(*roundings)
    if not mismatch or math.isinf(rounding):
        return 1.0
    return rounding / math.hypot(rounding, mismatch)


def _look(
    runner: TrialRunner,
    perturbations: Mapping[str, Perturbation],
    impacts: Mapping[str, float],
    peaks: Mapping[str, float],
    samples: Sequence[int],
    telling: Mapping[str, _Telling],
) -> dict[str, _Look]:
    """The symptoms come from the batch that suffers most."""
    looks: dict[str, _Look] = {}
    sizes: dict[str, float] = {}
    causes = tuple(CAUSES.values())  # sent along, since a worker elsewhere has only the built-in ones
    jobs = []
    for batch in runner.batches(samples):
        if own := {name: one for name, one in perturbations.items() if set(batch) & set(telling[name].samples)}:
            jobs.append((batch, own, impacts, peaks, causes))
    for results in runner.workers.map("Causes", _look_at_batch, jobs):
        for name, look in results.items():
            local = looks[name].local + look.local if name in looks else look.local
            is_worse = look.local.size > sizes.get(name, -1.0)
            looks[name] = replace(look if is_worse else looks[name], local=local)
            sizes[name] = max(look.local.size, sizes.get(name, 0.0))
    return looks


def _look_at_batch(
    case: Case,
    job: tuple[tuple[int, ...], Mapping[str, Perturbation], Mapping[str, float], Mapping[str, float], Sequence[Cause]],
) -> dict[str, _Look]:
    samples, perturbations, impacts, peaks, causes = job
    writers = {name: unit for unit in case.model.units for name in unit.outputs}
    looks = {}
    state = state_tensors(case)

    def visit(step: Step) -> None:
        perturbation = perturbations[step.unit.name]
        local = compare_taps(step.outputs, perturb(case.setup, perturbation, step))
        is_magnified = impacts[perturbation.unit] >= thresholds.MAGNIFIED * local.size
        symptoms, scalars = [], {}
        for position in perturbation.points:
            point = case.setup.points[perturbation.unit][position]
            writer = writers.get(point.tensor)
            try:
                exact, rounded = step.exact(point), step.rounded(point)
            except CannotRun:
                continue
            if isinstance(exact, np.ndarray) and exact.size:
                part = ""
                if (rows := telling_rows(point, exact)) is not None:
                    exact, rounded, part = exact[rows], rounded[rows], f" (in {len(rows):,} of its {len(exact):,} rows)"
                # A tensor's layout may be known from either side of it.
                axis = max((writer or step.unit).channel_axis, step.unit.channel_axis)
                values = PointValues(
                    point,
                    exact,
                    rounded,
                    axis,
                    bool(writer and writer.joins),
                    is_magnified,
                    peaks.get(point.tensor),
                    point.tensor in state,
                )
                if point.is_constant and exact.size == 1 and exact.item() != rounded.item():
                    scalars[position] = str(exact.reshape(())[()]), rounded.item()
                with np.errstate(all="ignore"):
                    found = [
                        (position, cause, replace(symptom, evidence=symptom.evidence + part))
                        for cause in causes
                        for symptom in cause.in_values(values)
                    ]
                symptoms += sorted(found, key=lambda entry: entry[2].is_fallback)
        looks[perturbation.unit] = _Look(local, symptoms, scalars)

    visit_units(case.model, case.data.load(samples), perturbations, visit)
    return looks


def _confirm(
    runner: TrialRunner, looks: Mapping[str, _Look], sizes: Mapping[str, float], telling: Mapping[str, _Telling]
) -> set[Perturbation]:
    """A few values out of range, or subnormal, are common and mostly harmless. Round only those, and see."""
    trials = [
        Perturbation(name, (position,), region=symptom.region)
        for name, look in looks.items()
        for position, _, symptom in look.symptoms
        if symptom.region
    ]
    found = _sizes(runner, "Checking causes", trials, telling)
    return {trial for trial, size in found.items() if size and size >= thresholds.CONFIRMED * sizes[trial.unit]}
