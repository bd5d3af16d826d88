"""All outputs of a run against golden, labels and the user's metric."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from reports.records.measures import ImpactMeasure, Missing
from tracer.core.errors import InputError
from tracer.metrics.output_scores import OutputError, OutputScores, Picks
from tracer.metrics.stats import Rows, joined
from tracer.metrics.user_metric import Recorded

SAMPLE_ROW = np.dtype([("sample", np.int64), ("golden_metric", np.float64), ("metric", np.float64)])

_ABOUT_AS_ACCURATE = 0.75  # as the best output; labels that are for another output score by chance


@dataclass(frozen=True)
class Scores:
    """All outputs of one run. Add them up batch by batch, starting from `Scores()`."""

    outputs: Mapping[str, OutputScores] = field(default_factory=dict)
    failure: str | None = None  # the run did not reach its outputs
    table: Rows = field(default_factory=lambda: Rows((np.zeros(0, SAMPLE_ROW),)))
    golden_nan_count: int = 0
    failed_node: str | None = None
    labelled: frozenset[str | None] = frozenset()  # the outputs that have labels of their own
    recorded: Recorded | None = None  # for a metric of the user's over the whole data set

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
            self.labelled | other.labelled,
            joined(self.recorded, other.recorded),
        )

    @property
    def samples(self) -> np.ndarray:
        return self.table.array["sample"]

    @cached_property
    def worst(self) -> tuple[OutputError, str | None]:
        """The largest error of any output for its task, and where that is."""
        if self.failure or not self.outputs:
            size = math.inf if self.failure else 0.0
            return OutputError(size, size), None
        name = max(self.outputs, key=lambda name: self.outputs[name].error.size)
        error = self.outputs[name].error
        return error, f"{name} ({error.part})" if error.part else name

    @property
    def size(self) -> float:
        return self.worst[0].size

    @property
    def impact_measure(self) -> ImpactMeasure:
        """That of the worst output's task."""
        judged = [output for output in self.outputs.values() if output.task.is_judged]
        return max(judged, key=lambda output: output.error.size).task.measure if judged else "rel_l2"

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

        With `preferred`, it is those that a goal without an output's name is about.
        """
        names = [name for name, output in self.outputs.items() if output.has(measure)]
        if not preferred:
            return names
        if "accuracy" in measure:
            # Labels that name no output are for those that FP32 gets about as right as its best.
            accuracies = {
                name: self.outputs[name].total("right_golden") / self.outputs[name].total("labelled") for name in names
            }
            least = _ABOUT_AS_ACCURATE * max(accuracies.values(), default=0)
            return [name for name in names if name in self.labelled or accuracies[name] >= least]
        if "agreement" in measure:
            deciding = [name for name in names if self.outputs[name].task.kind in ("classes", "tokens")]
            return deciding or [name for name in names if self.outputs[name].is_one_decision] or names
        return [name for name in names if self.outputs[name].has_own(measure)] or names

    def shown(self, measure: str) -> list[str]:
        """The outputs for which a report gives it unasked. A tensor or an embedding has no top class."""
        names = self.having(measure)
        if "agreement" in measure:
            return [
                n
                for n in names
                if self.outputs[n].task.kind in ("classes", "tokens") or self.outputs[n].has("accuracy")
            ]
        return [name for name in names if self.outputs[name].has_own(measure)]

    def require_accuracy(self) -> None:
        """Labels that nothing can use are a mistake, and an empty column would not say which."""
        fitting = self.having("accuracy", preferred=False)
        is_unused = not fitting or any(name not in (None, *fitting) for name in self.labelled)
        if is_unused and not any(output.mismatch for output in self.outputs.values()):
            raise InputError(
                "No output of the model holds scores or classes that fit the labels. "
                "Give each sample's class as its index in the output, counted from 0, or your own --metric."
            )

    def count(self, output: str | None) -> int:
        """The independent rows behind a metric."""
        return len(self.samples if output is None else self.outputs[output].rows)

    def metric(self, measure: str, output: str | None, picks: Picks | None = None) -> float:
        """A goal's measure, `golden_accuracy` or `golden_metric`, over the rows picked. NaN where there is none."""
        if "metric" in measure:
            rows = self.table.array if picks is None else self.table.array[picks]
            golden, got = (float(rows[name].mean()) if len(rows) else math.nan for name in ("golden_metric", "metric"))
            golden, got = self.recorded.values(picks) if self.recorded else (golden, got)
            return {"metric": got, "golden_metric": golden, "metric_drop": golden - got}.get(measure, got - golden)
        scores = self.outputs.get(output or "")
        return math.nan if scores is None or self.failure or scores.broken else scores.metric(measure, picks)

    def worst_first(self) -> list[int]:
        """The samples, by the error of their worst output."""
        errors = dict.fromkeys(self.samples.tolist(), 0.0)
        for output in self.outputs.values():
            rows = output.rows
            sizes = output.by_sample(output.error.measure) * (
                output.error.size / (output.error.value or 1) if math.isfinite(output.error.size) else 1
            )
            sizes = np.where(rows["nan_count"] + rows["inf_count"] + rows["reshaped"] > 0, math.inf, sizes)
            for sample, size in zip(rows["sample"].astype(int).tolist(), sizes.tolist(), strict=True):
                if sample >= 0:
                    errors[sample] = max(errors[sample], size)
        return sorted(errors, key=lambda sample: -errors[sample])
