"""Scores as distributions over classes or tokens: KL from FP32's, and the likelihood of the next token."""

import numpy as np

from tracer.core.tasks import Task

# Sums for one sample. "nll" is the negative log-likelihood of the next tokens.
DIVERGENCES = ("distributions", "kl", "predicted", "nll_golden", "nll")

_LARGEST_QUICK_SHIFT = 30  # past this, a class that FP32 gives no weight could count
_UINT8_STEP = 1 / 255


def probabilities(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def _log_sum_exp(logits: np.ndarray) -> np.ndarray:
    peak = logits.max(-1, keepdims=True)
    return np.log(np.exp(logits - peak).sum(-1)) + peak[:, 0]


class Distributions:
    """Of one golden output. `kept` broadcasts over it, and `token_ids` has the shape of its leading axes."""

    def __init__(
        self, golden: np.ndarray, task: Task, rows: int, kept: np.ndarray | None, token_ids: np.ndarray | None
    ) -> None:
        self._task, self._rows = task, rows
        # Where the classes are positions, as in question answering, padding is no class.
        self._classes = kept if kept is not None and kept.shape[task.axis] > 1 else None
        leading = np.moveaxis(golden, task.axis, -1).shape[:-1]
        counted = np.ones(leading, bool)
        if kept is not None and self._classes is None:
            counted &= np.moveaxis(kept, task.axis, -1)[..., 0]
        self._counted = counted.reshape(-1)
        self._sample = np.flatnonzero(self._counted) // max(self._counted.size // rows, 1)
        self._golden = golden
        self._logits = self._logits_of(golden)
        with np.errstate(all="ignore"):
            self._p = probabilities(self._logits)
        self._predicted, self._next = np.zeros(0, int), np.zeros(0, int)
        if token_ids is not None and token_ids.shape == leading:
            following = np.roll(np.where(counted, token_ids, -1), -1, 1)
            following[:, -1] = -1
            following = following.reshape(-1)[self._counted]
            self._predicted = np.flatnonzero((following >= 0) & (following < self._logits.shape[1]))
            self._next = following[self._predicted]
        chosen = self._logits[self._predicted]
        self._nll = _log_sum_exp(chosen) - chosen[np.arange(len(chosen)), self._next]

    def _logits_of(self, scores: np.ndarray) -> np.ndarray:
        """A row for each distribution that counts."""
        scores = scores.astype(np.float32, copy=False)
        if self._task.is_probabilities:
            # In 8 bits, 0 stands for anything under one step.
            with np.errstate(divide="ignore"):
                scores = np.log(np.where(scores > 0, scores, np.minimum(self._golden, _UINT8_STEP)))
        if self._classes is not None:
            scores = np.where(self._classes, scores, -np.inf)
        table = np.moveaxis(scores, self._task.axis, -1).reshape(len(self._counted), -1)
        return table if self._counted.all() else table[self._counted]

    def count(self, got: np.ndarray, into: np.ndarray) -> None:
        """Fills the DIVERGENCES of each row."""
        logits, p = self._logits_of(got), self._p
        with np.errstate(all="ignore"):
            # Worked from the shift of the logits about its mean, so that a small KL keeps its digits.
            shifts = np.subtract(logits, self._logits, out=np.zeros_like(p), where=logits != self._logits)
            shifts -= np.vecdot(p, shifts)[:, None]
            is_large = ~(np.abs(shifts).max(1, initial=0) < _LARGEST_QUICK_SHIFT)
            at_next = shifts[self._predicted, self._next].astype(np.float64)
            kl = np.log1p(np.vecdot(p, np.expm1(shifts, out=shifts))).astype(np.float64)
            nll = self._nll - at_next + kl[self._predicted]
            if is_large.any():
                ours, theirs = (side[is_large].astype(np.float64) for side in (self._logits, logits))
                ours, theirs = ours - _log_sum_exp(ours)[:, None], theirs - _log_sum_exp(theirs)[:, None]
                kl[is_large] = np.sum(np.exp(ours) * (ours - theirs), 1, where=np.exp(ours) > 0)
                again = is_large[self._predicted]
                nll[again] = -theirs[np.cumsum(is_large)[self._predicted[again]] - 1, self._next[again]]
        is_defined = np.isfinite(p).all(1)  # FP32 itself may mask a whole row
        predicting = self._sample[self._predicted]
        into["distributions"] = np.bincount(self._sample, is_defined, self._rows)
        into["kl"] = np.bincount(self._sample, np.where(is_defined, np.maximum(kl, 0), 0), self._rows)
        into["predicted"] = np.bincount(predicting, minlength=self._rows)
        into["nll_golden"], into["nll"] = (np.bincount(predicting, side, self._rows) for side in (self._nll, nll))
