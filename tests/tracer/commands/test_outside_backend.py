"""A backend from outside, with an option of its own, works in every command."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import tracer
from tests.support.commands import tracer_command
from tracer import backends
from tracer.core.options import Option
from tracer.core.protocols import InputSpec, Point, Setup, Unit
from tracer.core.request import SourceKind
from tracer.execution.backend import Backend, Reference


@dataclass
class ScaleStep:
    unit: Unit
    samples: tuple
    inputs: dict
    factor: float

    @property
    def outputs(self):
        return {self.unit.name: self.inputs[self.unit.inputs[0]] * np.float32(self.factor)}

    def exact(self, point):
        return self.outputs[point.tensor]

    def rounded(self, point):
        return point.rounder.round(self.exact(point))

    def emulate(self, points):
        return {point.tensor: self.rounded(point) for point in points} or self.outputs


class Chain:
    """A model that multiplies its input by one factor after another."""

    thread_safe, can_rerun = False, True

    def __init__(self, factors):
        names = ["x", *factors]
        self.factors = factors
        self.units = [Unit(name, "Mul", (name,), (name,), (names[at],), (name,)) for at, name in enumerate(factors)]

    def run(self, batch, run_unit):
        taps = dict(batch.feed)
        with np.errstate(all="ignore"):
            for unit in self.units:
                inputs = {name: taps[name] for name in unit.inputs}
                taps |= run_unit(ScaleStep(unit, batch.samples, inputs, self.factors[unit.name]))
        return taps

    def end(self, taps):
        return {"y": taps[self.units[-1].name]}

    def golden(self, batch, visit=lambda step: None):
        return self.end(self.run(batch, lambda step: visit(step) or step.outputs))

    def resume(self, batch, changes):
        for change in changes:
            yield self.end(self.run(batch, lambda step, c=change: c.get(step.unit.name, lambda s: s.outputs)(step)))

    def follow(self, batch, run_unit):
        return FreeChain(self, self.run(batch, run_unit))


@dataclass
class FreeChain:
    chain: Chain
    values: dict

    def taps(self, step):
        return {name: self.values[name] for name in step.unit.outputs}

    def outputs(self):
        return self.chain.end(self.values)


class ChainReference(Reference):
    def __init__(self, label, chain, data):
        self.label, self.chain, self.data = label, chain, data

    def golden(self):
        return self.chain.golden

    def emulating(self, recipe):
        rounders = {unit.name: recipe.rounder(unit.name, unit.op, "output") for unit in self.chain.units}
        points = {name: [Point(name, "output", rounder)] if rounder else [] for name, rounder in rounders.items()}
        return self.chain, Setup(points, None, recipe.name, "a toy")


class ChainBackend(Backend):
    model_options = ("boost",)

    def open_reference(self):
        request = self.opener.request
        boost = request.backend_options.get("boost", 1.0)
        factors = json.loads(Path(request.model.value).read_text()) | {"up": boost, "down": 1 / boost, "last": 1}
        data = self.opener.read_data([InputSpec("x", np.dtype(np.float32), (None, 16))])
        return ChainReference(request.model.value, Chain(factors), data)


BOOST = Option("FACTOR", "What the toy multiplies by on its way.", float, misuse="is for a toy")
TOY = SourceKind("toy", lambda source, side: str(source).endswith(".toy"), ChainBackend, {"boost": BOOST})
GIVEN = ("model.toy", "--data", "x.npy", "--recipe", "fp16", "--json", "r.json")


@pytest.fixture(autouse=True)
def toy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.toy").write_text('{"first": 3}')
    np.save("x.npy", np.random.default_rng(0).normal(size=(32, 16)))
    backends.register_backend(TOY)
    yield
    backends.KINDS.remove(TOY)


def test_trace_finds_the_overflow_that_its_option_causes_and_the_suggested_plan_fixes_it():
    assert tracer.trace("model.toy", "x.npy", recipe="fp16").verdict == "ok"
    assert tracer_command("trace", *GIVEN, "--boost", 1e5).status == 0
    finding = tracer.show("r.json").findings[0]
    assert (finding.cause, finding.units[0]) == ("overflow", "up")
    assert tracer_command(*finding.command.split()[1:], "--json", "plan.json").status == 0
    assert tracer.show("plan.json").kept == ("up",)
    assert tracer.check("model.toy", "x.npy", recipe="plan.toml", boost=1e5).passed


@pytest.mark.parametrize(("boost", "verdict"), [(2, "ok"), (1e5, "lost")])
def test_sweep_and_check_take_its_option(boost, verdict):
    assert tracer_command("sweep", *GIVEN, "--boost", boost).status == 0
    assert tracer.show("r.json").rows[1].verdict == verdict
    assert tracer_command("check", *GIVEN, "--boost", boost).status == (verdict != "ok")


def test_its_option_is_in_the_help_and_in_suites_and_is_refused_for_other_models():
    assert "--boost FACTOR" in tracer_command("check", "--help").out
    suite = '[[models]]\nmodel = "model.toy"\ndata = "x.npy"\n[[models.checks]]\nrecipe = "fp16"\nboost = 1e5\n'
    Path("suite.toml").write_text(suite)
    assert tracer.check("suite.toml").results[0].status == "FAIL"
    with pytest.raises(tracer.InputError, match="--boost is for a toy"):
        tracer.trace("model.onnx", "x.npy", recipe="fp16", boost=2)
