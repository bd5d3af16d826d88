"""A linear map between a tensor as the model holds it and as a target does."""

from dataclasses import dataclass
from functools import cached_property

import torch


@dataclass(frozen=True, eq=False)
class Basis:
    """The target holds the model's values times each of the `steps`, along the last axis.

    A step is a factor for each channel, a matrix for every block of its size, or a stack with one for each block.
    """

    steps: tuple[torch.Tensor, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.steps)

    @staticmethod
    def of(*steps: torch.Tensor | None) -> "Basis":
        return Basis(tuple(step.detach().float() for step in steps if step is not None))

    def then(self, later: "Basis") -> "Basis":
        return Basis(self.steps + later.steps) if self and later else self or later

    @cached_property
    def inverse(self) -> "Basis":
        return Basis(tuple(1 / step if step.ndim == 1 else _inverted(step) for step in reversed(self.steps)))

    @property
    def transposed(self) -> "Basis":
        return Basis(tuple(step if step.ndim == 1 else step.mT for step in reversed(self.steps)))

    def into(self, values: torch.Tensor) -> torch.Tensor:
        """From the model's values to the target's, in FP32."""
        for step in (step.to(values.device) for step in self.steps):
            if step.ndim == 1:
                values = values.float() * step
                continue
            blocks = values.float().unflatten(-1, (-1, step.shape[-1]))
            values = (blocks @ step if step.ndim == 2 else torch.einsum("...bi,bij->...bj", blocks, step)).flatten(-2)
        return values

    def back(self, values: torch.Tensor) -> torch.Tensor:
        return self.inverse.into(values)


def _inverted(matrix: torch.Tensor) -> torch.Tensor:
    """Most are rotations, whose inverse takes neither time nor memory."""
    probe = torch.ones_like(matrix[..., :1, :]).cumsum(-1).sin()
    return matrix.mT if torch.allclose(probe @ matrix @ matrix.mT, probe, atol=1e-4) else torch.linalg.inv(matrix)
