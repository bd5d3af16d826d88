"""Whether a rule's name pattern and operations speak of a unit, in any framework's spelling."""

import re
from fnmatch import fnmatchcase
from functools import lru_cache

_FAMILIES = {
    "matmul": (
        *("linear", "gemm", "mm", "bmm", "mv", "addmm", "baddbmm", "rmatmul", "imatmul"),
        *("fullyconnected", "batchmatmul"),
    ),
    "conv": ("convolution", "depthwiseconv"),
    "convtranspose": ("transposeconv",),
    "sigmoid": ("logistic",),
    "add": ("iadd", "radd"),
    "sub": ("isub", "rsub", "subtract"),
    "mul": ("imul", "rmul", "multiply"),
    "div": ("idiv", "rdiv", "divide", "truediv", "itruediv", "rtruediv"),
    "pow": ("ipow", "rpow"),
    "concat": ("cat", "concatenate", "concatenation"),
    "clip": ("clamp", "hardtanh", "relu6"),
    "gather": ("embedding", "embeddinglookup"),
    "averagepool": ("avgpool",),
    "globalaveragepool": ("adaptiveavgpool",),
    "attention": ("scaleddotproductattention",),
    "silu": ("swish",),
}
_ACTIVATIONS = frozenset(
    {"relu", "clip", "leakyrelu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"}
    | {"sigmoid", "tanh", "hardsigmoid", "hardswish", "fastgelu", "quickgelu", "newgelu", "gelutanh"}
)
_FAMILY_OF = {alias: family for family, aliases in _FAMILIES.items() for alias in aliases}
_BRACKET_THAT_OPENS_NO_RANGE = re.compile(r"\[(?!\w-\w\])")


@lru_cache(maxsize=4096)
def op_family(op: str) -> str:
    """One spelling for all names of an operation: "Conv", "Conv2d" and "aten::conv2d" give "conv"."""
    if op == "Conv1D":  # GPT-2's name for a linear layer; a real convolution is spelt Conv1d
        return "matmul"
    bare = re.sub(r"^(aten(::|\.)|(torch|nn|functional|tensor)\.)+", "", op.strip().lower()).partition(".")[0]
    bare = re.sub(r"([123]d|(?<=norm)alization)$", "", bare.replace("_", ""))
    return _FAMILY_OF.get(bare, bare)


def is_activation(op: str) -> bool:
    """Whether a device would fuse this operation into the MatMul or Conv before it."""
    return op_family(op).removesuffix("activation") in _ACTIVATIONS


def name_matches(name: str, pattern: str) -> bool:
    """`*`, `?` and ranges such as `[0-3]` are wildcards. Other brackets are text, since names have them."""
    return pattern in ("*", name) or fnmatchcase(name, _BRACKET_THAT_OPENS_NO_RANGE.sub("[[]", pattern))
