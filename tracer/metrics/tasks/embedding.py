"""The answer is each sample's nearest neighbour among the others. The smooth loss is the cosine distance from FP32."""

from dataclasses import replace

import numpy as np

from reports.records.examples import Answer
from tracer.core.protocols import Arrays
from tracer.core.tasks import Pooling, Task
from tracer.metrics import limits
from tracer.metrics.limits import Limit, guard, on_answers, on_error
from tracer.metrics.losses import Losses, one_less
from tracer.metrics.probing import SCORE_NAMES, ProbedOutput
from tracer.metrics.tasks.reading import Clue, GoldenOutput, Likelihood, Reading, Settings
from tracer.metrics.tasks.tensor import Tensor
from tracer.metrics.tasks.tokens import REAL_VOCABULARY
from tracer.metrics.views import Answers, ViewedSample, listed

_NEIGHBOURS, _NEIGHBOURS_FLOOR = 0.88, 0.75
# The cosine distance from FP32 at which about that share is kept, as a share of the distance between different samples.
_DISTANCE_SHARE, _LEAST_DISTANCE, _MOST_DISTANCE = 1 / 300, 1 / 15_000, 1 / 300
_COSINE_FACTOR = 3  # times that is a limit too, since few samples lie so far apart that their neighbours always stay
_GALLERY = 256  # samples among which neighbours are looked for, so that the share means the same on any larger data
_NAMES, _NARROWEST_GUESSED = "embed|pool|hidden|feature", 16
_TIE = 1e-6


class Embedding(Reading):
    measures = ("neighbours",)
    defaults = {"pooling": None}  # noqa: RUF012
    most_details = 16 * _GALLERY

    def __init__(self, golden: GoldenOutput, task: Task) -> None:
        super().__init__(golden, task)
        self._vectors = self._decode(golden.values)

    @classmethod
    def clue(cls, output: ProbedOutput) -> Clue | None:
        if output.rank not in (2, 3) or not output.has_vectors or not all(value.size for value in output.values):
            return None
        if output.is_probabilities or (output.rank == 3 and not output.has_tokens):
            return None
        is_vector = output.rank == 2 and output.token_axis is None
        if is_vector and all(np.allclose(np.linalg.norm(value, axis=-1), 1, atol=1e-3) for value in output.values):
            return Clue(Likelihood.CERTAIN, "its vectors have length 1")
        if output.is_named(SCORE_NAMES):
            return None
        if output.is_named(_NAMES):
            return Clue(Likelihood.LIKELY, "it is named like one")
        if output.rank == 3 and output.head == "normalization":
            is_real = max(output.model.structure.vocabularies, default=0) >= REAL_VOCABULARY
            likelihood = Likelihood.LIKELY if is_real else Likelihood.FALLBACK
            return Clue(likelihood, "it is a normalized vector for each token", {"is_guess": not is_real})
        is_wide = is_vector and output.shape[-1] >= _NARROWEST_GUESSED and output.head not in ("softmax", "sigmoid")
        return Clue(Likelihood.POSSIBLE, "it is a long vector") if is_wide and not output.one_stands_out else None

    @classmethod
    def fit(cls, output: ProbedOutput, settings: Settings) -> Task | None:
        if not output.has_vectors or not output.values[0].size:
            return None
        is_guess = settings.get("is_guess", False)
        if output.rank != 3:
            return _pooled_as(None, output, is_guess)
        if pooling := settings["pooling"] or output.declared.pooling:
            return _pooled_as(pooling, output, is_guess)
        others: list[Pooling] = ["cls", "last"] if output.is_causal else ["cls"]
        rivals = (replace(_pooled_as(other, output, False), is_plausible=False) for other in others)
        return replace(_pooled_as("mean", output, is_guess), rivals=tuple(rivals))

    @classmethod
    def limits(cls, task: Task, tolerance: float) -> list[Limit]:
        allowed = _COSINE_FACTOR * task.limit
        cosine = on_error("pooled_cosine", allowed, tolerance, power=2)
        worst = guard(on_error("worst_pooled_cosine", 2 * limits.WORST_SAMPLE * allowed, tolerance, power=2))
        if task.is_guess:
            return [*Tensor.limits(task, tolerance), guard(cosine), worst]
        return [on_answers("neighbours", _NEIGHBOURS, _NEIGHBOURS_FLOOR, tolerance), cosine, worst]

    def _decode(self, values: np.ndarray) -> np.ndarray:
        vectors = _pooled(values, self.task, self.golden.kept)
        return vectors.reshape(len(self.golden.samples), -1, vectors.shape[-1])

    def compare(self, got: np.ndarray, outputs: Arrays, rows: np.ndarray) -> np.ndarray | None:
        ours, theirs = self._vectors, self._decode(got)
        # Half the squared distance keeps the digits that 1 - cosine loses. A zero vector has no direction.
        distances = np.where(ours.any(-1) == theirs.any(-1), np.sum((ours - theirs) ** 2, -1) / 2, 1)
        rows["vectors"], rows["cosine_distance"] = distances.shape[1], distances.sum(1)
        details = np.zeros(len(ours), [(side, np.float32, (ours.shape[2],)) for side in ("golden", "got")])
        details["golden"], details["got"] = ours[:, 0], theirs[:, 0]
        return details

    def view(self, sample: ViewedSample) -> Answers:
        """Shows the nearest neighbours."""
        galleries = [] if sample.details is None else _galleries(len(sample.details))
        gallery = next((one for one in galleries if sample.row in one), None)
        if sample.details is None or gallery is None:
            return super().view(sample)
        cosines = (similarities(sample.details[side][gallery])[sample.row - gallery[0]] for side in ("golden", "got"))
        orders = [gallery[np.argsort(-side, kind="stable")[: min(3, len(gallery) - 1)]] for side in cosines]
        first, second = (
            Answer(
                words=listed(
                    (sample.name_of(int(row)), moved) for row, moved in zip(order, orders[0] != orders[1], strict=True)
                )
            )
            for order in orders
        )
        return first, second

    @classmethod
    def losses(cls, task: Task, measure: str, rows: np.ndarray, details: np.ndarray | None) -> Losses | None:
        if measure != "neighbours" or details is None or rows["reshaped"].any():
            return None
        changed, counted = np.zeros((2, len(rows)))
        for gallery in _galleries(len(details)):
            if len(gallery) > 2:
                ours, theirs = (similarities(details[side][gallery]) for side in ("golden", "got"))
                chosen = np.take_along_axis(ours, theirs.argmax(1)[:, None], 1)[:, 0]
                changed[gallery], counted[gallery] = chosen < ours.max(1) - _TIE, 1
        return Losses(changed, counted, one_less, "share")


