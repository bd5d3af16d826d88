"""A quick slice of tests/benchmarks/generated_faults.py."""

import pytest

pytest.importorskip("torch")

from tests.benchmarks.generated_faults import controls, faults
from tests.support.generated_networks import network


@pytest.mark.parametrize(
    ("family", "exporter", "stock", "planted"),
    [
        ("encoder", "torchscript", ["qdq of the layers", "dynamic", "fp16"], ["outlier channel", "wrong scale"]),
        ("unet", "torchscript", ["qdq", "fp16"], ["narrow range", "uneven weight"]),
        ("mlp", "dynamo", ["qoperator"], ["fp16 overflow", "fp16 underflow", "stale weight"]),
    ],
)
def test_healthy_networks_pass_and_faults_are_placed_and_explained(family, exporter, stock, planted):
    model, data = network(family, exporter, seed=0)
    for outcome in controls(model, data, stock):
        assert outcome.marks == ("healthy",), outcome
    for outcome in faults(model, data, 0, planted):
        assert outcome.marks == ("planted", "right place", "right cause"), outcome
