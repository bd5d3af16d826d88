"""A small error tips a comparison, a TopK, an ArgMax or a router, and the model takes another way."""

from tracer.analysis import thresholds
from tracer.analysis.causes.cause import Cause, Effect, Symptom
from tracer.analysis.causes.values import percent, subject


class Decision(Cause):
    name = "decision"
    title = "Rounding flips a decision"
    remedies = {
        "": "Keep the deciding unit in FP32, with the units that compute its scores. Where two candidates are nearly "
        "tied, any rounding can swap them: if either will do, judge the model by a metric of your own.",
        "threshold": "Keep the comparison in FP32, or choose a threshold that the format represents exactly and "
        "that few values lie near.",
    }
    scattered_kinds = ("", "threshold")

    def in_effect(self, effect: Effect) -> Symptom | None:
        flips = effect.flips
        if flips is None or not flips.pinned < thresholds.DECIDED * flips.free:
            return None
        evidence = (
            f"rounding {subject(effect.point)} to {effect.point.label} flips the decision of {flips.unit.name} "
            f"({flips.unit.op}) in {percent(flips.share)} of cases"
        )
        if effect.scalar is not None:
            evidence += ": {} becomes {:.9g}".format(*effect.scalar)
        left = f"only {percent(flips.pinned / flips.free)}" if flips.pinned else "none"
        evidence += f". When the decisions are forced to be FP32's, {left} of the output error remains"
        kind = "threshold" if effect.scalar is not None else ""
        return Symptom(
            evidence,
            kind,
            {"share_flipped": flips.share},
            is_fallback=effect.local >= thresholds.USUAL_ERROR and not flips.is_own,
        )
