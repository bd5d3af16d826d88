"""Arrays in memory or left in their file, and what live objects become."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import ml_dtypes
import numpy as np

from tracer.core.errors import InputError


@dataclass(frozen=True)
class StoredArray:
    """An array that stays in its file. It is mapped anew for each read, so read pages do not pile up in memory."""

    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    order: Literal["C", "F"] = "C"

    def __getitem__(self, index: Any) -> np.ndarray:
        if math.prod(self.shape) == 0:
            return np.empty(self.shape, self.dtype)[index]
        try:
            mapped = np.memmap(self.path, self.dtype, "r", self.offset, self.shape or (1,), self.order)
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path} changed while it was in use ({error}). Run again.") from None
        picked = np.asarray(mapped).reshape(self.shape)[index]
        return np.array(picked, order="C", copy=np.may_share_memory(picked, mapped) or None)


Array = np.ndarray | StoredArray
# One value for each input: by name, or by position.
RawFeed = dict[str, Any] | tuple[Any, ...]


def is_array(value: object) -> bool:
    return isinstance(value, StoredArray) or hasattr(value, "__array__")


def to_array(value: Any, what: str) -> Array:
    """A NumPy array of a tensor, a number or nested lists."""
    if isinstance(value, StoredArray):
        return value
    torch = sys.modules.get("torch")  # a tensor cannot exist before torch is imported
    if torch is not None and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return tensor.float().numpy().astype(ml_dtypes.bfloat16)
        value = tensor
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{what} is not one regular array ({error}). Give samples of different shapes as separate feeds."
        ) from None
    if array.dtype.hasobject:
        if not all(isinstance(item, str) for item in array.flat):
            raise InputError(
                f"{what} holds nulls or objects, not numbers. Give an array, or samples of different shapes as "
                "separate feeds."
            )
        return array.astype(str)
    return array


def format_shape(shape: Sequence[int | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
