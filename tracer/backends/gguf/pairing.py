"""Which tensor of a GGUF file is which weight of a transformers model, and how the converter laid it out."""

from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np
import torch
from gguf import Keys
from torch import nn

from tracer.backends.gguf.file import GgufFile, Tensor
from tracer.backends.hf.sources import library
from tracer.core.errors import InputError

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
_ONLY_OUTPUTS = "`tracer sweep` and `tracer check` compare only the outputs, and take it with the Hugging Face model."


def transformers_tables() -> Any:
    library()
    from transformers import modeling_gguf_pytorch_utils

    return modeling_gguf_pytorch_utils


def cannot_pair(file: GgufFile, why: str) -> InputError:
    return InputError(f"{file.label} cannot be paired with a transformers model: {why}. {_ONLY_OUTPUTS}")


class Pairing:
    """Raises InputError."""

    def __init__(self, file: GgufFile, module: nn.Module, config: Any) -> None:
        tables, architectures = transformers_tables(), {name: one for one, name in gguf.MODEL_ARCH_NAMES.items()}
        if file.architecture not in architectures or file.architecture not in tables.GGUF_CONFIG_MAPPING:
            raise cannot_pair(file, f"the layout of the architecture {file.architecture!r} is not known")
        if file.setting(Keys.LLM.EXPERT_COUNT):
            raise cannot_pair(file, "it is a mixture of experts")
        heads = {name: getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads")}
        settings = config.to_dict() | heads | {"hidden_size": config.hidden_size}
        self._layout = tables.TENSOR_PROCESSORS.get(file.architecture, tables.TensorProcessor)(settings)
        self._names = gguf.get_tensor_name_map(architectures[file.architecture], config.num_hidden_layers)
        self.weights: Mapping[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
        self.tensors: dict[str, Tensor] = {}  # by the model's names
        self.lacking: list[str] = []  # biases, which llama.cpp then does without
        for name, weight in self.weights.items():
            theirs = self._name_in_file(name)
            tensor = file.tensors.get(theirs, file.tensors[EMBEDDING] if theirs == OUTPUT else None)
            if tensor is None and name.endswith(".bias"):
                self.lacking.append(name)
            elif tensor is None:
                raise _of_another_model(file, f"has no tensor for the model's {name}")
            elif sorted(tensor.shape) != sorted(weight.shape):
                shapes = f"has the shape {list(tensor.shape)}, and the model's {name} {list(weight.shape)}"
                raise _of_another_model(file, f"has a {tensor.name} that {shapes}")
            else:
                self.tensors[name] = tensor
        self.unpaired = sorted(file.tensors.keys() - {tensor.name for tensor in self.tensors.values()})

    def _name_in_file(self, name: str) -> str:
        """gguf knows some architectures by the paths inside their base model, and a wrapper adds to the paths."""
        parts = name.split(".")
        found = (self._names.get_name(".".join(parts[at:]), (".weight", ".bias")) for at in range(len(parts) - 1))
        return next(filter(None, found), "")

    def laid_out(self, name: str, values: np.ndarray) -> np.ndarray:
        """From the file's layout to the model's: transformers undoes what the converter should have done."""
        theirs = self.tensors[name].name
        return values if theirs == OUTPUT else self._layout.process(weights=values, name=theirs).weights

    def values(self, name: str) -> torch.Tensor:
        values = self.laid_out(name, self.tensors[name].values())
        if values.shape != self.weights[name].shape:
            raise InputError(f"{self.tensors[name].name} is transposed in the file. Convert the model again.")
        return torch.from_numpy(np.ascontiguousarray(values))

    def row_order(self, name: str, channel_axis: int) -> np.ndarray:
        """For each of the model's output channels, the row of the file's matrix."""
        rows, width = self.tensors[name].shape
        numbered = self.laid_out(name, np.broadcast_to(np.arange(rows, dtype=np.int32)[:, None], (rows, width)))
        return np.array(numbered[0] if channel_axis else numbered[:, 0])


def _of_another_model(file: GgufFile, why: str) -> InputError:
    return InputError(f"{file.label} {why}. Give the model that it was made from.")
