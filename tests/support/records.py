"""Trace records built by hand, for the tests of what shows and stores them."""

import random
from dataclasses import replace

from reports.records.examples import Answer, Example
from reports.records.measures import Bin, Comparison, Distribution, Worst
from reports.records.provenance import Provenance
from reports.records.tokens import Continuation, Generation
from reports.records.trace import (
    BlockReport,
    Finding,
    OutputReport,
    PointReport,
    StepReport,
    TraceReport,
    Unaligned,
    UnitReport,
)
from reports.text import abridged
from tracer.metrics.views import listed

# Each of these acts, or breaks out, somewhere that a name is written.
AWKWARD_NAMES = (
    "</script><img src=x onerror=\"document.title='ran'\">",
    "[/bold][red]x[0]",
    "a|b`c``d\\|*e*_f_",
    "=1+2",
    "\x1b[2Jtwo\nlines\u202e",
    "层.0/卷积",
)
PARTS = ("attention/q_lin/MatMul", "attention/k_lin/MatMul", "attention/Add", "ffn/lin1/MatMul", "ffn/lin2/MatMul")


def comparison(rel_l2: float, **changes) -> Comparison:
    similarity = max(1 - rel_l2**2 / 2, -1)
    figures = {
        "rel_l2": rel_l2,
        "pcc": similarity,
        "cosine": similarity,
        "sqnr_db": 30.0,
        "gain": 1.0,
        "max_abs": 4 * rel_l2,
        "mean_abs": rel_l2 / 2,
        "worst_samples": (Worst(7, 2 * rel_l2), Worst(2, rel_l2)),
        "worst_channels": (Worst(308, 9 * rel_l2), Worst(5, 3 * rel_l2)),
    }
    return Comparison(**figures | changes)


def output(rel_l2: float, name: str = "logits", **changes) -> OutputReport:
    return OutputReport(**vars(comparison(rel_l2)) | {"name": name} | changes)


def unit(name: str, rank: int = 1, impact: float | None = 0.01, **changes) -> UnitReport:
    fields = {
        "op": "MatMul",
        "nodes": (name,),
        "tensors": (f"{name}_output_0",),
        "emulated": comparison(0.012),
        "target": comparison(0.013),
        "target_vs_emulated": comparison(0.0004),
        "cumulative": comparison(0.2),
        "impact_samples": 32,
        "impact_at": "logits",
        "kernels": ("QLinearMatMul",),
        "points": (
            PointReport(
                tensor=f"{name}_output_0",
                role="output",
                format="uint8",
                owned=True,
                low=-7.5,
                high=12.0,
                grid_low=-8.0,
                grid_high=7.9375,
                step_low=0.0625,
                step_high=0.0625,
            ),
        ),
        "values": Distribution(
            shape=(8, 64, 768),
            low=-7.5,
            high=12.0,
            mean=0.25,
            std=1.5,
            bins=(Bin(-8, -4, 10), Bin(-1, -0.5, 240), Bin(0, 0, 100), Bin(0.5, 1, 600), Bin(8, 16, 50)),
        ),
    }
    return UnitReport(name=name, rank=rank, impact=impact, **fields | changes)


def finding(*units: str, **changes) -> Finding:
    fields = {
        "cause": "outliers",
        "evidence": "0.4% of the values reach -3.4e38 and set a step of 1.3e36, so the other 99.6% share 1 level.",
        "remedy": "Keep these tensors in float, or clip the outliers before they are quantized.",
        "impact": 0.41,
        "figures": {"step": 1.3e36},
    }
    return Finding(units=units, **fields | changes)


def report(*units: UnitReport, **changes) -> TraceReport:
    fields = {
        "samples": 200,
        "batch_size": 8,
        "tolerance": 0.05,
        "outputs_from": "target",
        "outputs": (output(0.008),),
        "findings": (),
        "provenance": Provenance(
            model="float.onnx",
            target="int8.onnx",
            data="inputs.npz",
            recipe="uint8 activations, int8 weights",
            runtime="ONNX Runtime, CPU",
            cpu="x86-64",
            versions={"precision-tracer": "0.1.0"},
        ),
    }
    return TraceReport(units=units, **fields | changes)


