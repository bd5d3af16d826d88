import copy

import numpy as np
import onnx
import pytest

import tracer
from emulators.arithmetic import Arithmetic
from emulators.summing import Summing
from tests.support.commands import case_of
from tracer.core.errors import InputError
from tracer.core.protocols import Point

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from tests.support import torch_models as zoo  # noqa: E402
from tests.support.torch_models import Function, by_name, causes, normal, seeded  # noqa: E402
from tracer.backends.onnx.opening.file import open_onnx  # noqa: E402
from tracer.backends.onnx.quantize import Builder  # noqa: E402
from tracer.core.recipes import read_recipe  # noqa: E402
from tracer.data import load_data  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = {"image": normal(4, 3, 8, 8)}


def exported(module, data, folder, dynamo=False):
    """As users do it: no dynamic axes, and the exporter's own names."""
    example = tuple(torch.tensor(values[:2]) for values in data.values())
    torch.onnx.export(module, example, folder / "export.onnx", dynamo=dynamo, verbose=False)
    return folder / "export.onnx"


def transposed(module, path):
    module = copy.deepcopy(module)
    weight = module.get_submodule(path).weight
    weight.data = weight.data.transpose(0, 1).contiguous()
    return module


@pytest.mark.parametrize("dynamo", [False, True])
def test_the_example_nets_export_is_right_until_a_weight_is_transposed(tmp_path, dynamo):
    net = zoo.example("model.py", "build")()
    export = onnx.load(exported(net, IMAGES, tmp_path, dynamo))
    report = tracer.trace(net, IMAGES, target=export)
    assert (report.findings, report.unaligned, len(report.units)) == ((), (), 24)
    assert report.outputs[0].max_abs <= 1e-4
    (weight,) = (tensor for tensor in export.graph.initializer if tensor.name == "blocks.1.conv1.weight")
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight).swapaxes(0, 1), weight.name))
    report = tracer.trace(net, IMAGES, target=export)
    assert causes(report) == [("graph_mismatch", "blocks.1.conv1")]
    assert "a transpose of 'blocks.1.conv1.weight'" in report.findings[0].evidence


@pytest.mark.parametrize("paths", [[], ["3"], ["11"], ["3", "6"]])
def test_a_folded_batch_norm_joins_its_convolution(tmp_path, paths):
    net = wrong = zoo.folding_net()
    for path in paths:
        wrong = transposed(wrong, path)
    report = tracer.trace(net, IMAGES, target=exported(wrong, IMAGES, tmp_path))
    assert by_name(report)["3"].nodes == ("3", "4")
    assert sorted(name for found in causes(report) for name in found[1:]) == paths


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("paths", [[], ["k"], ["v"], ["out"], ["q", "k"], ["q", "k", "v", "out"]])
def test_siblings_in_attention_are_told_apart(tmp_path, paths, fused):
    data = {name: values[:2] for name, values in zoo.masked_tokens().items()}
    layer = wrong = seeded(zoo.Attention, fused=fused)
    for path in paths:
        wrong = transposed(wrong, path)
    report = tracer.trace(layer, data, target=exported(wrong, data, tmp_path))
    assert sorted(name for found in causes(report) for name in found[1:]) == sorted(paths)
    assert all(found[0] == "graph_mismatch" for found in causes(report))


@pytest.mark.parametrize("position", [5, 12])
def test_a_dropped_activation_is_named(tmp_path, position):
    net = zoo.folding_net()
    wrong = copy.deepcopy(net)
    wrong[position] = nn.Identity()
    (finding,) = tracer.trace(net, IMAGES, target=exported(wrong, IMAGES, tmp_path)).findings
    assert (finding.cause, finding.units) == ("graph_mismatch", (str(position),))
    assert "the target has no" in finding.evidence


def test_a_value_that_the_exporter_baked_in_is_found(tmp_path):
    def body(self, x):
        return self.last(self.first(x) * float(x.abs().max()))

    module, data = seeded(Function, body, first=nn.Linear(8, 8), last=nn.Linear(8, 2)), {"x": normal(6, 8)}
    assert causes(tracer.trace(module, data, target=exported(module, data, tmp_path))) == [("graph_mismatch", "mul")]


