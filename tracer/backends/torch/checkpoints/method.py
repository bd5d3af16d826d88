"""What the reader of one `quant_method` is asked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import nn

from tracer.backends.torch.basis import Basis
from tracer.backends.torch.libraries.layer import OperandRounding, StoredWeight
from tracer.core.protocols import Origin

KEYS_ADVICE = (
    "Keep this layer's keys in 16 bits, give the cache more bits, or quantize the keys per channel and with an offset."
)
CACHE = Origin("the KV cache", {"outliers": KEYS_ADVICE, "": "Keep this layer's cache in 16 bits, or give it more."})


@dataclass(frozen=True)
class SavedLayer:
    """A layer, or one matrix of one expert, as the files have it."""

    name: str  # in the files
    path: str  # in the module
    kinds: frozenset[str]  # the names of its classes
    shape: tuple[int, ...]  # of its weight
    tensors: Mapping[str, torch.Tensor]  # by what follows its name

    @staticmethod
    def kinds_of(module: nn.Module) -> frozenset[str]:
        return frozenset(kind.__name__ for kind in type(module).__mro__)


@dataclass(frozen=True)
class AttentionScheme:
    """What a server does to the queries, keys and values of one layer."""

    roundings: Mapping[int, OperandRounding] = field(default_factory=dict)  # by the position of attention's operand
    query_basis: Basis = field(default_factory=Basis)
    key_basis: Basis = field(default_factory=Basis)

    def __bool__(self) -> bool:
        return bool(self.roundings or self.query_basis or self.key_basis)


class Method(Protocol):
    """Its members raise Unreadable."""

    def weight(self, layer: SavedLayer) -> StoredWeight | None:
        """None for a layer that is stored and run in float."""

    def attention(self, layer: SavedLayer) -> AttentionScheme:
        return AttentionScheme()
