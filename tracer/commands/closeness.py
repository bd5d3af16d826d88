"""Scores one candidate end to end, as a row of a sweep and a check both record it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from reports.records.closeness import GoalResult, OutputFigures
from reports.records.verdict import runtime_hides_fault
from tracer.core.errors import BrokenModel, InputError
from tracer.core.protocols import Arrays, Batch
from tracer.core.request import Request
from tracer.execution.candidates import Candidate
from tracer.execution.state import fed_back
from tracer.inputs import Opener, is_free_running, target_kind
from tracer.metrics.goals import Goal, standing
from tracer.metrics.scores import Scores
from tracer.metrics.stats import finite_or_none
from tracer.metrics.verdict import is_lost

_WIDENS = "This runtime computes most fp16 nodes in FP32, and so hides faults that a GPU shows."
_STRICT = (
    f"{_WIDENS} Where strict fp16, with every node's result rounded, misses a goal or is much worse, its metrics are "
    "shown. --no-strict-fp16 judges a model only as this runtime runs it."
)
_HOLDS_STRICTLY = "fp16 was judged strictly too, with every node's result rounded as on a GPU."
_NOT_STRICT = f"{_WIDENS} Strict fp16 was not checked."
_USUAL_FP16_ERROR = 0.01

_ERRORS = ("rel_l2", "mean_abs", "max_abs", "kl", "perplexity_ratio")
_LIKENESSES = ("pcc", "cosine", "agreement", "top5_agreement", "accuracy", "pooled_cosine", "matched")


def latency_result(goal: Goal, ratio: float | None) -> GoalResult:
    return GoalResult(goal=str(goal), met=goal.admits(ratio), value=ratio, missing=None if ratio else "it is not timed")


def require_whole_run(request: Request) -> None:
    if target_kind(request.target) == "dump" and not is_free_running(request.dump_mode):
        raise InputError(
            "A teacher-forced dump holds no result of the whole model to judge. "
            "Give a free-running one, or examine this one with `tracer trace`."
        )


@dataclass(frozen=True)
class Evaluation:
    scores: Scores  # that it is judged by
    strict: Scores | None = None
    notes: tuple[str, ...] = ()

    def fields(self, goals: Sequence[Goal]) -> dict[str, Any]:
        """Those of a `Closeness`."""
        strict_outputs = () if self.strict is None else _fields(self.strict, ())["outputs"]
        return _fields(self.scores, goals) | {"strict_outputs": strict_outputs, "is_strict": self.scores is self.strict}


def evaluate(
    opener: Opener,
    candidate: Candidate,
    name: str,
    goals: Callable[[Scores], Sequence[Goal]],
    strict_fp16: bool,
    watch: Callable[[Batch, Arrays, Arrays], None] | None = None,
) -> Evaluation:
    """The goals must hold as the runtime runs it, and in strict fp16. Raises BrokenModel."""
    evaluator, batch_size = opener.evaluator(candidate.data), opener.request.batch_size
    scores = evaluator.score(
        f"Running {name}", fed_back(candidate.runner(), candidate.data, opener.state), batch_size, watch
    )
    runner = candidate.strict_runner() if strict_fp16 else None
    if runner is None:
        return Evaluation(scores, notes=(_NOT_STRICT,) if candidate.hides_fp16 else ())
    strict = evaluator.score(
        f"Running {name} in strict fp16", fed_back(runner, candidate.data, opener.state), batch_size
    )
    is_missed = any(standing(goal, scores).met and not standing(goal, strict).met for goal in goals(scores))
    if is_missed or (is_lost(strict, _USUAL_FP16_ERROR) and runtime_hides_fault(scores.size, strict.size, 0)):
        return Evaluation(strict, strict, (_STRICT,))
    return Evaluation(scores, strict, (_HOLDS_STRICTLY,))


def _fields(scores: Scores, goals: Sequence[Goal]) -> dict[str, Any]:
    having = {measure: scores.having(measure) for measure in (*_ERRORS, *_LIKENESSES)}
    outputs = [
        OutputFigures(
            name=name,
            task=output.task.kind,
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
        "task_error": finite_or_none(scores.size),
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
