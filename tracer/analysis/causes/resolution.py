"""What is left when no other cause fits: the steps are too coarse."""

from tracer.analysis.causes.cause import Cause, Effect, Symptom
from tracer.analysis.causes.values import subject
from tracer.core.protocols import Point


class Resolution(Cause):
    name = "resolution"
    title = "The format has too few bits here"
    remedies = {
        "": "Give these units more bits, or keep them in float.",
        "groups": "Give these weights more bits or a smaller group size, or keep them in float.",
        "tensor": "Quantize these weights per channel or per group, give them more bits, or keep them in float.",
        "channel": "Quantize these weights per group, give them more bits, or keep them in float.",
    }
    is_everywhere = True
    scattered_kinds = ("",)

    def in_effect(self, effect: Effect) -> Symptom:
        evidence = (
            f"rounding {subject(effect.point)} to {effect.point.label} changes the unit's result by rel-L2 "
            f"{effect.local:.2g}; no clipping or outliers explain it, so the quantization step is too coarse"
        )
        advice, figures = _advice(effect.point), {"local_rel_l2": effect.local}
        return Symptom(evidence, figures=figures, is_fallback=True, advice=advice, is_whole_unit=not advice)


def _advice(point: Point) -> str:
    """Only a matrix under scales can be given more of them."""
    encoding = point.rounder.encoding
    if point.role != "weight" or point.channel_axis is None or encoding.scaling in ("none", "block"):
        return ""
    return "groups" if encoding.block_size else "tensor" if encoding.static_scales == 1 else "channel"
