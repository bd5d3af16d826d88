"""What goes wrong inside fp16 kernels: found on the CPU, and held against ONNX Runtime's WebGPU provider."""

import numpy as np
import onnx
import pytest

import tracer
from tests.benchmarks.fp16_kernels import LIMIT, try_network
from tests.support.half_networks import half_network
from tests.support.onnx_models import Net, half, run
from tests.support.planted_faults import FAULTS
from tests.support.webgpu import error_on_webgpu, require_webgpu

needs_webgpu = pytest.mark.usefixtures("webgpu")


@pytest.fixture
def webgpu():
    require_webgpu()


def one_kernel(op, x, *operands, opset=17, **attributes):
    net = Net(opset=opset)
    x = net.input("x", x * (1 + 0.1 * net.normal(*np.shape(x))))
    return net.model(net.op(op, x, *operands, name="kernel", **attributes)), net.data


def level(value, *shape):
    return np.full((2, *shape), float(value))


SIGNS = np.repeat([1.0, -0.9], 32)
OVERFLOWING = {
    "global pool": ("GlobalAveragePool", level(300, 2, 16, 16)),
    "window": ("AveragePool", level(5000, 2, 8, 8), {"kernel_shape": [4, 4], "strides": [4, 4]}),
    "mean": ("ReduceMean", level(300, 256), {"axes": [1]}),
    "mean of many": ("ReduceMean", level(0.1, 256, 256), {"axes": [1, 2]}),
    "sum": ("ReduceSum", level(3000, 1) * np.repeat(SIGNS, 64), np.array([1])),
    "norm": ("ReduceL2", level(20, 256), {"axes": [1]}),
    "log of a sum": ("ReduceLogSum", level(300, 256), {"axes": [1]}),
    "exponentials": ("ReduceLogSumExp", level(12, 8), {"axes": [1]}),
    "softmax": ("LogSoftmax", level(0.01, 70_000)),
    "matmul": ("MatMul", level(3000, 64), np.outer(SIGNS, np.ones(4))),
    "gemm": ("Gemm", level(3000, 64), np.ones((64, 4)), {"alpha": 0.125}),
    "conv": ("Conv", level(3000, 64, 2, 2), np.outer(np.ones(4), SIGNS).reshape(4, 64, 1, 1)),
    "einsum": ("Einsum", level(3000, 64), np.outer(SIGNS, np.ones(4)), {"equation": "ij,jk->ik"}),
}


def overflowing(name):
    *arguments, last = OVERFLOWING[name]
    return one_kernel(*arguments, **last) if isinstance(last, dict) else one_kernel(*arguments, last)


def first_finding(report):
    return report.verdict, report.findings[0].cause, report.findings[0].units


@pytest.mark.parametrize("name", OVERFLOWING)
def test_an_inner_overflow_is_lost_on_the_cpu_in_trace_and_check(name):
    model, data = overflowing(name)
    report = tracer.trace(model, data, recipe="fp16", task="tensor")
    assert first_finding(report) == ("lost", "overflow", ("kernel",))
    assert report.outputs[0].rel_l2 < LIMIT  # the CPU's own kernel hides it
    assert tracer.check(model, data, recipe="fp16", task="tensor").verdict != "ok"


@needs_webgpu
@pytest.mark.parametrize("name", OVERFLOWING)
def test_webgpu_has_each_of_those_overflows(name):
    model, data = overflowing(name)
    assert error_on_webgpu(half(model), data, run(model, data)) > 0.5


def test_an_emulated_recipe_has_the_inner_overflow_too():
    report = tracer.trace(*overflowing("global pool"), recipe="fp16", emulate=True)
    assert first_finding(report) == ("lost", "overflow", ("kernel",))


def test_squares_that_vanish_inside_a_kernel_are_an_underflow():
    model, data = one_kernel("ReduceL2", level(1e-4, 64), axes=[1])
    assert first_finding(tracer.trace(model, data, recipe="fp16", task="tensor")) == ("lost", "underflow", ("kernel",))


@pytest.mark.parametrize(
    ("stash_type", "verdict"), [(onnx.TensorProto.FLOAT, "ok"), (onnx.TensorProto.FLOAT16, "lost")]
)
def test_a_norm_has_the_range_of_its_stash_type(stash_type, verdict):
    model, data = one_kernel("LayerNormalization", level(300, 1) * SIGNS, np.ones(64))
    target = half(model)
    norm = next(node for node in target.graph.node if node.name == "kernel")
    norm.attribute.append(onnx.helper.make_attribute("stash_type", stash_type))
    assert tracer.trace(model, data, target=target, task="tensor").verdict == verdict


