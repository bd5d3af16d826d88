"""Python cannot be entered halfway. So a trial starts `forward` again, and takes what comes before it from memory."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from tracer.backends.torch.catalog import Catalog
from tracer.backends.torch.intercept import Call, CallLayout
from tracer.backends.torch.spooling import spooled
from tracer.backends.torch.state import Snapshot
from tracer.backends.torch.structure import Arguments, is_ordinary, map_tensors, tensors_in, unwatched, version_of
from tracer.backends.torch.widening import blocks_of
from tracer.core.protocols import Batch
from tracer.core.spool import Spool

_UNIT_BYTES = 2 * 2**30
_RECENT_BATCHES, _HELD_BYTES = 4, 2**20


class UnitResults:
    """The golden results of one batch's units."""

    def __init__(self, overwritten: set[Hashable]) -> None:
        """`overwritten` gathers the units whose result the model writes to later."""
        self._overwritten = overwritten
        self._results: dict[Hashable, tuple[torch.Tensor, int | None]] = {}
        self._room = _UNIT_BYTES

    def result(self, call: Call) -> torch.Tensor:
        tensor, version = self._results.get(call.key, (None, 0))
        if tensor is not None and version_of(tensor) != version:
            self._overwritten.add(call.key)
            self._room += tensor.nbytes
            tensor = None
        if tensor is None:
            tensor = call.run()
            if tensor.nbytes > self._room:
                return tensor
            self._room -= tensor.nbytes
            self._results[call.key] = tensor, version_of(tensor)
        return tensor.clone() if call.key in self._overwritten or tensor.is_inference() else tensor

    def forget(self, keys: Collection[Hashable]) -> None:
        for key in self._results.keys() & keys:
            self._room += self._results.pop(key)[0].nbytes


class BlockResults:
    """The golden results of a transformer's blocks on the latest batches. A block that has one need not run at all."""

    def __init__(self, layout: CallLayout, catalog: Catalog) -> None:
        blocks = set(blocks_of(layout.root))
        self._blocks = {path: one for path, one in layout.modules.items() if one in blocks}
        self.block_of: dict[str, str] = {}  # by unit
        self._positions = {entry.unit.name: at for at, entry in enumerate(catalog)}
        self._last: dict[str, int] = {}  # the position of each block's last unit
        # Units are numbered by their calls, so a module that several places hold must run in all of them.
        holders = Counter(part for _, part in layout.root.named_modules(remove_duplicate=False))
        self._with_effects = {
            path
            for path, block in self._blocks.items()
            if any(holders[part] > 1 or part._forward_hooks or part._forward_pre_hooks for part in block.modules())
        }
        for at, entry in enumerate(catalog):
            if path := next((path for path in entry.unit.scope if path in self._blocks), None):
                self.block_of[entry.unit.name], self._last[path] = path, at
                self._with_effects |= {path} if entry.has_state else set()
        self._is_checked: set[str] = set()
        self._recent: dict[Hashable, tuple[Spool, dict[str, Callable[[], Any]]]] = {}

    def before(self, units: Collection[str]) -> set[str]:
        """The blocks that have ended when the first of these units runs."""
        first = min((self._positions.get(name, 0) for name in units), default=len(self._positions))
        return {path for path, last in self._last.items() if last < first}

    def without(self, units: Collection[str]) -> set[str]:
        return self._last.keys() - {self.block_of.get(name) for name in units}

    @contextmanager
    def standing_in(self, batch: Batch, paths: Collection[str]) -> Iterator[Mapping[nn.Module, Callable[[], Any]]]:
        """For a run in which these blocks are golden. Yields the results that are known, and keeps the others'."""
        if not (paths := set(paths) - self._with_effects):
            yield {}
            return
        key = tuple((name, value.shape, value.tobytes()) for name, value in batch.feed.items())
        self._recent[key] = self._recent.pop(key) if key in self._recent else (Spool(_HELD_BYTES), {})
        spool, known = self._recent[key]
        if len(self._recent) > _RECENT_BATCHES:
            del self._recent[next(iter(self._recent))]
        calls: dict[str, list[Callable[[], bool]]] = {path: [] for path in paths - known.keys()}
        found: dict[str, Callable[[], Any]] = {}

        @unwatched()
        def enter(path: str, block: nn.Module, args: Any, kwargs: Any) -> None:
            calls[path].append(self._watch(path, block, Arguments(args, kwargs)))

        @unwatched()
        def leave(path: str, _: nn.Module, __: Any, result: Any) -> None:
            if len(calls[path]) > 1 or calls[path][0]() or not all(map(is_ordinary, tensors_in(result).values())):
                self._with_effects.add(path)
            else:
                found[path] = _kept(spool, result)

        with ExitStack() as hooks:
            for path, block in ((path, self._blocks[path]) for path in calls):
                hooks.enter_context(block.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(partial(leave, path)))
            yield {self._blocks[path]: known[path] for path in paths & known.keys()}
        known |= found

    def _watch(self, path: str, block: nn.Module, arguments: Arguments) -> Callable[[], bool]:
        """Returns a test of whether the call did more than return its result, as one that fills a cache does."""
        if arguments.hold_objects():
            return lambda: True
        if path in self._is_checked:
            return lambda: False
        self._is_checked.add(path)
        versions = [(tensor, version_of(tensor)) for tensor in arguments.tensors().values()]
        snapshot = Snapshot(block, with_weights=False)
        return lambda: snapshot.differs() or any(version_of(tensor) != version for tensor, version in versions)


def _kept(spool: Spool, result: Any) -> Callable[[], Any]:
    tensors = {slot: spooled(spool, tensor) for slot, tensor in tensors_in(result).items()}
    outline = map_tensors(result, lambda *_: torch.empty(0))
    return unwatched()(lambda: map_tensors(outline, lambda slot, _: tensors[slot]()))
