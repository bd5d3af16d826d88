"""Faults that have not struck on this data and this machine, but are near."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from emulators.floats import FP16, FloatRounder
from reports.text import abridged
from tracer.analysis import thresholds
from tracer.analysis.measure import Measurement
from tracer.analysis.trials import TrialRunner
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.metrics.comparing import as_arrays, compare_taps


def risks(runner: TrialRunner, measurement: Measurement) -> list[str]:
    elsewhere = defaultdict(list)
    for name, tally in measurement.units.items():
        if tally.facts.risk:
            elsewhere[tally.facts.risk].append(name)
    found = [f"{some_of(names)}: {risk}" for risk, names in elsewhere.items()]
    return found + _near_overflow(runner.case, measurement) + _batch_dependence(runner)


def some_of(names: Sequence[str]) -> str:
    return abridged(names, 1, "unit")


def _near_overflow(case: Case, measurement: Measurement) -> list[str]:
    near = {}
    for name, tally in measurement.units.items():
        # A constant at the limit itself is a mask that a converter clamped.
        if tally.golden and thresholds.NEAR_OVERFLOW * FP16.largest < tally.golden.extremes.peak < FP16.largest:
            points = case.setup.points.get(name, ())
            if any(point.role == "output" and point.owned and point.rounder == FloatRounder(FP16) for point in points):
                near[name] = tally.golden.extremes
    if not near:
        return []
    names = sorted(near, key=lambda name: -near[name].peak)
    worst, limit = near[names[0]], FP16.largest
    where = "" if worst.sample is None else f" in sample {case.data.position(worst.sample)}"
    return [
        f"{some_of(names)}: values reach {worst.peak:,.0f}{where}, within a factor of two of fp16's {limit:,.0f}. "
        "Slightly larger inputs will overflow."
    ]


def _batch_dependence(runner: TrialRunner) -> list[str]:
    setup = runner.case.setup
    batch = runner.batches(range(len(runner.case.data)))[0]
    if (
        not setup.depends_on_batch
        or setup.target is None
        or not setup.target.runs_whole
        or len(runner.case.data.split(batch, 1)) < 2
    ):
        return []
    ((shift, sample),) = runner.workers.map("Batch dependence", _shift_when_alone, [batch])
    if not thresholds.BATCH_SHIFT < shift < np.inf:
        return []
    encodings = (point.rounder.encoding for points in setup.points.values() for point in points)
    shared = (
        "the choice of columns that stay in float" if any(one.joins_rows for one in encodings) else "its dynamic scales"
    )
    return [
        f"A sample's result depends on its batch, which shares {shared}: "
        f"sample {runner.case.data.position(sample)} moves by rel-L2 "
        f"{shift:.2g} between a batch of {len(batch)} and running alone. Trace at the batch size that you deploy."
    ]


def _shift_when_alone(case: Case, samples: tuple[int, ...]) -> tuple[float, int]:
    """The largest among a few samples. A loud one sets the scale and is not moved, so the quietest are tried."""
    assert case.setup.target is not None
    run, batch = case.setup.target.run_end_to_end, case.data.load(samples)
    floats = [v for v in batch.feed.values() if v.dtype.kind == "f" and v.shape[:1] == (len(samples),) and v.size]
    loudness = sum((np.abs(v).reshape(len(samples), -1).max(1) for v in floats), np.zeros(len(samples)))
    try:
        together = {name: v for name, v in as_arrays(run(batch)).items() if v.shape[:1] == (len(samples),)}
        return max(
            (
                compare_taps(
                    run(case.data.load((samples[at],))), {name: v[at : at + 1] for name, v in together.items()}
                ).size,
                samples[at],
            )
            for at in np.argsort(loudness, kind="stable")[:2]
        )
    except CannotRun:
        return 0.0, samples[0]
