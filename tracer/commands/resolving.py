"""From the keywords of a command to typed requests. No command knows a backend by any other way."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from tracer.backends import KINDS, tensor_files  # noqa: F401  (it brings the readers of its data files)
from tracer.commands.keywords import FORMS, backend_options, options_of
from tracer.core.errors import InputError
from tracer.core.files import StrPath, function_file, is_function_reference
from tracer.core.recipes import read_recipe
from tracer.core.request import OPTIONS, Given, Request, Side, labels_by_output, listed
from tracer.core.unread_formats import refuse_unread_format
from tracer.core.writer import Writer
from tracer.data.sources import is_text
from tracer.execution.opener import backend_class
from tracer.metrics import doubt
from tracer.metrics.goals import Goal, require_means

Keywords = Mapping[str, Any]  # of a command's function, with `model`, `data`, `target` and `recipe` among them
_SOURCES = ("model", "data", "target", "recipe")


def claim(source: object, side: Side) -> Given:
    refuse_unread_format(source, side)
    return Given(source, next(kind for kind in KINDS if kind.claims(source, side)))


def resolve(command: str, keywords: Keywords) -> Request:
    """Returns the request of one target and one recipe, either of which may be None."""
    known = options_of(command)
    for name in keywords.keys() - {*known, *_SOURCES}:
        guess = "".join(f" Did you mean {one!r}?" for one in get_close_matches(name, known, 1))
        raise InputError(f"tracer.{command} has no keyword {name!r}.{guess}")
    given = {name: one for name, one in keywords.items() if name in known and known[name].is_given(one)}
    request = Request(
        claim(keywords["model"], "model"),
        keywords.get("data"),
        backend_options={name: one for name, one in given.items() if name not in (*OPTIONS, *FORMS)},
        known_options=backend_options(),
        **{name: one for name, one in given.items() if name in OPTIONS},
    )
    return paired(request, keywords.get("target"), keywords.get("recipe"))


def paired(request: Request, target: object, recipe: Any) -> Request:
    found = None if recipe is None else read_recipe(recipe)
    return replace(
        request, target=None if target is None else claim(target, "target"), recipe=found, recipe_source=recipe
    )


def configurations(request: Request, targets: Sequence[object], recipes: Sequence[object]) -> list[Request]:
    """Returns a request for each target and each recipe. Each device is held to each recipe."""
    devices = [claim(target, "target").kind.is_device for target in targets]
    pairs = [
        (target, recipe)
        for target, is_device in zip(targets, devices, strict=True)
        for recipe in (is_device and recipes) or [None]
    ]
    pairs += [] if any(devices) else [(None, recipe) for recipe in recipes]
    return [paired(request, *pair) for pair in pairs or [(None, None)]]


def writer_for(*commands: Keywords) -> Writer:
    """Returns a writer that spares every file that these keywords name, and every part of one."""
    names = (*_SOURCES, *(name for name, option in (OPTIONS | backend_options()).items() if option.is_path))
    inputs = [path for keywords in commands for name in names for path in _paths(keywords.get(name))]
    inputs += [path for one in commands for path in _paths([*labels_by_output(one.get("labels")).values()])]

    def parts() -> Iterator[Path]:
        for keywords in commands:
            for folder in _paths([keywords.get("processor"), *inputs]):  # The Hub's cache keeps links in its folders.
                yield from folder.glob("*") if folder.is_dir() else ()
            for file in filter(Path.is_file, _paths([keywords.get("model"), *listed(keywords.get("target"))])):
                yield from backend_class(claim(file, "model").kind).parts_of(file)

    return Writer(inputs, parts)


def _paths(given: object) -> list[Path]:
    named: list[StrPath] = [one for one in listed(given) if isinstance(one, str | os.PathLike) and os.fspath(one)]
    paths = (Path(os.path.expanduser(function_file(one) if is_function_reference(one) else one)) for one in named)
    return [path for path in paths if os.path.exists(path)]


def require_means_of(request: Request, goals: Sequence[Goal]) -> None:
    """Fails before the work starts if a goal cannot be judged with what was given. Text may bring its own labels."""
    has_labels = request.labels is not None or is_text(request.data)
    require_means(goals, has_labels=has_labels, has_metric=request.metric is not None)
    for goal in (goal for goal in goals if request.confidence is not None and doubt.is_extreme(goal.measure)):
        raise InputError(
            f"The goal {goal} is about the worst case, which no number of samples can bound. "
            "Leave --confidence out, or give a goal on a mean or a share."
        )
