"""Where a module's units read each of its weights, and how that weight lies there."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from emulators.axes import for_weight
from emulators.matching import op_family
from emulators.rounder import Rounder
from tracer.backends.torch.catalog import Entry, Operation
from tracer.backends.torch.libraries.layer import StoredWeight
from tracer.backends.torch.model import TorchModel
from tracer.core.errors import CannotRun


@dataclass(frozen=True, eq=False)
class WeightUse:
    name: str  # under the leaf that reads it, so a tied weight has one for each
    tensor: torch.Tensor  # the parameter or buffer
    entry: Entry
    operation: Operation
    slot: str
    is_in_leaf: bool  # and not an argument of a function between the leaves
    is_in_linear: bool = False  # whose weight is [outputs, inputs], though its code may multiply by the transpose

    @property
    def is_matrix(self) -> bool:
        """Whether it is an operand of a product, or a table to look up."""
        product, inner = self.operation.product, self.operation.inner
        is_operand = self.slot == product.w if product else bool(inner and self.slot in inner.origins)
        return self.tensor.ndim > 1 and (is_operand or self.operation.op == "embedding")

    @property
    def is_linear(self) -> bool:
        """Whether its unit is a leaf that multiplies its one input by it, as a Linear or a Conv1D does."""
        is_product = self.operation.product is not None and op_family(self.operation.op) == "matmul"
        is_alone = len(self.entry.operations) == len(self.entry.inputs) == len(self.entry.outputs) == 1
        is_layer = self.is_in_leaf and self.entry.is_pure
        return self.is_matrix and is_product and is_alone and is_layer and self.tensor.ndim == 2

    @property
    def axes(self) -> tuple[int, int]:
        """Of the operand: that of the output channels, and the summed one."""
        if (product := self.operation.product) is not None:
            return product.channel_axis, product.reduction.w_axis
        return (-1, -2) if self.operation.op == "grouped_mm" else (0, -1)

    def laid(self, rounder: Rounder) -> Rounder:
        return for_weight(rounder, *self.axes) if self.is_matrix else rounder

    def rows(self, values: torch.Tensor) -> torch.Tensor:
        """Values in the parameter's layout, as a row for each output channel."""
        if self.is_linear:
            return values.T if self.axes[0] and not self.is_in_linear else values
        is_kernel = self.operation.product is not None and self.operation.product.reduction.window_axes
        return values.flatten(1) if is_kernel else values.reshape(-1, values.shape[-1] if values.ndim else 1)

    def at_models_basis(self, form: StoredWeight) -> torch.Tensor:
        """The target's values, without its rotations."""
        values = form.values()
        return self.rows(form.unrotated(self.rows(values))) if form.input_basis or form.output_basis else values

    def as_operand(self, values: torch.Tensor, operand: torch.Tensor) -> torch.Tensor:
        """The same view of `values` as the operand is of the parameter: its transpose, or one expert's part."""
        own, values = self.tensor, values.to(operand.device)
        if operand.untyped_storage().data_ptr() != own.untyped_storage().data_ptr():
            if operand.shape == own.shape:
                return values
            raise CannotRun(f"it reads a copy of a part of {self.name}")
        if values.stride() != own.stride():
            values = torch.empty_strided(own.shape, own.stride(), dtype=values.dtype, device=own.device).copy_(values)
        start = values.storage_offset() + operand.storage_offset() - own.storage_offset()
        return values.as_strided(operand.shape, operand.stride(), start)


def weight_uses(model: TorchModel) -> Iterator[WeightUse]:
    root, modules = model.source.module, model.runner.layout.modules
    tensors = dict((*root.named_parameters(), *root.named_buffers()))
    for entry in model.catalog:
        path = "" if "" in model.runner.layout.leaves else entry.unit.nodes[0]
        leaf = modules.get(path) if path in model.runner.layout.leaves else None
        own = {} if leaf is None else {id(tensor): name for name, tensor in leaf.named_parameters(path)}
        for operation in entry.operations:
            for slot, (source, _) in operation.operands.items():
                if source.kind == "weight" and (tensor := tensors.get(source.name)) is not None:
                    name, is_linear = own.get(id(tensor), source.name), isinstance(leaf, torch.nn.Linear)
                    yield WeightUse(name, tensor, entry, operation, slot, leaf is not None, is_linear)
