"""Advice that names ONNX Runtime's settings, by cause and kind. It takes the place of the cause's own."""

REMEDIES = {
    ("overflow", "bias"): (
        "A bias's scale is the input's times the weight's. Give the nearly dead weight channels a larger scale "
        "(MinimumRealRange in ONNX Runtime's quantizer), or keep this node in float."
    ),
    ("outliers", "mask"): (
        "Leave this tensor in float: remove its QuantizeLinear, which stays when only the node is excluded and the "
        "next node is still quantized. Or export with a small mask value, such as -30, and calibrate again."
    ),
    ("weight_range", ""): (
        "Quantize these weights per channel (per_channel=True, for Conv, MatMul and Gemm), or keep them in float."
    ),
    ("runtime", ""): (
        "The graph is right, so another format may not be needed. Keep these nodes off this kernel (leave them in "
        "float, or use another provider), and report it to the runtime's makers."
    ),
    ("runtime", "optimizer"): (
        "Lower graph_optimization_level for this model, or find the optimizer with `disabled_optimizers`, "
        "and report it to the runtime's makers."
    ),
}
