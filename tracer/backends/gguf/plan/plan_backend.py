"""Bit allocation for a GGUF file. It starts from a preset, and each tensor may get a larger or a smaller type."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import Keys

from reports.records.plan import Footprint, ToolSettings
from tracer.analysis.estimates import token_output
from tracer.backends.gguf.candidate import RUNTIME, run_file, start_llama
from tracer.backends.gguf.file import GgufFile, GgufTensor, bytes_in
from tracer.backends.gguf.formats import bits_of
from tracer.backends.gguf.llama_cpp import QUANTIZER, LlamaCpp
from tracer.backends.gguf.pairing import EMBEDDING, WeightPairing
from tracer.backends.gguf.plan.importance import Importance, read_importance, write_importance
from tracer.backends.gguf.plan.quantizer import LlamaQuantize, type_file
from tracer.backends.gguf.plan.sensitivity import TypeSensitivity, measure
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.plan_backend import weight_shapes
from tracer.backends.torch.pretrained import config_of
from tracer.backends.torch.targets.weight_uses import WeightUse, weight_uses
from tracer.core.case import Case
from tracer.core.errors import CannotRun, InputError
from tracer.core.files import StrPath
from tracer.core.progress import Progress
from tracer.core.protocols import Arrays, Batch, Setup
from tracer.data import Dataset
from tracer.execution.candidates import Candidate
from tracer.planning.backend import PlanBackend, Trial, WrittenModel
from tracer.planning.groups import Fix, Layer, Layout, Width

_TYPES = (
    *(Type.Q2_K, Type.Q3_K, Type.IQ3_S, Type.IQ4_XS, Type.Q4_K, Type.IQ4_NL, Type.Q4_0, Type.Q4_1),
    *(Type.Q5_K, Type.Q5_0, Type.Q5_1, Type.Q6_K, Type.Q8_0),
)
# They need an importance matrix, are slow to make, and only a small budget has a use for them.
_LATTICE_TYPES, _SMALL_BUDGET_BITS = (Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS), 4.5
_SMALLEST_USUAL_PRESET = "Q2_K"
_ALWAYS_FLOAT = re.compile("ffn_gate_inp")  # llama-quantize leaves routers alone


@dataclass(frozen=True)
class TypesRequest:
    imatrix: StrPath | None
    output: Path | None
    scratch: Path
    progress: Progress
    most_bytes: int | None = None

    @property
    def side_files(self) -> list[Path]:
        """The tensors' types, and the importance matrix unless the user gave one."""
        return [self.beside(".tensor-types.txt"), *([] if self.imatrix else [self.beside(".imatrix")])]

    def beside(self, suffix: str) -> Path:
        return (self.output or Path("plan.gguf")).with_suffix(suffix)


