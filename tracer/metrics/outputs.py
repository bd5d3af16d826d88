"""Scores the outputs of a run on one batch. Every command's measures come from here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.long_logits import LongLogits, at_positions, pieces_of, whole
from tracer.core.protocols import Arrays, Batch
from tracer.core.tasks import Task, Tasks
from tracer.metrics.channels import Channels
from tracer.metrics.comparing import GoldenTensor, as_arrays
from tracer.metrics.decisions import Decisions, has_decisions
from tracer.metrics.distributions import TOKEN
from tracer.metrics.final_rows import boxes_in, match_rows
from tracer.metrics.long_outputs import joined_pieces, piece_of
from tracer.metrics.output_scores import OutputScores, row_type
from tracer.metrics.padding import along
from tracer.metrics.scores import SAMPLE_ROW, Scores
from tracer.metrics.stats import MOMENTS, Rows
from tracer.metrics.tasks import READINGS
from tracer.metrics.tasks.detections import view_boxes
from tracer.metrics.tasks.reading import GoldenOutput, Reading
from tracer.metrics.user_metric import Metric, Recorded, apply_metric, is_over_data_set
from tracer.metrics.views import Answers, ViewedSample


@dataclass(frozen=True)
class Scorer:
    """What outputs are judged by, besides golden."""

    tasks: Tasks = field(default_factory=Tasks)
    # A row for each sample of the data, by output. Those under None are for whichever output they fit.
    labels: Mapping[str | None, np.ndarray] = field(default_factory=dict)
    metric: Metric | None = None
    for_any_goal: bool = False  # also count what the outputs' tasks do not ask for
    with_rivals: bool = True  # a verdict needs the other readings of an output, and an impact does not

    @staticmethod
    def of(case: Case) -> "Scorer":
        """Returns the scorer for a trace's verdict."""
        return Scorer(case.tasks, case.labels, case.metric)


