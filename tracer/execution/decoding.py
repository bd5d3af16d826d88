"""Decoding is another program than prefill, with other kernels and a cache. This runs it, and judges it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from reports.records.tokens import Decoding
from tracer.core.decoding import DecodeGap, Decoder
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Data

_TOKENS, _MOST_STEPS, _MOST_ROWS = 32, 16, 4  # that are decoded: in all, in one sample, and the samples
_SAMPLES_A_ROW, _PREFILL_TOKENS = 4, 1024  # which bound the cost of filling the cache
_LEAST_EXCESS = 0.1  # of the limit on KL; two sound bf16 kernels differ by under 0.02 of it
_STANDARD_ERRORS, _CLEARLY = 3, 2  # decoding is worse if by so many standard errors, or by this factor


@dataclass(frozen=True)
class DecodeResult:
    record: Decoding | None = None
    evidence: str = ""  # a clause, where decoding is worse than prefill
    fault: str | None = None  # the same, where that takes the KL past its limit
    note: str | None = None
    gaps: Callable[[], Sequence[DecodeGap]] = tuple  # it costs runs, which only a trace needs


def not_decoded(why: object) -> DecodeResult:
    return DecodeResult(note=f"Decoding was not run, so a fault that only cached steps show is not seen: {why}.")


def unpadded(data: Data, sample: int) -> dict[str, np.ndarray]:
    """One sample as one row."""
    feed = dict(data.load(data.split([sample], 1)[0]).feed)
    shape = feed["input_ids"].shape
    kept = feed.get("attention_mask", np.ones(shape))[0] != 0
    return {name: one[:1, kept] if one.shape == shape else one for name, one in feed.items()}


def _windows(data: Data) -> tuple[Arrays, int]:
    """Some samples, cut to one length, and how many steps each gets."""
    feeds = [unpadded(data, sample) for sample in range(min(_MOST_ROWS, math.ceil(len(data) / _SAMPLES_A_ROW)))]
    feeds.sort(key=lambda feed: -feed["input_ids"].size)
    longest = feeds[0]["input_ids"].size
    if any(one.shape != (1, longest) for one in feeds[0].values()):  # such as an image, which cannot be cut
        return feeds[0], min(_MOST_STEPS // 4, longest - 2)
    feeds = [feed for feed in feeds if 2 * feed["input_ids"].size > longest][: max(1, _PREFILL_TOKENS // longest)]
    length = feeds[-1]["input_ids"].size
    joined = {name: np.concatenate([feed[name][:, :length] for feed in feeds]) for name in feeds[0]}
    return joined, min(_MOST_STEPS, _TOKENS // len(feeds), length - 2)


def _divergences(golden: np.ndarray, logits: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        ours, theirs = (log_softmax(one.astype(np.float64), -1) for one in (golden, logits))
        return np.nan_to_num(
            np.sum(np.exp(ours) * (ours - theirs), -1, where=np.exp(ours) > 0), nan=np.inf, posinf=np.inf
        )


def _excess(decoded: np.ndarray, prefilled: np.ndarray, limit: float) -> float:
    """The KL that decoding adds, or 0 where that may be chance."""
    if not np.isfinite(decoded).all():
        return math.inf
    added = (decoded - prefilled).reshape(-1)
    is_shown = added.mean() > _STANDARD_ERRORS * added.std() / math.sqrt(added.size)
    is_large = decoded.mean() > _CLEARLY * prefilled.mean()
    return float(added.mean()) if (is_shown or is_large) and added.mean() > _LEAST_EXCESS * limit else 0.0


def check_decoding(model: Decoder, target: Decoder, data: Data, limit: float, prefill_kl: float) -> DecodeResult:
    """`prefill_kl` is that of all tokens. What decoding adds to it is held to the `limit`."""
    feed, steps = _windows(data)
    if steps < 1:
        return not_decoded("the samples are too short")
    try:
        golden, before = model.prefill(feed, steps), target.prefill(feed, steps)
    except CannotRun as error:
        return not_decoded(error)
    if golden.shape != before.shape or not np.isfinite(prefilled := _divergences(golden, before)).all():
        return DecodeResult()  # prefill is broken already
    failure = None
    try:
        decoded = _divergences(golden, target.decode(feed, steps))
    except CannotRun as error:
        failure, decoded = error, np.full_like(prefilled, np.inf)
    kl, excess = float(decoded.mean()), _excess(decoded, prefilled, limit)
    record = Decoding(
        samples=len(golden), steps=steps, kl=kl if math.isfinite(kl) else None, prefill_kl=float(prefilled.mean())
    )
    if not excess:
        return DecodeResult(record)
    try:
        own = float(_divergences(golden, model.decode(feed, steps)).mean())
    except CannotRun as error:
        return not_decoded(f"in the FP32 model, {error}")
    if own > excess / _CLEARLY:
        return not_decoded(f"the FP32 model's own decode steps differ from its prefill, by a KL of {own:.2g}")
    what = f"have a KL of {kl:.2g}" if math.isfinite(kl) else f"fail ({failure})" if failure else "are not finite"
    text = f"decode steps on the target's own cache {what}, where prefill has {prefilled.mean():.2g} on those tokens"
    worst = int(decoded.mean(1).argmax())
    row = {name: one[worst : worst + 1] if len(golden) > 1 else one for name, one in feed.items()}

    def gaps() -> Sequence[DecodeGap]:
        try:
            return target.gaps(row, steps)
        except CannotRun:
            return ()

    return DecodeResult(record, text, text if prefill_kl + excess > limit else None, gaps=gaps)
