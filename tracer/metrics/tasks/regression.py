"""The answer is a value in each column, and its error counts against that column's own spread over the data."""

import math

import numpy as np

from tracer.core.protocols import Arrays
from tracer.core.tasks import Task
from tracer.metrics.limits import Limit, on_error
from tracer.metrics.losses import Losses, one_less
from tracer.metrics.probing import SCORE_NAMES, ProbedOutput
from tracer.metrics.tasks.reading import Clue, GoldenOutput, Likelihood, Reading, Settings

SPREAD_ERROR = 0.1  # an R2 of 0.99 against FP32, which few models reach against the truth
_MOST_GUESSED_COLUMNS = 64  # unless they have an offset, which would hide their error from rel-L2
_FEWEST_TO_STAND_OUT = 5  # columns; among fewer, one often stands out by chance
_CONSTANT = 1e-5  # a column whose spread is under this share of its size is held to its size instead
_MIRRORED = -0.9  # the correlation of the two scores of a binary classifier is under this


class Regression(Reading):
    measures = ("r2",)

    def __init__(self, golden: GoldenOutput, task: Task) -> None:
        super().__init__(golden, task)
        self._values = self._columns(golden.values)
        self._kept = self._columns(np.broadcast_to(True if golden.kept is None else golden.kept, golden.values.shape))
        self._kept *= np.isfinite(self._values)
        self._values = np.where(self._kept, self._values, 0)
        width = self._values.shape[2]
        moments = [(name, np.float64, (width,)) for name in ("count", "mean", "spread", "error")]
        self._details = np.zeros(len(golden.samples), moments)
        self._details["count"] = counts = self._kept.sum(1)
        self._details["mean"] = means = self._values.sum(1) / np.maximum(counts, 1)
        self._details["spread"] = np.sum(self._kept * (self._values - means[:, None]) ** 2, 1)

    @classmethod
    def clue(cls, output: ProbedOutput) -> Clue | None:
        if not output.is_regular or not 1 <= output.rank <= 3 or output.head not in ("linear", "other"):
            return None
        width = output.shape[-1] if output.rank > 1 else 1
        if output.token_axis is not None or (width > _MOST_GUESSED_COLUMNS and not output.has_offsets):
            return None
        is_classifier = width >= _FEWEST_TO_STAND_OUT and output.one_stands_out
        if width > 1 and (output.is_probabilities or is_classifier or _is_binary_classifier(output)):
            return None
        # Unless it passes for class scores, the reading as a tensor covers it.
        is_plausible = output.rank <= 2 and (output.is_named(SCORE_NAMES) or (width > 1 and output.one_stands_out))
        likelihood = Likelihood.PLAUSIBLE if is_plausible else Likelihood.POSSIBLE
        return Clue(
            likelihood, "it has few columns, or columns with an offset", {"has_one_scale": output.is_named(SCORE_NAMES)}
        )

    @classmethod
    def fit(cls, output: ProbedOutput, settings: Settings) -> Task | None:
        if not output.is_float or not output.values[0].size:
            return None
        axis = output.channel_axis if output.rank > 3 else -1
        is_one_column = output.rank < 2 or any(value.shape[axis] != output.shape[axis] for value in output.values)
        return Task(
            "regression",
            measure="spread_error",
            limit=SPREAD_ERROR,
            axis=axis,
            settings=settings,
            spreads=spreads_of(output, None if is_one_column or output.token_axis == output.rank - 1 else axis),
        )

    @classmethod
    def limits(cls, task: Task, tolerance: float) -> list[Limit]:
        return [on_error("r2", SPREAD_ERROR**2, tolerance, power=2)]

    def _columns(self, values: np.ndarray) -> np.ndarray:
        """Returns the values as [rows, positions, columns]."""
        width = len(self.task.spreads)
        is_table = width > 1 and values.ndim > 1 and values.shape[self.task.axis] == width
        moved = np.moveaxis(values, self.task.axis, -1) if is_table else np.repeat(values[..., None], width, -1)
        return moved.reshape(len(self.golden.samples), -1, width).astype(np.float64)

    def compare(self, got: np.ndarray, outputs: Arrays, rows: np.ndarray) -> np.ndarray:
        details = self._details.copy()
        details["error"] = np.sum(np.where(self._kept, self._columns(got) - self._values, 0) ** 2, 1)
        rows["loss"] = np.max(details["error"] / np.square(self.task.spreads), 1)
        rows["weight"] = details["count"].max(1)
        return details

    @classmethod
    def losses(cls, task: Task, measure: str, rows: np.ndarray, details: np.ndarray | None) -> Losses | None:
        """R2 is that of the worst column."""
        if measure != "r2" or details is None or len(details) != len(rows):
            return None
        counts = details["count"]
        totals = np.maximum(counts.sum(0), 1)
        means = np.sum(counts * details["mean"], 0) / totals
        variances = np.sum(details["spread"] + counts * (details["mean"] - means) ** 2, 0) / totals
        if not (varies := variances > (_CONSTANT * means) ** 2).any():
            return None
        variances = np.where(varies, variances, np.where(means != 0, means**2, variances.max()))
        if task.settings.get("has_one_scale"):  # as scores have, of which one may hardly vary
            variances = np.maximum(variances, np.median(variances))
        worst = int(np.argmax(details["error"].sum(0) / (totals * variances)))
        return Losses(details["error"][:, worst] / variances[worst], counts[:, worst], one_less)


def spreads_of(output: ProbedOutput, axis: int | None) -> tuple[float, ...]:
    """Returns each column's standard deviation, or its size where the first samples show none."""
    table = np.concatenate([value.reshape(-1, 1) for value in output.values]) if axis is None else output.table(axis)
    table = np.nan_to_num(table.astype(np.float64), posinf=0, neginf=0)
    spreads, sizes = table.std(0), np.abs(table.mean(0))
    spreads = np.where(spreads > _CONSTANT * sizes, spreads, sizes)
    return tuple(np.where(spreads > 0, spreads, spreads.max() or 1).tolist())


def _is_binary_classifier(output: ProbedOutput) -> bool:
    if output.shape[-1] != 2 or not output.is_decisive or len(table := output.table()) < 3:
        return False
    first, second = (table - table.mean(0)).T
    return bool(first @ second < _MIRRORED * math.sqrt((first @ first) * (second @ second)))
