"""A target that is right with the runtime's graph optimizations off, and wrong with them on."""

import math
from collections.abc import Sequence
from dataclasses import replace

from reports.records.trace import Finding
from tracer.analysis.measure import Measurement
from tracer.analysis.trials import TrialRunner, golden_outputs
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.metrics.outputs import GoldenOutputs, Scores
from tracer.metrics.stats import finite_or_none

_MUCH_WORSE, _MUCH_OF_IT = 2, 0.25
_REMEDY = (
    "Lower graph_optimization_level for this model, or find the optimizer with `disabled_optimizers`, "
    "and report it to the runtime's makers."
)


def with_optimizer_faults(
    lab: TrialRunner, measurement: Measurement, findings: Sequence[Finding], tolerance: float, samples: Sequence[int]
) -> list[Finding]:
    """Worth a look if kernels do much of the harm, or if the whole target is much worse than its units one by one."""
    untouched, traced = measurement.untouched, measurement.traced
    if untouched is None or traced is None:
        return list(findings)
    only_when_whole = untouched.size > max(tolerance, _MUCH_WORSE * traced.size)
    by_kernels = sum(math.inf if f.impact is None else f.impact for f in findings if f.cause == "runtime")
    if not only_when_whole and (not by_kernels or by_kernels < _MUCH_OF_IT * untouched.size):
        return list(findings)
    on, off = Scores(), Scores()
    for optimized, plain in lab.workers.map("Without optimizations", _both_ways, lab.batches(samples)):
        on, off = on + optimized, off + plain
    if not on.size > _MUCH_WORSE * off.size:
        return list(findings)
    error = f"off by {on.size:.2g}" if on.missing is None else "broken"
    sentence = (
        f"With the runtime's graph optimizations off the whole target is off by {off.size:.2g}; with them on it is "
        f"{error} ({len(samples)} samples)."
    )
    if not only_when_whole:
        return [replace(f, evidence=f"{f.evidence} {sentence}") if f.cause == "runtime" else f for f in findings]
    fused = [name for name, tally in measurement.units.items() if tally.facts.is_fused]
    where = "It merges these units with their neighbours, so the fault is likely among them." if fused else ""
    fault = Finding(
        units=tuple(fused or measurement.units)[: None if fused else 1],
        cause="runtime",
        evidence=f"The optimizer is at fault: each unit is right when it runs alone. {sentence} {where}".strip(),
        remedy=_REMEDY,
        impact=finite_or_none(untouched.size),
        impact_missing=untouched.missing,
        figures={"rel_l2_unoptimized": off.size},
    )
    # Rounding that was only named because the outputs are off is not to blame after all.
    return [fault, *(findings if traced.size >= tolerance else [f for f in findings if f.cause != "resolution"])]


def _both_ways(case: Case, samples: tuple[int, ...]) -> tuple[Scores, Scores]:
    assert case.setup.target is not None
    batch = case.data.load(samples)
    judge = GoldenOutputs(golden_outputs(case, batch), samples)
    harms = []
    for run in (case.setup.target.run_untouched, case.setup.target.run_unoptimized):
        try:
            harms.append(judge.judge(run(batch)))
        except CannotRun as error:
            harms.append(Scores(failure=str(error)))
    return harms[0], harms[1]
