"""Puts a callback or a dump together with the recipe that it is judged by."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from emulators.floats import BF16, FP16, FloatRounder
from emulators.recipes import NAMED_RECIPES, ROLES, Recipe, Rule
from reports.records.provenance import TargetKind
from tracer.backends.device.callback import CallbackTarget
from tracer.backends.device.dump_target import DumpTarget
from tracer.backends.device.dumps import Dump, is_dump, is_free_running
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError, Skipped
from tracer.core.protocols import Arrays, Batch, Model, Setup, Step
from tracer.data import Dataset
from tracer.execution.candidates import Candidate

FP32 = Recipe("fp32", (Rule(dict.fromkeys(ROLES)),))
_MOST_REASONS = 4
_FEWEST_VALUES = 8  # fewer may lie on a grid by chance


def open_device(
    source: Any,
    dump_mode: str | None,
    recipe: Recipe | None,
    emulating: Callable[[Recipe, tuple[str, ...]], tuple[Model, Setup]],
    data: Dataset,
) -> Candidate:
    """A callback or a dump says nothing of its formats. Without a recipe, it is held to the one that it writes."""
    callback = None if is_dump(source) else CallbackTarget(source)
    blocks = callback.blocks if callback else ()
    model, setup = emulating(recipe or FP32, blocks)
    device = callback or Dump(source, model, data)
    look = FirstLook(
        model, data.first_batch(), device.taps if isinstance(device, Dump) else device.run_unit, device.label
    )
    notes = []
    if recipe is None:
        model, setup = emulating(recipe := look.recipe, blocks)
        notes.append(
            f"No recipe was given. The target's results are {recipe.name} values, so it is held to "
            f"{recipe.name}. Say what the device should compute with --recipe."
        )
    kind: TargetKind = "dump" if isinstance(device, Dump) else "callback"
    if isinstance(device, Dump):
        target = DumpTarget(device, is_free_running(dump_mode), model, setup.points, data)
        notes += [*look.failures(), *target.notes]
        setup = replace(setup, target=target, not_checked=(*setup.not_checked, *target.not_checked))
    else:
        setup = replace(setup, target=device, not_checked=(*setup.not_checked, *look.skips(), *look.failures()))
    case = Case(model, replace(setup, runtime=f"a {kind}"), data)
    return Candidate(
        kind=kind,
        label=device.label,
        runtime=case.setup.runtime,
        data=data,
        open_case=lambda: case,
        recipe=recipe,
        notes=tuple(notes),
    )


class FirstLook:
    """What a device makes of one batch."""

    def __init__(self, model: Model, batch: Batch, run_unit: Callable[[Step], Arrays], label: str) -> None:
        self._formats: Counter[str] = Counter()
        self._failures: dict[str, str] = {}
        self._ran: list[str] = []
        self._skipped: list[str] = []

        def visit(step: Step) -> None:
            try:
                taps = run_unit(step)
            except Skipped:
                self._skipped.append(step.unit.name)
                return
            except CannotRun as error:
                self._failures[step.unit.name] = str(error)
                return
            self._ran.append(step.unit.name)
            for name, values in taps.items():
                if _narrowest(step.outputs[name]) == "fp32" and (found := _narrowest(values)):
                    self._formats[found] += 1

        try:
            model.golden(batch, visit)
        except CannotRun as error:
            raise InputError(f"The model does not run on the first sample: {error}. Check the data.") from None
        if not self._ran:
            name, reason = next(iter(self._failures.items()), (model.units[0].name, "the callback skips them all"))
            raise InputError(f"The target ({label}) runs none of the units, such as {name}: {reason}. Fix that.")

    @property
    def recipe(self) -> Recipe:
        """The format that most of its results are in."""
        return NAMED_RECIPES.get(max(self._formats, key=self._formats.__getitem__, default=""), FP32)

    def skips(self) -> list[str]:
        if not self._skipped:
            return []
        total = len(self._ran) + len(self._skipped) + len(self._failures)
        return [
            f"The callback skips {len(self._skipped)} of {total} units, such as {self._skipped[0]}. They are emulated "
            "only, and in the target's free run FP32 stands in for them."
        ]

    def failures(self) -> list[str]:
        notes = []
        by_reason: dict[str, list[str]] = {}
        for name, reason in self._failures.items():
            by_reason.setdefault(reason, []).append(name)
        for reason, names in list(by_reason.items())[:_MOST_REASONS]:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            notes.append(f"Not run on the target: {names[0]}{others}, since {reason}.")
        return notes


def _narrowest(values: object) -> str | None:
    if not isinstance(values, np.ndarray) or values.dtype != np.float32 or values.size < _FEWEST_VALUES:
        return None
    fitting = (f.name for f in (BF16, FP16) if np.array_equal(FloatRounder(f).round(values), values, equal_nan=True))
    return next(fitting, "fp32")
