"""Every matrix product is rounded however it is spelled, or is named as not checked."""

import numpy as np
import pytest

import tracer
from tests.support.commands import case_of
from tests.support.onnx_models import Net, dynamic, rel_l2, run, scrambled

MICROSOFT = {"domain": "com.microsoft"}
SPELLINGS = {
    "MatMul": lambda net, x, w: net.op("MatMul", x, w, name="product"),
    "Einsum": lambda net, x, w: net.op("Einsum", x, w, equation="bsk,kn->bsn", name="product"),
    "transposed": lambda net, x, w: net.op("Einsum", w.T, x, equation="nk, ...k -> ...n", name="product"),
    "FusedMatMul": lambda net, x, w: net.op("FusedMatMul", x, w.T, transB=1, name="product", **MICROSOFT),
}


def spelled(spelling):
    net = Net()
    x = net.input("x", net.normal(4, 3, 64))
    return net.model(SPELLINGS[spelling](net, x, net.normal(64, 32) * np.geomspace(0.1, 10, 32))), net.data


def fused(op):
    net = Net()
    x = net.input("x", net.normal(1, 12, 32))  # one sample, since dynamic scales depend on the batch
    if op == "LSTM":
        x = net.op("Transpose", x, perm=[1, 0, 2])
        y = net.op("LSTM", x, net.normal(1, 128, 32) / 6, net.normal(1, 128, 32) / 6, hidden_size=32, name="product")
    elif op == "Attention":
        y = net.op(op, x, net.normal(32, 96) / 6, net.normal(96), num_heads=2, name="product", **MICROSOFT)
    else:
        y = net.op(op, x, net.op("Neg", x), net.op("Tanh", x), num_heads=2, name="product", **MICROSOFT)
    return net.model(net.dense(y, 32, 8, "head")), net.data


def not_checked(model, data, **options):
    return " ".join(case_of(model=model, data=data, calibration_data=data, **options).setup.not_checked)


def product(report):
    return next(unit for unit in report.units if unit.name == "product")


@pytest.mark.parametrize("recipe", ["mxfp4", "int8-weights"])
@pytest.mark.parametrize("spelling", ["Einsum", "transposed", "FusedMatMul"])
def test_a_product_loses_what_the_same_matmul_loses(spelling, recipe):
    expected, got = (tracer.trace(*spelled(one), recipe=recipe).outputs[0].rel_l2 for one in ("MatMul", spelling))
    assert got == pytest.approx(expected, rel=1e-3)
    assert expected > 1e-3
    assert not not_checked(*spelled(spelling), recipe=recipe)


@pytest.mark.parametrize("op", ["LSTM", "Attention", "MultiHeadAttention"])
def test_a_fused_operator_is_rounded_outside_and_named_for_its_inside(op):
    model, data = fused(op)
    assert product(tracer.trace(model, data, recipe="mxfp4")).impact > 0.02
    assert f"product ({op})" in not_checked(model, data, recipe="mxfp4")
    assert not not_checked(model, data, recipe="int8-weights")


@pytest.mark.parametrize("recipe", ["int8", "int8-dynamic", "bf16-accumulate"])
def test_a_product_that_a_recipe_cannot_reach_is_named(recipe):
    assert "product (Einsum)" in not_checked(*spelled("Einsum"), recipe=recipe)
    assert not not_checked(*spelled("MatMul"), recipe=recipe)


def test_a_product_that_the_user_keeps_is_not_named():
    assert not not_checked(*fused("MultiHeadAttention"), recipe="int8:keep=product")


def test_a_weight_that_the_builder_does_not_see_is_named():
    net = Net()
    weight = net.op("Reshape", net.normal(256), [16, 16])
    model = net.model(net.op("MatMul", net.layer(net.input("x", net.normal(4, 16)), 16, 16), weight, name="product"))
    assert "product (MatMul)" in not_checked(model, net.data, recipe="int4-weights")


@pytest.mark.parametrize("disguise", [lambda target: target, scrambled])
@pytest.mark.parametrize("op", ["LSTM", "Attention"])
def test_an_operator_that_takes_a_dynamic_scale_is_measured(op, disguise):
    model, data = fused(op)
    report = tracer.trace(model, data, target=disguise(dynamic(model)))
    alone = dynamic(model, nodes_to_exclude=["head"])
    assert product(report).impact == pytest.approx(rel_l2(run(alone, data)[0], run(model, data)[0]), rel=0.02)


def test_fp16_goes_on_past_operators_that_onnx_does_not_know():
    net = Net()
    x = net.op("FastGelu", net.dense(net.input("x", net.normal(8, 16)), 16, 16, factor=300), name="gelu", **MICROSOFT)
    model = net.model(net.op("Sqrt", net.op("Mul", x, x, name="square")))
    report = tracer.trace(model, net.data, recipe="fp16")
    assert (report.findings[0].cause, report.findings[0].units) == ("overflow", ("square",))
    assert not not_checked(model, net.data, recipe="fp16")


def test_an_operator_without_an_fp16_form_is_named():
    net = Net()
    x = net.op("Scaler", net.input("x", net.normal(8, 16)), scale=[2.0], offset=[0.0], name="s", domain="ai.onnx.ml")
    model = net.model(net.dense(x, 16, 4, "product"))
    assert "s (Scaler)" in not_checked(model, net.data, recipe="fp16")
    assert product(tracer.trace(model, net.data, recipe="fp16")).impact > 0
