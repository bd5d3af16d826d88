"""From what a user gives, paths or live objects, to cases that the analysis can run."""

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from emulators.recipes import Recipe
from reports.records.provenance import Provenance
from tracer.backends.device.callback import CallbackTarget
from tracer.backends.device.devices import FP32, FirstLook
from tracer.backends.device.dump_target import DumpTarget
from tracer.backends.device.dumps import Dump, is_dump, is_free_running, samples_in, singly
from tracer.backends.onnx.opening.file import OnnxFile, OnnxSource, open_onnx
from tracer.backends.onnx.quantize import build_target, is_buildable, needs_calibration, read_recipe
from tracer.backends.onnx.reference import OnnxReference, onnx_source
from tracer.backends.onnx.runtimes.protocols import Runtime
from tracer.backends.onnx.runtimes.providers import choose_runtime
from tracer.backends.onnx.runtimes.sessions import OnnxRuntime, use_custom_ops
from tracer.core import environment
from tracer.core.case import Case
from tracer.core.errors import CannotWrite, InputError
from tracer.core.files import StrPath, is_function_reference
from tracer.core.protocols import InputSpec, Model, Setup
from tracer.data import Dataset, load_data


@dataclass(frozen=True)
class Request:
    model: Any
    data: Any
    target: Any = None
    recipe: Any = None
    samples: int | None = None
    calibration_data: Any = None  # for a target that is built; by default the data
    batch_size: int | None = None
    emulate: bool = False  # build no target from a recipe
    dump_mode: str | None = None
    provider: str | None = None
    session_options: Mapping[str, Any] | None = None
    device: str | None = None
    runtime: str | None = None
    precision_hint: str | None = None
    custom_ops: Sequence[StrPath] = ()


class Reference(Protocol):
    """The FP32 side of a case, in either framework."""

    label: str
    data: Dataset

    def names(self) -> list[tuple[str, str]]:
        """The names and operations that a recipe's rules can match."""

    def emulating(self, recipe: Recipe) -> tuple[Model, Setup]: ...

    def casting(self, recipe: Recipe) -> tuple[Model, Setup] | str | None:
        """With the framework's own cast as the target. Or why that does not run; None if there is none."""

    def exported(self, folder: Path) -> tuple[OnnxSource, Dataset]:
        """The model in ONNX, and the data fitted to that."""

    def against(self, target: OnnxFile, runtime: Runtime) -> tuple[Model, Setup]: ...


def is_module(model: Any) -> bool:
    torch = sys.modules.get("torch")  # a module cannot exist before torch is imported
    return is_function_reference(model) or (torch is not None and isinstance(model, torch.nn.Module))


def is_device(target: Any) -> bool:
    """Whether a target says nothing of its formats: a callback or a dump."""
    return is_function_reference(target) or callable(target) or is_dump(target)


def open_case(request: Request) -> tuple[Case, Provenance]:
    """`setup.target_source` is the target's file or proto, or the cast module. It lasts as long as the target."""
    return open_cases(request, [(request.target, request.recipe)])[0]


def open_cases(request: Request, pairs: Sequence[tuple[Any, Any]]) -> list[tuple[Case, Provenance]]:
    """A case for each target and recipe, in place of the request's own. They share what they can."""
    for target, recipe in pairs:
        _check_pair(target, recipe)
    use_custom_ops(request.custom_ops)
    opener = _Opener(request, [(target, None if recipe is None else read_recipe(recipe)) for target, recipe in pairs])
    return [opener.open(target, recipe) for target, recipe in opener.pairs]


