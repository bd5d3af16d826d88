"""The types of llama.cpp's KV cache, as roundings of what attention reads."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from scipy.linalg import hadamard

from emulators.affine import DynamicAffine, IntFormat
from emulators.rounder import Rounder
from tracer.backends.gguf.file import FLOAT_TYPES, dequantize
from tracer.backends.gguf.formats import weight_format
from tracer.backends.torch.basis import Basis
from tracer.backends.torch.libraries.layer import OperandRounding
from tracer.core.errors import InputError
from tracer.core.protocols import Origin

_TYPES = {
    kind.name: kind for kind in (*FLOAT_TYPES, Type.Q8_0, Type.Q5_1, Type.Q5_0, Type.Q4_1, Type.Q4_0, Type.IQ4_NL)
}
_BLOCK, _VALUE_ROTATION = 32, 64
Quantize = Callable[[np.ndarray, Type], np.ndarray]  # from rows to their bytes


def read_cache_types(given: str | None) -> tuple[Type, ...]:
    """One type for keys and values, or one for each."""
    names = [] if given is None else re.split(r"\s*[,/:]\s*", given.strip().upper())
    if len(names) > 2 or any(name not in _TYPES for name in names):
        raise InputError(
            f"--kv-cache is {given!r}. Give one of {', '.join(_TYPES).lower()}; or two, as in q8_0,q4_0, for the keys "
            "and the values."
        )
    return tuple(_TYPES[name] for name in (*names, *names)[:2])


@dataclass(frozen=True)
class _CacheBlocks(DynamicAffine):
    """Its values are ggml's own. The integers that it is a subclass of only give the size of its steps."""

    type: Type = Type.Q8_0
    quantize: Quantize = gguf.quantize

    @property
    def label(self) -> str:
        return self.type.name

    def round(self, x: np.ndarray) -> np.ndarray:
        rows = np.ascontiguousarray(x, np.float32).reshape(-1, _BLOCK)
        with np.errstate(all="ignore"):
            return dequantize(self.quantize(rows, self.type), self.type).reshape(x.shape)


def _rounder(kind: Type, quantize: Quantize) -> Rounder:
    if kind in FLOAT_TYPES:
        return weight_format(kind)
    codes = IntFormat(int(re.findall(r"\d", kind.name)[0]), True)
    return _CacheBlocks(codes, not kind.name.endswith("_1"), -1, _BLOCK, True, kind, quantize)


def _rotation(size: int) -> torch.Tensor:
    return torch.from_numpy(hadamard(size, np.float32)) / size**0.5


def cache_roundings(
    types: Sequence[Type], rotates: Sequence[bool], key_order: np.ndarray, quantize: Quantize
) -> dict[int, OperandRounding]:
    """By attention's operand. `key_order` has, for each channel of one of the model's heads, that of the file's."""
    width = len(key_order)
    bases = (
        Basis.of(torch.eye(width)[key_order], _rotation(width & -width) if rotates[0] else None),
        Basis.of(_rotation(_VALUE_ROTATION) if rotates[1] else None),
    )
    found = {}
    for at, (name, kind, basis) in enumerate(zip(("keys", "values"), types, bases, strict=True), 1):
        advice = f"Give the {name} a wider type, such as f16 or q8_0 (--cache-type-{name[0]} in llama.cpp)."
        if kind in (Type.Q8_0, *FLOAT_TYPES):
            advice = (
                f"Keep the {name} in {'f32' if kind in FLOAT_TYPES else 'f16'} (--cache-type-{name[0]} in llama.cpp)."
            )
        if kind != Type.F32:
            origin = Origin("llama.cpp's KV cache", {"": advice})
            found[at] = OperandRounding(
                name, _rounder(kind, quantize), Basis() if kind in FLOAT_TYPES else basis, origin=origin
            )
    return found
