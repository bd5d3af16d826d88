"""A real trace with examples for each task, of a target whose answers are changed."""

from functools import cache

import numpy as np

import tracer
from tests.support import onnx_models as models
from tests.support.onnx_models import Net

SAMPLES, SIDE = 6, 32


def _hills(rng, channels):
    centres = rng.uniform(4, SIDE - 4, (2, SAMPLES, channels, 1, 1))
    return np.exp(-((np.arange(SIDE)[:, None] - centres[0]) ** 2 + (np.arange(SIDE) - centres[1]) ** 2) / 40)


def _answers(task, rng):
    """Returns FP32's output, and what the target adds to each sample's."""
    if task == "detections":
        boxes = np.concatenate([rng.uniform(8, 24, (SAMPLES, 60, 2)), rng.uniform(6, 14, (SAMPLES, 60, 2))], -1)
        scores = np.zeros((SAMPLES, 60, 3))
        scores[:, :3] = 0.9 * np.eye(3)
        shift = np.zeros((60, 7))
        shift[2, 6] = -0.8
        return np.concatenate([boxes, scores], -1), shift
    if task in ("segmentation", "keypoints"):
        return _hills(rng, 3), 1.2 * _hills(rng, 3)[0]
    shape = {"ranking": (1,), "transcript": (40, 6)}.get(task, (12,))
    return 4 * rng.normal(size=(SAMPLES, *shape)), 4 * rng.normal(size=shape)


@cache
def trace_of(task):
    net = Net()
    if task == "tokens":
        hidden = net.op("Gather", net.normal(64, 32), net.input("ids", net.rng.integers(64, size=(SAMPLES, 12))))
        model = net.model(net.dense(hidden, 32, 64, "logits", 16))
        return tracer.trace(model, net.data, target=models.four_bit(model), examples=2)
    values, shift = _answers(task, net.rng)
    if task in ("detections", "segmentation", "keypoints"):
        net.input("image", np.broadcast_to(np.linspace(0, 1, SIDE), (SAMPLES, 3, SIDE, SIDE)))
    sums = net.op("Add", net.input("x", values), np.zeros(shift.shape), name="head/Add")
    model = net.model(net.op("Mul", sums, np.ones(1), name="answer"))
    changed = ("answer", np.negative) if task == "ranking" else ("head/Add", lambda _: shift)
    return tracer.trace(model, net.data, target=models.with_weight(model, *changed), task=task, examples=2)
