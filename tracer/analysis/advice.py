"""The remedy of a finding: what fits the target at hand, and what came of trying it."""

import math
from collections.abc import Collection, Mapping, Sequence

from reports.text import count
from tracer.analysis import thresholds
from tracer.analysis.diagnosis import Diagnosis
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
        if leader.narrower:
            low, high = leader.narrower
            remedy += (
                f" Or calibrate with a percentile: a range of {low:.3g} to {high:.3g} was tried, and removes most of "
                "this unit's error."
            )
        return f"{remedy} {self._tried(members, followers if cause.breaks_values else (), bool(own))}".strip()

    def _tried(self, members: Mapping[str, Diagnosis], followers: Collection[str], is_one_node: bool) -> str:
        """The whole emulation, with and without the roundings that are blamed."""
        tensors = {one.tensor for one in members.values() if one.role not in ("weight", "bias")}

        def is_left_out(unit: str, point: Point) -> bool:
            if unit not in members:
                return unit in followers or (point.tensor in tensors and not is_one_node)
            is_whole = point.rounder.encoding.scaling == "none" and not is_one_node  # a 16-bit node has one type
            return (
                is_whole or point.tensor in tensors or (point.is_constant and members[unit].role in ("weight", "bias"))
            )

        points = self._runner.case.setup.points
        left_out = {(unit, point) for unit in points for point in points[unit] if is_left_out(unit, point)}
        if self._before is None:
            self._before = self._emulated(set())
        after = self._emulated(left_out)
        names = {point.tensor for _, point in left_out}
        what = repr(*names) if len(names) == 1 else f"these {len(names)} tensors"
        start = f"Tried in the emulation ({count(len(self._samples), 'sample')}): with {what} in float, the outputs"
        if math.isinf(after.size):
            return f"{start} are still broken, so more than this must change."
        more = "" if after.size < thresholds.HELPS * self._before.size else ", so more than this must change"
        return f"{start} go from {_off(self._before)} to {_off(after)}{more}."

    def _emulated(self, left_out: Collection[tuple[str, Point]]) -> Scores:
        trial: Trial = tuple(
            Perturbation(unit, positions)
            for unit, points in self._runner.case.setup.points.items()
            if (positions := tuple(at for at, point in enumerate(points) if (unit, point) not in left_out))
        )
        return self._runner.run("Trying the advice", {trial: trial}, self._samples)[trial] if trial else Scores()


def _off(scores: Scores) -> str:
    return "exact" if not scores.size else f"off by {scores.size:.2g}" if math.isfinite(scores.size) else "broken"
