"""Scores a long window's logits piece by piece, and joins the sums into those of the whole."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracer.core.long_logits import at_positions
from tracer.core.tasks import Task
from tracer.metrics.output_scores import OutputScores
from tracer.metrics.stats import MOMENTS, Rows, Sums, largest_of, powers_of, total
from tracer.metrics.tasks.reading import GoldenOutput


def piece_of(golden: GoldenOutput, task: Task, positions: np.ndarray) -> GoldenOutput:
    """Its token ids reach one position further, since the last logits predict that token. Padding has -1 there."""
    feed, labels, kept, leading = dict(golden.feed), golden.labels, golden.kept, golden.values.shape[:2]
    if (ids := feed.pop(task.token_ids or "", None)) is not None and ids.shape == leading:
        ids = np.pad(
            np.where(True if kept is None else kept[..., 0], ids.astype(np.int64), -1),
            ((0, 0), (0, 1)),
            constant_values=-1,
        )
        feed[task.token_ids or ""] = ids[:, positions[0] : positions[-1] + 2]
    return replace(
        golden,
        values=at_positions(golden.values, positions),
        feed=feed,
        kept=None if kept is None else at_positions(kept, positions),
        labels=labels.reshape(leading)[:, positions]
        if labels is not None and labels.size == np.prod(leading)
        else None,
        start=int(positions[0]),
    )


def joined_pieces(pieces: Sequence[OutputScores]) -> OutputScores:
    """Each piece has a row for every sample of the batch."""
    stacked = np.stack([piece.rows for piece in pieces], 1)
    rows = stacked[:, 0].copy()
    for name in set(rows.dtype.names or ()) - {*(MOMENTS.names or ()), "sample"}:
        rows[name] = stacked[name].sum(1)
    for at, own in enumerate(stacked):
        pooled = Sums.pooled(own)
        for name in MOMENTS.names or ():
            rows[name][at] = getattr(pooled, name)
    with np.errstate(all="ignore"):
        sizes = np.where(rows["error"] > 0, np.sqrt(rows["error"] / powers_of(rows)), 0)
    sizes[rows["nan_count"] + rows["inf_count"] > 0] = np.inf
    sums = replace(
        total(piece.sums for piece in pieces), worst_samples=largest_of(sizes, rows["sample"].astype(int).tolist())
    )
    tokens = [part for piece in pieces for part in piece.details.parts]
    details = (
        Rows((np.sort(np.concatenate(tokens), order=["sample", "position"]),))
        if tokens and not sums.is_broken
        else Rows()
    )
    return OutputScores(pieces[0].task, sums, Rows((rows,)), details=details)
