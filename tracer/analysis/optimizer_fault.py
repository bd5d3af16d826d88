"""A target that is right with the runtime's graph optimizations off, and wrong with them on."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from emulators.floats import FloatRounder
from reports.records.trace import Finding
from tracer.analysis import thresholds
from tracer.analysis.causes.resolution import Resolution
from tracer.analysis.causes.runtime import RuntimeFault
from tracer.analysis.causes.unknown import Unknown
from tracer.analysis.findings import weight
from tracer.analysis.measure import Measurement
from tracer.analysis.notes import off_by
from tracer.analysis.trials import TrialRunner
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.core.protocols import Point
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
    fault = _own_casts(runner, end_to_end, samples)
    if fault is None:
        (fused,) = runner.workers.map("Which fusion", _wrong_fusions, [(tuple(samples), max(tolerance, off.size))])
        fault = _optimized_fault(runner.case, measurement, fused, sentence, {"rel_l2_unoptimized": off.size})
    findings = [
        f for f in findings if f.cause != Unknown.name or "emulated_error" not in f.figures
    ]  # the cause is known now
    # Rounding that was only named because the outputs are off is not to blame after all.
    return [fault, *(findings if traced.size >= tolerance else [f for f in findings if f.cause != Resolution.name])]


def _optimized_fault(
    case: Case, measurement: Measurement, fused: Sequence[str], sentence: str, figures: Mapping[str, float]
) -> Finding:
    """A fusion may only have chosen another kernel, whose fault is then none of the optimizer's."""
    cause, target, scores = RuntimeFault(), case.setup.target, measurement.end_to_end
    assert target is not None
    remedy = cause.remedy("optimizer", target)
    if not fused:
        evidence = f"Each unit is right when it runs alone. {sentence} Which nodes go wrong is not known."
        return cause.finding(fused, evidence, remedy, scores, figures, "optimized")
    where = f"It is right too once the optimizer cannot merge {' and '.join(fused)}."
    why = target.fusion_fault(fused)
    facts = {name: measurement.units[name].facts for name in fused if name in measurement.units}
    if not why and (others := [name for name in facts if facts[name].other_kernels]):
        name = next((name for name in others if facts[name].runtime_hint), others[0])
        evidence = f"The kernel that {name} is fused into is off. {facts[name].other_kernels} {sentence} {where}"
        return cause.finding(others, evidence, facts[name].runtime_hint or cause.remedy("", target), scores, figures)
    evidence = f"The optimizer is at fault: each unit is right when it runs alone. {sentence} {where} {why or ''}"
    remedy = f"Keep these units in FP32. Or {remedy[0].lower()}{remedy[1:]}"
    return cause.finding(fused, evidence.strip(), remedy, scores, figures, "optimizer")


def _own_casts(runner: TrialRunner, end_to_end: Scores, samples: Sequence[int]) -> Finding | None:
    """A compiler may leave out a cast that the model itself has. It then differs by being the more exact of the two."""
    of_model, of_target = Scores(), Scores()
    for model, target in runner.workers.map("Without its own casts", _against_exact, runner.batches(samples)):
        of_model, of_target = of_model + model, of_target + target
    if not thresholds.OPTIMIZER_FACTOR * of_target.size < of_model.size or of_model.failure:
        return None
    setup = runner.case.setup
    units = [name for name, points in setup.points.items() if any(_is_narrow_float(point) for point in points)]
    evidence = (
        "The model's own cast to 16 bits loses the accuracy, and the optimized target leaves that cast out. Against "
        f"the model without such casts, the model is off by {off_by(of_model)} and the target by {off_by(of_target)}, "
        "so the target is the more exact of the two."
    )
    remedy = "Take the cast out of the model, or move it to where the values are small, so that the two agree."
    figures = {"error_of_model": of_model.size, "error_of_target": of_target.size}
    finding = Resolution().finding(units[: thresholds.SPREAD_LEADERS], evidence, remedy, end_to_end, figures)
    return replace(finding, title="The model's own cast loses accuracy")


def _is_narrow_float(point: Point) -> bool:
    return isinstance(point.rounder, FloatRounder) and not point.is_constant


def _against_exact(case: Case, samples: tuple[int, ...]) -> tuple[Scores, Scores]:
    """The model and the target, each against the model without its own casts."""
    target, batch = case.setup.target, case.data.load(samples)
    assert target is not None
    try:
        judge = GoldenOutputs(target.run_without_own_casts(batch), batch, Scorer(case.tasks))
        return judge.judge(golden_outputs(case, batch)), judge.judge(target.run_end_to_end(batch))
    except CannotRun as error:
        return Scores(failure=str(error)), Scores(failure=str(error))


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
