"""ONNX models and targets, behind `tracer.core.protocols`.

Imports run one way: internals.py, graph, runtimes, golden, opening, align, quantize, edit, then the other files here.
"""

from tracer.core.options import JUDGING, RUNTIME, Option
from tracer.core.request import Side, SourceKind

_COMMANDS, _MISUSE = (*JUDGING, "extract"), "is for an ONNX target, and none runs"


def _claims(source: object, side: Side) -> bool:
    return True


def _option(metavar: str, help: str, kind: type = str, flag: str = "", is_path: bool = False) -> Option:
    return Option(metavar, help, kind, RUNTIME, commands=_COMMANDS, flag=flag, is_path=is_path, misuse=_MISUSE)


RUNTIME_OPTIONS = {
    "runtime": _option("NAME", "What runs an ONNX target: onnxruntime or openvino."),
    "precision_hint": _option("TYPE", "For OpenVINO: f32 (default), bf16 or f16."),
    "provider": _option("NAME", "ONNX Runtime's execution provider for the target (CPU)."),
    "provider_options": _option("KEY=VALUE", "An option of that provider.", dict, "--provider-option"),
    "session_options": _option("KEY=VALUE", "An ONNX Runtime session config entry.", dict, "--session-option"),
    "custom_ops": _option("LIBRARY", "A library of ONNX Runtime operators.", list, is_path=True),
}
_PORTABLE = Option(
    *("", "Allow int8 weights whose accuracy needs a CPU with VNNI.", bool),
    commands=["plan"],
    flag="--no-portable",
    misuse="is for a plan that writes an ONNX model",
)
KIND = SourceKind(
    "onnx",
    _claims,
    "tracer.backends.onnx.backend:OnnxBackend",
    {**RUNTIME_OPTIONS, "portable": _PORTABLE},
    packages="onnx onnxruntime",
)
