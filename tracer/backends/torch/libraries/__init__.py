"""What is particular to each quantization library: how to read a layer's weight and its rounding of activations."""

from torch import nn

from tracer.backends.torch.libraries import bitsandbytes_layers, compressed_layers, torchao_layers
from tracer.backends.torch.libraries.layer import STORED, StoredWeight

_ADAPTERS = (torchao_layers.read, bitsandbytes_layers.read, compressed_layers.read)


def read_layer(layer: nn.Module, name: str = "weight") -> StoredWeight | None:
    """None for a weight that no known library has quantized."""
    if STORED in vars(layer) or name != "weight":
        return vars(layer).get(STORED, {}).get(name)
    return next(filter(None, (read(layer) for read in _ADAPTERS)), None)
