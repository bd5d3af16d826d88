"""One pass over the data: every unit teacher-forced and free-running, and the target end to end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TypeVar

import numpy as np

from reports.records.trace import PointReport
from tracer.analysis import thresholds
from tracer.analysis.flips import decisions_of
from tracer.analysis.kernel_mismatch import is_mismatch, output_step
from tracer.analysis.ranges import Spread, describe_point
from tracer.analysis.shape_probe import ShapeProbe
from tracer.analysis.trials import emulate_fully
from tracer.core.case import Case
from tracer.core.errors import CannotRun, unusable_data
from tracer.core.long_logits import LongLogits
from tracer.core.protocols import Arrays, Batch, Data, Point, Setup, Step, UnitFacts
from tracer.metrics.comparing import GoldenTensor, are_equal, as_array, compare_taps
from tracer.metrics.outputs import GoldenOutputs, Scorer
from tracer.metrics.padding import along, over_tap
from tracer.metrics.scores import Scores
from tracer.metrics.stats import Sums, joined, total

Value = TypeVar("Value")


@dataclass
class Tally:
    """All that is known of one unit. Everything here merges across batches."""

    golden: Spread | None = None
    emulated: Sums | None = None
    target: Sums | None = None
    target_vs_emulated: Sums | None = None
    cumulative: Sums | None = None
    kernel_mismatches: int = 0  # batches in which the target is not the emulation
    graph_mismatches: int = 0  # those of them in which the target's own graph is not, either
    unread_mismatches: int = 0  # those of them in which that graph could not be run to tell
    inherited_overflows: int = 0  # batches in which an input had overflowed already
    decides: int = 0  # batches in which it made indices or a mask from floats
    steps_off: float = 0.0  # the target's largest distance from the emulation, in steps of the output
    reasons: dict[str, None] = field(default_factory=dict)  # why something was not measured
    points: tuple[PointReport, ...] = ()
    facts: UnitFacts = field(default_factory=UnitFacts)

    def __add__(self, other: "Tally") -> "Tally":
        own = {
            "steps_off": max(self.steps_off, other.steps_off),
            "reasons": self.reasons | other.reasons if len(self.reasons) < 4 else self.reasons,
            "points": self.points or other.points,
            "facts": self.facts,
        }
        sums = {
            f.name: joined(getattr(self, f.name), getattr(other, f.name)) for f in fields(self) if f.name not in own
        }
        return Tally(**sums, **own)  # type: ignore[arg-type]


@dataclass
class Measurement:
    units: dict[str, Tally] = field(default_factory=dict)
    traced: Scores | None = None  # the target, or the emulation, free-running unit by unit
    end_to_end: Scores | None = None
    tracing_shift: Sums | None = None  # traced against end to end

    def __add__(self, other: "Measurement") -> "Measurement":
        units = {name: joined(self.units.get(name), other.units.get(name)) for name in self.units | other.units}
        return Measurement(
            units,
            joined(self.traced, other.traced),
            joined(self.end_to_end, other.end_to_end),
            joined(self.tracing_shift, other.tracing_shift),
        )


@dataclass(frozen=True)
class MeasureJob:
    samples: tuple[int, ...]
    shape_probe: ShapeProbe
    is_first: bool


def measure_jobs(data: Data, shape_probe: ShapeProbe, batch_size: int) -> list[MeasureJob]:
    return [MeasureJob(batch, shape_probe, not at) for at, batch in enumerate(data.split(range(len(data)), batch_size))]


def measure_batch(case: Case, job: MeasureJob) -> Measurement:
    return measure_setups((), case, job)[0]


def measure_setups(others: Sequence[Setup], case: Case, job: MeasureJob) -> list[Measurement]:
    """The case's own setup and then other setups of its model, on one golden run."""
    batch = case.data.load(job.samples)
    meters = [Meter(replace(case, setup=setup), batch, job) for setup in (case.setup, *others)]

    def visit(step: Step) -> None:
        for meter in meters:
            meter.visit(step)

    try:
        golden = case.model.golden(batch, visit)
    except CannotRun as error:
        raise unusable_data(map(case.data.position, job.samples), error) from None
    return [meter.finish(golden) for meter in meters]


