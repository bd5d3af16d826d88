"""What a trace adds for a model that generates: its files, its decode steps, and the text that comes out."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from reports.records.tokens import Generation
from reports.records.trace import TraceReport
from tracer.analysis.generation import generation_warnings, side_by_side
from tracer.analysis.serving import with_serving
from tracer.core.errors import CannotRun, InputError
from tracer.core.protocols import Arrays
from tracer.core.tasks import Spell
from tracer.data.raw import chat_prompts
from tracer.data.sources import is_text
from tracer.execution.candidates import Candidate
from tracer.execution.decoding import unpadded
from tracer.execution.judge import Judge

_MOST_PROMPTS, _PROMPT_TOKENS, _SHOWN_CHARACTERS = 8, 32, 80


def require_generating(judge: Judge, candidate: Candidate) -> None:
    if judge.request.generate and (judge.reference.decoder() is None or judge.decoder(candidate) is None):
        raise InputError(
            "--generate needs a language model that has a cache of its own, as the model and as the target, or an "
            "emulated recipe. Leave it out."
        )


def as_served(judge: Judge, candidate: Candidate, report: TraceReport, spell: Spell) -> TraceReport:
    kl = next((output.kl for output in report.outputs if output.task == "tokens"), None)
    report = with_serving(report, candidate.faults, judge.decoding(candidate, kl))
    try:
        found = tuple(_generations(judge, candidate, spell)) if judge.request.generate else ()
    except CannotRun as error:
        return replace(report, not_checked=(*report.not_checked, f"No text was generated: {error}."))
    return replace(report, generations=found, warnings=(*report.warnings, *generation_warnings(found)))


def _generations(judge: Judge, candidate: Candidate, spell: Spell) -> Iterator[Generation]:
    model, target, most = judge.reference.decoder(), judge.decoder(candidate), judge.request.generate
    assert model is not None and target is not None and most
    prompts = _prompts(judge, candidate, spell)
    for sample, (text, feed) in enumerate(prompts):
        judge.progress("Generating", sample, len(prompts))
        shown = text if len(text) <= _SHOWN_CHARACTERS else f"…{text[-_SHOWN_CHARACTERS:]}"
        yield side_by_side(sample, shown, model.generate(feed, most), target.generate(feed, most), spell)


def _prompts(judge: Judge, candidate: Candidate, spell: Spell) -> list[tuple[str, Arrays]]:
    """A chat up to its last question, or else the start of a sample."""
    count, data = min(len(candidate.data), _MOST_PROMPTS), judge.request.data
    if is_text(data) and (chats := chat_prompts(Path(str(data)).expanduser(), count, judge.processor)):
        return chats
    feeds = (unpadded(candidate.data, sample) for sample in range(count))
    starts = ({name: one[:, :_PROMPT_TOKENS] for name, one in feed.items()} for feed in feeds)
    return [(spell(feed["input_ids"][0].tolist()), feed) for feed in starts]
