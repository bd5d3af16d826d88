"""Reads the profile that ONNX Runtime writes."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracer.execution.profiles import KernelKind, Profile

_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Cast")
_FLOAT_MATMUL = re.compile(r"(Nhwc)?(Fused)?(Conv|ConvTranspose|Gemm|MatMul)")
# What optimizers and quantizers add to the name of a node or of its output.
_ADDED = re.compile(
    r"^InsertedPrecisionFreeCast_|(_token_\d+|_kernel_time|_nchwc|_quant|_MatMul|_fp(16|32)|_(Deq|Q)uantizeLinear"
    r"|/\w+(Fusion|Transformer)/?)$"
)


def read_profile(path: Path, names: Mapping[str, str]) -> Profile:
    """Of the last run in the file."""
    try:
        events = json.loads(path.read_bytes())
    except json.JSONDecodeError:  # on a full disk the runtime cuts the profile short, and says nothing
        return {}
    warm = max((event["ts"] for event in events if event["name"] == "model_run"), default=0)
    times: Profile = defaultdict(Counter)
    for event in events:
        if event["name"].endswith("_kernel_time") and event["ts"] >= warm:
            kernel = event["args"]["op_name"]
            times[kernel, _kind(kernel, event["args"])][_known_name(event["name"], names)] += max(event["dur"], 1)
    return times


def _kind(kernel: str, facts: Mapping[str, Any]) -> KernelKind:
    if kernel in _CONVERSIONS:
        return "conversion"
    is_float = all("float" in output for output in facts.get("output_type_shape", ()))
    return "float" if _FLOAT_MATMUL.fullmatch(kernel) and is_float else "slow"


def _known_name(name: str, names: Mapping[str, str]) -> str:
    while name not in names and (shorter := _ADDED.sub("", name)) != name:
        name = shorter
    return names.get(name, name)
