"""Joins the units that share one fault of the format, and decides which faults are worth a finding."""

import math
from collections.abc import Collection, Sequence

from reports.records.trace import Finding
from reports.text import count
from tracer.analysis import thresholds
from tracer.analysis.advice import Advisor
from tracer.analysis.causes.amplification import Amplification
from tracer.analysis.causes.resolution import Resolution
from tracer.analysis.causes.values import done_by
from tracer.analysis.diagnosis import diagnose
from tracer.analysis.evidence import Evidence, effect
from tracer.analysis.feedback import emulate_steps, state_tensors
from tracer.analysis.impact import Impact
from tracer.analysis.notes import off_by
from tracer.analysis.trials import TrialRunner


class FormatFaults:
    def __init__(
        self, runner: TrialRunner, evidence: Evidence, samples: Sequence[int], spoiled: Collection[str]
    ) -> None:
        self._case, self._evidence, self._target = runner.case, evidence, runner.case.setup.target
        self._units = {unit.name: unit for unit in runner.case.model.units}
        self._writers = {tap: unit for unit in self._units.values() for tap in unit.outputs}
        self._positions, self._sample_count = runner.positions, len(runner.case.data)
        impacts, tallies = evidence.impacts, evidence.tallies
        large = [
            name
            for name in evidence.ranked
            if name in impacts and impacts[name].size >= thresholds.SUSPECT * evidence.tolerance
        ]
        # Once a value is infinite, every unit after it overflows as well. Only the places where it starts are news.
        sources = [
            n for n in large if not tallies[n].inherited_overflows and (e := tallies[n].emulated) and e.is_broken
        ]
        start = min(map(self._positions.__getitem__, sources), default=math.inf)
        self._followers = {
            name for name in large if tallies[name].inherited_overflows and self._positions[name] > start
        }
        suspects = [name for name in large if name not in self._followers and name not in spoiled][
            : thresholds.MOST_SUSPECTS
        ]
        perturbations = {name: evidence.perturbations[name] for name in suspects}
        self._diagnoses = diagnose(runner, perturbations, impacts, samples, evidence.is_cheap, tallies)
        self._advisor = Advisor(runner, samples)

    def _size(self, name: str) -> float:
        impact, share = self._evidence.impacts[name], self._diagnoses[name].share
        return impact.size * impact.discount * share if share else 0.0

    def findings(self, is_explained: bool) -> list[Finding]:
        groups = [(math.hypot(*map(self._size, group)), group) for group in self._groups()]
        worst = max((weight for weight, _ in groups if math.isfinite(weight)), default=0.0)
        tolerance = self._evidence.tolerance

        def matters(weight: float, leader: str) -> bool:
            share = 1 if self._diagnoses[leader].cause.is_everywhere else thresholds.FORMAT_FINDING
            return weight >= max(tolerance * share, thresholds.MINOR * worst)

        # A much smaller fault of a kind that is reported already is counted there.
        echoes: dict[str, int] = {}
        kept: list[list[str]] = []
        for weight, group in groups:
            louder = next((other for other in kept if self._echoes(group[0], other[0])), None)
            if louder is not None:
                echoes[louder[0]] = echoes.get(louder[0], 0) + len(group)
            elif matters(weight, group[0]):
                kept.append(group)
        found = [self._finding(group, echoes.get(group[0], 0)) for group in kept]
        return found if found or is_explained else self._build_up() or self._spread_error()

    def _build_up(self) -> list[Finding]:
        """Each step is sound by itself, and the outputs are lost once the state is fed back."""
        case, total = self._case, self._evidence.total_error
        if not case.state or total <= thresholds.REPRODUCED * self._evidence.traced_error:
            return []
        state, points = state_tensors(case), case.setup.points
        names = [name for name in points if any(point.owned and point.tensor in state for point in points[name])]
        before = emulate_steps(case, points)
        after = emulate_steps(
            case,
            {name: () if name in names else [p for p in own if p.tensor not in state] for name, own in points.items()},
        )
        text = (
            f"With FP32's state, a step is off by {self._evidence.traced_error:.2g}. With the state fed back, the "
            f"emulation's error grows to {off_by(before)}"
        )
        cause = Amplification()
        if names and after.size < thresholds.HELPS * before.size:
            text += f"; with the state in float, it is {off_by(after)}."
            return [cause.finding(names, text, cause.remedy("state", self._target), before, {}, "state")]
        leaders = self._evidence.ranked[: thresholds.SPREAD_LEADERS]
        text += ". The state gathers the errors of all units, and these are the most sensitive."
        return [cause.finding(leaders, text, Resolution().remedy("", self._target), before, {}, "state")]

    def _echoes(self, name: str, leader: str) -> bool:
        ours, theirs = self._diagnoses[name], self._diagnoses[leader]
        is_alike = (ours.cause.name, ours.symptom.kind) == (theirs.cause.name, theirs.symptom.kind)
        return is_alike and self._size(name) < thresholds.MEMBER * self._size(leader) < math.inf

    def _groups(self) -> list[list[str]]:
        groups: list[list[str]] = []
        for name in sorted(self._diagnoses, key=lambda name: -self._size(name)):
            group = next((group for group in groups if self._belongs(name, group)), None)
            if group is None:
                groups.append([name])
            else:
                group.append(name)
        return groups

    def _belongs(self, name: str, group: Sequence[str]) -> bool:
        ours, leader = self._diagnoses[name], self._diagnoses[group[0]]
        if ours.cause.name != leader.cause.name:
            return False
        is_same_kind = ours.symptom.kind == leader.symptom.kind
        is_repeat = is_same_kind and (self._units[name].op, ours.role) == (self._units[group[0]].op, leader.role)
        shares_input = any(not set(self._units[name].inputs).isdisjoint(self._units[other].inputs) for other in group)
        if any(ours.tensor == self._diagnoses[other].tensor for other in group) or (is_repeat and shares_input):
            return True
        if self._size(name) < thresholds.MEMBER * self._size(group[0]) and not ours.cause.breaks_values:
            return False
        if ours.symptom.kind in ours.cause.scattered_kinds:
            return is_same_kind
        return is_repeat or any(self._feeds(name, other) or self._feeds(other, name) for other in group)

    def _feeds(self, first: str, second: str, hops: float = thresholds.NEIGHBOUR_HOPS) -> bool:
        seen, reached = {second}, {second}
        while reached and hops > 0 and first not in seen:
            taps = (tap for name in reached for tap in self._units[name].inputs)
            reached = {self._writers[tap].name for tap in taps if tap in self._writers} - seen
            seen, hops = seen | reached, hops - 1
        return first != second and first in seen

    def _finding(self, group: list[str], echoes: int) -> Finding:
        cause, largest = self._diagnoses[group[0]].cause, self._evidence.impacts[group[0]].scores
        after = f" The same fault is milder in {count(echoes, 'more unit')}." if echoes else ""
        remedy = self._advisor.remedy({name: self._diagnoses[name] for name in group}, self._followers)
        if cause.carries_on:
            starts = [name for name in group if not any(self._feeds(other, name, cause.carries_on) for other in group)]
            kept = sorted({*starts, group[0]}, key=self._positions.__getitem__)
            passed_on = len(group) - len(kept) + (len(self._followers) if cause.breaks_values else 0)
            after += f" It propagates into {count(passed_on, 'later unit')}." if passed_on else ""
            group = kept
        symptom, impact = self._diagnoses[group[0]].symptom, self._evidence.impacts[group[0]]
        where = f"at {group[0]}, " if len(group) > 1 else ""
        origin = done_by(point) if (point := self._diagnoses[group[0]].point) else ""
        evidence = f"{where}{symptom.evidence}{self._which_sample(group[0])}{origin}"
        text = f"{evidence}. This unit alone {self._effect(impact)}.{after}"
        return cause.finding(group, text, remedy, largest, symptom.figures, symptom.kind)

    def _effect(self, impact: Impact) -> str:
        is_partial = impact.samples < self._sample_count and math.isfinite(impact.size)
        return effect(impact.scores) + (f" ({count(impact.samples, 'sample')})" if is_partial else "")

    def _which_sample(self, name: str) -> str:
        """Only some samples take an activation out of its range."""
        sums, diagnosis = self._evidence.tallies[name].emulated, self._diagnoses[name]
        if sums is None or diagnosis.role in ("weight", "bias") or diagnosis.symptom.region != "out_of_range":
            return ""
        if diagnosis.cause.breaks_values and sums.first_broken is not None:
            return f", first in sample {self._case.data.position(sums.first_broken)}"
        return f", worst in sample {self._case.data.position(sums.worst_samples[0][1])}" if sums.worst_samples else ""

    def _spread_error(self) -> list[Finding]:
        """The outputs are off, and no unit stands out."""
        impacts = self._evidence.impacts
        names = [name for name in self._evidence.ranked if name in impacts and 0 < impacts[name].size < math.inf]
        total = self._evidence.total_error
        if not names or math.isinf(total) or total > thresholds.UNEXPLAINED * self._evidence.traced_error:
            return []
        largest = impacts[names[0]]
        lossy = sum(bool(one.emulated and one.emulated.size) for one in self._evidence.tallies.values()) or len(names)
        least = thresholds.SPREAD_SHARE * largest.size
        leaders = [name for name in names[: thresholds.SPREAD_LEADERS] if impacts[name].size >= least]
        text = (
            "No unit stands out: the error of the outputs adds up from the rounding in "
            f"{count(lossy, 'unit')}. These are the most sensitive; the first alone {self._effect(largest)}."
        )
        cause = Resolution()
        return [
            cause.finding(
                leaders,
                text,
                cause.remedy("", self._target),
                largest.scores,
                {"total_rel_l2": total} if largest.scores.worst[0].measure == "rel_l2" else {},
            )
        ]
