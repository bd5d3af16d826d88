"""What each type would cost each matrix, in KL, from the gradients of a few samples.

It is the Fisher form of `analysis.estimates`, taken at the weights: there one product with each option would need the
whole model quantized once for each type. Here the squared gradient of a matrix is kept as its sums along rows and
columns. The columns' sums are an importance matrix, and the rows' say which few rows are worth quantizing.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from emulators.rounder import Rounder
from tracer.analysis.estimates import noise_gradients
from tracer.backends.gguf.file import FLOAT_TYPES, dequantize
from tracer.backends.gguf.formats import BlockActivations, activation_format
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.spooling import spooled
from tracer.backends.torch.steps import TorchStep
from tracer.backends.torch.structure import to_array, to_tensor
from tracer.backends.torch.targets.weight_uses import WeightUse
from tracer.core.case import Case
from tracer.core.long_logits import LongLogits, pieces_of
from tracer.core.progress import Progress
from tracer.core.protocols import Receiver, Step
from tracer.core.spool import Spool

_MOST_TOKENS = 16_384
_VALUES_AT_ONCE = 2**22  # of a weight's gradient
_SAMPLED_ROWS = 64  # of a square matrix
_TOKEN_STRIDE = 4  # of those that judge the rounding of activations
_FLOOR = 0.1  # of the median importance: other text may use a column that these samples do not
_HEADROOM = 2  # for a block's sum, which is larger on other text

Quantize = Callable[[np.ndarray, Type, np.ndarray | None], np.ndarray]


class TypeSensitivity:
    """Of one matrix. A tied embedding has two uses, with sums for each."""

    def __init__(self, uses: Sequence[WeightUse], rows: np.ndarray | None = None) -> None:
        """`rows` are those of the weight that the file's tensor holds, if it holds only some."""
        self.uses, self._weight = uses, uses[0].rows(uses[0].tensor.detach())
        self._is_held = (
            np.isin(np.arange(len(self._weight)), rows) if rows is not None else np.ones(len(self._weight), bool)
        )
        self._rows, self._columns = (np.zeros((len(uses), size)) for size in self._weight.shape)
        self._activations: dict[Rounder | None, float] = defaultdict(float)
        self._largest_block_sum, self.tokens = 0.0, 0

    def add(self, use: WeightUse, leaf: torch.nn.Module, x: torch.Tensor, gradient: torch.Tensor, turn: int) -> None:
        """One sample's input to a use, and the gradient at its output."""
        gradient, at = gradient.flatten(0, -2), self.uses.index(use)
        if use.is_linear:
            many = max(1, _VALUES_AT_ONCE // x.shape[-1])
            for rows in (np.s_[start : start + many] for start in range(0, gradient.shape[1], many)):
                self._add_squares(at, rows, gradient[:, rows].T @ x.flatten(0, -2))
            self._add_activations(to_array(x.flatten(0, -2)), gradient, np.s_[turn % _TOKEN_STRIDE :: _TOKEN_STRIDE])
        else:
            ids, places = x.flatten().unique(return_inverse=True)
            scale = leaf(ids).float().norm() / self._weight[ids].float().norm().clamp(min=1e-30)  # as Gemma has one
            total = gradient.new_zeros(len(ids), gradient.shape[1]).index_add_(0, places, scale * gradient)
            self._add_squares(at, ids.tolist(), total)

    def _add_squares(self, at: int, rows: Any, total: torch.Tensor) -> None:
        total.square_().mul_(torch.from_numpy(self._is_held[rows]).to(total.device)[:, None])
        self._rows[at, rows] += to_array(total.sum(1))
        self._columns[at] += to_array(total.sum(0))

    def add_experts(self, x: torch.Tensor, gradient: torch.Tensor, ends: torch.Tensor) -> None:
        """The tokens are sorted by expert, and `ends` tells where those of each end."""
        size, ends = gradient.shape[-1], ends.long().cpu()
        pairs = zip(x.tensor_split(ends), gradient.tensor_split(ends), strict=True)
        for expert, (inputs, gradients) in enumerate(pairs):
            if len(inputs):
                self._add_squares(0, np.s_[expert * size : (expert + 1) * size], gradients.T @ inputs)
        self._note_block_sums(to_array(x))

    def _add_activations(self, x: np.ndarray, gradient: torch.Tensor, tokens: slice) -> None:
        at_input = np.square(to_array(gradient[tokens] @ self._weight.to(gradient.device).float()))
        for kind in (Type.Q8_0, Type.Q8_K):
            if not x.shape[1] % gguf.GGML_QUANT_SIZES[kind][0]:
                error = (rounder := BlockActivations(kind)).round(x[tokens]) - x[tokens]
                self._activations[rounder] += _TOKEN_STRIDE * float(np.vdot(at_input, np.square(error)))
        self._note_block_sums(x)

    def _note_block_sums(self, x: np.ndarray) -> None:
        blocks = x.reshape(-1, gguf.GGML_QUANT_SIZES[Type.Q8_1][0])
        self._largest_block_sum = max(self._largest_block_sum, float(np.abs(blocks.sum(1)).max()))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self._columns).all())

    def importance(self) -> np.ndarray:
        """llama-imatrix counts every token alike. This counts each by what its error does to the output."""
        sums = self._columns.sum(0)
        sums += _FLOOR * np.median(sums)
        return (sums / sums.mean() if sums.any() else np.ones_like(sums)).astype(np.float32)

    @cached_property
    def _sampled(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows, drawn by their share of the loss, and the inverse of the chance that each had."""
        count, width = self._weight.shape
        sizes = self._rows.sum(0) * np.square(to_array(self._weight.norm(dim=1).float()))
        wanted = min(math.ceil(_SAMPLED_ROWS * math.sqrt(count / width)), np.count_nonzero(sizes))
        chances, is_sure = np.zeros(count), np.zeros(count, bool)
        while (rest := sizes[~is_sure].sum()) > 0:
            chances[~is_sure] = sizes[~is_sure] * (wanted - is_sure.sum()) / rest
            if (chances <= 1).all():
                break
            is_sure, chances = chances >= 1, np.minimum(chances, 1)
        rows = np.flatnonzero(np.diff(np.rint(np.cumsum(chances)), prepend=0))
        return rows, 1 / chances[rows]

    def kl(self, kind: Type, importance: np.ndarray | None, quantize: Quantize) -> float:
        """In nats a token. Infinite where the kernel would overflow."""
        (rows, factors), activations = self._sampled, activation_format(kind)
        if kind in FLOAT_TYPES or not len(rows):
            return 0.0
        if activations and (limit := activations.encoding.largest_block_sum):
            if _HEADROOM * self._largest_block_sum > limit:
                return math.inf
            activations = BlockActivations(Type.Q8_0)
        exact = to_array(self._weight[rows].float())
        errors = np.square(dequantize(quantize(exact, kind, importance), kind) - exact)
        shares = self._columns / np.maximum(self._columns.sum(1, keepdims=True), 1e-300)
        total = float(np.vdot(self._rows[:, rows] * factors, shares @ errors.T)) + self._activations[activations]
        return total / 2 / self.tokens if math.isfinite(total) else math.inf


def measure(case: Case, matrices: Mapping[str, TypeSensitivity], progress: Progress) -> tuple[int, ...]:
    """Returns the samples that it took: at most half, from all over the data. Raises CannotRun."""
    model, data = case.model, case.data
    assert isinstance(model, TorchModel)
    order = (2 * np.random.default_rng(0).permutation((len(data) + 1) // 2)).tolist()
    uses: dict[str, list[tuple[WeightUse, TypeSensitivity]]] = defaultdict(list)  # by unit
    for matrix in matrices.values():
        for use in matrix.uses:
            uses[use.entry.unit.name].append((use, matrix))
    taken, tokens = list[int](), 0
    for sample in order:
        progress("Sensitivity by gradients", len(taken), min(len(order), _expected(len(taken), tokens)))
        tokens += noise_gradients(case, data.load((sample,)), uses, partial(_watch, uses, Spool(), len(taken)))
        taken.append(sample)
        if tokens >= _MOST_TOKENS:
            break
    for matrix in matrices.values():
        matrix.tokens = max(tokens, 1)
    return tuple(sorted(taken))


def _watch(
    uses: Mapping[str, Sequence[tuple[WeightUse, TypeSensitivity]]], spool: Spool, turn: int, step: Step
) -> Receiver:
    """Keeps what a unit reads until its gradient comes."""
    assert isinstance(step, TorchStep)
    own, leaf, arguments, device = uses[step.unit.name], step.call.module, step.call.arguments, step.device
    inputs, ends = spooled(spool, arguments.args[0]), arguments.kwargs.get("offs", torch.empty(0))

    def receive(_: str, gradient: np.ndarray) -> None:
        for use, matrix in own:
            if leaf is None:
                matrix.add_experts(inputs(), to_tensor(gradient, device), ends)
            else:
                for x, part in _by_pieces(inputs(), gradient):
                    matrix.add(use, leaf, x, to_tensor(part, device), turn)

    return receive


def _by_pieces(x: torch.Tensor, gradient: np.ndarray) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
    if isinstance(gradient, LongLogits):
        yield from ((x[:, torch.from_numpy(piece)], gradient.at(piece)) for piece in pieces_of(gradient.shape))
    else:
        yield x, gradient


def _expected(samples: int, tokens: int) -> int:
    return math.ceil(_MOST_TOKENS * max(samples, 1) / max(tokens, 1))
