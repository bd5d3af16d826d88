"""Why a model is slower than FP32, from its runtime's own profile."""

from collections import Counter
from typing import Literal

from reports.records.sweep import SlowKernel

KernelKind = Literal["float", "conversion", "slow"]
# Microseconds by node, for each kernel and its kind.
Profile = dict[tuple[str, KernelKind], Counter[str]]

_LEAST_SHARE = {"float": 0.05, "conversion": 0.05, "slow": 0.15}
_MOST_KERNELS = 3


def slow_kernels(times: Profile, fp32: Profile) -> tuple[SlowKernel, ...]:
    """A kernel that FP32 runs too is no reason to be slower, unless it is a MatMul or Conv that was left in float."""
    total = sum(nodes.total() for nodes in times.values())
    found = [
        SlowKernel(
            kernel=kernel, kind=kind, share=nodes.total() / total, nodes=tuple(n for n, _ in nodes.most_common())
        )
        for (kernel, kind), nodes in times.items()
        if nodes.total() >= _LEAST_SHARE[kind] * total and (kind != "slow" or (kernel, kind) not in fp32)
    ]
    return tuple(sorted(found, key=lambda entry: -entry.share)[:_MOST_KERNELS])
