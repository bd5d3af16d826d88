"""The remedy of a finding: what fits the target at hand, and what came of trying it."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from emulators.affine import Affine, DynamicAffine
from reports.text import count
from tracer.analysis import thresholds
from tracer.analysis.diagnosis import Diagnosis
from tracer.analysis.feedback import emulate_steps, state_tensors
from tracer.analysis.notes import off_by
from tracer.analysis.trials import Perturbation, Trial, TrialRunner, with_range
from tracer.core.errors import CannotRun
from tracer.core.protocols import Point, Step
from tracer.execution.workers import Threads
from tracer.metrics.scores import Scores

_ADVISES_FLOAT = re.compile("float|FP32")


def _without_what_is_so(remedy: str, point: Point) -> str:
    """A cause's remedy is written for any tensor, and this one may have a part of it already."""
    encoding = point.rounder.encoding
    if encoding.bits >= 16:
        remedy = re.sub(",? (or )?give it 16 bits", "", remedy)
    if encoding.scaling in ("dynamic", "block"):
        remedy = remedy.replace(", or quantize it dynamically", "").replace("float, give it", "float or give it")
    if encoding.block_size:
        return remedy.replace("per token or per group", "in smaller groups").replace("in groups", "in smaller groups")
    is_per_token = isinstance(point.rounder, DynamicAffine) and point.rounder.axis is not None
    return remedy.replace("per token or ", "") if is_per_token else remedy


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
        remedy = _without_what_is_so(own.get(cause.name) or own.get("") or remedy, point)
        if leader.narrower:
            low, high = leader.narrower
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
        others, judged = dealt[::2][: thresholds.RANGE_SAMPLES], dealt[1::2][: len(self._samples)]
        if of_weights:
            judged = list(self._samples)
        ranges: dict[str, tuple[float, float]] = {}

        def visit(step: Step) -> None:
            for point in case.setup.points.get(step.unit.name, ()):
                is_static = isinstance(point.rounder, Affine) and point.rounder.axis is None and point.role != "bias"
                if is_static and point.is_constant == of_weights:
                    values = step.exact(point)
                    values, (low, high) = values[np.isfinite(values)], ranges.get(point.tensor, (0.0, 0.0))
                    ranges[point.tensor] = float(values.min(initial=low)), float(values.max(initial=high))

        for batch in self._runner.batches(others[: 1 if of_weights else None]):
            with suppress(CannotRun):
                case.model.golden(case.data.load(batch), visit)
        if not ranges or not judged:
            return ""
        points = {
            unit: [
                replace(with_range(one, ranges[one.tensor]), stored=None) if one.tensor in ranges else one
                for one in own
            ]
            for unit, own in case.setup.points.items()
        }
        trial: Trial = tuple(Perturbation(unit, tuple(range(len(own)))) for unit, own in points.items() if own)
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
        kept = {
            unit: tuple(at for at, point in enumerate(points) if (unit, point) not in left_out)
            for unit, points in case.setup.points.items()
        }
        if case.state:
            return emulate_steps(case, {unit: [case.setup.points[unit][at] for at in kept[unit]] for unit in kept})
        trial: Trial = tuple(Perturbation(unit, positions) for unit, positions in kept.items() if positions)
        return self._runner.run("Trying the advice", {trial: trial}, self._samples)[trial] if trial else Scores()
