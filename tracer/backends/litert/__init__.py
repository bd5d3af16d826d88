"""LiteRT's .tflite files, as the model and as a target.

Imports run one way: graph, reading, writing, sessions, lifting, model, pairing, target, quantizing, then the others.
"""

from typing import Any

from tracer.core.files import is_file_of_kind
from tracer.core.options import JUDGING, RUNTIME, Option
from tracer.core.request import Side, SourceKind

IDENTIFIER = b"TFL3"  # at bytes 4 to 8 of a file
NEEDS_FLOAT_FILE = "A plan for LiteRT starts from the model as a float .tflite file. Give that as the model."
_COMMANDS, _MISUSE = (*JUDGING, "extract"), "is for a .tflite file"


def _claims(source: Any, side: Side) -> bool:
    return is_file_of_kind(source, ".tflite", IDENTIFIER, 4)


OPTIONS = {
    "kernels": Option(
        *("SET", "LiteRT's kernels for the target: xnnpack (default), builtin or reference.", str, RUNTIME),
        commands=_COMMANDS,
        misuse=_MISUSE,
    ),
    "signature": Option(
        *("NAME", "The signature to run, in a .tflite file that has several.", str, RUNTIME),
        commands=(*_COMMANDS, "capture"),
        misuse=_MISUSE,
    ),
    "all_integer": Option(
        *("", "Keep a .tflite model in integers throughout, for NPUs and microcontrollers.", bool),
        commands=["plan"],
        misuse="is for a plan that writes a .tflite file",
    ),
}
KIND = SourceKind(
    "litert",
    _claims,
    "tracer.backends.litert.backend:LiteRtBackend",
    OPTIONS,
    packages="ai-edge-litert",
    own_plans=(".tflite", NEEDS_FLOAT_FILE),
)
