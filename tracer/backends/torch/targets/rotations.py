"""Rotations that QuaRot and SpinQuant fuse into the weights: of the residual stream, and of each head's values.

No file records them, so they are fitted to the weights. Each layer of the target is then wrapped so that it reads and
writes in the model's basis. In that twin, a layer that does not undo the rotation is a wrong weight like any other.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import nn

from tracer.backends.torch.basis import Basis
from tracer.backends.torch.checkpoints.layers import ATTENTION
from tracer.backends.torch.libraries.layer import STORED, StoredWeight
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.targets.weight_uses import WeightUse, weight_uses

_UNRELATED = 0.5  # the rel-L2 past which a weight is not the model's; a rotated one has 1.4, and int3 0.25
_EXACT = 0.01  # what storing a rotated table in bf16 leaves
_ROWS_A_CHANNEL = 8  # of the embedding, that a rotation is fitted to
_SPARE_ROUNDINGS = 2  # the twin rounds to the target's type on both sides of each rotation


class Rebased(nn.Module):
    """A layer of the target that reads and writes in the model's basis."""

    def __init__(self, layer: nn.Module, form: StoredWeight, reads: Basis, writes: Basis) -> None:
        super().__init__()
        self._run, self._reads, self._writes = layer.__call__, reads, writes
        is_table = isinstance(layer, nn.Embedding)  # whose rows are what it writes
        before = reads.then(Basis.of(form.input_scale)).then(form.input_basis)
        vars(self)[STORED] = {
            "weight": replace(
                form,
                input_scale=None,
                input_basis=writes if is_table else before,
                output_basis=Basis() if is_table else writes.then(form.output_basis),
                spare_roundings=form.spare_roundings + _SPARE_ROUNDINGS,
            )
        }
        bias = getattr(layer, "bias", None)
        self.bias = None if bias is None else nn.Parameter(writes.back(bias).to(bias.dtype), False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = self._run(self._reads.into(x).to(x.dtype))
        return self._writes.back(result).to(result.dtype)


def unrotated_parts(
    model: TorchModel, modules: Mapping[str, nn.Module], stored: Mapping[str, StoredWeight]
) -> dict[str, nn.Module]:
    """By path, the parts that make the target's twin. Empty where nothing is rotated."""
    finder = _RotationFinder(model, modules, stored)
    finder.find_stream()
    finder.find_heads()
    return finder.parts()


def with_parts(root: nn.Module, modules: Mapping[str, nn.Module], parts: Mapping[str, nn.Module]) -> nn.Module:
    """A copy that shares all tensors."""
    replacements = {id(modules[path]): part for path, part in parts.items()}

    def rebuilt(module: nn.Module) -> nn.Module:
        twin = copy.copy(replacements.get(id(module), module))
        twin._modules = {name: None if child is None else rebuilt(child) for name, child in twin._modules.items()}
        return twin

    return rebuilt(root)


def _path(use: WeightUse) -> str:
    return use.name.rpartition(".")[0]


def _error(expected: torch.Tensor, got: torch.Tensor) -> float:
    return float((got - expected).norm() / expected.norm())


def _nearest_rotation(cross: torch.Tensor) -> torch.Tensor:
    """The Q that takes A closest to B, from the product of A's transpose and B."""
    left, _, right = torch.linalg.svd(cross.double())
    return (left @ right).float()


def _gain(norm: nn.Module) -> torch.Tensor:
    """A norm's weight may be its gain, or its gain less one."""
    weight = norm.get_parameter("weight")
    with torch.no_grad():
        return norm.forward(torch.full_like(weight, 64)[None])[0].float()


class _RotationFinder:
    def __init__(self, model: TorchModel, modules: Mapping[str, nn.Module], stored: Mapping[str, StoredWeight]) -> None:
        self._model, self._modules, self._stored = model, modules, stored
        uses = [one for one in weight_uses(model) if one.is_in_leaf and one.name.endswith(".weight")]
        uses = [use for use in uses if _path(use) in modules]
        self._linears = [use for use in uses if use.is_linear]
        self._tables = [use for use in uses if use.operation.op == "embedding"]
        self._norms = [use for use in uses if use.tensor.ndim == 1]
        self._reads: dict[WeightUse, Basis] = {}
        self._writes: dict[WeightUse, Basis] = {}
        self._folded: dict[WeightUse, torch.Tensor] = {}  # the model's gain, which the layer's weight has taken on
        self._others: dict[str, nn.Module] = {}

    def _form(self, use: WeightUse) -> StoredWeight:
        return self._stored.get(use.name) or StoredWeight.unchanged(use.tensor)

    def _rebased(self, use: WeightUse) -> Rebased:
        bases = (side.get(use, Basis()) for side in (self._reads, self._writes))
        return Rebased(self._modules[_path(use)], self._form(use), *bases)

    def _rows(self, use: WeightUse) -> tuple[torch.Tensor, torch.Tensor]:
        """The model's, and the target's without the rotations that are known so far."""
        form = vars(self._rebased(use))[STORED]["weight"]
        theirs = form.unrotated(use.rows(form.values()))
        ours = use.rows(use.tensor.detach()).float() * self._folded.get(use, 1)
        return ours.to(theirs.device), theirs

    def parts(self) -> dict[str, nn.Module]:
        return {_path(use): self._rebased(use) for use in self._reads | self._writes} | self._others

    def find_stream(self) -> None:
        if not self._tables or (table := self._tables[0]).name not in self._stored:
            return
        stream, added = set(table.entry.unit.outputs), set[str]()
        for unit in self._model.units:
            is_carried = unit.op == "add" or (unit.op == "mul" and len(unit.inputs) == 1)
            if is_carried and not stream.isdisjoint(unit.inputs):
                added.update(unit.inputs)
                stream.update(unit.outputs)
        norms = [use for use in self._norms if not stream.isdisjoint(use.entry.unit.inputs)]
        readers = {norm: list(self._readers_of(norm.entry.unit.outputs)) for norm in norms}
        first = next(((norm, one) for norm, found in readers.items() for one in found), None)
        if first is None or (rotation := self._fitted_to(table, *first)) is None:
            return
        writers = (use for use in (*self._tables, *self._linears) if not added.isdisjoint(use.entry.unit.outputs))
        self._writes |= dict.fromkeys((table, *writers), Basis.of(rotation))
        for norm, found in readers.items():
            theirs = self._modules[_path(norm)]
            gain, weight, plain = _gain(theirs), theirs.get_parameter("weight"), copy.copy(theirs)
            plain._parameters = theirs._parameters | {"weight": nn.Parameter((weight - gain + 1).round().to(weight))}
            self._others[_path(norm)] = plain
            self._reads |= dict.fromkeys(found, Basis.of(rotation, None if bool((gain == 1).all()) else gain))
            self._folded |= dict.fromkeys(found, _gain(self._model.runner.layout.modules[_path(norm)]))

    def _readers_of(self, taps: tuple[str, ...]) -> Iterator[WeightUse]:
        return (use for use in self._linears if use.entry.unit.inputs == taps)

    def _fitted_to(self, table: WeightUse, norm: WeightUse, reader: WeightUse) -> torch.Tensor | None:
        stride = max(1, len(table.tensor) // (_ROWS_A_CHANNEL * table.tensor.shape[1]))
        ours, theirs = table.tensor.detach()[::stride].float(), self._form(table).values()[::stride]
        if not _error(ours.norm(dim=1), theirs.norm(dim=1)) <= _UNRELATED <= _error(ours, theirs):  # or is NaN
            return None
        rotation = _nearest_rotation(ours.T @ theirs)
        if (error := _error(theirs, ours @ rotation)) > _EXACT:
            # SpinQuant first takes each row's mean away. Only a reader then tells where that direction has gone.
            centred = ours - ours.mean(1, keepdim=True)
            other = _nearest_rotation(centred.T @ theirs)
            if (less := _error(theirs, centred @ other)) < error:
                weight, stored = self._rows(reader)
                weight = weight * _gain(self._model.runner.layout.modules[_path(norm)]).to(weight.device)
                mirrored = other - 2 * other.mean(0, keepdim=True)
                rotation, error = min((other, mirrored), key=lambda one: _error(stored, weight @ one)), less
        return rotation if error < _UNRELATED / 2 else None

    def find_heads(self) -> None:
        writers = {tap: use for use in self._linears for tap in use.entry.unit.outputs}
        for entry in self._model.catalog:
            source, path = entry.inputs.get("2") or entry.inputs.get("value"), entry.unit.nodes[0]
            if entry.unit.op != "scaled_dot_product_attention" or source is None or path not in self._modules:
                continue
            value, output = writers.get(source.name), next(self._readers_of(entry.unit.outputs), None)
            width = getattr(self._modules[path], "head_dim", None)
            if value and output and width and value.name in self._stored and output.name in self._stored:
                self._find_heads_of(path, value, output, width)

    def _find_heads_of(self, path: str, value: WeightUse, output: WeightUse, width: int) -> None:
        mixed, stored_mixed = self._rows(output)
        if (
            not _UNRELATED <= (before := _error(mixed, stored_mixed)) < math.inf
            or len(value.rows(value.tensor)) % width
        ):
            return
        made, stored_made = (rows.unflatten(0, (-1, width)).mT for rows in self._rows(value))
        heads = len(made)
        if mixed.shape[1] % (heads * width) or not stored_made.isfinite().all():
            return
        mixed, stored_mixed = (
            rows.unflatten(1, (heads, -1, width)).transpose(0, 1).flatten(1, 2) for rows in (mixed, stored_mixed)
        )
        rotations = _nearest_rotation(
            made.mT @ stored_made / made.square().sum() + mixed.mT @ stored_mixed / mixed.square().sum()
        )
        if max(_error(stored_mixed, mixed @ rotations), _error(stored_made, made @ rotations)) > before / 2:
            return
        copies = output.rows(output.tensor).shape[1] // (heads * width)
        self._writes[value], self._reads[output] = Basis.of(rotations), Basis.of(rotations.repeat_interleave(copies, 0))
        if (scheme := vars(self._modules[path]).get(ATTENTION)) is not None and 2 in scheme.roundings:
            self._others[path] = attention = copy.copy(self._modules[path])
            rounding = replace(scheme.roundings[2], basis=Basis.of(rotations[0]))
            vars(attention)[ATTENTION] = replace(scheme, roundings={**scheme.roundings, 2: rounding})
