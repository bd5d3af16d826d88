"""A unit's own error is no more than usual, and what follows magnifies it."""

import math

from tracer.analysis import thresholds
from tracer.analysis.causes.cause import Cause, Effect, Symptom
from tracer.analysis.causes.values import subject


class Amplification(Cause):
    name = "amplification"
    title = "Later layers magnify a small rounding error"
    remedies = {
        "": "Keep it in FP32, up to and including the node that magnifies the error. If the values share a large "
        "offset, subtract it before rounding.",
        "phase": "Keep it in FP32, up to and including the Sin or Cos. Or reduce the angle modulo 2π before rounding.",
        "shape": "Keep the nodes that predict the length or count in float. If a slightly different length or count "
        "does no harm, judge the model by a metric of your own instead of value by value.",
        "state": "Keep the state in FP32, with the nodes that update it.",
    }
    titles = {"state": "Rounding errors build up in the state"}
    is_everywhere = True
    scattered_kinds = ("shape", "state")

    def in_effect(self, effect: Effect) -> Symptom | None:
        local, impact = effect.local, effect.impact
        rounding = f"rounding {subject(effect.point)} to {effect.point.label}"
        if math.isinf(local):
            evidence = f"{rounding} makes the unit's result NaN or infinite, as when a Log or a Div gets a 0"
            return Symptom(evidence, is_fallback=True)
        if not local < thresholds.USUAL_ERROR:  # the format is to blame after all
            return None
        start, figures = f"{rounding} changes the unit's result by only rel-L2 {local:.2g}", {"local_rel_l2": local}
        if effect.scores.resized:
            decided = "a later node computes a length or a count from it, which any error can change"
            return Symptom(f"{start}, but {decided}", "shape", figures)
        if not impact >= thresholds.AMPLIFIED * local > 0:
            return None
        if math.isinf(impact):
            return Symptom(
                f"{start}, and later layers turn that into NaN or infinity", figures=figures, is_fallback=True
            )
        if effect.is_state:
            evidence = f"{start}, but that is the state, which is rounded again at every step"
            return Symptom(evidence, "state", figures | {"magnification": impact / local}, is_fallback=True)
        evidence = f"{start}, and later layers magnify that {impact / local:,.0f} times"
        advice = "phase" if any(op.lower() in ("sin", "cos") for op in effect.readers) else None
        return Symptom(evidence, figures=figures | {"magnification": impact / local}, is_fallback=True, advice=advice)
