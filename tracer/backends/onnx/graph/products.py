"""Matrix products that are not spelled MatMul, Gemm or Conv, and which of their operands a rounding can reach."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracer.backends.onnx.graph.ops import MATMULS_AND_CONVS, RUNTIME_DOMAINS, op_set


class Axes(NamedTuple):
    summed: int
    channels: int  # of the result


@dataclass(frozen=True)
class Product:
    operands: Mapping[int, Axes]  # by slot; none where the layout is not known
    has_inner: bool = False  # it also multiplies tensors that never leave it, such as attention's probabilities
    like: str = "MatMul"  # the operator whose rules it follows


_ROWS, _COLUMNS = Axes(-1, -2), Axes(-2, -1)  # summed along a row, or down a column
_FUSED_MATMULS = op_set("FusedGemm FusedMatMul FusedMatMulActivation GemmFastGelu GemmFloat8 TransposeMatMul")


def _attention(past_key: int) -> Product:
    return Product({0: _ROWS, 1: _ROWS, 2: _COLUMNS, past_key: _ROWS, past_key + 1: _COLUMNS}, has_inner=True)


_PRODUCTS = {
    **dict.fromkeys(("LSTM", "GRU", "RNN"), Product({0: _ROWS, 1: _ROWS, 2: _ROWS}, has_inner=True)),
    **dict.fromkeys(
        ("Attention", "PackedAttention", "DecoderMaskedSelfAttention"), Product({0: _ROWS, 1: _COLUMNS}, has_inner=True)
    ),
    **dict.fromkeys(("GroupQueryAttention", "SparseAttention", "PagedAttention"), _attention(3)),
    "MultiHeadAttention": _attention(6),
    "DecoderMaskedMultiHeadAttention": _attention(5),
    "LinearAttention": Product({0: _ROWS, 1: _ROWS, 2: _ROWS}, has_inner=True),
    "MoE": Product({0: _ROWS, 2: _ROWS, 4: _ROWS, 6: _ROWS}, has_inner=True),
    **dict.fromkeys(("MatMulNBits", "MatMulBnb4"), Product({0: _ROWS})),
    **dict.fromkeys(
        ("FusedConv", "DeformConv", "CausalConvWithState"), Product({0: Axes(1, 1), 1: Axes(1, 0)}, like="Conv")
    ),
    "ConvTransposeWithDynamicPads": Product({0: Axes(1, 1), 1: Axes(0, 1)}, like="ConvTranspose"),
}
_OTHER_PRODUCTS = re.compile(r"Attention$|MatMul|Gemm(?!a)|Conv|MoE|LSTM|DeltaNet|CDist|^SVM|^Linear[CR]")


def product_of(op: str, domain: str, attribute: Callable[[str], Any], has_matrix: bool) -> Product | None:
    """None for a MatMul, Gemm or Conv too. A custom operator that `has_matrix` as a weight may multiply by it."""
    if domain not in RUNTIME_DOMAINS:
        return Product({}) if has_matrix else None
    if op in MATMULS_AND_CONVS:
        return None
    if op == "Einsum":
        equation = attribute("equation")
        return _einsum(equation.decode() if isinstance(equation, bytes) else equation)
    if op == "Attention" and not domain:
        return _attention(4)
    if op in _FUSED_MATMULS and not attribute("transBatchA") and not attribute("transBatchB"):
        return Product({0: _COLUMNS if attribute("transA") else _ROWS, 1: _ROWS if attribute("transB") else _COLUMNS})
    return _PRODUCTS.get(op, Product({}) if _OTHER_PRODUCTS.search(op) else None)


def _einsum(equation: str) -> Product | None:
    """It is a product if it sums over a letter that two of its operands have."""
    left, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    shared = {letter for letter in left if letter.isalpha() and sum(letter in term for term in terms) > 1}
    summed = shared - set(result) if arrow else shared
    if not summed:
        return None

    def axes(term: str) -> Axes:
        along = [at for at, letter in enumerate(term) if letter in summed] or [len(term) - 1]
        own = [at for at, letter in enumerate(term) if letter.isalpha() and letter not in shared] or along
        return Axes(*(at - len(term) if "." in term[:at] else at for at in (along[-1], own[-1])))

    return Product({slot: axes(term) for slot, term in enumerate(terms) if term}, has_inner=len(terms) > 2)
