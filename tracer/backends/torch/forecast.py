"""What a job on a language model will take, from the model's shape and one timed product on this machine.

The counts of runs follow the stages of each job. It leaves out the time to read weights again from the disk.
"""

import math
import time
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from tracer.analysis import thresholds
from tracer.backends.torch.quick_linear import QuickLinears, is_quicker
from tracer.backends.torch.widening import blocks_of
from tracer.core.long_logits import MOST_WHOLE
from tracer.execution.forecast import Forecast, Job

_LEAST_MACS = 10**11  # A smaller job is over in seconds.
_TIMED_ROWS, _TIMED_WEIGHTS = 128, 2**23
_BASE_BYTES = 6 * 10**8  # Python, PyTorch and transformers
_UNPACKING, _ROUNDING = 4, 60  # the time to unpack a weight, and to round it, over that to widen it
_TAPS_A_WEIGHT_ROW = 3  # A block's taps are about so many times the results of its Linears.


@dataclass(frozen=True)
class _Work:
    tokens: float  # that go through the model, in all of its runs
    widenings: float  # of all weights, or other work on them that takes as long
    at_once: int  # tokens in the largest batch
    matrices: int  # FP32 copies of the largest matrix that are alive at once
    copies: float = 0.0  # of the 16-bit model, that are written to temporary files


def _work(job: Job, samples: int, length: int) -> _Work:
    def some(tokens: int, fewest: int = 1) -> int:
        return min(samples, max(math.ceil(tokens / length), fewest)) * length

    every, batch = samples * length, some(thresholds.TEXT_BATCH_TOKENS)
    survey = every / batch * (1 + _UNPACKING)
    decoding = _Work(3 * some(512), 20 * _UNPACKING, batch, 3)
    if job == "check":
        return _Work(2 * every + 4 * length + decoding.tokens, survey + 4 + decoding.widenings, batch, 3)
    if job == "plan":
        rounded = min(every / 2, 4096)
        return _Work(7 * every + 12 * rounded, 2 * _ROUNDING + 6 * survey + 20, max(batch, 2 * int(rounded)), 5, 0.7)
    units = 4 * some(thresholds.UNIT_TOKENS, thresholds.UNIT_SAMPLES) + 3 * some(thresholds.ESTIMATE_TOKENS)
    trials = 6 * some(thresholds.LEADER_TOKENS) + 6 * some(thresholds.CLOSE_LOOK_TOKENS)
    return _Work(2 * every + 5 * length + units + trials + decoding.tokens, survey + 100 + decoding.widenings, batch, 5)


def _seconds(weight: torch.Tensor, device: torch.device) -> tuple[float, float]:
    """For each value of a weight: to widen it, and to multiply one token by it. The first round warms up."""
    rows = weight.detach().flatten(0, -2)[: _TIMED_WEIGHTS // weight.shape[-1]]
    x, times = torch.ones(_TIMED_ROWS, rows.shape[1], device=device), []
    with torch.no_grad(), QuickLinears() if is_quicker() else nullcontext():
        for _ in range(3):
            start = time.perf_counter()
            float((wide := rows.to(device, torch.float32, copy=True))[0, 0])  # Reading a value waits for a GPU.
            middle = time.perf_counter()
            float(nn.functional.linear(x, wide)[0, 0])
            times.append((middle - start, (time.perf_counter() - middle) / _TIMED_ROWS))
    widening, multiplying = (min(column) / rows.numel() for column in zip(*times, strict=True))
    return widening, multiplying


def forecast(module: nn.Module, device: torch.device, job: Job, samples: int, length: int) -> Forecast | None:
    """None for a small job."""
    blocks = [[one for one in block.parameters() if one.ndim > 1] for block in blocks_of(module)]
    matrices, work = [one for block in blocks for one in block], _work(job, samples, length)
    tables = [one for one in module.parameters() if one.ndim > 1 and not any(one is other for other in matrices)]
    weights, head = sum(one.numel() for one in matrices), max((one.numel() for one in tables), default=0)
    if not matrices or (weights + head) * work.tokens < _LEAST_MACS:
        return None
    largest = max(matrices, key=torch.numel)
    widening, multiplying = _seconds(largest, device)
    settings = getattr(module, "config", None)
    used = getattr(settings, "num_experts_per_tok", None) or 1  # A token meets only some of a stack of experts.
    macs = head + sum(one.numel() if one.ndim == 2 else used * one[0].numel() for one in matrices)
    results = [sum(one.shape[-2] for one in block) for block in blocks]
    logits = min(work.at_once * max((max(one.shape) for one in tables), default=0), MOST_WHOLE // 2)
    values = max(sum(map(torch.numel, block)) for block in blocks) + work.matrices * largest.numel()
    taps = 0 if job == "check" else _TAPS_A_WEIGHT_ROW * sum(results) * min(work.at_once, max(512, length))
    return Forecast(
        seconds=work.tokens * macs * multiplying + work.widenings * weights * widening,
        memory_bytes=_BASE_BYTES + 4 * (values + work.at_once * max(results) + 4 * logits),
        mapped_bytes=sum(one.nbytes for one in module.parameters()),
        disk_bytes=4 * taps + sum(one.nbytes for one in tables) + round(2 * work.copies * weights),
    )
