"""Whether a target's weight is the model's, quantized."""

from dataclasses import dataclass
from functools import cached_property

import torch

from emulators.axes import for_weight
from tracer.backends.torch.libraries.layer import StoredWeight
from tracer.backends.torch.rounding import round_tensor
from tracer.backends.torch.targets.weight_uses import WeightUse

# Times the error of rounding to nearest. Scales on the wrong groups have 2 or more in int4. GPTQ may pass this in the
# weight, but not in the layer's result as well, which is what it moves the codes for.
_SOUND = 1.5
# GPTQ on little or other text passes that in the result too. Its errors are noise, which no fault's are.
_SOUND_IF_NOISE = 4
_NOISE_LEFT = 0.8  # of the error, after a gain and an offset for each group or column; wrong scales leave under 0.6
_GROUP = 32
_STORAGE_ERROR = 2.0**-8  # scales and weights may be kept in bf16
_FIRST_LOOK_ROWS = 128


@dataclass(frozen=True, eq=False)
class WeightFit:
    """Both as a row for each output channel."""

    expected: torch.Tensor
    stored: torch.Tensor
    form: StoredWeight
    expert: int | None = None  # of a stack, the one that fits worst, which is all that this holds

    @staticmethod
    def of(use: WeightUse, form: StoredWeight, is_sampled: bool = False) -> "WeightFit":
        stored, expert = form.values(), None
        expected = use.tensor.detach().to(stored.device)
        if use.operation.op == "grouped_mm" and expected.ndim == 3:  # One wrong expert would drown among the rest.
            stride = max(1, expected.shape[1] // _FIRST_LOOK_ROWS)
            pairs = zip(expected[:, ::stride], stored[:, ::stride], strict=True)
            expert = int(torch.tensor([_ratio(other - one, one.float()) for one, other in pairs]).argmax())
            expected, stored = expected[expert], stored[expert]
        expected, stored = use.rows(expected), use.rows(stored)
        # One scale for the whole tensor shows only in all of its rows.
        has_own_scales = for_weight(form.format, 0, -1) != for_weight(form.format, 1, -2) and not form.output_basis
        stride = max(1, len(expected) // _FIRST_LOOK_ROWS) if is_sampled and has_own_scales else 1
        return WeightFit(expected[::stride].float().contiguous(), form.unrotated(stored[::stride]), form, expert)

    def scaled(self, inputs: torch.Tensor | None, outputs: torch.Tensor | None = None) -> "WeightFit":
        """For a target that holds the layer's input and its output at these multiples of the model's."""
        expected = self.expected if inputs is None else self.expected / inputs.to(self.expected.device)
        return WeightFit(expected if outputs is None else expected * outputs[:, None], self.stored, self.form)

    @cached_property
    def _nearest(self) -> torch.Tensor:
        held = self.form.rotated(self.expected)
        return self.form.unrotated(round_tensor(held, for_weight(self.form.format, 0, -1), False) - held)

    @property
    def error(self) -> float:
        return _ratio(self.stored - self.expected, self.expected)

    @property
    def nearest_error(self) -> float:
        return _ratio(self._nearest, self.expected)

    def is_sound(self, inputs: torch.Tensor | None = None) -> bool:
        """`inputs` are some that the layer really gets."""
        if self.error <= _SOUND * self.nearest_error + _STORAGE_ERROR:
            return True
        if self._is_compensated:
            return True
        if inputs is None:
            return False
        result, off, nearest = (inputs @ w.T for w in (self.expected, self.stored - self.expected, self._nearest))
        return _ratio(off, result) <= _SOUND * _ratio(nearest, result) + _STORAGE_ERROR

    @property
    def _is_compensated(self) -> bool:
        """Whether the error is spread over all rows, and has nothing to do with the weights that it lies on."""
        errors, size = self.stored - self.expected, self.form.format.encoding.block_size
        size = size if 0 < size <= _GROUP else _GROUP
        if self.error > _SOUND_IF_NOISE * self.nearest_error or errors.shape[1] % size or len(errors) < size:
            return False
        if any(step.ndim == 1 for step in self.form.input_basis.steps[1:]):  # a gain on rotated values looks like noise
            return False
        by_row, nearest = errors.norm(dim=1), self._nearest.norm(dim=1)
        if bool((by_row > 2 * _SOUND_IF_NOISE * nearest + _STORAGE_ERROR * self.expected.norm(dim=1)).any()):
            return False
        groups = (errors.reshape(-1, size).T, self.expected.reshape(-1, size).T)
        left = (_unexplained(*pair) for pair in (groups, (errors, self.expected)))
        return min(left) > _NOISE_LEFT * float(errors.norm())

    def row_gains(self) -> torch.Tensor:
        return gains(self.expected.T, self.stored.T)


def gains(expected: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    """For each column, the factor that takes `expected` closest to `got`."""
    power = expected.square().sum(0)
    return torch.where(power > 0, (expected * got).sum(0) / power, 1.0)


def _unexplained(errors: torch.Tensor, weights: torch.Tensor) -> float:
    """The norm that a gain and an offset for each column leave of the errors."""
    errors, weights = errors - errors.mean(0), weights - weights.mean(0)
    return float((errors - gains(weights, errors) * weights).norm())


def _ratio(difference: torch.Tensor, reference: torch.Tensor) -> float:
    return float(difference.norm() / reference.norm().clamp(min=1e-30))
