"""Gives the FP32 model the layers of a torch.ao target: one unit wherever the target has one fused kernel."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

from tracer.backends.torch.intercept import modules_by_path
from tracer.backends.torch.libraries.ao_layers import ends_in_relu, is_ao_layer, is_prepared, read_weight
from tracer.backends.torch.loading import LoadedModule, copy_of
from tracer.backends.torch.model import TorchModel

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_DEEPEST_WRAPPER = 3


def paired_layers(model: nn.Module, target: nn.Module) -> dict[str, nn.Module]:
    """The target's modules by the model's paths. The target may be a wrapper, such as a QuantWrapper."""
    ours = modules_by_path(model).keys()
    parts = (part for path, part in modules_by_path(target).items() if path.count(".") < _DEEPEST_WRAPPER)
    return max(map(modules_by_path, parts), key=lambda theirs: len(ours & theirs.keys()))


def fused_like(
    source: LoadedModule, theirs: Mapping[str, nn.Module], explored: Callable[[], TorchModel]
) -> tuple[LoadedModule, set[str]]:
    """Returns the same function with the target's fusions, and the paths of the modules that count as one unit.

    A ReLU that the target has fused also stays where it is, since it changes nothing there and may have other callers.
    """
    ours = modules_by_path(source.module)
    layers = {path for path, layer in theirs.items() if path in ours and is_ao_layer(layer)}
    plain = {path for path in layers if path and not is_ao_layer(ours[path])}
    gone = {path for path, part in ours.items() if isinstance(part, _BATCH_NORMS) and _is_gone(theirs.get(path))}
    norms = _norms_after(explored(), plain, gone, theirs) if gone and plain else {}
    with_relu = {path for path in plain if ends_in_relu(theirs[path])}
    if not norms and not with_relu:
        return source, layers
    module = copy_of(source.in_fp32()).eval()
    for path in norms.keys() | with_relu:
        layer = module.get_submodule(path)
        if path in norms:
            layer = _folded(layer, module.get_submodule(norms[path]))
            module.set_submodule(norms[path], nn.Identity())
        if path in with_relu:
            layer = type(type(theirs[path]).__name__, (nn.Sequential,), {})(layer, nn.ReLU())
        module.set_submodule(path, layer)
    return replace(source, module=module, narrow=()), layers


def _is_gone(layer: nn.Module | None) -> bool:
    return layer is None or isinstance(layer, nn.Identity)


def _norms_after(
    model: TorchModel, layers: set[str], norms: set[str], theirs: Mapping[str, nn.Module]
) -> dict[str, str]:
    """By layer, the BatchNorm that reads its result."""
    writers = {tap: unit.nodes[0] for unit in model.units for tap in unit.outputs}
    pairs = ((writers.get(unit.inputs[0], ""), unit.nodes[0]) for unit in model.units if unit.inputs)
    return {
        path: norm
        for path, norm in pairs
        if norm in norms and path in layers and (is_prepared(theirs[path]) or read_weight(theirs[path]))
    }


def _folded(layer: nn.Module, norm: nn.Module) -> nn.Module:
    assert isinstance(norm, _BATCH_NORMS)
    if isinstance(layer, nn.Linear):
        return fuse_linear_bn_eval(layer, norm)
    assert isinstance(layer, nn.modules.conv._ConvNd)
    return fuse_conv_bn_eval(layer, norm, transpose=layer.transposed)