def open_reference(request: Request, one_by_one: bool = False, most_runs: int | None = None) -> Reference:
    def data(specs: Sequence[InputSpec]) -> Dataset:
        loaded = load_data(request.data, specs, samples=request.samples)
        return singly(loaded).first(most_runs) if one_by_one else loaded

    if is_module(request.model):
        from tracer.backends.torch.loading import load_module
        from tracer.backends.torch.reference import TorchReference

        samples = data(())
        return TorchReference(load_module(request.model, request.device), samples, request.batch_size)
    if request.device is not None:
        raise InputError("--device is for PyTorch models. For an ONNX target, choose a --provider.")
    if isinstance(request.model, str | os.PathLike) and Path(request.model).suffix.lower() in (".py", ".pt", ".pth"):
        raise InputError(
            f"{request.model} is no ONNX model. Give a PyTorch model as file.py:function, "
            "where the function builds the module and loads its weights."
        )
    source = open_onnx(given := onnx_source(request.model, "model"), "model")
    return OnnxReference(given, source, data(source.graph.inputs))


def _check_pair(target: Any, recipe: Any) -> None:
    if target is None and recipe is None:
        raise InputError(
            "There is nothing to compare the model with. Give a low-precision model with --target, "
            "or a format to emulate with --recipe, such as --recipe fp16."
        )
    if is_module(target) and not is_function_reference(target):
        raise InputError("A module cannot be a target. Give --recipe bf16 or fp16 to cast the model, or a callback.")
    if isinstance(target, str | os.PathLike) and os.fspath(target).lower().endswith(".py"):
        raise InputError(f"{target} is a Python file. Name the function that runs a unit: {target}:function.")
    if target is not None and recipe is not None and not is_device(target):
        raise InputError("An ONNX target carries its own recipe. Give --target or --recipe, not both.")


