"""What a layer reads on the calibration text, and how its rounding errors are then made up for.

GPTQ needs the inputs' second moment, a square as wide as the layer. Where there are fewer tokens than inputs, that
square has a low rank. The same result then comes from a small square for each block of inputs, by Woodbury's identity:
for 14,336 inputs that saves gigabytes and most of the time.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from emulators.compensation import compensated

# On SmolLM2-135M in int4 with 3,072 tokens, the KL was 0.109 with none or all of the drift, and 0.086 with half.
_DRIFT_SHARE = 0.5
_DAMPING = 0.5  # of an input's energy, where there are as many tokens as inputs; it falls as the noise of a mean does
_BLOCK_INPUTS = 256


class _Block(NamedTuple):
    inputs: torch.Tensor  # their positions
    values: torch.Tensor  # a row for each of them, and a column for each token
    left: torch.Tensor  # what remains of those rows when the later blocks have made up for all that they can
    moment: torch.Tensor  # damped, of what remains
    factor: torch.Tensor  # Cholesky's, of that


class LayerInputs:
    """A row for each token: in the model as it is rounded so far, and in FP32.

    Its methods take weights with a row for each input.
    """

    def __init__(self, rounded: torch.Tensor, exact: torch.Tensor | None = None) -> None:
        self._rounded, self._exact, (tokens, width) = rounded, exact, rounded.shape
        energy = rounded.square().sum(0)
        self._damping = _DAMPING * math.sqrt(width / tokens) * (energy + energy.median()) / 2 + 1e-8
        self.energy = energy + self._damping
        self._unexplained: torch.Tensor | None = None  # by token: what the blocks so far leave of an error

    @cached_property
    def _blocks(self) -> list[_Block]:
        """The inputs with most energy go first, while many others can still make up for them."""
        tokens, width = self._rounded.shape
        parts, blocks = self.energy.argsort(descending=True).split(width if width <= tokens else _BLOCK_INPUTS), []
        if len(parts) > 1:
            self._unexplained = torch.eye(tokens, device=self._rounded.device)
        for inputs in reversed(parts):
            values = self._rounded.T[inputs]
            left = values if self._unexplained is None else values @ self._unexplained
            moment = left @ values.T
            moment = (moment + moment.T) / 2 + self._damping[inputs].diag()
            blocks.append(_Block(inputs, values, left, moment, factor := torch.linalg.cholesky(moment)))
            if self._unexplained is not None:
                explained = torch.linalg.solve_triangular(factor, left, upper=False)
                self._unexplained.addmm_(explained.T, explained, alpha=-1)
        return blocks[::-1]

    def aim(self, weights: torch.Tensor) -> None:
        """Moves the weights so that they take the rounded model's inputs nearer to FP32's result."""
        if self._exact is None or torch.equal(self._exact, self._rounded):
            return
        drift, (first, *_) = (self._exact - self._rounded).mul_(_DRIFT_SHARE), self._blocks
        if self._unexplained is None:
            pull = torch.linalg.multi_dot([first.values, drift, weights])
            weights.index_add_(0, first.inputs, torch.cholesky_solve(pull, first.factor))
        else:
            weights.addmm_((self._rounded / self._damping).T, self._unexplained @ (drift @ weights))

    def compensate(self, weights: torch.Tensor, round_input: Callable[[int, np.ndarray], np.ndarray]) -> None:
        """Gives `round_input` the position of each input, and the weights that would best serve for it."""
        errors: torch.Tensor | None = None  # in the layer's result, by token
        for block in self._blocks:
            own, places = weights[block.inputs], block.inputs.tolist()
            wanted = own if errors is None else own - torch.cholesky_solve(block.left, block.factor) @ errors

            def round_one(at: int, values: np.ndarray, places: list[int] = places) -> np.ndarray:
                return round_input(places[at], values)

            rounded = compensated(wanted.cpu().numpy().T, block.moment.cpu().numpy(), round_one).T
            if block is not self._blocks[-1]:
                change = torch.from_numpy(rounded).to(own.device).sub_(own)
                errors = block.values.T @ change if errors is None else errors.addmm_(block.values.T, change)
