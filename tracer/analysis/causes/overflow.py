"""Values pass the largest that a float format, or an int32 bias, can hold."""

from collections.abc import Iterator

import numpy as np

from emulators.inner_values import InnerRounder
from emulators.kernel_facts import KernelFact
from reports.text import number
from tracer.analysis import thresholds
from tracer.analysis.causes.cause import Cause, Symptom
from tracer.analysis.causes.values import PointValues, percent


class Overflow(Cause):
    name = "overflow"
    title = "Values overflow the format"
    remedies = {
        "": "Keep this unit and the next ones in FP32 until the values are small again, with no Cast to 16 bits "
        "between them. Or use bf16, which has FP32's range.",
        "widest": "Keep it in FP32, or scale the values down. A mask should be a modest value, such as -1e4.",
        "narrow": "Scale the tensor so that it fits the format, or give it 16 bits.",
        "block_sum": "Use a format for this unit that stores no sum of each block, or scale its input down.",
        "inner": "Keep this unit in FP32, with a Cast before and after it: its result fits in fp16 again. If your "
        "runtime is none of those named, trace on it with --provider, and its own kernels decide.",
        "bias": "A bias's scale is the input's times the weight's. Give the nearly dead weight channels a larger "
        "scale, or keep this node in float.",
    }
    titles = {"inner": "A value overflows inside a kernel"}
    carries_on = thresholds.NEIGHBOUR_HOPS
    breaks_values = True

    def in_values(self, values: PointValues) -> Iterator[Symptom]:
        if isinstance(values.point.rounder, InnerRounder):
            yield from _inside_kernel(values, values.point.rounder.fact)
            return
        yield from _in_block_sums(values)
        if not (excess := values.excess) or (values.is_calibrated and np.isfinite(values.rounded[excess.where]).all()):
            return
        if values.has_even_steps:
            limit = float(np.broadcast_to(values.grid.high, values.exact.shape)[excess.where].max())
            evidence = (
                f"{values.subject} reaches {number(excess.furthest)}, but int32 at its scale holds only "
                f"{number(limit)}, so it saturates"
            )
            yield Symptom(evidence, "bias", excess.figures, "out_of_range")
        else:
            rounded, bits = values.rounded[excess.where], values.point.rounder.encoding.bits
            fate = (
                "become NaN"
                if np.isnan(rounded).any()
                else "become infinite"
                if np.isinf(rounded).any()
                else "saturate"
            )
            advice = "widest" if values.has_widest_exponent else "narrow" if bits < 16 else None
            evidence = (
                f"{values.subject} reaches {excess.furthest:,.6g}, beyond the largest {values.point.label} value "
                f"({values.range[1]:,.6g}), so {percent(excess.share)} of the values {fate}"
            )
            yield Symptom(evidence, "float", excess.figures, "out_of_range", advice=advice)


def _inside_kernel(values: PointValues, fact: KernelFact) -> Iterator[Symptom]:
    if excess := values.excess:
        held = fact.holds if values.exact.ndim else "the number of terms that it divides by"
        evidence = (
            f"inside its kernel, {held} reaches {excess.furthest:,.6g}, beyond the largest fp16 value "
            f"({values.range[1]:,.6g}), for {percent(excess.share)} of the results. That is held in fp16 by "
            f"{fact.runtimes}"
        )
        yield Symptom(evidence, "inner", excess.figures)


def _in_block_sums(values: PointValues) -> Iterator[Symptom]:
    encoding = values.point.rounder.encoding
    if (limit := encoding.largest_block_sum) is None:
        return
    largest = float(np.abs(values.finite.reshape(-1, encoding.block_size).sum(1)).max())
    if (np.isfinite(values.exact) & ~np.isfinite(values.rounded)).any():
        evidence = (
            f"{values.subject} has a block of {encoding.block_size} values that sums to {largest:,.6g}. "
            f"{values.point.rounder.label} stores that sum, and holds only {limit:,.6g}, so the result is not finite"
        )
        yield Symptom(evidence, "block_sum", {"block_sum": largest, "range_high": limit})
