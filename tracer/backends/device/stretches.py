"""Checks a dump that has only some tensors, such as the outputs of blocks.

The units between its tensors are run on the dump's own inputs, in FP32 and emulated. A correct device is about as far
from that FP32 result as the emulation is.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tracer.analysis import thresholds
from tracer.analysis.unexplained import stretch_before
from tracer.backends.device.codes import QUANTIZERS, is_codes
from tracer.backends.device.dumps import Dump
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Batch, Jump, Model, Point, Step, Unit
from tracer.metrics.comparing import compare_taps
from tracer.metrics.stats import Sums, joined


class DumpStretches:
    def __init__(self, dump: Dump, is_free: bool, model: Model, points: Mapping[str, Sequence[Point]]) -> None:
        self._dump, self._is_free, self._model, self._points = dump, is_free, model, points
        dumped = [unit for unit in model.units if any(map(dump.has, unit.outputs))]
        absent = {tap for unit in model.units for tap in unit.outputs if not dump.has(tap)}
        # In a teacher-forced dump, a file that is named after a unit had that unit's golden inputs.
        ends = [unit for unit in dumped if is_free or not dump.of_blocks.isdisjoint(unit.outputs)]
        whole = {unit.name for unit in dumped if absent.isdisjoint(unit.outputs)}
        self.units = {
            unit.name: stretch_before(unit, model.units, whole) for unit in ends if not absent.isdisjoint(unit.inputs)
        }
        # By tap, against FP32: the device, the emulation, and whether they are codes.
        self._errors: dict[str, tuple[Sums, Sums, bool]] = {}

    def measure(self, batch: Batch) -> None:
        if not self.units:
            return
        golden: dict[str, np.ndarray] = {}
        if not self._is_free:
            self._model.golden(batch, lambda step: golden.update(self._dumped(step.outputs)))
        exact, got = self._run(batch, lambda step: step.outputs, golden)
        emulated, _ = self._run(batch, lambda step: step.emulate(self._points.get(step.unit.name, ())), golden)
        for tap in got.keys() & emulated.keys():
            if exact[tap].dtype.kind == "f" or is_codes(exact[tap]):  # rounding may rightly flip an index
                device, emulation, _ = self._errors.get(tap, (None, None, False))
                device = joined(device, in_floats(exact[tap], got[tap]))
                emulation = joined(emulation, in_floats(exact[tap], emulated[tap]))
                self._errors[tap] = device, emulation, is_codes(exact[tap])

    def _dumped(self, taps: Arrays) -> dict[str, np.ndarray]:
        return {tap: np.array(values) for tap, values in taps.items() if self._dump.has(tap)}

    def _run(self, batch: Batch, compute: Callable[[Step], Arrays], golden: Arrays) -> tuple[Arrays, Arrays]:
        """What `compute` gives at the end of each stretch, and what the dump has there."""
        results: dict[str, np.ndarray] = {}
        dumped: dict[str, np.ndarray] = {}

        def run(step: Step) -> Arrays:
            own = compute(step)
            try:
                got = self._dump.taps(step)
            except CannotRun:
                return own
            if step.unit.name in self.units:
                results.update(self._dumped(own))
                dumped.update(got)
            return {**own, **{tap: golden.get(tap, values) for tap, values in got.items()}}

        next(self._model.resume(batch, [{unit.name: run for unit in self._model.units}]))
        return results, dumped

    @property
    def checked(self) -> list[str]:
        """The last unit of each stretch that was."""
        return [name for name, units in self.units.items() if not self._errors.keys().isdisjoint(units[-1].outputs)]

    def jumps(self) -> Iterator[Jump]:
        """A unit that feeds several stretches, as a residual sum does, belongs to the first."""
        claimed: set[str] = set()
        suspects: set[str] = set()
        for units in self.units.values():
            own = [unit for unit in units if unit.name not in claimed or unit is units[-1]]
            claimed.update(unit.name for unit in own)
            taps = [tap for tap in units[-1].outputs if tap in self._errors and is_jump(*self._errors[tap], units)]
            if taps and suspects.isdisjoint(unit.name for unit in units):  # or it may only inherit the fault
                suspects.update(unit.name for unit in own)
                names = tuple(unit.name for unit in [u for u in own if u.op not in QUANTIZERS] or own)
                device, emulation, _ = self._errors[taps[0]]
                yield Jump(names, f"the dump's {self._dump.file_of(taps[0])}", device.size, emulation.size)


def in_floats(exact: np.ndarray, got: np.ndarray) -> Sums:
    """Codes are compared by their distance, and not as indices."""
    return compare_taps({"": exact.astype(np.float32)}, {"": got.astype(np.float32)})


def is_jump(device: Sums, emulation: Sums, are_codes: bool, units: Sequence[Unit]) -> bool:
    """The mean error is the steadier, since a few huge activations rule a norm. The norm shows a local fault."""
    if device.is_broken or emulation.is_broken:
        return not emulation.is_broken
    factor = thresholds.REPRODUCED + thresholds.SPARE_SCATTER / math.sqrt(max(device.count, 1))
    quantizers = sum(unit.op == "QuantizeLinear" or unit.op.startswith("QLinear") for unit in units)
    if are_codes:  # each quantizer may round a tie the other way
        return device.max_abs > factor * emulation.max_abs + thresholds.TIE_STEPS * max(
            quantizers, 1
        ) or device.abs_error > factor * emulation.abs_error + thresholds.BIASED_SHARE * max(
            device.count, thresholds.BIASED_VALUES
        )
    noise = thresholds.USUAL_ERROR if quantizers else thresholds.FLOAT_NOISE * math.sqrt(len(units))
    return (
        device.abs_error > factor * emulation.abs_error + noise * math.sqrt(device.power * device.count)
        or device.size > factor**2 * emulation.size + noise
    )