class GoldenOutputs:
    """One batch's golden outputs, ready to score any number of other runs."""

    def __init__(self, outputs: Arrays, batch: Batch, scorer: Scorer) -> None:
        long = {name for name, value in outputs.items() if _goes_by_pieces(value, scorer.tasks.of(name))}
        outputs = {name: value if name in long else whole(value) for name, value in outputs.items()}
        self._golden, self._batch, self._scorer = outputs, batch, scorer
        self._labels = {name: labels[list(batch.samples)] for name, labels in scorer.labels.items()}
        arrays, tasks = as_arrays(outputs), scorer.tasks
        self._detected = {name: value for name, value in arrays.items() if tasks.of(name).measure == "unmatched"}
        kept, self._outputs = tasks.positions(batch.feed), dict[str, _Output | _LongOutput]()
        for name, value in arrays.items():
            if name not in self._detected:
                is_cut = len(batch.samples) == 1 or value.shape[:1] == (len(batch.samples),)
                golden = GoldenOutput(
                    name,
                    value,
                    outputs,
                    batch.feed,
                    batch.samples if is_cut else (-1,),
                    along(kept, value.shape, tasks.of(name).token_axis),
                    self._labels.get(name, self._labels.get(None)),
                    tasks.spell,
                    scorer.for_any_goal,
                )
                task = tasks.of(name) if scorer.with_rivals else replace(tasks.of(name), rivals=())
                kind = _LongOutput if name in long else _Output
                self._outputs[name] = kind(golden, task, 1 if is_cut else len(batch.samples))
        self._names = list(arrays)

    def judge(self, outputs: Arrays | CannotRun) -> Scores:
        table = np.full(len(self._batch.samples), np.array((0, math.nan, math.nan), SAMPLE_ROW))
        table["sample"] = self._batch.samples
        if isinstance(outputs, CannotRun):
            return Scores(failure=str(outputs), table=Rows((table,)), failed_node=outputs.node)
        got = as_arrays(outputs)
        try:
            found = {name: output.judge(got[name], outputs) for name, output in self._outputs.items() if name in got}
        except CannotRun as error:  # Long logits are computed only now.
            return self.judge(error)
        found |= self._final_rows(got)
        scores = {name: found[name] for name in self._names if name in found}
        metric, recorded = self._scorer.metric, None
        sound = None if any(one.sums.nan_count or one.sums.inf_count for one in scores.values()) else outputs
        if metric is not None and is_over_data_set(metric):
            recorded = Recorded.of(metric, self._batch, self._golden, sound, self._labels)
        elif metric is not None:
            try:
                table["golden_metric"], table["metric"] = apply_metric(
                    metric, self._batch, self._golden, sound, self._labels
                )
            except InputError:
                # A metric that takes FP32's outputs, and fails on another shape, is not at fault.
                if not any(one.mismatch for one in scores.values()):
                    raise
        nan_count = sum(output.nan_count for output in self._outputs.values())
        return Scores(scores, None, Rows((table,)), nan_count, labelled=frozenset(self._labels), recorded=recorded)

    @np.errstate(all="ignore")
    def view(self, name: str, sample: ViewedSample) -> Answers:
        if name in self._outputs:
            return self._outputs[name].view(sample)
        task, part = (
            self._scorer.tasks.of(name),
            slice(sample.at, sample.at + 1) if len(self._batch.samples) > 1 else slice(None),
        )
        axes = {one: self._scorer.tasks.of(one).axis for one in self._detected if one in sample.outputs}
        axes = {
            one: axis
            for one, axis in axes.items()
            if self._detected[one].shape[axis] == self._detected[name].shape[task.axis]
        }
        ours, theirs = (
            boxes_in({one: side[one][part] for one in axes}, axes) for side in (self._detected, sample.outputs)
        )
        return view_boxes(ours, theirs, task, sample.image_size)

    def _final_rows(self, got: Arrays) -> dict[str, OutputScores]:
        """A detector's outputs with as many rows are one table. Values are compared in the rows that match."""
        samples, tables = self._batch.samples, dict[tuple[int, bool], dict[str, int]]()
        for name, value in self._detected.items():
            if name in got and got[name].ndim == value.ndim:
                axis = self._scorer.tasks.of(name).axis % value.ndim
                is_cut = axis > 0 and len(value) == len(got[name]) == len(samples)
                tables.setdefault((value.shape[axis], is_cut or len(samples) == 1), {})[name] = axis
        scores: dict[str, OutputScores] = {}
        for (_, is_cut), axes in tables.items():
            for at, sample in enumerate(samples if is_cut else [-1]):
                part = slice(at, at + 1) if is_cut and len(samples) > 1 else slice(None)
                ours, theirs = ({name: side[name][part] for name in axes} for side in (self._detected, got))
                pairs = match_rows(ours, theirs, axes, self._scorer.tasks.of(next(iter(axes))).settings)
                for name, axis in axes.items():
                    task = self._scorer.tasks.of(name)
                    reference = GoldenTensor(ours[name].take(pairs.golden, axis), (sample,) if is_cut else ())
                    sums, moments = reference.compare_samples(theirs[name].take(pairs.got, axis))
                    if (strays := GoldenTensor(np.zeros_like(theirs[name])).compare(theirs[name])).is_broken:
                        sums = strays  # a NaN matches no row, and must not pass for a missing one
                    rows = _rows_of(moments, (sample,), task)
                    rows["changed"] = pairs.unmatched
                    rows["answers"] = rows["weight"] = 2 * len(pairs.golden) + pairs.unmatched
                    rows["loss"] = pairs.unmatched + 2 * np.sum((1 - pairs.overlaps) ** 2)
                    rows["pairs"], rows["misfit"] = len(pairs.overlaps), np.sum(1 - pairs.overlaps)
                    one = OutputScores(task, sums, Rows((rows,)))
                    scores[name] = scores[name] + one if name in scores else one
        return scores


