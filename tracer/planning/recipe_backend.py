"""Plans whose result is a recipe: for a PyTorch module, a device callback, or a format that is only emulated."""

from collections.abc import Callable, Sequence
from functools import partial

from emulators.recipes import Recipe
from reports.records.plan import Judged
from tracer.core.case import Case
from tracer.core.protocols import Arrays, Batch, Step
from tracer.planning.backend import Delivery
from tracer.planning.costs import Shapes
from tracer.planning.groups import Fix, Layout
from tracer.planning.recipes import as_recipe
from tracer.planning.trials import Runner

_OFF_DEVICE = "The kept units ran in FP32 on the host, and all others through the callback, one at a time."
_EMULATED = "No runtime here runs this format, so every figure is emulated."


class RecipeBackend:
    divisible = False

    def __init__(
        self,
        case: Case,
        recipe: Recipe,
        store: Callable[[Recipe], Recipe],
        publish: Callable[[], None],
        weight_shapes: Callable[[Step], Shapes],
        make_real: Callable[[Recipe], Runner] | None = None,
    ) -> None:
        """`store` writes a recipe and reads it back, and `publish` makes the last such file the output.

        `make_real` builds the model that a recipe describes.
        """
        self._case, self._recipe, self._store, self._make_real = case, recipe, store, make_real
        self._publish, self.weight_shapes = publish, weight_shapes
        self.judged: Judged = "emulated" if case.setup.target is None else "target"

    def obstacle(self, unit: str) -> str | None:
        return None

    def runner(self, layout: Layout, fixes: Sequence[Fix]) -> Runner:
        if self._make_real is not None:
            return self._make_real(as_recipe(self._recipe, layout, fixes))
        return partial(self._follow, {fix.group.unit for fix in fixes})

    def _follow(self, kept: set[str], batch: Batch) -> Arrays:
        setup = self._case.setup

        def run_unit(step: Step) -> Arrays:
            if step.unit.name in kept:
                return step.outputs
            if setup.target is not None:
                return setup.target.run_unit(step)
            return step.emulate(setup.points.get(step.unit.name, ()))

        return self._case.model.follow(batch, run_unit).outputs()

    def deliver(self, layout: Layout, fixes: Sequence[Fix]) -> Delivery:
        recipe = self._store(as_recipe(self._recipe, layout, fixes))
        runner = self.runner(layout, fixes) if self._make_real is None else self._make_real(recipe)
        on_device = (_OFF_DEVICE,) if fixes and self._make_real is None else ()
        return Delivery(runner, self._publish, recipe, notes=(_EMULATED,) if self.judged == "emulated" else on_device)