class TypesBackend(PlanBackend):
    judged = "gguf"
    weight_shapes = staticmethod(weight_shapes)

    def __init__(
        self, model: GgufFile, case: Case, llama: LlamaCpp, request: TypesRequest, resources: ExitStack
    ) -> None:
        """`case` is the model alone. `llama` quantizes rows for the estimates."""
        self._model, self._case, self._request, self._resources = model, case, request, resources
        self._type_file, self._own_imatrix = request.beside(".tensor-types.txt"), request.beside(".imatrix")
        assert isinstance(case.model, TorchModel)
        self._vocabulary = config_of(case.model.source.module).get_text_config().vocab_size
        self._running: tuple[GgufFile, LlamaCpp] | None = None
        self._latest: tuple[Mapping[str, Type], GgufFile] | None = None
        given = None if request.imatrix is None else read_importance(request.imatrix, model)
        matrices = _matrices(model, case)
        offered = {name: self._offer(model.tensors[name], given is None or name in given) for name in matrices}
        self._check_budget(offered)
        self._quantizer = LlamaQuantize(model, request.scratch, Path(self._own_imatrix.name))
        try:
            self.preset = self._quantizer.nearest_preset(self._bits) if request.most_bytes else _SMALLEST_USUAL_PRESET
            self.samples = measure(case, matrices, request.progress)
            if broken := [name for name, matrix in matrices.items() if not matrix.is_finite]:
                raise CannotRun(f"the gradient at {broken[0]} is not finite")
            importance = self._write_importance(given, matrices, case)
            request.progress(f"Quantizing to {self.preset}", 0, 1)
            self._start = self._quantizer.write("preset.gguf", self.preset, {})
            self._tensors: dict[Layer, str] = {}
            for name, matrix in matrices.items():
                request.progress("Judging the types", len(self._tensors), len(matrices))
                own = importance[name][: model.tensors[name].shape[-1]] if name in importance else None
                kl = partial(matrix.kl, importance=own, quantize=llama.quantize)
                units = tuple(use.entry.unit.name for use in matrix.uses)
                self._tensors[Layer(units, self._widths(self._start.tensors[name], offered[name], kl))] = name
            self.layers = list(self._tensors)
        except CannotRun as error:
            raise InputError(f"No plan can be made for {model.label}: {error}. Check the file and llama.cpp.") from None

    @property
    def _bits(self) -> float:
        """The bits per weight that the budget allows."""
        tensors = self._model.tensors.values()
        metadata = self._model.size_bytes - sum(tensor.nbytes for tensor in tensors)
        return 8 * ((self._request.most_bytes or math.inf) - metadata) / sum(math.prod(one.shape) for one in tensors)

    def _offer(self, tensor: GgufTensor, has_importance: bool) -> list[Type]:
        kinds = (*(_LATTICE_TYPES if has_importance and self._bits < _SMALL_BUDGET_BITS else ()), *_TYPES, tensor.type)
        return sorted((kind for kind in kinds if _takes(tensor, kind)), key=bits_of)

    def _bytes(self, tensor: GgufTensor, kind: Type) -> int:
        size = bytes_in(kind, tensor.shape)
        return size + -size % self._model.metadata.get(Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)

    def _check_budget(self, offered: Mapping[str, Sequence[Type]]) -> None:
        tensors, most = self._model.tensors, self._request.most_bytes
        saved = sum(tensors[name].nbytes - self._bytes(tensors[name], kinds[0]) for name, kinds in offered.items())
        if most is not None and most < (least := self._model.size_bytes - saved):
            raise InputError(
                f"The budget is {most / 1e6:.4g} MB, and the smallest types that the rows of {self._model.label} take "
                f"give {least / 1e6:.4g} MB. Give a larger --budget."
            )

    def _write_importance(
        self, given: Importance | None, matrices: Mapping[str, TypeSensitivity], case: Case
    ) -> Importance:
        """llama-quantize stores the paths of the matrix and of its data, so a given one is written without them."""
        experts = {name: math.prod(self._model.tensors[name].shape[:-2]) for name in matrices}  # each has an entry
        importance = given or {name: np.tile(one.importance(), experts[name]) for name, one in matrices.items()}
        path, tokens = self._request.scratch / self._own_imatrix.name, next(iter(matrices.values())).tokens
        write_importance(
            path, importance, Path(self._request.imatrix or case.data.label).name, len(self.samples), tokens
        )
        return importance

    def _widths(self, tensor: GgufTensor, offered: Sequence[Type], kl: Callable[[Type], float]) -> tuple[Width, ...]:
        """The preset's, then each that loses less than all smaller ones. For a goal, none is under the preset's."""
        kinds = (kind for kind in offered if self._request.most_bytes or bits_of(kind) >= bits_of(tensor.type))
        first, *others = (
            Width(kind.name, self._bytes(tensor, kind), {}, kl(kind)) for kind in dict.fromkeys((tensor.type, *kinds))
        )
        widths, least = [first], math.inf
        for width in sorted((first, *others), key=lambda width: (width.size_bytes, width.kl)):
            assert width.kl is not None
            if width is not first and (width.kl < least or width.name == offered[-1].name):
                widths.append(width)
            least = min(least, width.kl)
        return tuple(widths)

    def candidate(self, data: Dataset) -> Candidate:
        """The preset."""
        return Candidate(
            kind="gguf",
            label=self.preset,
            runtime=RUNTIME,
            data=data,
            open_case=lambda: replace(self._case, setup=Setup({}, None, self.preset, RUNTIME)),
            size_bytes=self._start.size_bytes,
        )

    def footprint(self, float_mac_share: float) -> Footprint:
        return Footprint(float_mac_share=0, size_bytes=self._start.size_bytes)

    def _types(self, fixes: Sequence[Fix]) -> dict[str, Type]:
        chosen = {fix.layer: fix.width for fix in fixes if fix.width}
        return {name: Type[chosen.get(layer, layer.widths[0]).name] for layer, name in self._tensors.items()}

    def _file(self, fixes: Sequence[Fix]) -> GgufFile:
        """Only the preset and the latest plan are kept on the disk."""
        if not fixes:
            return self._start
        if self._latest is None or self._latest[0] != self._types(fixes):
            self._stop()
            self._latest, types = None, self._types(fixes)
            self._latest = types, self._quantizer.write("plan.gguf", self.preset, types)
        return self._latest[1]

    def _stop(self) -> None:
        if self._running is not None:
            self._running[1].close()
        self._running = None

    def _run(self, file: GgufFile, batch: Batch) -> Arrays:
        if self._running is None or self._running[0] is not file:
            self._stop()
            llama = start_llama(self._resources)
            assert llama is not None
            self._running = file, llama
        return run_file(self._running[1], file, batch, self._vocabulary)

    def as_it_is(self) -> Trial:
        return self.trial(None, ())

    def trial(self, layout: Layout | None, fixes: Sequence[Fix]) -> Trial:
        file = self._file(fixes)
        return Trial(partial(self._run, file), file.size_bytes)

    def write(self, layout: Layout, fixes: Sequence[Fix]) -> WrittenModel:
        file, types, request = self._file(fixes), type_file(self._types(fixes)), self._request
        command = [QUANTIZER, "--imatrix", request.imatrix or self._own_imatrix, "--tensor-type-file", self._type_file]
        command += [self._model.label, request.beside(".gguf"), self.preset]
        line = shlex.join(map(str, command))
        notes = [f'"Before" is the preset {self.preset}, with the same importance matrix.']
        if request.imatrix is None:
            notes.append("That matrix is from the search's samples, with each token weighted by its gradient.")
        else:
            notes.append(f"If {request.imatrix} was made from this data, the held-out samples are not new to it.")
        (request.scratch / self._type_file.name).write_bytes(types.encode())
        return WrittenModel(
            partial(self._run, file),
            [file.paths[0], *(request.scratch / side.name for side in request.side_files)],
            judged_on="Measured on the written file, in llama.cpp.",
            allocated_from=self.preset,
            settings=ToolSettings(tool=f"{QUANTIZER} --tensor-type-file", code=types.strip(), tried=True),
            footprint=Footprint(float_mac_share=0, size_bytes=file.size_bytes),
            was_tried=True,
            notes=(*notes, *([f"llama.cpp makes it again with: {line}"] if request.output else [])),
        )


