"""Models with state: the error of each step, when the target feeds its own outputs back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from reports.records.trace import StepReport
from tracer.core.case import Case
from tracer.core.protocols import Point
from tracer.execution.candidates import golden_outputs, run_end_to_end
from tracer.execution.evaluator import Evaluator
from tracer.execution.state import FedBack
from tracer.metrics.outputs import Scorer
from tracer.metrics.scores import Scores
from tracer.metrics.stats import finite_or_none


def state_tensors(case: Case) -> set[str]:
    """What the model, or a loop in it, gets back at its next step."""
    return {*case.state, *case.state.values(), *(tap for unit in case.model.units for tap in unit.carried)}


def emulate_steps(case: Case, points: Mapping[str, Sequence[Point]]) -> Scores:
    """With these roundings alone, and the state fed back."""
    return follow_state(replace(case, setup=replace(case.setup, points=points, target=None)))[0]


def follow_state(case: Case) -> tuple[Scores, tuple[StepReport, ...]]:
    """All steps together, and each by itself."""
    evaluator = Evaluator(case.data, partial(golden_outputs, case), Scorer.of(case))
    runner = FedBack(partial(run_end_to_end, case), case.data, case.state)
    total, steps = Scores(), list[StepReport]()
    for step, scores in enumerate(evaluator.each_batch("Steps", runner, evaluator.batches(1))):
        total += scores
        if scores.failure:
            return total, (*steps, StepReport(step=step, failure=scores.failure))
        sizes = [
            [output.sums.size for name, output in scores.outputs.items() if (name in case.state) == is_state]
            for is_state in (False, True)
        ]
        rel_l2, state_rel_l2 = (finite_or_none(max(side)) if side else None for side in sizes)
        missing = scores.missing or (None if sizes[0] else "not_measured")
        steps.append(StepReport(step=step, rel_l2=rel_l2, state_rel_l2=state_rel_l2, missing=missing))
    return total, tuple(steps)
