"""Why a model is slower than FP32, from ONNX Runtime's own profile of it."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from reports.records.sweep import SlowKernel
from tracer.backends.onnx.files import ModelFile, Running
from tracer.backends.onnx.runtimes.default_sessions import default_options
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays

_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Cast")
_FLOAT_PRODUCT = re.compile(r"(Nhwc)?(Fused)?(Conv|ConvTranspose|Gemm|MatMul)")
# What optimizers and quantizers add to the name of a node or of its output.
_ADDED = re.compile(
    r"^InsertedPrecisionFreeCast_|(_token_\d+|_kernel_time|_nchwc|_quant|_MatMul|_fp(16|32)|_(Deq|Q)uantizeLinear"
    r"|/\w+(Fusion|Transformer)/?)$"
)
_LEAST_SHARE = {"float": 0.05, "conversion": 0.05, "slow": 0.15}
_MOST_KERNELS = 3

# Microseconds by node, for each kernel and its kind.
Profile = dict[tuple[str, Literal["float", "conversion", "slow"]], Counter[str]]


def profile(file: ModelFile, like: ModelFile, feed: Arrays, scratch: Path) -> Profile:
    options = default_options(OnnxRuntime())
    options.enable_profiling, options.profile_file_prefix = True, str(scratch / "profile")
    try:
        running = Running(file, like, options)
        for _ in range(2):
            running.run(feed)
        events = json.loads(Path(running.session.end_profiling()).read_bytes())
    except (CannotRun, json.JSONDecodeError):  # on a full disk the runtime cuts the profile short, and says nothing
        return {}
    warm = max((event["ts"] for event in events if event["name"] == "model_run"), default=0)
    times: Profile = defaultdict(Counter)
    names = {**like.writers, **{name: name for name in like.writers.values()}}
    for event in events:
        if event["name"].endswith("_kernel_time") and event["ts"] >= warm:
            kernel = event["args"]["op_name"]
            times[kernel, _kind(kernel, event["args"])][_known_name(event["name"], names)] += max(event["dur"], 1)
    return times


def slow_kernels(times: Profile, fp32: Profile) -> tuple[SlowKernel, ...]:
    """A kernel that FP32 runs too is no reason to be slower, unless it is a product that was left in float."""
    total = sum(nodes.total() for nodes in times.values())
    found = [
        SlowKernel(
            kernel=kernel, kind=kind, share=nodes.total() / total, nodes=tuple(n for n, _ in nodes.most_common())
        )
        for (kernel, kind), nodes in times.items()
        if nodes.total() >= _LEAST_SHARE[kind] * total and (kind != "slow" or (kernel, kind) not in fp32)
    ]
    return tuple(sorted(found, key=lambda entry: -entry.share)[:_MOST_KERNELS])


def _kind(kernel: str, facts: Mapping[str, Any]) -> Literal["float", "conversion", "slow"]:
    if kernel in _CONVERSIONS:
        return "conversion"
    is_float = all("float" in output for output in facts.get("output_type_shape", ()))
    return "float" if _FLOAT_PRODUCT.fullmatch(kernel) and is_float else "slow"


def _known_name(name: str, names: Mapping[str, str]) -> str:
    while name not in names and (shorter := _ADDED.sub("", name)) != name:
        name = shorter
    return names.get(name, name)
