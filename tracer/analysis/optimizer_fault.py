"""A target that is right with the runtime's graph optimizations off, and wrong with them on."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from reports.records.trace import Finding
from tracer.analysis import thresholds
from tracer.analysis.causes.resolution import Resolution
from tracer.analysis.causes.runtime import Runtime
from tracer.analysis.causes.unknown import Unknown
from tracer.analysis.findings import weight
from tracer.analysis.measure import Measurement
from tracer.analysis.notes import off_by
from tracer.analysis.trials import TrialRunner
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.execution.candidates import golden_outputs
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
    (fused,) = runner.workers.map("Which fusion", _wrong_fusions, [(tuple(samples), max(tolerance, off.size))])
    target = runner.case.setup.target
    assert target is not None
    where, remedy = "Which nodes it gets wrong is not known.", Runtime().remedy("optimizer", target)
    if fused:
        why = target.fusion_fault(fused) or ""
        where = f"It is right too once the optimizer cannot merge {' and '.join(fused)}. {why}"
        remedy = f"Keep these units in FP32. Or {remedy[0].lower()}{remedy[1:]}"
    fault = Runtime().finding(
        fused,
        f"The optimizer is at fault: each unit is right when it runs alone. {sentence} {where}".strip(),
        remedy,
        end_to_end,
        {"rel_l2_unoptimized": off.size},
        "optimizer",
    )
    findings = [f for f in findings if f.cause != Unknown.name or f.units]  # the cause is known now
    # Rounding that was only named because the outputs are off is not to blame after all.
    return [fault, *(findings if traced.size >= tolerance else [f for f in findings if f.cause != Resolution.name])]


def _wrong_fusions(case: Case, job: tuple[tuple[int, ...], float]) -> list[str]:
    """The units that must be kept apart from their readers, by bisection, with those readers. Empty if none helps."""
    (samples, good), target, units = job, case.setup.target, case.model.units
    assert target is not None
    judged = []
    for group in case.data.split(samples, len(samples)):
        batch = case.data.load(group)
        judge = GoldenOutputs(golden_outputs(case, batch), batch, Scorer(case.tasks))
        with suppress(CannotRun):
            judged.append((judge.judge(target.run_end_to_end(batch)).size, batch, judge))
    if not judged:
        return []
    worst, batch, judge = max(judged, key=lambda entry: entry[0])
    names, needed = [unit.name for unit in units], list[str]()

    def holds(count: int) -> bool:
        try:
            size = judge.judge(target.run_unfused(batch, [*names[:count], *needed])).size
        except CannotRun:
            return False
        return size <= thresholds.OPTIMIZER_FACTOR * good and size < worst / thresholds.OPTIMIZER_FACTOR

    end = len(names)
    if not holds(end):
        return []
    while len(needed) < thresholds.MOST_FUSION_FAULTS and not (needed and holds(0)):
        end = bisect_left(range(1, end), True, key=holds)
        needed.append(names[end])
    taps = {tap for unit in units if unit.name in needed for tap in unit.outputs}
    return [unit.name for unit in units if unit.name in needed or not taps.isdisjoint(unit.inputs)]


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
