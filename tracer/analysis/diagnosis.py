"""Why a unit hurts: which of its roundings causes the error, and what about the values there."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracer.analysis import thresholds
from tracer.analysis.causes import CAUSES, Cause, Effect, PointValues, Symptom
from tracer.analysis.causes.resolution import OPAQUE, Resolution
from tracer.analysis.impact import Impact
from tracer.analysis.trials import Perturbation, TrialRunner, perturb
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.core.protocols import Point, Step
from tracer.metrics.comparing import compare_taps
from tracer.metrics.stats import Sums


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    symptom: Symptom
    tensor: str | None  # where the rounding is; None where it cannot be seen
    role: str | None
    share: float  # of the unit's impact that is this fault's, where the target adds a fault of its own


@dataclass(frozen=True)
class _Look:
    local: Sums  # the unit's output with the one perturbation on
    symptoms: Sequence[tuple[int, Cause, Symptom]]  # with their points; for each point the likeliest first


def diagnose(
    runner: TrialRunner,
    perturbations: Mapping[str, Perturbation],
    impacts: Mapping[str, Impact],
    samples: Sequence[int],
    thorough: bool = False,
) -> dict[str, Diagnosis]:
    """A unit whose impact is all the target's own doing gets no diagnosis: that is no matter of format."""
    points = runner.case.setup.points
    pieces = {name: _pieces(perturbation, points.get(name) or ()) for name, perturbation in perturbations.items()}
    sizes = _piece_sizes(runner, pieces, impacts, samples, thorough)
    worst, shares = {}, {}
    for name, split in pieces.items():
        if roundings := [piece for piece in split if piece.points]:
            worst[name] = max(roundings, key=sizes.__getitem__)
            shares[name] = _share_of_rounding(
                [sizes[piece] for piece in roundings], sizes.get(Perturbation(name, (), True), 0)
            )
    looks = _look(runner, worst, {name: impacts[name].size for name in worst}, samples)
    confirmed = _confirm(runner, looks, {name: sizes[perturbation] for name, perturbation in worst.items()}, samples)
    diagnoses = {}
    for name, look in looks.items():
        proven = [(at, c, s) for at, c, s in look.symptoms if Perturbation(name, (at,), region=s.region) in confirmed]
        seen = proven + [(at, cause, symptom) for at, cause, symptom in look.symptoms if not symptom.region]
        point = points[name][seen[0][0] if seen else worst[name].points[0]]
        effect = Effect(point, look.local.size, sizes[worst[name]], impacts[name].scores)
        effects = [(cause, symptom) for cause in CAUSES.values() if (symptom := cause.in_effect(effect))]
        definite = [(cause, symptom) for cause, symptom in effects if not symptom.is_fallback]
        cause, symptom = (definite or [entry[1:] for entry in seen] or effects)[0]
        diagnoses[name] = Diagnosis(cause, symptom, point.tensor, point.role, shares[name])
    for name in perturbations.keys() - points.keys():
        diagnoses[name] = Diagnosis(Resolution(), OPAQUE, None, None, 1.0)
    return {name: diagnoses[name] for name in perturbations if name in diagnoses}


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
    samples: Sequence[int],
    thorough: bool,
) -> dict[Perturbation, float]:
    """The impact of each piece. Where screening has the whole on these samples, the last piece is what remains."""
    wholes = {name: impacts[name].history.get(len(samples), math.inf) for name in pieces}
    inferred = {name for name, split in pieces.items() if wholes[name] < math.inf and (len(split) == 1 or not thorough)}
    trials = {piece: (piece,) for name, split in pieces.items() for piece in split[: -1 if name in inferred else None]}
    sizes = {piece: scores.size for piece, scores in runner.run("Which rounding", trials, samples).items()}
    for name in inferred:
        *others, last = pieces[name]
        sizes[last] = math.sqrt(max(wholes[name] ** 2 - sum(sizes[piece] ** 2 for piece in others), 0))
    return sizes


def _share_of_rounding(roundings: Sequence[float], mismatch: float) -> float:
    rounding = math.hypot(*roundings)
    if not mismatch or math.isinf(rounding):
        return 1.0
    return rounding / math.hypot(rounding, mismatch)


def _look(
    runner: TrialRunner, perturbations: Mapping[str, Perturbation], impacts: Mapping[str, float], samples: Sequence[int]
) -> dict[str, _Look]:
    """The symptoms come from the batch that suffers most."""
    looks: dict[str, _Look] = {}
    sizes: dict[str, float] = {}
    causes = tuple(CAUSES.values())  # sent along, since a worker elsewhere has only the built-in ones
    jobs = [(batch, perturbations, impacts, causes) for batch in runner.batches(samples)] if perturbations else []
    for results in runner.workers.map("Causes", _look_at_batch, jobs):
        for name, look in results.items():
            local = looks[name].local + look.local if name in looks else look.local
            is_worse = look.local.size > sizes.get(name, -1.0)
            looks[name] = _Look(local, look.symptoms if is_worse else looks[name].symptoms)
            sizes[name] = max(look.local.size, sizes.get(name, 0.0))
    return looks


def _look_at_batch(
    case: Case, job: tuple[tuple[int, ...], Mapping[str, Perturbation], Mapping[str, float], Sequence[Cause]]
) -> dict[str, _Look]:
    samples, perturbations, impacts, causes = job
    writers = {name: unit for unit in case.model.units for name in unit.outputs}
    looks = {}

    def visit(step: Step) -> None:
        perturbation = perturbations.get(step.unit.name)
        if perturbation is None:
            return
        local = compare_taps(step.outputs, perturb(case.setup, perturbation, step))
        is_magnified = impacts[perturbation.unit] >= thresholds.MAGNIFIED * local.size
        symptoms = []
        for position in perturbation.points:
            point = case.setup.points[perturbation.unit][position]
            writer = writers.get(point.tensor)
            try:
                exact, rounded = step.exact(point), step.rounded(point)
            except CannotRun:
                continue
            if isinstance(exact, np.ndarray) and exact.size:
                # A tensor's layout may be known from either side of it.
                axis = max((writer or step.unit).channel_axis, step.unit.channel_axis)
                values = PointValues(point, exact, rounded, axis, bool(writer and writer.joins), is_magnified)
                with np.errstate(all="ignore"):
                    found = [(position, cause, symptom) for cause in causes for symptom in cause.in_values(values)]
                symptoms += sorted(found, key=lambda entry: entry[2].is_fallback)
        looks[perturbation.unit] = _Look(local, symptoms)

    case.model.golden(case.data.load(samples), visit)
    return looks


def _confirm(
    runner: TrialRunner, looks: Mapping[str, _Look], sizes: Mapping[str, float], samples: Sequence[int]
) -> set[Perturbation]:
    """A few values out of range, or subnormal, are common and mostly harmless. Round only those, and see."""
    regional = [
        Perturbation(name, (position,), region=symptom.region)
        for name, look in looks.items()
        for position, _, symptom in look.symptoms
        if symptom.region is not None
    ]
    scored = runner.run("Checking causes", {perturbation: (perturbation,) for perturbation in regional}, samples)
    return {
        perturbation
        for perturbation, scores in scored.items()
        if scores.size and scores.size >= thresholds.CONFIRMED * sizes[perturbation.unit]
    }
