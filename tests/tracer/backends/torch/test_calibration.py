import math

import numpy as np
import pytest
import torch

from tracer.backends.torch.widths import calibration
from tracer.backends.torch.widths.calibration import LayerInputs


def by_the_book(weights, rounded, exact, step):
    """Optimal Brain Quantization in float64, with the whole inverse made anew for each input."""
    energy = np.square(rounded).sum(0)
    lower_median = np.sort(energy)[(len(energy) - 1) // 2]
    damping = 0.5 * math.sqrt(rounded.shape[1] / len(rounded)) * (energy + lower_median) / 2
    moment = rounded.T @ rounded + np.diag(damping)
    aimed = weights + 0.5 * np.linalg.solve(moment, rounded.T @ (exact - rounded) @ weights)
    result, order = aimed.copy(), np.argsort(-energy)
    for done, at in enumerate(order):
        rest = order[done:]
        inverse = np.linalg.inv(moment[np.ix_(rest, rest)])
        result[rest] += np.outer(inverse[0] / inverse[0, 0], np.rint(result[at] / step) * step - result[at])
    return aimed, result


@pytest.mark.parametrize("tokens", [5, 39, 40, 90])
def test_few_tokens_and_many_give_the_rounding_of_the_textbook(tokens, monkeypatch):
    monkeypatch.setattr(calibration, "_BLOCK_INPUTS", 16)
    random = np.random.default_rng(tokens)
    rounded = random.normal(size=(tokens, 6)) @ random.normal(size=(6, 40)) + random.normal(size=(tokens, 40))
    rounded[0, 3] = 20_000  # a massive activation
    exact, weights = rounded + 0.1 * random.normal(size=rounded.shape), random.normal(size=(40, 12))
    aimed, expected = by_the_book(weights, rounded, exact, 0.5)
    inputs, ours = LayerInputs(*(torch.tensor(one).float() for one in (rounded, exact))), torch.tensor(weights).float()
    inputs.aim(ours)
    np.testing.assert_allclose(ours, aimed, atol=1e-3)
    found = np.full_like(expected, np.nan)

    def round_input(at, values):
        found[at] = np.rint(values / 0.5) * 0.5
        return found[at]

    inputs.compensate(ours, round_input)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert not np.array_equal(found, np.rint(aimed / 0.5) * 0.5)
