"""Models with state: the samples are steps, and the target feeds its own outputs back."""

from collections.abc import Mapping

import numpy as np

from reports.records.trace import StepReport
from tracer.analysis.trials import golden_outputs
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.core.protocols import Batch
from tracer.execution.candidates import run_end_to_end
from tracer.metrics.outputs import GoldenOutputs
from tracer.metrics.scores import Scores
from tracer.metrics.stats import finite_or_none


def follow_state(case: Case, state: Mapping[str, str]) -> tuple[StepReport, ...]:
    """`state` gives the input that each output feeds. The case's data holds the golden state of every step."""
    steps = []
    carried: dict[str, np.ndarray] = {}
    for step in range(len(case.data)):
        batch = case.data.load((step,))
        judge = GoldenOutputs(golden_outputs(case, batch), batch.samples)
        try:
            outputs = run_end_to_end(case, Batch(batch.samples, {**batch.feed, **carried}))
        except CannotRun as error:
            steps.append(StepReport(step=step, failure=str(error)))
            break
        carried = {name: outputs[source] for source, name in state.items()}
        harms = [
            judge.judge({name: value for name, value in outputs.items() if (name in state) == is_state})
            for is_state in (False, True)
        ]
        steps.append(
            StepReport(
                step=step,
                rel_l2=_pooled(harms[0]),
                state_rel_l2=_pooled(harms[1]),
                missing=harms[0].missing or harms[1].missing or (None if harms[0].outputs else "not_measured"),
            )
        )
    return tuple(steps)


def _pooled(harm: Scores) -> float | None:
    return finite_or_none(max(output.sums.size for output in harm.outputs.values())) if harm.outputs else None
