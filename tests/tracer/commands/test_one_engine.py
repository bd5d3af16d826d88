"""Every command opens, runs and scores a pair in the same way."""

import json
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tracer
from tests.support import onnx_models as models
from tests.support.commands import save_pair, tracer_command
from tests.support.onnx_models import Net, mlp, rel_l2
from tracer.backends.onnx.runtimes.protocols import Runtime, Session
from tracer.backends.onnx.runtimes.registry import RUNTIMES, register_runtime
from tracer.core.errors import CannotRun

# Any model meets these, so a plan only reports its "before".
GOALS = {"rel_l2": "<=9", "pcc": ">=0", "cosine": ">=0", "max_abs": "<=99", "mean_abs": "<=9", "agreement": ">=0"}


def metrics_of(record):
    return {name: getattr(record, name) for name in GOALS}


def all_commands(model, data, **pair):
    """The metrics of each command. One sample is all the search's in a plan, so the data is one uncut feed."""
    feeds, goals = [data], [name + limit for name, limit in GOALS.items()]
    pair["task"] = "classes"
    traced = tracer.trace(model, feeds, **pair)
    swept = tracer.sweep(model, feeds, latency=False, **{"recipe": "bf16"} | pair).rows[1]
    (checked,) = tracer.check(model, feeds, goal=goals, **pair).results
    planned = tracer.plan(model, feeds, goal=goals, **pair)
    assert planned.holdout.samples == 0
    before = {name: goal.before.value for name, goal in zip(GOALS, planned.search.goals, strict=True)}
    return traced, [metrics_of(swept), metrics_of(checked), before]


def with_integer_ends(model, data):
    """As converters for microcontrollers write it: the first QuantizeLinear and the last DequantizeLinear are gone."""
    target = models.static(model, data)
    nodes = target.graph.node
    first = next(node for node in nodes if node.op_type == "QuantizeLinear" and node.input[0] == "x")
    last = next(node for node in nodes if node.output[0] == target.graph.output[0].name)
    for value, name in ((target.graph.input[0], first.output[0]), (target.graph.output[0], last.input[0])):
        value.name, value.type.tensor_type.elem_type = name, TensorProto.UINT8
    nodes.remove(first)
    nodes.remove(last)
    return target


TARGETS = {
    "qdq": models.static,
    "dynamic": lambda model, _: models.dynamic(model),
    "integer inputs and outputs": with_integer_ends,
}


@pytest.mark.parametrize("form", TARGETS)
def test_an_integer_target_has_the_metrics_of_a_plain_run_in_every_command(form):
    model, data = mlp()
    traced, others = all_commands(model, data, target=TARGETS[form](model, data))
    plain = models.run(TARGETS.get(form if form == "dynamic" else "qdq")(model, data), data)[0]
    assert traced.outputs[0].rel_l2 == pytest.approx(rel_l2(plain, models.run(model, data)[0]), rel=1e-3)
    assert others == [pytest.approx(metrics_of(traced.outputs[0]), rel=1e-3)] * 3


def test_fp16_has_the_same_metrics_as_it_runs_and_strictly():
    model, data = mlp()
    target = models.half(model)
    traced, (*others, planned) = all_commands(model, data, target=target)
    assert others == [pytest.approx(metrics_of(traced.outputs[0]), rel=1e-2)] * 2
    (checked,) = tracer.check(model, [data], target=target).results
    swept = tracer.sweep(model, [data], target=target, recipe="bf16", latency=False).rows[1]
    strict = [metrics_of(checked.strict_outputs[0]), metrics_of(swept.strict_outputs[0])]
    assert strict == [pytest.approx(metrics_of(traced.traced_outputs[0]), rel=1e-2)] * 2
    assert 1 < planned["rel_l2"] / traced.traced_outputs[0].rel_l2 < 5  # a plan counts fp16 accumulators too


def test_a_goal_that_only_strict_fp16_misses_fails_unless_that_is_turned_off():
    model, data = mlp()
    target = models.half(model)
    (lenient,) = tracer.check(model, data, target=target).results
    pair = {"target": target, "goal": f"rel_l2<={(lenient.rel_l2 + lenient.strict_outputs[0].rel_l2) / 2}"}
    (strict,) = tracer.check(model, data, **pair, explain=False).results
    assert (strict.status, strict.is_strict, strict.rel_l2) == ("FAIL", True, lenient.strict_outputs[0].rel_l2)
    assert tracer.check(model, data, **pair, strict_fp16=False).passed
    for strict_fp16 in (True, False):
        swept = tracer.sweep(model, data, **pair, recipe="bf16", latency=False, strict_fp16=strict_fp16)
        assert swept.met != strict_fp16


@pytest.mark.parametrize("form", ["bf16", "fp16", "callback"])
def test_a_module_has_the_metrics_of_pytorch_in_every_command(form):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
    x, dtype = torch.randn(16, 32), torch.float16 if form == "fp16" else torch.bfloat16

    def device(unit, x):
        return unit.module.to(dtype)(x.to(dtype))

    pair = {"target": device, "recipe": "bf16"} if form == "callback" else {"recipe": form}
    traced, others = all_commands(module, {"input": x.numpy()}, **pair)
    with torch.no_grad():
        golden = module(x).numpy()
        assert traced.outputs[0].rel_l2 == pytest.approx(
            rel_l2(module.to(dtype)(x.to(dtype)).float().numpy(), golden), 1e-3
        )
    if form == "fp16":  # a plan counts fp16 accumulators too
        assert 1 < others.pop()["rel_l2"] / traced.outputs[0].rel_l2 < 5
    assert others == [pytest.approx(metrics_of(traced.outputs[0]), rel=1e-3)] * len(others)


