"""From a feed to a module's arguments, and from its result to outputs by name."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from tracer.backends.torch.structure import Arguments, is_plain, tensors_in, to_array, to_tensor
from tracer.core.errors import InputError
from tracer.core.protocols import Arrays
from tracer.data.tables import is_label_name

_STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Binding:
    """Which arrays of a feed the module takes, and how."""

    positional: tuple[str, ...]
    keywords: Mapping[str, str]  # the array for each parameter
    dtype: torch.dtype = torch.float32  # of the floats

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.positional, *self.keywords.values())

    def arguments(self, feed: Arrays, device: torch.device) -> Arguments:
        def tensor(name: str) -> torch.Tensor:
            array = feed[name]
            if array.dtype.kind not in "fV":
                return to_tensor(array, device)
            return to_tensor(array.astype(np.float32, copy=False), device).to(self.dtype)

        return Arguments(tuple(map(tensor, self.positional)), {key: tensor(n) for key, n in self.keywords.items()})


def bind(module: nn.Module, feed: Arrays) -> Binding:
    """By name where the arrays are named after parameters of `forward`, else by position. Labels are left out."""
    parameters = list(inspect.signature(module.forward).parameters.values())
    named = [p for p in parameters if p.kind not in _STARRED]
    required = [p.name for p in named if p.default is p.empty]
    takes_args, takes_kwargs = (any(p.kind is kind for p in parameters) for kind in _STARRED)
    numeric = [name for name in feed if feed[name].dtype.kind not in "OUS"]
    names = [name for name in numeric if name in required or not is_label_name(name)] or numeric
    if not named and takes_kwargs and not _are_unnamed(names) and (len(names) > 1 or not takes_args):
        return Binding((), {name: name for name in names})
    keywords = {p.name: name for p in named for name in names if name.strip().casefold() == p.name.casefold()}
    if keywords and keywords.keys() >= set(required):
        only = [p.name for p in named if p.kind is p.POSITIONAL_ONLY and p.name in keywords]
        return Binding(tuple(keywords.pop(name) for name in only), keywords)
    if len(names) > max(len(required), 1) and feed[names[-1]].ndim == 1 < feed[names[0]].ndim and named:
        names = names[:-1]  # a loader's labels
    room = len(names) if takes_args else sum(p.kind in _POSITIONAL for p in named)
    if names and len(required) <= len(names) <= room and (len(names) == 1 or _are_unnamed(names) or not named):
        return Binding(tuple(names), {})
    wrap = " If that is a dict, wrap the module in one whose forward takes the arrays." * (len(named) == 1 < len(names))
    raise InputError(
        f"The data holds {', '.join(map(repr, feed))}, and the module's forward takes "
        f"{', '.join(repr(p.name) for p in named[:8]) or 'nothing'}. Save each array under its parameter's name.{wrap}"
    )


def unused_arrays(module: nn.Module, feed: Arrays, binding: Binding) -> list[str]:
    """A note on arrays that look like inputs and are not given to the module, which then computes something else."""
    parameters = inspect.signature(module.forward).parameters

    def is_label(name: str) -> bool:
        return is_label_name(name) and (name not in parameters or name.startswith("label"))

    unused = [
        name
        for name, array in feed.items()
        if name not in binding.names and array.dtype.kind not in "OUS" and not is_label(name)
        if not _are_unnamed([name]) or array.ndim > 1
    ]
    if not unused:
        return []
    return [
        f"The module was not given the data's {', '.join(map(repr, unused[:8]))}. An array goes to the parameter of "
        "forward that has its name, unless that is optional and named like labels."
    ]


def _are_unnamed(names: list[str]) -> bool:
    return all(re.fullmatch(r"input_\d+", name) for name in names)


def outputs_of(result: Any) -> dict[str, torch.Tensor]:
    """A module's result by name. A cache that comes with it is state, not an output."""
    if isinstance(result, tuple) and hasattr(result, "_asdict"):
        result = result._asdict()
    tensors = tensors_in(result, objects=False) or tensors_in(result)
    if "logits" in tensors:  # What an encoder hands its decoder is no answer.
        tensors.pop("encoder_last_hidden_state", None)
    return {
        f"output.{slot}".rstrip(".") if not slot or slot[0].isdigit() else slot: tensor
        for slot, tensor in tensors.items()
        if is_plain(tensor)
    }


def output_arrays(result: Any) -> dict[str, np.ndarray]:
    """A module may write to its outputs' memory again. The head of a transformers model never does, and is large."""
    is_new = type(result).__module__.startswith("transformers.")
    return {
        name: to_array(one if is_new and name == "logits" else one.clone()) for name, one in outputs_of(result).items()
    }
