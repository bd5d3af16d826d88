"""The recipes that a sweep and a plan try when none is named."""

from collections.abc import Mapping

_LAST = ("int8-weights", "int4-weights", "fp16")
# Dynamic int8 has no fast Conv. reduce_range and uint8 weights are the two ways round CPUs whose int8 sums saturate.
_CONVOLUTIONAL = ("int8", "int8:reduce_range=true", "int8:weights=uint8", "int8:ops=Conv+MatMul,reduce_range=true")
# Static scales suffer from masks and outliers, which rounding only the MatMuls leaves alone.
_OTHER = ("int8-dynamic", "int8-dynamic:per=channel,reduce_range=true", "int8", "int8:ops=MatMul,reduce_range=true")


def default_recipes(ops: Mapping[str, int]) -> tuple[str, ...]:
    """`ops` counts the model's nodes by kind."""
    is_convolutional = ops.get("Conv", 0) > ops.get("MatMul", 0)
    return (*(_CONVOLUTIONAL if is_convolutional else _OTHER), *_LAST)


def fast_recipes(ops: Mapping[str, int], portable: bool, is_cpu: bool) -> list[str]:
    """With `portable` the weights have 7 bits, which are as fast as 8 and saturate on no CPU."""
    weights = "reduce_range=true," if portable and is_cpu else ""
    matmuls = sum(ops.get(op, 0) for op in ("MatMul", "Gemm", "LSTM", "Attention"))
    convs = ops.get("Conv", 0) + ops.get("ConvTranspose", 0)
    found = []
    if convs or not is_cpu:  # an accelerator may have no dynamic scales
        found += [f"int8:{weights}gptq=true", f"int8:{weights}gptq=true,percentile=99.999"]
        # Rounding only these leaves masks and outliers between them alone.
        found += [f"int8:{weights}ops=Conv+ConvTranspose+MatMul"] if matmuls > 1 or not is_cpu else []
    if not convs or matmuls > max(1, convs / 4):  # a CNN's head alone is not worth it
        dynamic = f"int8-dynamic:{weights}per=channel" + (",ops=MatMul+Gather+LSTM+Attention" if convs else "")
        # Weights with a scale for each channel can take most of the imbalance.
        found += [dynamic, f"{dynamic},smooth=0.75", "int8-weights:accuracy_level=4,ops=MatMul+Gather"]
    return found


def small_recipes() -> list[str]:
    """Activations take no room in a file, so these leave them in float."""
    return [f"int{bits}-weights:ops=MatMul+Conv+ConvTranspose+Gather" for bits in (8, 4)]
