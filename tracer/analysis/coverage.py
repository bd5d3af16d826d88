"""Which samples the units are measured on: all if that is cheap, and else the worst of a survey and some random ones.

Measuring runs a sample five times and compares every tap. A survey runs it twice and compares only the outputs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TypeVar

from reports.records.verdict import runtime_hides_fault
from tracer.analysis import thresholds
from tracer.analysis.estimates import token_output, tokens_a_sample
from tracer.analysis.measure import MeasureJob, Measurement, measure_jobs, measure_setups
from tracer.analysis.sampling import sample_order
from tracer.analysis.shape_probe import ShapeProbe
from tracer.analysis.survey import Samples, Survey, survey_setups
from tracer.analysis.trials import TrialRunner
from tracer.core.case import Case
from tracer.core.protocols import Setup
from tracer.metrics.scores import Scores

Total = TypeVar("Total", Measurement, Survey)


@dataclass(frozen=True)
class Coverage:
    """One setup, measured."""

    measurement: Measurement  # on `batches`, but with the ranges of all samples
    batches: Sequence[Samples]
    end_to_end: Scores | None  # on all samples
    traced: Scores | None  # on all samples, where it was run on them

    @property
    def runs(self) -> list[Scores]:
        """Those on all samples. The first is what a user gets."""
        return [scores for scores in (self.end_to_end, self.traced) if scores is not None]

    @property
    def sample_count(self) -> int:
        return len(set(chain(*self.batches)))


def cover(runner: TrialRunner, others: Sequence[Setup], shape_probe: ShapeProbe, exact: bool) -> list[Coverage]:
    """The runner's own setup and then other setups of its model. They share golden runs, and so their samples."""
    case, setups = runner.case, (runner.case.setup, *others)
    every = measure_jobs(case.data, shape_probe, runner.batch_size)
    measure, survey = partial(measure_setups, others), partial(survey_setups, others)
    is_text = token_output(case) is not None
    fewest = _text_samples(case) if is_text else thresholds.UNIT_SAMPLES
    most = max(fewest, thresholds.UNIT_WORK // shape_probe.values_per_sample)
    # A recording has no run of its own to tell which samples are bad.
    is_recorded = not case.model.can_rerun or any(setup.target and setup.target.is_recording for setup in setups)
    if exact or is_recorded or len(case.data) <= thresholds.SURVEY_PAYS * most:
        batches = [job.samples for job in every]
        measured = _totals(runner, "Measuring units", measure, every)
        return [Coverage(one, batches, one.end_to_end, one.traced) for one in measured]

    surveys = _totals(runner, "Running all samples", survey, every)
    picked = _picked(surveys, len(case.data), most)
    # Measuring holds every tap of a batch and several copies of its logits, which is the peak of a trace's memory.
    is_halved = is_text and not any(setup.depends_on_batch for setup in setups)
    batches = case.data.split(picked, runner.batch_size // 2) if is_halved else runner.batches(picked)
    jobs = [MeasureJob(batch, shape_probe, not at) for at, batch in enumerate(batches)]
    measured = _totals(runner, "Measuring units", measure, jobs)
    if more := _missed_batches(surveys, measured):
        later = _totals(runner, "Measuring units", measure, [MeasureJob(batch, shape_probe, True) for batch in more])
        measured, batches = [one + other for one, other in zip(measured, later, strict=True)], [*batches, *more]
    if any(found.traced is None and _hides_fault(one) for found, one in zip(surveys, measured, strict=True)):
        surveys = _totals(runner, "Running all samples unit by unit", partial(survey, with_traced=True), every)
    for found, one in zip(surveys, measured, strict=True):
        for name, tally in one.units.items():
            if tally.golden is not None and (extremes := found.ranges.get(name)) is not None:
                tally.golden = replace(tally.golden, extremes=tally.golden.extremes + extremes)
    return [
        Coverage(one, batches, found.end_to_end, found.traced) for found, one in zip(surveys, measured, strict=True)
    ]


def _text_samples(case: Case) -> int:
    """Each token tests a unit, so short samples must be more."""
    wanted = math.ceil(thresholds.UNIT_TOKENS / tokens_a_sample(case))
    return min(max(wanted, thresholds.UNIT_SAMPLES), thresholds.TEXT_SAMPLES)


def _totals(
    runner: TrialRunner, stage: str, task: Callable[[Case, MeasureJob], list[Total]], jobs: Sequence[MeasureJob]
) -> list[Total]:
    totals: list[Total] = []
    for parts in runner.workers.map(stage, task, jobs):
        totals = [total + part for total, part in zip(totals, parts, strict=True)] if totals else parts
    return totals


def _picked(surveys: Sequence[Survey], count: int, most: int) -> list[int]:
    """The setups take turns. An order starts with the worst samples, and ends in random ones."""
    orders = [sample_order({}, [survey.traced, survey.end_to_end], count, 1) for survey in surveys]
    odd = [sample for order in orders for sample in order.samples[: order.odd]]
    by_turns = dict.fromkeys(chain(odd, *zip(*(order.samples[:most] for order in orders), strict=True)))
    at_random = min(thresholds.RANDOM_SAMPLES, most // 2)
    first = list(by_turns)[: max(most - at_random, len(set(odd)))]
    return list(dict.fromkeys([*first, *orders[0].samples[-at_random:]]))


def _missed_batches(surveys: Sequence[Survey], measured: Sequence[Measurement]) -> list[Samples]:
    """A failure, or a branch that few samples take, may need its whole batch."""
    unseen = (batch for name, batch in surveys[0].first_batches.items() if name not in measured[0].units)
    return list(filter(None, dict.fromkeys([*unseen, *(survey.failed_batch for survey in surveys)])))


def _hides_fault(measurement: Measurement) -> bool:
    end_to_end, traced = measurement.end_to_end, measurement.traced
    return end_to_end is not None and traced is not None and runtime_hides_fault(end_to_end.size, traced.size, 0)
