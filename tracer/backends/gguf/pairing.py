"""Which tensor of a GGUF file is which weight of a transformers model, and how the converter laid it out.

Names pair most. A layout that is known stays fixed, so that a converter's mistake in it shows. The rest is found from
the values: which rows of which tensors make a weight.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import gguf
import numpy as np
import torch
from torch import nn

from tracer.backends.gguf.file import GgufFile, GgufTensor
from tracer.backends.hf.sources import library
from tracer.core.errors import InputError

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
_ONLY_OUTPUTS = (
    "That is a limit of this tool. Give the Hugging Face model; `tracer sweep` and `tracer check` compare only the "
    "outputs, and take any architecture."
)
# llama.cpp turns neighbouring channels for these, so the converter interleaves the halves of each query and key head.
_INTERLEAVED = ("llama", "granite", "granitemoe", "smollm3")
_PLAIN_ROWS = ("qwen2", "qwen3", "qwen2moe", "qwen3moe", "gpt2", "gemma", "gemma2", "gemma3", "phi3", "lfm2")
_REGROUPED = re.compile(r"attn_[qk]|ssm_")  # Only rows that belong to heads have a reason to be moved.
_UNRELATED = 0.6  # the rel-L2 past which two rows are not the same one; Q2_K has 0.3, and chance 1.4
_MATCHED_COLUMNS, _ROWS_AT_ONCE = 256, 2048


def transformers_tables() -> Any:
    library()
    from transformers import modeling_gguf_pytorch_utils

    return modeling_gguf_pytorch_utils


def cannot_pair(file: GgufFile, why: str) -> InputError:
    return InputError(f"{file.label} cannot be paired with a transformers model: {why}. {_ONLY_OUTPUTS}")


@dataclass(frozen=True, eq=False)
class WeightPart:
    """A tensor of the file, and for each of its rows, the row of the model's weight that it holds."""

    tensor: GgufTensor
    rows: np.ndarray | None = None  # None where they are in the same order
    decode: Callable[[np.ndarray], np.ndarray] = np.asarray


