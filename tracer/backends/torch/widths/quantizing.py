"""Chooses a checkpoint's codes: scales by search, and errors compensated as in GPTQ, in one run of calibration text.

The batch runs twice over: once in FP32, and once on the layers that are rounded so far. So each layer also makes up for
a part of what those before it have lost.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from emulators.affine import DynamicAffine
from tracer.backends.torch.intercept import Call
from tracer.backends.torch.libraries.packing import dequantize
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.runner import outside_model
from tracer.backends.torch.targets.weight_uses import WeightUse
from tracer.backends.torch.widths.calibration import LayerInputs
from tracer.backends.torch.widths.checkpoint import Codes, Matrix
from tracer.backends.torch.widths.weights import as_rows
from tracer.core.protocols import Batch

_RANGES = (1.06, 1.0, 0.94, 0.88, 0.82, 0.76)  # that are tried for a group, as shares of the one that just holds it
_PLAIN_BITS = 8  # from here on, rounding to nearest loses next to nothing
_VALUES_AT_ONCE = 2**17  # so that the search's passes stay in the cache


class _Finished(Exception):
    """Every matrix has its codes. The rest of the run would only make logits, which are large."""


def _searched(
    groups: torch.Tensor, energy: torch.Tensor, rounder: DynamicAffine, half: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales and zero points of [groups, inputs, outputs], from the energy of [groups, 1, inputs].

    A symmetric scale takes the sign that puts the peak on the one extra code.
    """
    low, high = rounder.format.low, rounder.format.high
    least, most = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    whole = torch.where(-least > most, least, most) / low if rounder.symmetric else (most - least) / (high - low)
    shares = groups.new_tensor(_RANGES if rounder.format.bits < _PLAIN_BITS else (1.0,))
    scales = (whole * shares.view(-1, 1, 1, 1)).to(half).float()
    scales[scales == 0] = 1
    zeros = torch.zeros_like(scales)
    if not rounder.symmetric:
        zeros = ((low + high - (most + least) / scales) / 2).round().clamp(low, high)
    if len(shares) == 1:
        return scales[0], zeros[0]
    losses = []
    for scale, zero in zip(scales, zeros, strict=True):
        steps = groups / scale
        codes = steps.round().clamp_(low, high) if rounder.symmetric else steps.round().clamp_(low - zero, high - zero)
        losses.append(energy @ codes.sub_(steps).square_())
    best = torch.stack(losses).mul_(scales.square()).min(0, keepdim=True).indices
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]


