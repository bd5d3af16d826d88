"""The answer is the top class. The smooth loss is the KL divergence from FP32's distribution."""

import numpy as np

from reports.records.examples import Answer, Word
from reports.records.measures import TaskKind
from tracer.core.protocols import Arrays
from tracer.core.tasks import Task
from tracer.metrics import limits
from tracer.metrics.decisions import Decisions, has_decisions
from tracer.metrics.distributions import Distributions
from tracer.metrics.limits import Limit, guard, on_answers, on_error
from tracer.metrics.probing import SCORE_NAMES, ProbedOutput
from tracer.metrics.tasks.reading import Clue, GoldenOutput, Likelihood, Reading, Settings
from tracer.metrics.tasks.tensor import Tensor
from tracer.metrics.views import Answers, ViewedSample, class_name, listed

# A trained classifier is judged by its answers first. Its KL also counts a confidence that nobody may read.
_KL_FACTOR = 4


class Classes(Reading):
    counts_top_class = True

    def __init__(self, golden: GoldenOutput, task: Task) -> None:
        super().__init__(golden, task)
        values, rows = golden.values, len(golden.samples)
        self._decisions = self._distributions = None
        if has_decisions(values, rows, task.axis):
            self._decisions = Decisions(values, rows, task.axis, golden.kept, golden.labels)
            if values.dtype.kind == "f":
                self._distributions = Distributions(
                    values, task, rows, golden.kept, golden.feed.get(task.token_ids or "")
                )

    @classmethod
    def clue(cls, output: ProbedOutput) -> Clue | None:
        if not output.is_float:
            is_codes = output.values[0].dtype in (np.int8, np.uint8)
            return None if is_codes else Clue(Likelihood.LIKELY, "it holds indices or labels")
        if output.rank < 2 or not output.has_vectors or not all(value.size for value in output.values):
            return None
        surely = Likelihood.CERTAIN if output.rank == 2 else Likelihood.LIKELY
        if output.is_probabilities and output.head in ("softmax", "other"):
            return Clue(surely, "it holds probabilities")
        if output.rank <= 3 and output.head == "softmax":
            return Clue(surely, "it ends in a softmax")
        if output.rank <= 3 and output.head == "linear" and output.is_named(SCORE_NAMES):
            return Clue(Likelihood.LIKELY, "it is named like scores")
        if output.head == "linear" and (output.rank == 2 or (output.rank == 3 and output.has_tokens)):
            if output.one_stands_out:
                return Clue(Likelihood.LIKELY, "it comes from a linear layer, and one score stands out")
            return Clue(
                Likelihood.FALLBACK, "it comes from a linear layer (a guess, so rel-L2 counts too)", {"is_guess": True}
            )
        return Clue(Likelihood.POSSIBLE, "one value stands out") if output.rank == 2 and output.one_stands_out else None

    @classmethod
    def fit(cls, output: ProbedOutput, settings: Settings) -> Task | None:
        if not output.is_float:
            return Task("classes", is_trained=True)
        return fit_scores("classes", output, settings.get("is_guess", False)) if output.has_vectors else None

    @classmethod
    def limits(cls, task: Task, tolerance: float) -> list[Limit]:
        agreement = on_answers("agreement", limits.AGREEMENT, limits.AGREEMENT_FLOOR, tolerance)
        kl = on_error("kl", task.limit * (_KL_FACTOR if task.is_trained else 1), tolerance, power=2)
        if task.is_guess:
            return [*Tensor.limits(task, tolerance), guard(kl)]
        return [agreement, guard(kl)] if task.limit else [agreement]

    def compare(self, got: np.ndarray, outputs: Arrays, rows: np.ndarray) -> np.ndarray | None:
        if self._decisions is not None:
            self._decisions.count(got, rows, self.golden.for_any_goal)
            if self.task.kind == "classes":
                rows["margin"] = self._decisions.margins
        tokens = None if self._distributions is None else self._distributions.count(got, rows)
        return tokens if self.task.kind == "tokens" else None

    def view(self, sample: ViewedSample) -> Answers:
        """Shows the top classes at the position where the two distributions differ most."""
        if self._distributions is None or self.task.is_guess:
            return super().view(sample)
        ours, theirs = (self._distributions.chances(values, sample.at) for values in (self.golden.values, sample.got))
        if not len(ours):
            return Answer(), Answer()
        place = int(np.argmax(np.abs(ours - theirs).sum(1) + 2 * (ours.argmax(1) != theirs.argmax(1))))
        lead = (Word(f"at position {self.golden.start + place}:"),) if len(ours) > 1 else ()

        def top(chances: np.ndarray) -> Answer:
            best, has_flipped = (
                np.argsort(-chances, kind="stable")[:3].tolist(),
                ours[place].argmax() != theirs[place].argmax(),
            )
            names = (
                f'"{sample.spell([one])}"' if self.task.kind == "tokens" else class_name(self.task, one) for one in best
            )
            items = (
                (f"{name}: {chances[one]:.0%}", has_flipped and one == best[0])
                for name, one in zip(names, best, strict=True)
            )
            return Answer(words=(*lead, *listed(items)))

        return top(ours[place]), top(theirs[place])


def fit_scores(kind: TaskKind, output: ProbedOutput, is_guess: bool = False) -> Task:
    """Scores that hardly decide have a small KL whatever happens, so their limit is the KL of ordinary noise."""
    is_trained = not is_guess and output.is_decisive
    spreads = np.concatenate([np.nanvar(rows[np.isfinite(rows).any(1)], 1) for rows in output.logits])
    spread = float(spreads.mean()) if spreads.size else 0.0
    of_noise = limits.TOLERANCE**2 * spread / 2
    return Task(
        kind,
        measure="rel_l2" if is_guess else "kl",
        limit=limits.KL if is_trained or not spread > 0 else of_noise if is_guess else min(limits.KL, of_noise),
        is_trained=is_trained,
        is_guess=is_guess,
        axis=output.class_axis,
        is_probabilities=output.is_probabilities,
    )