def _galleries(count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), -(-count // _GALLERY))


def similarities(vectors: np.ndarray) -> np.ndarray:
    """Returns the cosines of all pairs. No vector is its own neighbour."""
    cosines = vectors.astype(np.float64) @ vectors.T
    np.fill_diagonal(cosines, -np.inf)
    return cosines


def _pooled(values: np.ndarray, task: Task, kept: np.ndarray | None) -> np.ndarray:
    """Returns vectors of length 1. The mean over tokens has the direction of their sum."""
    if values.ndim == 3:
        axis = task.token_axis or 1
        counted = np.ones((*values.shape[:2], 1), bool) if kept is None else kept
        if task.pooling in ("cls", "last") and axis == 1:
            seen = np.cumsum(counted, 1)
            counted = counted & (seen == (1 if task.pooling == "cls" else seen[:, -1:]))
        values = values.sum(axis, np.float64, where=counted)
    elif values.ndim > 3:
        values = values.reshape(len(values), -1) if values.shape[-1] == 1 else values
    vectors = values.astype(np.float64)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


def _pooled_as(pooling: Pooling | None, output: ProbedOutput, is_guess: bool) -> Task:
    """Some models put all samples close together, so the limit on the cosine follows the distance between them."""
    task = Task("embedding", pooling=pooling, is_guess=is_guess, token_axis=output.token_axis)
    probes = zip(output.model.probes, output.values, strict=False)
    parts = [_pooled(value, task, output.kept(batch, value)) for (batch, _), value in probes]
    vectors = np.concatenate(
        [part.reshape(-1, part.shape[-1])[:8] for part in parts if part.shape[-1] == parts[0].shape[-1]]
    )
    distance = float(np.sum(np.var(vectors, 0, ddof=1))) if len(vectors) > 1 else 0.0  # one less the mean cosine
    limit = max(_DISTANCE_SHARE * distance, _LEAST_DISTANCE) if distance > _TIE and not is_guess else _MOST_DISTANCE
    return replace(
        task, measure="rel_l2" if is_guess else "cosine_distance", limit=min(float(f"{limit:.2g}"), _MOST_DISTANCE)
    )
