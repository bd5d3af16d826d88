"""The search against the optimum that trying every plan finds."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.support import onnx_models as models
from tests.support.commands import request_of
from tracer.core.writer import Writer
from tracer.execution.judge import Judge
from tracer.metrics.goals import parse_goal
from tracer.planning.arguments import PlanOptions
from tracer.planning.planner import Planner


def uneven_chain(seed, layers):
    """Layers of unlike sizes, some with a few large weights, so that neither impact nor cost alone orders them."""
    net = models.Net(seed)
    widths = net.rng.choice([16, 32, 64], layers + 1)
    x = net.input("x", net.normal(8, 8, widths[0]))
    for rows, columns in itertools.pairwise(widths):
        weight = net.normal(rows, columns) / np.sqrt(rows)
        weight[net.rng.integers(rows, size=3), net.rng.integers(columns, size=3)] *= net.rng.choice([1, 4, 9])
        x = net.op("Tanh", net.op("MatMul", x, weight))
    return net.model(x), net.data


def compare(seed, layers, convert, cost):
    """For goals at several shares of the target's error: the plan's cost, and the least of any plan that holds."""
    model, data = uneven_chain(seed, layers)
    judge = Judge(request := request_of(model, data, convert(model, data)))
    offer = judge.maker(request).offer_plan(judge, PlanOptions([], cost=cost, asked=("cost", "remedies")), Writer())

    def planner(limit):
        return Planner(judge, replace(offer, options=replace(offer.options, goals=[parse_goal(f"rel_l2<={limit}")])))

    every = planner(1)._choose().repair  # with a limit of 1, the budget used is the error itself, with its margin
    fixes = [fix for fix in every.space.layout.in_float(every.space.layout.units) if fix.group.positions]
    plans = [frozenset(some) for size in range(len(fixes) + 1) for some in itertools.combinations(fixes, size)]
    used = {plan: every.search.budget_used(plan) for plan in plans}
    for share in (0.8, 0.6, 0.35):
        limit = share * used[frozenset()]
        report, _ = planner(limit).run(None)
        assert report.search.met
        optimum = min(every.space.costs.of(plan) for plan in plans if used[plan] <= limit)
        yield next(point.cost for point in report.curve if point.chosen), optimum, report.holdout_looks


CONVERSIONS = {
    "int4": (6, lambda model, _: models.four_bit(model)),
    "qdq": (2, lambda model, data: models.static(model, data, per_channel=False)),
}


@pytest.mark.parametrize(("form", "seed", "cost"), [("int4", 0, "macs"), ("int4", 1, "bytes"), ("qdq", 2, "macs")])
def test_the_plan_costs_about_what_the_optimum_does(form, seed, cost):
    for found, optimum, looks in compare(seed, *CONVERSIONS[form], cost):
        assert looks == 1
        assert optimum - 1e-9 <= found <= 1.05 * optimum
