"""A target that is right with the runtime's graph optimizations off, and wrong with them on."""

from collections.abc import Sequence
from dataclasses import replace

from reports.records.trace import Finding
from tracer.analysis import thresholds
from tracer.analysis.causes.resolution import Resolution
from tracer.analysis.causes.runtime import Runtime
from tracer.analysis.causes.unknown import Unknown
from tracer.analysis.findings import weight
from tracer.analysis.measure import Measurement
from tracer.analysis.notes import off_by
from tracer.analysis.trials import TrialRunner, golden_outputs
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.metrics.outputs import GoldenOutputs, Scorer
from tracer.metrics.scores import Scores


def with_optimizer_faults(
    runner: TrialRunner, measurement: Measurement, findings: Sequence[Finding], tolerance: float, samples: Sequence[int]
) -> list[Finding]:
    """Worth a look if kernels cause much of the error, or if the whole target is much worse than its units."""
    end_to_end, traced = measurement.end_to_end, measurement.traced
    if end_to_end is None or traced is None:
        return list(findings)
    only_when_whole = end_to_end.size > max(tolerance, thresholds.OPTIMIZER_FACTOR * traced.size)
    by_kernels = sum(weight(f) for f in findings if f.blame == "runtime")
    if not only_when_whole and (not by_kernels or by_kernels < thresholds.OPTIMIZER_SHARE * end_to_end.size):
        return list(findings)
    on, off = Scores(), Scores()
    for optimized, plain in runner.workers.map("Without optimizations", _both_ways, runner.batches(samples)):
        on, off = on + optimized, off + plain
    if not on.size > thresholds.OPTIMIZER_FACTOR * off.size:
        return list(findings)
    error = f"off by {off_by(on)}" if on.missing is None else "broken"
    sentence = (
        f"With the runtime's graph optimizations off the whole target is off by {off_by(off)}; with them on it is "
        f"{error} ({len(samples)} samples)."
    )
    if not only_when_whole:
        return [replace(f, evidence=f"{f.evidence} {sentence}") if f.blame == "runtime" else f for f in findings]
    fused = [name for name, tally in measurement.units.items() if tally.facts.is_fused]
    where = "It merges these units with their neighbours, so the fault is likely among them."
    if not fused:
        where = "Which nodes it gets wrong is not known."
    cause = Runtime()
    fault = cause.finding(
        fused,
        f"The optimizer is at fault: each unit is right when it runs alone. {sentence} {where}",
        cause.remedy("optimizer", runner.case.setup.target),
        end_to_end,
        {"rel_l2_unoptimized": off.size},
    )
    findings = [f for f in findings if f.cause != Unknown.name or f.units]  # the cause is known now
    # Rounding that was only named because the outputs are off is not to blame after all.
    return [fault, *(findings if traced.size >= tolerance else [f for f in findings if f.cause != Resolution.name])]


def _both_ways(case: Case, samples: tuple[int, ...]) -> tuple[Scores, Scores]:
    assert case.setup.target is not None
    batch = case.data.load(samples)
    judge = GoldenOutputs(golden_outputs(case, batch), batch, Scorer(case.tasks))
    scored = []
    for run in (case.setup.target.run_end_to_end, case.setup.target.run_unoptimized):
        try:
            scored.append(judge.judge(run(batch)))
        except CannotRun as error:
            scored.append(Scores(failure=str(error)))
    return scored[0], scored[1]
