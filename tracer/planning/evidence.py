"""How much each spot hurts, how much of that each remedy leaves, and why."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from reports.records.plan import Remedy
from reports.records.trace import Cause
from tracer.analysis.diagnosis import diagnose
from tracer.analysis.impact import Impact
from tracer.analysis.measure import MeasureJob, Measurement, Tally, measure_batch
from tracer.analysis.shape_probe import ShapeProbe
from tracer.analysis.trials import Perturbation, TrialRunner
from tracer.core.case import Case
from tracer.core.protocols import Point
from tracer.metrics.outputs import Scores
from tracer.planning.greedy_order import Estimates
from tracer.planning.groups import Fix, QuantizerGroup
from tracer.planning.remedies import propose

Key = TypeVar("Key", bound=Hashable)

# For each round: the samples that a spot has been run on after it, and how many spots go into it. The race is wider
# than a trace's, since a plan may need dozens of cheap spots.
_ROUNDS = ((2, math.inf), (8, 56), (20, 16))
_CHEAP_SCAN = 1_000_000_000  # values in all taps, times samples, times spots
_MOST_EXACT_SAMPLES = 64
_TRIALS_AT_ONCE = 96  # between two looks at the clock
_MOST_WEIGHTS, _MOST_ACTIVATIONS, _RANGE_SAMPLES = 96, 24, 32
_MOST_EXPLAINED, _EXPLAINING_SAMPLES = 64, 2


class Evidence:
    def __init__(
        self,
        case: Case,
        lab_for: Callable[[Case], TrialRunner],
        shape_probe: ShapeProbe,
        spots: Sequence[QuantizerGroup],
        remedies: Collection[Remedy],
        watched: Collection[str],
        pooled: bool,
    ) -> None:
        """Only the `watched` outputs count, and with `pooled` only as a whole. `case` has the search's samples."""
        self._lab, self._lab_for = lab_for(case), lab_for
        self._shapes, self._spots, self._remedies = shape_probe, spots, remedies
        self._watched, self._pooled = watched, pooled
        count = min(len(case.data), _MOST_EXACT_SAMPLES)
        self.is_cheap = shape_probe.values_per_sample * count * len(spots) <= _CHEAP_SCAN
        self._rounds: Sequence[tuple[int, float]] = [(count, math.inf)] if self.is_cheap else _ROUNDS
        self._tallies: dict[str, Tally] = {}
        self._seen: set[int] = set()
        self._first: list[int] = []
        self._floats = [Fix(spot) for spot in spots]
        self.impacts: dict[QuantizerGroup, float] = {}
        self._leftovers: dict[Fix, float] = {}

    def measure(self, worst_first: Sequence[int]) -> tuple[list[Fix], Estimates] | None:
        """On the worst sample and others at random. None if the worst one has been looked at before."""
        if worst_first[0] in self._seen:
            return None
        is_first = not self._seen
        order = list(dict.fromkeys([worst_first[0], *(range(len(self._lab.case.data)) if is_first else worst_first)]))
        rounds = self._rounds if is_first else _ROUNDS[:1]
        leaders = order[: int(rounds[0][0])]
        self._seen.update(leaders)
        self._first = self._first or order
        self._find_departures(leaders if self.is_cheap else leaders[:1])
        losses = {spot: loss for spot in self._spots if (loss := self._loss(spot))}
        early, sizes = self._race(self._lab, losses, order, rounds)
        for spot, size in sizes.items():
            self.impacts[spot] = max(size, self.impacts.get(spot, 0.0))
        if set(self._remedies) - {"float"}:
            self._try_remedies(order, early)
        floats = [fix for fix in self._floats if fix.spot in losses or self._lab.case.setup.points.get(fix.spot.unit)]
        options = [*floats * ("float" in self._remedies), *self._leftovers]
        return options, Estimates(dict(self.impacts), dict(self._leftovers))

    def _find_departures(self, samples: Sequence[int]) -> None:
        if self._lab.case.setup.target is not None:
            jobs = [MeasureJob(batch, self._shapes, False) for batch in self._lab.batches(samples)]
            start = Measurement(self._tallies)
            self._tallies = sum(self._lab.workers.map("Measuring units", measure_batch, jobs), start).units

    def _loss(self, spot: QuantizerGroup) -> Perturbation | None:
        tally = self._tallies.get(spot.unit)
        is_opaque = spot.unit not in self._lab.case.setup.points
        departs = spot.tensor is None and tally is not None and (is_opaque or bool(tally.kernel_mismatches))
        return Perturbation(spot.unit, spot.positions, departs) if spot.positions or departs else None

    def _size(self, harm: Scores) -> float:
        outputs = {name: sums for name, sums in harm.outputs.items() if name in self._watched}
        if self._pooled and not harm.failure:
            return max((output.sums.size for output in outputs.values()), default=0.0)
        return Scores(outputs, harm.failure).size

    def _race(
        self,
        lab: TrialRunner,
        losses: Mapping[Key, Perturbation],
        order: Sequence[int],
        rounds: Sequence[tuple[int, float]],
    ) -> tuple[dict[Key, float], dict[Key, float]]:
        """The impacts after the first round, and in the end."""
        early: dict[Key, float] = {}
        harms = dict.fromkeys(losses, Scores())
        racing, done = list(losses), 0
        for samples, kept in rounds:
            if done:
                sizes = {key: size for key in racing if 0 < (size := self._size(harms[key])) < math.inf}
                leaders = set(sorted(sizes, key=lambda key: -sizes[key])[: int(kept)])
                racing = [key for key in racing if key in leaders]
            for start in range(0, len(racing), _TRIALS_AT_ONCE):
                trials = {key: (losses[key],) for key in racing[start : start + _TRIALS_AT_ONCE]}
                stage = f"Impact of {len(racing)} roundings on {min(samples, len(order))} samples"
                for key, harm in lab.run(stage, trials, order[done:samples]).items():
                    harms[key] += harm
            done, early = samples, early or {key: self._size(harm) for key, harm in harms.items()}
        return early, {key: self._size(harm) for key, harm in harms.items()}

    def _try_remedies(self, order: Sequence[int], early: dict[QuantizerGroup, float]) -> None:
        """Each is run beside the rounding that it replaces, on the same samples, and only their ratio is kept."""
        case, tried = self._lab.case, {fix.spot for fix in self._leftovers}
        ranked = sorted((spot for spot, size in self.impacts.items() if size), key=lambda spot: -self.impacts[spot])
        weights, activations = ([spot for spot in ranked if bool(spot.tensor) == kind] for kind in (False, True))
        worth = ranked if self.is_cheap else weights[:_MOST_WEIGHTS] + activations[:_MOST_ACTIVATIONS]
        spots = [spot for spot in worth if spot not in tried]
        batches = self._lab.batches(order[: None if self.is_cheap else _RANGE_SAMPLES])
        proposed = propose(case, spots, self._remedies, batches, may_clip=self.is_cheap)
        fixes = [fix for fix in proposed if fix.remedy in self._remedies]
        points: dict[str, list[Point]] = {}
        losses: dict[Fix, Perturbation] = {}
        for fix in fixes:
            ours, theirs = points.setdefault(fix.spot.unit, []), case.setup.points[fix.spot.unit]
            start = len(ours)
            ours += [fix.replacements.get(position, theirs[position]) for position in fix.spot.positions]
            losses[fix] = Perturbation(fix.spot.unit, tuple(range(start, len(ours))))
        changed = replace(case, setup=replace(case.setup, points=points))
        lab = self._lab_for(changed)
        rounds = self._rounds[:1]
        known = early if order is self._first else {}
        plain = {fix.spot: loss for fix in fixes if fix.spot not in known and (loss := self._loss(fix.spot))}
        after, before = (
            self._race(lab, losses, order, rounds)[1],
            known | self._race(self._lab, plain, order, rounds)[1],
        )
        best: dict[tuple[QuantizerGroup, Remedy], Fix] = {}
        for fix in sorted(fixes, key=after.__getitem__):
            # A narrower range risks clipping on other samples, so it must gain much more than the other remedies.
            is_worth_it = after[fix] < (0.5 if fix.remedy == "range" else 0.9) * before[fix.spot]
            if is_worth_it and best.setdefault((fix.spot, fix.remedy), fix) is fix:
                scale = self.impacts[fix.spot] / before[fix.spot]
                self._leftovers[fix] = after[fix] * (scale if 0 < scale < math.inf else 1)

    def reasons(self, spots: Collection[QuantizerGroup]) -> dict[QuantizerGroup, tuple[Cause, str]]:
        """The cause and the evidence, for those that matter most."""
        ranked = sorted((spot for spot in spots if self.impacts.get(spot)), key=lambda spot: -self.impacts[spot])
        found: dict[QuantizerGroup, tuple[Cause, str]] = {}
        left = ranked[: None if self.is_cheap else _MOST_EXPLAINED]
        samples = self._first[: self._rounds[0][0] if self.is_cheap else _EXPLAINING_SAMPLES]
        while left:  # a diagnosis takes one loss for each unit
            turn = {spot.unit: spot for spot in reversed(left)}
            left = [spot for spot in left if turn[spot.unit] != spot]
            losses = {unit: loss for unit, spot in turn.items() if (loss := self._loss(spot))}
            known = {unit: Impact(Scores(), len(samples), {len(samples): self.impacts[turn[unit]]}) for unit in losses}
            diagnoses = diagnose(self._lab, losses, known, samples, thorough=True)
            for unit, loss in losses.items():
                if unit in diagnoses and diagnoses[unit].share >= 0.7:
                    found[turn[unit]] = diagnoses[unit].symptom.cause, diagnoses[unit].symptom.evidence
                elif loss.departure:
                    found[turn[unit]] = _departure(self._tallies[unit])
        return found


def _departure(tally: Tally) -> tuple[Cause, str]:
    if tally.graph_mismatches:
        return "graph_mismatch", "; ".join(tally.facts.differences[:2]) or "the target computes another function"
    return "runtime", f"the {', '.join(tally.facts.kernels) or 'target'} kernel differs from exact arithmetic"
