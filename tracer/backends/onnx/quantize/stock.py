"""ONNX Runtime's static quantizer as most people call it, for the demo."""

from pathlib import Path

from tracer.backends.onnx.quantize.builder import quiet_quantizers
from tracer.core.protocols import Arrays


class _OneFeed:
    def __init__(self, feed: Arrays) -> None:
        self._feeds = iter([feed])

    def get_next(self) -> Arrays | None:
        return next(self._feeds, None)


def quantize_with_defaults(model: Path, target: Path, calibration: Arrays) -> None:
    from onnxruntime.quantization import QuantType, quantize_static  # slow to import

    # Unsigned weights: signed ones saturate on CPUs without VNNI, and the demo should be the same everywhere.
    with quiet_quantizers():
        quantize_static(
            model, target, _OneFeed(calibration), activation_type=QuantType.QUInt8, weight_type=QuantType.QUInt8
        )
