"""Works out each output's task, from the model's structure and from shapes and values on the first samples."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

import numpy as np

from reports.records.measures import TaskKind
from tracer.core.errors import CannotRun, InputError, unusable_data
from tracer.core.protocols import Arrays, Batch, Data, Runner
from tracer.core.request import listed
from tracer.core.tasks import Padding, Structure, Task, Tasks
from tracer.metrics import limits
from tracer.metrics.comparing import as_arrays
from tracer.metrics.distributions import probabilities
from tracer.metrics.padding import along, find_padding

KINDS: tuple[TaskKind, ...] = get_args(TaskKind)
_SCORES = re.compile(r"logit|prob|score|class|softmax", re.IGNORECASE)
_EMBEDDING = re.compile(r"embed|pool|hidden|feature", re.IGNORECASE)
_PROBED_SAMPLES, _ENOUGH_VALUES = 8, 2**20
_SMALLEST_VOCABULARY, _REAL_VOCABULARY = 16, 1000
_VOCABULARY_PADDING = 1.1  # a head is often rounded up past its table
_BOX_COLUMNS = range(4, 8)  # a box, and perhaps its score, class and image


def read_tasks(given: str | Sequence[str] | Mapping[str, str] | None) -> dict[str | None, TaskKind]:
    """From `KIND` or `OUTPUT:KIND`. None stands for every output."""
    pairs = given.items() if isinstance(given, Mapping) else (str(text).rpartition(":")[::2] for text in listed(given))
    asked: dict[str | None, TaskKind] = {}
    for output, word in pairs:
        kind = next((kind for kind in KINDS if kind.rstrip("s") == word.strip().casefold().rstrip("s")), None)
        if kind is None:
            raise InputError(f"There is no task {word!r}. Give one of {', '.join(KINDS)}, or OUTPUT:TASK.")
        asked[output.strip() or None] = kind
    return asked


def infer_tasks(
    data: Data, golden: Runner, structure: Structure, asked: Mapping[str | None, TaskKind], mask: str | None
) -> Tasks:
    probes: list[tuple[Batch, Arrays]] = []
    for samples in data.split(range(min(len(data), _PROBED_SAMPLES)), 1):
        try:
            probes.append((batch := data.load(samples), as_arrays(golden(batch))))
        except CannotRun as error:
            raise unusable_data(samples, error) from None
        if sum(value.size for _, outputs in probes for value in outputs.values()) > _ENOUGH_VALUES:
            break
    names = list(probes[0][1])
    if unknown := [name for name in asked if name is not None and name not in names]:
        raise InputError(f"--task names {unknown[0]!r}, which is no output. The model has: {', '.join(names)}.")
    model = _Probed(probes, golden, structure, find_padding(data, golden, mask))
    tasks = {name: _Output(name, model).task(asked.get(name), asked.get(None)) for name in names}
    if (kind := asked.get(None)) and all(task.kind != kind for task in tasks.values()):
        raise InputError(f"No output has a shape that --task {kind} can judge. Leave it out, or choose another.")
    if any(task.kind == "tokens" for task in tasks.values()):
        beside = {name: task for name, task in tasks.items() if task.kind in ("tensor", "embedding")}
        reason = "it is state or a hidden value beside the logits"
        tasks |= {
            name: Task(reason=reason, is_judged=False, token_axis=task.token_axis)
            for name, task in beside.items()
            if name not in asked
        }
    return Tasks(tasks, model.padding)


@dataclass(frozen=True)
class _Probed:
    probes: Sequence[tuple[Batch, Arrays]]
    golden: Runner
    structure: Structure
    padding: Padding | None

    @cached_property
    def token_ids(self) -> str | None:
        """Of the integer inputs of [batch, tokens], the one that reaches furthest. Positions only count up."""
        peaks = {}
        for name, value in self.probes[0][0].feed.items():
            if (
                value.ndim == 2
                and value.size
                and value.dtype.kind in "iu"
                and not (self.padding and name == self.padding.input)
            ):
                counts_up = value.shape[1] > 2 and (np.diff(value) == 1).all()
                peaks[name] = not counts_up, max(int(batch.feed[name].max(initial=0)) for batch, _ in self.probes)
        return max(peaks, key=peaks.__getitem__, default=None)

    @property
    def tokens(self) -> tuple[int, ...] | None:
        """The rows and the tokens of the first batch."""
        name = self.token_ids or (self.padding and self.padding.input)
        return self.probes[0][0].feed[name].shape if name else None

    def rerun(self, changes: Arrays) -> Arrays | None:
        batch = self.probes[0][0]
        try:
            return as_arrays(self.golden(Batch(batch.samples, {**batch.feed, **changes})))
        except (CannotRun, InputError):  # the model does not take the changed inputs, which is no fault of the data
            return None

    @cached_property
    def shortened(self) -> Arrays | None:
        """The outputs with one token fewer. None for a model of a fixed length."""
        feed = self.probes[0][0].feed
        return self.rerun({name: value[:, :-1] for name, value in feed.items() if value.shape[:2] == self.tokens})


class _Output:
    def __init__(self, name: str, model: _Probed) -> None:
        self._name, self._model = name, model
        self._values = [outputs[name] for _, outputs in model.probes if name in outputs]
        self._shape, self._is_float = self._values[0].shape, self._values[0].dtype.kind == "f"
        self._head = model.structure.heads.get(name, "other")

    def task(self, own: TaskKind | None, general: TaskKind | None) -> Task:
        """`own` was asked for this output, and `general` for all."""
        if (kind := own or general) is not None and self._fits(kind):
            return self._as(kind, "--task says so")
        if own is not None:
            raise InputError(f"--task {own} cannot judge {self._name}, which has shape {list(self._shape)}.")
        return self._inferred()

    def _fits(self, kind: TaskKind) -> bool:
        has_vectors = self._is_float and len(self._shape) > 0 and self._shape[self._class_axis] > 1
        return (
            kind == "tensor"
            or has_vectors
            or (kind == "classes" and not self._is_float)
            or (kind == "detections" and bool(self._shape))
        )

    def _inferred(self) -> Task:
        rank = len(self._shape)
        if self._head == "selection" and rank:
            return self._as("detections", "its rows are picked by their scores")
        if not self._is_float:
            if self._values[0].dtype in (np.int8, np.uint8):
                return self._as("tensor", "it holds 8-bit codes")
            return self._as("classes", "it holds indices or labels")
        if rank < 2 or not self._fits("classes") or not all(value.size for value in self._values):
            return self._as("tensor", "it has no axis of classes or features")
        if self._is_vocabulary:
            return self._as("tokens", "its last axis is as long as the vocabulary")
        if self._is_probabilities and self._head in ("softmax", "other"):
            return self._as("classes", "it holds probabilities")
        has_tokens = self._model.token_ids is not None and self._token_axis == 1
        if rank == 2 and self._token_axis is None and self._has_unit_length:
            return self._as("embedding", "its vectors have length 1")
        if (
            _EMBEDDING.search(self._name)
            and not _SCORES.search(self._name)
            and (rank == 2 or (rank == 3 and has_tokens))
        ):
            return self._as("embedding", "it is named like one")
        if rank == 3 and has_tokens and self._head == "normalization":
            is_real = max(self._model.structure.vocabularies, default=0) >= _REAL_VOCABULARY
            return self._as("embedding", "it is a normalized vector for each token", is_guess=not is_real)
        if rank <= 3 and (self._head == "softmax" or (self._head == "linear" and _SCORES.search(self._name))):
            return self._as("classes", "it ends in a softmax" if self._head == "softmax" else "it is named like scores")
        if self._head == "linear" and (rank == 2 or (rank == 3 and has_tokens)):
            if self._one_stands_out:
                return self._as("classes", "it comes from a linear layer, and one score stands out")
            return self._as("classes", "it comes from a linear layer (a guess, so rel-L2 counts too)", is_guess=True)
        return self._as("tensor", "nothing marks it as scores, tokens, an embedding or detections")

    def _as(self, kind: TaskKind, reason: str, is_guess: bool = False) -> Task:
        task = Task(kind, reason, is_guess=is_guess, token_axis=self._token_axis)
        if kind == "detections":
            return replace(task, measure="unmatched", axis=self._row_axis, token_axis=None)
        if kind == "tensor" or not self._is_float:
            return replace(task, is_trained=kind == "classes")
        if kind == "embedding":
            return replace(task, measure="rel_l2" if is_guess else "cosine_distance", limit=limits.COSINE_DISTANCE)
        logits, decisiveness = self._scores
        is_trained = not is_guess and decisiveness >= limits.DECISIVE
        # Scores that hardly decide have a small KL whatever happens. They get that of noise at the usual tolerance.
        spread = float(np.mean(np.concatenate([np.nanvar(rows, 1) for rows in logits])))
        of_noise = limits.TOLERANCE**2 * spread / 2
        limit = limits.KL if is_trained or not spread > 0 else of_noise if is_guess else min(limits.KL, of_noise)
        return replace(
            task,
            measure="rel_l2" if is_guess else "kl",
            limit=limit,
            is_trained=is_trained,
            axis=self._class_axis,
            is_probabilities=self._is_probabilities,
            token_ids=self._model.token_ids if kind == "tokens" and self._is_causal() else None,
        )

    @property
    def _class_axis(self) -> int:
        return 1 if len(self._shape) >= 4 and self._shape[1] > 1 else -1

    @cached_property
    def _token_axis(self) -> int | None:
        tokens = self._model.tokens
        if tokens is None or tokens[1] < 2 or self._shape[:1] != tokens[:1] or tokens[1] not in self._shape[1:]:
            return None
        if len(self._shape) > 2 and self._shape[1] == tokens[1]:
            return 1
        # A width may equal the length by chance.
        shorter = self._model.shortened
        if shorter is None or self._name not in shorter:
            return self._shape.index(tokens[1], 1) if len(self._shape) > 2 or self._head == "linear" else None
        pairs = enumerate(zip(self._shape, shorter[self._name].shape, strict=False))
        return next((axis for axis, (size, less) in pairs if size != less), None)

    @property
    def _row_axis(self) -> int:
        shapes = [value.shape for value in self._values if value.ndim == len(self._shape)]
        varying = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
        if varying or len(self._shape) == 1:
            return varying[0] if varying else 0
        if self._shape[-1] in _BOX_COLUMNS:
            return len(self._shape) - 2
        return next((axis for axis, size in enumerate(self._shape) if size != 1), len(self._shape) - 1)

    @cached_property
    def _is_probabilities(self) -> bool:
        axis = self._class_axis
        return all(v.min(initial=0) >= 0 and np.allclose(v.sum(axis), 1, atol=1e-3) for v in self._values)

    @property
    def _has_unit_length(self) -> bool:
        return all(np.allclose(np.linalg.norm(value, axis=-1), 1, atol=1e-3) for value in self._values)

    @property
    def _is_vocabulary(self) -> bool:
        ids, width = self._model.token_ids, self._shape[-1]
        if (
            ids is None
            or len(self._shape) > 3
            or self._head == "normalization"
            or self._token_axis == len(self._shape) - 1
        ):
            return False
        if width <= max(batch.feed[ids].max(initial=0) for batch, _ in self._model.probes):
            return False
        tables = self._model.structure.vocabularies
        is_table = any(_SMALLEST_VOCABULARY <= rows <= width <= _VOCABULARY_PADDING * rows for rows in tables)
        # An encoder's width may be that of its table of positions.
        if self._head in ("linear", "softmax"):
            return is_table or (width >= 4 * _REAL_VOCABULARY and len(self._shape) == 3)
        return is_table and bool(_SCORES.search(self._name))

    @cached_property
    def _scores(self) -> tuple[list[np.ndarray], float]:
        """Each probe's rows of logits, with NaN for those that are masked, and how far from even they decide."""
        logits, shares, padding = [], [], self._model.padding
        for (batch, _), value in zip(self._model.probes, self._values, strict=False):
            kept = along(padding.positions(batch.feed) if padding else None, value.shape, self._token_axis)
            with np.errstate(all="ignore"):
                scores = np.log(value) if self._is_probabilities else value
                scores = scores if kept is None else np.where(kept, scores, -np.inf)
                rows = np.moveaxis(scores, self._class_axis, -1).reshape(-1, value.shape[self._class_axis])
                rows = rows[np.isfinite(rows.max(1))][:: max(1, rows.size // _ENOUGH_VALUES)]
                rows = np.where(rows > rows.max(1, keepdims=True, initial=-np.inf) - limits.MASKED_LOGIT, rows, np.nan)
                p = probabilities(np.nan_to_num(rows, nan=-np.inf))
                entropy = -np.sum(p * np.log(p), 1, where=p > 0)
                shares.append(1 - entropy / np.log(np.maximum(np.isfinite(rows).sum(1), 2)))
            logits.append(rows)
        if not sum(map(len, logits)):
            return [np.zeros((1, 1))], 0.0
        return logits, float(np.mean(np.concatenate(shares)))

    @property
    def _one_stands_out(self) -> bool:
        """As in a trained classifier, and neither in a regression nor in random weights."""
        rows = np.concatenate([rows for rows in self._scores[0] if rows.shape[1] == self._scores[0][0].shape[1]])
        if rows.shape[1] < 3 or self._scores[1] < limits.DECISIVE or np.isnan(rows).any():
            return False
        ranked = np.sort(rows, 1)
        gaps = (ranked[:, -1] - ranked[:, -2]) / np.maximum(ranked[:, :-1].std(1), 1e-30)
        return len(set(rows.argmax(1))) > 1 and bool(np.median(gaps) >= limits.CLEAR_WINNER)

    def _is_causal(self) -> bool:
        """A model that sees later tokens does not predict the next one, and has no perplexity."""
        ids = self._model.token_ids
        if ids is None or len(self._shape) != 3 or self._token_axis != 1:
            return False
        feed, padding = self._model.probes[0][0].feed, self._model.padding
        kept = padding.positions(feed) if padding else None
        last = self._shape[1] - 1 - (0 if kept is None else int(kept[0, ::-1].argmax()))
        changed = feed[ids].copy()
        changed[0, last] = int(not changed[0, last])
        outputs = self._model.rerun({ids: changed})
        earlier = (0, slice(last))
        return outputs is not None and np.allclose(outputs[self._name][earlier], self._values[0][earlier], 1e-4, 1e-4)
