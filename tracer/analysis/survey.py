"""Golden and the whole target on every sample, with each unit's range. That is all a rare fault needs to show."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tracer.analysis.measure import MeasureJob
from tracer.analysis.ranges import Extremes
from tracer.analysis.trials import emulate_fully
from tracer.core.case import Case
from tracer.core.errors import CannotRun, unusable_data
from tracer.core.long_logits import LongLogits
from tracer.core.protocols import Arrays, Batch, Lending, Model, Setup, Unit
from tracer.metrics.comparing import as_arrays
from tracer.metrics.outputs import GoldenOutputs, Scorer
from tracer.metrics.padding import over_tap
from tracer.metrics.scores import Scores
from tracer.metrics.stats import joined

Samples = tuple[int, ...]


@dataclass(frozen=True)
class Survey:
    ranges: Mapping[str, Extremes | None] = field(default_factory=dict)  # of each unit that ran
    first_batches: Mapping[str, Samples] = field(default_factory=dict)  # in which each unit ran
    traced: Scores | None = None  # unit by unit, where the run end to end is missing or does not round as written
    end_to_end: Scores | None = None
    failed_batch: Samples = ()  # the first that did not reach the outputs

    def __add__(self, other: "Survey") -> "Survey":
        return Survey(
            {name: joined(self.ranges.get(name), other.ranges.get(name)) for name in {**self.ranges, **other.ranges}},
            {**other.first_batches, **self.first_batches},
            joined(self.traced, other.traced),
            joined(self.end_to_end, other.end_to_end),
            self.failed_batch or other.failed_batch,
        )


def survey_setups(others: Sequence[Setup], case: Case, job: MeasureJob, with_traced: bool = False) -> list[Survey]:
    """The case's own setup and then other setups of its model, on one golden run."""
    batch = case.data.load(job.samples)
    kept, ranges = case.tasks.positions(batch.feed), dict[str, Extremes | None]()

    def look(unit: Unit, taps: Arrays) -> None:
        ranges[unit.name] = None
        for name, tap in list(as_arrays(taps).items())[:1]:
            if isinstance(tap, LongLogits):
                continue
            axis = job.shape_probe.sample_axis(name, tap.shape, len(job.samples))
            ranges[unit.name] = Extremes.of(tap, job.samples, axis, over_tap(kept, tap.shape))

    try:
        judge = GoldenOutputs(look_at_taps(case.model, batch, look), batch, Scorer.of(case))
    except CannotRun as error:
        raise unusable_data(map(case.data.position, job.samples), error) from None

    def scored(run: Callable[[Batch], Arrays]) -> Scores:
        try:
            return judge.judge(run(batch))
        except CannotRun as error:
            return Scores(failure=f"on sample {case.data.position(job.samples[0])} or its batch, {error}")

    surveys = []
    for setup in (case.setup, *others):
        survey, target = Survey(ranges, dict.fromkeys(ranges, job.samples)), setup.target
        if target is not None and target.runs_whole:
            survey = replace(survey, end_to_end=scored(target.run_end_to_end))
        if with_traced or target is None or not target.runs_whole or target.skips_roundings:
            survey = replace(survey, traced=scored(partial(unit_by_unit, case.model, setup)))
        has_failed = any(scores and scores.failure for scores in (survey.end_to_end, survey.traced))
        surveys.append(replace(survey, failed_batch=job.samples if has_failed else ()))
    return surveys


def look_at_taps(model: Model, batch: Batch, look: Callable[[Unit, Arrays], None]) -> Arrays:
    """Runs golden for a `look` that keeps no tap, and returns the outputs."""
    if isinstance(model, Lending):
        return model.lend_taps(batch, look)
    return model.golden(batch, lambda step: look(step.unit, step.outputs))


def unit_by_unit(model: Model, setup: Setup, batch: Batch) -> Arrays:
    if setup.target is None:
        return model.follow(batch, partial(emulate_fully, setup)).outputs()
    return setup.target.run_free(model, batch).outputs()
