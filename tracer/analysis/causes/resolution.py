"""What is left when no other cause fits: the steps are too coarse."""

from tracer.analysis.causes.cause import Cause, Effect, Symptom
from tracer.analysis.causes.values import subject

OPAQUE = Symptom(
    "the target rounds inside this unit, where it cannot be emulated, so the cause is not known more closely", "opaque"
)


class Resolution(Cause):
    name = "resolution"
    title = "The format has too few bits here"
    remedies = {"": "Give these units more bits, or their weights a smaller group size, or keep them in float."}
    is_everywhere = True
    scattered_kinds = ("", "opaque")

    def in_effect(self, effect: Effect) -> Symptom:
        evidence = (
            f"rounding {subject(effect.point)} to {effect.point.label} changes the unit's result by rel-L2 "
            f"{effect.local:.2g}; the range suits the values, but the steps are coarse"
        )
        return Symptom(evidence, figures={"local_rel_l2": effect.local}, is_fallback=True)
