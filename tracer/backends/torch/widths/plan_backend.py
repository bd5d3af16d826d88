"""Bit allocation for a module. The result is a recipe, or a compressed-tensors checkpoint."""

import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from emulators.affine import DynamicAffine
from emulators.recipe_files import recipe_to_toml
from emulators.recipes import Recipe, Rule
from reports.records.plan import Footprint
from tracer.backends.torch.loading import load_target
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.plan_backend import weight_shapes
from tracer.backends.torch.points import Site, TorchPoint
from tracer.backends.torch.pretrained import is_pretrained
from tracer.backends.torch.rounding import ROUNDER_OF_DTYPE
from tracer.backends.torch.runner import Runner as ModuleRunner
from tracer.backends.torch.spooling import mapped
from tracer.backends.torch.targets.weight_uses import WeightUse
from tracer.backends.torch.widening import narrow_blocks
from tracer.backends.torch.widths import settings
from tracer.backends.torch.widths.checkpoint import Checkpoint, Matrix
from tracer.backends.torch.widths.layers import Fused, formats_for, fused_layers
from tracer.backends.torch.widths.quantizing import Quantizer
from tracer.backends.torch.widths.weights import is_transposed, rounded, with_rounded_weights
from tracer.core.errors import CannotRun, InputError
from tracer.core.progress import Progress, silent
from tracer.core.protocols import Batch, Point, Runner
from tracer.core.request import listed
from tracer.planning.backend import PlanBackend, Trial, WrittenModel
from tracer.planning.groups import Fix, Layer, Layout, Width

Formats = Mapping[Matrix, DynamicAffine]

_COMPENSATED = (
    "Scales were searched, and rounding errors compensated as in GPTQ. The plan's recipe and settings hold only its "
    "widths, and round to nearest."
)
_NOT_COMPENSATED = "Scales were searched. Rounding errors were not compensated, which needs 8 samples of plain text."
_LARGEST_GROUP = 128
_KEPT_DRAFTS = 2
_JUDGED_ON = "Measured on the written folder, in {} as a server runs it. No server ran."


@dataclass(frozen=True)
class AllocationRequest:
    recipe: Recipe
    scratch: Path
    trusts_code: bool
    save_tokenizer: Callable[[Path], bool]  # it returns False if the model has none
    bits: Sequence[int] | None = None
    most_bytes: int | None = None
    is_folder: bool = False
    counts_whole_folder: bool = False  # as a budget in bytes does; one in bits is for the weights
    calibration: Batch | None = None  # on which a checkpoint's rounding errors are compensated
    progress: Progress = silent


