"""The answer is the peak of each heatmap. The smooth loss is the Hellinger distance between sharpened heatmaps."""

import math

import numpy as np

from reports.records.examples import Answer, Marking
from tracer.core.protocols import Arrays
from tracer.core.tasks import Task
from tracer.metrics.distributions import probabilities
from tracer.metrics.limits import Limit, on_answers
from tracer.metrics.probing import ProbedOutput
from tracer.metrics.tasks.reading import Clue, GoldenOutput, Likelihood, Reading, Settings
from tracer.metrics.views import Answers, ViewedSample, listed

_PEAKS, _PEAKS_FLOOR = 0.95, 0.85
_PEAK_ERROR = 0.15  # the smooth loss at which about that share of peaks stays
_NEAR, _NEXT_PIXEL = (
    0.025,
    1.5,
)  # a peak may move by this share of the map's diagonal, and at least to a pixel beside it
_VISIBLE = 0.3  # of the height of the highest peaks
_SHARPNESS = 12  # a value at half the peak then has 0.2% of its weight
_NAMES, _SMALLEST_SIDE = "heat|keypoint|kpt|pose|landmark|joint", 8
_LEVEL = 0.002  # of a peak's height; FP32 itself has no preference among places that differ by less
_PROMINENT = 3.5  # standard deviations; the peak of a heatmap has 5 to 20


class Keypoints(Reading):
    main = "peaks_kept"
    defaults = {"threshold": None, "radius": None}  # noqa: RUF012

    def __init__(self, golden: GoldenOutput, task: Task) -> None:
        super().__init__(golden, task)
        maps = _maps(golden.values, task.axis)
        self.places, self._heights = peaks_of(maps)
        self._radius = task.settings.get("radius", max(_NEAR * math.hypot(*maps.shape[2:]), _NEXT_PIXEL))
        self.visible = self._heights >= task.settings["threshold"]
        self._sharp = self._sharpened(maps)

    @classmethod
    def clue(cls, output: ProbedOutput) -> Clue | None:
        if output.rank != 4 or not output.is_regular or output.sums_to_one(output.channel_axis):
            return None
        maps = _maps(output.values[0], output.channel_axis)
        if min(maps.shape[2:]) < _SMALLEST_SIDE:
            return None
        if output.is_named(_NAMES):
            return Clue(Likelihood.LIKELY, "it is named like heatmaps")
        flat = maps.reshape(-1, maps.shape[2] * maps.shape[3])
        flat = flat - np.median(flat, 1, keepdims=True)
        heights = flat.max(1)
        # A real peak is a smooth hill on a flat ground, so a pixel beside it is high too.
        rows, columns = peaks_of(maps)[0].reshape(-1, 2).T
        beside = rows * maps.shape[3] + np.where(columns > 0, columns - 1, 1)
        is_hill = flat[np.arange(len(flat)), beside] > heights / 3
        is_hill &= np.sum(flat >= (1 - _LEVEL) * heights[:, None], 1) <= 4  # a mask has a plateau instead
        is_peak = is_hill & (heights > _PROMINENT * flat.std(1)) & (-flat.min(1) < heights / 4)
        if np.mean(is_peak) < 0.6 or output.is_named("mask|seg|logit"):
            return None
        return Clue(Likelihood.LIKELY if len(flat) > 1 else Likelihood.POSSIBLE, "each of its maps has one smooth peak")

    @classmethod
    def fit(cls, output: ProbedOutput, settings: Settings) -> Task | None:
        if output.rank not in (3, 4) or not output.is_float or not output.values[0].size:
            return None
        maps = [_maps(value, output.channel_axis) for value in output.values]
        ground = float(np.median(maps[0]))
        height = float(np.quantile(np.concatenate([peaks_of(one)[1].ravel() for one in maps]), 0.9)) - ground
        given = {name: value for name, value in settings.items() if name in cls.defaults and value is not None}
        return Task(
            "keypoints",
            measure="peak_error",
            limit=_PEAK_ERROR,
            axis=output.channel_axis,
            spreads=(height if height > 0 else 1.0,),
            settings={"threshold": ground + _VISIBLE * height} | given,
        )

    @classmethod
    def limits(cls, task: Task, tolerance: float) -> list[Limit]:
        return [on_answers("peaks_kept", _PEAKS, _PEAKS_FLOOR, tolerance)]

    def _sharpened(self, maps: np.ndarray) -> np.ndarray:
        flat = maps.reshape(*maps.shape[:2], -1)
        return np.sqrt(probabilities(flat * np.float32(_SHARPNESS / self.task.spreads[0])))

    def _has_moved(self, places: np.ndarray) -> np.ndarray:
        maps = _maps(self.golden.values, self.task.axis)
        there = maps[(*np.indices(maps.shape[:2]), places[..., 0], places[..., 1])]
        is_level = there >= self._heights - _LEVEL * self.task.spreads[0]
        return (np.linalg.norm(places - self.places, axis=-1) > self._radius) & ~is_level

    def compare(self, got: np.ndarray, outputs: Arrays, rows: np.ndarray) -> None:
        maps, fold = _maps(got, self.task.axis), self.golden.fold
        places, heights = peaks_of(maps)
        # A peak that only just crosses the threshold is a tie.
        threshold, tie = self.task.settings["threshold"], 0.1 * self.task.spreads[0]
        has_moved = self._has_moved(places)
        is_lost = self.visible & (has_moved | (heights < threshold - tie))
        is_new = (heights >= threshold) & (self._heights < threshold - tie)
        rows["answers"], rows["changed"] = fold(self.visible | is_new), fold(is_lost | is_new)
        distances = np.sum(np.square(self._sharpened(maps) - self._sharp), -1) / 2
        rows["loss"], rows["weight"] = fold(distances * (self.visible | is_new)), np.maximum(rows["answers"], 1)

    def view(self, sample: ViewedSample) -> Answers:
        maps, at = _maps(sample.got, self.task.axis), sample.at
        places, heights = (side[at] for side in peaks_of(maps))
        seen = heights >= self.task.settings["threshold"]
        changed = self._has_moved(peaks_of(maps)[0])[at] | (seen != self.visible[at])

        def points(found: np.ndarray, is_visible: np.ndarray) -> Answer:
            shown, shares = np.flatnonzero(is_visible), ((found + 0.5) / maps.shape[2:]).tolist()
            return Answer(
                words=listed((f"point {one} at {found[one, 1]}, {found[one, 0]}", changed[one]) for one in shown),
                markings=tuple(
                    Marking(
                        left=shares[one][1],
                        top=shares[one][0],
                        right=shares[one][1],
                        bottom=shares[one][0],
                        label=str(one),
                        is_changed=bool(changed[one]),
                    )
                    for one in shown
                ),
            )

        return points(self.places[at], self.visible[at]), points(places, seen)


def _maps(values: np.ndarray, axis: int) -> np.ndarray:
    """Returns them as [images, keypoints, height, width]."""
    return values[:, None] if values.ndim == 3 else np.moveaxis(values, axis, 1)


def peaks_of(maps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row and column of each map's peak, and its height."""
    flat = maps.reshape(*maps.shape[:2], -1)
    return np.stack(np.unravel_index(flat.argmax(-1), maps.shape[2:]), -1), flat.max(-1)
