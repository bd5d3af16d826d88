"""The solver against trying every choice."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracer.planning.knapsack import Item, Knapsack


def problem(seed):
    """Losses over twelve orders of magnitude, as a NaN beside rounding noise gives them."""
    rng = np.random.default_rng(seed)
    shared = dict(enumerate(rng.random(3)))
    groups = [
        [
            Item(group, 10 ** rng.uniform(-8, 4), rng.random(), frozenset(rng.choice(3, rng.integers(3)).tolist()))
            for _ in range(3)
        ]
        for group in range(4)
    ]

    def totals(choice):
        keys = {key for option in choice for key in option.shares}
        return sum(one.loss for one in choice), sum(one.cost for one in choice) + sum(shared[key] for key in keys)

    return Knapsack([*itertools.chain(*groups)], shared), totals, [totals(one) for one in itertools.product(*groups)]


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(0, 80))
def test_both_ways_round_it_finds_the_optimum(seed, at):
    knapsack, totals, every = problem(seed)
    most_loss, most_cost = (1.001 * limit for limit in every[at])
    loss, cost = totals(knapsack.cheapest(most_loss))
    assert loss <= 1.0001 * most_loss
    assert cost == pytest.approx(min(c for one, c in every if one <= most_loss), rel=2e-3)
    loss, cost = totals(knapsack.least_loss(most_cost))
    assert cost <= 1.0001 * most_cost
    assert loss == pytest.approx(min(one for one, c in every if c <= most_cost), rel=2e-3)


def test_an_option_brings_those_that_it_implies_and_a_limit_can_be_out_of_reach():
    free_input = Item("input", 0, 5)
    in_float = Item("operation", 0, 1, implies=(free_input,))
    knapsack = Knapsack([Item("input", 0.1, 0), free_input, Item("operation", 1, 0), in_float])
    assert knapsack.cheapest(0.5) == [free_input, in_float]
    assert knapsack.least_loss(-1) is None