@pytest.mark.parametrize("recipe", ["int8:weights=uint8", "int8-dynamic:weights=uint8", "int8-weights", "fp16"])
def test_a_quantized_export_is_its_emulation_until_a_weight_is_wrong(tmp_path, recipe):
    net = zoo.folding_net()

    def traced(source):
        file = exported(source, IMAGES, tmp_path)
        data = load_data(IMAGES, open_onnx(file, "model").inputs)
        return tracer.trace(net, IMAGES, target=Builder(file, data).build(read_recipe(recipe), tmp_path / "built.onnx"))

    report = traced(net)
    assert (causes(report), report.unaligned) == ([], ())
    assert all(by_name(report)[name].rel_l2_target_vs_emu < 0.4 * by_name(report)[name].rel_l2_emu for name in "036")
    assert causes(traced(transposed(net, "3")))[0] == ("graph_mismatch", "3")


def test_a_format_fault_of_a_built_export_is_named_by_its_module():
    net = seeded(nn.Sequential, nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    report = tracer.trace(net, normal(8, 16), recipe="int8:weights=uint8", calibration_data=normal(8, 16) / 5)
    assert causes(report)[0][:2] == ("clipping", "0")


def test_an_export_of_another_module_is_refused(tmp_path):
    other = exported(nn.Linear(4, 2), {"x": np.ones((2, 4), np.float32)}, tmp_path)
    with pytest.raises(InputError, match="exported from"):
        tracer.trace(zoo.folding_net(), IMAGES, target=other)


@pytest.mark.parametrize("bounds", [(0, 6), (-0.3, 2)])
def test_a_last_clamp_that_the_quantizer_folds_is_no_fault(bounds):
    net = seeded(Function, lambda self, x: (self.a(x) + x).clamp(*bounds), a=nn.Linear(16, 16))
    report = tracer.trace(net, data := normal(8, 16), recipe="int8:weights=uint8", calibration_data=data)
    assert not report.findings
    assert by_name(report)["clamp"].rel_l2_target_vs_emu < 0.1 * by_name(report)["clamp"].rel_l2_emu


def test_an_accumulator_is_emulated_on_the_exports_nodes():
    net = seeded(nn.Sequential, nn.Linear(2, 1, bias=False))
    net[0].weight.data.fill_(1)
    case = case_of(net, np.float32([[1, 1], [0, 0]]), recipe="int8")
    saturating = Point("0", "accumulator", Summing(Arithmetic(saturate_pairs=True)))
    seen = []
    case.model.golden(
        case.data.load((0,)), lambda step: seen.append(step.emulate([*case.setup.points["0"], saturating]))
    )
    # Two products of the codes 255 and 127 stop at 32,767.
    assert seen[0]["0"].item() == pytest.approx(32767 / (255 * 127), abs=0.01)


def test_torchs_own_encoder_is_exported_without_a_word(capfd):
    report = tracer.trace(zoo.padded_encoder(), zoo.padded_tokens(), recipe="int8-dynamic:weights=uint8")
    assert report.outputs_from == "target"
    assert 0 < report.outputs[0].rel_l2 < 0.05
    assert capfd.readouterr().out == ""
    assert torch.backends.mha.get_fastpath_enabled()


def test_cross_attention_behind_a_transpose_is_paired(tmp_path):
    def body(self, x):
        return self.attention(x, x.flip(1), x.tanh())[0]

    module = seeded(Function, body, attention=nn.MultiheadAttention(16, 4, batch_first=True))
    data = {"x": normal(2, 5, 16)}
    assert causes(tracer.trace(module, data, target=exported(module, data, tmp_path))) == []
    report = tracer.trace(module, data, target=exported(transposed(module, "attention.out_proj"), data, tmp_path))
    assert causes(report) == [("graph_mismatch", "attention.multi_head_attention_forward")]


def test_a_plan_fixes_an_onnx_target_of_a_module(tmp_path):
    net = seeded(lambda: nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)))
    net[2].weight.data[0] *= 300
    net[4].weight.data[:, 0] /= 300
    data = {"x": normal(64, 16)}
    torch.onnx.export(
        net,
        (torch.zeros(2, 16),),
        tmp_path / "own.onnx",
        dynamo=False,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": [0]},
    )
    file = open_onnx(tmp_path / "own.onnx", "model")
    target = Builder(file, load_data(data, file.inputs)).build(read_recipe("int8:per=tensor"), tmp_path / "int8.onnx")
    report = tracer.plan(net, data, target=target, goal="rel_l2<=0.03", output=tmp_path / "fixed.onnx")
    assert report.met and report.holdout.goals[0].before.value > 0.06
    assert tracer.check(net, data, target=tmp_path / "fixed.onnx", goal="rel_l2<=0.03").results[0].status == "PASS"
