"""Chooses a checkpoint's codes: scales by search, and errors compensated as in GPTQ, in one run of calibration text.

The batch runs twice over: once in FP32, and once on the layers that are rounded so far. So each layer also makes up for
a part of what those before it have lost.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from emulators.affine import DynamicAffine
from emulators.compensation import compensated
from tracer.backends.torch.intercept import Call
from tracer.backends.torch.libraries.packing import dequantize
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.runner import outside_model
from tracer.backends.torch.targets.weight_uses import WeightUse
from tracer.backends.torch.widths.checkpoint import Codes, Matrix
from tracer.backends.torch.widths.weights import as_rows
from tracer.core.protocols import Batch

_RANGES = (1.06, 1.0, 0.94, 0.88, 0.82, 0.76)  # that are tried for a group, as shares of the one that just holds it
# On SmolLM2-135M in int4 with 3,072 tokens, the KL was 0.109 with none or all of the drift, and 0.086 with half.
_DRIFT_SHARE = 0.5
_DAMPING = 0.5  # of an input's energy, where there are as many tokens as inputs; it falls as the noise of a mean does
_PLAIN_BITS = 8  # from here on, rounding to nearest loses next to nothing
_ROWS_AT_ONCE = 1024


class _Finished(Exception):
    """Every matrix has its codes. The rest of the run would only make logits, which are large."""


@dataclass(frozen=True)
class _Inputs:
    """What a layer reads, a row for each token: in the rounded model, and in FP32."""

    rounded: torch.Tensor
    exact: torch.Tensor | None = None

    @cached_property
    def moment(self) -> torch.Tensor:
        moment, (tokens, width) = self.rounded.T @ self.rounded, self.rounded.shape
        energy = moment.diagonal()
        return moment.diagonal_scatter(
            energy + _DAMPING * math.sqrt(width / tokens) * (energy + energy.median()) / 2 + 1e-8
        )

    @cached_property
    def _drift(self) -> torch.Tensor:
        assert self.exact is not None
        return torch.linalg.solve(self.moment, self.rounded.T @ (self.exact - self.rounded)).T

    def aim(self, rows: torch.Tensor) -> torch.Tensor:
        """The weights that take the rounded model's inputs nearer to FP32's result."""
        return rows if self.exact is None else rows + _DRIFT_SHARE * rows @ self._drift


def _searched(
    rows: torch.Tensor, energy: torch.Tensor, rounder: DynamicAffine, half: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's scale and zero point. A symmetric scale takes the sign that puts the peak on the one extra code."""
    low, high = rounder.format.low, rounder.format.high
    groups = rows.unflatten(1, (-1, rounder.block_size or rows.shape[1]))
    least, most = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    whole = torch.where(-least > most, least, most) / low if rounder.symmetric else (most - least) / (high - low)
    best: Sequence[torch.Tensor] = ()
    for share in _RANGES if rounder.format.bits < _PLAIN_BITS else (1.0,):
        scale = (whole * share).to(half).float()
        scale = torch.where(scale == 0, 1, scale)
        middle = ((low + high - (most + least) / scale) / 2).round().clamp(low, high)
        zero = torch.zeros_like(scale) if rounder.symmetric else middle
        errors = (groups / scale).round_().clamp_(low - zero, high - zero).mul_(scale).sub_(groups).square_()
        found = errors.mul_(energy.view(groups.shape[1:])).sum(-1, keepdim=True), scale, zero
        best = [torch.where(found[0] < best[0], *pair) for pair in zip(found, best, strict=True)] if best else found
    return best[1][..., 0], best[2][..., 0]


def _codes_of(rows: torch.Tensor, rounder: DynamicAffine, half: torch.dtype, inputs: _Inputs | None = None) -> Codes:
    if inputs is None or rounder.format.bits >= _PLAIN_BITS or not inputs.moment.isfinite().all():
        inputs = None
    energy = torch.ones(rows.shape[1]) if inputs is None else inputs.moment.diagonal().cpu().contiguous()
    rows = (rows if inputs is None else inputs.aim(rows.float())).cpu()
    parts = rows.split(_ROWS_AT_ONCE)
    scale, zero = map(torch.cat, zip(*(_searched(part.float(), energy, rounder, half) for part in parts), strict=True))
    low, high, size = rounder.format.low, rounder.format.high, rounder.block_size or rows.shape[1]
    if inputs is not None:
        # The inputs with most energy go first, while many others can still make up for them.
        order = energy.argsort(descending=True).numpy()
        scales, zeros = scale.T.contiguous().numpy(), zero.T.contiguous().numpy()

        def round_column(at: int, column: np.ndarray) -> np.ndarray:
            step, middle = scales[order[at] // size], zeros[order[at] // size]
            return np.minimum(np.maximum(np.rint(column / step), low - middle), high - middle) * step

        moment = inputs.moment.cpu().numpy()[np.ix_(order, order)]
        parts = torch.from_numpy(compensated(rows.numpy()[:, order], moment, round_column)[:, order.argsort()]).split(
            _ROWS_AT_ONCE
        )
    codes = [
        (part.float().unflatten(1, (-1, size)) / step[..., None] + middle[..., None])
        .round()
        .clamp(low, high)
        .to(torch.int8)
        for part, step, middle in zip(parts, scale.split(_ROWS_AT_ONCE), zero.split(_ROWS_AT_ONCE), strict=True)
    ]
    return Codes(torch.cat(codes).flatten(1), scale, zero)


class Quantizer:
    def __init__(
        self, model: TorchModel, uses: Mapping[Matrix, Sequence[WeightUse]], half: torch.dtype, batch: Batch | None
    ) -> None:
        """Without a `batch` to calibrate on, it only searches the scales."""
        self._model, self._half, self._batch = model, half, batch
        self._matrices = {use.entry.key: (matrix, use) for matrix, found in uses.items() for use in found}
        self._latest: tuple[torch.Tensor, _Inputs] | None = None  # projections of one input share its moment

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
            self._latest = x, _Inputs(rounded[kept], exact[kept])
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
            _codes_of(rows, rounder, self._half, _Inputs(x) if len(x) else None)
            for rows, x in zip(matrix.weight.detach(), tokens, strict=False)
        ]
        return Codes(*map(torch.cat, zip(*found, strict=True)))
