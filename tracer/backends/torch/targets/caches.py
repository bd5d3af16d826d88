"""What a target does to the keys and values that attention reads: a checkpoint's scheme, or a cache of its own."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from emulators.affine import INT8, Affine, DynamicAffine, IntFormat
from emulators.floats import BF16, E4M3, E5M2, FP16, FloatRounder
from emulators.granularity import WHOLE_AXIS
from emulators.rounder import Rounder
from emulators.scaled import DynamicScaledFloat, ScaledFloat
from tracer.backends.torch.catalog import Catalog, Entry
from tracer.backends.torch.checkpoints.layers import ATTENTION
from tracer.backends.torch.checkpoints.method import CACHE
from tracer.backends.torch.libraries.layer import OperandRounding
from tracer.backends.torch.structure import to_array

Roundings = dict[str, dict[str, OperandRounding]]  # by unit and slot

_SLOTS = (("0", "query"), ("1", "key"), ("2", "value"))
_SAME_FORMAT = 0.3  # of the cache's error, the most that a format may leave unexplained
_NO_ROUNDING = 0.6  # rel-L2 beyond that of two bits: such a cache is wrong, and is not emulated


@contextmanager
def finding_roundings(catalog: Catalog, modules: Mapping[str, nn.Module]) -> Iterator[Roundings]:
    """The target runs while this lasts, and the result is filled in when it ends."""
    entries = [entry for entry in catalog if entry.unit.op == "scaled_dot_product_attention"]
    watcher, found = _CacheWatcher(), Roundings()
    with ExitStack() as stack:
        for path in {entry.unit.nodes[0] for entry in entries} & modules.keys():
            hook = partial(watcher.enter, stack, path)
            stack.enter_context(modules[path].register_forward_pre_hook(hook, with_kwargs=True))
        yield found
    for entry in entries:
        scheme = vars(modules[path]).get(ATTENTION) if (path := entry.unit.nodes[0]) in modules else None
        roundings = scheme.roundings if scheme else watcher.roundings.get(path, {})
        if own := by_slot(entry, roundings):
            found[entry.unit.name] = own


def by_slot(entry: Entry, roundings: Mapping[int, OperandRounding]) -> dict[str, OperandRounding]:
    return {slot: one for at, one in roundings.items() for slot in _SLOTS[at] if slot in entry.inputs}


class _CacheWatcher:
    def __init__(self) -> None:
        self.roundings: dict[str, dict[int, OperandRounding]] = {}
        self._path, self._watched = "", list[Any]()

    def enter(self, stack: ExitStack, path: str, _: nn.Module, arguments: Any, keywords: Any) -> None:
        self._path = path
        for cache in (*arguments, *keywords.values()):
            is_cache = any(kind.__name__ == "Cache" for kind in type(cache).__mro__)
            if is_cache and not any(cache is other for other in self._watched):
                self._watched.append(cache)
                with torch._C.DisableTorchFunction():
                    empty = copy.deepcopy(cache)
                cache.update = partial(self._update, cache.update, empty)
                stack.callback(vars(cache).pop, "update")

    def _update(self, update: Callable[..., Any], empty: Any, *arguments: Any, **keywords: Any) -> Any:
        results = update(*arguments, **keywords)
        if len(arguments) > 2 and self._path not in self.roundings:
            with torch._C.DisableTorchFunction():
                found = (
                    _rounding(name, arguments[at], results[at], partial(_through, empty, arguments[2], at))
                    for at, name in enumerate(("keys", "values"))
                )
                self.roundings[self._path] = {at: one for at, one in enumerate(found, 1) if one}
        return results


def _through(empty: Any, layer: int, side: int, tensor: torch.Tensor) -> torch.Tensor:
    return copy.deepcopy(empty).update(tensor, tensor, layer)[side].float()


def _rounding(name: str, given: torch.Tensor, held: torch.Tensor, own: Any) -> OperandRounding | None:
    if given.shape != held.shape or torch.equal(given, held):
        return None
    exact, stored = to_array(given), to_array(held)
    error = np.linalg.norm(np.nan_to_num(stored - exact))
    results = {rounder: rounder.round(exact) for rounder in _formats(stored)}
    gaps = {
        rounder: np.linalg.norm(np.nan_to_num(values - stored))
        for rounder, values in results.items()
        if np.array_equal(np.isfinite(values), np.isfinite(stored))
    }
    if gaps and gaps[best := min(gaps, key=lambda one: gaps[one])] <= _SAME_FORMAT * error:
        return OperandRounding(name, best, origin=CACHE)
    if not 0 < error < _NO_ROUNDING * np.linalg.norm(exact):
        return None
    alike = min(results, key=lambda one: abs(np.linalg.norm(np.nan_to_num(results[one] - exact)) - error))
    return OperandRounding(name, alike, own=own, origin=CACHE)


def _formats(stored: np.ndarray) -> Iterator[Rounder]:
    """Those that caches are known to have. A static scale shows only where it clips."""
    yield from map(FloatRounder, (FP16, BF16, E4M3, E5M2))
    scales = ((None, 0), (-1, WHOLE_AXIS), (-1, 32), (-1, 64), (-2, WHOLE_AXIS))
    for axis, block in scales:
        yield DynamicScaledFloat(FloatRounder(E4M3, saturate=True), axis, block)
        for bits in (8, 6, 5, 4, 3, 2):
            for is_symmetric, is_full in ((True, False), (True, True), (False, False)):
                yield DynamicAffine(IntFormat(bits, True), is_symmetric, axis, block, is_full)
    peak = np.abs(np.nan_to_num(stored)).max(keepdims=True).reshape(1)
    yield ScaledFloat(FloatRounder(E4M3, saturate=True), peak / E4M3.largest)
    yield from (Affine(INT8, peak / steps, np.zeros(1)) for steps in (127, 128))
