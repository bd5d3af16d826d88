"""The FP32 model on its first samples: the facts from which each task tells whether an output may be its kind."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tracer.core.errors import CannotRun, InputError, unusable_data
from tracer.core.long_logits import LongLogits, whole
from tracer.core.protocols import Arrays, Batch, Data, Runner
from tracer.core.tasks import Declared, Padding, Structure
from tracer.metrics.comparing import as_arrays
from tracer.metrics.distributions import probabilities
from tracer.metrics.padding import along

SCORE_NAMES = "logit|prob|score|class|softmax"
_PROBED_SAMPLES, _ENOUGH_VALUES = 8, 2**20
_PROBED_TOKENS = 64
_MASKED_LOGIT = 1e3  # a score this far under the best is a mask
# Trained classifiers and language models have 0.5 to 0.95: one less their entropy, as a share of the most there can be.
_DECISIVE = 0.4
_CLEAR_WINNER = 1.5  # its lead, in standard deviations of the other scores; random scores have about 0.5
_LARGEST_OFFSET = 10  # in standard deviations; values further from 0 are in kelvin or the like, and are no logits

Probe = tuple[Batch, Arrays]


def run_probes(data: Data, golden: Runner) -> list[Probe]:
    probes: list[Probe] = []
    for samples in data.split(range(min(len(data), _PROBED_SAMPLES)), 1):
        try:
            probes.append(_probe(data.load(samples), golden))
        except CannotRun as error:
            raise unusable_data(map(data.position, samples), error) from None
        if sum(value.size for _, outputs in probes for value in as_arrays(outputs).values()) > _ENOUGH_VALUES:
            break
    return probes


def _probe(batch: Batch, golden: Runner) -> Probe:
    """A long window's first tokens tell as much as all of them."""
    outputs = golden(batch)
    if (logits := next((one for one in outputs.values() if isinstance(one, LongLogits)), None)) is None:
        return batch, outputs
    start = int(np.argmax(batch.feed.get("attention_mask", np.ones((1, 1)))[0] != 0))
    tokens = slice(start, start + _PROBED_TOKENS)
    feed = {name: one[:, tokens] if one.shape[:2] == logits.shape[:2] else one for name, one in batch.feed.items()}
    with suppress(CannotRun):  # An image's tokens cannot be cut.
        batch, outputs = (short := replace(batch, feed=feed)), golden(short)
    return batch, {name: whole(one) for name, one in outputs.items()}


@dataclass(frozen=True)
class ProbedModel:
    probes: Sequence[Probe]
    golden: Runner
    structure: Structure
    padding: Padding | None

    @cached_property
    def outputs(self) -> dict[str, "ProbedOutput"]:
        return {name: ProbedOutput(name, self) for name in as_arrays(self.probes[0][1])}

    @property
    def feed(self) -> Arrays:
        return self.probes[0][0].feed

    @cached_property
    def token_ids(self) -> str | None:
        """The integer input of [batch, tokens] that reaches furthest. Positions, which only count up, come last."""
        peaks = {}
        for name, value in self.feed.items():
            is_mask = self.padding and name == self.padding.input
            if value.ndim == 2 and value.size and value.dtype.kind in "iu" and not is_mask:
                counts_up = value.shape[1] > 2 and (np.diff(value) == 1).all()
                peaks[name] = not counts_up, max(int(batch.feed[name].max(initial=0)) for batch, _ in self.probes)
        return max(peaks, key=peaks.__getitem__, default=None)

    @property
    def tokens(self) -> tuple[int, ...] | None:
        """The rows and the tokens of the first batch."""
        name = self.token_ids or (self.padding and self.padding.input)
        return self.feed[name].shape if name else None

    def rerun(self, changes: Arrays) -> Arrays | None:
        batch = self.probes[0][0]
        try:
            return as_arrays(self.golden(Batch(batch.samples, {**batch.feed, **changes})))
        except (CannotRun, InputError):  # the model does not take the changed inputs, which is no fault of the data
            return None

    @cached_property
    def shortened(self) -> Arrays | None:
        """The outputs with one token fewer, or None for a model of a fixed length."""
        return self.rerun({name: value[:, :-1] for name, value in self.feed.items() if value.shape[:2] == self.tokens})


