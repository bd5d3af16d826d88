"""The answer is the next token's distribution, and it is compared by its KL divergence from FP32's."""

from dataclasses import replace

import numpy as np

from tracer.core.protocols import Arrays
from tracer.core.tasks import Task
from tracer.metrics import limits
from tracer.metrics.limits import Limit, guard, on_error
from tracer.metrics.probing import SCORE_NAMES, ProbedOutput
from tracer.metrics.tasks.classes import Classes, fit_scores
from tracer.metrics.tasks.reading import Clue, Likelihood, Settings

_SMALLEST_VOCABULARY, REAL_VOCABULARY = 16, 1000
_VOCABULARY_PADDING = 1.1  # a head is often rounded up past its table


class Tokens(Classes):
    @classmethod
    def clue(cls, output: ProbedOutput) -> Clue | None:
        is_scores = output.rank in (2, 3) and output.has_vectors and all(value.size for value in output.values)
        if is_scores and _is_vocabulary(output):
            return Clue(Likelihood.CERTAIN, "its last axis is as long as the vocabulary")
        return None

    @classmethod
    def fit(cls, output: ProbedOutput, settings: Settings) -> Task | None:
        if not output.has_vectors:
            return None
        # A model that sees later tokens does not predict the next one, and has no perplexity.
        return replace(fit_scores("tokens", output), token_ids=output.model.token_ids if output.is_causal else None)

    @classmethod
    def limits(cls, task: Task, tolerance: float) -> list[Limit]:
        worst = on_error("worst_kl", limits.WORST_SAMPLE**2 * task.limit, tolerance, power=2)
        return [on_error("kl", task.limit, tolerance, power=2), guard(worst)]

    def compare(self, got: np.ndarray, outputs: Arrays, rows: np.ndarray) -> np.ndarray | None:
        tokens = super().compare(got, outputs, rows)
        if tokens is None or self.golden.samples == (-1,):
            return None
        tokens["sample"] = np.take(self.golden.samples, tokens["sample"])
        tokens["position"] += self.golden.start
        return tokens


def _is_vocabulary(output: ProbedOutput) -> bool:
    ids, width = output.model.token_ids, output.shape[-1]
    if ids is None or output.head == "normalization" or output.token_axis == output.rank - 1:
        return False
    if width <= max(batch.feed[ids].max(initial=0) for batch, _ in output.model.probes):
        return False
    tables = output.model.structure.vocabularies
    is_table = any(_SMALLEST_VOCABULARY <= rows <= width <= _VOCABULARY_PADDING * rows for rows in tables)
    # An encoder's width may be that of its table of positions.
    if output.head in ("linear", "softmax"):
        return is_table or (width >= 4 * REAL_VOCABULARY and output.rank == 3)
    return is_table and output.is_named(SCORE_NAMES)
