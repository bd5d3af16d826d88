"""From `file.py:function`, a Hugging Face checkpoint or a live module to an FP32 module."""

import copy
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from tracer.backends.hf.sources import Source, is_checkpoint, library
from tracer.backends.torch.checkpoints.opening import load_served
from tracer.backends.torch.libraries import read_layer
from tracer.backends.torch.libraries.ao_layers import is_converted
from tracer.backends.torch.pretrained import config_of, load_pretrained
from tracer.backends.torch.spooling import mapped
from tracer.backends.torch.widening import kept_narrow, narrow_blocks
from tracer.core.errors import InputError
from tracer.core.files import describe_failure, function_file, load_function

_GPU_SHARE = 0.4  # of its free memory, that a model may take whole; a target may need as much, and both need room


@dataclass(frozen=True)
class LoadedModule:
    module: nn.Module
    device: torch.device
    label: str
    notes: tuple[str, ...]
    narrow: Sequence[nn.Module] = ()  # blocks whose weights are still in 16 bits, or off the device
    stored_as: torch.dtype | None = None  # the 16-bit type that its weights came in

    def in_fp32(self) -> nn.Module:
        """For what does not run it through a Runner that widens those."""
        return copy_of(self.module, partial(_widened, self.device)) if self.narrow else self.module


def load_module(source: Any, device: str | None = None, trusts_code: bool = False) -> LoadedModule:
    """A live module is never moved or cast: where that is needed, a copy is."""
    if is_checkpoint(source):  # a quantized one may need a library to load, and is refused anyway
        config = Source.of(source, trusts_code).load("configuration", library().AutoConfig.from_pretrained)
        if vars(config).get("quantization_config"):
            raise _quantized(os.fspath(source))
    module, label = _loaded(source, trusts_code)
    module = getattr(module, "_orig_mod", module)  # under torch.compile
    if is_quantized(module):
        raise _quantized(label)
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise InputError(
            f"The model ({label}) holds TorchScript, whose operations cannot be watched. "
            "Give the Python module that it was made from, or export it to ONNX."
        )
    tensors = list(own_tensors(module))
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
        raise InputError(f"The model ({label}) has parameters without values. Load its weights, or run it once.")
    place = _device(device) if device is not None else next((t.device for t in tensors), torch.device("cpu"))
    notes = []
    if any(part.training for part in module.modules()):
        notes.append("The module is in training mode. It was traced in eval mode, and left as it was.")
    others = {tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()} - {torch.float32}
    if others:
        kinds = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in others))
        notes.append(f"The module has {kinds} weights. The reference computes in FP32, with those values.")
    if others or any(tensor.device != place for tensor in tensors):
        module = widened(module, place)
    stored_as = next(iter(others)) if others in ({torch.bfloat16}, {torch.float16}) else None
    return LoadedModule(module, place, label, tuple(notes), narrow_blocks(module, place), stored_as)


def _quantized(label: str) -> InputError:
    return InputError(f"The model ({label}) is quantized. Give the float model, and this one as --target.")


def widened(module: nn.Module, device: torch.device) -> nn.Module:
    """An FP32 copy. Blocks that can be widened as they run share the module's weights."""
    home = next(own_tensors(module)).device
    if device.type == "cuda" and home.type == "cpu" and not _fits(module, device):
        narrow = kept_narrow(module, device)
        return copy_of(module, lambda one: one if one.data_ptr() in narrow else _widened(device, one))
    narrow = kept_narrow(module, home)
    return copy_of(module, lambda one: one.to(device) if one.data_ptr() in narrow else _widened(device, one))


def _fits(module: nn.Module, device: torch.device) -> bool:
    return sum(one.nbytes for one in own_tensors(module)) <= _GPU_SHARE * torch.cuda.mem_get_info(device)[0]


def _widened(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return mapped(tensor.to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True))


def load_target(source: Any, device: torch.device, trusts_code: bool = False) -> tuple[nn.Module, str]:
    """A target module as it is, and its label."""
    if is_checkpoint(source) and (served := load_served(Source.of(source, trusts_code), device)) is not None:
        return served, os.fspath(source)
    module, label = _loaded(source, trusts_code, device_map=str(device))
    if any(tensor.device != device for tensor in own_tensors(module)):
        raise InputError(f"The target ({label}) is not on {device}, where the model is. Move it, or give --device.")
    return module, label


def _loaded(source: Any, trusts_code: bool, **options: Any) -> tuple[nn.Module, str]:
    if isinstance(source, nn.Module):
        return source, f"a {type(source).__name__} in memory"
    module = load_pretrained(Source.of(source, trusts_code), **options) if is_checkpoint(source) else _built(source)
    if not isinstance(module, nn.Module):
        raise InputError(f"{source} returns a {type(module).__name__}. Make it return a torch.nn.Module.")
    return module, os.fspath(source)


def is_quantized(module: nn.Module) -> bool:
    config = config_of(module)
    is_checkpoint = config is not None and config.to_dict().get("quantization_config") is not None
    return is_checkpoint or any(read_layer(part) or is_converted(part) for part in module.modules())


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile` of a module or of its forward, or by its own `compile`."""
    return any(
        "_orig_mod" in part._modules
        or part._compiled_call_impl is not None
        or "_torchdynamo_orig_callable" in getattr(part.forward, "__dict__", ())
        for part in module.modules()
    )


def own_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def copy_of(module: nn.Module, change: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> nn.Module:
    """A deep copy, with `change` of each parameter and buffer."""
    copies: dict[int, Any] = {}
    for tensor in own_tensors(module):
        values = change(tensor.detach())
        copies[id(tensor)] = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    for part in module.modules():  # such as the weight that weight_norm computes, which deepcopy refuses
        computed = (value for value in vars(part).values() if isinstance(value, torch.Tensor) and not value.is_leaf)
        copies |= {id(value): change(value.detach()) for value in computed}
    try:
        return copy.deepcopy(module, copies)
    except Exception as error:
        raise InputError(
            f"The module cannot be copied ({type(error).__name__}: {error}). "
            "Remove the attribute that copy.deepcopy refuses."
        ) from None


def _built(reference: Any) -> Any:
    function = load_function(reference)
    try:
        return function if isinstance(function, nn.Module) else function()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{reference} failed with {describe_failure(error, function_file(reference))}. "
            "It must take no arguments and return a torch.nn.Module."
        ) from error


def _device(name: str) -> torch.device:
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", str(name).strip().lower())):
        raise InputError(f"There is no device {name!r}. Give cpu, cuda or cuda:N.")
    if match[0] == "cpu":
        return torch.device("cpu")
    if int(match[1] or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"There is no device {name}: this torch sees {count} CUDA devices. Leave --device out.")
    return torch.device("cuda", torch.cuda.current_device() if match[1] is None else int(match[1]))
