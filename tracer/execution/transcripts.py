"""An encoder-decoder is judged by the text that it writes on its own, and not by its logits under FP32's text."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tracer.core.decoding import DECODER_INPUT, MOST_TOKENS, Decoder, Written
from tracer.core.progress import Progress
from tracer.core.protocols import Arrays, Batch, Data
from tracer.core.tasks import Spell, Tasks
from tracer.execution.evaluator import Evaluator
from tracer.metrics.outputs import Scorer
from tracer.metrics.scores import Scores
from tracer.metrics.tasks.transcript import WRITTEN

_OUTPUT = "text"
_SPARE_TOKENS = 16  # A text that passes twice FP32's length by so many is wrong however it goes on, and is cut.


@dataclass(frozen=True)
class Transcripts:
    scores: Scores
    texts: Mapping[int, tuple[Written, Written]]  # by sample: FP32's and the target's, without a stop token


def transcribe(target: Decoder, data: Data, spell: Spell, labels: np.ndarray | None, progress: Progress) -> Transcripts:
    """Raises BrokenModel."""
    texts: dict[int, tuple[Written, Written]] = {}

    def write(batch: Batch) -> Arrays:
        ours = batch.feed[DECODER_INPUT][0].tolist()
        tokens, has_stopped = target.generate(batch.feed, min(2 * len(ours) + _SPARE_TOKENS, MOST_TOKENS))
        tokens = tokens[:-1] if has_stopped else tokens
        texts[batch.samples[0]] = (ours, len(ours) < MOST_TOKENS), (tokens, has_stopped)
        return {_OUTPUT: np.array([tokens])}

    scorer = Scorer(
        Tasks({_OUTPUT: WRITTEN}, spell=spell), {} if labels is None else {_OUTPUT: labels}, for_any_goal=True
    )
    evaluator = Evaluator(data, lambda batch: {_OUTPUT: batch.feed[DECODER_INPUT]}, scorer, progress)
    return Transcripts(evaluator.score("The target's text", write, 1), texts)


def judged_by_text(scores: Scores, text: Scores | None) -> Scores:
    """The logits then only have to be finite."""
    if text is None or scores.failure:
        return scores
    logits = {name: replace(one, task=replace(one.task, is_judged=False)) for name, one in scores.outputs.items()}
    return replace(scores, outputs={**text.outputs, **logits}, labelled=text.labelled)
