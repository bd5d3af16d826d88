"""The answer is a text: from the scores of a CTC head, from a decoder's token ids, or as the model spells it.

The smooth loss of a CTC head is its KL divergence. Blanks agree by themselves, so its limit shrinks with their share.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracer.core.protocols import Arrays
from tracer.core.tasks import Task
from tracer.metrics.distributions import Distributions
from tracer.metrics.limits import Limit, on_answers
from tracer.metrics.losses import Losses
from tracer.metrics.probing import ProbedOutput
from tracer.metrics.tasks.reading import Clue, GoldenOutput, Likelihood, Reading, Settings
from tracer.metrics.views import Answers, ViewedSample, compared

_WER, _WER_FLOOR = 0.06, 0.18
_TOKEN_ERRORS, _TOKEN_ERRORS_FLOOR = 0.02, 0.1  # where the words are not known; a word has several tokens
_KL = 0.1  # for each frame that is no blank: the smooth loss at which about that many words change
_FEWEST_FRAMES, _BLANK_SHARE = 16, 0.3  # a CTC head gives the blank in 40% to 90% of its frames
_SPACES = re.compile("[|▁Ġ]|<space>")
# Chinese, Japanese and Thai are written without spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
WRITTEN = Task("transcript", "it is what the decoder writes by itself", "wer", _WER, is_trained=True)


class Transcript(Reading):
    main = "wer"
    defaults = {"blank": None}  # noqa: RUF012

    def __init__(self, golden: GoldenOutput, task: Task) -> None:
        super().__init__(golden, task)
        self.words = self.decode(golden.outputs[golden.name])
        is_scores = golden.values.dtype.kind == "f"
        self._distributions = (
            Distributions(golden.values, task, len(golden.samples), golden.kept, None) if is_scores else None
        )

    @classmethod
    def clue(cls, output: ProbedOutput) -> Clue | None:
        if output.is_text:
            texts = (str(text) for _, outputs in output.model.probes for text in outputs[output.name].flat)
            is_prose = any(len(_WORD.findall(text)) > 3 for text in texts)
            return Clue(Likelihood.CERTAIN, "it holds text") if is_prose else None
        if output.rank != 3 or not output.is_regular or output.shape[-1] < 3 or output.model.token_ids is not None:
            return None
        chosen = output.table().argmax(1)
        blank = int(np.bincount(chosen).argmax())
        is_long = max(output.shape[:2]) >= _FEWEST_FRAMES
        if not is_long or not _BLANK_SHARE <= np.mean(chosen == blank) < 1:
            return None
        if not output.is_decisive and not output.has_clear_winner:
            return None
        is_head = output.head in ("linear", "softmax") or output.is_probabilities
        if is_head and blank in (0, output.shape[-1] - 1) and len(set(chosen.tolist())) > 2:
            return Clue(Likelihood.LIKELY, f"class {blank} fills most frames, as the blank of a CTC head does")
        return Clue(Likelihood.PLAUSIBLE if is_head else Likelihood.POSSIBLE, f"class {blank} fills most frames")

    @classmethod
    def fit(cls, output: ProbedOutput, settings: Settings) -> Task | None:
        if not output.is_text and output.rank == 1 + output.is_float and output.shape[0] == 1:
            return None  # one token for each sample is a class
        if not output.is_float:
            blank = None if settings["blank"] is None else int(settings["blank"])
            return replace(WRITTEN, reason="", blank=blank)
        if output.rank not in (2, 3) or not output.has_vectors or not output.values[0].size:
            return None
        declared, chosen = output.declared, output.table().argmax(1)
        blanks = (settings["blank"], declared.blank, np.bincount(chosen).argmax())
        blank = int(next(one for one in blanks if one is not None))
        task = Task("transcript", measure="kl", blank=blank, is_probabilities=output.is_probabilities)
        names = declared.names if 0 <= output.shape[-1] - len(declared.names) <= 2 else ()
        return replace(task, limit=_KL * max(float(np.mean(chosen != blank)), 0.02), names=names)

    @classmethod
    def limits(cls, task: Task, tolerance: float) -> list[Limit]:
        if task.names or task.blank is None:
            return [on_answers("wer", _WER, _WER_FLOOR, tolerance)]
        return [on_answers("wer", _TOKEN_ERRORS, _TOKEN_ERRORS_FLOOR, tolerance)]

    def decode(self, values: np.ndarray) -> list[list[str]]:
        """Returns the words of each text. A negative id is padding."""
        if values.dtype.kind in "OUS":
            return [_WORD.findall(text.decode() if isinstance(text, bytes) else str(text)) for text in values.flat]
        ids = values
        if values.dtype.kind == "f":
            kept = self.golden.kept
            ids = values.argmax(-1) if kept is None else np.where(kept[..., 0], values.argmax(-1), -1)
            batch = max((len(value) for value in self.golden.feed.values() if value.ndim), default=1)
            if ids.ndim == 2 and ids.shape[0] != batch and ids.shape[1] == batch:  # the frames come first
                ids = ids.T
        return (
            [self._spelled(row) for row in np.atleast_2d(ids).reshape(-1, ids.shape[-1] if ids.ndim else 1)]
            if ids.size
            else [[] for _ in self.golden.samples]
        )

    def _spelled(self, ids: np.ndarray) -> list[str]:
        tokens = collapsed(ids, self.task)
        if self.task.names:
            return _WORD.findall(spelled(tokens, self.task))
        if self.golden.spell is not None and self.task.blank is None:
            return _WORD.findall(self.golden.spell(tokens))
        return [f"[{token}]" for token in tokens]

    def comparable(self, got: np.ndarray) -> np.ndarray:
        """A decoder's texts may have any length."""
        shape = self.golden.values.shape
        if got.dtype.kind != "i" or not got.ndim or got.shape[:-1] != shape[:-1]:
            return got
        fitted = np.full(shape, -1, got.dtype)
        fitted[..., : got.shape[-1]] = got[..., : shape[-1]]
        return fitted

    def compare(self, got: np.ndarray, outputs: Arrays, rows: np.ndarray) -> None:
        words, fold, labels = self.decode(outputs[self.golden.name]), self.golden.fold, self.golden.labels
        pairs = list(zip(self.words, words, strict=True))
        rows["answers"] = fold(np.array([len(ours) for ours, _ in pairs]))
        rows["changed"] = fold(np.array([edit_distance(*pair) for pair in pairs]))
        rows["loss"], rows["weight"] = rows["changed"], np.maximum(rows["answers"], 1)
        if self._distributions is not None:
            self._distributions.count(got, rows)
        if labels is not None and labels.dtype.kind in "OU" and labels.size == len(pairs):
            truths = [_plain(_WORD.findall(str(label))) for label in labels.flat]
            rows["labelled"] = fold(np.array([len(truth) for truth in truths]))
            for column, texts in (("right_golden", self.words), ("right", words)):
                wrong = [edit_distance(truth, _plain(text)) for truth, text in zip(truths, texts, strict=True)]
                rows[column] = rows["labelled"] - fold(np.array(wrong))

    def view(self, sample: ViewedSample) -> Answers:
        return compared(self.words[sample.at], self.decode(sample.outputs[self.golden.name])[sample.at])

    @classmethod
    def losses(cls, task: Task, measure: str, rows: np.ndarray, details: np.ndarray | None) -> Losses | None:
        if measure != "wer":
            return None
        # Words where FP32 has none are errors too.
        return Losses(rows["changed"], rows["answers"] if rows["answers"].any() else rows["changed"], float, "share")


def collapsed(ids: np.ndarray, task: Task) -> list[int]:
    """Returns the tokens without padding, and for a CTC head without blanks and repeats."""
    if task.blank is not None:
        ids = ids[(np.diff(ids, prepend=-1) != 0) & (ids != task.blank)]
    return ids[ids >= 0].tolist()


def spelled(tokens: Sequence[int], task: Task) -> str:
    return _SPACES.sub(" ", "".join(task.names[token] if token < len(task.names) else f"[{token}]" for token in tokens))


def _plain(words: Sequence[str]) -> list[str]:
    """Labels are compared without case and punctuation, as is usual for speech."""
    return [word for word in (re.sub(r"[^\w']", "", word.casefold()) for word in words) if word]


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    """Returns the fewest words to insert, delete or replace."""
    if first == second:
        return 0
    others, steps = np.array(second, object), np.arange(len(second) + 1)
    row = steps
    for count, word in enumerate(first, 1):
        row = np.concatenate([[count], np.minimum(row[1:] + 1, row[:-1] + (others != word))])
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])
