"""A run's outputs against golden, labels and the user's metric: a few sums for each sample, which merge.

Keeping the samples apart lets any metric be worked out again on a resample, which gives its interval.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np

from reports.records.measures import Missing
from reports.records.trace import OutputReport
from tracer.core.errors import InputError
from tracer.metrics.channels import Channels
from tracer.metrics.decisions import DECISIONS
from tracer.metrics.stats import MOMENTS, Rows, Sums, joined, largest_of, powers_of

MEASURES = (
    *("rel_l2", "pcc", "cosine", "max_abs", "mean_abs", "agreement", "top5_agreement"),
    *("accuracy", "accuracy_drop", "metric", "metric_drop", "metric_rise"),
)
# "sample" is -1 in the one row of a batch whose output cannot be cut into samples.
OUTPUT_ROW = np.dtype([*MOMENTS.descr, *((name, np.float64) for name in ("sample", "reshaped", *DECISIONS))])
SAMPLE_ROW = np.dtype([("sample", np.int64), ("golden_metric", np.float64), ("metric", np.float64)])

_CHANNEL_NOISE = 0.1  # a small channel always carries more of the noise; under this it counts as healthy
_NARROWEST_KEPT = 4
_SHARES = {
    "agreement": ("agreeing", "decisions"),
    "top5_agreement": ("in_top5", "decisions"),
    "accuracy": ("right", "labelled"),
    "golden_accuracy": ("right_golden", "labelled"),
}

Picks = np.ndarray | slice


@dataclass(frozen=True)
class OutputScores:
    sums: Sums
    table: Rows
    channels: Channels = field(default_factory=Channels)
    is_classes: bool = False  # one row of scores or one class for each sample

    def __add__(self, other: "OutputScores") -> "OutputScores":
        is_classes = self.is_classes or other.is_classes
        return OutputScores(
            self.sums + other.sums, self.table + other.table, self.channels + other.channels, is_classes
        )

    @property
    def rows(self) -> np.ndarray:
        return self.table.array

    def total(self, column: str) -> float:
        return float(self.rows[column].sum())

    @property
    def mismatch(self) -> str | None:
        return self.sums.shapes and "shape {}, not {}".format(*self.sums.shapes)

    @property
    def broken(self) -> str | None:
        """Why this output meets no goal."""
        strays = ((self.sums.nan_count, "NaN"), (self.sums.inf_count, "infinite"))
        counts = [f"{count} {kind}" for count, kind in strays if count]
        return self.mismatch or (f"{' and '.join(counts)} values" if counts else None)

    @cached_property
    def small_channel(self) -> tuple[float, str] | None:
        return None if self.sums.is_broken else self.channels.worst_small()

    @property
    def worst_margins(self) -> tuple[tuple[float, int], ...]:
        """Samples with much error and a weak output. Such a one is near a decision, where every rounding tells most."""
        rows = self.rows[self.rows["sample"] >= 0]
        with np.errstate(all="ignore"):
            # rel-L2 over the output's own rms, which does not depend on the length of a sample
            sizes = np.sqrt(rows["error"] * rows["count"]) / powers_of(rows)
        usable = np.isfinite(sizes) & (self.sums.flips is None)
        return largest_of(np.where(usable, sizes, 0), rows["sample"].astype(int).tolist(), _NARROWEST_KEPT)

    def metric(self, measure: str, picks: Picks | None = None) -> float:
        """Over the samples that have FP32's shape. NaN where there is none."""
        rows = self.rows if picks is None else self.rows[picks]
        if self.sums.nan_count or self.sums.inf_count or rows["reshaped"].all():
            return math.nan
        with np.errstate(all="ignore"):
            if measure == "accuracy_drop":
                return float((rows["right_golden"].sum() - rows["right"].sum()) / rows["labelled"].sum())
            if measure in _SHARES:
                part, whole = _SHARES[measure]
                return float(rows[part].sum() / rows[whole].sum())
        return (self.sums if picks is None else Sums.pooled(rows)).metrics()[measure]

    def has(self, measure: str) -> bool:
        if measure in ("pcc", "cosine"):
            return (self.sums.spread if measure == "pcc" else self.sums.power) > 0
        column = "labelled" if "accuracy" in measure else "decisions" if "agreement" in measure else None
        return column is None or self.total(column) > 0


