"""The recipes that a sweep tries when none is named."""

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
