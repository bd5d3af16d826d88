"""Why a unit hurts: which of its roundings does the harm, and what about the values there."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracer.analysis.impact import Impact
from tracer.analysis.symptoms import Symptom, subject, symptoms_of
from tracer.analysis.trials import Perturbation, TrialRunner, perturb
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.core.protocols import Point, Step
from tracer.metrics.outputs import compare_taps
from tracer.metrics.stats import Sums

_AMPLIFIED = 5  # impact over local error
_MAGNIFIED = 3
_USUAL_ERROR = 0.03  # of a unit in 8 bits


@dataclass(frozen=True)
class Diagnosis:
    symptom: Symptom
    tensor: str | None  # where the rounding is; None where it cannot be seen
    role: str | None
    share: float  # of the unit's impact that is this fault's, where the target adds a fault of its own


@dataclass(frozen=True)
class _Look:
    local: Sums  # the unit's output with the one loss on
    symptoms: Mapping[int, Sequence[Symptom]]  # by point


def diagnose(
    lab: TrialRunner,
    losses: Mapping[str, Perturbation],
    impacts: Mapping[str, Impact],
    samples: Sequence[int],
    thorough: bool = False,
) -> dict[str, Diagnosis]:
    """A unit whose harm is all the target's own doing gets no diagnosis: that is no matter of format."""
    points = lab.case.setup.points
    pieces = {name: _pieces(loss, points.get(name) or ()) for name, loss in losses.items()}
    sizes = _piece_sizes(lab, pieces, impacts, samples, thorough)
    worst, shares = {}, {}
    for name, split in pieces.items():
        if roundings := [piece for piece in split if piece.points]:
            worst[name] = max(roundings, key=sizes.__getitem__)
            shares[name] = _share_of_rounding(
                [sizes[piece] for piece in roundings], sizes.get(Perturbation(name, (), True), 0)
            )
    looks = _look(lab, worst, {name: impacts[name].size for name in worst}, samples)
    confirmed = _confirm(lab, looks, {name: sizes[loss] for name, loss in worst.items()}, samples)
    diagnoses = {}
    for name, look in looks.items():
        found = [(position, symptom) for position, symptoms in look.symptoms.items() for symptom in symptoms]
        proven = [(at, s) for at, s in found if s.region and Perturbation(name, (at,), region=s.region) in confirmed]
        position, symptom = next(iter(proven + [(at, s) for at, s in found if not s.region]), (None, None))
        point = points[name][worst[name].points[0] if position is None else position]
        if impacts[name].harm.resized and look.local.size < _USUAL_ERROR:
            symptom = _flipped_shape(point, look.local.size)
        symptom = symptom or _plain_loss(point, look.local.size, sizes[worst[name]])
        diagnoses[name] = Diagnosis(symptom, point.tensor, point.role, shares[name])
    for name in losses.keys() - points.keys():
        evidence = (
            "the target rounds inside this unit, where it cannot be emulated, so the cause is not known more closely"
        )
        diagnoses[name] = Diagnosis(Symptom("resolution", "opaque", evidence), None, None, 1.0)
    return {name: diagnoses[name] for name in losses if name in diagnoses}


def _pieces(loss: Perturbation, points: Sequence[Point]) -> list[Perturbation]:
    """What the target adds, each activation by itself, and the constants together."""
    groups = defaultdict(list)
    for position in loss.points:
        groups[None if points[position].role in ("weight", "bias") else points[position].tensor].append(position)
    pieces = [Perturbation(loss.unit, tuple(group)) for group in groups.values()]
    return [Perturbation(loss.unit, (), True)] * loss.departure + pieces


def _piece_sizes(
    lab: TrialRunner,
    pieces: Mapping[str, Sequence[Perturbation]],
    impacts: Mapping[str, Impact],
    samples: Sequence[int],
    thorough: bool,
) -> dict[Perturbation, float]:
    """The impact of each piece. Where the race has the whole on these samples, the last piece is what remains."""
    wholes = {name: impacts[name].history.get(len(samples), math.inf) for name in pieces}
    inferred = {name for name, split in pieces.items() if wholes[name] < math.inf and (len(split) == 1 or not thorough)}
    trials = {piece: (piece,) for name, split in pieces.items() for piece in split[: -1 if name in inferred else None]}
    sizes = {piece: harm.size for piece, harm in lab.run("Which rounding", trials, samples).items()}
    for name in inferred:
        *others, last = pieces[name]
        sizes[last] = math.sqrt(max(wholes[name] ** 2 - sum(sizes[piece] ** 2 for piece in others), 0))
    return sizes


