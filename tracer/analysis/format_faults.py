"""Joins the units that share one fault of the format, and decides which faults are worth a finding."""

import math
from collections.abc import Collection, Sequence

from reports.records.trace import Finding
from tracer.analysis.diagnosis import Diagnosis, diagnose
from tracer.analysis.evidence import UNEXPLAINED, Evidence, effect, make_finding
from tracer.analysis.impact import Impact
from tracer.analysis.remedies import remedy
from tracer.analysis.trials import TrialRunner

_MOST_SUSPECTS = 16
# Shares of the tolerance.
_SUSPECT, _FORMAT_FAULT = 0.15, 0.5
# Shares of a larger impact: that of a finding's first unit, and that of the worst finding.
_MEMBER, _MINOR = 0.2, 0.1


class FormatFaults:
    def __init__(
        self, lab: TrialRunner, evidence: Evidence, samples: Sequence[int], mismatched: Collection[str]
    ) -> None:
        self._evidence = evidence
        self._units = {unit.name: unit for unit in lab.case.model.units}
        self._writers = {tap: unit for unit in self._units.values() for tap in unit.outputs}
        self._positions, self._sample_count = lab.positions, len(lab.case.data)
        impacts, tallies = evidence.impacts, evidence.tallies
        harmful = [
            name for name in evidence.ranked if name in impacts and impacts[name].size >= _SUSPECT * evidence.tolerance
        ]
        # Once a value is infinite, every unit after it overflows as well. Only the places where it starts are news.
        sources = [
            n for n in harmful if not tallies[n].inherited_overflows and (e := tallies[n].emulated) and e.is_broken
        ]
        start = min(map(self._positions.__getitem__, sources), default=math.inf)
        self._followers = {
            name for name in harmful if tallies[name].inherited_overflows and self._positions[name] > start
        }
        suspects = [name for name in harmful if name not in self._followers and name not in mismatched][:_MOST_SUSPECTS]
        losses = {name: evidence.losses[name] for name in suspects}
        self._diagnoses = diagnose(lab, losses, impacts, samples, thorough=evidence.is_cheap)

    def _size(self, name: str) -> float:
        impact, share = self._evidence.impacts[name], self._diagnoses[name].share
        return impact.size * impact.discount * share if share else 0.0

    def findings(self, is_explained: bool) -> list[Finding]:
        groups = [(math.hypot(*map(self._size, group)), group) for group in self._groups()]
        worst = max((weight for weight, _ in groups if math.isfinite(weight)), default=0.0)
        tolerance = self._evidence.tolerance

        def matters(weight: float, leader: str) -> bool:
            # Every unit has too few bits to be exact, so it takes more to be named for that alone.
            is_plain = self._diagnoses[leader].symptom.cause in ("resolution", "amplification")
            return weight >= max(tolerance * (1 if is_plain else _FORMAT_FAULT), _MINOR * worst)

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
        return found if found or is_explained else self._spread_loss()

    def _echoes(self, name: str, leader: str) -> bool:
        ours, theirs = self._diagnoses[name].symptom, self._diagnoses[leader].symptom
        return (ours.cause, ours.kind) == (theirs.cause, theirs.kind) and self._size(name) < _MEMBER * self._size(
            leader
        ) < math.inf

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
        if ours.symptom.cause != leader.symptom.cause:
            return False
        is_same_kind = ours.symptom.kind == leader.symptom.kind
        is_repeat = is_same_kind and (self._units[name].op, ours.role) == (self._units[group[0]].op, leader.role)
        shares_input = any(not set(self._units[name].inputs).isdisjoint(self._units[other].inputs) for other in group)
        if any(ours.tensor == self._diagnoses[other].tensor for other in group) or (is_repeat and shares_input):
            return True
        if self._size(name) < _MEMBER * self._size(group[0]) and ours.symptom.cause != "overflow":
            return False
        if ours.symptom.cause in ("weight_range", "resolution", "clipping") or ours.symptom.kind == "shape":
            return is_same_kind
        return is_repeat or any(self._feeds(name, other) or self._feeds(other, name) for other in group)

    def _feeds(self, first: str, second: str, hops: float = 2) -> bool:
        seen, reached = {second}, {second}
        while reached and hops > 0 and first not in seen:
            taps = (tap for name in reached for tap in self._units[name].inputs)
            reached = {self._writers[tap].name for tap in taps if tap in self._writers} - seen
            seen, hops = seen | reached, hops - 1
        return first != second and first in seen

    def _finding(self, group: list[str], echoes: int) -> Finding:
        symptom = self._diagnoses[group[0]].symptom
        impact = self._evidence.impacts[group[0]]
        largest = impact.harm
        after = f" Weaker signs of the same are in {echoes} more unit{'s' * (echoes > 1)}." if echoes else ""
        if symptom.cause in ("overflow", "clipping"):
            # What leaves the range in one place leaves it in the next too: name where it starts.
            hops = math.inf if symptom.cause == "clipping" else 2
            starts = [name for name in group if not any(self._feeds(other, name, hops) for other in group)]
            kept = sorted({*starts, group[0]}, key=self._positions.__getitem__)
            passed_on = len(group) - len(kept) + (len(self._followers) if symptom.cause == "overflow" else 0)
            after += f" It carries on into {passed_on} later unit{'s' * (passed_on > 1)}." if passed_on else ""
            group = kept
            symptom, impact = self._diagnoses[group[0]].symptom, self._evidence.impacts[group[0]]
        where = f"in {group[0]}, " if len(group) > 1 else ""
        text = f"{where}{symptom.evidence}{self._which_sample(group[0], self._diagnoses[group[0]])}."
        text += f" This unit alone {self._effect(impact)}.{after}"
        return make_finding(group, symptom.cause, text, remedy(symptom.cause, symptom.kind), largest, symptom.figures)

    def _effect(self, impact: Impact) -> str:
        is_partial = impact.samples < self._sample_count and math.isfinite(impact.size)
        return effect(impact.harm) + f" ({impact.samples} sample{'s' * (impact.samples > 1)})" * is_partial

    def _which_sample(self, name: str, diagnosis: Diagnosis) -> str:
        sums = self._evidence.tallies[name].emulated
        if sums is None or diagnosis.role in ("weight", "bias") or diagnosis.symptom.kind == "mask":
            return ""
        if diagnosis.symptom.cause == "overflow" and sums.first_broken is not None:
            return f", first in sample {sums.first_broken}"
        if diagnosis.symptom.cause in ("overflow", "clipping") and sums.worst_samples:
            return f", worst in sample {sums.worst_samples[0][1]}"
        return ""

    def _spread_loss(self) -> list[Finding]:
        """The outputs are off, and no unit stands out."""
        impacts = self._evidence.impacts
        names = [name for name in self._evidence.ranked if name in impacts and 0 < impacts[name].size < math.inf]
        total = self._evidence.total_error
        if not names or math.isinf(total) or total > UNEXPLAINED * self._evidence.traced_error:
            return []
        largest = impacts[names[0]]
        leaders = [name for name in names[:5] if impacts[name].size >= largest.size / 2]
        text = (
            f"No unit stands out: the outputs are off by {total:.2g}, from the rounding in "
            f"{len(names)} unit{'s' * (len(names) > 1)}. These lose most; the first alone {self._effect(largest)}."
        )
        figures = {"total_rel_l2": total}
        return [make_finding(leaders, "resolution", text, remedy("resolution"), largest.harm, figures)]
