"""Finds a module's units by running it: what each reads and writes, and which torch functions it is made of."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from emulators.matching import op_family
from tracer.backends.torch import operations
from tracer.backends.torch.deferred import Deferred
from tracer.backends.torch.intercept import Call, is_leaf, numbered, run_operations
from tracer.backends.torch.kernels import INNER, InnerProducts
from tracer.backends.torch.operations import ProductCall
from tracer.backends.torch.state import Snapshot, random_state, undone
from tracer.backends.torch.structure import Arguments, is_float, is_plain, tensors_in, version_of
from tracer.core.protocols import Unit

WRITTEN = "@"  # before the slot of an argument: a result that is left in that argument
_BLOCK_ROUNDINGS = 4  # a correct kernel for a whole block may round in other places than its modules do


@dataclass(frozen=True)
class TensorSource:
    """Where a tensor's values come from. A view or a cast of it has the same source."""

    name: str
    kind: Literal["tap", "weight", "other"]
    is_float: bool = True
    channels_first: bool = False


@dataclass(frozen=True)
class Operation:
    key: Hashable
    op: str
    operands: Mapping[str, tuple[TensorSource, int]]  # the floats, by slot, each with its rank
    results: Mapping[str, str]  # the names of the floats, by slot
    product: ProductCall | None
    numbers: Mapping[str, float]
    inner: InnerProducts | None = None  # where it is no plain product, and runs some


@dataclass(eq=False)
class Entry:
    key: Hashable
    unit: Unit
    inputs: Mapping[str, TensorSource]  # by slot
    outputs: Mapping[str, TensorSource]
    operations: tuple[Operation, ...]
    origins: Mapping[str, str]  # by output slot: the result of an operation, or the input, that it is
    writes_arguments: bool
    has_state: bool  # it changes its module, or draws random numbers
    is_pure: bool  # it has none of those effects, and returns one new tensor
    is_contiguous: bool = True


def results_of(result: Any, arguments: Arguments, written: list[str]) -> dict[str, torch.Tensor]:
    """What a call returned, and the arguments in the `written` slots that it did not."""
    results = {slot: tensor for slot, tensor in tensors_in(result, objects=False).items() if is_plain(tensor)}
    if written:
        given, returned = arguments.tensors(), set(map(id, results.values()))
        results |= {WRITTEN + s: given[s] for s in written if s in given and id(given[s]) not in returned}
    return results


def operation_results(call: Call, result: Any) -> dict[str, torch.Tensor]:
    slot = operations.overwritten_slot(call.function, call.arguments)
    return results_of(result, call.arguments, [] if slot is None else [slot])


def _storage(tensor: torch.Tensor) -> int:
    return id(tensor) if isinstance(tensor, Deferred) else tensor.untyped_storage().data_ptr()


@dataclass
class Catalog:
    entries: dict[Hashable, Entry] = field(default_factory=dict)
    order: list[Hashable] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)  # the tap behind each of the model's outputs
    # By unit, or "" for none: kernels of products that ran outside every torch function on plain floats.
    unseen: dict[str, set[str]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Entry]:
        return (self.entries[key] for key in self.order)


