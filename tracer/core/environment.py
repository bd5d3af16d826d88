"""The versions and the CPU that a report was made with."""

import platform
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from reports.records.provenance import Provenance

_PACKAGES = {"numpy": "numpy", "ml_dtypes": "ml-dtypes", "onnx": "onnx", "onnxruntime": "onnxruntime", "torch": "torch"}
# They decide which integer and 16-bit kernels a runtime picks.
_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8", "asimddp", "i8mm", "bf16")


def provenance(**facts: Any) -> Provenance:
    return Provenance(**facts, cpu=cpu(), versions=versions())


def versions() -> dict[str, str]:
    loaded = {name: sys.modules[module].__version__ for module, name in _PACKAGES.items() if module in sys.modules}
    return {"precision-tracer": metadata.version("precision-tracer"), "python": platform.python_version()} | {
        name: str(version) for name, version in loaded.items()
    }


def cpu() -> str:
    source = Path("/proc/cpuinfo")
    if not source.exists():
        return platform.processor() or platform.machine()
    text = source.read_text("utf-8")
    name = re.search(r"^model name\s*: (.+)$", text, re.MULTILINE)
    words = set(text.split())
    features = ", ".join(feature for feature in _FEATURES if feature in words)
    return (name[1] if name else platform.machine()) + (f" ({features})" if features else "")
