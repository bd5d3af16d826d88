"""The manifest of a capture. Paths are relative to a sample's folder, and those of weights to the capture's."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from tracer.backends.device import MANIFEST
from tracer.core.errors import InputError
from tracer.core.files import require_file

VERSION = 1
MAX_BYTES = 512 * 2**20
GOLDEN, EMULATED = "golden", "emulated"


@dataclass(frozen=True, kw_only=True)
class CapturedUnit:
    name: str
    op: str
    nodes: tuple[str, ...]
    reads: tuple[str, ...]  # taps
    inputs: dict[str, str]  # files by the position or keyword of the argument
    weights: dict[str, str]
    settings: dict[str, Any]
    outputs: dict[str, str]  # by tap, the name of its file: under golden/, and in the dump that comes back
    channel_axis: int
    spare_roundings: int


@dataclass(frozen=True, kw_only=True)
class Manifest:
    schema: int = VERSION
    kind: str = "capture"
    model: str
    data: str
    recipe: str | None = None  # whose emulation of each unit lies under emulated/
    samples: tuple[str, ...]  # folders
    model_inputs: dict[str, str]
    model_outputs: dict[str, str]  # the tap behind each
    units: tuple[CapturedUnit, ...]
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Head:
    schema: int
    kind: str


def write_manifest(manifest: Manifest, folder: Path) -> None:
    (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")


def read_manifest(folder: Path) -> Manifest:
    file = require_file(folder / MANIFEST, "manifest")
    again = "Write it again with `tracer capture`."
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over {MAX_BYTES >> 20} MiB, which is the limit for a manifest. {again}")
    try:
        text = file.read_text("utf-8-sig")
        head = msgspec.json.decode(text, type=_Head)
        if head.schema > VERSION:
            raise InputError(f"{file} has schema {head.schema}, and this version reads up to {VERSION}. Upgrade.")
        manifest = msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{file} is not the manifest of a capture: {error}. {again}") from None
    names = [*manifest.samples, *(name for unit in manifest.units for name in unit.outputs.values())]
    if not manifest.samples or not manifest.units or any(Path(name).name != name or name == ".." for name in names):
        raise InputError(f"{file} lists no samples or units, or files outside its folder. {again}")
    return manifest
