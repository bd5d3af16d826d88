"""compressed-tensors, as llm-compressor writes it."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.linalg import hadamard

from emulators.floats import BF16, FloatRounder
from tracer.backends.torch.basis import Basis
from tracer.backends.torch.checkpoints.method import CACHE, AttentionScheme, Method, SavedLayer
from tracer.backends.torch.libraries.layer import OperandRounding, StoredWeight
from tracer.backends.torch.libraries.packing import dequantize, powers_of_two, required, unpack_codes, unpack_fp4
from tracer.backends.torch.libraries.schemes import QuantizationArgs, Unreadable
from tracer.backends.torch.rounding import round_tensor

_EXACT, _PATTERN, _CLASS, _NO_MATCH = range(4)


def _closeness(layer: SavedLayer, targets: Iterable[str] | None) -> int:
    """A layer's own name goes before a pattern, and that before its class."""

    def of(target: str) -> int:
        if target.startswith("re:"):
            return _PATTERN if any(re.match(target[3:], name) for name in (layer.name, layer.path)) else _NO_MATCH
        return _EXACT if target in (layer.name, layer.path) else _CLASS if target in layer.kinds else _NO_MATCH

    return min(map(of, targets or ()), default=_NO_MATCH)


def cache_roundings(
    layer: SavedLayer, arguments: QuantizationArgs | None, sides: str = "kv"
) -> dict[int, OperandRounding]:
    found = {}
    for position, name in enumerate(("queries", "keys", "values")):
        if arguments is not None and (side := name[0]) in sides:
            rounder, origin = arguments.of_activations(layer.tensors, side)
            origin = CACHE if origin is None else replace(origin, remedies={**CACHE.remedies, **origin.remedies})
            found[position] = OperandRounding(name, rounder, origin=origin)
    return found


