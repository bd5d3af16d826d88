"""Faults that have not struck on this data and this machine, but are near."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from emulators.floats import FP16, FloatRounder
from reports.text import count
from tracer.analysis import thresholds
from tracer.analysis.measure import Measurement
from tracer.analysis.trials import TrialRunner
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.metrics.comparing import compare_taps


def risks(runner: TrialRunner, measurement: Measurement) -> list[str]:
    elsewhere = defaultdict(list)
    for name, tally in measurement.units.items():
        if tally.facts.risk:
            elsewhere[tally.facts.risk].append(name)
    found = [f"{some_of(names)}: {risk}" for risk, names in elsewhere.items()]
    return found + _near_overflow(runner.case, measurement) + _batch_dependence(runner)


def some_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {count(len(names) - 1, 'more unit')}"


def _near_overflow(case: Case, measurement: Measurement) -> list[str]:
    near = {}
    for name, tally in measurement.units.items():
        for point in case.setup.points.get(name, ()):
            if point.role == "output" and point.owned and tally.golden and point.rounder == FloatRounder(FP16):
                peak = max(-tally.golden.low, tally.golden.high)
                # A constant at the limit itself is a mask that a converter clamped.
                if thresholds.NEAR_OVERFLOW * FP16.largest < peak < FP16.largest:
                    near[name] = peak
    if not near:
        return []
    names = sorted(near, key=lambda name: -near[name])
    peak, limit = near[names[0]], FP16.largest
    return [
        f"{some_of(names)}: values reach {peak:,.0f}, within a factor of two of fp16's {limit:,.0f}. "
        "Slightly larger inputs will overflow."
    ]


def _batch_dependence(runner: TrialRunner) -> list[str]:
    setup = runner.case.setup
    points = (point for points in setup.points.values() for point in points)
    is_dynamic = any(point.role == "input" and point.rounder.encoding.scaling == "dynamic" for point in points)
    batch = runner.batches(range(len(runner.case.data)))[0]
    if (
        not is_dynamic
        or setup.target is None
        or not setup.target.runs_whole
        or len(runner.case.data.split(batch, 1)) < 2
    ):
        return []
    (shift,) = runner.workers.map("Batch dependence", _shift_when_alone, [batch])
    if not thresholds.BATCH_SHIFT < shift < np.inf:
        return []
    return [
        f"A sample's result depends on its batch, which shares its dynamic scales: sample {batch[0]} moves by rel-L2 "
        f"{shift:.2g} between a batch of {len(batch)} and running alone. Trace at the batch size that you deploy."
    ]


def _shift_when_alone(case: Case, samples: tuple[int, ...]) -> float:
    assert case.setup.target is not None
    try:
        together, alone = (case.setup.target.run_end_to_end(case.data.load(group)) for group in (samples, samples[:1]))
    except CannotRun:
        return 0.0
    first_rows = {
        name: value[:1]
        for name, value in together.items()
        if isinstance(value, np.ndarray) and value.shape[:1] == (len(samples),)
    }
    return compare_taps(first_rows, alone).size
