"""A target's inputs and outputs, under the FP32 model's names and in its types."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from emulators.rounder import Rounder
from tracer.backends.onnx.align.cutouts import decode, encode
from tracer.backends.onnx.align.lifting import lift
from tracer.backends.onnx.opening.file import OnnxFile
from tracer.core.errors import BrokenModel, CannotRun
from tracer.core.protocols import Arrays, Batch, InputSpec

SAME_MODEL = "Pass the FP32 model that this target was made from."


@dataclass(frozen=True)
class Port:
    partner: str  # the model's name for it
    dtype: np.dtype | None = None
    rounder: Rounder | None = None  # where the target has integer codes for the model's floats
    takes_one_row: bool = False  # it was compiled for a batch of one, and the model was not


@dataclass(frozen=True)
class Boundary:
    """Both are by the target's names."""

    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    lacking: tuple[str, ...] = ()  # outputs of the model that the target does not have

    def feed(self, batch: Batch) -> dict[str, Any]:
        return {name: encode(batch.feed[port.partner], port.dtype, port.rounder) for name, port in self.inputs.items()}

    def run(self, run: Callable[[Arrays], Arrays], batch: Batch) -> Arrays:
        """`run` is any model with the target's inputs and outputs."""
        results = [run(piece) for piece in self._pieces(self.feed(batch))]
        return {
            port.partner: _widened(decode(_joined([result[name] for result in results]), port.rounder))
            for name, port in self.outputs.items()
        }

    def _pieces(self, feed: Arrays) -> Iterator[Arrays]:
        cut = [name for name, port in self.inputs.items() if port.takes_one_row]
        for row in range(len(feed[cut[0]]) if cut else 1):
            yield {name: value[row : row + 1] if name in cut else value for name, value in feed.items()}


def pair_boundary(target: OnnxFile, inputs: Sequence[InputSpec], outputs: Sequence[InputSpec]) -> Boundary:
    """`inputs` and `outputs` are the model's. Raises BrokenModel."""
    ours = {spec.name: spec for spec in inputs}, {spec.name: spec for spec in outputs}
    input_names = _pair_names("input", [spec.name for spec in target.inputs], list(ours[0]), target)
    output_names = _pair_names("output", [spec.name for spec in target.outputs], list(ours[1]), target)
    floats = {name for name, partner in input_names.items() if _kind(ours[0][partner]) == "f"}
    lifted = cache(lambda: lift(target.graph, floats))  # only for integer codes, which few targets have

    def input_port(spec: InputSpec, partner: InputSpec) -> Port:
        rounder = lifted().views[spec.name].rounder if _holds_codes(spec, partner) else None
        takes_one_row = (spec.shape or ())[:1] == (1,) and (partner.shape or ())[:1] == (None,)
        return Port(partner.name, spec.dtype, rounder, takes_one_row)

    def output_port(spec: InputSpec, partner: InputSpec) -> Port:
        return Port(
            partner.name, rounder=lifted().output_view(spec.name).rounder if _holds_codes(spec, partner) else None
        )

    return Boundary(
        {spec.name: input_port(spec, ours[0][input_names[spec.name]]) for spec in target.inputs},
        {s.name: output_port(s, ours[1][output_names[s.name]]) for s in target.outputs if s.name in output_names},
        tuple(name for name in ours[1] if name not in output_names.values()),
    )


def partners(ports: Mapping[str, Port]) -> dict[str, str]:
    return {name: port.partner for name, port in ports.items()}


def _pair_names(kind: str, theirs: Sequence[str], ours: Sequence[str], target: OnnxFile) -> dict[str, str]:
    """The model's name for each of the target's inputs or outputs: the same name, or else the same place."""
    pairs = {name: name for name in theirs if name in ours}
    left, spare = [name for name in theirs if name not in pairs], [name for name in ours if name not in pairs]
    if len(left) == len(spare):
        return pairs | dict(zip(left, spare, strict=True))
    if not left or (kind == "output" and pairs):
        return pairs
    reason = f"its {kind}s are {', '.join(theirs)}, and the model's are {', '.join(ours)}"
    raise BrokenModel(
        f"The target ({target.label}) seems to come from another model: {reason}. {SAME_MODEL}", reason=reason
    )


def _kind(spec: InputSpec) -> str | None:
    return None if spec.dtype is None else spec.dtype.kind


def _holds_codes(spec: InputSpec, partner: InputSpec) -> bool:
    return _kind(spec) in ("i", "u") and _kind(partner) == "f"


def _widened(value: Any) -> Any:
    return value.astype(np.float32) if isinstance(value, np.ndarray) and value.dtype == np.float16 else value


def _joined(rows: Sequence[Any]) -> Any:
    try:
        return rows[0] if len(rows) == 1 else np.concatenate(rows)
    except ValueError:
        raise CannotRun("it takes a batch of one, and its outputs cannot be joined. Use --batch-size 1") from None
