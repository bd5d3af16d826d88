"""Which weights of a module get one width together, and the formats that each may take."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from emulators.affine import DynamicAffine, IntFormat
from emulators.recipes import Recipe
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.targets.weight_uses import WeightUse, weight_uses
from tracer.backends.torch.widths.checkpoint import Matrix
from tracer.backends.torch.widths.weights import is_transposed

_SMALLEST_GROUP = 16


@dataclass(eq=False)
class Fused:
    """Projections of one input, which servers run as one product. Or all stacked experts, for transformers' sake."""

    matrices: dict[Matrix, list[WeightUse]] = field(default_factory=dict)
    is_table: bool = False  # the embedding or the head, which most servers want in float

    @property
    def units(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(use.entry.unit.name for uses in self.matrices.values() for use in uses))


def fused_layers(model: TorchModel, recipe: Recipe, can_hold: Callable[[Matrix], bool] | None) -> list[Fused]:
    """Those that the recipe quantizes, and the embedding. `can_hold` is a checkpoint's, if one is written."""
    is_served = can_hold is not None
    modules, by_weight = model.runner.layout.modules, defaultdict[int, list[WeightUse]](list)
    for use in weight_uses(model):
        by_weight[id(use.tensor)].append(use)
    rows = {len(part.weight) for part in modules.values() if isinstance(part, nn.Embedding)}
    heads = set(model.catalog.outputs.values())
    layers: dict[Hashable, Fused] = defaultdict(Fused)
    for first, *later in by_weight.values():
        unit, owner = first.entry.unit, modules[first.name.rpartition(".")[0]]
        matrix = Matrix(first.name, owner, first.tensor)
        is_layer = isinstance(owner, nn.Linear | nn.Embedding) or is_transposed(owner)
        is_experts = first.tensor.ndim == 3 and not isinstance(owner, nn.modules.conv._ConvNd)
        if not first.is_matrix or not (is_layer or is_experts):
            continue
        if is_served and _stays_float(model, matrix):
            continue
        if not isinstance(owner, nn.Embedding) and any(use.name != first.name for use in later):
            continue  # a checkpoint has no way to tie two packed layers
        if recipe.rounder(unit.name, "MatMul", "weight") is None or (can_hold and not can_hold(matrix)):
            continue
        key = "experts" if is_experts else unit.name if isinstance(owner, nn.Embedding) else (unit.scope, unit.inputs)
        layers[key].matrices[matrix] = [first, *later]
        is_head = matrix.shape[0] in rows and (not heads.isdisjoint(unit.outputs) or not unit.scope)
        layers[key].is_table |= isinstance(owner, nn.Embedding) or is_head
    return list(layers.values())


def _stays_float(model: TorchModel, matrix: Matrix) -> bool:
    """vLLM builds a router, the gate of a shared expert and most vision towers in float, whatever the config says."""
    root: Any = model.source.module
    beside = model.runner.layout.modules[matrix.path.rpartition(".")[0]].children()
    stacks = (part for part in beside if not isinstance(part, nn.modules.conv._ConvNd))
    if not matrix.is_stacked and any(one.ndim == 3 for part in stacks for one in part.parameters(recurse=False)):
        return True
    if not root.can_generate() or root.config.is_encoder_decoder or root.config.get_text_config() is root.config:
        return False
    return matrix.owner not in {*root.get_decoder().modules(), root.get_output_embeddings()}


def formats_for(layer: Fused, base: DynamicAffine, bits: Sequence[int], in_groups: bool) -> list[DynamicAffine]:
    """Eight bits need no groups, unless a checkpoint does. A group divides every row."""
    size = base.block_size
    while size and any(matrix.shape[1] % size for matrix in layer.matrices):
        size = size // 2 if size >= 2 * _SMALLEST_GROUP and not size % 2 else 0
    return [
        replace(
            base,
            format=IntFormat(width, base.format.signed),
            axis=-1,
            block_size=size if width < 8 or in_groups or width == base.format.bits else 0,
            full_range=True,
        )
        for width in bits
        if width <= 8
    ]