def transformer(layers: int = 6) -> TraceReport:
    """Five units a layer. Its attention Adds make one finding, and the deepest of them ranks first."""
    chance = random.Random(0)
    prefixes = [f"/m/distilbert/transformer/layer.{layer}" for layer in range(layers)]
    names = [f"{prefix}/{part}" for prefix in prefixes for part in PARTS]
    adds = [name for name in reversed(names) if name.endswith("Add")]
    impacts = {name: 10 ** chance.uniform(-4, -1.5) for name in names}
    impacts |= {name: 0.41 / place for place, name in enumerate(adds[:6], 1)}
    ranks = {name: rank for rank, name in enumerate(sorted(names, key=lambda name: -impacts[name]), 1)}
    units = [
        unit(
            name,
            ranks[name],
            impacts[name],
            op=name.rpartition("/")[2],
            block=prefixes[index // len(PARTS)],
            impact_samples=32 if ranks[name] <= 8 else 8,
            emulated=comparison(local := 10 ** chance.uniform(-2.5, -1.2)),
            target=comparison(local * 1.02),
            cumulative=comparison(0.01 + 0.6 * index / len(names)),
        )
        for index, name in enumerate(names)
    ]
    blocks = [
        BlockReport(
            name=prefix,
            units=tuple(f"{prefix}/{part}" for part in PARTS),
            samples=32,
            rank=layers - layer,
            impact=0.45 / (layers - layer),
            impact_samples=32,
            emulated=comparison(0.3),
        )
        for layer, prefix in enumerate(prefixes)
    ]
    return report(
        *units,
        blocks=tuple(blocks),
        outputs=(output(0.712, agreement=0.66),),
        findings=(finding(*adds[:6]),),
        notes=("Two units ran on other kernels when cut out.",),
        warnings=("One tensor comes within 2% of the largest fp16 value.",),
        unaligned=(Unaligned("target", ("Cast_7",), "it has no partner in the model"),),
    )


def awkward() -> TraceReport:
    """A report with an awkward name in every place that holds users' text."""
    text = " ".join(AWKWARD_NAMES)
    units = [unit(name, rank, op=name, block=name, notes=(name,)) for rank, name in enumerate(AWKWARD_NAMES, 1)]
    plain = report()
    return report(
        *units,
        outputs=tuple(output(0.5, name) for name in AWKWARD_NAMES),
        findings=(finding(*AWKWARD_NAMES, evidence=text, remedy=text),),
        notes=AWKWARD_NAMES,
        warnings=AWKWARD_NAMES,
        unaligned=(Unaligned("model", AWKWARD_NAMES, text),),
        provenance=replace(plain.provenance, model=text),
    )


LAST_OF_EACH_LIST = ("warned_9", "stray_9", "output_9", "label_9", "written_9")


def with_long_lists():
    """A trace with more of everything than a terminal or a page shows at first."""

    def ten(noun):
        return tuple(f"{noun}_{at}" for at in range(10))

    model, answer = transformer(1), Answer(words=listed((name, False) for name in ten("label")))
    texts = (Continuation(text=name, tokens=1, ending="stop") for name in ten("written"))
    example = Example(sample=0, output="y", task="multilabel", measure="rel_l2", loss=1, golden=answer, target=Answer())
    places = tuple(f"a/long/way/down/to/{letter}" for letter in "abcdefghij")
    return replace(
        model,
        findings=(replace(model.findings[0], units=places),),
        warnings=(f"{abridged(ten('warned'), 1, 'unit')}: they may overflow.",),
        unaligned=(Unaligned(nodes=ten("stray"), side="target", reason="nothing is like them"),),
        outputs=tuple(replace(output(0.5), name=name) for name in ten("output")),
        examples=(example,),
        generations=tuple(Generation(sample=at, prompt="", expected=one, got=one) for at, one in enumerate(texts)),
        steps=tuple(StepReport(step=at, rel_l2=0.1, state_rel_l2=0.1) for at in range(70)),
    )
