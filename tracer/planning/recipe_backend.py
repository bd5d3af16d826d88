"""Plans whose result is a recipe: for a module that is cast, a device, or a format that is only emulated."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from emulators.recipe_files import recipe_to_toml
from emulators.recipes import Recipe
from reports.records.plan import Footprint
from tracer.core.case import Case
from tracer.core.errors import as_input_errors
from tracer.core.protocols import Runner, Shapes, Step
from tracer.core.recipes import read_recipe
from tracer.execution.candidates import run_end_to_end
from tracer.execution.timing import timer_of
from tracer.planning.backend import PlanBackend, Trial, WrittenModel
from tracer.planning.groups import Fix, Layout
from tracer.planning.recipes import as_recipe

_OFF_DEVICE = "The kept units ran in FP32 on the host, and all others on the device, one at a time."
_EMULATED = "No runtime here runs this format, so every metric is emulated."


class RecipeBackend(PlanBackend):
    def __init__(
        self,
        case: Case,
        recipe: Recipe,
        scratch: Path,
        weight_shapes: Callable[[Step], Shapes],
        make_real: Callable[[Recipe], Runner] | None = None,
    ) -> None:
        """`make_real` builds the model that a recipe describes."""
        self._case, self._recipe, self._draft = case, recipe, scratch / "plan.toml"
        self.recipe, self._weight_shapes, self._make_real = recipe, weight_shapes, make_real
        self.judged = "emulated" if case.setup.target is None else "target"

    def _strictly(self, runner: Runner) -> Runner:
        return runner if self._case.setup.target is None else self._case.setup.target.strictly(runner)

    def weight_shapes(self, step: Step) -> Shapes:
        return self._weight_shapes(step)

    def as_it_is(self) -> Trial:
        return Trial(
            partial(run_end_to_end, self._case)
            if self._make_real is None
            else self._strictly(self._make_real(self._recipe))
        )

    def footprint(self, float_mac_share: float) -> Footprint:
        return Footprint(float_mac_share=float_mac_share)

    def trial(self, layout: Layout, fixes: Sequence[Fix]) -> Trial:
        if self._make_real is not None:
            return Trial(self._strictly(self._make_real(as_recipe(self._recipe, layout, fixes))))
        return Trial(partial(run_end_to_end, self._case, in_float={fix.group.unit for fix in fixes}))

    def write(self, layout: Layout, fixes: Sequence[Fix]) -> WrittenModel:
        with as_input_errors():
            text = recipe_to_toml(as_recipe(self._recipe, layout, fixes))
        self._draft.write_bytes(text.encode())
        recipe = read_recipe(self._draft)  # The proof is of what the file says.
        runner = self.trial(layout, fixes).runner if self._make_real is None else self._make_real(recipe)
        on_device = (_OFF_DEVICE,) if fixes and self._make_real is None else ()
        notes = (_EMULATED,) if self.judged == "emulated" else on_device
        timer = None if self._make_real is None else timer_of(runner)
        return WrittenModel(self._strictly(runner), [self._draft], recipe, timer=timer, notes=notes)
