"""Attention masks: one type's smallest value means what another's does."""

import numpy as np

from tracer.core.protocols import Arrays, Step

# From here down an FP32 value is a mask, `finfo(dtype).min`. Cast, it becomes another type's smallest, or -inf.
MASK = -(2.0**127)
_MASKED = -(2.0**15)


def with_golden_masks(step: Step, taps: Arrays) -> Arrays:
    """The taps, with golden's mask wherever both are masked."""
    taps = dict(taps)
    for name, got in taps.items():
        if isinstance(got, np.ndarray) and got.dtype.kind == "f" and got.size and got.min() <= _MASKED:
            golden = step.outputs.get(name)
            if golden is not None and golden.shape == got.shape:
                taps[name] = np.where((golden <= MASK) & (got <= _MASKED), golden, got)
    return taps
