"""What the front end must know about torch's functions. Their arithmetic is torch's own."""

import math
import re
import sys
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from emulators.arithmetic import Reduction
from emulators.matching import op_family
from tracer.backends.torch.structure import Arguments, is_float


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = _names("to type type_as float half bfloat16 double")
# They hand values on unchanged. They are no units: what they return counts as the tensor that went in.
PASS_ON = CASTS | _names(
    "get getitem view view_as reshape reshape_as permute transpose swapaxes swapdims movedim moveaxis t flatten "
    "unflatten squeeze unsqueeze expand expand_as broadcast_to broadcast_tensors repeat repeat_interleave tile narrow "
    "select split split_with_sizes tensor_split chunk unbind unfold as_strided contiguous clone detach alias cpu cuda "
    "as_tensor requires_grad deepcopy dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
)
# They take a tensor only for its shape, type or single value.
_DESCRIBING = _names(
    "size dim ndimension numel len stride item tolist numpy bool int long index iter repr format hash set "
    "is_contiguous is_floating_point is_complex data_ptr element_size storage_offset untyped_storage zeros_like "
    "ones_like full_like empty_like rand_like randn_like new_zeros new_ones new_full new_empty new_tensor"
)
# They only pick and move values, so a result lies on the grid of their input.
MOVES = _names(
    "abs neg relu concat stack gather indexselect pad flip roll maxpool adaptivemaxpool max min amax amin "
    "maximum minimum where setitem copy pixelshuffle pixelunshuffle topk sort tril triu"
)
CHANNELS_FIRST = _names(
    "conv convtranspose batchnorm groupnorm instancenorm maxpool averagepool globalaveragepool adaptivemaxpool"
)
# How often a correct kernel may round inside, where no function call shows it.
_SPARE_ROUNDINGS = {
    **dict.fromkeys(("attention", "groupnorm", "layernorm", "rmsnorm", "instancenorm", "einsum", "cumsum"), 4),
    **dict.fromkeys(("interpolate", "gridsample", "cdist", "cosinesimilarity", "bilinear", "logsumexp"), 8),
    **dict.fromkeys(("addcmul", "addcdiv", "lerp", "logsoftmax", "glu", "pow", "rsqrt", "globalaveragepool"), 2),
    "div": 1,  # of a number by a tensor: the reciprocal comes first
    **dict.fromkeys(("lstm", "gru", "rnntanh", "rnnrelu", "lstmcell", "grucell", "rnntanhcell", "rnnrelucell"), 40),
}
# On the CPU they cast a Python number to the type of the tensor. A product keeps it in FP32.
_CASTS_NUMBERS = _names("add sub pow remainder fmod")
# Written in Python from several kernels, each of which rounds.
_COMPOSITES = _names("multi_head_attention_forward normalize local_response_norm softsign tanhshrink softmin")
_PLUMBING = (
    str(Path(__file__).parent),
    *(str(Path(torch.__file__).parent / name) for name in ("overrides.py", "_tensor.py", "_jit_internal.py")),
)


@cache
def _bare(name: str) -> tuple[str, bool]:
    name = name.partition(".")[0]  # an ATen overload
    if augmented := re.fullmatch(r"__i(add|sub|mul|truediv|div|pow|floordiv|mod|matmul)__", name):
        return augmented[1], True
    return name.strip("_"), name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def name_of(function: Callable[..., Any]) -> str:
    """As in "add" for `torch.add`, `+`, `add_` and `+=`."""
    return _bare(getattr(function, "__name__", type(function).__name__))[0]


def overwritten_slot(function: Callable[..., Any], arguments: Arguments) -> str | None:
    """The argument that a function writes its result to."""
    if isinstance(arguments.kwargs.get("out"), torch.Tensor):
        return "out"
    is_in_place = _bare(getattr(function, "__name__", ""))[1] or arguments.kwargs.get("inplace")
    return "0" if is_in_place and arguments.args and isinstance(arguments.args[0], torch.Tensor) else None


def is_idle(op: str) -> bool:
    return op in PASS_ON or op in _DESCRIBING


def reads_floats(arguments: Arguments) -> bool:
    return any(map(is_float, arguments.tensors().values()))


def call_site() -> Hashable:
    """The place in the model's code that made the current call. It is the same in FP32 and in a cast copy."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PLUMBING):
        if frame.f_code.co_name == "run_operations":  # the function is the whole unit
            return None
        frame = frame.f_back
    # Not the instruction: the interpreter moves that as it specializes a call.
    return frame.f_code, frame.f_lineno


def opened(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """A twin of a composite function that runs its body under a torch function mode, instead of deferring to it."""
    if not isinstance(function, types.FunctionType) or function.__name__ not in _COMPOSITES:
        return None
    return _opened(function)


@cache
def _opened(function: types.FunctionType) -> Callable[..., Any]:
    checks = {name: lambda *_: False for name in function.__globals__ if name.startswith("has_torch_function")}
    twin = types.FunctionType(
        function.__code__, function.__globals__ | checks, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def numbers_in(op: str, arguments: Arguments) -> dict[str, float]:
    """The Python floats that a 16-bit kernel would round, by slot."""
    if op_family(op) not in _CASTS_NUMBERS or any(tensor.is_cuda for tensor in arguments.tensors().values()):
        return {}
    return {slot: value for slot, value in arguments.by_slot().items() if isinstance(value, float)}


def spare_roundings(op: str, arguments: Arguments) -> int:
    if (product := product_of(op, arguments)) is not None:
        # cuDNN, and a Linear on a strided input, round the product and then add the bias.
        # A transposed convolution on the CPU adds up the positions of its window in the result's type.
        overlaps = math.prod(arguments.by_slot()[product.w].shape[2:]) if op_family(op) == "convtranspose" else 0
        return int(product.bias is not None) + overlaps
    return _SPARE_ROUNDINGS.get(op_family(op), 0)


@dataclass(frozen=True)
class ProductCall:
    """Where the operands of a matrix product or convolution are among its arguments, and how they lie."""

    x: str
    w: str
    bias: str | None
    reduction: Reduction
    channel_axis: int  # of the weight's output channels


def product_of(op: str, arguments: Arguments) -> ProductCall | None:
    family = op_family(op)
    if family not in ("matmul", "conv", "convtranspose") or op in ("convolution", "rmatmul"):
        return None
    given = arguments.by_slot()

    def slot(position: int, *names: str) -> str | None:
        return next((key for key in (str(position), *names) if isinstance(given.get(key), torch.Tensor)), None)

    bias = slot(2, "bias")
    if op in ("addmm", "baddbmm"):
        bias, x, w = slot(0, "input"), slot(1, "mat1", "batch1"), slot(2, "mat2", "batch2")
    else:
        x, w = slot(0, "input"), slot(1, "weight", "other", "mat2", "vec")
    if x is None or w is None or not all(is_float(given[s]) and given[s].dtype != torch.float64 for s in (x, w)):
        return None
    if family == "matmul":
        return (
            ProductCall(x, w, bias, Reduction(-1, -1), 0)
            if op == "linear"
            else ProductCall(x, w, bias, Reduction(), -1)
        )
    window, is_plain = given[w].ndim - 2, family == "conv"
    reduction = Reduction(-1 - window, int(is_plain), given.get("6", given.get("groups", 1)), window)
    return ProductCall(x, w, bias, reduction, int(not is_plain))
