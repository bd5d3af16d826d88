"""A user's quantized, cast, autocast or compiled module as the target: no false blame, and planted faults are found."""

import copy
import math

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import tracer
from tests.support import hub_models
from tests.support.quantized_models import int4, save_compressed, smoothed, with_gptq_codes, with_torchao

FEED = hub_models.token_ids(4, 16)
LAYER = "model.layers.0"
GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32}


@pytest.fixture(scope="module")
def model():
    return hub_models.llama(num_hidden_layers=1)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return hub_models.save(model, tmp_path_factory.mktemp("float"))


def blamed(report):
    """The units of each finding that is not the format's, by cause."""
    found = {}
    for finding in report.findings:
        if finding.blame != "format":
            found.setdefault(finding.cause, set()).update(unit.removeprefix(f"{LAYER}.") for unit in finding.units)
    return found


def assert_sound(report, gap=0.2):
    """Each projection's kernel is far closer to the emulation than the format is to FP32."""
    assert not blamed(report) and not report.not_checked
    projections = [unit for unit in report.units if unit.name.endswith("_proj")]
    assert projections and all(unit.rel_l2_target_vs_emu < gap * unit.rel_l2_emu for unit in projections)


def kl_between(model, target):
    with torch.no_grad():
        ours, theirs = (
            one(torch.from_numpy(FEED["input_ids"])).logits.double().log_softmax(-1) for one in (model, target)
        )
    return float((ours.exp() * (ours - theirs)).sum(-1).mean())


@pytest.mark.parametrize(
    "config, dtype, gap",
    [
        (int4(), torch.float32, 1e-4),
        (int4(), torch.bfloat16, 0.1),
        (ao.Int8WeightOnlyConfig(), torch.bfloat16, 1),
        (ao.Int8DynamicActivationInt8WeightConfig(), torch.float32, 0.2),
        (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), torch.float32, 0.02),
        (ao.Float8WeightOnlyConfig(), torch.float32, 1e-4),
    ],
)
def test_torchao_is_emulated_from_its_own_weights(model, config, dtype, gap):
    target = with_torchao(model, config, dtype)
    report = tracer.trace(model, FEED, target=target)
    assert_sound(report, gap)
    assert report.outputs[0].kl == pytest.approx(kl_between(model, target), rel=0.02)


def test_swapped_and_transposed_weights_and_a_wrong_group_size_are_graph_mismatches(model):
    broken = copy.deepcopy(model)
    attention, mlp = broken.model.layers[0].self_attn, broken.model.layers[0].mlp
    attention.k_proj, attention.v_proj = attention.v_proj, attention.k_proj
    attention.o_proj.weight.data = attention.o_proj.weight.data.T.contiguous()
    target = with_torchao(broken, int4())
    wide = with_torchao(mlp, int4(16)).down_proj.weight  # written in groups of 16, and read in groups of 32
    stored = target.model.layers[0].mlp.down_proj.weight
    stored.qdata, stored.scale = wide.qdata, wide.scale[:, :4].contiguous()
    report = tracer.trace(model, FEED, target=target)
    wrong = {"self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj", "mlp.down_proj"}
    assert blamed(report) == {"graph_mismatch": wrong}
    notes = {unit.name.rpartition(".")[2]: " ".join(unit.notes) for unit in report.units}
    assert f"holds the model's {LAYER}.self_attn.v_proj.weight" in notes["k_proj"]
    assert "transposed" in notes["o_proj"] and "wrong groups" in notes["down_proj"]


def test_codes_that_gptq_has_moved_are_no_fault(model):
    feed = {"input_ids": FEED["input_ids"] % 6 + 4}  # few tokens, so that the codes move far
    target = with_gptq_codes(model, feed)
    ours, theirs = (one.model.layers[0].self_attn.q_proj.weight for one in (model, target))
    nearest = with_torchao(model, int4()).model.layers[0].self_attn.q_proj.weight
    assert (theirs.dequantize() != nearest.dequantize()).float().mean() > 0.05 and ours.shape == theirs.shape
    assert_sound(tracer.trace(model, feed, target=target), 1e-3)


@pytest.mark.parametrize("config", [int4(), ao.Int8DynamicActivationInt8WeightConfig()])
def test_scales_that_awq_has_moved_are_no_fault(model, config):
    report = tracer.trace(model, FEED, target=with_torchao(smoothed(model), config))
    assert_sound(report)
    assert max(unit.rel_l2_target for unit in report.units if unit.target) < 0.2


