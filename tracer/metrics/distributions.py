"""Scores as distributions over classes or tokens: KL from FP32's, and the likelihood of the next token."""

import numpy as np

from tracer.core.tasks import Task

# Sums for one sample. "nll" is the negative log-likelihood of the next tokens.
DIVERGENCES = ("distributions", "kl", "predicted", "nll_golden", "nll")
# One position of a language model: the tokens that FP32 and the run rank first.
TOKEN = np.dtype([*((name, np.int32) for name in ("sample", "position", "expected", "chosen")), ("kl", np.float32)])

_PIECE = 2**17  # values at a time
_LARGEST_QUICK_SHIFT = 30  # past this, a class that FP32 gives no weight could count
_UINT8_STEP = 1 / 255


def probabilities(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def _log_sum_exp(logits: np.ndarray) -> np.ndarray:
    peak = logits.max(-1, keepdims=True)
    return np.log(np.exp(logits - peak).sum(-1)) + peak[:, 0]


class Distributions:
    """Of one golden output. `kept` broadcasts over it, and `token_ids` has the shape of its leading axes.

    For a piece of a window, `token_ids` has one more column, and -1 at padding.
    """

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
        self._next = np.full(len(self._logits), -1)  # the token that each predicts, where there is one
        if token_ids is not None and token_ids.shape == leading:
            token_ids = np.pad(np.where(counted, token_ids, -1), ((0, 0), (0, 1)), constant_values=-1)
        if token_ids is not None and token_ids[:, 1:].shape == leading:
            following = token_ids[:, 1:].reshape(-1)[self._counted]
            self._next = np.where(following < self._logits.shape[1], following, -1)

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

    def chances(self, scores: np.ndarray, row: int) -> np.ndarray:
        """Returns the distributions of one sample."""
        return probabilities(self._logits_of(scores)[self._sample == row])

    def count(self, got: np.ndarray, into: np.ndarray) -> np.ndarray:
        """Fills the DIVERGENCES of each row, and returns a TOKEN for each distribution. Its sample is its row."""
        logits, step = self._logits_of(got), max(1, _PIECE // self._logits.shape[1])
        tokens, (nll_golden, nll) = np.zeros(len(logits), TOKEN), np.zeros((2, len(logits)))
        kl = np.zeros(len(logits))
        with np.errstate(all="ignore"):
            for start in range(0, len(logits), step):  # in pieces, so that no copy of the logits is made
                part = slice(start, start + step)
                kl[part], nll_golden[part], nll[part] = _divergences(self._logits[part], logits[part], self._next[part])
                if self._task.kind == "tokens":
                    tokens["expected"][part], tokens["chosen"][part] = (
                        self._logits[part].argmax(1),
                        logits[part].argmax(1),
                    )
        is_defined, predicts = ~np.isnan(nll_golden), self._next >= 0  # FP32 itself may mask a whole row
        tokens["kl"] = kl = np.where(is_defined, np.maximum(kl, 0), 0)
        into["distributions"] = np.bincount(self._sample, is_defined, self._rows)
        into["kl"] = np.bincount(self._sample, kl, self._rows)
        into["predicted"] = np.bincount(self._sample, predicts, self._rows)
        into["nll_golden"], into["nll"] = (
            np.bincount(self._sample[predicts], side[predicts], self._rows) for side in (nll_golden, nll)
        )
        tokens["sample"], tokens["position"] = divmod(
            np.flatnonzero(self._counted), max(self._counted.size // self._rows, 1)
        )
        return tokens[is_defined]


def _divergences(golden: np.ndarray, logits: np.ndarray, following: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each row: the KL, and the negative log-likelihood of the next token in FP32 and in the run."""
    at_next, peaks = (np.arange(len(golden)), following), golden.max(1, keepdims=True)
    p = np.exp(golden - peaks)
    totals = p.sum(1, keepdims=True)
    p /= totals
    nll_golden = (np.log(totals) + peaks)[:, 0] - golden[at_next]
    # Worked from the shift of the logits about its mean, so that a small KL keeps its digits.
    shifts = logits - golden
    if np.isnan(shifts.max()):  # where both have a mask of -inf
        shifts[logits == golden] = 0
    shifts -= np.vecdot(p, shifts)[:, None]
    is_large = ~(np.maximum(shifts.max(1), -shifts.min(1)) < _LARGEST_QUICK_SHIFT)
    nll = nll_golden - shifts[at_next].astype(np.float64)
    kl = np.log1p(np.vecdot(p, np.expm1(shifts, out=shifts))).astype(np.float64)
    nll += kl
    if is_large.any():
        ours, theirs = (side[is_large].astype(np.float64) for side in (golden, logits))
        ours, theirs = ours - _log_sum_exp(ours)[:, None], theirs - _log_sum_exp(theirs)[:, None]
        kl[is_large] = np.sum(np.exp(ours) * (ours - theirs), 1, where=np.exp(ours) > 0)
        nll[is_large] = -theirs[np.arange(len(theirs)), following[is_large]]
    return kl, nll_golden, nll
