"""Emulates a target from its own dequantized weights, where those are the model's weights quantized.

Any backend whose target is "these weights, this rounding of activations, and a kernel" reads it with `StoredWeights`.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from emulators.axes import for_activation
from tracer.backends.torch.basis import Basis
from tracer.backends.torch.catalog import Entry
from tracer.backends.torch.libraries.layer import OperandRounding, StoredWeight
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.points import Site, TorchPoint
from tracer.backends.torch.targets.differences import difference_in, not_applied, not_undone, swapped_with
from tracer.backends.torch.targets.moved_scales import MovedScales, find_moved_scales
from tracer.backends.torch.targets.weight_fit import WeightFit
from tracer.backends.torch.targets.weight_uses import WeightUse, weight_uses
from tracer.core.protocols import Arrays, Batch, Point, Step, UnitFacts


def operand_point(name: str, rounding: OperandRounding, site: Site) -> TorchPoint:
    return TorchPoint(
        name,
        "input",
        rounding.rounder,
        origin=rounding.origin,
        site=site,
        spares_masks=False,
        is_keys=rounding.name == "keys",
        own=rounding.own,
        basis=rounding.basis,
    )


def attention_points(entry: Entry, roundings: Mapping[str, OperandRounding]) -> list[Point]:
    key = entry.operations[0].key
    return [
        operand_point(f"{entry.unit.name} ({one.name})", one, Site(key, "in", slot)) for slot, one in roundings.items()
    ]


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
        for norm in [use for use in self._unsound if use.tensor.ndim == 1 and use.name.endswith("weight")]:
            self._blame_norm(norm)

    def _blame_norm(self, norm: WeightUse) -> None:
        """Where its readers undo just the scale that its weight was given, they are right and the norm is not."""
        unit, weight = norm.entry.unit, norm.tensor.detach().float().cpu()
        factors = torch.where(weight != 0, self._stored[norm.name].values().cpu() / weight, 1)
        readers = [use for use in self._unsound if use.is_linear and use.entry.unit.inputs == unit.outputs]
        if not readers or not all(self._fit(use, factors).is_sound() for use in readers):
            return
        self._unsound.difference_update(readers)
        self.moved.outputs[unit.name] = factors
        for name in (use.entry.unit.name for use in readers):
            self.moved.inputs[name] = factors
            self.moved.outputs.pop(name, None)
            self.moved.unsound.discard(name)
        has_bias = any(use.entry is norm.entry and use.name.endswith("bias") and use.tensor.any() for use in self._all)
        self._differences[unit.name] = (not_applied(norm, factors, has_bias),)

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
        return lambda tensor: use.as_operand(use.at_models_basis(self._stored[use.name]), tensor)

    def operands(self, unit: str) -> dict[str, Callable[[torch.Tensor], torch.Tensor]]:
        return {use.slot: self.operand(use) for use in self._uses.get(unit, ())}

    def roundings(self, unit: str) -> dict[str, OperandRounding]:
        """By slot, of the activations that the unit multiplies by a weight."""
        return dict(filter(None, map(self._rounding, self._uses.get(unit, ()))))

    def _rounding(self, use: WeightUse) -> tuple[str, OperandRounding] | None:
        form, product = self._stored[use.name], use.operation.product
        if form.activations is None or not use.is_matrix or not (product or use.operation.op == "grouped_mm"):
            return None
        slot, axis = (product.x, product.reduction.x_axis) if product else ("0", -1)
        basis = Basis.of(form.input_factor(self.moved.inputs.get(use.entry.unit.name))).then(form.input_basis)
        name = use.operation.operands[slot][0].name
        return slot, OperandRounding(name, for_activation(form.activations, axis), basis, origin=form.origin)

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
            points += self._activation_points(use, form)
        return points

    def _weight_point(self, use: WeightUse, own: Callable[[torch.Tensor], torch.Tensor] | None) -> TorchPoint:
        return TorchPoint(
            use.name,
            "bias" if use.name.endswith("bias") else "weight",
            use.laid(self._stored[use.name].format),
            channel_axis=use.axes[0] if use.is_matrix else None,
            origin=self._stored[use.name].weight_origin,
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
            rows = use.rows(use.at_models_basis(form))
            rows = rows if inputs is None else rows * inputs.to(rows.device)
            return use.as_operand(
                use.rows(rows if outputs is None else rows / outputs.to(rows.device)[:, None]), operand
            )

        return unscaled

    def _activation_points(self, use: WeightUse, form: StoredWeight) -> list[Point]:
        entry, found = use.entry, list[Point]()
        if rounding := self._rounding(use):
            slot, one = rounding
            found.append(operand_point(one.name, one, Site(use.operation.key, "in", slot)))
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
                found = [not_undone(self.moved.inputs[unit])]
            self._differences[unit] = tuple(dict.fromkeys(found))
        return self._differences[unit]

    def _difference(self, use: WeightUse) -> str:
        form = self._stored[use.name]
        if other := swapped_with(use, form, self._all):
            self.has_swaps = True
            return f"{use.name} holds the model's {other.name}"
        return difference_in(use, form, self.moved.inputs.get(use.entry.unit.name))
