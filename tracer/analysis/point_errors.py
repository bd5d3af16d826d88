"""The error of each rounding point by itself, which tells a weight's share from an activation's."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from reports.records.trace import PointReport
from tracer.analysis.measure import Tally
from tracer.analysis.trials import TrialRunner
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.core.protocols import Point, Step
from tracer.metrics.comparing import error_size
from tracer.metrics.stats import finite_or_none

_Errors = tuple[float, float]  # of the tensor, and of the unit's result


def add_point_errors(runner: TrialRunner, tallies: Mapping[str, Tally], samples: Sequence[int]) -> None:
    """Takes one batch of these samples, since each point costs a run of its unit."""
    batch = runner.batches(samples)[0]
    hands = min(runner.workers.count, 2)  # each runs golden too
    points = runner.case.setup.points
    weights_first = sorted(tallies, key=lambda name: not any(point.role == "weight" for point in points.get(name, ())))
    jobs = [(batch, frozenset(weights_first[first::hands])) for first in range(hands)]
    for name, found in chain(*(part.items() for part in runner.workers.map("Rounding points", _measure_batch, jobs))):
        if name in tallies and tallies[name].points:
            pairs = zip(tallies[name].points, found, strict=True)
            tallies[name].points = tuple(_with_errors(point, sizes, len(batch)) for point, sizes in pairs)


def _with_errors(point: PointReport, errors: _Errors | None, samples: int) -> PointReport:
    if errors is None:
        return point
    own, of_unit = map(finite_or_none, errors)
    return replace(point, rel_l2=own, unit_rel_l2=of_unit, error_samples=samples)


def _measure_batch(case: Case, job: tuple[tuple[int, ...], frozenset[str]]) -> dict[str, list[_Errors | None]]:
    (samples, units), errors = job, {}

    def visit(step: Step) -> None:
        if step.unit.name in units:
            errors[step.unit.name] = [_measure(step, point) for point in case.setup.points.get(step.unit.name, ())]

    case.model.golden(case.data.load(samples), visit)
    return errors


def _measure(step: Step, point: Point) -> _Errors | None:
    with suppress(CannotRun):
        of_unit = error_size(step.outputs, step.emulate([point]))
        if point.role == "accumulator" or (point.role == "output" and step.unit.outputs == (point.tensor,)):
            return of_unit, of_unit
        return error_size({"": step.exact(point)}, {"": step.rounded(point)}), of_unit
    return None
