"""One subgraph of a .tflite file, with tensors known by unique names."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from emulators.affine import Affine, IntFormat
from emulators.floats import rounder_for_dtype
from emulators.rounder import Rounder

TYPES = schema.TensorType
DTYPES: Mapping[int, np.dtype] = {
    code: np.dtype(getattr(ml_dtypes, name.lower(), None) or name.lower())
    for name in "FLOAT32 FLOAT16 FLOAT64 BFLOAT16 INT4 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 BOOL".split()  # noqa: SIM905
    if (code := getattr(TYPES, name, None)) is not None
}
_TYPE_OF_DTYPE = {dtype: code for code, dtype in DTYPES.items()}
OP_NAMES: Mapping[int, str] = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}

# The slots of the weight and the bias, and the axis of the weight's output channels.
WEIGHTED: Mapping[str, tuple[int, int | None, int]] = {
    "CONV_2D": (1, 2, 0),
    "DEPTHWISE_CONV_2D": (1, 2, 3),
    "FULLY_CONNECTED": (1, 2, 0),
    "TRANSPOSE_CONV": (1, 3, 0),
    "BATCH_MATMUL": (1, None, -1),
    "EMBEDDING_LOOKUP": (1, None, 0),
}
# The operators that an activation function of another operator can stand for.
ACTIVATIONS: Mapping[str, int] = {
    name: getattr(schema.ActivationFunctionType, name) for name in ("RELU", "RELU6", "RELU_N1_TO_1")
}
JOINS = ("CONCATENATION", "PACK")
# They only pick and move values, so a result lies on the grid of their input.
MOVES = frozenset(
    "BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION DEPTH_TO_SPACE EXPAND_DIMS GATHER GATHER_ND MAX_POOL_2D MAXIMUM "  # noqa: SIM905
    "MINIMUM MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RESHAPE RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE "
    "SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK".split()
)


@dataclass(frozen=True, eq=False)
class LiteTensor:
    name: str
    type: int  # a TensorType
    shape: tuple[int, ...]
    content: np.ndarray | None = None  # the bytes of a constant
    grid: Affine | None = None  # of a quantized one
    original: Any = None  # the file's TensorT, for what else it says
    # The tensors that hold its scales and zero points by block, by the field that points to each.
    scale_tensors: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def holding(name: str, values: np.ndarray, grid: Affine | None = None) -> "LiteTensor":
        content = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        return LiteTensor(name, _TYPE_OF_DTYPE[values.dtype], values.shape, content, grid)

    def held_as(self, grid: Affine | None, name: str | None = None) -> "LiteTensor":
        """The same activation, as codes of this grid or as float32."""
        code = TYPES.FLOAT32 if grid is None else _TYPE_OF_DTYPE[np.dtype(grid.format.name)]
        return replace(self, name=name or self.name, type=code, grid=grid)

    @property
    def dtype(self) -> np.dtype | None:
        """None for strings, resources and the like."""
        return DTYPES.get(self.type)

    @property
    def rounder(self) -> Rounder | None:
        """The format of real numbers that it holds with fewer bits than float32."""
        return self.grid or (None if self.dtype is None else rounder_for_dtype(self.dtype))

    @property
    def is_real(self) -> bool:
        return self.type == TYPES.FLOAT32 or self.rounder is not None

    @property
    def is_state(self) -> bool:
        """Whether a recurrent operator keeps it for itself."""
        return bool(self.original and self.original.isVariable)

    @property
    def has_unread_format(self) -> bool:
        """Whether it has scales by block, or codes of a type that is not known here."""
        scales = self.original and self.original.quantization
        return bool(scales and (scales.detailsType or (self.dtype is None and scales.scale is not None)))

    @property
    def is_packed(self) -> bool:
        """Whether only a kernel can read it."""
        return self.has_unread_format or bool(self.original and self.original.sparsity)

    def codes(self) -> np.ndarray:
        assert self.content is not None and self.dtype is not None
        if self.type != TYPES.INT4:
            return self.content.view(self.dtype).reshape(self.shape)
        pairs = np.stack([(self.content << 4).view(np.int8) >> 4, self.content.view(np.int8) >> 4], 1)
        return pairs.reshape(-1)[: math.prod(self.shape)].reshape(self.shape)

    def values(self) -> np.ndarray:
        return self.decoded(self.codes())

    def decoded(self, codes: np.ndarray) -> np.ndarray:
        if self.grid is not None:
            return self.grid.dequantize(codes)
        return codes.astype(np.float32, copy=False) if self.is_real else codes

    def encoded(self, values: np.ndarray) -> np.ndarray:
        """Integers are taken as codes already."""
        if self.dtype is None or values.dtype == self.dtype:
            return values
        with np.errstate(over="ignore"):
            return values.astype(self.dtype) if self.grid is None else self.grid.quantize(values, self.dtype)


def format_of(dtype: np.dtype) -> IntFormat:
    return IntFormat(4 if dtype.name == "int4" else 8 * dtype.itemsize, not dtype.name.startswith("u"))


@dataclass(frozen=True, eq=False)
class Operator:
    op: str  # a builtin's name, or a custom code
    inputs: tuple[str, ...]  # "" for one that is left out
    outputs: tuple[str, ...]
    original: Any = field(default_factory=schema.OperatorT)  # the file's OperatorT, for its options
    version: int = 1
    intermediates: tuple[str, ...] = ()

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, self.inputs)))

    def input(self, slot: int | None) -> str:
        return self.inputs[slot] if slot is not None and slot < len(self.inputs) else ""

    @cached_property
    def options(self) -> dict[str, Any]:
        groups = (self.original.builtinOptions, self.original.builtinOptions2)
        found = {name: value for group in groups if group for name, value in vars(group).items()}
        return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in found.items()}

    @property
    def activation(self) -> int | None:
        """Its fused activation function, which is 0 for none. None if it cannot have one."""
        return self.options.get("fusedActivationFunction")

    @property
    def bodies(self) -> list[int]:
        """The subgraphs that it calls."""
        return [value for name, value in self.options.items() if name.lower().endswith("subgraphindex")]


@dataclass(frozen=True, eq=False)
class LiteGraph:
    tensors: Mapping[str, LiteTensor]
    operators: Sequence[Operator]
    inputs: Mapping[str, str]  # tensors by the model's names for them
    outputs: Mapping[str, str]
    model: Any  # the file's ModelT, for the subgraphs that operators call

    @cached_property
    def producers(self) -> dict[str, Operator]:
        return {name: operator for operator in self.operators for name in operator.outputs}

    @cached_property
    def positions(self) -> dict[Operator, int]:
        return {operator: position for position, operator in enumerate(self.operators)}

    @cached_property
    def readers(self) -> Mapping[str, list[Operator]]:
        readers = defaultdict(list)
        for operator in self.operators:
            for name in operator.reads:
                readers[name].append(operator)
        return readers

    @cached_property
    def has_variables(self) -> bool:
        return any(tensor.type == TYPES.RESOURCE for tensor in self.tensors.values())

    def is_computed(self, name: str) -> bool:
        return name in self.producers or name in self.inputs.values()

    def computed_inputs(self, operator: Operator) -> list[str]:
        return [name for name in operator.reads if self.is_computed(name)]

    def region(self, ends: Iterable[str], is_border: Callable[[str], bool]) -> tuple[list[Operator], list[str]]:
        """Returns the operators that compute `ends` from the border, in order, and the border's tensors."""
        found, border = {self.producers[name]: None for name in ends}, dict[str, None]()
        pending = list(found)
        while pending:
            for name in self.computed_inputs(pending.pop()):
                if is_border(name) or name not in self.producers:
                    border[name] = None
                elif (producer := self.producers[name]) not in found:
                    found[producer] = None
                    pending.append(producer)
        return sorted(found, key=self.positions.__getitem__), list(border)
