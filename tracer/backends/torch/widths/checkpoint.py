"""Writes a compressed-tensors checkpoint that transformers loads."""

import copy
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from emulators.affine import DynamicAffine
from tracer.backends.hf.sources import quietly
from tracer.backends.torch.widths.weights import as_rows, fitted, is_transposed
from tracer.core.errors import InputError

_FORMAT = "pack-quantized"
_ENTRY_BYTES = 96  # of a tensor in the file's header, besides its name
_LINE_BYTES, _GROUP_BYTES = 16, 400  # in config.json: around a layer's path, and for a format
_EXPERTS = "re:.*experts.*"  # transformers knows their scheme by such a target


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight that can be quantized."""

    name: str
    owner: nn.Module
    weight: torch.Tensor

    @property
    def path(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def is_stacked(self) -> bool:
        return self.weight.ndim > 2

    @property
    def needs_unpacking(self) -> bool:
        """transformers runs no packed Conv1D or embedding, so it must be told to unpack all as it loads."""
        return is_transposed(self.owner) or isinstance(self.owner, nn.Embedding)

    @property
    def shape(self) -> tuple[int, int]:
        """Output channels, and inputs."""
        rows, columns = as_rows(self.owner, self.weight).shape
        return rows, columns


class Checkpoint:
    def __init__(self, module: Any, half: torch.dtype) -> None:
        """`half` is the type of all floats that are stored."""
        self._module, self._half = module, half
        tied = {name for name, _ in module.named_parameters(remove_duplicate=False)} - dict(
            module.named_parameters()
        ).keys()
        self._tensors = {name: tensor for name, tensor in module.state_dict().items() if name not in tied}

    def parts(self, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        """As a checkpoint has it: under an older name, or with each expert by itself."""
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(self._module, {name: tensor})

    def can_hold(self, matrix: Matrix) -> bool:
        parts = self.parts(matrix.name, torch.empty_like(matrix.weight, device="meta"))
        width = matrix.weight.shape[-1]
        return all(name.endswith(".weight") and part.shape[1:] == (width,) for name, part in parts.items())

    def plain_bytes(self) -> int:
        """With nothing quantized. Like `bytes_of`, it is never under the size of the file."""
        return _ENTRY_BYTES + sum(self._plain_bytes(name, tensor) for name, tensor in self._tensors.items())

    def config_bytes(self, formats: int) -> int:
        """At most, with so many formats: the model's settings, those for generation, and the name of each layer."""
        paths = (name for name, weight in self._module.named_parameters(remove_duplicate=False) if weight.ndim > 1)
        settings = len(self._module.config.to_json_string(use_diff=False).encode())
        return settings + (formats + 2) * _GROUP_BYTES + sum(len(path) + _LINE_BYTES for path in paths)

    def _plain_bytes(self, name: str, tensor: torch.Tensor) -> int:
        entries = 2 * len(tensor) if tensor.ndim > 2 else 1
        size = 2 if tensor.is_floating_point() else tensor.element_size()
        return tensor.numel() * size + entries * (len(name) + _ENTRY_BYTES)

    def bytes_of(self, matrix: Matrix, rounder: DynamicAffine | None) -> int:
        if rounder is None:
            return self._plain_bytes(matrix.name, matrix.weight)
        (rows, columns), bits = matrix.shape, rounder.format.bits
        scales = rows * (columns // rounder.block_size if rounder.block_size else 1)
        lines, length = (columns, rows) if is_transposed(matrix.owner) else (rows, columns)
        codes = lines * 4 * math.ceil(length * bits / 32)
        parts = 2 * len(matrix.weight) if matrix.is_stacked else 1
        return codes + 2 * scales + parts * (16 + 3 * (len(matrix.name) + _ENTRY_BYTES))

    def write(self, folder: Path, formats: Mapping[Matrix, DynamicAffine]) -> int:
        """Returns the size of the weights."""
        from safetensors.torch import save_file

        by_name, tensors = {matrix.name: matrix for matrix in formats}, dict[str, torch.Tensor]()
        for name, tensor in self._tensors.items():
            if (matrix := by_name.get(name)) is None:
                stored = tensor.to(self._half) if tensor.is_floating_point() else tensor
                tensors |= {key: part.cpu().contiguous() for key, part in self.parts(name, stored).items()}
            else:
                tensors.update(self._packed(matrix, formats[matrix]))
        save_file(tensors, file := folder / "model.safetensors", {"format": "pt"})
        config = copy.deepcopy(self._module.config)
        config.get_text_config().use_cache, config.architectures = True, [type(self._module).__name__]
        with quietly():
            config.save_pretrained(folder)
            if self._module.can_generate():
                self._module.generation_config.save_pretrained(folder)
        settings = json.loads((folder / "config.json").read_text("utf-8"))
        settings |= {"quantization_config": self.settings(formats)} if formats else {}
        (folder / "config.json").write_text(json.dumps(settings, indent=2), "utf-8")
        return file.stat().st_size

    def _packed(self, matrix: Matrix, rounder: DynamicAffine) -> Iterator[tuple[str, torch.Tensor]]:
        try:
            from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
        except ImportError:
            raise InputError("A checkpoint needs compressed-tensors. Run: pip install compressed-tensors") from None
        for name, part in self.parts(matrix.name, matrix.weight.detach()).items():
            rows = as_rows(matrix.owner, part).float().cpu().contiguous()
            affine = fitted(rows, rounder, self._half)
            codes = torch.from_numpy(affine.quantize(rows.numpy())).to(torch.int8)
            scales = torch.from_numpy(affine.scale).reshape(len(rows), -1).to(self._half)
            if is_transposed(matrix.owner):
                codes, scales = codes.T, scales.T
            yield f"{name}_packed", pack_to_int32(codes.contiguous(), rounder.format.bits).contiguous()
            yield f"{name}_scale", scales.contiguous()
            yield f"{name}_shape", torch.tensor(part.shape)

    def settings(self, formats: Mapping[Matrix, DynamicAffine]) -> dict[str, Any]:
        targets: dict[tuple[DynamicAffine, bool], list[str]] = defaultdict(list)
        for matrix, rounder in formats.items():
            targets[rounder, matrix.is_stacked].append(matrix.path)
        has_transposed = any(is_transposed(matrix.owner) for matrix in formats)
        quantized = {matrix.path for matrix in formats}
        return {
            "quant_method": "compressed-tensors",
            "format": _FORMAT,
            "quantization_status": "compressed",
            "config_groups": {
                f"group_{at}": {
                    "targets": [_EXPERTS] if is_stacked else paths,
                    "format": _FORMAT,
                    "weights": _arguments(rounder, has_transposed),
                }
                for at, ((rounder, is_stacked), paths) in enumerate(targets.items())
            },
            "ignore": [
                path
                for path, part in self._module.named_modules()
                if isinstance(part, nn.Linear) and path not in quantized
            ],
            **({"dequantize": True} if any(matrix.needs_unpacking for matrix in formats) else {}),
        }


def _arguments(rounder: DynamicAffine, is_transposed: bool) -> dict[str, Any]:
    common = {"num_bits": rounder.format.bits, "type": "int", "symmetric": True}
    if is_transposed:
        return common | {"strategy": "block", "block_structure": [rounder.block_size, 1]}
    return common | (
        {"strategy": "group", "group_size": rounder.block_size} if rounder.block_size else {"strategy": "channel"}
    )