class Explorer:
    """Watches one run, and adds the units that the catalog lacks."""

    def __init__(self, catalog: Catalog, root: nn.Module, device: torch.device) -> None:
        self._catalog, self._device = catalog, device
        self._names = {entry.unit.name for entry in catalog}
        self._previous: Hashable = None
        self.found_new = False
        self.products: list[str] = []  # kernels that have run, and that no operation has claimed yet
        self.sources = WeakIdKeyDictionary()
        for name, tensor in (*root.named_parameters(), *root.named_buffers()):
            self.sources[tensor] = TensorSource(name, "weight", is_float(tensor))

    def pass_on(self, op: str, function: Callable[..., Any], arguments: Arguments) -> Any:
        result = arguments.give_to(function)
        first = arguments.args[0] if arguments.args else None
        if op in operations.PASS_ON and isinstance(first, torch.Tensor) and (source := self.sources.get(first)):
            for tensor in tensors_in(result).values():
                is_moved = tensor.shape[1:2] != first.shape[1:2] or tensor.ndim < 3
                self.sources[tensor] = TensorSource(
                    source.name, source.kind, source.is_float, source.channels_first and not is_moved
                )
        return result

    def note_unseen(self, unit: str) -> None:
        if self.products:
            self._catalog.unseen.setdefault(unit, set()).update(self.products)
            self.products.clear()

    def unit(self, call: Call) -> Any:
        self.note_unseen("")
        entry = self._catalog.entries.get(call.key)
        given = {slot: tensor for slot, tensor in call.arguments.tensors().items() if is_plain(tensor)}
        if entry is None or _may_vary(entry, call) or not given.keys() <= entry.inputs.keys():
            result, entry = self._examine(call, given, entry)
            if entry is None:
                return result
        else:
            result = call.run()
            self.products.clear()
        self._previous = call.key
        for slot, tensor in results_of(result, call.arguments, written_slots(entry)).items():
            if slot in entry.outputs:
                entry.is_contiguous &= tensor.is_contiguous()
                self.sources[tensor] = entry.outputs[slot]
                if entry.writes_arguments and tensor._base is not None:
                    self.sources[tensor._base] = entry.outputs[slot]
        return result

    def _examine(self, call: Call, given: Mapping[str, torch.Tensor], old: Entry | None) -> tuple[Any, Entry | None]:
        name = old.unit.name if old else self._free_name(call.name)
        for slot, tensor in given.items():
            self.sources.setdefault(tensor, TensorSource(f"{name}:argument {slot}", "other", is_float(tensor)))
        inputs = {slot: self.sources[tensor] for slot, tensor in given.items()}
        versions = {slot: version_of(tensor) for slot, tensor in given.items()}
        found: list[Operation] = []
        spare = [_BLOCK_ROUNDINGS] if call.module is not None and not is_leaf(call.module, call.path) else []
        overwritten: set[int] = set()

        def record(inner: Call) -> Any:
            spare.append(operations.spare_roundings(inner.op, inner.arguments))
            slot = operations.overwritten_slot(inner.function, inner.arguments)
            if slot is not None and is_plain(tensor := inner.arguments.by_slot()[slot]):
                overwritten.add(_storage(tensor))
            return self._operation(inner, name, found)

        before, noise = None if call.module is None else Snapshot(call.module), random_state(self._device)
        result = run_operations(call.function, call.arguments, record, self.pass_on)
        self.note_unseen(name)
        if old is not None and given.keys() <= old.inputs.keys():
            return result, self._extended(old, found)
        has_state = not torch.equal(noise, random_state(self._device)) or (before is not None and before.differs())
        written = [
            slot
            for slot, tensor in given.items()
            if version_of(tensor) != versions[slot] or (versions[slot] is None and _storage(tensor) in overwritten)
        ]
        results = results_of(result, call.arguments, written)
        if not results:  # as under vmap
            self.products += [operation.op for operation in found if operation.product or operation.inner]
            self.note_unseen(name)
            return result, None
        is_first = any(op_family(operation.op) in operations.CHANNELS_FIRST for operation in found) or (
            any(source.channels_first for source in inputs.values()) and not any(op.product for op in found)
        )
        outputs = {
            slot: TensorSource(name if len(results) == 1 else f"{name}:{slot}", "tap", is_float(tensor), is_first)
            for slot, tensor in results.items()
        }
        taps = tuple(source.name for source in outputs.values())
        pieces = call.path.split(".")[: -1 if call.module is not None else None] if call.path else []
        unit = Unit(
            name=name,
            op=call.op,
            nodes=(call.path or name,),
            tensors=taps,
            inputs=tuple(dict.fromkeys(source.name for source in inputs.values() if source.kind == "tap")),
            outputs=taps,
            scope=tuple(".".join(pieces[: end + 1]) for end in range(len(pieces))),
            channel_axis=1 if is_first else -1,
            joins=op_family(call.op) in ("concat", "stack"),
            spare_roundings=sum(spare),
        )
        writes = bool(written) or (call.module is not None and call.arguments.hold_objects())
        is_new = isinstance(result, torch.Tensor) and _storage(result) not in map(_storage, given.values())
        origins = {slot: self.sources[tensor].name for slot, tensor in results.items() if tensor in self.sources}
        is_pure = is_new and bool(found) and not writes and not has_state
        entry = Entry(call.key, unit, inputs, outputs, tuple(found), origins, writes, has_state, is_pure)
        self._add(entry)
        return result, entry

    def _extended(self, entry: Entry, found: list[Operation]) -> Entry:
        """With what another call of the unit has done besides."""
        known = {operation.key: operation for operation in entry.operations}
        for operation in found:
            if (inner := known.setdefault(operation.key, operation).inner) and operation.inner:
                inner.origins |= operation.inner.origins
        if len(known) > len(entry.operations):
            self._add(entry := replace(entry, operations=tuple(known.values())))
        return entry

    def _operation(self, call: Call, unit: str, found: list[Operation]) -> Any:
        name = f"{unit}/{call.name}"
        operands = {
            slot: (self.sources.get(tensor) or TensorSource(f"{name}:argument {slot}", "other"), tensor.ndim)
            for slot, tensor in call.arguments.tensors().items()
            if is_float(tensor) and slot != "out"
        }
        self.note_unseen(unit)
        result = call.run()
        tensors = {slot: tensor for slot, tensor in operation_results(call, result).items() if is_float(tensor)}
        results = {slot: name if len(tensors) == 1 else f"{name}:{slot}" for slot in tensors}
        # What is computed from weights alone, as weight_norm does, is a weight to its reader.
        is_weight = all(source.kind == "weight" for source, _ in operands.values()) and len(operands) == len(
            call.arguments.tensors()
        )
        for slot, tensor in tensors.items():
            self.sources[tensor] = TensorSource(results[slot], "weight" if is_weight else "other")
        product, inner = operations.product_of(call.op, call.arguments), None
        if self.products and product is None:
            with undone(None, self._device):
                inner = InnerProducts.of(call.function, call.arguments)
        self.products.clear()
        numbers = operations.numbers_in(call.op, call.arguments)
        found.append(Operation(call.key, call.op, operands, results, product, numbers, inner))
        return result

    def _free_name(self, name: str) -> str:
        """Another branch of the code may have taken it in another run."""
        stem, count = name.partition("#")[0], 1
        while name in self._names:
            count += 1
            name = numbered(stem, count)
        return name

    def _add(self, entry: Entry) -> None:
        order = self._catalog.order
        if entry.key not in self._catalog.entries:
            is_last = not order or order[-1] == self._previous
            position = len(order) if is_last else 0 if self._previous is None else order.index(self._previous) + 1
            order.insert(position, entry.key)
        self._catalog.entries[entry.key] = entry
        self._names.add(entry.unit.name)
        self.found_new = True


def _may_vary(entry: Entry, call: Call) -> bool:
    """A user's own leaf may loop over the experts that these samples choose. One step of an LSTM shows no state."""
    is_users = call.module is not None and not type(call.module).__module__.startswith("torch.nn.")
    return is_users or any(one.inner and INNER not in one.inner.origins for one in entry.operations)


def written_slots(entry: Entry) -> list[str]:
    return [slot.removeprefix(WRITTEN) for slot in entry.outputs if slot.startswith(WRITTEN)]
