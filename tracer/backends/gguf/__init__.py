"""GGUF files and llama.cpp. The FP32 side is always a transformers model."""

from typing import Any

from tracer.core.files import is_file_of_kind
from tracer.core.options import RUNTIME, Option
from tracer.core.request import Side, SourceKind


def _claims(source: Any, side: Side) -> bool:
    return is_file_of_kind(source, ".gguf", b"GGUF")


NEEDS_FLOAT_FILE = (
    "A plan for llama.cpp starts from the model as an F32, F16 or BF16 GGUF file. Give that as the model, or as "
    "--target beside the Hugging Face model; llama.cpp's convert_hf_to_gguf.py makes it."
)
_IMATRIX = Option(
    *("FILE", "An importance matrix of llama-imatrix, for a GGUF model."),
    commands=["plan"],
    is_path=True,
    misuse="is for a plan that starts from an F32, F16 or BF16 GGUF file",
)
_KV_CACHE = Option(
    *("TYPE[,TYPE]", "The type of llama.cpp's cache, such as q8_0; or of its keys and its values.", str, RUNTIME),
    commands=("trace", "sweep", "check"),
    misuse="is for a GGUF target; for a PyTorch model, give a --recipe such as kv-fp8",
)
KIND = SourceKind(
    "gguf",
    _claims,
    "tracer.backends.gguf.backend:GgufBackend",
    {"imatrix": _IMATRIX, "kv_cache": _KV_CACHE},
    packages="gguf torch transformers accelerate",
    own_plans=(".gguf", NEEDS_FLOAT_FILE),
)