class CompressedTensors(Method):
    def __init__(self, settings: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise Unreadable(f"sparse weights in the format {sparsity}")
        self._settings, self._groups = settings, list((settings.get("config_groups") or {}).values())
        self._transforms: Mapping[str, Any] = (settings.get("transform_config") or {}).get("config_groups") or {}
        starts = tuple(f".{name}_" for name in self._transforms)
        self._matrices = {key: one for key, one in tensors.items() if any(start in key for start in starts)}

    def _scheme(self, layer: SavedLayer) -> Mapping[str, Any]:
        best: Mapping[str, Any] = min(
            self._groups, key=lambda group: _closeness(layer, group.get("targets")), default={}
        )
        is_ignored = _closeness(layer, self._settings.get("ignore")) < _NO_MATCH
        return {} if is_ignored or _closeness(layer, best.get("targets")) == _NO_MATCH else best

    def weight(self, layer: SavedLayer) -> StoredWeight | None:
        scheme, tensors = self._scheme(layer), layer.tensors
        weights, inputs, outputs = (
            QuantizationArgs.of(scheme.get(name)) for name in ("weights", "input_activations", "output_activations")
        )
        before, after = self._basis(layer, "input", layer.shape[-1]), self._basis(layer, "output", layer.shape[0])
        if weights is None and "weight_scale" in tensors:
            raise Unreadable("scales, though its config does not quantize it")
        if not (weights or inputs or outputs or before or after):
            return None
        activations, origin = inputs.of_activations(tensors, "input") if inputs else (None, None)
        return StoredWeight(
            values=required(tensors, "weight").float if weights is None else partial(_values, layer, weights),
            format=FloatRounder(BF16) if weights is None else weights.fitted(),
            activations=activations,
            results=outputs.of_activations(tensors, "output")[0] if outputs else None,
            origin=origin,
            input_basis=before,
            output_basis=after.inverse,
        )

    def attention(self, layer: SavedLayer) -> AttentionScheme:
        scheme = self._scheme(layer)
        whole = None if scheme.get("weights") else QuantizationArgs.of(scheme.get("input_activations"))
        if whole is not None and "q_scale" in layer.tensors:
            roundings = cache_roundings(layer, whole, "qkv")
        else:
            cache = QuantizationArgs.of(self._settings.get("kv_cache_scheme"))
            is_cached = cache is not None and (cache.dynamic is True or "k_scale" in layer.tensors)
            roundings = cache_roundings(layer, cache if is_cached else None)
        return AttentionScheme(roundings, self._basis(layer, "q_attn"), self._basis(layer, "k_cache"))

    def _basis(self, layer: SavedLayer, location: str, width: int = 0) -> Basis:
        """The transforms that a server applies at this place as it runs. The others are in the weights already."""
        steps = [
            self._matrix(layer, name, scheme, location, scheme.get("head_dim") or width, bool(step.get("inverse")))
            for name, scheme in self._transforms.items()
            for step in scheme.get("apply", ())
            if step["location"] == location
            if _closeness(layer, step["targets"]) < _NO_MATCH == _closeness(layer, step.get("ignore"))
        ]
        # The library puts each later transform of an input in front of the earlier ones.
        return Basis.of(*(reversed(steps) if location == "input" else steps))

    def _matrix(
        self, layer: SavedLayer, name: str, scheme: Mapping[str, Any], location: str, size: int, is_inverse: bool
    ) -> torch.Tensor:
        is_hadamard = scheme["type"].endswith("hadamard")

        def saved(part: str) -> torch.Tensor | None:
            """Layers share these tensors, and the files hold each only once."""
            own = layer.tensors.get(f"{name}_{location}.{part}")
            pattern = rf"\.{re.escape(name)}_{'[a-z_]+' if is_hadamard else location}\.{part}$"
            shared = (one for key, one in self._matrices.items() if re.search(pattern, key) and len(one) == size)
            return next(shared, None) if own is None else own

        matrix = saved("weight")
        if matrix is None and scheme["type"] == "hadamard" and size.bit_count() == 1:
            matrix = torch.from_numpy(hadamard(size, np.float32))
        order = saved("perm") if scheme.get("randomize") and is_hadamard else slice(None)
        if matrix is None or order is None:
            raise Unreadable(f"the transform {name} in its config, and no matrix for it")
        if not is_hadamard:
            return matrix
        matrix = matrix[order][:, order].float() / math.sqrt(size)
        return matrix.T if is_inverse else matrix


def _values(layer: SavedLayer, arguments: QuantizationArgs) -> torch.Tensor:
    tensors, (rows, columns), bits = layer.tensors, layer.shape, arguments.num_bits
    codes, scale = required(tensors, "weight_packed", "weight"), required(tensors, "weight_scale")
    zero_point = tensors.get("weight_zero_point", torch.zeros((), device=codes.device))
    if zero_point.dtype == torch.int32 and zero_point.ndim == 2 and len(zero_point) != len(scale):
        zero_point = unpack_codes(zero_point.T, bits, len(scale)).T.float() - 2 ** (bits - 1)
    scale = powers_of_two(scale) if scale.dtype == torch.uint8 else scale.float()
    if "weight_global_scale" in tensors:
        scale = scale / tensors["weight_global_scale"].float()
    block = arguments.block_structure or ((1, arguments.group_size) if arguments.group_size else ())
    groups = tensors.get("weight_g_idx")
    groups = None if groups is None or groups.min() < 0 else groups
    if "weight_packed" in tensors and arguments.type == "int":
        codes, zero_point = unpack_codes(codes, bits, columns), zero_point.float() + 2 ** (bits - 1)
    elif "weight_packed" in tensors and bits == 4:
        codes = unpack_fp4(codes)
    if codes.shape != (rows, columns):
        raise Unreadable(f"{list(codes.shape)} codes for {[rows, columns]} weights")
    if codes.element_size() > 1 and "weight_packed" not in tensors:  # it was calibrated, and saved uncompressed
        unit = torch.ones_like(codes)
        steps = codes / dequantize(unit, scale, 0, block, groups) + dequantize(unit, zero_point.expand_as(scale))
        limit = 2 ** (bits - 1)
        is_int = arguments.type == "int"
        codes = steps.round().clamp(-limit, limit - 1) if is_int else round_tensor(steps, arguments.element, False)
    return dequantize(codes, scale, zero_point, block, groups)