def test_a_smoothing_that_changes_the_function_is_found_where_it_is_not_undone(model):
    broken = smoothed(model)
    broken.model.layers[0].self_attn.k_proj = model.model.layers[0].self_attn.k_proj
    broken.model.norm.weight.data += 1
    report = tracer.trace(model, FEED, target=with_torchao(broken, int4()))
    assert blamed(report) == {"graph_mismatch": {"self_attn.k_proj", "model.norm"}}
    assert any("does not undo" in finding.evidence for finding in report.findings)


def test_int8_weights_overflow_fp16_before_they_are_scaled(model):
    loud = copy.deepcopy(model)
    loud.model.layers[0].mlp.up_proj.weight.data *= 300
    loud.model.layers[0].mlp.down_proj.weight.data /= 300
    report = tracer.trace(loud, FEED, target=with_torchao(loud, ao.Int8WeightOnlyConfig(), torch.float16))
    assert blamed(report) == {"runtime": {"mlp.down_proj"}} and "scales the sum afterwards" in report.findings[0].remedy
    assert tracer.trace(loud, FEED, target=copy.deepcopy(loud).half()).verdict == "ok"


@pytest.mark.parametrize("settings", [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, {"load_in_8bit": True}])
def test_bitsandbytes(model, folder, settings, tmp_path):
    config = transformers.BitsAndBytesConfig(**settings, bnb_4bit_use_double_quant=True)
    target = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    target.save_pretrained(tmp_path)
    assert_sound(tracer.trace(model, FEED, target=tmp_path))
    mlp = target.model.layers[0].mlp
    mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj
    assert blamed(tracer.trace(model, FEED, target=target)) == {"graph_mismatch": {"mlp.gate_proj", "mlp.up_proj"}}


def test_a_compressed_tensors_checkpoint(model, folder, tmp_path):
    per_token = {"num_bits": 8, "strategy": "token", "dynamic": True}
    w8a8 = save_compressed(model, tmp_path / "w8a8", {"num_bits": 8, "strategy": "channel"}, per_token)
    assert_sound(tracer.trace(folder, FEED, target=w8a8))
    broken = copy.deepcopy(model)
    weight = broken.model.layers[0].self_attn.q_proj.weight
    weight.data = weight.data.roll(1, 0)
    report = tracer.trace(folder, FEED, target=save_compressed(broken, tmp_path / "w4", GROUPS))
    assert blamed(report) == {"graph_mismatch": {"self_attn.q_proj"}}
    assert "int4 with group size 32" in report.provenance.recipe
    with pytest.raises(tracer.InputError, match="Give the float model"):
        tracer.trace(w8a8, FEED, recipe="bf16")


def test_a_cast_with_other_constants(model):
    target = copy.deepcopy(model).bfloat16()
    assert_sound(tracer.trace(model, FEED, target=target))
    target.model.layers[0].self_attn.scaling *= 2
    target.model.norm.variance_epsilon = 1.0
    wrong = {"self_attn.scaled_dot_product_attention", "model.norm"}
    assert blamed(tracer.trace(model, FEED, target=target)) == {"graph_mismatch": wrong}


class Autocast(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids):
        with torch.autocast("cpu", torch.bfloat16):
            return self.inner(input_ids).logits


class UnguardedRotary(nn.Module):
    """As transformers had it before it switched autocast off there."""

    def __init__(self, inv_freq):
        super().__init__()
        self.register_buffer("inv_freq", inv_freq)

    def forward(self, x, position_ids):
        angles = (self.inv_freq[None, :, None] @ (position_ids[:, None, :] + 2000).float()).transpose(1, 2)
        angles = torch.cat((angles, angles), -1).float()
        return angles.cos(), angles.sin()


def test_autocast_that_runs_rotary_angles_in_bf16(model):
    report = tracer.trace(model, FEED, target=Autocast(model))
    assert_sound(report)
    assert report.verdict == "ok"
    unguarded = copy.deepcopy(model)
    unguarded.model.rotary_emb = UnguardedRotary(model.model.rotary_emb.inv_freq)
    report = tracer.trace(unguarded, FEED, target=Autocast(unguarded))
    assert not blamed(report) and report.verdict == "lost" and report.findings[0].units == ("model.rotary_emb",)


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 16))