def _codes_of(
    rows: torch.Tensor, rounder: DynamicAffine, half: torch.dtype, inputs: LayerInputs | None = None
) -> Codes:
    if inputs is None or rounder.format.bits >= _PLAIN_BITS or not inputs.energy.isfinite().all():
        inputs = None
    (count, width), low, high = rows.shape, rounder.format.low, rounder.format.high
    weights, size = (
        rows.T.to(torch.float32, memory_format=torch.contiguous_format, copy=True),
        rounder.block_size or width,
    )
    if inputs is not None:
        inputs.aim(weights)
    groups = weights.view(-1, size, count)
    energy = (weights.new_ones(width) if inputs is None else inputs.energy).view(-1, 1, size)
    scale, zero = (weights.new_empty(len(groups), 1, count) for _ in range(2))
    many = max(1, (_VALUES_AT_ONCE if weights.is_cpu else weights.numel()) // (size * count))
    for part in (slice(start, start + many) for start in range(0, len(groups), many)):
        scale[part], zero[part] = _searched(groups[part], energy[part], rounder, half)
    if inputs is None:
        codes = groups.div_(scale).add_(zero).round_().clamp_(low, high).view(width, count).to(torch.int8).cpu()
    else:
        codes = torch.empty(width, count, dtype=torch.int8)
        found, steps, middles = codes.numpy(), scale[:, 0].cpu().numpy(), zero[:, 0].cpu().numpy()

        def round_input(at: int, values: np.ndarray) -> np.ndarray:
            step, middle = steps[at // size], middles[at // size]
            found[at] = code = np.minimum(np.maximum(np.rint(values / step) + middle, low), high)
            return (code - middle) * step

        inputs.compensate(weights, round_input)
    return Codes(*(one.T.contiguous().cpu() for one in (codes, scale[:, 0], zero[:, 0])))


class Quantizer:
    def __init__(
        self, model: TorchModel, uses: Mapping[Matrix, Sequence[WeightUse]], half: torch.dtype, batch: Batch | None
    ) -> None:
        """Without a `batch` to calibrate on, it only searches the scales."""
        self._model, self._half, self._batch = model, half, batch
        self._matrices = {use.entry.key: (matrix, use) for matrix, found in uses.items() for use in found}
        self._latest: tuple[torch.Tensor, LayerInputs] | None = None  # projections of one input share its moment

    def run(
        self,
        formats: Mapping[Matrix, DynamicAffine],
        keep: Callable[[Matrix, Codes], None],
        tick: Callable[[int], None],
    ) -> None:
        """Hands each matrix's codes to `keep` as soon as they are known. Raises CannotRun."""
        left = dict(formats)

        def settle(matrix: Matrix, codes: Codes) -> None:
            keep(matrix, codes)
            del left[matrix]
            tick(len(formats) - len(left))

        def in_run(matrix: Matrix, use: WeightUse, call: Call) -> Any:
            is_linear = use.is_linear and not isinstance(matrix.owner, torch.nn.Embedding)
            if not is_linear and not (call.op == "grouped_mm" and call.arguments.kwargs.get("offs") is not None):
                return None
            codes = (self._linear if is_linear else self._experts)(matrix, left[matrix], call)
            settle(matrix, codes)
            if not any(one.weight.ndim > 2 or not isinstance(one.owner, torch.nn.Embedding) for one in left):
                raise _Finished
            return self._on_both(matrix, codes, call) if is_linear else None

        def handle(call: Call) -> Any:
            matrix, use = self._matrices.get(call.key, (None, None))
            result = outside_model(in_run, matrix, use, call) if matrix in left else None
            return call.run() if result is None else result

        if self._batch is not None and any(one.format.bits < _PLAIN_BITS for one in formats.values()):
            twice = Batch((), {name: np.concatenate((one, one)) for name, one in self._batch.feed.items()})
            with suppress(_Finished):
                self._model.runner.run(self._model.runner.arguments(twice), handle)
        self._latest = None
        for matrix, rounder in list(left.items()):
            settle(matrix, _codes_of(as_rows(matrix.owner, matrix.weight.detach()), rounder, self._half))

    def _linear(self, matrix: Matrix, rounder: DynamicAffine, call: Call) -> Codes:
        assert self._batch is not None
        (x,) = call.arguments.tensors().values()
        if self._latest is None or self._latest[0] is not x:
            exact, rounded = x.reshape(2, -1, x.shape[-1])
            mask = self._batch.feed.get("attention_mask")
            kept = slice(None) if mask is None or mask.size != len(exact) else torch.from_numpy(mask.reshape(-1) != 0)
            self._latest = x, LayerInputs(rounded[kept], exact[kept])
        return _codes_of(as_rows(matrix.owner, matrix.weight.detach()), rounder, self._half, self._latest[1])

    def _on_both(self, matrix: Matrix, codes: Codes, call: Call) -> torch.Tensor:
        (x,), bias = call.arguments.tensors().values(), getattr(matrix.owner, "bias", None)
        weights = (
            as_rows(matrix.owner, matrix.weight),
            dequantize(codes.codes, codes.scale, codes.zero_point).to(x.device),
        )
        halves = zip(x.reshape(2, -1, x.shape[-1]), weights, strict=True)
        results = [torch.nn.functional.linear(half, weight, bias) for half, weight in halves]
        return torch.cat(results).reshape(*x.shape[:-1], -1)

    def _experts(self, matrix: Matrix, rounder: DynamicAffine, call: Call) -> Codes:
        """Each gets the tokens that were routed to it. They run unrounded, since the two halves are mixed here."""
        tokens = call.arguments.args[0].tensor_split(call.arguments.kwargs["offs"].long().cpu())
        found = [
            _codes_of(rows, rounder, self._half, LayerInputs(x) if len(x) else None)
            for rows, x in zip(matrix.weight.detach(), tokens, strict=False)
        ]
        return Codes(*map(torch.cat, zip(*found, strict=True)))