def read_bits(given: str | int | Iterable[int] | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    names = set(re.split(r"[,\s]+", given.strip()) if isinstance(given, str) else map(str, listed(given)))
    if not names - {"16"} or not names <= {*"2345678", "16"}:
        raise InputError(f"The widths are {given}. Give some of 2 to 8, and 16 if you like, such as 4,8,16.")
    return tuple(sorted(map(int, names)))


def _needs_range(module: nn.Module) -> bool:
    peak = max(float(one.detach().abs().max()) for one in module.parameters() if one.numel())
    return peak > torch.finfo(torch.float16).max or bool(getattr(module, "_keep_in_fp32_modules", None))


def _folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


class WidthsBackend(PlanBackend):
    weight_shapes = staticmethod(weight_shapes)

    def __init__(self, model: TorchModel, request: AllocationRequest) -> None:
        self._model, self._request, module = model, request, model.source.module
        self.recipe, self.judged = request.recipe, "checkpoint" if request.is_folder else "emulated"
        base = request.recipe.rules[-1].rounders.get("weight")
        assert isinstance(base, DynamicAffine)
        if request.is_folder and not is_pretrained(module):
            raise InputError("A checkpoint is for a Hugging Face model. Give --output plan.toml for this module.")
        if base.axis is None:
            raise InputError("Bits are allocated per channel or in groups. Give the recipe one of those.")
        self._half = model.source.stored_as or (torch.bfloat16 if _needs_range(module) else torch.float16)
        if request.is_folder:  # The format's codes are signed, which changes no value.
            base = replace(base, format=replace(base.format, signed=True))
        self._checkpoint = Checkpoint(module, self._half)
        self._bits = sorted(request.bits or {base.format.bits, 8, 16})
        self.notes: list[str] = []
        self._other_bytes = self._beside_the_weights() if request.counts_whole_folder else 0
        fused = fused_layers(model, request.recipe, self._checkpoint.can_hold if request.is_folder else None)
        odd = (one for layer in fused for one in layer.matrices if one.is_stacked or is_transposed(one.owner))
        if request.is_folder and not base.symmetric and any(odd):
            raise InputError("Servers take experts and Conv1D layers only with symmetric scales. Give such a --recipe.")
        uses = {matrix: found for layer in fused for matrix, found in layer.matrices.items()}
        self._quantizer = Quantizer(model, uses, self._half, request.calibration)
        self._drafts: dict[frozenset[tuple[Matrix, DynamicAffine]], tuple[Path, int]] = {}
        self._choices = self._offer(fused, base)
        if not self._choices:
            raise InputError("The model has no Linear layer that the recipe quantizes. Plan with another --recipe.")
        self._formats: dict[Width, Formats] = {}
        self.layers = [self._layer(one, formats) for one, formats in self._choices.items()]
        self._base_bytes = self._smallest(self._choices)

    def _beside_the_weights(self) -> int:
        (folder := self._request.scratch / "tokenizer").mkdir()
        self._request.save_tokenizer(folder)
        # A width may come in two group sizes.
        return _folder_bytes(folder) + self._checkpoint.config_bytes(2 * len(self._bits))

    def _offer(self, fused: Sequence[Fused], base: DynamicAffine) -> dict[Fused, list[DynamicAffine]]:
        """The embedding and the head stay in 16 bits, as servers expect, unless the budget cannot be met so."""
        inner, is_folder = [one for one in fused if not one.is_table], self._request.is_folder
        transposed = [one for one in inner if all(is_transposed(matrix.owner) for matrix in one.matrices)]
        if is_folder and transposed:
            return self._offer_one_format(transposed, base, "Conv1D layers")
        if is_folder and self._checkpoint.needs_unpacking:
            choices = self._offer_one_format(inner, base, "this architecture")
            if not self._fits(choices):
                self.notes.pop()
            return choices if self._fits(choices) else self._offer_one_format(fused, base, "an embedding")
        choices = {one: formats_for(one, base, self._bits, False) for one in inner}
        if self._fits(choices):
            return choices
        # Larger groups cost less than a quantized head, and every server takes them.
        coarse = {one: formats_for(one, replace(base, block_size=_LARGEST_GROUP), self._bits, False) for one in inner}
        coarse = {
            one: [*(f for f in coarse[one][:1] if f.block_size > own[0].block_size > 0), *own]
            for one, own in choices.items()
        }
        if self._fits(coarse) or len(inner) == len(fused):
            return coarse
        self.notes.append("The budget needs the head or the embedding quantized too. Not every server takes that.")
        others = [one for one in fused if not is_folder or not any(matrix.needs_unpacking for matrix in one.matrices)]
        choices = {one: formats_for(one, base, self._bits, False) for one in others}
        is_all = len(others) == len(fused)
        return choices if is_all or self._fits(choices) else self._offer_one_format(fused, base, "an embedding")

    def _fits(self, choices: Mapping[Fused, Sequence[DynamicAffine]]) -> bool:
        return self._request.most_bytes is None or self._smallest(choices) <= self._request.most_bytes

    def _offer_one_format(
        self, layers: Sequence[Fused], base: DynamicAffine, what: str
    ) -> dict[Fused, list[DynamicAffine]]:
        """The widest with which the whole model fits."""
        if not base.block_size:
            raise InputError(f"A checkpoint with {what} quantized needs groups. Give the recipe a group_size.")
        offered = {one: formats_for(one, base, self._bits, True) for one in layers}
        offered = {one: formats for one, formats in offered.items() if formats[0].block_size == base.block_size}
        count = sum(bits <= 8 for bits in self._bits) if self._request.most_bytes else 1
        ways = [{one: formats[at : at + 1] for one, formats in offered.items()} for at in range(count)]
        self.notes.append(
            f"With {what} quantized, transformers takes only one integer format, and unpacks the weights as it loads "
            "them. So each layer has that format or 16 bits."
        )
        return next(filter(self._fits, reversed(ways)), ways[0])

    def _smallest(self, choices: Mapping[Fused, Sequence[DynamicAffine]]) -> int:
        saved = (self._bytes(one, None) - self._bytes(one, formats[0]) for one, formats in choices.items())
        return self._checkpoint.plain_bytes() + self._other_bytes - sum(saved)

    def _bytes(self, layer: Fused, rounder: DynamicAffine | None) -> int:
        return sum(self._checkpoint.bytes_of(matrix, rounder) for matrix in layer.matrices)

    def _layer(self, layer: Fused, formats: Sequence[DynamicAffine]) -> Layer:
        widths = []
        for rounder in formats:
            points: dict[str, list[Point]] = defaultdict(list)
            for matrix, uses in layer.matrices.items():
                for use in uses:
                    points[use.entry.unit.name].append(self._point(matrix, use, rounder))
            widths.append(Width(rounder.label, self._bytes(layer, rounder), dict(points)))
            self._formats[widths[-1]] = dict.fromkeys(layer.matrices, rounder)
        # In a quantized checkpoint, transformers takes every stacked expert to be packed.
        is_packed = self._request.is_folder and any(matrix.is_stacked for matrix in layer.matrices)
        if 16 in self._bits and not is_packed:
            widths.append(Width(ROUNDER_OF_DTYPE[self._half].label, self._bytes(layer, None), {}))
        return Layer(layer.units, tuple(widths))

    def _point(self, matrix: Matrix, use: WeightUse, rounder: DynamicAffine) -> Point:
        def own(operand: torch.Tensor) -> torch.Tensor:
            return use.as_operand(rounded(matrix.owner, matrix.weight, rounder, self._half), operand)

        site = Site(use.operation.key, "in", use.slot)
        return TorchPoint(
            use.name, "weight", use.laid(rounder), channel_axis=use.axes[0], site=site, spares_masks=False, own=own
        )

    def _chosen(self, fixes: Sequence[Fix]) -> Formats:
        widths = {layer: layer.widths[0] for layer in self.layers} | {
            f.layer: f.width for f in fixes if f.layer and f.width
        }
        return {matrix: one for width in widths.values() for matrix, one in self._formats.get(width, {}).items()}

    def _recipe(self, formats: Formats) -> Recipe:
        paths: dict[DynamicAffine, set[str]] = defaultdict(set)
        stacked = {matrix.path: rounder for matrix, rounder in formats.items() if matrix.is_stacked}
        for matrix, rounder in formats.items():
            if not matrix.is_stacked:
                paths[rounder].add(matrix.path or type(matrix.owner).__name__.lower())
        half = ROUNDER_OF_DTYPE[self._half]
        rules = (
            *(Rule({"weight": rounder}, f"{path}.*", ("MatMul",)) for path, rounder in stacked.items()),
            *(Rule({"weight": rounder}, units=frozenset(units)) for rounder, units in paths.items()),
            Rule({"weight": half, "bias": half}),
        )
        return Recipe("plan", rules)

    def _runner(self, module: nn.Module) -> Runner:
        device = self._model.source.device
        return ModuleRunner(module, self._model.runner.binding, device, widened=narrow_blocks(module, device)).outputs

    def as_it_is(self) -> Trial:
        return self.trial(None, ())

    def footprint(self, float_mac_share: float) -> Footprint:
        return Footprint(float_mac_share=1, size_bytes=self._base_bytes)

    def _size(self, fixes: Sequence[Fix]) -> int:
        return self._base_bytes + sum(fix.added_bytes for fix in fixes)

    def trial(self, layout: Layout | None, fixes: Sequence[Fix]) -> Trial:
        if self._request.is_folder:
            return Trial(self._served(self._draft(self._chosen(fixes))[0]), self._size(fixes))
        module = with_rounded_weights(self._model.source.module, self._recipe(self._chosen(fixes)), mapped)
        return Trial(self._runner(module), self._size(fixes))

    def _draft(self, formats: Formats) -> tuple[Path, int]:
        """Returns a written checkpoint, and the size of its weights. The plan is nearly always among the latest."""
        if (key := frozenset(formats.items())) not in self._drafts:
            if len(self._drafts) >= _KEPT_DRAFTS:
                shutil.rmtree(self._drafts.pop(next(iter(self._drafts)))[0], ignore_errors=True)
            folder = Path(tempfile.mkdtemp(dir=self._request.scratch))

            def tick(done: int) -> None:
                self._request.progress("Rounding the weights", done, len(formats))

            quantize = partial(self._quantizer.run, formats, tick=tick)
            self._drafts[key] = folder, self._checkpoint.write(folder, formats, quantize)
        return self._drafts[key]

    def write(self, layout: Layout, fixes: Sequence[Fix]) -> WrittenModel:
        request, formats = self._request, self._chosen(fixes)
        recipe, notes = self._recipe(formats), list(self.notes)
        uniform = ", ".join(dict.fromkeys(layer.widths[0].name for layer in self.layers))
        notes.append(f'"Before" is uniform quantization by the same rounding: {uniform}.')
        if request.is_folder:
            draft, size = self._draft(formats)
            runner = self._served(draft)
            notes += [] if request.save_tokenizer(draft) else ["The model has no tokenizer, so the folder has none."]
            notes.append(_NOT_COMPENSATED if request.calibration is None else _COMPENSATED)
            size = _folder_bytes(draft) if request.counts_whole_folder else size
        else:
            size, runner = self._size(fixes), self.trial(layout, fixes).runner
            (draft := request.scratch / "plan.toml").write_bytes(recipe_to_toml(recipe).encode())
            notes.append("The size is that of the packed weights. tracer.apply_plan gives their values, as floats.")
        return WrittenModel(
            runner,
            [draft],
            recipe,
            settings.for_torchao(formats),
            other_settings=(settings.for_llm_compressor(formats, self._checkpoint.settings(formats)),)
            if request.is_folder
            else (),
            footprint=Footprint(float_mac_share=1, size_bytes=size),
            notes=tuple(notes),
            judged_on=_JUDGED_ON.format(ROUNDER_OF_DTYPE[self._half].label) if request.is_folder else "",
            allocated_from="uniform",
        )

    def _served(self, folder: Path) -> Runner:
        """As `tracer check` runs it."""
        try:
            module, _ = load_target(folder, self._model.source.device, self._request.trusts_code)
        except InputError as error:
            raise CannotRun(str(error).rstrip(".")) from None
        binding = replace(self._model.runner.binding, dtype=self._half)
        return ModuleRunner(module, binding, self._model.source.device, as_deployed=True).outputs