class ProbedOutput:
    def __init__(self, name: str, model: ProbedModel) -> None:
        self.name, self.model = name, model
        found = (as_arrays({name: outputs[name]}) for _, outputs in model.probes if name in outputs)
        self.values = [arrays[name] for arrays in found if arrays]
        self.shape, self.is_float = self.values[0].shape, self.values[0].dtype.kind == "f"
        self.rank, self.head = len(self.shape), model.structure.heads.get(name, "other")
        self.is_text = getattr(model.probes[0][1][name], "dtype", np.dtype(float)).kind in "OUS"

    @property
    def declared(self) -> Declared:
        return self.model.structure.declared

    def is_named(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.name, re.IGNORECASE))

    @cached_property
    def is_regular(self) -> bool:
        """Whether it holds finite floats of one rank, so that their values can be looked at."""
        return self.is_float and all(v.size and v.ndim == self.rank and np.isfinite(v).all() for v in self.values)

    def table(self, axis: int = -1) -> np.ndarray:
        """Returns the values of all probes as rows, with `axis` as the columns. Padding is left out."""
        width, rows = self.shape[axis], []
        for (batch, _), value in zip(self.model.probes, self.values, strict=False):
            if value.ndim == self.rank and value.shape[axis] == width:
                moved, kept = np.moveaxis(value, axis, -1), self.kept(batch, value)
                is_masked = kept is not None and kept.shape[axis] == 1
                rows.append(
                    moved[np.moveaxis(np.broadcast_to(kept, value.shape), axis, -1)[..., 0]]
                    if kept is not None and is_masked
                    else moved
                )
        return np.concatenate([part.reshape(-1, width) for part in rows])

    def kept(self, batch: Batch, value: np.ndarray) -> np.ndarray | None:
        padding = self.model.padding
        return along(padding.positions(batch.feed) if padding else None, value.shape, self.token_axis)

    @cached_property
    def is_within_0_and_1(self) -> bool:
        return all(value.min(initial=0) >= 0 and value.max(initial=0) <= 1 for value in self.values)

    @property
    def class_axis(self) -> int:
        return 1 if self.rank >= 4 and self.shape[1] > 1 else -1

    @property
    def channel_axis(self) -> int:
        """Of maps. The channels come first unless the shape shows that they come last."""
        if self.rank != 4 or self.shape[2] == self.shape[3]:
            return 1
        return -1 if self.shape[1] == self.shape[2] or self.shape[3] < self.shape[1] else 1

    @property
    def has_vectors(self) -> bool:
        return self.is_float and self.rank > 0 and self.shape[self.class_axis] > 1

    @property
    def has_tokens(self) -> bool:
        return self.model.token_ids is not None and self.token_axis == 1

    @cached_property
    def token_axis(self) -> int | None:
        tokens = self.model.tokens
        if tokens is None or tokens[1] < 2 or self.shape[:1] != tokens[:1] or tokens[1] not in self.shape[1:]:
            return None
        if self.rank > 2 and self.shape[1] == tokens[1]:
            return 1
        # A width may equal the length by chance.
        shorter = self.model.shortened
        if shorter is None or self.name not in shorter:
            return self.shape.index(tokens[1], 1) if self.rank > 2 or self.head == "linear" else None
        pairs = enumerate(zip(self.shape, shorter[self.name].shape, strict=False))
        return next((axis for axis, (size, less) in pairs if size != less), None)

    def sums_to_one(self, axis: int) -> bool:
        return all(v.min(initial=0) >= 0 and np.allclose(v.sum(axis), 1, atol=1e-3) for v in self.values)

    @cached_property
    def is_probabilities(self) -> bool:
        return self.sums_to_one(self.class_axis)

    @cached_property
    def logits(self) -> list[np.ndarray]:
        """Each probe's rows of scores along the class axis, with NaN for those that are masked."""
        found = []
        for (batch, _), value in zip(self.model.probes, self.values, strict=False):
            kept = self.kept(batch, value)
            with np.errstate(all="ignore"):
                scores = np.log(value) if self.is_probabilities else value
                scores = scores if kept is None else np.where(kept, scores, -np.inf)
                rows = np.moveaxis(scores, self.class_axis, -1).reshape(-1, value.shape[self.class_axis])
                rows = rows[np.isfinite(rows.max(1))][:: max(1, rows.size // _ENOUGH_VALUES)]
                found.append(np.where(rows > rows.max(1, keepdims=True, initial=-np.inf) - _MASKED_LOGIT, rows, np.nan))
        return found if sum(map(len, found)) else [np.zeros((1, 1))]

    @cached_property
    def is_decisive(self) -> bool:
        """Whether its scores are far from even, as those of a trained model are."""
        if self.logits[0].shape == (1, 1):
            return False
        shares = []
        with np.errstate(all="ignore"):
            for rows in self.logits:
                p = probabilities(np.nan_to_num(rows, nan=-np.inf))
                entropy = -np.sum(p * np.log(p), 1, where=p > 0)
                shares.append(1 - entropy / np.log(np.maximum(np.isfinite(rows).sum(1), 2)))
        return bool(np.mean(np.concatenate(shares)) >= _DECISIVE)

    @cached_property
    def has_clear_winner(self) -> bool:
        """That is so in a trained classifier, and neither in a regression nor with random weights."""
        rows = np.concatenate([rows for rows in self.logits if rows.shape[1] == self.logits[0].shape[1]])
        if rows.shape[1] < 3 or np.isnan(rows).any() or abs(rows.mean()) > _LARGEST_OFFSET * rows.std():
            return False
        ranked = np.sort(rows, 1)
        gaps = (ranked[:, -1] - ranked[:, -2]) / np.maximum(ranked[:, :-1].std(1), 1e-30)
        return len(set(rows.argmax(1))) > 1 and bool(np.median(gaps) >= _CLEAR_WINNER)

    @property
    def one_stands_out(self) -> bool:
        return self.is_decisive and self.has_clear_winner

    @cached_property
    def has_offsets(self) -> bool:
        """Whether its typical column lies far from 0, for how little it varies."""
        table = self.table()
        return len(table) > 2 and bool(np.median(np.abs(table.mean(0)) - _LARGEST_OFFSET * table.std(0)) > 0)

    @cached_property
    def is_causal(self) -> bool:
        """Whether a change of the last token leaves the earlier positions as they are."""
        ids, feed, padding = self.model.token_ids, self.model.feed, self.model.padding
        if ids is None or self.rank != 3 or self.token_axis != 1:
            return False
        kept = padding.positions(feed) if padding else None
        last = self.shape[1] - 1 - (0 if kept is None else int(kept[0, ::-1].argmax()))
        changed = feed[ids].copy()
        changed[0, last] = int(not changed[0, last])
        outputs = self.model.rerun({ids: changed})
        earlier = (0, slice(last))
        return outputs is not None and np.allclose(outputs[self.name][earlier], self.values[0][earlier], 1e-4, 1e-4)
