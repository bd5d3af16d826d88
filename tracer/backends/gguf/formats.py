"""ggml's types as rounders: of a weight, and of the activations that its CPU kernel multiplies it by."""

from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from emulators.affine import DynamicAffine, IntFormat
from emulators.floats import BF16, FP16, FloatRounder
from emulators.rounder import Encoding, Grid, Rounder
from tracer.backends.gguf.file import GgufFile, GgufTensor
from tracer.core.protocols import Origin

_FLOATS = {Type.F16: FloatRounder(FP16), Type.BF16: FloatRounder(BF16)}
_WITH_MINIMUM = (Type.Q4_1, Type.Q5_1)
_FALLBACKS = {
    Type.Q4_0: "Q2_K or Q3_K",
    Type.Q4_1: "a K-quant",
    Type.Q5_0: "Q4_K",
    Type.Q5_1: "Q5_K",
    Type.IQ4_NL: "an I-quant",
}
_LARGEST_FP16 = float(np.finfo(np.float16).max)


def bits_of(kind: Type) -> float:
    """For each value, with its share of the scales."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    return 8 * size / block


@dataclass(frozen=True)
class _Blocks(DynamicAffine):
    """Integers of about the type's width. They tell what error to expect; the values are always the file's own."""

    name: str = ""

    @property
    def label(self) -> str:
        return self.name


def weight_format(kind: Type) -> Rounder:
    if kind in (Type.F32, *_FLOATS):
        return _FLOATS.get(kind, _FLOATS[Type.BF16])
    bits = bits_of(kind) - (1 if kind in _WITH_MINIMUM else 0)
    # Below two bits, one scale for many values comes nearest.
    return _Blocks(IntFormat(max(int(bits), 2), True), True, -1, 32 if bits >= 2.5 else 256, True, kind.name)


@dataclass(frozen=True)
class BlockActivations:
    """int8 in blocks along the last axis: Q8_0, Q8_1 or Q8_K."""

    type: Type

    @property
    def label(self) -> str:
        return self.type.name

    @property
    def significant_bits(self) -> int:
        return 8

    @property
    def encoding(self) -> Encoding:
        largest_sum = _LARGEST_FP16 if self.type == Type.Q8_1 else None
        return Encoding(8, "block", True, gguf.GGML_QUANT_SIZES[self.type][0], largest_block_sum=largest_sum)

    def _blocks(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks = np.asarray(x, np.float32).reshape(-1, self.encoding.block_size)
        return blocks, np.abs(blocks).max(1, keepdims=True)

    def round(self, x: np.ndarray) -> np.ndarray:
        blocks, largest = self._blocks(x)
        with np.errstate(all="ignore"):
            codes, scale = np.rint(blocks * np.where(largest > 0, 127 / largest, 0)), largest / 127
            stored = scale if self.type == Type.Q8_K else scale.astype(np.float16).astype(np.float32)
            if self.type == Type.Q8_1:  # the sum multiplies the weights' minimum, so it spoils the whole block
                stored[np.isinf((scale * codes.sum(1, keepdims=True)).astype(np.float16))] = np.nan
            return (codes * stored).reshape(x.shape)

    def grid(self, x: np.ndarray) -> Grid:
        high = np.repeat(self._blocks(x)[1], self.encoding.block_size).reshape(x.shape).astype(np.float64)
        high[high == 0] = 1
        return Grid(-high, high, high / 127)


def activation_format(kind: Type) -> Rounder | None:
    if kind in (Type.F32, *_FLOATS):
        return _FLOATS.get(kind)
    if gguf.GGML_QUANT_SIZES[kind][0] == gguf.QK_K:
        return BlockActivations(Type.Q8_K)
    return BlockActivations(Type.Q8_1 if kind in _WITH_MINIMUM else Type.Q8_0)


def fallback_origin(file: GgufFile, tensor: GgufTensor) -> Origin | None:
    """For a tensor whose rows are too short for the K-quants' blocks. llama-quantize then takes an older type."""
    width, name = tensor.shape[-1], tensor.name.removesuffix(".weight")
    if not width % gguf.QK_K or tensor.type not in _FALLBACKS:
        return None
    preset = next((one.name for one in gguf.LlamaFileType if one == file.metadata.get(gguf.Keys.General.FILE_TYPE)), "")
    rows = f"its rows of {width} are no multiple of {gguf.QK_K} and take no K-quant"
    advice = f"Since {rows}, give it Q5_0 or Q8_0, whose kernels keep no sum in fp16: --tensor-type {name}=q8_0."
    words = f"ggml's kernel for {tensor.type.name}"
    if "_K" in preset or "_IQ" in preset:
        words += f", which {name} fell back to from {_FALLBACKS[tensor.type]}, since {rows}"
    elif tensor.type not in _WITH_MINIMUM:
        return None
    return Origin(words, {"overflow": advice})
