"""Emulates a target from its own dequantized weights, where those are the model's weights quantized.

Any backend whose target is "these weights, this rounding of activations, and a kernel" reads it with `StoredWeights`.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from emulators.axes import for_activation
from emulators.rounder import Rounder
from tracer.backends.torch.libraries.layer import StoredWeight
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.points import Site, TorchPoint
from tracer.backends.torch.rounding import round_tensor
from tracer.backends.torch.targets.moved_scales import MovedScales, find_moved_scales
from tracer.backends.torch.targets.weight_fit import WeightFit
from tracer.backends.torch.targets.weight_uses import WeightUse, weight_uses
from tracer.core.protocols import Arrays, Batch, Point, Step, UnitFacts

_NAMESAKE = 0.5  # the rel-L2 under which two weights are the same one; unrelated ones have 1.4
_SAME_OFFSET = 0.05
_FEW_ROWS = 16


class StoredWeights:
    def __init__(self, model: TorchModel, stored: Mapping[str, StoredWeight], batch: Batch) -> None:
        """`stored` is by the model's names, with a tied weight under each. What it lacks is the model's own."""
        self._stored, self._all = stored, list(weight_uses(model))
        self._uses: dict[str, list[WeightUse]] = defaultdict(list)
        for use in self._all:
            if use.name in stored:
                self._uses[use.entry.unit.name].append(use)
        uses = [use for found in self._uses.values() for use in found]
        self._unsound = {use for use in uses if not self._fit(use, None).is_sound()}
        self.moved = MovedScales()
        if self._unsound:
            self.moved = find_moved_scales(model, batch, self._all, stored, self._with_vectors)
            self._unsound = {use for use in uses if self._stays_unsound(use)}
        self.has_swaps = False  # known once the differences have been asked for
        self._differences: dict[str, tuple[str, ...]] = {}

    def _fit(self, use: WeightUse, arriving: torch.Tensor | None) -> WeightFit:
        form = self._stored[use.name]
        return WeightFit.of(use, form, is_sampled=True).scaled(form.input_factor(arriving))

    def _stays_unsound(self, use: WeightUse) -> bool:
        unit = use.entry.unit.name
        if use.is_linear:
            return unit in self.moved.unsound
        return use in self._unsound and unit not in self.moved.outputs

    def _with_vectors(self, step: Step) -> Arrays | None:
        uses = self._uses.get(step.unit.name, ())
        if not uses or any(use.is_matrix for use in uses):
            return None
        return step.emulate([self._weight_point(use, self.operand(use)) for use in uses])

    def operand(self, use: WeightUse) -> Callable[[torch.Tensor], torch.Tensor]:
        """From the model's operand to the target's."""
        return lambda tensor: use.as_operand(self._stored[use.name].values(), tensor)

    def operands(self, unit: str) -> dict[str, Callable[[torch.Tensor], torch.Tensor]]:
        return {use.slot: self.operand(use) for use in self._uses.get(unit, ())}

    def points(self, others: Mapping[str, Sequence[Point]]) -> dict[str, list[Point]]:
        """The points of the target's float types, with those of its weights and their kernels laid over them."""
        return {unit: self._points_of(unit, list(points)) for unit, points in others.items()}

    def _points_of(self, unit: str, points: list[Point]) -> list[Point]:
        for use in self._uses.get(unit, ()):
            form, site = self._stored[use.name], Site(use.operation.key, "in", use.slot)
            if not use.is_matrix and (use in self._unsound or unit in self.moved.outputs):
                continue
            # A weight that is not the model's is emulated as it should have been, so that the target stands out.
            weight = self._weight_point(use, None if use in self._unsound else self._at_models_scale(use))
            points = [point for point in points if not (isinstance(point, TorchPoint) and point.site == site)]
            points.insert(sum(point.role == "input" for point in points), weight)
            if use.operation.product is not None and use.is_matrix:
                points += self._activation_points(use, form)
        return points

    def _weight_point(self, use: WeightUse, own: Callable[[torch.Tensor], torch.Tensor] | None) -> TorchPoint:
        return TorchPoint(
            use.name,
            "bias" if use.name.endswith("bias") else "weight",
            use.laid(self._stored[use.name].format),
            channel_axis=use.axes[0] if use.is_matrix else None,
            site=Site(use.operation.key, "in", use.slot),
            spares_masks=False,
            own=own,
        )

    def _at_models_scale(self, use: WeightUse) -> Callable[[torch.Tensor], torch.Tensor]:
        form, unit = self._stored[use.name], use.entry.unit.name
        inputs, outputs = form.input_factor(self.moved.inputs.get(unit)), self.moved.outputs.get(unit)
        if not use.is_linear or (inputs is None and outputs is None):
            return self.operand(use)

        def unscaled(operand: torch.Tensor) -> torch.Tensor:
            rows = use.rows(form.values())
            rows = rows if inputs is None else rows * inputs.to(rows.device)
            return use.as_operand(
                use.rows(rows if outputs is None else rows / outputs.to(rows.device)[:, None]), operand
            )

        return unscaled

    def _activation_points(self, use: WeightUse, form: StoredWeight) -> list[Point]:
        product, entry, found = use.operation.product, use.entry, list[Point]()
        assert product is not None
        if form.activations is not None:
            rounder = for_activation(form.activations, product.reduction.x_axis)
            factor = form.input_factor(self.moved.inputs.get(entry.unit.name))
            site, name = Site(use.operation.key, "in", product.x), use.operation.operands[product.x][0].name
            own = None if factor is None else partial(_round_scaled, rounder, factor)
            found.append(TorchPoint(name, "input", rounder, site=site, spares_masks=False, own=own))
        if form.results is not None:
            for slot, tap in entry.outputs.items():
                site = Site(None, "out", slot)
                found.append(TorchPoint(tap.name, "output", form.results, site=site, spares_masks=False))
        return found

    def facts(self, unit: str) -> UnitFacts:
        forms = [self._stored[use.name] for use in self._uses.get(unit, ())]
        is_moved = unit in self.moved.inputs or unit in self.moved.outputs
        note = "The target has moved a scale between this unit and its neighbour. It is compared at the model's scale."
        facts = UnitFacts(differences=self.differences(unit), notes=(note,) if is_moved else ())
        for form in filter(lambda form: form.kernel, forms):
            kernels, spare = (form.kernel,), form.spare_roundings
            facts = replace(facts, kernels=kernels, spare_roundings=spare, runtime_hint=form.runtime_hint)
        return facts

    def differences(self, unit: str) -> tuple[str, ...]:
        """A clause for each weight of the unit that is not the model's."""
        if unit not in self._differences:
            found = [self._difference(use) for use in self._uses.get(unit, ()) if use in self._unsound]
            if not found and unit in self.moved.unsound:  # it was left as it is
                found = [_not_undone(self.moved.inputs[unit])]
            self._differences[unit] = tuple(dict.fromkeys(found))
        return self._differences[unit]

    def _difference(self, use: WeightUse) -> str:
        arriving, values = self.moved.inputs.get(use.entry.unit.name), self._stored[use.name].values()
        if arriving is not None and self._fit(use, None).is_sound():
            return _not_undone(arriving)
        if use.tensor.ndim == 2 and _is_like(values, use.tensor.T):
            return f"{use.name} is transposed"
        fit = self._fit(use, arriving)
        others = (other for other in self._all if other.tensor is not use.tensor and fit.error > _NAMESAKE)
        if use.is_matrix and (other := next((one for one in others if _is_like(values, one.tensor)), None)):
            self.has_swaps = True
            return f"{use.name} holds the model's {other.name}"
        if not use.is_matrix:
            offsets = fit.stored - fit.expected
            if offsets.numel() > 1 and offsets.std() < _SAME_OFFSET * offsets.mean().abs():
                return (
                    f"{use.name} is the model's {'plus' if offsets.mean() > 0 else 'minus'} {offsets.mean().abs():.2g}"
                )
            return f"{use.name} is off by rel-L2 {fit.error:.2g}"
        if fit.error > _NAMESAKE and _are_among(fit.stored[:_FEW_ROWS], use.rows(use.tensor.detach()).float()):
            return f"the rows of {use.name} are in another order than the runtime reads them in"
        label, rows = fit.form.format.label, fit.row_gains()
        text = f"{use.name} is off by rel-L2 {fit.error:.2g}, where {label} costs {fit.nearest_error:.2g}"
        if fit.scaled(None, rows).is_sound():
            return f"{text}, since its rows are scaled by {rows.min():.2g} to {rows.max():.2g} and nothing undoes that"
        agree = (fit.stored * fit.expected >= 0).float().mean() > 0.99
        return f"{text}, with the signs right, as when scales lie on the wrong groups" if agree else text


def _not_undone(arriving: torch.Tensor) -> str:
    return f"its input is scaled by {arriving.min():.2g} to {arriving.max():.2g}, and its weight does not undo that"


def _is_like(values: torch.Tensor, other: torch.Tensor) -> bool:
    if values.shape != other.shape:
        return False
    start = other[:4].detach().float()
    return bool((values[:4] - start).norm() < _NAMESAKE * start.norm())


def _are_among(rows: torch.Tensor, others: torch.Tensor) -> bool:
    return bool(torch.cdist(rows, others).amin(1).norm() < _NAMESAKE * rows.norm())


def _round_scaled(rounder: Rounder, factor: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    factor = factor.to(tensor.device)
    return round_tensor(tensor * factor, rounder, False) / factor
