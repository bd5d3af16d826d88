"""The remedy of a finding: what fits the target at hand, and what came of trying it."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from emulators.affine import Affine
from emulators.rounder import Rounder
from reports.text import count
from tracer.analysis import thresholds
from tracer.analysis.diagnosis import Diagnosis
from tracer.analysis.feedback import emulate_steps, state_tensors
from tracer.analysis.notes import off_by
from tracer.analysis.ranges import Extremes
from tracer.analysis.sampling import affordable_samples
from tracer.analysis.trials import Perturbation, TrialRunner, whole_trial, with_range
from tracer.core.errors import CannotRun
from tracer.core.protocols import Point, Step
from tracer.execution.workers import Threads
from tracer.metrics.scores import Scores

_ADVISES_FLOAT = re.compile("float|FP32")


class Advisor:
    def __init__(self, runner: TrialRunner, samples: Sequence[int]) -> None:
        self._runner, self._samples = runner, samples
        self._before: Scores | None = None

    def remedy(self, members: Mapping[str, Diagnosis], followers: Collection[str]) -> str:
        """`members` are the units of one finding, its leader first. `followers` only pass an overflow on."""
        name, leader = next(iter(members.items()))
        cause, symptom, point = leader.cause, leader.symptom, leader.point
        kind, target = symptom.kind if symptom.advice is None else symptom.advice, self._runner.case.setup.target
        if point is None:
            return cause.remedy(kind, target)
        own = point.origin.remedies if point.origin else {}
        remedy = own.get(cause.name) or own.get("") or cause.remedy(cause.kind_for(kind, point), target)
        if symptom.narrower and self._helps(name, point, symptom.narrower, leader.impact):
            low, high = symptom.narrower
            remedy += (
                f" Or calibrate with a percentile: a range of {low:.3g} to {high:.3g} was tried, and removes most of "
                "this unit's error."
            )
        if symptom.kind in cause.recalibrated_kinds and not own and not self._runner.case.state:
            return f"{remedy} {self._recalibrated(point.is_constant)}".strip()
        if not _ADVISES_FLOAT.search(remedy):  # A trial of something that is not advised would mislead.
            return remedy
        is_one_node = point.origin is not None and bool(own) and not point.origin.is_whole_unit
        return f"{remedy} {self._in_float(members, followers if cause.breaks_values else (), is_one_node)}"

    def _helps(self, unit: str, point: Point, ends: tuple[float, float], impact: float) -> bool:
        """Whether this range removes most of the impact that the point has with its own."""
        trial = (Perturbation(unit, (self._runner.case.setup.points[unit].index(point),), range=ends),)
        after = self._runner.run("Trying the advice", {trial: trial}, self._samples)[trial]
        return after.size < thresholds.HELPS * impact

    def _outcome(self, change: str, before: Scores, after: Scores) -> str:
        samples = count(len(before.samples) or len(self._samples), "sample")
        start = f"Tried in the emulation on {samples}: {change},"
        if math.isinf(after.size):
            return f"{start} the outputs are still broken, so this fix alone is not enough."
        is_enough, error = after.size <= self._runner.case.tolerance, after.worst[0]
        now = off_by(after) if after.size else "0"
        if error.part and not is_enough:  # The whole may be mended, and a part of it still lost.
            output = max(after.outputs.values(), key=lambda one: one.error.size)
            now = f"{output.sums.size:.2g} in all, and {now} for {error.part}"
        more = "" if is_enough else ", which is past the limit: this alone is not enough"
        return f"{start} the output error goes from {off_by(before)} to {now}{more}."

    def _recalibrated(self, of_weights: bool) -> str:
        """Tries the whole emulation with min-max ranges, from other samples than those that judge it."""
        case = self._runner.case
        # The worst samples come first, and dealing them in turns gives both sides their share.
        dealt = list(dict.fromkeys((*self._samples, *range(len(case.data)))))
        most = min(max(len(self._samples), affordable_samples(len(case.data))), thresholds.RANGE_SAMPLES)
        others, judged = dealt[::2][:most], dealt[1::2][: len(self._samples)]
        if of_weights:
            judged = list(self._samples)
        ranges: dict[str, tuple[float, float]] = {}

        def visit(seen: set[str], step: Step) -> None:
            for point in case.setup.points.get(step.unit.name, ()):
                is_static = isinstance(point.rounder, Affine) and point.rounder.axis is None and point.role != "bias"
                if is_static and point.is_constant == of_weights and point.tensor not in seen:
                    seen.add(point.tensor)
                    ends = Extremes.of(step.exact(point), (), None)
                    low, high = ranges.get(point.tensor, (0.0, 0.0))
                    ranges[point.tensor] = min(low, ends.low), max(high, ends.high)

        for batch in self._runner.batches(others[: 1 if of_weights else None]):
            with suppress(CannotRun):
                case.model.golden(case.data.load(batch), partial(visit, set()))
        if not ranges or not judged:
            return ""
        refitted: dict[
            tuple[str, Rounder], Rounder
        ] = {}  # A tensor's writer and readers keep one rounder between them.

        def with_new_range(point: Point) -> Point:
            if point.tensor not in ranges:
                return point
            if (key := (point.tensor, point.rounder)) not in refitted:
                refitted[key] = with_range(point, ranges[point.tensor]).rounder
            return replace(point, rounder=refitted[key], stored=None)

        points = {unit: list(map(with_new_range, own)) for unit, own in case.setup.points.items()}
        trial = whole_trial(points)
        changed = replace(case, setup=replace(case.setup, points=points))
        runners = self._runner, TrialRunner(changed, Threads(changed), self._runner.batch_size)
        before, after = (runner.run("Trying the advice", {trial: trial}, judged)[trial] for runner in runners)
        basis = "" if of_weights else f" on {count(len(others), 'other sample')}"
        return self._outcome(f"calibrated again with min-max{basis}", before, after)

    def _in_float(self, members: Mapping[str, Diagnosis], followers: Collection[str], is_one_node: bool) -> str:
        """Tries the whole emulation, with and without the roundings that are blamed."""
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
        return self._outcome(f"with {what} in float", before, after)

    def _emulated(self, left_out: Collection[tuple[str, Point]]) -> Scores:
        case = self._runner.case
        if case.state:
            points = case.setup.points
            return emulate_steps(
                case, {unit: [p for p in points[unit] if (unit, p) not in left_out] for unit in points}
            )
        trial = whole_trial(case.setup.points, left_out)
        return self._runner.run("Trying the advice", {trial: trial}, self._samples)[trial] if trial else Scores()