class _Output:
    @np.errstate(all="ignore")
    def __init__(self, golden: GoldenOutput, task: Task, samples_a_row: int) -> None:
        self._is_codes = task.kind == "tensor" and golden.values.dtype.kind in "iu" and golden.values.itemsize == 1
        values = golden.values.astype(np.float32) if self._is_codes else golden.values
        self._golden, self._samples_a_row, is_float = golden, samples_a_row, values.dtype.kind == "f"
        samples = golden.samples if samples_a_row == 1 else ()
        self._reference = GoldenTensor(values, samples, 0, 1 if values.ndim == 4 else -1, golden.kept)
        is_finite = math.isfinite(sum(self._reference.extremes))
        self.nan_count = int(np.isnan(self._reference.values).sum()) if is_float and not is_finite else 0
        is_plain = task.kind == "tensor" and task.is_judged and is_float and is_finite and values.size > 0
        self._channels = Channels.of(self._reference.values) if is_plain else Channels()
        is_read = task.is_judged and values.size > 0
        self.readings = [
            (READINGS[one.kind] if is_read or one.kind == "transcript" else Reading)(golden, one)
            for one in (task, *task.rivals)
        ]
        self._decisions, axis = None, 1 if values.ndim >= 4 and values.shape[1] > 1 else -1
        is_wanted = golden.for_any_goal or golden.labels is not None
        if (
            is_wanted
            and task.is_judged
            and not self.readings[0].counts_top_class
            and has_decisions(values, len(golden.samples), axis)
        ):
            axis = task.axis if task.kind == "segmentation" and values.ndim > 3 else axis
            self._decisions = Decisions(values, len(golden.samples), axis, golden.kept, golden.labels)

    def judge(self, got: np.ndarray, outputs: Arrays) -> OutputScores:
        got = whole(got)
        got = self.readings[0].comparable(got.astype(np.float32) if self._is_codes else got)
        sums, moments = self._reference.compare_samples(got)
        channels, scores = Channels(), []
        if self._channels.axes and not sums.is_broken:
            with np.errstate(over="ignore"):
                channels = self._channels.with_error(self._reference.shown(got) - self._reference.values)
        for reading in self.readings:
            rows, details = _rows_of(moments, self._golden.samples, reading.task), None
            if sums.shapes:
                rows["reshaped"] = self._samples_a_row
            elif self._decisions is not None and reading is self.readings[0]:
                self._decisions.count(got, rows, True)
            if not sums.shapes and (not sums.is_broken or reading.counts_top_class):
                with np.errstate(all="ignore"):
                    details = reading.compare(got, outputs, rows)
            is_one_decision = bool((rows["decisions"] == self._samples_a_row).all())
            kept = Rows() if details is None or sums.is_broken else Rows((details,))
            scores.append(OutputScores(reading.task, sums, Rows((rows,)), channels, is_one_decision, kept))
        return replace(scores[0], rivals=tuple(scores[1:]))

    def view(self, sample: ViewedSample) -> Answers:
        return self.readings[0].view(replace(sample, got=whole(sample.got)))


def _goes_by_pieces(value: np.ndarray, task: Task) -> bool:
    return isinstance(value, LongLogits) and task.kind == "tokens" and not task.rivals


class _LongOutput:
    def __init__(self, golden: GoldenOutput, task: Task, samples_a_row: int) -> None:
        self._golden, self._task, self._samples_a_row = golden, task, samples_a_row
        self.nan_count = 0  # known once a run has been judged

    def _piece(self, positions: np.ndarray) -> _Output:
        return _Output(piece_of(self._golden, self._task, positions), self._task, self._samples_a_row)

    def judge(self, got: np.ndarray, outputs: Arrays) -> OutputScores:
        pieces, shape, self.nan_count = [], self._golden.values.shape, 0
        for positions in pieces_of(shape):
            piece = self._piece(positions)
            if got.shape != shape:
                scores = piece.judge(np.empty(0), outputs)
                resized = abs(got.size / self._golden.values.size - 1)
                return replace(scores, sums=replace(scores.sums, shapes=(got.shape, shape), resized=resized))
            pieces.append(piece.judge(at_positions(got, positions), outputs))
            self.nan_count += piece.nan_count
        return joined_pieces(pieces)

    def view(self, sample: ViewedSample) -> Answers:
        """Shows the piece with the sample's worst token."""
        tokens = np.zeros(0, TOKEN) if sample.details is None else sample.details
        own = tokens[tokens["sample"] == self._golden.samples[sample.at]]
        worst = own["position"][own["kl"].argmax()] if len(own) else 0
        positions = next(one for one in pieces_of(self._golden.values.shape) if worst <= one[-1])
        return self._piece(positions).view(replace(sample, got=at_positions(sample.got, positions)))


def _rows_of(moments: np.ndarray, samples: tuple[int, ...], task: Task) -> np.ndarray:
    rows = np.zeros(len(moments), row_type(task.kind))
    rows[list(MOMENTS.names or ())], rows["sample"] = moments, samples
    return rows
