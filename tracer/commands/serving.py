"""What a trace adds for a model that generates: its files, its decode steps, and the text that comes out."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from reports.records.tokens import Generation
from reports.records.trace import TraceReport
from tracer.analysis.generation import generation_warnings, side_by_side
from tracer.analysis.serving import with_serving
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays
from tracer.core.tasks import Spell
from tracer.data.raw import chat_prompts
from tracer.data.sources import clips_in, is_text
from tracer.execution.candidates import Candidate
from tracer.execution.decoding import unpadded
from tracer.execution.judge import Judge
from tracer.metrics.tasks.transcript import collapsed, spelled

_MOST_PROMPTS, _PROMPT_TOKENS, _SHOWN_CHARACTERS = 8, 32, 80
_MOST_TRANSCRIPTS, _MOST_CTC_CLIPS = 32, 4  # The second need runs of their own.
_END = -1  # in place of a stop token


def require_generating(judge: Judge, candidate: Candidate) -> None:
    is_speech = bool(clips_in(judge.request.data))
    if (
        judge.request.generate
        and not is_speech
        and (judge.reference.decoder() is None or judge.decoder(candidate) is None)
    ):
        raise InputError(
            "--generate needs a language model that has a cache of its own, as the model and as the target, or an "
            "emulated recipe. Leave it out."
        )


def as_served(judge: Judge, candidate: Candidate, report: TraceReport, spell: Spell) -> TraceReport:
    kl = next((output.kl for output in report.outputs if output.task == "tokens"), None)
    report = with_serving(report, candidate.faults, judge.decoding(candidate, kl))
    try:
        found = tuple(_transcripts(judge, candidate, report, spell))
        found = found or (tuple(_generations(judge, candidate, spell)) if judge.request.generate else ())
    except CannotRun as error:
        return replace(report, not_checked=(*report.not_checked, f"No text was generated: {error}."))
    return replace(report, generations=found, warnings=(*report.warnings, *generation_warnings(found)))


def _transcripts(judge: Judge, candidate: Candidate, report: TraceReport, spell: Spell) -> Iterator[Generation]:
    """Those of an encoder-decoder, or of a CTC head on audio."""
    data, clips = candidate.data, clips_in(judge.request.data)
    if (found := judge.transcripts(candidate)) is not None:
        texts, spell_answer = dict(found.texts), judge.reference.spell_answer or spell
    elif clips and (output := next((one for one in report.outputs if one.task == "transcript"), None)):
        runners, task = (judge.reference.golden(), candidate.runner()), judge.tasks().of(output.name)
        batches = (data.load((sample,)) for sample in range(min(len(data), _MOST_CTC_CLIPS)))
        texts = {
            batch.samples[0]: tuple((collapsed(run(batch)[output.name][0].argmax(-1), task), True) for run in runners)  # type: ignore[misc]
            for batch in batches
        }
        spell_answer = partial(spelled, task=task)
    else:
        return
    by_difference = sorted(texts, key=lambda sample: texts[sample][0] == texts[sample][1])
    for sample in sorted(by_difference[:_MOST_TRANSCRIPTS]):
        ids = data.load((sample,)).feed.get("input_ids")
        prompt = data.files[data.position(sample)].name if clips else "" if ids is None else spell(ids[0].tolist())
        ours, theirs = (([*tokens, _END] if is_over else tokens, is_over) for tokens, is_over in texts[sample])
        yield side_by_side(data.position(sample), _shortened(prompt), ours, theirs, spell_answer)


def _generations(judge: Judge, candidate: Candidate, spell: Spell) -> Iterator[Generation]:
    model, target, most = judge.reference.decoder(), judge.decoder(candidate), judge.request.generate
    assert model is not None and target is not None and most
    prompts = _prompts(judge, candidate, spell)
    for done, (sample, (text, feed)) in enumerate(prompts.items()):
        judge.progress("Generating", done, len(prompts))
        yield side_by_side(sample, _shortened(text), model.generate(feed, most), target.generate(feed, most), spell)


def _prompts(judge: Judge, candidate: Candidate, spell: Spell) -> dict[int, tuple[str, Arrays]]:
    """A chat up to its last question, or else the start of a sample."""
    count, data = min(len(candidate.data), _MOST_PROMPTS), judge.request.data
    if is_text(data) and (chats := chat_prompts(Path(str(data)).expanduser(), count, judge.processor)):
        return dict(enumerate(chats))
    feeds = (unpadded(candidate.data, sample) for sample in range(count))
    starts = ({name: one[:, :_PROMPT_TOKENS] for name, one in feed.items()} for feed in feeds)
    return {candidate.data.position(at): (spell(one["input_ids"][0].tolist()), one) for at, one in enumerate(starts)}


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"…{text[-_SHOWN_CHARACTERS:]}"
