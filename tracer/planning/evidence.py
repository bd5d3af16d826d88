"""How much each group hurts, how much of that each remedy leaves, and why."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from reports.records.plan import Remedy
from tracer.analysis import thresholds
from tracer.analysis.causes import Cause, mismatch_in
from tracer.analysis.diagnosis import diagnose
from tracer.analysis.impact import Impact
from tracer.analysis.measure import MeasureJob, Measurement, Tally, measure_batch
from tracer.analysis.screening import on_one_scale, screen
from tracer.analysis.shape_probe import ShapeProbe
from tracer.analysis.thresholds import Round
from tracer.analysis.trials import Key, Perturbation, TrialRunner
from tracer.core.case import Case
from tracer.core.protocols import Point
from tracer.metrics.scores import Scores
from tracer.planning.estimates import Estimates
from tracer.planning.groups import Fix, QuantizerGroup
from tracer.planning.remedies import propose

_TRIALS_AT_ONCE = 96  # between two looks at the clock


class Evidence:
    def __init__(
        self,
        case: Case,
        runner_for: Callable[[Case], TrialRunner],
        shape_probe: ShapeProbe,
        groups: Sequence[QuantizerGroup],
        remedies: Collection[Remedy],
        size: Callable[[Scores], float],
    ) -> None:
        """`size` is the error that the goals are about. `case` has the search's samples."""
        self._runner, self._runner_for = runner_for(case), runner_for
        self._shapes, self._groups, self._remedies = shape_probe, groups, remedies
        self._size = size
        count = min(len(case.data), thresholds.PLAN_EXACT_SAMPLES)
        self.is_cheap = shape_probe.values_per_sample * count * len(groups) <= thresholds.CHEAP_SCAN
        self._rounds: Sequence[Round] = [Round(count)] if self.is_cheap else thresholds.PLAN_ROUNDS
        self._tallies: dict[str, Tally] = {}
        self._seen: set[int] = set()
        self._first: list[int] = []
        self._floats = [Fix(group) for group in groups]
        self.impacts: dict[QuantizerGroup, float] = {}
        self._leftovers: dict[Fix, float] = {}

    def measure(self, worst_first: Sequence[int]) -> tuple[list[Fix], Estimates] | None:
        """On the worst sample and others at random. None if the worst one has been looked at before."""
        if worst_first[0] in self._seen:
            return None
        is_first = not self._seen
        order = list(
            dict.fromkeys([worst_first[0], *(range(len(self._runner.case.data)) if is_first else worst_first)])
        )
        rounds = self._rounds if is_first else thresholds.PLAN_ROUNDS[:1]
        leaders = order[: rounds[0].samples]
        self._seen.update(leaders)
        self._first = self._first or order
        self._find_mismatches(leaders if self.is_cheap else leaders[:1])
        perturbations = {group: perturbation for group in self._groups if (perturbation := self._perturbation(group))}
        early, sizes = self._screen(self._runner, perturbations, order, rounds)
        # Later samples were picked for their error, so they count only for their share of the search's.
        share = 1 if is_first else len(leaders) / len(self._runner.case.data)
        for group, size in sizes.items():
            self.impacts[group] = math.hypot(self.impacts.get(group, 0.0), size * math.sqrt(share))
        if set(self._remedies) - {"float"}:
            self._try_remedies(order, early)
        floats = [
            fix
            for fix in self._floats
            if fix.group in perturbations or self._runner.case.setup.points.get(fix.group.unit)
        ]
        options = [*(floats if "float" in self._remedies else ()), *self._leftovers]
        return options, Estimates(dict(self.impacts), dict(self._leftovers))

    def _find_mismatches(self, samples: Sequence[int]) -> None:
        if self._runner.case.setup.target is not None:
            jobs = [MeasureJob(batch, self._shapes, False) for batch in self._runner.batches(samples)]
            start = Measurement(self._tallies)
            self._tallies = sum(self._runner.workers.map("Measuring units", measure_batch, jobs), start).units

    def _perturbation(self, group: QuantizerGroup) -> Perturbation | None:
        tally = self._tallies.get(group.unit)
        is_opaque = group.unit not in self._runner.case.setup.points
        is_mismatch = group.tensor is None and tally is not None and (is_opaque or bool(tally.kernel_mismatches))
        return Perturbation(group.unit, group.positions, is_mismatch) if group.positions or is_mismatch else None

    def _screen(
        self,
        runner: TrialRunner,
        perturbations: Mapping[Key, Perturbation],
        order: Sequence[int],
        rounds: Sequence[Round],
    ) -> tuple[dict[Key, float], dict[Key, float]]:
        """The impacts after the first round, and in the end."""
        histories = screen(runner, "roundings", perturbations, order, rounds, self._size, _TRIALS_AT_ONCE)
        sizes = {key: {count: self._size(scores) for count, scores in one.items()} for key, one in histories.items()}
        return {key: history[min(history)] for key, history in sizes.items()}, on_one_scale(sizes)

    def _try_remedies(self, order: Sequence[int], early: dict[QuantizerGroup, float]) -> None:
        """Each is run beside the rounding that it replaces, on the same samples, and only their ratio is kept."""
        case, tried = self._runner.case, {fix.group for fix in self._leftovers}
        ranked = sorted((group for group, size in self.impacts.items() if size), key=lambda group: -self.impacts[group])
        weights, activations = ([group for group in ranked if bool(group.tensor) == kind] for kind in (False, True))
        worth = (
            ranked if self.is_cheap else weights[: thresholds.MOST_WEIGHTS] + activations[: thresholds.MOST_ACTIVATIONS]
        )
        groups = [group for group in worth if group not in tried]
        batches = self._runner.batches(order[: None if self.is_cheap else thresholds.RANGE_SAMPLES])
        proposed = propose(case, groups, self._remedies, batches, may_clip=self.is_cheap)
        fixes = [fix for fix in proposed if fix.remedy in self._remedies]
        points: dict[str, list[Point]] = {}
        perturbations: dict[Fix, Perturbation] = {}
        for fix in fixes:
            ours, theirs = points.setdefault(fix.group.unit, []), case.setup.points[fix.group.unit]
            start = len(ours)
            ours += [fix.replacements.get(position, theirs[position]) for position in fix.group.positions]
            perturbations[fix] = Perturbation(fix.group.unit, tuple(range(start, len(ours))))
        changed = replace(case, setup=replace(case.setup, points=points))
        runner = self._runner_for(changed)
        rounds = self._rounds[:1]
        known = early if order is self._first else {}
        plain = {
            fix.group: perturbation
            for fix in fixes
            if fix.group not in known and (perturbation := self._perturbation(fix.group))
        }
        after, before = (
            self._screen(runner, perturbations, order, rounds)[1],
            known | self._screen(self._runner, plain, order, rounds)[1],
        )
        best: dict[tuple[QuantizerGroup, Remedy], Fix] = {}
        for fix in sorted(fixes, key=after.__getitem__):
            most = thresholds.RANGE_LEAVES if fix.remedy == "range" else thresholds.REMEDY_LEAVES
            is_worth_it = after[fix] < most * before[fix.group]
            if is_worth_it and best.setdefault((fix.group, fix.remedy), fix) is fix:
                scale = self.impacts[fix.group] / before[fix.group]
                self._leftovers[fix] = after[fix] * (scale if 0 < scale < math.inf else 1)

    def reasons(self, groups: Collection[QuantizerGroup]) -> dict[QuantizerGroup, tuple[Cause, str]]:
        """The cause and the evidence, for those that matter most."""
        ranked = sorted((group for group in groups if self.impacts.get(group)), key=lambda group: -self.impacts[group])
        found: dict[QuantizerGroup, tuple[Cause, str]] = {}
        left = ranked[: None if self.is_cheap else thresholds.MOST_EXPLAINED]
        samples = self._first[: self._rounds[0].samples if self.is_cheap else thresholds.EXPLAINING_SAMPLES]
        units = {unit.name: unit for unit in self._runner.case.model.units}
        while left:  # a diagnosis takes one perturbation for each unit
            turn = {group.unit: group for group in reversed(left)}
            left = [group for group in left if turn[group.unit] != group]
            perturbations = {
                unit: perturbation for unit, group in turn.items() if (perturbation := self._perturbation(group))
            }
            known = {
                unit: Impact(Scores(), len(samples), {len(samples): self.impacts[turn[unit]]}) for unit in perturbations
            }
            diagnoses = diagnose(self._runner, perturbations, known, samples, thorough=True)
            for unit, perturbation in perturbations.items():
                if unit in diagnoses and diagnoses[unit].share >= thresholds.FORMAT_SHARE:
                    found[turn[unit]] = diagnoses[unit].cause, diagnoses[unit].symptom.evidence
                elif perturbation.mismatch and (fault := mismatch_in(units[unit], self._tallies[unit])):
                    found[turn[unit]] = fault[0], fault[1].summary
        return found
