"""From a cast, or a user's module, to a target and its rounding points."""

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from emulators.recipes import Recipe
from tracer.backends.hf.sources import quietly
from tracer.backends.torch.binding import Binding, bind
from tracer.backends.torch.casting import apply_recipe
from tracer.backends.torch.long_windows import first_tokens
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.runner import Runner, reason
from tracer.backends.torch.spooling import mapped
from tracer.backends.torch.state import inference
from tracer.backends.torch.targets.module_target import ModuleTarget
from tracer.backends.torch.targets.pairing import UnitPairing, inner_module, pair_weights
from tracer.backends.torch.targets.rotations import unrotated_parts, with_parts
from tracer.backends.torch.targets.stored_weights import StoredWeights
from tracer.backends.torch.written_weights import finding_writes
from tracer.core.errors import CannotRun
from tracer.core.protocols import Arrays, Batch, Data
from tracer.metrics.comparing import compare_taps

_TRIED_ALONE = 3
_NOISE = 1e-3
_CANCELLED = 2  # faults that do not cancel make the whole at least about as wrong as any one of them


def cast_target(model: TorchModel, recipe: Recipe, data: Data) -> ModuleTarget:
    """Raises CannotRun if the cast module does not run."""
    source = model.source.in_fp32() if len(recipe.rules) > 1 else model.source.module
    module = apply_recipe(source, recipe, lambda weight: mapped(weight.to(model.source.device)))
    for part in module.modules():
        part.training = False
    runner = Runner(module, model.runner.binding, model.source.device, model.runner.layout.blocks)
    target = ModuleTarget(model, runner, data)
    if len(recipe.rules) > 1:  # a kept unit reads FP32 copies
        target.types.stored.clear()
    return target


def deployed_runner(module: nn.Module, model: Runner, batch: Batch, inner: nn.Module | None) -> Runner:
    """Runs a user's target as its user does. Raises CannotRun."""
    binding = model.binding if _accepts(module, model.binding) else bind(module, batch.feed)
    dtype = next((one.dtype for one in module.parameters() if one.is_floating_point()), torch.float32)
    binding = Binding(binding.positional, binding.keywords, dtype if dtype.itemsize == 2 else torch.float32)
    # Libraries unpack their weights in the first run, which a Runner would undo each time.
    try:
        with quietly(), finding_writes(module), inference(list(module.modules()), model.device, None):
            binding.arguments(first_tokens(module, batch).feed, model.device).give_to(module)
    except Exception as error:
        raise CannotRun(f"forward fails with {reason(error)}") from None
    return Runner(module, binding, model.device, model.layout.leaves, inner=inner, as_deployed=True)


def module_target(model: TorchModel, runner: Runner, data: Data, rename: Callable[[Arrays], Arrays]) -> ModuleTarget:
    pairing, deployed = pair_weights(model, runner.layout.modules), None
    if (twin := _unrotated(model, runner, pairing, data.load(model.probes[0]), rename)) is not None:
        pairing, runner, deployed = pair_weights(model, twin.layout.modules), twin, runner
    weights = StoredWeights(model, pairing.stored, data.load(model.probes[0]))
    target = ModuleTarget(model, runner, data, pairing, weights, rename, deployed)
    differing = [unit.name for unit in model.units if weights.differences(unit.name)]
    # A gate and its up projection, swapped, cancel in part, and are wrong all the same.
    if len(differing) > 1 and not weights.has_swaps and _cancel(model, target, differing, data.load(model.probes[0])):
        target.left_out = set(differing)
    target.left_out |= _perhaps_fused(model, runner, pairing.unread.keys())
    return target


def _unrotated(
    model: TorchModel, runner: Runner, pairing: UnitPairing, batch: Batch, rename: Callable[[Arrays], Arrays]
) -> Runner | None:
    """The target in the model's basis, if it is rotated and a run shows that the rotation was followed everywhere."""
    layout = runner.layout
    if not (parts := unrotated_parts(model, layout.modules, pairing.stored)):
        return None
    root = with_parts(layout.root, layout.modules, parts)
    inner = inner_module(model.runner.layout, root)
    twin = Runner(root, runner.binding, runner.device, layout.blocks, inner=inner, as_deployed=True)
    try:
        golden, whole, got = model.runner.outputs(batch), rename(runner.outputs(batch)), rename(twin.outputs(batch))
    except CannotRun:
        return None
    # The two round in other places, and so may differ as much as the target does from the model.
    return twin if compare_taps(whole, got).size <= _CANCELLED * compare_taps(golden, whole).size + _NOISE else None


def _perhaps_fused(model: TorchModel, runner: Runner, unread: Collection[str]) -> set[str]:
    """The layers that are gone from the target, behind one whose format is unread. That one may do their work."""
    found: set[str] = set()
    taps = {tap for unit in model.units if unit.nodes[0] in unread for tap in unit.outputs}
    for unit in model.units:
        if isinstance(runner.layout.modules.get(unit.nodes[0]), nn.Identity) and not taps.isdisjoint(unit.inputs):
            found.add(unit.name)
            taps.update(unit.outputs)
    return found


def _cancel(model: TorchModel, target: ModuleTarget, units: Sequence[str], batch: Batch) -> bool:
    """Whether the whole target is much nearer to the model than one of these units alone leaves it."""
    changes = [{unit: target.run_unit} for unit in units[:_TRIED_ALONE]]
    *alone, golden = model.resume(batch, [*changes, {}])

    def error(outputs: Arrays | CannotRun) -> float:
        if isinstance(golden, CannotRun) or isinstance(outputs, CannotRun):
            return math.nan
        return compare_taps(golden, outputs).size

    whole = error(target.run_end_to_end(batch))
    return any(_CANCELLED * whole < error(outputs) < math.inf for outputs in alone)


def _accepts(module: Any, binding: Binding) -> bool:
    try:
        inspect.signature(module.forward).bind(*binding.positional, **binding.keywords)
    except TypeError:
        return False
    return True
