"""Names the model formats that the tracer does not read, so that none is called a damaged file of another."""

import os

from tracer.core.errors import InputError
from tracer.core.request import Side

_NAMES = {
    ".xml": "an OpenVINO IR model",
    **dict.fromkeys((".mlmodel", ".mlpackage", ".mlmodelc"), "a Core ML model"),
    ".pte": "an ExecuTorch program",
    **dict.fromkeys((".engine", ".plan", ".trt"), "a TensorRT engine"),
}
_WAY_IN = {
    "model": "Give the ONNX or PyTorch model that it was made from.",
    "target": "Run it yourself, and give its results as a callback or a dump (see docs/devices.md).",
}
_SHORTER_WAYS = {
    ".xml": " Or give its ONNX file with --runtime openvino.",
    **dict.fromkeys((".engine", ".plan", ".trt"), " Or give its ONNX file with --provider tensorrt."),
}


def refuse_unread_format(source: object, side: Side) -> None:
    if not isinstance(source, str | os.PathLike):
        return
    suffix = os.path.splitext(os.path.normpath(source))[1].lower()
    if suffix in _NAMES and os.path.exists(os.path.expanduser(source)):
        advice = _WAY_IN[side] + (_SHORTER_WAYS.get(suffix, "") if side == "target" else "")
        raise InputError(f"The {side} ({source}) is {_NAMES[suffix]}, which the tracer does not read. {advice}")
