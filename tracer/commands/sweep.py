"""`tracer.sweep`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from reports.records.sweep import SweepReport
from tracer.commands.resolving import configurations, require_means_of, resolve
from tracer.commands.saving import Saving
from tracer.commands.suggestions import command_line, offered, other_recipes
from tracer.commands.sweeping.audio import Recorder
from tracer.commands.sweeping.sweeper import Sweeper
from tracer.core.errors import InputError
from tracer.core.files import StrPath
from tracer.core.progress import Progress
from tracer.core.request import listed
from tracer.execution.forecast import announce
from tracer.execution.judge import Judge
from tracer.execution.timing import MAX_BATCH
from tracer.metrics.goals import parse_goals, split_latency

_HIGHEST_SAMPLE_RATE = 1_000_000


def sweep(
    model: Any,
    data: Any,
    *,
    target: Any = (),
    recipe: Any = (),
    goal: str | Sequence[str] = (),
    latency: bool = True,
    latency_batches: Sequence[int] = (),
    keep: StrPath | None = None,
    wav: StrPath | None = None,
    sample_rate: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> SweepReport:
    """Compares recipes and targets with FP32 for size, speed and accuracy.

    Args:
        model: The FP32 model, as for `trace`.
        data: Its inputs, in any form that `trace` takes.
        target: One low-precision model, callback or free-running dump, or a list of them.
        recipe: One recipe, or a list of them. "default" is the usual ones, which are tried if nothing is given.
        goal: One goal or a list, such as "accuracy_drop<=0.01". The fastest row that meets all is recommended.
        latency: Whether to time the models.
        latency_batches: The batch sizes to time. By default 1 and 64, or the batch size if a goal is on latency.
        keep: A folder to save the built models in.
        wav: A folder for each row's audio, which needs `sample_rate`.
        progress: Called with a stage's name, the jobs that are done, and all of its jobs.
        options: The other flags of `tracer sweep`, such as `labels`, `samples` or `json`. docs/api.md lists them.

    Raises:
        InputError: Something given cannot be used. A recipe or target that fails is a row with the reason instead.
    """
    keywords, targets = dict({"key": None}, **options, model=model, data=data), listed(target)
    request, saving = resolve("sweep", keywords), Saving(dict(keywords, target=target, recipe=recipe))
    goals, latency_goal = split_latency(parse_goals(goal or ()))
    if latency_goal is not None and not latency:
        raise InputError(f"The goal {latency_goal} needs the timing. Leave --no-latency out.")
    require_means_of(request, goals)
    named = [source for source in listed(recipe) if not _is_defaults(source)]
    requests, batches = configurations(request, targets, named), _batch_sizes(listed(latency_batches), latency)
    _check_audio(wav, sample_rate)
    with Judge(request, [one.target for one in requests if one.target], progress) as judge:
        if is_default := len(named) < len(listed(recipe)) or not (named or targets):
            requests = configurations(request, targets, [*named, *judge.model_backend.default_recipes()])
        if is_default or keep is not None:  # These are files to deploy, so all of them are built in that form.
            requests = list(map(judge.model_backend.as_file, requests))
        judge.check(requests, is_whole=True)
        announce(judge.reference.forecast("check"), len(requests))
        writer = saving.writer
        sweeper = Sweeper(
            judge=judge,
            writer=writer,
            goals=goals,
            latency_goal=latency_goal,
            latency_batches=batches,
            keep=None if keep is None else writer.make_folder(keep),
            recorder=Recorder(writer, writer.make_folder(wav), sample_rate)
            if wav is not None and sample_rate
            else None,
        )
        report, steps = sweeper.run(requests)
        if not is_default and all(row.error for row in report.rows[1:]):
            flags = {"target": targets, "recipe": named, "goal": report.goals}
            again = offered("Once that is mended, to sweep again", command_line(judge, "sweep", request, **flags))
            report = replace(report, next_commands=(*again, *other_recipes(judge, request, report.goals)))
        if saving.key != options.get("key"):
            note = f'The JSON file holds other things, so the results go under its key "{saving.key}".'
            report = replace(report, notes=(*report.notes, note))
        return saving.finish(report, *steps)


def _is_defaults(source: Any) -> bool:
    return isinstance(source, str) and source.strip().casefold() in ("default", "defaults")


def _batch_sizes(asked: Sequence[int], latency: bool) -> list[int] | None:
    for size in asked:
        if not 1 <= size <= MAX_BATCH:
            raise InputError(f"Cannot time a batch of {size}. Give a size from 1 to {MAX_BATCH:,}.")
    if asked and not latency:
        raise InputError("--latency-batch and --no-latency contradict each other. Give one of them.")
    return sorted(set(asked)) if latency else None


def _check_audio(wav: StrPath | None, sample_rate: int | None) -> None:
    if (wav is None) != (sample_rate is None):
        raise InputError("--wav and --sample-rate go together, as in --wav audio --sample-rate 22050. Give both.")
    if sample_rate is not None and not 1000 <= sample_rate <= _HIGHEST_SAMPLE_RATE:
        raise InputError(f"The sample rate is {sample_rate}. Give it in Hz, such as 22050.")