def test_a_compiler_that_is_closer_to_fp32_is_no_fault_and_a_wrong_one_is():
    network, feed = small_network(), np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)

    def in_fp32(graph, _):
        return lambda *inputs: [one.bfloat16() for one in graph(*(one.float() for one in inputs))]

    def wrong(graph, _):
        return lambda *inputs: [one.flip(-1) for one in graph(*inputs)]

    report = tracer.trace(network, feed, target=torch.compile(copy.deepcopy(network).bfloat16(), backend=in_fp32))
    assert not report.findings and report.outputs[0].rel_l2 < report.traced_outputs[0].rel_l2
    torch.compiler.reset()
    (finding,) = tracer.trace(network, feed, target=torch.compile(network, backend=wrong)).findings
    assert finding.cause == "runtime" and "torch.compile" in finding.remedy


class HomeMade(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.scale, self.bias = layer.weight.detach().abs().max(), layer.bias
        self.register_buffer("codes", (layer.weight.detach() / self.scale).round().to(torch.int8))

    def forward(self, x):
        return x @ (self.codes * self.scale).T + self.bias


def test_a_layer_of_an_unknown_library_is_measured_and_nothing_is_blamed(tmp_path):
    network, feed = small_network(), np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
    target = copy.deepcopy(network)
    target[3] = HomeMade(target[3])
    report = tracer.trace(network, feed, target=target)
    assert blamed(report) == {"unknown": {"3"}} and "cannot be read" in report.not_checked[0]
    with pytest.raises(tracer.InputError, match="cannot be paired"):
        tracer.trace(network, feed, target=nn.Linear(16, 16))


@pytest.mark.parametrize("build", [hub_models.gpt2, hub_models.mixture])
def test_weights_that_were_quantized_and_stored_as_floats(build):
    model = build()
    target = copy.deepcopy(model)
    names = [name for name, one in model.named_parameters() if one.ndim > 1 and (".c_" in name or "experts" in name)]
    for name in names:
        weight = target.get_parameter(name).data
        rows = weight.T if weight.ndim == 2 else weight
        groups = rows.reshape(-1, 32)
        step = groups.abs().amax(1, keepdim=True) / 7
        rows.copy_(((groups / step).round() * step).reshape(rows.shape))
    report = tracer.trace(model, FEED, target=target)
    assert not blamed(report) and report.provenance.recipe == "int4 with group size 32"
    assert sum(bool(unit.impact) for unit in report.units) == len(names)
    assert all(math.isclose(unit.rel_l2_target_vs_emu, 0, abs_tol=1e-5) for unit in report.units if unit.impact)
    weight = target.get_parameter(names[-1])
    weight.data = weight.data.flip(0)
    assert list(blamed(tracer.trace(model, FEED, target=target))) == ["graph_mismatch"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_broken", [False, True])
def test_a_pt2e_graph_is_paired_by_value(is_broken):
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32, 32),
        nn.ReLU(),
        nn.Linear(32, 8),
    )
    network, images = nn.Sequential(*layers).eval(), torch.randn(8, 3, 4, 4)
    source = copy.deepcopy(network)
    if is_broken:
        source[4].weight.data = source[4].weight.data.T.contiguous()
    graph = torch.export.export(source, (images,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module()
    graph = prepare_pt2e(
        graph, x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    )
    graph(images)
    report = tracer.trace(network, images.numpy(), target=(graph := convert_pt2e(graph)))
    assert blamed(report) == ({"graph_mismatch": {"4"}} if is_broken else {})
    with torch.no_grad():
        error = (graph(images) - network(images)).norm() / network(images).norm()
    assert report.outputs[0].rel_l2 == pytest.approx(float(error), rel=1e-3) and "uint8" in report.provenance.recipe


def test_weights_in_a_rotated_basis_are_not_called_wrong():
    torch.manual_seed(0)
    network, feed = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(8, 32).numpy()
    rotated, basis = copy.deepcopy(network), torch.linalg.qr(torch.randn(32, 32)).Q
    for weight, values in zip(
        rotated.parameters(),
        (basis @ network[0].weight, basis @ network[0].bias, network[1].weight @ basis.T),
        strict=False,
    ):
        weight.data = values.detach()
    report = tracer.trace(network, feed, target=with_torchao(rotated, ao.Int8WeightOnlyConfig()))
    assert report.verdict == "incomplete" and not report.findings and "cancel" in report.not_checked[0]
