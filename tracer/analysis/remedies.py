"""What a user can do about each kind of fault."""

from reports.records.trace import Cause
from tracer.core.protocols import Target

_REMEDIES: dict[tuple[Cause, str | None], str] = {
    ("overflow", None): (
        "Keep it in FP32, with the nodes that read it until the values are small again and no Cast to 16 bits "
        "between them. Or use bf16, which has FP32's range."
    ),
    ("overflow", "bias"): (
        "A bias's scale is the input's times the weight's. Give the nearly dead weight channels a larger scale "
        "(MinimumRealRange in ONNX Runtime's quantizer), or keep this node in float."
    ),
    ("underflow", None): (
        "Keep it and the nodes that read it in FP32, or use bf16, which has FP32's range. "
        "Scaling the values up before, and down after, also works."
    ),
    ("underflow", "probabilities"): "Leave this tensor in float, or give it 16 bits.",
    ("clipping", None): (
        "Calibrate again on data like this, or with a method that cuts less (min-max). "
        "Dynamic quantization needs no calibration."
    ),
    ("clipping", "mask"): (
        "Leave the mask, and the sum that it is added to, in float. "
        "Or export with a finite mask value, such as -30, and calibrate again."
    ),
    ("clipping", "weight"): "Quantize this weight with a range that holds all of it (min-max).",
    ("outliers", None): (
        "Leave this tensor in float or give it 16 bits. If the large values do not matter, "
        "calibrate with a percentile instead of min-max."
    ),
    ("outliers", "mask"): (
        "Leave this tensor in float: remove its QuantizeLinear, which stays when only the node is excluded and its "
        "reader is still quantized. Or export with a small mask value, such as -30, and calibrate again."
    ),
    ("outliers", "channels"): (
        "Leave this tensor in float or give it 16 bits, or move the large channels' factor into the next weights "
        "(SmoothQuant)."
    ),
    ("outliers", "calibration"): "Find the odd samples in the calibration data, or calibrate with a percentile.",
    ("outliers", "weight"): "Quantize this weight in blocks, or keep it in float.",
    ("mixed_ranges", None): (
        "Leave this tensor in float or give it 16 bits, or even out the channels by moving their factors into the "
        "weights around it (equalization)."
    ),
    ("mixed_ranges", "joined"): (
        "Leave the joined tensor, and what only moves it on, in float. Or return the parts as separate outputs, "
        "or bring them to one range before they are joined."
    ),
    (
        "weight_range",
        None,
    ): "Give each channel its own scale (per_channel=True does so for Conv, MatMul and Gemm), or keep these in float.",
    ("weight_range", "input"): (
        "A scale for each output channel does not help here. Quantize this weight in blocks, "
        "equalize it with the layer before, or keep it in float."
    ),
    ("weight_range", "weight"): "Keep this constant in float; it is small.",
    ("amplification", None): (
        "Keep it in FP32, up to and including the node that magnifies the error. Or take the large common part "
        "(an offset, whole turns of a phase) out before rounding."
    ),
    ("amplification", "shape"): (
        "Keep the nodes that the shape is predicted from in float. If a slightly different length or count does no "
        "harm, judge the model by a metric of your own instead of value by value."
    ),
    ("resolution", None): "Give these units more bits, or smaller blocks for their weights, or keep them in float.",
    ("graph_mismatch", None): (
        "More bits will not help. Mend the step that made the target (export, optimizer or quantizer), "
        "or check that it was made from this very model."
    ),
    ("runtime", None): (
        "The graph is right, so another format may not be needed. Keep these nodes off this kernel (leave them in "
        "float, or use another provider), and report it to the runtime's makers."
    ),
    ("runtime", "device"): (
        "Check this unit's kernel: on the same inputs it does not compute what the model and the recipe say."
    ),
}


def kind_of_target(target: Target | None) -> str | None:
    """A target that runs only single units is a callback or a dump, whose kernels are the user's own."""
    return "device" if target is not None and target.is_under_test and not target.runs_whole else None


def remedy(cause: Cause, kind: str | None = None) -> str:
    return _REMEDIES.get((cause, kind), _REMEDIES[cause, None])
