"""The answer is the order of scores, within a query where there are queries. What comes first matters most."""

import numpy as np

from reports.records.examples import Answer, Word
from tracer.core.protocols import Arrays
from tracer.core.tasks import Task
from tracer.data.queries import CANDIDATES, SEGMENTS, are_shared, queries_in
from tracer.metrics.limits import Limit, guard, on_answers
from tracer.metrics.losses import Losses, one_less
from tracer.metrics.probing import SCORE_NAMES, ProbedOutput
from tracer.metrics.tasks.reading import Clue, GoldenOutput, Likelihood, Reading, Settings
from tracer.metrics.tasks.regression import spreads_of
from tracer.metrics.views import Answers, ViewedSample, listed

_BEST_KEPT, _BEST_KEPT_FLOOR = 0.9, 0.75
_ORDER_KEPT = 0.9
_SPREAD_ERROR = 0.2  # the smooth loss at which about that share keeps its best
_LARGEST_POOL = 512  # a longer list is compared in parts, so that time grows in step with the samples
_PAIRED = 4  # each pair counts in the losses of two samples, which doubles their standard error

_SCORE = np.dtype([("query", np.int64), ("golden", np.float64), ("got", np.float64)])


class Ranking(Reading):
    measures = ("best_kept", "order_kept")
    columns = ("pairs", "swapped")

    def __init__(self, golden: GoldenOutput, task: Task) -> None:
        super().__init__(golden, task)
        self._scores = self._lists(golden.values)
        self._queries = np.zeros(len(self._scores), np.int64)
        ids, segments = golden.feed.get(task.token_ids or ""), golden.feed.get(SEGMENTS)
        if ids is not None and segments is not None and len(ids) == len(self._queries):
            self._queries[:] = queries_in(ids, segments)

    @classmethod
    def clue(cls, output: ProbedOutput) -> Clue | None:
        if not output.is_regular or output.rank > 2 or output.values[0].size != len(output.model.probes[0][0].samples):
            return None
        if np.any(output.model.feed.get(SEGMENTS, 0)):
            return Clue(Likelihood.LIKELY, "it gives one score for a pair of texts")
        if output.is_named(f"{SCORE_NAMES}|rank|relevan") and output.head != "sigmoid":
            return Clue(Likelihood.LIKELY, "it gives one score for each sample")
        is_plausible = output.head == "sigmoid"
        return Clue(Likelihood.PLAUSIBLE if is_plausible else Likelihood.POSSIBLE, "it gives one value for each sample")

    @classmethod
    def fit(cls, output: ProbedOutput, settings: Settings) -> Task | None:
        if not output.is_float or not output.values[0].size:
            return None
        spreads, ids = spreads_of(output, None), output.model.token_ids
        return Task("ranking", measure="spread_error", limit=_SPREAD_ERROR, spreads=spreads, token_ids=ids)

    @classmethod
    def limits(cls, task: Task, tolerance: float) -> list[Limit]:
        order = guard(on_answers("order_kept", _ORDER_KEPT, _ORDER_KEPT, tolerance))
        return [on_answers("best_kept", _BEST_KEPT, _BEST_KEPT_FLOOR, tolerance), order]

    def _lists(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(self.golden.samples), -1).astype(np.float64)

    def compare(self, got: np.ndarray, outputs: Arrays, rows: np.ndarray) -> np.ndarray | None:
        ours, theirs = self._scores, self._lists(got)
        errors = np.subtract(theirs, ours, out=np.zeros_like(ours), where=theirs != ours)
        if is_list := ours.shape[1] > 1:
            errors -= errors.mean(1, keepdims=True)
        rows["loss"], rows["weight"] = np.sum(errors**2, 1) / self.task.spreads[0] ** 2, ours.shape[1]
        if is_list:
            for row, golden, other in zip(rows, ours, theirs, strict=True):
                top = np.argsort(-golden)[:_LARGEST_POOL]
                counts = _compare_order(golden[top], other[top], len(top)).sum(1)
                row["answers"], row["changed"], row["pairs"], row["swapped"] = counts
            return None
        details = np.zeros(len(ours), _SCORE)
        details["query"], details["golden"], details["got"] = self._queries, ours[:, 0], theirs[:, 0]
        return details

    def view(self, sample: ViewedSample) -> Answers:
        """Shows the first of a sample's own list, or else the sample's place among the others."""
        ours, theirs = self._scores[sample.at], self._lists(sample.got)[sample.at]
        if len(ours) > 1:
            orders = [np.argsort(-side, kind="stable")[:5] for side in (ours, theirs)]
            first, second = (
                Answer(
                    words=listed((f"item {at}", moved) for at, moved in zip(order, orders[0] != orders[1], strict=True))
                )
                for order in orders
            )
            return first, second
        if sample.details is None:
            return super().view(sample)
        pool = sample.details[next(pool for pool in _pools(sample.details["query"]) if sample.row in pool)]
        scores = [sample.details[side][sample.row] for side in ("golden", "got")]
        ranks = [1 + int(np.sum(pool[side] > score)) for side, score in zip(("golden", "got"), scores, strict=True)]
        first, second = (
            Answer(words=(Word(f"rank {rank} of {len(pool)}", ranks[0] != ranks[1]), Word(f"(score {score:.4g})")))
            for rank, score in zip(ranks, scores, strict=True)
        )
        return first, second

    @classmethod
    def losses(cls, task: Task, measure: str, rows: np.ndarray, details: np.ndarray | None) -> Losses | None:
        if measure not in ("best_kept", "order_kept"):
            return None
        if details is None or len(details) != len(rows):
            counts, dependence = np.stack([rows[name] for name in ("answers", "changed", "pairs", "swapped")]), 1
        else:
            counts, pools = np.zeros((4, len(rows))), _pools(details["query"])
            for pool in pools:
                counts[:, pool] = _compare_order(details["golden"][pool], details["got"][pool], CANDIDATES)
            dependence = _PAIRED if measure == "order_kept" else 1
        weights, sums = counts[:2] if measure == "best_kept" else counts[2:]
        return Losses(sums, weights, one_less, "share", dependence)


def _pools(queries: np.ndarray) -> list[np.ndarray]:
    """Returns the rows that are ranked against each other. That is all of them, unless most share their query."""
    _, which, sizes = np.unique(queries, return_inverse=True, return_counts=True)
    if not are_shared(queries.tolist()):
        which, sizes = np.zeros_like(which), np.array([len(which)])
    groups = np.split(np.argsort(which, kind="stable"), np.cumsum(sizes)[:-1])
    return [pool for group in groups for pool in np.array_split(group, -(-len(group) // _LARGEST_POOL))]


def _compare_order(golden: np.ndarray, got: np.ndarray, candidates: int) -> np.ndarray:
    """Returns four counts for each item: its chance to be FP32's best of so many that are drawn at random, its chance
    to be that and not the run's best, the items that FP32 puts under it, and those of them that the run does not.
    """
    under = golden[:, None] > golden
    still_under = np.sum(under * (np.sign(np.nan_to_num(got[:, None] - got)) + 1) / 2, 1)  # a tie goes either way
    drawn = np.arange(min(candidates, len(golden)) - 1)

    def chance(below: np.ndarray) -> np.ndarray:
        return np.prod(np.maximum(below[:, None] - drawn, 0) / (len(golden) - 1 - drawn), 1) * (below > 0)

    best = chance(under.sum(1))
    return np.stack([best, best - chance(still_under), under.sum(1), under.sum(1) - still_under])
