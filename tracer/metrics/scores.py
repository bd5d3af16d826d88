"""A run's outputs against golden, labels and the user's metric: a few sums for each sample, which merge.

Keeping the samples apart lets any figure be worked out again on a resample, which gives its interval.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracer.core.protocols import Arrays
from tracer.metrics.outputs import as_array
from tracer.metrics.user_metric import Metric, apply_metric

MEASURES = (
    *("rel_l2", "pcc", "cosine", "max_abs", "mean_abs", "agreement", "top5_agreement"),
    *("accuracy", "accuracy_drop", "metric", "metric_drop", "metric_rise"),
)
# "ref" is the golden side. Spreads are sums of squares about the sample's own mean.
_COLUMNS = (
    *("count", "mean_ref", "mean", "spread_ref", "spread", "cospread", "error", "abs_error", "max_abs"),
    *("nan", "inf", "decisions", "agreeing", "in_top5", "labelled", "right_ref", "right"),
)
_SUMS = np.dtype([(name, np.float64) for name in _COLUMNS])


@dataclass(frozen=True)
class OutputScores:
    rows: np.ndarray  # one for each sample; one for a batch, where the output cannot be cut into samples
    is_classes: bool = False  # one row of scores or one class for each sample
    mismatch: str | None = None

    def __add__(self, other: "OutputScores") -> "OutputScores":
        return OutputScores(np.concatenate([self.rows, other.rows]), self.is_classes, self.mismatch or other.mismatch)

    def total(self, column: str) -> float:
        return float(self.rows[column].sum())

    @property
    def nan_count(self) -> int:
        return int(self.total("nan"))

    @property
    def inf_count(self) -> int:
        return int(self.total("inf"))

    @property
    def broken(self) -> str | None:
        """Why this output has no figures."""
        counts = [f"{count} {kind}" for count, kind in ((self.nan_count, "NaN"), (self.inf_count, "infinite")) if count]
        return self.mismatch or (f"{' and '.join(counts)} values" if counts else None)


@dataclass(frozen=True)
class RowScores:
    """Add them up batch by batch, starting from `Scores()`."""

    samples: tuple[int, ...] = ()
    outputs: Mapping[str, OutputScores] = field(default_factory=dict)
    metrics: tuple[tuple[float, float], ...] = ()  # the user's metric on each sample: of FP32, and of this run
    failure: str | None = None  # the run did not reach its outputs

    def __add__(self, other: "RowScores") -> "RowScores":
        both = {name: ours + other.outputs[name] for name, ours in self.outputs.items() if name in other.outputs}
        outputs = {**self.outputs, **other.outputs, **both}
        return RowScores(
            self.samples + other.samples, outputs, self.metrics + other.metrics, self.failure or other.failure
        )

    def having(self, measure: str, preferred: bool = True) -> list[str]:
        """The outputs for which a measure means something.

        With `preferred`, class scores put hidden states and maps out of the count of decisions, and only the first
        output that fits the labels has an accuracy.
        """
        if measure in ("pcc", "cosine"):
            return [name for name, output in self.outputs.items() if _is_defined(measure, output)]
        column = "labelled" if "accuracy" in measure else "decisions" if "agreement" in measure else None
        names = [name for name, output in self.outputs.items() if column is None or output.total(column) > 0]
        if not preferred or column is None:
            return names
        names = [name for name in names if self.outputs[name].is_classes] or names
        return names[:1] if column == "labelled" else names

    def count(self, output: str | None) -> int:
        """The independent rows behind a figure."""
        return len(self.metrics if output is None else self.outputs[output].rows)

    def figure(self, measure: str, output: str | None, picks: np.ndarray | slice = slice(None)) -> float:
        """One of MEASURES, `golden_accuracy` or `golden_metric`, over the rows picked. NaN where there is none."""
        if "metric" in measure:
            if not self.metrics:
                return math.nan
            golden, got = map(float, np.array(self.metrics)[picks].mean(0))
            return {"metric": got, "golden_metric": golden, "metric_drop": golden - got}.get(measure, got - golden)
        scores = self.outputs.get(output or "")
        if scores is None or self.failure or scores.broken:
            return math.nan
        with np.errstate(all="ignore"):
            return float(_figure(measure, scores.rows[picks]))


def _is_defined(measure: str, output: OutputScores) -> bool:
    rows = output.rows[output.rows["count"] > 0]
    if measure == "cosine":
        return bool(rows["spread_ref"].any() or rows["mean_ref"].any())
    return bool(rows["spread_ref"].any() or len(set(rows["mean_ref"])) > 1)


def _figure(measure: str, rows: np.ndarray) -> float:
    count = rows["count"]
    shares = {
        "agreement": (rows["agreeing"], "decisions"),
        "top5_agreement": (rows["in_top5"], "decisions"),
        "accuracy": (rows["right"], "labelled"),
        "golden_accuracy": (rows["right_ref"], "labelled"),
        "accuracy_drop": (rows["right_ref"] - rows["right"], "labelled"),
    }
    if measure in shares:
        return shares[measure][0].sum() / rows[shares[measure][1]].sum()
    if measure == "max_abs":
        return rows["max_abs"].max(initial=0)
    if measure == "mean_abs":
        return rows["abs_error"].sum() / max(count.sum(), 1)
    reference, got = rows["mean_ref"], rows["mean"]
    if measure == "pcc":
        reference, got = reference - count @ reference / count.sum(), got - count @ got / count.sum()
    power = rows["spread_ref"].sum() + count @ reference**2
    if measure == "rel_l2":
        return np.sqrt(rows["error"].sum() / power) if rows["error"].any() else 0.0
    product = rows["cospread"].sum() + count @ (reference * got)
    return np.clip(product / np.sqrt(power) / np.sqrt(rows["spread"].sum() + count @ got**2), -1, 1)


@dataclass(frozen=True)
class Scorer:
    """`labels` has a row for each sample of the data."""

    labels: np.ndarray | None = None
    metric: Metric | None = None

    def score(self, samples: tuple[int, ...], golden: Arrays, got: Arrays) -> RowScores:
        labels = None if self.labels is None else self.labels[list(samples)]
        outputs = {
            name: _score_output(expected, as_array(got.get(name)), len(samples), labels)
            for name, value in golden.items()
            if (expected := as_array(value)) is not None
        }
        if self.metric is None:
            return RowScores(samples, outputs)
        is_broken = any(output.nan_count or output.inf_count for output in outputs.values())
        return RowScores(
            samples, outputs, apply_metric(self.metric, samples, golden, None if is_broken else got, labels)
        )


def _score_output(expected: np.ndarray, got: np.ndarray | None, count: int, labels: np.ndarray | None) -> OutputScores:
    rows = np.zeros(count if expected.shape[:1] == (count,) else 1, _SUMS)
    if got is None or got.shape != expected.shape:
        return OutputScores(rows, mismatch="missing" if got is None else f"shape {got.shape}, not {expected.shape}")
    if not expected.size:
        return OutputScores(rows)
    for row, reference, values in zip(rows, expected.reshape(len(rows), -1), got.reshape(len(rows), -1), strict=True):
        _compare(row, reference.astype(np.float64), values.astype(np.float64))
    if expected.dtype.kind in "iub":
        wanted, chosen, classes, in_top5 = expected, got, math.inf, expected == got
    else:
        axis = 1 if expected.ndim >= 4 and expected.shape[1] > 1 else -1
        if expected.ndim == 0 or expected.shape[axis] < 2 or expected.shape == (len(rows),):
            return OutputScores(rows)
        wanted, chosen, classes = expected.argmax(axis), got.argmax(axis), expected.shape[axis]
        # A tie counts against the run, or a constant output would hold every class in its top five.
        level = np.take_along_axis(got, np.expand_dims(wanted, axis), axis)
        in_top5 = ((got >= level).sum(axis) <= 5) | (wanted == chosen)
    wanted, chosen, in_top5 = (np.reshape(array, (len(rows), -1)) for array in (wanted, chosen, in_top5))
    rows["decisions"], rows["agreeing"], rows["in_top5"] = wanted.shape[1], (wanted == chosen).sum(1), in_top5.sum(1)
    if labels is not None and labels.shape == expected.shape and expected.dtype.kind == "f" and expected.ndim == 2:
        labels = labels.argmax(1)  # one-hot
    if labels is not None and labels.dtype.kind in "iu" and labels.size == wanted.size:
        truth = labels.reshape(wanted.shape)
        if truth.max() < classes:
            known = truth >= 0 if expected.dtype.kind == "f" else np.ones(truth.shape, bool)  # -100 marks padding
            rows["labelled"], rows["right_ref"] = known.sum(1), (wanted == truth).sum(1)
            rows["right"] = (chosen == truth).sum(1)
        else:
            rows["labelled"] = math.nan  # a label past the last class: these labels are not for this output
    return OutputScores(rows, wanted.size == count)


def _compare(row: Any, reference: np.ndarray, values: np.ndarray) -> None:
    finite = np.isfinite(reference) & np.isfinite(values)
    if not finite.all():
        # An infinity that FP32 has too, as in masked logits, is no fault.
        differs = ~finite & (reference != values) & ~(np.isnan(reference) & np.isnan(values))
        row["nan"] = np.isnan(values[differs]).sum()
        row["inf"] = differs.sum() - row["nan"]
        reference, values = reference[finite], values[finite]
    if not reference.size:
        return
    difference = np.abs(values - reference)
    row["count"], row["mean_ref"], row["mean"] = reference.size, reference.mean(), values.mean()
    row["error"], row["abs_error"], row["max_abs"] = difference @ difference, difference.sum(), difference.max()
    reference, values = reference - row["mean_ref"], values - row["mean"]
    row["spread_ref"], row["spread"], row["cospread"] = reference @ reference, values @ values, reference @ values
