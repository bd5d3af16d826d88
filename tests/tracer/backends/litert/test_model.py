"""The short cuts by which the FP32 model runs give what the plain way gives."""

import numpy as np
import pytest

from tests.support import lite_models as lite
from tests.support.commands import case_of
from tracer.analysis.trials import Perturbation, TrialRunner, whole_trial
from tracer.execution.workers import Threads


@pytest.fixture
def files(tmp_path):
    net, graph = lite.convnet(samples=2)
    model = lite.save(graph, tmp_path / "float.tflite")
    return model, net.data, lite.quantized(model, net.data)


def test_stretches_give_the_taps_of_single_operators_and_the_outputs_of_the_file(files):
    case = case_of(*files)
    for sample in (0, 1):
        batch, steps, lent = case.data.load((sample,)), [], {}
        golden = case.model.golden(batch, steps.append)
        outputs = case.model.lend_taps(batch, lambda _, taps: lent.update({n: v.copy() for n, v in taps.items()}))  # noqa: B023
        for step in steps:
            for name, alone in step.part.run(step.inputs).items():
                np.testing.assert_array_equal(step.outputs[name], alone)
                np.testing.assert_array_equal(lent[name], alone)
        case.model.lend_taps(case.data.load((1 - sample,)), lambda *_: None)  # It must not write over the outputs.
        for found in (golden, outputs, next(case.model.resume(batch, [{}]))):
            np.testing.assert_allclose(*found.values(), lite.run(*files[:2])[[sample]], rtol=1e-5, atol=1e-6)


def test_other_weights_leave_the_exact_ones_alone(files):
    case, steps = case_of(*files), []
    case.model.golden(case.data.load((0,)), steps.append)
    step = next(step for step in steps if step.unit.op == "FULLY_CONNECTED" and not step.part.operators[0].activation)
    weight = next(point for point in case.setup.points[step.unit.name] if point.role == "weight")
    (x,), (exact,), (emulated,) = step.inputs.values(), step.outputs.values(), step.emulate([weight]).values()
    expected = x @ (step.rounded(weight) - step.exact(weight)).T
    np.testing.assert_allclose(emulated - exact, expected, atol=np.abs(expected).max() / 100)
    np.testing.assert_array_equal(*step.part.run(step.inputs).values(), exact)


def test_an_input_that_is_on_its_grid_already_needs_no_rounding(files):
    case = case_of(*files)
    points = case.setup.points
    first = next((unit, point) for unit in points for point in points[unit] if point.role == "output")
    for left_out in (set(), {first}):
        kept = {
            unit: [at for at, point in enumerate(own) if (unit, point) not in left_out] for unit, own in points.items()
        }
        trials = {"plain": tuple(Perturbation(unit, tuple(own)) for unit, own in kept.items() if own)}
        trials["short"] = whole_trial(points, left_out)
        assert sum(len(one.points) for one in trials["short"]) < sum(map(len, kept.values()))
        scored = TrialRunner(case, Threads(case), 1).run("", trials, [0, 1])
        assert scored["short"].size == scored["plain"].size > 0