def _takes(tensor: GgufTensor, kind: Type) -> bool:
    return not tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]


def _matrices(file: GgufFile, case: Case) -> dict[str, TypeSensitivity]:
    """Those that llama.cpp quantizes, by their names in the file."""
    model, found = case.model, defaultdict[str, list[WeightUse]](list)
    assert isinstance(model, TorchModel)
    if token_output(case) is None:
        raise InputError("The types of a GGUF file are chosen by the KL of its tokens. Leave --task out.")
    pairing, rows = WeightPairing(file, model.source.module, config_of(model.source.module).get_text_config()), {}
    for use in weight_uses(model):
        pairing.require(use.name)
        for part in pairing.parts.get(use.name, ()) if use.is_matrix else ():
            if _ALWAYS_FLOAT.search(part.tensor.name):
                continue
            is_product = use.is_linear or use.operation.op == "grouped_mm"
            if (is_product or part.tensor.name == EMBEDDING) and _takes(part.tensor, Type.Q8_0):
                found[part.tensor.name].append(use)
                rows[part.tensor.name] = part.rows
    if not found:
        raise InputError(f"No matrix of {file.label} has rows that are whole blocks, so llama.cpp cannot quantize it.")
    return {name: TypeSensitivity(uses, rows[name]) for name, uses in found.items()}