def _share_of_rounding(roundings: Sequence[float], departure: float) -> float:
    rounding = math.hypot(*roundings)
    if not departure or math.isinf(rounding):
        return 1.0
    return rounding / math.hypot(rounding, departure)


def _look(
    lab: TrialRunner, losses: Mapping[str, Perturbation], impacts: Mapping[str, float], samples: Sequence[int]
) -> dict[str, _Look]:
    """The symptoms come from the batch that suffers most."""
    looks: dict[str, _Look] = {}
    sizes: dict[str, float] = {}
    jobs = [(batch, losses, impacts) for batch in lab.batches(samples)] if losses else []
    for results in lab.workers.map("Causes", _look_at_batch, jobs):
        for name, look in results.items():
            local = looks[name].local + look.local if name in looks else look.local
            is_worse = look.local.size > sizes.get(name, -1.0)
            looks[name] = _Look(local, look.symptoms if is_worse else looks[name].symptoms)
            sizes[name] = max(look.local.size, sizes.get(name, 0.0))
    return looks


def _look_at_batch(
    case: Case, job: tuple[tuple[int, ...], Mapping[str, Perturbation], Mapping[str, float]]
) -> dict[str, _Look]:
    samples, losses, impacts = job
    writers = {name: unit for unit in case.model.units for name in unit.outputs}
    looks = {}

    def visit(step: Step) -> None:
        loss = losses.get(step.unit.name)
        if loss is None:
            return
        local = compare_taps(step.outputs, perturb(case.setup, loss, step))
        is_magnified = impacts[loss.unit] >= _MAGNIFIED * local.size
        symptoms = {}
        for position in loss.points:
            point = case.setup.points[loss.unit][position]
            writer = writers.get(point.tensor)
            try:
                exact, rounded = step.exact(point), step.rounded(point)
            except CannotRun:
                continue
            if isinstance(exact, np.ndarray):
                # A tensor's layout may be known from either side of it.
                axis = max((writer or step.unit).channel_axis, step.unit.channel_axis)
                symptoms[position] = symptoms_of(
                    point, exact, rounded, axis, bool(writer and writer.joins), is_magnified
                )
        looks[loss.unit] = _Look(local, symptoms)

    case.model.golden(case.data.load(samples), visit)
    return looks


def _confirm(
    lab: TrialRunner, looks: Mapping[str, _Look], sizes: Mapping[str, float], samples: Sequence[int]
) -> set[Perturbation]:
    """A few values out of range, or subnormal, are common and mostly harmless. Round only those, and see."""
    partial_losses = [
        Perturbation(name, (position,), region=symptom.region)
        for name, look in looks.items()
        for position, symptoms in look.symptoms.items()
        for symptom in symptoms
        if symptom.region is not None
    ]
    harms = lab.run("Checking causes", {loss: (loss,) for loss in partial_losses}, samples)
    return {loss for loss, harm in harms.items() if harm.size and harm.size >= 0.6 * sizes[loss.unit]}


def _plain_loss(point: Point, local: float, impact: float) -> Symptom:
    rounding = f"rounding {subject(point)} to {point.rounder.label}"
    if math.isinf(local):
        evidence = f"{rounding} breaks the unit's result, as a value that becomes 0 does under a Log or a Div"
        return Symptom("amplification", "", evidence)
    start, figures = f"{rounding} changes the unit's result by", {"local_rel_l2": local}
    # Its own error must be no more than is usual for 8 bits, or the format is to blame after all.
    if local < _USUAL_ERROR and impact >= _AMPLIFIED * local > 0:
        if math.isinf(impact):
            return Symptom(
                "amplification", "", f"{start} only rel-L2 {local:.2g}, and that breaks what follows", figures
            )
        evidence = f"{start} only rel-L2 {local:.2g}, and what follows magnifies that {impact / local:,.0f} times"
        return Symptom("amplification", "", evidence, figures | {"magnification": impact / local})
    return Symptom(
        "resolution", "", f"{start} rel-L2 {local:.2g}; the range suits the values, but the steps are coarse", figures
    )


def _flipped_shape(point: Point, local: float) -> Symptom:
    evidence = (
        f"rounding {subject(point)} to {point.rounder.label} changes the unit's result by only rel-L2 {local:.2g}, "
        "but a length or a count is decided from it further on, where any error can tip the decision"
    )
    return Symptom("amplification", "shape", evidence, {"local_rel_l2": local})
