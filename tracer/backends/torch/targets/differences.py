"""Says in what way a target's weight is not the model's."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from tracer.backends.torch.basis import Basis
from tracer.backends.torch.libraries.layer import StoredWeight
from tracer.backends.torch.targets.weight_fit import WeightFit, gains
from tracer.backends.torch.targets.weight_uses import WeightUse

_NAMESAKE = 0.5  # the rel-L2 under which two weights are the same one; unrelated ones have 1.4
_SAME_OFFSET = 0.05
_FEW_ROWS = 16


def not_undone(arriving: torch.Tensor) -> str:
    return f"its input is scaled by {_span(arriving)}, and its weight does not undo that"


def not_applied(use: WeightUse, factors: torch.Tensor, has_bias: bool) -> str:
    """For a norm whose weight was multiplied by these factors, and whose result is not."""
    why = "its bias was not scaled too" if has_bias else "its gain is 1 + weight, and the offset of 1 was not scaled"
    return f"{use.name} was scaled by {_span(factors)} to smooth the next layers' input, but {why}"


def swapped_with(use: WeightUse, form: StoredWeight, others: Sequence[WeightUse]) -> WeightUse | None:
    values = use.at_models_basis(form)
    if not use.is_matrix or _is_like(values, use.tensor):
        return None
    return next((one for one in others if one.tensor is not use.tensor and _is_like(values, one.tensor)), None)


def difference_in(use: WeightUse, form: StoredWeight, arriving: torch.Tensor | None) -> str:
    """A clause. `arriving` is the scale that the target has moved into the layer's input."""
    plain = WeightFit.of(use, form, is_sampled=True)
    fit = plain.scaled(form.input_factor(arriving))
    if rotation := _in_rotation(use, form, arriving):
        return rotation
    if arriving is not None and plain.scaled(form.input_factor(None)).is_sound():
        return not_undone(arriving)
    if use.tensor.ndim == 2 and _is_like(use.at_models_basis(form), use.tensor.T):
        return f"{use.name} is transposed"
    if not use.is_matrix:
        offsets = fit.stored - fit.expected
        if offsets.numel() > 1 and offsets.std() < _SAME_OFFSET * offsets.mean().abs():
            return f"{use.name} is the model's {'plus' if offsets.mean() > 0 else 'minus'} {offsets.mean().abs():.2g}"
        return f"{use.name} is off by rel-L2 {fit.error:.2g}"
    why, name = _why(fit), use.name if plain.expert is None else f"expert {plain.expert} of {use.name}"
    if not why and fit.error > _NAMESAKE and _are_among(fit.stored[:_FEW_ROWS], use.rows(use.tensor.detach()).float()):
        return f"the rows of {name} are in another order than the runtime reads them in"
    text = f"{name} is off by rel-L2 {fit.error:.2g}, where {form.format.label} costs {fit.nearest_error:.2g}"
    return text + why


def _why(fit: WeightFit) -> str:
    rows, columns, errors = fit.row_gains(), gains(fit.expected, fit.stored), fit.stored - fit.expected
    if fit.scaled(None, rows).is_sound():
        return f", since its rows are scaled by {_span(rows)} and nothing undoes that"
    if bool((columns > 0).all()) and fit.scaled(1 / columns).is_sound():
        return (
            f", since its input channels are scaled by {_span(columns)}, as by an AWQ or SmoothQuant scale that was "
            "not folded into the layer before it"
        )
    if replace(fit, stored=fit.expected + errors - errors.mean(1, keepdim=True)).is_sound():
        return ", since all values of a row are shifted alike, as when zero points are off by one (GPTQ's two formats)"
    if replace(fit, stored=fit.stored + fit.expected.mean(1, keepdim=True)).is_sound():
        return ", since each row's mean was taken away"
    has_signs = (fit.stored * fit.expected >= 0).float().mean() > 0.99
    return ", with the signs right, as when scales lie on the wrong groups" if has_signs else ""


def _in_rotation(use: WeightUse, form: StoredWeight, arriving: torch.Tensor | None) -> str | None:
    def fits(change: Callable[[StoredWeight], StoredWeight]) -> bool:
        fit = WeightFit.of(use, change(form), is_sampled=True)
        return fit.is_sound() or fit.scaled(arriving).is_sound()

    steps = form.input_basis.steps
    rotations = Basis(tuple(step for step in steps if step.ndim > 1))
    if len(rotations.steps) < len(steps) and fits(lambda one: replace(one, input_basis=rotations)):
        return f"the norm before {use.name} scales rotated values, as its gain was not folded in before the rotation"
    for at in range(len(steps)):
        if fits(lambda one: replace(one, input_basis=Basis(steps[:at] + steps[at + 1 :]))):  # noqa: B023
            return f"its input is rotated, and {use.name} does not undo that"
    if form.output_basis and fits(lambda one: replace(one, output_basis=Basis())):
        return f"what reads its result expects it rotated, and {use.name} is not"
    return None


def _span(factors: torch.Tensor) -> str:
    return f"{factors.min():.2g} to {factors.max():.2g}"


def _is_like(values: torch.Tensor, other: torch.Tensor) -> bool:
    if values.shape != other.shape:
        return False
    start = other[:4].detach().to(values.device).float()
    return bool((values[:4] - start).norm() < _NAMESAKE * start.norm())


def _are_among(rows: torch.Tensor, others: torch.Tensor) -> bool:
    return bool(torch.cdist(rows, others.to(rows.device)).amin(1).norm() < _NAMESAKE * rows.norm())
