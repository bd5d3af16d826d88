"""Experiments: switch some of the roundings on, leave the rest in FP32, and see what reaches the outputs."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Literal, TypeVar

import numpy as np

from emulators.affine import Affine, DynamicAffine
from emulators.floats import FloatRounder
from emulators.rounder import Encoding, Grid, Rounder
from tracer.analysis import thresholds
from tracer.core.case import Case
from tracer.core.errors import CannotRun, unusable_data
from tracer.core.long_logits import LongLogits, whole
from tracer.core.protocols import Arrays, Point, Setup, Step
from tracer.execution.workers import Workers
from tracer.metrics.outputs import GoldenOutputs, Scorer
from tracer.metrics.scores import Scores

Key = TypeVar("Key", bound=Hashable)
Region = Literal["out_of_range", "subnormal", "coarse_groups"]

_WAITING_BYTES = 32 * 2**20
_RECENT_BATCHES, _RECENT_BYTES = 16, 160 * 2**20
_FEWEST_TO_HALVE = 2


@dataclass(frozen=True)
class Perturbation:
    """What is switched on in one unit."""

    unit: str
    points: tuple[int, ...] = ()  # positions among the unit's points
    mismatch: bool = False  # what the target adds to the emulation
    region: Region | None = None  # round only the values that lie there
    range: tuple[float, float] | None = None  # for static integers, in place of the calibrated one


Trial = tuple[Perturbation, ...]
SharedScores = dict[tuple[Trial, tuple[int, ...]], Scores]  # by trial and samples


def in_region(region: Region, values: np.ndarray, grid: Grid) -> np.ndarray:
    if region == "out_of_range":
        return np.isfinite(values) & ((values > grid.high + grid.step / 2) | (values < grid.low - grid.step / 2))
    if region == "coarse_groups":
        return np.broadcast_to(grid.step > thresholds.COARSE_GROUP * np.median(grid.step), values.shape)
    return (values != 0) & (np.abs(values) < (0.0 if grid.smallest_normal is None else grid.smallest_normal))


def splits_into_rows(rounder: Rounder, values: np.ndarray) -> bool:
    """Whether this is a large matrix, any rows of which can be given their grid without the others."""
    has_row_groups = isinstance(rounder, DynamicAffine) and rounder.axis in ((-1, 1) if rounder.block_size else (0, -2))
    is_large = values.ndim == 2 and values.size > thresholds.LOOKED_AT_VALUES
    return is_large and (has_row_groups or isinstance(rounder, FloatRounder))


@dataclass(frozen=True)
class _Within:
    """A rounder that leaves the values outside a region as they are."""

    rounder: Rounder
    region: Region

    @property
    def label(self) -> str:
        return self.rounder.label

    @property
    def encoding(self) -> Encoding:
        return self.rounder.encoding

    @property
    def significant_bits(self) -> int:
        return self.rounder.significant_bits

    def grid(self, x: np.ndarray) -> Grid:
        return self.rounder.grid(x)

    def round(self, x: np.ndarray) -> np.ndarray:
        return self.mix(x, self.rounder.round(x))

    def mix(self, exact: np.ndarray, rounded: np.ndarray) -> np.ndarray:
        if splits_into_rows(self.rounder, exact):
            count = math.ceil(exact.size / thresholds.LOOKED_AT_VALUES)
            parts = [in_region(self.region, rows, self.grid(rows)) for rows in np.array_split(exact, count)]
            return np.where(np.concatenate(parts), rounded, exact)
        return np.where(in_region(self.region, exact, self.grid(exact)), rounded, exact)


def _restricted(step: Step, point: Point, region: Region) -> Point:
    within = _Within(point.rounder, region)
    if point.is_constant:
        return replace(point, stored=lambda: within.mix(step.exact(point), step.rounded(point)))
    return replace(point, rounder=within)


def with_range(point: Point, ends: tuple[float, float]) -> Point:
    assert isinstance(point.rounder, Affine)
    return replace(point, rounder=DynamicAffine(point.rounder.format).fit(np.array(ends, np.float32)))


def whole_trial(points: Mapping[str, Sequence[Point]], left_out: Collection[tuple[str, Point]] = ()) -> Trial:
    """Returns the trial that has all roundings on, but for those `left_out`, which are given with their units.

    An input that its writer has just put on a fixed grid of integers is not put on that grid again.
    """
    kept = {unit: [(at, p) for at, p in enumerate(own) if (unit, p) not in left_out] for unit, own in points.items()}
    written = {point.tensor: point.rounder for own in kept.values() for _, point in own if point.role == "output"}
    trial = []
    for unit, own in kept.items():
        firsts = {point.tensor: point for _, point in reversed(own) if point.role == "input"}.values()
        idle = [
            point
            for point in firsts
            if not point.owned and isinstance(point.rounder, Affine) and written.get(point.tensor) is point.rounder
        ]
        if positions := tuple(at for at, point in own if point not in idle):
            trial.append(Perturbation(unit, positions))
    return tuple(trial)


def emulate_fully(setup: Setup, step: Step) -> Arrays:
    return step.emulate(setup.points.get(step.unit.name, ()))


def perturb(setup: Setup, perturbation: Perturbation, step: Step) -> Arrays:
    points = setup.points.get(perturbation.unit)
    chosen = [points[position] for position in perturbation.points] if points else []
    if perturbation.region:
        chosen = [_restricted(step, point, perturbation.region) for point in chosen]
    if perturbation.range:
        chosen = [with_range(point, perturbation.range) for point in chosen]
    if not perturbation.mismatch or setup.target is None:
        return step.emulate(chosen)
    try:
        real = setup.target.run_unit(step)
    except CannotRun:
        return step.emulate(chosen)
    if points is None or len(chosen) == len(points):
        return real
    outputs, emulated = dict(step.emulate(chosen)), step.emulate(points)
    for name, value in zip(real, map(whole, real.values()), strict=True):
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.shape == emulated[name].shape:
            with np.errstate(all="ignore"):
                added = np.subtract(value, emulated[name], out=np.zeros_like(value), where=value != emulated[name])
                outputs[name] = np.asarray(outputs[name] + added)
        else:
            outputs[name] = value
    return outputs


def _run_batch(case: Case, job: tuple[tuple[int, ...], Sequence[Trial], bool]) -> list[Scores]:
    samples, trials, is_alone = job
    changes = [
        {perturbation.unit: partial(perturb, case.setup, perturbation) for perturbation in trial} for trial in trials
    ]
    batch = case.data.load(samples)
    if (known := case.recent_golden.get(samples)) is not None:
        judge = GoldenOutputs(known, batch, Scorer(case.tasks, with_rivals=False))
        return [judge.judge(result) for result in case.model.resume(batch, changes)]
    # Golden comes last, where it is only the end of the shared prefix. Results that are too large to wait for it
    # get a golden run of their own.
    results = case.model.resume(batch, [*changes, {}])
    waiting: list[Arrays | CannotRun] = []
    room = _WAITING_BYTES
    while room > 0 and len(waiting) < len(changes):
        waiting.append(result := next(results))
        room -= 0 if isinstance(result, CannotRun) else _bytes_of(result)
    golden = next(results if len(waiting) == len(changes) else case.model.resume(batch, [{}]))
    if isinstance(golden, CannotRun):
        raise unusable_data(map(case.data.position, samples), golden)
    # Golden's last bits depend on where its run was cut, so jobs that share a batch must not race to keep theirs.
    if is_alone and (size := _bytes_of(golden)) <= _RECENT_BYTES:
        if len(case.recent_golden) >= _RECENT_BATCHES or size * (len(case.recent_golden) + 1) > _RECENT_BYTES:
            case.recent_golden.clear()
        case.recent_golden[samples] = golden
    judge = GoldenOutputs(golden, batch, Scorer(case.tasks, with_rivals=False))
    return [judge.judge(result) for result in islice(chain(waiting, results), len(changes))]


def _bytes_of(outputs: Arrays) -> int:
    return sum(value.nbytes for value in outputs.values() if isinstance(value, np.ndarray | LongLogits))


class TrialRunner:
    """Runs trials on the workers."""

    def __init__(self, case: Case, workers: Workers, batch_size: int, shared: SharedScores | None = None) -> None:
        """Runners with the same rounding points may have `shared` the trials in which no target has a part."""
        self.case, self.workers, self.batch_size, self._shared = case, workers, batch_size, shared
        self.positions = {unit.name: position for position, unit in enumerate(case.model.units)}

    def batches(self, samples: Iterable[int]) -> list[tuple[int, ...]]:
        """A part of the data makes an even number of like batches, so that a second core has as much work."""
        picked, size = list(samples), self.batch_size
        if self.case.model.thread_safe and _FEWEST_TO_HALVE <= len(picked) < len(self.case.data):
            size = math.ceil(len(picked) / (2 * math.ceil(len(picked) / (2 * size))))
        return self.case.data.split(picked, size)

    def deal(self, keys: Sequence[Key], samples: Sequence[int]) -> list[tuple[tuple[int, ...], Sequence[Key]]]:
        """Each batch with all keys. Where too few batches would leave workers idle, the keys are dealt out too."""
        batches, workers = self.batches(samples), self.workers.count
        hands = min(len(keys), workers // math.gcd(workers, len(batches)) if len(batches) < 3 * workers else 1)
        return [(batch, keys[first::hands]) for batch in batches for first in range(hands)]

    def run(self, stage: str, trials: Mapping[Key, Trial], samples: Sequence[int]) -> dict[Key, Scores]:
        if self._shared is None:
            return self._run(stage, trials, samples)
        shared, chosen = self._shared, tuple(samples)
        old = {key: shared[trial, chosen] for key, trial in trials.items() if (trial, chosen) in shared}
        new = self._run(stage, {key: trial for key, trial in trials.items() if key not in old}, samples)
        for key, scores in new.items():
            if not any(perturbation.mismatch for perturbation in trials[key]):
                shared[trials[key], chosen] = scores
        return old | new

    def _run(self, stage: str, trials: Mapping[Key, Trial], samples: Sequence[int]) -> dict[Key, Scores]:
        if not trials or not samples:
            return {}
        keys = sorted(trials, key=lambda key: min(self.positions[perturbation.unit] for perturbation in trials[key]))
        dealt = self.deal(keys, samples)
        jobs = [(batch, [trials[key] for key in hand], len(hand) == len(keys)) for batch, hand in dealt]
        scored = dict.fromkeys(keys, Scores())
        for results, (_, hand) in zip(self.workers.map(stage, _run_batch, jobs), dealt, strict=True):
            for key, scores in zip(hand, results, strict=True):
                scored[key] += scores
        return scored
