"""A small error tips a comparison, a TopK, an ArgMax or a router, and the model takes another way."""

from tracer.analysis import thresholds
from tracer.analysis.causes.cause import Cause, Effect, Symptom
from tracer.analysis.causes.values import percent, subject


class Decision(Cause):
    name = "decision"
    title = "Rounding flips a decision"
    remedies = {
        "": "Keep the deciding unit in FP32, with the units that compute its scores. Where two candidates are nearly "
        "tied, any rounding can tip them: if either will do, judge the model by its task.",
        "threshold": "Keep the deciding unit in FP32, or move the threshold to a value that the format holds and "
        "that the data does not lie on.",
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
        evidence += f". With FP32's decisions, {left} of its error at the outputs is left"
        kind = "threshold" if effect.scalar is not None else ""
        return Symptom(
            evidence,
            kind,
            {"share_flipped": flips.share},
            is_fallback=effect.local >= thresholds.USUAL_ERROR and not flips.is_own,
        )
