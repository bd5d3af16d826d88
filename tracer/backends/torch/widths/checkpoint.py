"""Writes a compressed-tensors checkpoint that transformers loads."""

import copy
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from emulators.affine import DynamicAffine
from tracer.backends.hf.sources import quietly
from tracer.backends.torch.loading import copy_of
from tracer.backends.torch.pretrained import is_pretrained
from tracer.backends.torch.widths.shards import SHARD_BYTES, Shards
from tracer.backends.torch.widths.weights import as_rows, is_transposed
from tracer.core.errors import InputError

_FORMAT = "pack-quantized"
_ENTRY_BYTES = 96  # of a tensor in the file's header, besides its name
_LINE_BYTES, _GROUP_BYTES = 16, 400  # in config.json: around a layer's path, and for a format
# transformers knows their scheme by a pattern with this word. It must spare shared experts, which vLLM tries it on.
_EXPERTS = r"re:.*\.experts(\.\d+\..*)?$"


class Codes(NamedTuple):
    """A row for each output channel. The scales and zero points have a column for each group."""

    codes: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor


Quantize = Callable[[Callable[["Matrix", Codes], None]], None]  # it hands each matrix's codes to its argument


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

    @cached_property
    def needs_unpacking(self) -> bool:
        """Whether the model's own code asks each Linear for its weight as it loads, as T5's does."""
        outline: Any = copy_of(self._module, lambda tensor: tensor.to("meta"))
        parents = [part for part in outline.modules() if not isinstance(part, nn.Linear)]
        for layer in set(outline.modules()) - {*parents, outline.get_output_embeddings()}:
            del layer.weight
        try:
            for part in parents:
                outline._init_weights(part)
        except AttributeError:
            return True
        except RuntimeError:  # It needs values, so it is not known.
            pass
        return False

    def can_hold(self, matrix: Matrix) -> bool:
        parts = self.parts(matrix.name, torch.empty_like(matrix.weight, device="meta"))
        width = matrix.weight.shape[-1]
        return all(name.endswith(".weight") and part.shape[1:] == (width,) for name, part in parts.items())

    def plain_bytes(self) -> int:
        """With nothing quantized. Like `bytes_of`, it is never under the size of the file."""
        return _ENTRY_BYTES + sum(self._plain_bytes(name, tensor) for name, tensor in self._tensors.items())

    def config_bytes(self, formats: int) -> int:
        """At most, with so many formats: the settings of model and generation, the index, and each layer's name."""
        paths = (name for name, weight in self._module.named_parameters(remove_duplicate=False) if weight.ndim > 1)
        settings = len(self._module.config.to_json_string(use_diff=False).encode())
        is_sharded = self.plain_bytes() > SHARD_BYTES
        index = sum(4 * self._entries(name, one) * (len(name) + _ENTRY_BYTES) for name, one in self._tensors.items())
        generation = len(self._module.generation_config.to_json_string()) if self._module.can_generate() else 0
        settings += generation + (index if is_sharded else 0)
        return settings + (formats + 2) * _GROUP_BYTES + sum(len(path) + _LINE_BYTES for path in paths)

    def _plain_bytes(self, name: str, tensor: torch.Tensor) -> int:
        entries = self._entries(name, tensor)
        size = 2 if tensor.is_floating_point() else tensor.element_size()
        return tensor.numel() * size + entries * (len(name) + _ENTRY_BYTES)

    def _entries(self, name: str, tensor: torch.Tensor) -> int:
        """A stack of experts is saved in parts, and a convolution's kernel is not."""
        is_split = tensor.ndim > 2 and is_pretrained(self._module)
        return len(self.parts(name, torch.empty_like(tensor, device="meta"))) if is_split else 1

    def bytes_of(self, matrix: Matrix, rounder: DynamicAffine | None) -> int:
        if rounder is None:
            return self._plain_bytes(matrix.name, matrix.weight)
        (rows, columns), bits = matrix.shape, rounder.format.bits
        scales = rows * (columns // rounder.block_size if rounder.block_size else 1)
        lines, length = (columns, rows) if is_transposed(matrix.owner) else (rows, columns)
        codes = lines * 4 * math.ceil(length * bits / 32)
        zeros = 0 if rounder.symmetric else 4 * math.ceil(rows * bits / 32) * scales // rows
        entries = (3 if rounder.symmetric else 4) * (len(matrix.name) + _ENTRY_BYTES)
        return codes + 2 * scales + zeros + self._entries(matrix.name, matrix.weight) * (16 + entries)

    def write(self, folder: Path, formats: Mapping[Matrix, DynamicAffine], quantize: Quantize) -> int:
        """Returns the size of the weights. Each tensor goes to the disk as soon as it is made."""
        with Shards(folder) as shards:
            quantize(lambda matrix, codes: shards.add(dict(self._packed(matrix, formats[matrix], codes))))
            for name in self._tensors.keys() - {matrix.name for matrix in formats}:
                tensor = self._tensors[name]
                shards.add(self.parts(name, tensor.to(self._half) if tensor.is_floating_point() else tensor))
            size = shards.write()
        config = copy.deepcopy(self._module.config)
        config.get_text_config().use_cache, config.architectures = True, [type(self._module).__name__]
        for part in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
            part.dtype = self._half
        with quietly():
            config.save_pretrained(folder)
            if self._module.can_generate():
                # Its own method refuses settings that many published models have.
                self._module.generation_config.to_json_file(folder / "generation_config.json")
        settings = json.loads((folder / "config.json").read_text("utf-8"))
        settings |= {"quantization_config": self.settings(formats)} if formats else {}
        (folder / "config.json").write_text(json.dumps(settings, indent=2), "utf-8")
        return size

    def _packed(self, matrix: Matrix, rounder: DynamicAffine, found: Codes) -> Iterator[tuple[str, torch.Tensor]]:
        try:
            from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
        except ImportError:
            raise InputError("A checkpoint needs compressed-tensors. Run: pip install compressed-tensors") from None
        numbered = torch.arange(len(found.codes)).view(*matrix.weight.shape[: matrix.weight.ndim - 2], -1, 1)
        for name, rows in self.parts(matrix.name, numbered).items():
            codes, scales, zeros = (one.index_select(0, rows[:, 0]) for one in found)
            if is_transposed(matrix.owner):
                codes, scales = codes.T, scales.T
            yield f"{name}_packed", pack_to_int32(codes.contiguous(), rounder.format.bits)
            yield f"{name}_scale", scales.to(self._half)
            yield f"{name}_shape", torch.tensor(codes.shape)
            if not rounder.symmetric:
                yield f"{name}_zero_point", pack_to_int32(zeros.to(torch.int8), rounder.format.bits, packed_dim=0)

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
            **(
                {"dequantize": True}
                if self.needs_unpacking or any(matrix.needs_unpacking for matrix in formats)
                else {}
            ),
        }


def _arguments(rounder: DynamicAffine, is_transposed: bool) -> dict[str, Any]:
    common = {"num_bits": rounder.format.bits, "type": "int", "symmetric": rounder.symmetric}
    if is_transposed:
        return common | {"strategy": "block", "block_structure": [rounder.block_size, 1]}
    return common | (
        {"strategy": "group", "group_size": rounder.block_size} if rounder.block_size else {"strategy": "channel"}
    )
