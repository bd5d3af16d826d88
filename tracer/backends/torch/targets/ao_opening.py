"""From a torch.ao module to the model that pairs with it, and the target."""

from collections.abc import Callable

from torch import nn

from tracer.backends.torch.loading import LoadedModule
from tracer.backends.torch.model import TorchModel
from tracer.backends.torch.runner import Runner as ModuleRunner
from tracer.backends.torch.targets.ao_fusing import fused_like, paired_layers
from tracer.backends.torch.targets.ao_target import AoTarget
from tracer.core.protocols import Data, Runner


def ao_target(
    source: LoadedModule,
    runner: ModuleRunner,
    explored: Callable[[], TorchModel],
    module: nn.Module,
    whole: Runner,
    data: Data,
) -> tuple[TorchModel, AoTarget] | None:
    """Returns None if the target has none of the model's layers. `explored` gives the model with its own units."""
    theirs = paired_layers(source.module, module)
    fused, layers = fused_like(source, theirs, explored)
    if not layers:
        return None
    model = TorchModel(
        fused, ModuleRunner(fused.module, runner.binding, fused.device, layers, widened=fused.narrow), data
    )
    return model, AoTarget(model, module, theirs, whole, data)
