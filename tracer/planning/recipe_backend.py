"""Plans whose result is a recipe: for a PyTorch module, a device callback, or a format that is only emulated."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from emulators.recipe_files import recipe_to_toml
from emulators.recipes import Recipe
from reports.records.plan import Footprint, Judged
from tracer.core.case import Case
from tracer.core.errors import as_input_errors
from tracer.core.files import write_text
from tracer.core.protocols import Runner, Step
from tracer.execution.candidates import run_end_to_end
from tracer.planning.backend import Delivery, Trial
from tracer.planning.costs import Shapes
from tracer.planning.groups import Fix, Layout
from tracer.planning.recipes import as_recipe

_OFF_DEVICE = "The kept units ran in FP32 on the host, and all others through the callback, one at a time."
_EMULATED = "No runtime here runs this format, so every metric is emulated."


class RecipeBackend:
    divisible, layers = False, ()

    def __init__(
        self,
        case: Case,
        recipe: Recipe,
        scratch: Path,
        output: Path | None,
        read: Callable[[Path], Recipe],
        weight_shapes: Callable[[Step], Shapes],
        make_real: Callable[[Recipe], Runner] | None = None,
    ) -> None:
        """`read` reads a recipe's file, and `make_real` builds the model that a recipe describes."""
        self._case, self._recipe, self._draft, self._output = case, recipe, scratch / "plan.toml", output
        self._read, self.weight_shapes, self._make_real = read, weight_shapes, make_real
        self.judged: Judged = "emulated" if case.setup.target is None else "target"

    def obstacle(self, unit: str) -> str | None:
        return None

    def as_it_is(self) -> Trial:
        return Trial(partial(run_end_to_end, self._case) if self._make_real is None else self._make_real(self._recipe))

    def footprint(self, float_mac_share: float) -> Footprint:
        return Footprint(float_mac_share=float_mac_share)

    def trial(self, layout: Layout, fixes: Sequence[Fix]) -> Trial:
        if self._make_real is not None:
            return Trial(self._make_real(as_recipe(self._recipe, layout, fixes)))
        return Trial(partial(run_end_to_end, self._case, in_float={fix.group.unit for fix in fixes}))

    def deliver(self, layout: Layout, fixes: Sequence[Fix]) -> Delivery:
        with as_input_errors():
            text = recipe_to_toml(as_recipe(self._recipe, layout, fixes))
        write_text(self._draft, text)
        recipe = self._read(self._draft)  # the proof is of what the file says
        runner = self.trial(layout, fixes).runner if self._make_real is None else self._make_real(recipe)
        on_device = (_OFF_DEVICE,) if fixes and self._make_real is None else ()
        notes = (_EMULATED,) if self.judged == "emulated" else on_device
        timed = None if self._make_real is None else runner
        return Delivery(runner, partial(self._publish, text), recipe, timed=timed, notes=notes)

    def _publish(self, text: str) -> None:
        if self._output is not None:
            write_text(self._output, text)
