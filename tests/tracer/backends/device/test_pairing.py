"""Dumps from another toolchain: its own names, channels last, and integer codes."""

import numpy as np
import onnx.parser
import pytest

import tracer
from tests.support.commands import case_of

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((4, 3, 6, 6), np.float32)
WEIGHTS = [RANDOM.standard_normal(shape, np.float32) / 3 for shape in ((4, 3), (6, 4), (5, 6))]
SCALE = np.float32(0.05)


def network(is_quantized, gain=1.0):
    """Three 1x1 convolutions. The second has as many channels as rows and columns."""
    layers, last = [], "x"
    for at in range(3):
        layers.append(f"[conv{at}] c{at} = Conv({last}, w{at})")
        last = f"c{at}"
        if is_quantized:
            layers.append(f"[q{at}] k{at} = QuantizeLinear(c{at}, s, z) [dq{at}] d{at} = DequantizeLinear(k{at}, s, z)")
            last = f"d{at}"
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 17]>
        net (float[N, 3, 6, 6] x) => (float[N, 5, 6, 6] {last}) {{ {" ".join(layers)} }}"""
    )
    constants = {f"w{at}": w[:, :, None, None] * np.float32(gain if at == 1 else 1) for at, w in enumerate(WEIGHTS)}
    constants |= {"s": np.array(SCALE), "z": np.array(128, np.uint8)} if is_quantized else {}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return model


def device(rounded, second=WEIGHTS[1]):
    """Each layer's result, channels last."""
    results = [np.moveaxis(X, 1, -1)]
    for weight in (WEIGHTS[0], second, WEIGHTS[2]):
        results.append(rounded(results[-1] @ weight.T).astype(np.float32))
    return results[1:]


def on_grid(values):
    """Rounds a few values near a tie the other way, as a fixed-point multiplier does."""
    return np.clip(np.rint(values / SCALE + 0.002), -128, 127) * SCALE


def saved(folder, names, arrays):
    np.savez(folder / "dump.npz", **dict(zip(names, arrays, strict=False)))
    return folder / "dump.npz"


def found(model, dump):
    report = tracer.trace(model, X, target=dump, dump_mode="free-running")
    return [finding.units for finding in report.findings]


@pytest.mark.parametrize("names", [("conv0", "conv1", "conv2"), ("stem", "body", "head")])
def test_a_tensor_that_fits_either_way_has_the_layout_of_the_others(tmp_path, names):
    """Its values are all wrong, so under a foreign name only its place in the order pairs it."""
    arrays = device(np.float32, np.random.default_rng(1).standard_normal((6, 4), np.float32))
    assert found(network(False), saved(tmp_path, names, arrays)) == [("conv1",)]


@pytest.mark.parametrize("names", [("conv0", "conv1", "conv2"), ("stem", "body", "head")])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.float32])
def test_a_quantized_reference_is_compared_by_its_codes(tmp_path, names, dtype):
    arrays = device(on_grid)
    if dtype is not np.float32:
        arrays = [(np.rint(values / SCALE) + 128 + np.iinfo(dtype).min).astype(dtype) for values in arrays]
    dump = saved(tmp_path, names, arrays)
    assert found(network(True), dump) == []
    assert found(network(True, gain=1.5), dump) == [("conv1",)]


def test_only_units_whose_error_cannot_reach_the_outputs_count_as_not_checked(tmp_path):
    def not_checked(target, mode="free-running"):
        return " ".join(case_of(network(False), X, target=target, dump_mode=mode).setup.not_checked)

    arrays = device(np.float32)
    assert not_checked(saved(tmp_path, ["conv2"], arrays[2:])) == ""
    assert "for conv0 and 1 more unit" in not_checked(tmp_path / "dump.npz", "teacher-forced")
    assert "for conv2," in not_checked(saved(tmp_path, ["conv1"], arrays[1:]))
    assert "only 2 of the 4 samples" in not_checked(saved(tmp_path, ["conv2"], [arrays[2][:2]]))
    skipping = not_checked(lambda unit, *args: unit.function(*args) if unit.name != "conv1" else NotImplemented, None)
    assert "skips 1 of 3 units, such as conv1" in skipping
