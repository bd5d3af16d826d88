"""Scores one candidate end to end, as a row of a sweep and a check both record it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from reports.records.closeness import GoalResult, OutputFigures
from tracer.core.errors import BrokenModel, InputError
from tracer.core.protocols import Arrays
from tracer.core.request import Request
from tracer.execution.candidates import Candidate
from tracer.execution.evaluator import Samples
from tracer.inputs import Opener, is_free_running, target_kind
from tracer.metrics.goals import Goal, standing
from tracer.metrics.scores import Scores
from tracer.metrics.stats import finite_or_none

STRICT_FP16 = (
    "This runtime computes most fp16 nodes in FP32, and so hides faults that a GPU shows. The metrics are those of "
    "strict fp16, with the result of every node rounded. --no-strict-fp16 judges the model as this runtime runs it."
)
_NOT_STRICT = "This runtime computes most fp16 nodes in FP32, so it hides overflows that a GPU will show."

_ERRORS = ("rel_l2", "mean_abs", "max_abs")
_LIKENESSES = ("pcc", "cosine", "agreement", "top5_agreement", "accuracy")


def require_whole_run(request: Request) -> None:
    if target_kind(request.target) == "dump" and not is_free_running(request.dump_mode):
        raise InputError(
            "A teacher-forced dump holds no result of the whole model to judge. "
            "Give a free-running one, or examine this one with `tracer trace`."
        )


def evaluate(
    opener: Opener,
    candidate: Candidate,
    name: str,
    strict_fp16: bool,
    watch: Callable[[Samples, Arrays, Arrays], None] | None = None,
) -> tuple[Scores, tuple[str, ...]]:
    """The scores, and a note on how they were taken. Raises BrokenModel."""
    evaluator, batch_size = opener.evaluator(candidate.data), opener.request.batch_size
    strict = candidate.strict_runner() if strict_fp16 else None
    # A model must also load and run as its user runs it, and give no NaN there.
    scores = evaluator.score(f"Running {name}", candidate.runner(), batch_size, None if strict else watch)
    if strict is None or not math.isfinite(scores.size):
        return scores, (_NOT_STRICT,) if candidate.hides_fp16 else ()
    return evaluator.score(f"Running {name} in strict fp16", strict, batch_size, watch), (STRICT_FP16,)


def closeness_fields(scores: Scores, goals: Sequence[Goal]) -> dict[str, Any]:
    """Those of a `Closeness`."""
    having = {measure: scores.having(measure) for measure in (*_ERRORS, *_LIKENESSES)}
    outputs = [
        OutputFigures(
            name=name,
            nan_count=output.sums.nan_count,
            inf_count=output.sums.inf_count,
            **{measure: finite_or_none(output.metric(measure)) for measure in having if name in having[measure]},
        )
        for name, output in scores.outputs.items()
    ]
    worst = {}
    for measure, names in having.items():
        values = [getattr(output, measure) for output in outputs if output.name in names]
        worst[measure] = (max if measure in _ERRORS else min)(values) if values and None not in values else None
    standings = [standing(goal, scores) for goal in goals]
    return worst | {
        "metric": finite_or_none(scores.metric("metric", None)),
        "nan_count": sum(output.nan_count for output in outputs),
        "inf_count": sum(output.inf_count for output in outputs),
        "reshaped": max(int(output.total("reshaped")) for output in scores.outputs.values()),
        "reshaped_example": next((f"{name}: {o.mismatch}" for name, o in scores.outputs.items() if o.mismatch), None),
        "outputs": tuple(outputs),
        "goals": tuple(
            GoalResult(goal=str(one.goal), met=one.met, value=one.value, output=one.output, missing=one.missing)
            for one in standings
        ),
    }


def failure_fields(failure: BrokenModel) -> dict[str, Any]:
    return {"error": failure.reason, "error_stage": failure.stage, "error_node": failure.node}
