"""From pairs of outputs to the figures of one row."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reports.records.closeness import GoalResult, OutputFigures
from tracer.commands.sweeping.bench import Failure, Pair
from tracer.core.errors import InputError
from tracer.metrics.goals import Goal, standing
from tracer.metrics.outputs import as_array
from tracer.metrics.scores import RowScores, Scorer

_ERRORS = ("rel_l2", "mean_abs", "max_abs")
_LIKENESSES = ("pcc", "cosine", "agreement", "top5_agreement", "accuracy")


@dataclass(frozen=True)
class Judged:
    scores: RowScores
    comparable: RowScores  # without the batches in which a shape differs
    golden_nan_count: int

    def fields(self, goals: Sequence[Goal]) -> dict[str, Any]:
        """Those of a `Closeness`."""
        scores = self.comparable
        names = (*_ERRORS, *_LIKENESSES)
        having = {name: scores.having(name) for name in names}
        outputs = [
            OutputFigures(
                name=output,
                nan_count=sums.nan_count,
                inf_count=sums.inf_count,
                **{name: _finite(scores.figure(name, output)) for name in names if output in having[name]},
            )
            for output, sums in scores.outputs.items()
        ]
        worst = {}
        for name in names:
            values = [getattr(output, name) for output in outputs if output.name in having[name]]
            worst[name] = (max if name in _ERRORS else min)(values) if values and None not in values else None
        example = next((f"{name}: {o.mismatch}" for name, o in self.scores.outputs.items() if o.mismatch), None)
        return worst | {
            "metric": _finite(self.scores.figure("metric", None)),
            "nan_count": sum(output.nan_count for output in self.scores.outputs.values()),
            "inf_count": sum(output.inf_count for output in self.scores.outputs.values()),
            "reshaped": len(self.scores.samples) - len(scores.samples),
            "reshaped_example": example,
            "outputs": tuple(outputs),
            "goals": tuple(self._result(goal) for goal in goals),
        }

    def _result(self, goal: Goal) -> GoalResult:
        found = standing(goal, self.scores)
        return GoalResult(goal=str(goal), met=found.met, value=found.value, output=found.output, missing=found.missing)


def judge(pairs: Iterable[Pair], scorer: Scorer) -> Judged:
    parts, golden_nan_count = [], 0
    for samples, golden, got in pairs:
        try:
            parts.append(scorer.score(samples, golden, got))
        except InputError:
            # A metric that takes FP32's outputs, and fails on another shape, is not at fault.
            parts.append(Scorer(scorer.labels).score(samples, golden, got))
            if not _is_reshaped(parts[-1]):
                raise
            parts[-1] += RowScores(metrics=((math.nan, math.nan),) * len(samples))
        arrays = (as_array(value) for value in golden.values())
        golden_nan_count += sum(int(np.isnan(a).sum()) for a in arrays if a is not None and a.dtype.kind == "f")
    scores = _total(parts)
    if not scores.outputs:
        raise InputError("No output of the model holds numbers that can be compared. Give a model with tensor outputs.")
    return Judged(scores, _total([part for part in parts if not _is_reshaped(part)]), golden_nan_count)


def failure_fields(failure: Failure) -> dict[str, Any]:
    return {"error": str(failure), "error_stage": failure.stage, "error_node": failure.node}


def require_accuracy(judged: Judged, scorer: Scorer) -> None:
    """Labels that nothing can use are a mistake, and an empty column would not say which."""
    scores = judged.comparable
    if scorer.labels is not None and scorer.metric is None and scores.outputs and not scores.having("accuracy"):
        raise InputError(
            "No output of the model holds scores or classes that fit the labels. "
            "Give each sample's class as its index in the output, counted from 0, or your own --metric."
        )


def _is_reshaped(scores: RowScores) -> bool:
    return any(output.mismatch for output in scores.outputs.values())


def _total(parts: Sequence[RowScores]) -> RowScores:
    """By halves, since each addition copies the rows of both sides."""
    if len(parts) < 2:
        return parts[0] if parts else RowScores()
    return _total(parts[: len(parts) // 2]) + _total(parts[len(parts) // 2 :])


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