class _Opener:
    def __init__(self, request: Request, pairs: Sequence[tuple[Any, Recipe | None]]) -> None:
        self._request, self.pairs = request, pairs
        has_dump = any(is_dump(target) for target, _ in pairs)
        if request.dump_mode is not None and not has_dump:
            raise InputError("--dump-mode describes a dump, and no --target is a folder. Leave it out.")
        self._is_free = has_dump and is_free_running(request.dump_mode)
        self._runtime = choose_runtime(
            request.runtime, request.precision_hint, request.provider, request.session_options
        )
        built = [recipe for target, recipe in pairs if target is None and recipe and self._is_built(recipe)]
        has_file = any(target is not None and not is_device(target) for target, _ in pairs)
        if self._runtime != OnnxRuntime() and not built and not has_file:
            raise InputError("--runtime, --provider and --session-option are for an ONNX target, and none runs.")
        if request.calibration_data is not None and not any(map(needs_calibration, built)):
            raise InputError("--calibration-data is for building a target with --recipe int8. Leave it out.")
        # A sample that a dump lacks would count as one without error.
        counts = [samples_in(target) for target, _ in pairs if is_dump(target)]
        self._reference = open_reference(request, has_dump, min(filter(None, counts), default=None))
        self._calibration: Dataset | None = None
        self._emulations: dict[str, tuple[Recipe, Model, Setup]] = {}

    def _is_built(self, recipe: Recipe) -> bool:
        """Into an ONNX file. A module's units have other names than the nodes of its export, so its rules are not."""
        if self._request.emulate or not is_buildable(recipe):
            return False
        is_general = all(rule.name == "*" and not rule.units for rule in recipe.rules)
        return not is_module(self._request.model) or (is_general and not recipe.base.startswith("fp16"))

    def open(self, target: Any, recipe: Recipe | None) -> tuple[Case, Provenance]:
        reference = self._reference
        label: str | None
        if is_device(target):
            model, setup, label = self._with_device(target, recipe)
        elif recipe is None:
            loaded = open_onnx(onnx_source(target, "target"), "target")
            model, setup = reference.against(loaded, self._runtime)
            setup, label = replace(setup, target_source=target), loaded.label
        else:
            model, setup, label = self._with_recipe(recipe)
        provenance = Provenance(
            model=reference.label,
            data=reference.data.label,
            target=label,
            target_kind="dump" if is_dump(target) else None,
            recipe=setup.recipe,
            runtime=setup.runtime,
            cpu=environment.cpu(),
            versions=environment.versions(),
        )
        notes = (*reference.data.notes, *setup.notes, *(self._recipe_notes(recipe) if recipe else ()))
        return Case(model, replace(setup, notes=notes), reference.data), provenance

    def _recipe_notes(self, recipe: Recipe) -> list[str]:
        notes = [f"The recipe {recipe.name} was {recipe.notice}."] if recipe.notice else []
        unmatched = recipe.unmatched(self._reference.names())
        return notes + [f"The recipe's rule for {rule} matches no unit. Check its spelling." for rule in unmatched]

    def _emulating(self, recipe: Recipe) -> tuple[Model, Setup]:
        """The same recipe gets the same points, by which its emulation is shared."""
        known = self._emulations.get(recipe.name)
        if known is None or known[0] != recipe:
            known = self._emulations[recipe.name] = recipe, *self._reference.emulating(recipe)
        return known[1:]

    def _with_recipe(self, recipe: Recipe) -> tuple[Model, Setup, str | None]:
        note = None
        if self._is_built(recipe):
            try:
                return self._built(recipe)
            except CannotWrite:
                raise
            except InputError as error:
                # A cast means the same without a runtime. A quantizer's calibrated scales do not.
                if not recipe.base.startswith("fp16") or self._runtime != OnnxRuntime():
                    raise
                note = f"No target runs, so {recipe.name} is only emulated. {error}"
        elif not self._request.emulate:
            if isinstance(cast := self._reference.casting(recipe), tuple):
                return *cast, f"the module cast to {recipe.name}"
            note = cast
        if note is None and needs_calibration(recipe):
            note = f"{recipe.name} is only emulated, with scales from the values of each batch, not calibrated ones."
        model, setup = self._emulating(recipe)
        return model, replace(setup, notes=(*setup.notes, note) if note else setup.notes), None

    def _built(self, recipe: Recipe) -> tuple[Model, Setup, str]:
        folder = Path(tempfile.mkdtemp(prefix="tracer-"))
        try:
            source, calibration = self._reference.exported(folder)
            if (given := self._request.calibration_data) is not None:
                self._calibration = self._calibration or load_data(given, open_onnx(source, "model").inputs)
                calibration = self._calibration
            path = build_target(source, recipe, calibration, folder)
            label = f"built with the recipe {recipe.name}"
            model, setup = self._reference.against(replace(open_onnx(path, "target"), label=label), self._runtime)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        weakref.finalize(setup.target, shutil.rmtree, folder, ignore_errors=True)
        notes = setup.notes
        if needs_calibration(recipe) and self._request.calibration_data is None:
            notes += ("The target was calibrated on the data that it is traced on, which hides clipping.",)
        return model, replace(setup, recipe=recipe.name, notes=notes, target_source=path), label

    def _with_device(self, source: Any, recipe: Recipe | None) -> tuple[Model, Setup, str]:
        data = self._reference.data
        model, setup = self._emulating(recipe or FP32)
        device = Dump(source, model.units) if is_dump(source) else CallbackTarget(source)
        run_unit = device.taps if isinstance(device, Dump) else device.run_unit
        look = FirstLook(model, data.load(data.split([0], 1)[0]), run_unit, device.label)
        notes = look.notes()
        if recipe is None:
            model, setup = self._emulating(look.recipe)
            notes.append(
                f"No recipe was given. The target's results are {look.recipe.name} values, so it is held to "
                f"{look.recipe.name}. Say what the device should compute with --recipe."
            )
        if isinstance(device, Dump):
            target = DumpTarget(device, self._is_free, model, setup.points, data)
            setup = replace(setup, target=target, runtime="a dump", notes=(*setup.notes, *notes, *target.notes))
        else:
            setup = replace(setup, target=device, runtime="a callback", notes=(*setup.notes, *notes))
        return model, setup, device.label
