"""The target loses what the emulation does not, and nothing that was measured says why."""

from reports.records.released import Blame
from tracer.analysis.causes.cause import Cause, Mismatch, Symptom
from tracer.analysis.causes.runtime import describe_gap
from tracer.analysis.measure import Tally
from tracer.core.protocols import Unit


class Unknown(Cause):
    name = "unknown"
    title = "The format does not explain this error"
    remedies = {
        "": "Compare what the target and the model compute there: weights, scales, layout and the order of operations.",
        "stretch": "Compare what the device and the model compute there: weights, scales, layout and the order of "
        "operations. To narrow it down, dump the tensors inside it too.",
        "unread": "Keep these units in float, or write their quantization as QuantizeLinear and DequantizeLinear, "
        "which can be traced.",
        "nowhere": "Check that the target was made from this model and gets the same inputs, and look at any nodes "
        "that are not aligned.",
    }
    titles = {"unread": "Accuracy is lost where the quantization cannot be read"}
    blame: Blame = "unknown"
    is_everywhere = True
    scattered_kinds = ("unread", "")

    def in_target(self, unit: Unit, tally: Tally) -> Mismatch | None:
        if not tally.unread_mismatches:
            return None
        gap, figures = describe_gap(tally)
        evidence = (
            f"On the same inputs, the target's result {gap}. Its graph cannot be run in exact arithmetic here, so "
            "it is not known whether the graph or the kernel is at fault."
        )
        return Mismatch(evidence, "the target differs from the emulation", figures, unit.op)


def not_emulated(unread: str | None) -> Symptom:
    if unread is None:
        return Symptom("this unit is not emulated, so it is not known whether the format or the kernel loses here")
    return Symptom(f"{unread} So it is not known whether the format, the graph or the kernel loses here", "unread")
