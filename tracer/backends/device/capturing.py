"""Writes golden taps as plain NumPy files, for a device on another machine."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reports.records.provenance import Provenance
from tracer.backends.device.calls import OpenStep
from tracer.backends.device.dumps import sample_folder
from tracer.backends.device.manifest import EMULATED, GOLDEN, CapturedUnit, Manifest, write_manifest
from tracer.backends.device.naming import file_stems, tap_stems
from tracer.core.case import Case
from tracer.core.errors import CannotRun, unusable_data
from tracer.core.progress import Progress
from tracer.core.protocols import Arrays, Data, Model, Point, Step


def write_capture(case: Case, made: Provenance, is_emulated: bool, folder: Path, progress: Progress) -> None:
    capturer = Capturer(case.model, case.setup.points if is_emulated else None, folder)
    capturer.run(case.data, progress)
    manifest = Manifest(
        model=made.model,
        data=made.data,
        recipe=made.recipe if is_emulated else None,
        samples=tuple(map(sample_folder, range(len(case.data)))),
        model_inputs=capturer.model_inputs,
        model_outputs=capturer.model_outputs,
        units=capturer.units,
        versions=made.versions,
    )
    write_manifest(manifest, folder)


class Capturer:
    def __init__(self, model: Model, points: Mapping[str, Sequence[Point]] | None, folder: Path) -> None:
        self._model, self._points, self._folder = model, points, folder
        self._tap_stems = tap_stems(model.units)
        self._unit_stems = file_stems(unit.name for unit in model.units)
        self._weight_files: dict[bytes, str] = {}
        self._first_taps: dict[bytes, str] = {}
        self._units: dict[str, CapturedUnit] = {}
        self.model_inputs: dict[str, str] = {}
        self.model_outputs: dict[str, str] = {}

    @property
    def units(self) -> tuple[CapturedUnit, ...]:
        return tuple(self._units[unit.name] for unit in self._model.units if unit.name in self._units)

    def run(self, data: Data, progress: Progress) -> None:
        for sample in range(len(data)):
            progress("Capturing", sample, len(data))
            batch = data.load((sample,))
            self.model_inputs |= self._save(batch.feed, sample_folder(sample), "model_inputs")
            try:
                outputs = self._model.golden(batch, self._visit)
            except CannotRun as error:
                raise unusable_data(batch.origins, error) from None
            for name, value in _numbers(outputs).items() if not sample else ():
                if (tap := self._first_taps.get(_digest(value))) is not None:
                    self.model_outputs[name] = tap

    def _visit(self, step: Step) -> None:
        assert isinstance(step, OpenStep)
        unit, operands, sample = step.unit, step.operands(), sample_folder(step.samples[0])
        inputs = self._save(operands.inputs, sample, f"inputs/{self._unit_stems[unit.name]}")
        outputs = self._save(step.outputs, sample, GOLDEN, self._tap_stems)
        if self._points is not None:
            self._save(step.emulate(self._points.get(unit.name, ())), sample, EMULATED, self._tap_stems)
        if not step.samples[0]:
            self._first_taps |= {_digest(value): tap for tap, value in _numbers(step.outputs).items()}
        if unit.name in self._units:
            self._units[unit.name].inputs.update(inputs)
            return
        self._units[unit.name] = CapturedUnit(
            name=unit.name,
            op=unit.op,
            nodes=unit.nodes,
            reads=unit.inputs,
            inputs=inputs,
            weights={name: self._weight(unit.name, name, array) for name, array in _numbers(operands.weights).items()},
            settings={name: value for name, value in operands.settings.items() if _is_json(value)},
            outputs={tap: Path(file).name for tap, file in outputs.items()},
            channel_axis=unit.channel_axis,
            spare_roundings=unit.spare_roundings,
        )

    def _weight(self, unit: str, name: str, array: np.ndarray) -> str:
        """A weight that units share is saved once."""
        if (key := _digest(array)) not in self._weight_files:
            stems = {name: f"{len(self._weight_files)}_{file_stems([name])[name]}"}
            self._weight_files[key] = self._save({name: array}, "", f"weights/{self._unit_stems[unit]}", stems)[name]
        return self._weight_files[key]

    def _save(self, arrays: Arrays, sample: str, part: str, stems: Mapping[str, str] | None = None) -> dict[str, str]:
        stems, files = stems or file_stems(arrays), {}
        for name, array in _numbers(arrays).items():
            files[name] = f"{part}/{stems[name]}.npy"
            (self._folder / sample / part).mkdir(parents=True, exist_ok=True)
            np.save(self._folder / sample / files[name], array, allow_pickle=False)
        return files


def _numbers(arrays: Arrays) -> dict[str, np.ndarray]:
    return {name: a for name, a in arrays.items() if isinstance(a, np.ndarray) and a.dtype.kind in "fiub"}


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).digest()


def _is_json(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_json, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
