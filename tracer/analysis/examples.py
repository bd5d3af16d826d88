"""Runs the worst samples again, and decodes FP32's answer and the target's for a reader."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from reports.records.examples import Answer, Example, Word
from tracer.analysis.survey import unit_by_unit
from tracer.analysis.trials import TrialRunner
from tracer.core.case import Case
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays
from tracer.core.tasks import Spell
from tracer.execution.candidates import golden_outputs
from tracer.metrics.comparing import as_arrays
from tracer.metrics.output_scores import OutputScores
from tracer.metrics.outputs import GoldenOutputs, Scorer
from tracer.metrics.scores import Scores
from tracer.metrics.stats import finite_or_none
from tracer.metrics.tasks import READINGS
from tracer.metrics.views import ViewedSample, png

MOST_EXAMPLES = 100
_SMALLEST_IMAGE, _LONGEST_TEXT = 8, 300
_COLOUR_STEP = 8  # of 256 levels; coarser colours halve a PNG


def worst_examples(runner: TrialRunner, scores: Scores, count: int, spell: Spell | None) -> tuple[Example, ...]:
    """Returns those of the worst output. Each runs in the batch that it was judged in, which may set its scales."""
    case = runner.case
    judged = {name: one for name, one in scores.outputs.items() if one.task.is_judged and one.rows["sample"].min() >= 0}
    if not count or not judged or case.state:
        return ()
    name = max(judged, key=lambda name: judged[name].error.size)
    output, samples = judged[name], judged[name].rows["sample"].astype(int).tolist()
    worst = _worst_rows(output)[:count]
    batch_of = {sample: batch for batch in runner.batches(range(len(case.data))) for sample in batch}
    batches, found = list(dict.fromkeys(batch_of[samples[row]] for row in worst)), {}

    def name_of(row: int) -> str:
        text = _text_of(case, case.data.load(case.data.split([samples[row]], 1)[0]).feed, 0, spell)
        return f'"{text[:80]}"' if text else f"sample {case.data.position(samples[row])}"

    for members, (golden, got) in zip(batches, runner.workers.map("Examples", _both_runs, batches), strict=True):
        batch = case.data.load(members)
        judge = GoldenOutputs(golden, batch, Scorer(case.tasks, with_rivals=False))
        for row in (row for row in worst if samples[row] in members):
            at, details = members.index(samples[row]), output.details.array if output.details.parts else None
            image, value = _image_of(batch.feed, at), as_arrays(got).get(name)
            problem = Answer(words=(Word(output.broken or "the run fails", True),))
            size = None if image is None else (image.shape[0], image.shape[1])
            is_sound = value is not None and not any(
                output.rows[row][key] for key in ("nan_count", "inf_count", "reshaped")
            )
            viewed = ViewedSample(at, np.zeros(0), golden, row, details, name_of, spell or _as_ids, size)
            if value is not None and is_sound:
                answers = judge.view(name, replace(viewed, got=value, outputs=got))
            else:
                answers = judge.view(name, replace(viewed, got=as_arrays(golden)[name], details=None))[0], problem
            tokens = output.tokens.array if output.tokens.parts else None
            found[row] = Example(
                sample=samples[row],
                output=name,
                task=output.task.kind,
                measure=output.error.measure,
                loss=finite_or_none(float(output.by_sample(output.error.measure)[row])) if is_sound else None,
                golden=answers[0],
                target=answers[1],
                text=_text_of(case, batch.feed, at, spell)[:_LONGEST_TEXT],
                image=None if image is None else png(image),
                aspect=size[0] / size[1] if size else 1.0,
                losses_by_position=()
                if tokens is None
                else tuple(tokens["kl"][tokens["sample"] == samples[row]].tolist()),
            )
    return tuple(found[row] for row in worst)


def _worst_rows(output: OutputScores) -> list[int]:
    """Broken samples come first, then those with most changed answers, and then those with the largest smooth loss."""
    rows, sizes = output.rows, output.by_sample(output.error.measure)
    counted = (one.measure for one in READINGS[output.task.kind].limits(output.task, 1) if one.counts_answers)
    losses = output.losses(next(counted, ""))
    changed = np.zeros(len(rows)) if losses is None else losses.sums
    is_broken = rows["nan_count"] + rows["inf_count"] + rows["reshaped"] > 0
    return [
        int(row) for row in np.lexsort((-sizes, -changed, ~is_broken)) if is_broken[row] or sizes[row] or changed[row]
    ]


def _both_runs(case: Case, samples: tuple[int, ...]) -> tuple[Arrays, Arrays]:
    batch, target = case.data.load(samples), case.setup.target
    try:
        got = (
            target.run_end_to_end(batch)
            if target and target.runs_whole
            else unit_by_unit(case.model, case.setup, batch)
        )
    except CannotRun:
        got = {}
    return golden_outputs(case, batch), got


def _as_ids(ids: Sequence[int]) -> str:
    return " ".join(f"[token {one}]" for one in ids)


def _text_of(case: Case, feed: Arrays, at: int, spell: Spell | None) -> str:
    ids = (
        value
        for value in feed.values()
        if value.ndim == 2 and value.dtype.kind in "iu" and value.size and len(value) > at
    )
    tokens, kept = max(ids, key=np.max, default=None), case.tasks.positions(feed)
    if spell is None or tokens is None:
        return ""
    is_padded = kept is not None and kept.shape == tokens.shape
    return spell((tokens[at][kept[at]] if kept is not None and is_padded else tokens[at]).tolist()).strip()


def _image_of(feed: Arrays, at: int) -> np.ndarray | None:
    """Returns the first input that is shaped like images. Stretching each channel roughly undoes its normalization."""
    for value in (
        value for value in feed.values() if value.ndim == 4 and value.dtype.kind in "fiu" and len(value) > at
    ):
        pixels = np.moveaxis(value[at], 0, -1) if value.shape[1] in (1, 3) else value[at]
        if pixels.shape[2] in (1, 3) and min(pixels.shape[:2]) >= _SMALLEST_IMAGE:
            pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
            levels = 255 * (pixels - pixels.min((0, 1))) / np.maximum(np.ptp(pixels, axis=(0, 1)), 1e-30)
            return np.broadcast_to(levels // _COLOUR_STEP * _COLOUR_STEP, (*pixels.shape[:2], 3))
    return None