def long_sum(depth):
    return one_kernel(
        "MatMul", level(1, 8, depth) * np.linspace(0.2, 2, 8)[:, None], np.random.default_rng(0).random((depth, 8))
    )


def test_an_fp16_accumulator_is_a_warning_with_its_size():
    model, data = long_sum(384)
    for report in (tracer.trace(model, data, recipe="fp16"), tracer.check(model, data, recipe="fp16")):
        assert report.verdict == "ok"
        assert "sum in fp16" in report.to_json() and "about rel-L2 0.00" in report.to_json()


def test_an_fp16_accumulator_that_would_pass_the_limit_leaves_the_verdict_incomplete():
    model, data = long_sum(4096)
    report = tracer.trace(model, data, recipe="fp16")
    assert (report.verdict, report.findings) == ("incomplete", ())
    assert "kernel" in report.not_checked[0] and "--provider webgpu" in report.not_checked[0]
    assert tracer.check(model, data, recipe="fp16").verdict == "incomplete"
    assert tracer.check(model, data, recipe="fp16", goal="rel_l2<=0.005").verdict == "incomplete"
    assert tracer.check(model, data, recipe="fp16", goal="rel_l2<=0.5").verdict == "ok"


@needs_webgpu
def test_a_provider_decides_for_itself():
    model, data = one_kernel("Softplus", level(14, 8))
    assert "Neural Engine" in tracer.trace(model, data, recipe="fp16", task="tensor").findings[0].evidence
    report = tracer.trace(model, data, recipe="fp16", task="tensor", provider="webgpu")
    assert (report.verdict, report.findings) == ("ok", ())
    report = tracer.trace(*overflowing("global pool"), recipe="fp16", provider="webgpu")
    assert first_finding(report) == ("lost", "overflow", ("kernel",))
    assert report.outputs[0].inf_count > 0


@needs_webgpu
def test_short_sums_on_webgpu_are_a_finding_only_where_accuracy_is_lost():
    sound, lost = (tracer.trace(*long_sum(depth), recipe="fp16", provider="webgpu") for depth in (768, 4096))
    assert (sound.verdict, sound.findings) == ("ok", ())
    assert first_finding(lost) == ("lost", "runtime", ("kernel",))
    assert "16-bit accumulator" in lost.findings[0].evidence


@needs_webgpu
def test_webgpu_gives_the_same_first_finding_between_nodes():
    model, target, data, _ = FAULTS["square_overflows"][0](0)
    ours, theirs = (tracer.trace(model, data, target=target, provider=name) for name in ("cpu", "webgpu"))
    assert first_finding(theirs) == first_finding(ours)


@needs_webgpu
def test_a_constant_that_webgpu_folds_into_a_weight_survives():
    """Beside a shared arena on the CPU, the provider gave zeros for such a model."""
    net = Net()
    x = net.input("x", net.normal(4, 6, 8))
    scores = net.op("Div", net.op("MatMul", net.dense(x, 8, 8), net.op("Transpose", x, perm=[0, 2, 1])), 4.0)
    model = net.model(net.op("Softmax", net.op("Add", scores, net.normal(6))))
    assert tracer.check(model, net.data, recipe="fp16", provider="webgpu", task="tensor").verdict == "ok"


@needs_webgpu
def test_a_plan_is_proven_on_webgpu_and_says_what_the_adapter_is():
    model, data = half_network("spelled_norm", 4)
    report = tracer.plan(model, data, recipe="fp16", provider="webgpu", goal="rel_l2<=0.02")
    assert report.met and "kernel" in report.kept
    assert "WebGpu" in report.provenance.runtime


@needs_webgpu
@pytest.mark.parametrize(
    ("family", "seed", "verdict"),
    [
        ("l2_norm", 0, "lost"),
        ("cancelling_product", 0, "lost"),
        ("long_product", 1, "incomplete"),
        ("layer_norm", 0, "ok"),
    ],
)
def test_a_slice_of_the_benchmark(family, seed, verdict):
    outcome = try_network(family, seed)
    assert (outcome.verdict, outcome.is_sound) == (verdict, verdict == "ok")
    assert outcome.is_sound or (outcome.plan_error <= LIMIT and "kernel" in outcome.kept)