class Meter:
    """Measures one setup on one batch, as the golden run shows it unit after unit."""

    def __init__(self, case: Case, batch: Batch, job: MeasureJob) -> None:
        self._points, self._target = case.setup.points, case.setup.target
        self._batch, self._job, self._tasks = batch, job, case.tasks
        self._scorer = Scorer.of(case)
        self._kept = case.tasks.positions(batch.feed)
        self._units: dict[str, Tally] = {}
        if self._target is None:
            self._free = case.model.follow(batch, partial(emulate_fully, case.setup))
        else:
            self._free = self._target.run_free(case.model, batch)

    def visit(self, step: Step) -> None:
        tally = self._units[step.unit.name] = Tally()
        golden = self._references(step, step.outputs)
        if not golden:
            tally.reasons["Not compared: it writes no numbers."] = None
            return
        tally.golden, tally.decides = Spread.of(next(iter(golden.values()))), bool(decisions_of(step))
        for tap in step.outputs.values():
            if isinstance(tap, LongLogits):
                few = f"{len(tap.sampled_positions)} of the {tap.shape[1]:,} positions"
                tally.reasons[f"Its own errors are from {few}."] = None
        points = self._points.get(step.unit.name)

        def attempt(what: str, run: Callable[[], Value]) -> Value | None:
            try:
                return run()
            except CannotRun as error:
                tally.reasons[f"{what}: {error}."] = None
                return None

        result = emulated = None
        if (target := self._target) is not None:
            result = attempt("Not run on the target", lambda: target.run_unit(step))
            tally.facts = target.describe(step.unit)
        if result is not None and tally.facts.is_emulation:
            emulated = result
        elif points is not None:
            emulated = attempt("Not emulated", lambda: step.emulate(points))
        if emulated is not None and points is not None:
            tally.emulated = _compare(golden, emulated)
            if tally.emulated.is_broken:
                tally.inherited_overflows = any(
                    _overflows(step, point) for point in points if not point.owned and point.role == "input"
                )
            if self._job.is_first:
                tally.points = (
                    attempt("No ranges", lambda: tuple(describe_point(p, step.exact(p)) for p in points)) or ()
                )
        if result is not None:
            self._judge_target(step, tally, golden, emulated, result)
        drifted = attempt("No cumulative error", lambda: self._free.taps(step))
        if drifted is not None:
            tally.cumulative = _compare(golden, drifted)

    def _judge_target(
        self, step: Step, tally: Tally, golden: Mapping[str, GoldenTensor], emulated: Arrays | None, result: Arrays
    ) -> None:
        if emulated is None or tally.emulated is None:
            tally.target = _compare(golden, result)
            return
        if not tally.emulated.is_broken and all(are_equal(result.get(name), value) for name, value in emulated.items()):
            tally.target, tally.target_vs_emulated = tally.emulated, tally.emulated.of_copy()
            return
        references = self._references(step, emulated)
        difference = tally.target_vs_emulated = _compare(references, result)
        tally.target = _compare(golden, result)
        step_size = output_step(self._points[step.unit.name], emulated)
        tally.steps_off = difference.max_abs / step_size if step_size else 0.0
        spare = step.unit.spare_roundings + tally.facts.spare_roundings
        if not is_mismatch(difference, tally.target, tally.emulated, step_size, spare):
            return
        tally.kernel_mismatches = 1
        assert self._target is not None
        try:
            written = self._target.run_as_written(step)
        except CannotRun:
            tally.unread_mismatches = self._target.has_graph
            return
        # The graph is to blame if it is far from the emulation, whatever the kernel adds to that.
        graph_error = _compare(references, written)
        explains = graph_error.is_broken or graph_error.error > thresholds.GRAPH_SHARE * difference.error
        tally.graph_mismatches = explains and is_mismatch(
            graph_error, _compare(golden, written), tally.emulated, step_size
        )

    def _references(self, step: Step, taps: Arrays) -> dict[str, GoldenTensor]:
        samples = self._batch.samples
        arrays = {name: array for name, value in taps.items() if (array := as_array(value)) is not None}
        return {
            name: GoldenTensor(
                array,
                samples,
                self._job.shape_probe.sample_axis(name, array.shape, len(samples)),
                step.unit.channel_axis,
                over_tap(self._kept, array.shape),
            )
            for name, array in arrays.items()
        }

    def _unpadded(self, output: str, shape: tuple[int, ...]) -> np.ndarray | None:
        return along(self._kept, shape, self._tasks.of(output).token_axis)

    def finish(self, golden: Arrays) -> Measurement:
        measurement = Measurement(self._units)
        judge = GoldenOutputs(golden, self._batch, self._scorer)
        traced = end_to_end = None
        try:
            traced = self._free.outputs()
            measurement.traced = judge.judge(traced)
        except CannotRun as error:
            measurement.traced = Scores(failure=str(error))
        if self._target is not None and self._target.runs_whole:
            try:
                end_to_end = self._target.run_end_to_end(self._batch)
                measurement.end_to_end = judge.judge(end_to_end)
            except CannotRun as error:
                measurement.end_to_end = Scores(failure=f"on sample {self._batch.origins[0]} or its batch, {error}")
        if traced is not None and end_to_end is not None:
            measurement.tracing_shift = compare_taps(end_to_end, traced, self._unpadded)
        return measurement


def _compare(references: Mapping[str, GoldenTensor], got: Arrays) -> Sums:
    arrays = {name: as_array(got[name]) for name in references if name in got}
    parts = {name: references[name].compare(array) for name, array in arrays.items() if array is not None}
    values = [sums for name, sums in parts.items() if references[name].values.dtype.kind == "f"]
    if len(values) in (0, len(parts)):
        return total(parts.values())
    # Indices beside values, as TopK gives, would swamp the norm.
    indices = total(sums for sums in parts.values() if sums.flips is not None)
    return replace(total(values), choices=(indices.flips or 0, indices.count))


def _overflows(step: Step, point: Point) -> bool:
    try:
        return bool(np.any(np.isfinite(step.exact(point)) & ~np.isfinite(step.rounded(point))))
    except CannotRun:
        return False
