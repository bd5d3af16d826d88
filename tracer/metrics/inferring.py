"""Works out each output's task: from the user, from the model's files, or by weighing the readings that fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np

from reports.records.measures import TaskKind
from tracer.core.errors import InputError
from tracer.core.protocols import Data, Runner
from tracer.core.request import listed
from tracer.core.tasks import Pooling, Spell, Structure, Task, Tasks
from tracer.metrics.padding import find_padding
from tracer.metrics.probing import ProbedModel, ProbedOutput, run_probes
from tracer.metrics.tasks import READINGS
from tracer.metrics.tasks.reading import Clue, Likelihood, Settings

KINDS: tuple[TaskKind, ...] = get_args(TaskKind)
_POOLINGS: tuple[Pooling, ...] = get_args(Pooling)
_INNER_NAMES = "hidden|attention|past|present|cache|pooler"
# These tasks read so little of an output that its plain values are another reading.
_TENSOR_RIVALS = ("segmentation", "keypoints", "multilabel", "ranking")


@dataclass(frozen=True)
class AskedTask:
    kind: TaskKind
    settings: Settings = field(default_factory=dict)


AskedTasks = Mapping[str | None, AskedTask]  # None stands for every output


def read_tasks(given: str | Sequence[str] | Mapping[str, str] | None, pooling: str | None = None) -> AskedTasks:
    """Reads each `[OUTPUT:]TASK[:SETTING=VALUE,...]`. A pooling makes the task an embedding."""
    texts = [f"{output}:{task}" for output, task in given.items()] if isinstance(given, Mapping) else listed(given)
    asked: dict[str | None, AskedTask] = {}
    for text in map(str, texts):
        rest, _, last = text.rpartition(":")
        settings, (output, _, word) = (last, rest.rpartition(":")) if "=" in last else ("", (rest, "", last))
        plain = word.strip().casefold().replace("-", "").replace("_", "").rstrip("s")
        kind = next((kind for kind in KINDS if kind.rstrip("s") == plain), None)
        if kind is None:
            raise InputError(f"There is no task {word or text!r}. Give one of {', '.join(KINDS)}, or OUTPUT:TASK.")
        asked[output.strip() or None] = AskedTask(
            kind, dict(_read_setting(kind, one) for one in settings.split(",") if one.strip())
        )
    if pooling is not None:
        if asked and all(task.kind != "embedding" for task in asked.values()):
            raise InputError("--pooling is for an embedding, and --task names none. Leave one of them out.")
        setting = dict([_read_setting("embedding", f"pooling={pooling}")])
        for name, task in (asked or {None: AskedTask("embedding")}).items():
            asked[name] = replace(task, settings=setting | dict(task.settings)) if task.kind == "embedding" else task
    return asked


def _read_setting(kind: TaskKind, text: str) -> tuple[str, float | str]:
    name, _, word = (part.strip().casefold() for part in text.partition("="))
    if name not in (known := READINGS[kind].defaults):
        choices = f"It takes: {', '.join(known)}" if known else "It takes none"
        raise InputError(f"--task {kind} has no setting {name!r}. {choices}.")
    if name == "pooling":
        if word not in _POOLINGS:
            raise InputError(f"There is no pooling {word!r}. Give one of {', '.join(_POOLINGS)}.")
        return name, word
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    is_share = name in ("score", "nms", "iou") or (name == "threshold" and kind != "keypoints")
    if not math.isfinite(value) or value < 0 or (is_share and value > 1):
        raise InputError(
            f"--task {kind} cannot use {name}={word}. Give a number {'from 0 to 1' if is_share else 'of 0 or more'}."
        )
    return name, value


def infer_tasks(
    data: Data, golden: Runner, structure: Structure, asked: AskedTasks, mask: str | None, spell: Spell | None = None
) -> Tasks:
    model = ProbedModel(run_probes(data, golden), golden, structure, find_padding(data, golden, mask))
    if unknown := [name for name in asked if name is not None and name not in model.outputs]:
        raise InputError(f"--task names {unknown[0]!r}, which is no output. The model has: {', '.join(model.outputs)}.")
    tasks = {name: _task_of(output, asked.get(name), asked.get(None)) for name, output in model.outputs.items()}
    if (general := asked.get(None)) and all(task.kind != general.kind for task in tasks.values()):
        raise InputError(
            f"No output has a shape that --task {general.kind} can judge. Leave it out, or choose another."
        )
    for name, output in model.outputs.items():
        if (aside := _set_aside(output, tasks)) and (name not in asked or aside.kind == "detections"):
            tasks[name] = replace(aside, is_judged=False, token_axis=output.token_axis)
    return Tasks(tasks, model.padding, spell)


def _set_aside(output: ProbedOutput, tasks: Mapping[str, Task]) -> Task | None:
    """Returns a task for an output that is no answer by itself, and only has to be finite."""
    others = {name: task for name, task in tasks.items() if name != output.name and task.is_judged}
    kind = tasks[output.name].kind
    if scores := [name for name, task in others.items() if task.layout and task.layout.boxes == output.name]:
        return Task("detections", f"its boxes are judged with the scores in {scores[0]}")
    if kind in ("tensor", "embedding") and any(task.kind == "tokens" for task in others.values()):
        return Task(reason="it is state or a hidden value beside the logits")
    decoded = [name for name, task in others.items() if task.kind in ("detections", "transcript", "segmentation")]
    if output.is_named(_INNER_NAMES) and any(not output.model.outputs[name].is_named(_INNER_NAMES) for name in decoded):
        return Task(reason="it is a hidden value beside the answer")
    if output.is_named("pooler") and any(task.pooling and not task.rivals for task in others.values()):
        return Task(reason="the embedding is pooled from the tokens")
    return None


@np.errstate(all="ignore")  # FP32 itself may give infinities
def _task_of(output: ProbedOutput, own: AskedTask | None, general: AskedTask | None) -> Task:
    """`own` was asked for this output, and `general` for all."""
    if (asked := own or general) and (task := _fitted(output, asked.kind, "--task says so", asked.settings)):
        return task
    if own is not None:
        raise InputError(f"--task {own.kind} cannot judge {output.name}, which has shape {list(output.shape)}.")
    return _declared(output) or _weighed(output)


def _fitted(output: ProbedOutput, kind: TaskKind, reason: str, settings: Settings | None = None) -> Task | None:
    reading = READINGS[kind]
    if (task := reading.fit(output, {**reading.defaults, **(settings or {})})) is None:
        return None
    token_axis = None if kind == "detections" else output.token_axis
    rivals = tuple(replace(rival, token_axis=token_axis) for rival in task.rivals)
    names = task.names or (output.declared.names if output.declared.kind == kind != "transcript" else ())
    return replace(task, reason=reason, token_axis=token_axis, rivals=rivals, names=names)


def _declared(output: ProbedOutput) -> Task | None:
    """A file counts only for an output that it fits, since it may lie beside another model."""
    declared = output.declared
    if declared.kind is None or not output.is_float or not output.rank:
        return None
    widths = (output.shape[-1] if output.rank > 1 else 1, output.shape[output.class_axis])
    if declared.width not in (None, *widths) or (declared.kind != "embedding" and output.is_named(_INNER_NAMES)):
        return None
    ranks = {"segmentation": (4, 5), "keypoints": (4,), "transcript": (3,), "detections": (3,), "embedding": (2, 3)}
    if output.rank not in ranks.get(declared.kind, (1, 2, 3)):
        return None
    task = _fitted(output, declared.kind, f"{declared.source} says so")
    return None if task and task.kind == "detections" and task.layout is None else task


def _weighed(output: ProbedOutput) -> Task:
    """Returns the likeliest reading. Unless it is certain, the others that fit are its rivals."""
    clues: dict[TaskKind, Clue] = {}
    for kind, reading in READINGS.items():
        if clue := reading.clue(output):
            clues[kind] = clue
            if clue.likelihood == Likelihood.CERTAIN:
                clues = {kind: clue}
                break
    tasks = []
    for kind, clue in sorted(clues.items(), key=lambda entry: -entry[1].likelihood):
        if task := _fitted(output, kind, clue.reason, clue.settings):
            tasks.append(replace(task, is_plausible=clue.likelihood >= Likelihood.PLAUSIBLE))
    first, *others = tasks or [Task(token_axis=output.token_axis)]
    if not output.is_float:
        return first
    is_sparse = first.kind in _TENSOR_RIVALS
    rivals = (
        replace(one, rivals=())
        for one in others
        if (one.kind != "tensor" and not one.is_guess) or (one.kind == "tensor" and is_sparse)
    )
    return replace(first, rivals=(*first.rivals, *rivals))
