"""Values are too small for a float's exponent, or probabilities for the step of their range."""

from collections.abc import Iterator

import numpy as np

from emulators.inner_values import InnerRounder
from emulators.kernel_facts import EXPONENTIALS, SQUARES, KernelFact
from reports.text import number
from tracer.analysis import thresholds
from tracer.analysis.causes.cause import Cause, Symptom
from tracer.analysis.causes.values import PointValues, percent
from tracer.analysis.trials import in_region


class Underflow(Cause):
    name = "underflow"
    title = "Small values underflow"
    remedies = {
        "": "Keep it and the nodes that read it in FP32, or use bf16, which has FP32's range. "
        "Scaling the values up before, and down after, also works.",
        "widest": "Scale the values up before, and down after, or keep it and the nodes that read it in FP32.",
        "probabilities": "Leave this tensor in float, or give it 16 bits.",
        "probabilities: 16 bits": "Leave this tensor in float.",
    }

    def in_values(self, values: PointValues) -> Iterator[Symptom]:
        if isinstance(values.point.rounder, InnerRounder):
            yield from _inside_kernel(values, values.point.rounder.fact)
            return
        (low, high), small, smallest_normal = values.range, values.small, values.grid.smallest_normal
        if smallest_normal is not None and (tiny := in_region("subnormal", values.exact, values.grid)).any():
            yield _subnormal(values, tiny, smallest_normal)
        is_unit_range = low == 0 and abs(high - 1) < thresholds.UNIT_RANGE
        if is_unit_range and small and small.are_crushed and small.flushed >= thresholds.FLUSHED_PROBABILITIES:
            evidence = (
                f"{values.subject} is quantized from 0 to 1 in steps of {values.grid.step.max():.2g} "
                f"({values.point.label}), and {percent(small.flushed)} of its values become 0"
            )
            yield Symptom(evidence, "probabilities", small.figures)


def _inside_kernel(values: PointValues, fact: KernelFact) -> Iterator[Symptom]:
    if fact in (SQUARES, EXPONENTIALS) and (tiny := in_region("subnormal", values.exact, values.grid)).any():
        typical = float(np.median(values.exact[tiny]))
        evidence = (
            f"inside its kernel, the terms of {fact.holds} are {typical:.2g} or less, too small for fp16, for "
            f"{percent(float(tiny.mean()))} of the results. They are held in fp16 by {fact.runtimes}"
        )
        yield Symptom(evidence, "inner", {"typical_value": typical})


def _subnormal(values: PointValues, tiny: np.ndarray, smallest: float) -> Symptom:
    exact, rounded, label = values.exact, values.rounded, values.point.label
    share, flushed = float(tiny.mean()), float(np.mean(tiny & (rounded == 0)))
    typical = float(np.median(np.abs(exact[tiny])))
    if exact.size == 1:
        evidence = (
            f"{values.subject} is {number(exact.item())}, too small for {label}, and becomes {number(rounded.item())}"
        )
    else:
        evidence = (
            f"{percent(share)} of the values of {values.subject} (typically {typical:.2g}) are subnormal in {label} "
            f"(under {smallest:.2g}), and {percent(flushed)} become zero"
        )
    figures = {
        "share_subnormal": share,
        "share_flushed": flushed,
        "typical_value": typical,
        "smallest_normal": smallest,
    }
    return Symptom(evidence, "float", figures, "subnormal", advice="widest" if values.has_widest_exponent else None)
