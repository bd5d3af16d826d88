"""Estimates a trace's outputs with fp16 accumulators, where its runtime has none."""

from collections import Counter
from collections.abc import Sequence

from emulators.inner_values import InnerRounder
from tracer.analysis.trials import TrialRunner
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Step
from tracer.execution.candidates import golden_outputs
from tracer.execution.short_sums import FEW_SAMPLES, ShortSums, hides_short_sums, judge_short_sums, with_short_sums
from tracer.metrics.comparing import compare_taps
from tracer.metrics.outputs import GoldenOutputs, Scorer
from tracer.metrics.scores import Scores
from tracer.metrics.verdict import assess


def short_sums(runner: TrialRunner, worst_first: Sequence[int], tolerance: float) -> ShortSums:
    if not hides_short_sums(runner.case.setup):
        return ShortSums()
    local = dict[str, float]()

    def estimate(samples: Sequence[int]) -> Scores:
        jobs = [(batch, not local) for batch in runner.batches(samples)]
        total = Scores()
        for scores, sizes in runner.workers.map("With fp16 accumulators", _estimate_batch, jobs):
            total += scores
            local.update({name: max(size, local.get(name, 0.0)) for name, size in sizes.items()})
        return total

    def where() -> str:
        return "".join(
            f", which costs most in {name} (rel-L2 {size:.2g})" for name, size in Counter(local).most_common(1)
        )

    def is_lost(scores: Scores) -> bool:
        return assess(scores, tolerance).verdict == "lost"

    return judge_short_sums(estimate, worst_first[:FEW_SAMPLES], len(runner.case.data), tolerance, is_lost, where)


def _estimate_batch(case: Case, job: tuple[tuple[int, ...], bool]) -> tuple[Scores, dict[str, float]]:
    """The scores of the outputs and, if the job asks for it, what the accumulators cost in each unit."""
    (samples, measures_units), points, local = job, with_short_sums(case.setup).points, {}

    def run_unit(step: Step) -> Arrays:
        own = points.get(step.unit.name, ())
        results = step.emulate(own)
        if measures_units and any(isinstance(point.rounder, InnerRounder) for point in own):
            local[step.unit.name] = compare_taps(step.emulate(case.setup.points[step.unit.name]), results).size
        return results

    batch = case.data.load(samples)
    judge = GoldenOutputs(golden_outputs(case, batch), batch, Scorer(case.tasks))
    try:
        return judge.judge(case.model.follow(batch, run_unit).outputs()), local
    except CannotRun as error:
        return judge.judge(error), local
