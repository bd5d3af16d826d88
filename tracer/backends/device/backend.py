"""What the commands ask of callbacks, dumps and captures. A device is judged by the recipe that it is held to."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from emulators.floats import BF16, FP16, FloatRounder
from emulators.recipes import NAMED_RECIPES, Recipe
from reports.records.provenance import Provenance
from reports.text import abridged
from tracer.backends.device import CAPTURE, DUMP
from tracer.backends.device.callback import CallbackTarget
from tracer.backends.device.capturing import write_capture
from tracer.backends.device.dump_target import DumpTarget
from tracer.backends.device.dumps import Dump, is_free_running, samples_in, singly
from tracer.backends.device.stored import CaptureReference
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError, Skipped
from tracer.core.protocols import Arrays, Batch, Model, Step
from tracer.core.request import Given, Request
from tracer.core.writer import Writer
from tracer.data import Dataset
from tracer.execution.backend import Backend
from tracer.execution.candidates import Candidate
from tracer.execution.judge import Judge
from tracer.execution.opener import FP32, Opener
from tracer.planning.arguments import PlanOptions
from tracer.planning.offers import PlanningBackend

_MOST_REASONS = 4
_FEWEST_VALUES = 8  # fewer may lie on a grid by chance


class CallbackBackend(Backend):
    def open(self, request: Request, stem: str | None = None) -> Candidate:
        return _open_device(self.opener, request)


class DumpBackend(PlanningBackend):
    def check(self, request: Request, is_whole: bool) -> Collection[str]:
        if not is_free_running(request.backend_options.get("dump_mode")) and is_whole:
            raise InputError(
                "A teacher-forced dump holds no result of the whole model to judge. "
                "Give a free-running one, or examine this one with `tracer trace`."
            )
        if is_whole and request.model.kind is CAPTURE:
            raise InputError("A capture runs nothing. Compare the dump with the model itself, or use `tracer trace`.")
        return ["dump_mode"]

    def fit(self, data: Dataset, target: Given) -> Dataset:
        """A sample that a dump lacks would count as one without error."""
        return singly(data).first(samples_in(target.value))

    def open(self, request: Request, stem: str | None = None) -> Candidate:
        if request.target and isinstance(reference := self.opener.reference, CaptureReference):
            return reference.with_dump(request.target.value, is_free_running(request.backend_options.get("dump_mode")))
        return _open_device(self.opener, request)

    def advise_plan(self, request: Request, candidate: Candidate) -> None:
        return None

    def offer_plan(self, judge: Judge, options: PlanOptions, writer: Writer) -> NoReturn:
        raise InputError("A dump cannot be run again with other units in float. Plan with a callback, or a --recipe.")


class CaptureBackend(Backend):
    def open_reference(self) -> CaptureReference:
        request = self.opener.request
        if request.data is not None or request.recipe is not None:
            raise InputError("A capture holds its own data and emulation. Leave --data and --recipe out.")
        if not self.opener.targets or any(target.kind is not DUMP for target in self.opener.targets):
            raise InputError("A capture can only be compared with a dump. Give that folder as --target, or the model.")
        for name in request.settings.keys() & {"mask", "random", "batch_size"}:
            raise InputError(
                f"A capture runs nothing, so {request.option(name).flag_for(name)} cannot apply. Leave it out."
            )
        return CaptureReference(request.model.value, request.samples)

    def fit(self, data: Dataset, target: Given) -> Dataset:
        return singly(data)

    def save(self, case: Case, provenance: Provenance, is_emulated: bool, folder: Path) -> None:
        write_capture(case, provenance, is_emulated, folder, self.opener.progress)


def _open_device(opener: Opener, request: Request) -> Candidate:
    """A callback or a dump says nothing of its formats. Without a recipe, it is held to the one that it writes."""
    assert request.target is not None
    source, kind, recipe, data = request.target.value, request.target.kind.name, request.recipe, opener.reference.data
    callback = None if request.target.kind is DUMP else CallbackTarget(source)
    blocks = callback.blocks if callback else ()
    opener.reference.keep_taps_whole()
    model, setup = opener.emulating(recipe or FP32, blocks)
    device = callback or Dump(source, model, data)
    look = FirstLook(
        model, data.first_batch(), device.taps if isinstance(device, Dump) else device.run_unit, device.label
    )
    notes = []
    if recipe is None:
        model, setup = opener.emulating(recipe := look.recipe, blocks)
        notes.append(
            f"No recipe was given. The target's results are {recipe.name} values, so it is held to "
            f"{recipe.name}. Say what the device should compute with --recipe."
        )
    if isinstance(device, Dump):
        target = DumpTarget(
            device, is_free_running(request.backend_options.get("dump_mode")), model, setup.points, data
        )
        notes += [*look.failures(), *target.notes]
        setup = replace(setup, target=target, not_checked=(*setup.not_checked, *target.not_checked))
    else:
        setup = replace(setup, target=device, not_checked=(*setup.not_checked, *look.skips(), *look.failures()))
    case = Case(model, replace(setup, runtime=f"a {kind}"), data)
    candidate = Candidate(
        kind=kind,
        label=device.label,
        runtime=case.setup.runtime,
        data=data,
        open_case=lambda: case,
        recipe=recipe,
        notes=tuple(notes),
    )
    return opener.held_to(candidate, request.recipe)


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
            notes.append(f"Not run on the target: {abridged(names, 1)}, since {reason}.")
        return notes


def _narrowest(values: object) -> str | None:
    if not isinstance(values, np.ndarray) or values.dtype != np.float32 or values.size < _FEWEST_VALUES:
        return None
    fitting = (f.name for f in (BF16, FP16) if np.array_equal(FloatRounder(f).round(values), values, equal_nan=True))
    return next(fitting, "fp32")
