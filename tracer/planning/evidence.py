"""Sensitivity by runs: how much each group of roundings hurts, how much of that each remedy leaves, and why."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from reports.records.plan import Change, Remedy
from tracer.analysis import thresholds
from tracer.analysis.causes import Cause, mismatch_in
from tracer.analysis.causes.runtime import RuntimeFault
from tracer.analysis.diagnosis import diagnose
from tracer.analysis.impact import Impact
from tracer.analysis.measure import MeasureJob, Measurement, Tally, measure_batch
from tracer.analysis.screening import on_one_scale, screen
from tracer.analysis.thresholds import Round
from tracer.analysis.trials import Key, Perturbation, TrialRunner
from tracer.core.errors import InputError
from tracer.core.protocols import Point
from tracer.metrics.scores import Scores
from tracer.planning import explain
from tracer.planning.estimates import FixEstimates
from tracer.planning.groups import Fix, Plan, QuantizerGroup, with_fixes
from tracer.planning.pins import kept_by
from tracer.planning.remedies import propose
from tracer.planning.space import SearchSpace
from tracer.planning.trials import Outcome

_TRIALS_AT_ONCE = 96  # between two looks at the clock
_WRONG_FUSION = (
    'the target holds in strict fp16, as "before" shows, but fails in a default session, where the runtime\'s '
    "optimizer merges this unit with a neighbour"
)


class RoundingSensitivity:
    def __init__(self, space: SearchSpace) -> None:
        case, shape_probe, groups = space.searched, space.shape_probe, space.groups
        self._space, self._runner, self._runner_for = space, space.runner_for(case), space.runner_for
        self._shapes, self._groups, self._remedies = shape_probe, groups, space.options.remedies
        self._size, self.pinned = space.split.error, self._pins()
        count = min(len(case.data), thresholds.PLAN_EXACT_SAMPLES)
        self.is_cheap = shape_probe.values_per_sample * count * len(groups) <= thresholds.CHEAP_SCAN
        self._rounds: Sequence[Round] = [Round(count)] if self.is_cheap else thresholds.PLAN_ROUNDS
        self._tallies: dict[str, Tally] = {}
        self._seen: set[int] = set()
        self._first: list[int] = []
        self._floats = [Fix(group) for group in groups]
        self.impacts: dict[QuantizerGroup, float] = {}
        self._leftovers: dict[Fix, float] = {}

    def _pins(self) -> Plan:
        space, (layout, options) = self._space, (self._space.layout, self._space.options)
        if both := [unit for unit in space.kept if unit in space.low]:
            raise InputError(f"--keep and --keep-low both match {both[0]!r}. Make one of the patterns narrower.")
        fixes = layout.in_float(space.kept) + (kept_by(options.saved, layout) if options.saved else [])
        # A unit that has no rounding is in float already.
        fixes = [fix for fix in fixes if layout.points.get(fix.group.unit, True) or fix.group.unit in options.keep]
        for unit in (fix.group.unit for fix in fixes):
            if (reason := space.backend.obstacle(unit)) and unit in options.keep:
                raise InputError(f"{unit} cannot be kept in float, as {reason}. Name the units around it.")
        return with_fixes(frozenset(), [fix for fix in fixes if not space.backend.obstacle(fix.group.unit)])

    def measure(self, outcome: Outcome) -> tuple[list[Fix], FixEstimates] | None:
        """Measures on the worst sample and on others at random, unless the worst one has been looked at before."""
        places = {sample: at for at, sample in enumerate(self._space.samples)}
        worst_first = [places[sample] for sample in outcome.worst_first]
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
        pinned, low = {fix.group for fix in self.pinned}, set(self._space.low)
        allowed = [
            fix
            for fix in (*(floats if "float" in self._remedies else ()), *self._leftovers)
            if fix.group not in pinned and low.isdisjoint({fix.group.unit, *self._space.costs.price(fix).in_float})
        ]
        return allowed, FixEstimates(dict(self.impacts), dict(self._leftovers))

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

    def changes(self, plan: Plan, as_it_is: Outcome, with_reasons: bool) -> Sequence[Change]:
        space = self._space
        culprits = {fix: self._culprit(fix) for fix in space.in_order(plan)}
        reasons = self._reasons(culprits.values()) if with_reasons and plan else {}
        if as_it_is.is_optimizer_fault:
            reasons = dict.fromkeys(culprits.values(), (RuntimeFault(), _WRONG_FUSION))
        return explain.changes(culprits, self.pinned, space.layout, space.costs, self.impacts, reasons)

    def _culprit(self, fix: Fix) -> QuantizerGroup:
        """Returns the worst of the groups that a fix changes."""
        groups = self._space.layout.groups[fix.group.unit] if fix.is_operation_in_float else ()
        inputs = [group for group in groups if group.part == "input"]
        return max([fix.group, *inputs], key=lambda group: self.impacts.get(group, 0.0))

    def _reasons(self, groups: Collection[QuantizerGroup]) -> dict[QuantizerGroup, tuple[Cause, str]]:
        """Returns the cause and its evidence, for the groups that matter most."""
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
