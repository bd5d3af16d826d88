"""The remedy of a finding: what fits the target at hand, and what came of trying it."""

import math
from collections.abc import Collection, Mapping, Sequence

from reports.text import count
from tracer.analysis import thresholds
from tracer.analysis.diagnosis import Diagnosis
from tracer.analysis.feedback import emulate_steps, state_tensors
from tracer.analysis.notes import off_by
from tracer.analysis.trials import Perturbation, Trial, TrialRunner
from tracer.core.protocols import Point
from tracer.metrics.scores import Scores


class Advisor:
    def __init__(self, runner: TrialRunner, samples: Sequence[int]) -> None:
        self._runner, self._samples = runner, samples
        self._before: Scores | None = None

    def remedy(self, members: Mapping[str, Diagnosis], followers: Collection[str]) -> str:
        """`members` are the units of one finding, its leader first. `followers` only pass an overflow on."""
        leader = next(iter(members.values()))
        cause, symptom, point = leader.cause, leader.symptom, leader.point
        remedy = cause.remedy(
            symptom.kind if symptom.advice is None else symptom.advice, self._runner.case.setup.target
        )
        if point is None:
            return remedy
        own = point.origin.remedies if point.origin else {}
        remedy = own.get(cause.name) or own.get("") or remedy
        is_one_node = point.origin is not None and bool(own) and not point.origin.is_whole_unit
        if leader.narrower:
            low, high = leader.narrower
            remedy += (
                f" Or calibrate with a percentile: a range of {low:.3g} to {high:.3g} was tried, and removes most of "
                "this unit's error."
            )
        return f"{remedy} {self._tried(members, followers if cause.breaks_values else (), is_one_node)}".strip()

    def _tried(self, members: Mapping[str, Diagnosis], followers: Collection[str], is_one_node: bool) -> str:
        """The whole emulation, with and without the roundings that are blamed."""
        points = self._runner.case.setup.points
        tensors = {one.tensor for one in members.values() if one.role not in ("weight", "bias")}
        wholes = set(followers)
        for unit, one in members.items():
            is_typed = (
                one.point is not None and one.point.rounder.encoding.scaling == "none"
            )  # a 16-bit node has one type
            if (is_typed or one.symptom.is_whole_unit) and not is_one_node:
                wholes.add(unit)
            if one.symptom.kind == "state":
                tensors |= state_tensors(self._runner.case)
                tensors |= {point.tensor for point in points[unit] if point.role == "output"}
        tensors |= {point.tensor for unit in wholes for point in points.get(unit, ()) if not point.is_constant}

        def is_left_out(unit: str, point: Point) -> bool:
            if unit in wholes or (point.tensor in tensors and (unit in members or not is_one_node)):
                return True
            return unit in members and point.is_constant and members[unit].role in ("weight", "bias")

        left_out = {(unit, point) for unit in points for point in points[unit] if is_left_out(unit, point)}
        if self._before is None:
            self._before = self._emulated(set())
        before, after = self._before, self._emulated(left_out)
        names = sorted({point.tensor for _, point in left_out})
        what = " and ".join(map(repr, names)) if len(names) <= 2 else f"{len(names)} tensors here"
        samples = count(len(before.samples) or len(self._samples), "sample")
        start = f"Tried in the emulation on {samples}: with {what} in float,"
        if math.isinf(after.size):
            return f"{start} the outputs are still broken, so this fix alone is not enough."
        more = "" if after.size < thresholds.HELPS * before.size else ", so this fix alone is not enough"
        return f"{start} the output error goes from {off_by(before)} to {off_by(after) if after.size else 0}{more}."

    def _emulated(self, left_out: Collection[tuple[str, Point]]) -> Scores:
        case = self._runner.case
        kept = {
            unit: tuple(at for at, point in enumerate(points) if (unit, point) not in left_out)
            for unit, points in case.setup.points.items()
        }
        if case.state:
            return emulate_steps(case, {unit: [case.setup.points[unit][at] for at in kept[unit]] for unit in kept})
        trial: Trial = tuple(Perturbation(unit, positions) for unit, positions in kept.items() if positions)
        return self._runner.run("Trying the advice", {trial: trial}, self._samples)[trial] if trial else Scores()