class WeightPairing:
    """Raises InputError."""

    def __init__(self, file: GgufFile, module: nn.Module, config: Any) -> None:
        architectures = {name: one for one, name in gguf.MODEL_ARCH_NAMES.items()}
        if file.architecture not in architectures:
            raise cannot_pair(file, f"the architecture {file.architecture!r} is not known to the gguf package")
        self._file, self._module, self._config = file, module, config
        self._names = gguf.get_tensor_name_map(architectures[file.architecture], config.num_hidden_layers)
        self.weights: Mapping[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
        self.parts: dict[str, Sequence[WeightPart]] = {}  # by the model's names
        for name in self.weights:
            if parts := self._by_name(name):
                self.parts[name] = parts
        for name, weight in self.weights.items():
            if not weight.is_meta and (parts := self._by_value(name)):
                self.parts[name] = parts
        # llama.cpp does without a bias that a file lacks. A vision tower lies in a file of its own.
        self.lacking = [name for name in self.weights if name not in self.parts and not name.endswith(".bias")]

    @property
    def unpaired(self) -> list[str]:
        taken = {part.tensor.name for parts in self.parts.values() for part in parts}
        return [name for name in self._file.tensors if name not in taken and not name.startswith("rope_f")]

    def require(self, name: str) -> None:
        if name not in self.lacking:
            return
        if (tensor := self._named(name)) is not None:
            shapes = f"the shape {list(tensor.shape)}, and the model's {name} {list(self.weights[name].shape)}"
            raise InputError(f"{tensor.name} of {self._file.label} has {shapes}. Give the model that it was made from.")
        if self._file.architecture in (*_INTERLEAVED, *_PLAIN_ROWS):  # whose tensors are all known
            raise InputError(
                f"{self._file.label} has no tensor for the model's {name}. Give the model that it was made from."
            )
        raise cannot_pair(self._file, f"no tensor was found for the model's {name}")

    def _named(self, name: str) -> GgufTensor | None:
        """gguf knows some architectures by the paths inside their base model, and a wrapper adds to the paths."""
        parts = name.replace("language_model.", "").split(".")
        spellings = (".".join(parts[at:]) for at in range(len(parts) - 1))
        found = next(filter(None, (self._names.get_name(one, (".weight", ".bias")) for one in spellings)), "")
        tensors, found = self._file.tensors, OUTPUT if parts[-2:] == ["lm_head", "weight"] else found
        return tensors.get(found) or tensors.get(f"{found}.weight") or (tensors[EMBEDDING] if found == OUTPUT else None)

    def _owner(self, name: str) -> Any:
        return self._module.get_submodule(name.rpartition(".")[0])

    def _row_shape(self, name: str) -> tuple[int, int]:
        """transformers' Conv1D holds its weight as [inputs, outputs]."""
        shape = [size for size in self.weights[name].shape if size > 1] or [1]
        return (shape[1], shape[0]) if self._is_transposed(name) else (int(np.prod(shape[:-1])), shape[-1])

    def _is_transposed(self, name: str) -> bool:
        return type(self._owner(name)).__name__ == "Conv1D" and self.weights[name].ndim == 2

    def _by_name(self, name: str) -> Sequence[WeightPart]:
        (count, width), block = self._row_shape(name), _block_of(name)
        if self.weights[name].ndim == 3 and name.endswith(("gate_up_proj", "down_proj")) and not self._named(name):
            kinds = ("gate", "up") if "gate_up" in name else ("down",)
            rows = np.arange(count).reshape(len(self.weights[name]), len(kinds), -1).swapaxes(0, 1)
            tensors = [self._file.tensors.get(f"blk.{block}.ffn_{kind}_exps.weight") for kind in kinds]
            parts = [WeightPart(one, own.reshape(-1)) for one, own in zip(tensors, rows, strict=True) if one]
            return parts if sum(np.prod(part.tensor.shape) for part in parts) == count * width else ()
        tensor = self._named(name)
        if tensor is not None and tensor.name in (EMBEDDING, OUTPUT) and tensor.shape[-1] == width:
            return [WeightPart(tensor)]  # A converter may add or drop rows that no token has.
        if tensor is None or tensor.shape[-1] != width or np.prod(tensor.shape) != count * width:
            return ()
        if self._file.architecture in _INTERLEAVED and (side := re.search(r"\.attn_([qk])\.", tensor.name)):
            heads = self._config.num_attention_heads if side[1] == "q" else self._config.num_key_value_heads
            order = np.arange(count if count > 1 else width).reshape(heads, 2, -1).swapaxes(1, 2).reshape(-1)
            return [
                WeightPart(tensor, order)
                if count > 1
                else WeightPart(tensor, None, lambda row: row[:, order.argsort()])
            ]
        if tensor.name.endswith("ssm_a"):
            return [WeightPart(tensor, None, lambda values: np.log(-values))]
        is_offset = count == 1 and name.endswith("weight") and _adds_one(self._owner(name))
        return [WeightPart(tensor, None, lambda values: values - 1) if is_offset else WeightPart(tensor)]

    def _rows_of(self, name: str) -> torch.Tensor:
        weight = self.weights[name].detach()
        return weight.T if self._is_transposed(name) else weight.reshape(self._row_shape(name))

    def _by_value(self, name: str) -> Sequence[WeightPart]:
        """For a weight that has no tensor by its name, or whose architecture's layout is not known."""
        named, block = self.parts.get(name, ()), _block_of(name)
        is_known = self._file.architecture in (*_INTERLEAVED, *_PLAIN_ROWS)
        is_fixed = named and (is_known or not _REGROUPED.search(named[0].tensor.name) or len(self._rows_of(name)) == 1)
        if block is None or len(named) > 1 or is_fixed:
            return ()
        ours = self._rows_of(name)[:, :_MATCHED_COLUMNS].float().cpu()
        left = [one for one in self.unpaired if one.startswith(f"blk.{block}.")]
        parts = []
        for part in named or [WeightPart(self._file.tensors[one]) for one in left]:
            if part.tensor.shape[-1] != self._row_shape(name)[1] or np.prod(part.tensor.shape[:-1]) > len(ours):
                continue
            theirs = torch.from_numpy(_rows(part)[:, :_MATCHED_COLUMNS].copy())
            if (
                len(theirs) == len(ours)
                and (theirs - ours).norm() <= (_UNRELATED if len(ours) > 1 else 0.01) * ours.norm()
            ):
                return [part]
            if len(ours) > 1 and self.weights[name].ndim < 3 and (rows := _matching_rows(ours, theirs)) is not None:
                parts.append(replace(part, rows=rows))
        is_whole = sorted(row for part in parts for row in np.asarray(part.rows).tolist()) == list(range(len(ours)))
        return parts if is_whole else ()

    def is_as_stored(self, name: str) -> bool:
        """Whether one tensor of the file is this weight, value for value."""
        first, *others = self.parts[name]
        is_plain = not others and first.rows is None and first.decode is np.asarray and not self._is_transposed(name)
        return is_plain and first.tensor.shape == self.weights[name].shape

    def values(self, name: str) -> torch.Tensor:
        """In FP32, and laid out as the model's."""
        weight, parts, shape = self.weights[name], self.parts[name], self._row_shape(name)
        if parts[0].rows is None and len(rows := _rows(parts[0])) >= shape[0]:
            rows = rows[: shape[0]]
        else:
            rows = np.zeros(shape, np.float32) if weight.is_meta else self._rows_of(name).float().cpu().numpy().copy()
            for part in parts:
                rows[slice(part.tensor.shape[0]) if part.rows is None else part.rows] = _rows(part)
        return torch.from_numpy(np.ascontiguousarray(rows.T if self._is_transposed(name) else rows)).reshape(
            weight.shape
        )

    def tensors(self, name: str) -> Iterator[GgufTensor]:
        return (part.tensor for part in self.parts.get(name, ()))


def _rows(part: WeightPart) -> np.ndarray:
    with np.errstate(all="ignore"):
        return part.decode(part.tensor.values().reshape(-1, part.tensor.shape[-1]))


def _block_of(name: str) -> str | None:
    return match[1] if (match := re.search(r"\.(\d+)\.", name)) and "vision" not in name else None


def _adds_one(norm: nn.Module) -> bool:
    """A file holds a norm's gain, and some models hold the gain less one. A weight of zeros tells which."""
    zeros = {name: torch.zeros(one.shape) for name, one in norm.named_parameters()}
    with suppress(Exception), torch.no_grad():  # It may take other arguments, as a gated norm does.
        probe = torch.linspace(-1, 1, zeros["weight"].numel())[None]
        return bool(torch.func.functional_call(norm, zeros, probe).abs().max() > 0.5)
    return False


def _matching_rows(ours: torch.Tensor, theirs: torch.Tensor) -> np.ndarray | None:
    nearest = torch.cat([torch.cdist(rows, ours).argmin(1) for rows in theirs.split(_ROWS_AT_ONCE)])
    is_close = (theirs - ours[nearest]).norm() <= _UNRELATED * theirs.norm()
    return nearest.numpy() if is_close and len(nearest.unique()) == len(nearest) else None
