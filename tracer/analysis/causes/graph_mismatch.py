"""The target's own graph, in exact arithmetic, is not the emulation."""

from reports.records.released import Blame
from tracer.analysis.causes.cause import Cause, Mismatch
from tracer.analysis.causes.runtime import describe_gap
from tracer.analysis.measure import Tally
from tracer.core.protocols import Unit


class GraphMismatch(Cause):
    name = "graph_mismatch"
    title = "The target's graph differs from the model"
    remedies = {
        "": "More bits will not help. Fix the step that made the target (export, optimizer or quantizer), "
        "or check that it was made from this very model."
    }
    blame: Blame = "graph"
    spoils_unit = True

    def in_target(self, unit: Unit, tally: Tally) -> Mismatch | None:
        if not tally.graph_mismatches:
            return None
        (gap, figures), differences = describe_gap(tally), tally.facts.differences
        how = f": {'; '.join(differences[:3])}" if differences else ""
        evidence = f"The target's graph is not the model's{how}. Even in exact arithmetic, its result {gap}."
        return Mismatch(
            evidence, "; ".join(differences[:2]) or "the target computes another function", figures, unit.op
        )
