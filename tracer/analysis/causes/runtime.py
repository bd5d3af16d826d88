"""The graph is right, and a kernel or the optimizer is off by more than ties explain."""

from reports.records.released import Blame
from tracer.analysis.causes.cause import Cause, Mismatch
from tracer.analysis.measure import Tally
from tracer.core.protocols import Target, Unit


class RuntimeFault(Cause):
    name = "runtime"
    title = "The runtime's kernel gives a wrong result"
    remedies = {
        "": "The graph is right, so another format may not be needed. Keep these nodes off this kernel (leave them in "
        "float, or run them elsewhere), and report it to the runtime's makers.",
        "device": "Check this unit's kernel: on the same inputs it does not compute what the model and the recipe say.",
        "crash": "Try another version of the runtime, and report it to its makers.",
        "optimizer": "Turn the runtime's graph optimizations off for this model, and report it to its makers.",
    }
    titles = {
        "optimizer": "The runtime's graph optimizer breaks the model",
        "optimized": "The model is wrong only with the runtime's optimizations on",
        "crash": "The runtime crashes",
    }
    blame: Blame = "runtime"

    def in_target(self, unit: Unit, tally: Tally) -> Mismatch | None:
        if tally.kernel_mismatches <= tally.unread_mismatches:
            return None
        (gap, figures), kernels, hint = describe_gap(tally), tally.facts.kernels, tally.facts.runtime_hint
        whose = f"the {', '.join(kernels)} kernel's" if 0 < len(kernels) <= 3 else "the target's"
        summary = f"the {', '.join(kernels) or 'target'} kernel differs from exact arithmetic"
        return Mismatch(
            f"On the same inputs, {whose} result {gap}.", summary, figures, hint or kernels or unit.op, hint
        )

    def remedy(self, kind: str, target: Target | None) -> str:
        # A target that runs only single units is a callback or a dump, whose kernels are the user's own.
        is_device = target is not None and target.is_under_test and not target.runs_whole
        return super().remedy("device" if is_device else kind, target)


def describe_gap(tally: Tally) -> tuple[str, dict[str, float]]:
    """How the target's result differs from the emulation."""
    assert tally.target_vs_emulated is not None and tally.emulated is not None
    difference, expected = tally.target_vs_emulated, tally.emulated.size
    if difference.shapes:
        gap = f"has shape {difference.shapes[0]}, not {difference.shapes[1]}"
    elif difference.is_broken:
        gap = f"has {difference.nan_count:,} NaNs and {difference.inf_count:,} infinities that the emulation lacks"
    else:
        steps = f", up to {tally.steps_off:.0f} quantization steps" if tally.steps_off >= 1 else ""
        cost = f"while rounding alone costs {expected:.2g}" if expected else "though nothing here is rounded"
        reference = "the emulation (FP32 with the same rounding)" if expected else "FP32"
        gap = f"differs from {reference} by rel-L2 {difference.size:.2g}{steps}, {cost}"
    return gap, {"rel_l2_target_vs_emu": difference.size, "rel_l2_emu": expected, "steps_off": tally.steps_off}
