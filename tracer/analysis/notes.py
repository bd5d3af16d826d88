"""What a reader must know to trust a trace."""

from reports.records.verdict import runtime_hides_fault
from reports.text import amount
from tracer.analysis import thresholds
from tracer.analysis.measure import Measurement
from tracer.analysis.risks import some_of
from tracer.core.protocols import Data
from tracer.metrics.scores import Scores
from tracer.metrics.verdict import is_lost


def trust_notes(measurement: Measurement, data: Data, tolerance: float, basis: str) -> list[str]:
    """`basis` says how many samples were measured, if not all."""
    notes = []
    traced, end_to_end, shift = measurement.traced, measurement.end_to_end, measurement.tracing_shift
    if end_to_end is not None and end_to_end.failure:
        notes.append(f"Run end to end, the target fails {end_to_end.failure}.")
    if traced is not None and traced.failure:
        notes.append(f"The run unit by unit did not reach the outputs: {traced.failure}.")
    if traced is not None and end_to_end is not None and shift is not None and tracing_changed_result(measurement):
        if is_lost(traced, tolerance) and runtime_hides_fault(end_to_end.size, traced.size, 0):
            notes.append(
                "This runtime hides the fault by computing in more bits than the graph asks for. The units were "
                "measured strictly in the format, as on a device that keeps to it."
            )
        elif end_to_end.size > max(tolerance, thresholds.UNEXPLAINED * traced.size):
            notes.append(
                f"The units do not explain the loss: the output error is {off_by(traced)} when they run one by one, "
                f"and {off_by(end_to_end)} end to end{basis}. Look at what the runtime fuses across units, and at "
                "any nodes that are not aligned."
            )
        elif shift.is_broken:
            notes.append("Run unit by unit, the target has other NaNs, infinities or shapes than end to end.")
        else:
            notes.append(
                f"The target's runs unit by unit and end to end differ by {_size(shift.size)}, since fused kernels "
                f"round in other places. Against FP32 they are off by {off_by(traced)} and {off_by(end_to_end)}"
                f"{basis}. The outputs shown are those of the run end to end."
            )
    drifts = ((name, tally.cumulative) for name, tally in measurement.units.items() if tally.cumulative)
    for name, drift in [(name, drift) for name, drift in drifts if drift.shapes][:1]:
        assert drift.shapes is not None
        sample = "" if drift.first_broken is None else f" (sample {data.position(drift.first_broken)})"
        notes.append(
            f"Free-running, the shapes diverge at {name}: {list(drift.shapes[0])} in the target, "
            f"{list(drift.shapes[1])} in FP32{sample}. From there on, only teacher-forced errors are measured."
        )
    if other := [name for name, tally in measurement.units.items() if tally.facts.other_kernels]:
        notes.append(
            f"Measured on other kernels than the whole target uses: {some_of(other)}. "
            f"{measurement.units[other[0]].facts.other_kernels}"
        )
    return notes


def tracing_changed_result(measurement: Measurement) -> bool:
    return measurement.tracing_shift is not None and measurement.tracing_shift.size > thresholds.TRACING_SHIFT


def off_by(scores: Scores) -> str:
    error = scores.worst[0]
    if scores.missing:
        return (
            "NaN or infinity"
            if scores.missing == "not_finite"
            else "a failed run"
            if scores.failure
            else "a changed shape"
        )
    return _size(error.value) if error.measure == "rel_l2" else amount(error.value, error.measure)


def _size(size: float) -> str:
    return f"rel-L2 {size:.2g}" if size < float("inf") else "NaN, infinity or a changed shape"