@dataclass(frozen=True)
class Scores:
    """All outputs of one run. Add them up batch by batch, starting from `Scores()`."""

    outputs: Mapping[str, OutputScores] = field(default_factory=dict)
    failure: str | None = None  # the run did not reach its outputs
    table: Rows = field(default_factory=lambda: Rows((np.zeros(0, SAMPLE_ROW),)))
    golden_nan_count: int = 0
    failed_node: str | None = None

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(
            {
                name: joined(self.outputs.get(name), other.outputs.get(name))
                for name in {**self.outputs, **other.outputs}
            },
            self.failure or other.failure,
            self.table + other.table,
            self.golden_nan_count + other.golden_nan_count,
            self.failed_node or other.failed_node,
        )

    @property
    def samples(self) -> np.ndarray:
        return self.table.array["sample"]

    @cached_property
    def worst(self) -> tuple[float, str | None]:
        """The largest error of any output or small channel, and where that is."""
        if self.failure:
            return math.inf, None
        found: list[tuple[float, str | None]] = [(output.sums.size, name) for name, output in self.outputs.items()]
        for name, output in self.outputs.items():
            if output.small_channel and output.small_channel[0] >= _CHANNEL_NOISE:
                found.append((output.small_channel[0], f"{name} ({output.small_channel[1]})"))
        return max(found, key=lambda entry: entry[0], default=(0.0, None))

    @property
    def size(self) -> float:
        return self.worst[0]

    @property
    def resized(self) -> float:
        """Tells apart runs that all change an output's shape."""
        return sum(output.sums.resized for output in self.outputs.values())

    @property
    def missing(self) -> Missing | None:
        if math.isfinite(self.size):
            return None
        return "shape_mismatch" if self.failure or any(o.sums.shapes for o in self.outputs.values()) else "not_finite"

    def having(self, measure: str, preferred: bool = True) -> list[str]:
        """The outputs for which a measure means something.

        With `preferred`, class scores put hidden states and maps out of the count of decisions, and only the first
        output that fits the labels has an accuracy.
        """
        names = [name for name, output in self.outputs.items() if output.has(measure)]
        if not preferred or not ("accuracy" in measure or "agreement" in measure):
            return names
        names = [name for name in names if self.outputs[name].is_classes] or names
        return names[:1] if "accuracy" in measure else names

    def require_accuracy(self) -> None:
        """Labels that nothing can use are a mistake, and an empty column would not say which."""
        if not self.having("accuracy") and not any(output.mismatch for output in self.outputs.values()):
            raise InputError(
                "No output of the model holds scores or classes that fit the labels. "
                "Give each sample's class as its index in the output, counted from 0, or your own --metric."
            )

    def count(self, output: str | None) -> int:
        """The independent rows behind a metric."""
        return len(self.samples if output is None else self.outputs[output].rows)

    def metric(self, measure: str, output: str | None, picks: Picks | None = None) -> float:
        """One of MEASURES, `golden_accuracy` or `golden_metric`, over the rows picked. NaN where there is none."""
        if "metric" in measure:
            rows = self.table.array if picks is None else self.table.array[picks]
            golden, got = (float(rows[name].mean()) if len(rows) else math.nan for name in ("golden_metric", "metric"))
            return {"metric": got, "golden_metric": golden, "metric_drop": golden - got}.get(measure, got - golden)
        scores = self.outputs.get(output or "")
        return math.nan if scores is None or self.failure or scores.broken else scores.metric(measure, picks)

    def worst_first(self) -> list[int]:
        """The samples, by the rel-L2 of their worst output."""
        errors = dict.fromkeys(self.samples.tolist(), 0.0)
        for output in self.outputs.values():
            rows = output.rows[output.rows["sample"] >= 0]
            is_broken = rows["nan_count"] + rows["inf_count"] + rows["reshaped"] > 0
            sizes = np.where(is_broken, math.inf, rows["error"] / np.maximum(powers_of(rows), 1e-300))
            for sample, size in zip(rows["sample"].astype(int).tolist(), sizes.tolist(), strict=True):
                errors[sample] = max(errors[sample], size)
        return sorted(errors, key=lambda sample: -errors[sample])

    def figures(self) -> tuple[OutputReport, ...]:
        deciding, reports = self.having("agreement"), []
        for name, output in self.outputs.items():
            comparison, agreement = output.sums.figures(), self.metric("agreement", name)
            size, where = output.small_channel or (None, None)
            reports.append(
                OutputReport(
                    name=name,
                    agreement=agreement if name in deciding and not math.isnan(agreement) else None,
                    small_channel=where,
                    small_channel_rel_l2=size,
                    **{item.name: getattr(comparison, item.name) for item in fields(comparison)},
                )
            )
        return tuple(reports)