def test_a_model_with_integer_ends_equals_itself():
    model, data = mlp()
    codes = with_integer_ends(model, data)
    feed = {codes.graph.input[0].name: np.random.default_rng(0).integers(256, size=(8, 4, 32), dtype=np.uint8)}
    traced = tracer.trace(codes, feed, target=codes)
    assert (traced.outputs[0].max_abs, traced.findings) == (0, ())
    assert {unit.target.max_abs for unit in traced.units if unit.target} == {0}
    assert tracer.check(codes, feed, target=codes).results[0].max_abs == 0


def test_a_provider_does_not_change_which_targets_are_taken():
    net, other = Net(), Net()
    model = net.model(net.op("Neg", net.input("x", net.normal(8, 4))))
    target = other.model(other.op("Neg", other.input("pixels", np.zeros((1, 4), np.float32))))
    target.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    assert all(tracer.check(model, net.data, target=target, provider=name).passed for name in (None, "cpu"))


def test_openvino_runs_in_every_command(tmp_path):
    model, data = mlp()
    pair = {"target": models.static(model, data), "runtime": "openvino"}
    traced, others = all_commands(model, data, **pair)
    assert others == [pytest.approx(metrics_of(traced.outputs[0]), rel=1e-3)] * 3
    swept = tracer.sweep(model, data, recipe="int8-weights", runtime="openvino", latency_batches=[2])
    assert swept.provenance.runtime.startswith("openvino") and all(row.latency_ms for row in swept.rows)
    goal = f"rel_l2<={traced.outputs[0].rel_l2 / 2}"
    planned = tracer.plan(model, data, goal=goal, output=tmp_path / "fixed.onnx", **pair)
    assert planned.met and planned.kept and planned.provenance.runtime.startswith("openvino")
    assert tracer.check(model, data, target=tmp_path / "fixed.onnx", goal=goal, runtime="openvino").passed


class Blunt(Runtime):
    """A runtime from outside: ONNX's own reference implementation, with a Tanh that is 20% too large."""

    name = "blunt"

    def load(self, model, **how):
        proto = onnx.load_from_string(model) if isinstance(model, bytes) else model
        proto = onnx.load_from_string(
            (proto if isinstance(proto, onnx.ModelProto) else onnx.load(proto)).SerializeToString()
        )
        nodes = []
        for node in proto.graph.node:
            nodes.append(node)
            if node.op_type == "Tanh":
                result, node.output[0] = node.output[0], f"{node.name}/exact"
                gain = numpy_helper.from_array(np.float32(1.2), f"{node.name}/gain")
                proto.graph.initializer.append(gain)
                nodes.append(helper.make_node("Mul", [node.output[0], gain.name], [result]))
        graph = helper.make_graph(nodes, "blunt", proto.graph.input, proto.graph.output, proto.graph.initializer)
        return Session(
            partial(self._run, ReferenceEvaluator(helper.make_model(graph, opset_imports=proto.opset_import)))
        )

    def _run(self, evaluator, feed):
        try:
            return dict(zip(evaluator.output_names, evaluator.run(None, dict(feed)), strict=True))
        except RuntimeError as error:
            raise CannotRun(str(error)) from None


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("trace", 0),
        ("check", 1),
        ("sweep --recipe bf16 --latency-batch 1", 0),
        ("plan --goal rel_l2<=1 -o out.onnx", 0),
    ],
)
def test_a_runtime_from_outside_reaches_every_command_and_form(command, status, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(RUNTIMES, Blunt.name, None)
    register_runtime(Blunt)
    net = Net()
    save_pair(
        tmp_path, net.model(net.dense(net.op("Tanh", net.input("x", net.normal(8, 4)), name="tanh"), 4, 4)), net.data
    )
    name, *flags = command.split()
    given = (
        "float.onnx --target float.onnx --data inputs.npz --runtime blunt --json r.json --html r.html --markdown r.md"
    )
    outcome = tracer_command(name, *given.split(), *flags)
    assert outcome.status == status, outcome.words
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["provenance"]["runtime"] == "blunt"
    assert all(
        "blunt" in text for text in (outcome.out, *((tmp_path / f"r.{end}").read_text() for end in ("html", "md")))
    )
    errors = {
        "trace": lambda: report["outputs"][0]["rel_l2"],
        "check": lambda: report["results"][0]["rel_l2"],
        "sweep": lambda: report["rows"][1]["rel_l2"],
        "plan": lambda: report["search"]["goals"][0]["before"]["value"],
    }
    assert errors[name]() == pytest.approx(0.2, rel=0.25)
    if name in ("trace", "check"):
        finding = report["findings"][0] if name == "trace" else report["results"][0]["finding"]
        assert (finding["cause"], finding["units"]) == ("runtime", ["tanh"])
