"""Quantized checkpoints, read from their files: the KL is that of an independent run, and faults are named."""

import copy

import pytest
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.transform import TransformArgs, TransformConfig, TransformScheme, apply_transform_config
from hypothesis import given, settings
from hypothesis import strategies as st
from torchao.prototype import mx_formats
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

import tracer
from tests.support import hub_models
from tests.support import served_checkpoints as served
from tests.support.quantized_models import int4, smoothed, with_torchao
from tracer.backends.torch.libraries.packing import unpack_codes

FEED = hub_models.token_ids(4, 16)
LAYER = "model.layers.0"
INT8 = {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}


@pytest.fixture(scope="module")
def model():
    return hub_models.llama(num_hidden_layers=1)


def kl_between(model, target):
    with torch.no_grad():
        ids = torch.from_numpy(FEED["input_ids"])
        ours, theirs = (one(ids).logits.double().log_softmax(-1) for one in (model, target))
    return float((ours.exp() * (ours - theirs)).sum(-1).mean())


def blamed(report):
    return {unit.removeprefix(f"{LAYER}.") for one in report.findings if one.blame != "format" for unit in one.units}


def assert_sound(model, target, twin, within=1e-3):
    report = tracer.trace(model, FEED, target=target)
    assert [one for one in report.findings if one.blame != "format"] == [] and not report.not_checked
    assert report.outputs[0].kl == pytest.approx(kl_between(model, twin), rel=within)
    return report


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 8), st.integers(0, 99))
def test_codes_of_any_width_are_unpacked(bits, seed):
    codes = torch.randint(2**bits, (3, 64), generator=torch.Generator().manual_seed(seed))
    assert torch.equal(unpack_codes(served.words_of(codes, bits), bits, 64).long(), codes)


@pytest.mark.parametrize(
    ("config", "change"),
    [
        (GPTQ | {"desc_act": True}, served.gptq(is_reordered=True)),
        (GPTQ | {"bits": 3, "checkpoint_format": "gptq_v2"}, served.gptq(3, zero_offset=0)),
        (GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "bits": 8}, served.gptq(8)),
        ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, served.awq),
    ],
)
def test_gptq_awq_and_autoround_need_no_loader(model, config, change, tmp_path):
    report = assert_sound(model, tmp_path, served.rewritten(model, tmp_path, config, change))
    assert any("No server ran" in note for note in report.notes)


def test_zero_points_of_gptqs_other_version_are_named(model, tmp_path):
    served.rewritten(model, tmp_path, GPTQ, served.gptq(zero_offset=0))
    finding = tracer.trace(model, FEED, target=tmp_path).findings[0]
    assert finding.cause == "graph_mismatch" and "zero points are off by one" in finding.evidence


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (GPTQ | {"group_size": 64}, "not what its config says"),
        (GPTQ | {"checkpoint_format": "marlin"}, "layout marlin"),
    ],
)
def test_files_that_do_not_fit_their_config_are_refused(model, config, words, tmp_path):
    served.rewritten(model, tmp_path, config, served.gptq())
    with pytest.raises(tracer.InputError, match=words):
        tracer.trace(model, FEED, target=tmp_path)
    with pytest.raises(tracer.InputError, match="Give the float model"):
        tracer.trace(tmp_path, FEED, recipe="bf16")


def in_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def test_fp8_keeps_its_activation_scales(model, tmp_path):
    config = {"quant_method": "fp8", "activation_scheme": "static"}
    twin = served.rewritten(model, tmp_path, config, served.fp8(1e-3))
    for path, layer in twin.named_modules():
        if path.endswith("proj"):
            layer.register_forward_pre_hook(lambda _, x: in_fp8(x[0], 1e-3))
    report = assert_sound(model, tmp_path, twin)
    assert (report.verdict, report.findings[0].cause) == ("lost", "clipping")
    assert "Calibrate input_scale again" in report.findings[0].remedy


def test_fp8_experts_in_blocks_round_their_activations_in_groups(tmp_path):
    model = hub_models.mixture()
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    twin = served.rewritten(model, tmp_path, config, served.fp8(block=(32, 32)))

    class InGroups(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "grouped_mm" in func.__name__ or (func.__name__ == "linear" and len(args[1]) in (32, 64)):
                groups = args[0].unflatten(-1, (-1, 32))
                args = (in_fp8(groups, groups.abs().amax(-1, keepdim=True) / 448).flatten(-2), *args[1:])
            return func(*args, **(kwargs or {}))

    assert_sound(model, tmp_path, lambda ids: run_under(InGroups(), twin, ids), 0.02)


def run_under(mode, module, ids):
    with mode:
        return module(ids)


@pytest.mark.parametrize("preset", ["NVFP4", "MXFP4", "FP8_DYNAMIC", "asymmetric"])
def test_compressed_tensors_is_what_the_library_computes(model, preset, tmp_path):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
    scheme = INT8 | {"weights": weights} if preset == "asymmetric" else preset_name_to_scheme(preset, ["Linear"])
    twin = served.calibrated(model, scheme)
    assert_sound(model, served.compressed(twin, tmp_path), twin, 0.02)


def test_a_global_scale_that_clips_is_named(model, tmp_path):
    twin = served.calibrated(model, preset_name_to_scheme("NVFP4", ["Linear"]))
    twin.model.layers[0].mlp.down_proj.input_global_scale.data *= 50
    first = assert_sound(model, served.compressed(twin, tmp_path), twin, 0.02).findings[0]
    assert (first.cause, first.units) == ("clipping", (f"{LAYER}.mlp.down_proj",))
    assert "input_global_scale" in first.evidence


@pytest.mark.parametrize(("scale", "strategy"), [("k_scale", "tensor"), ("v_scale", "attn_head")])
def test_a_cache_scale_that_clips_is_named(model, scale, strategy, tmp_path):
    twin = served.calibrated(model, INT8, kv_cache_scheme=served.FP8 | {"strategy": strategy})
    getattr(twin.model.layers[0].self_attn, scale).data[0] = 2e-4
    first = assert_sound(model, served.compressed(twin, tmp_path), twin, 0.02).findings[0]
    assert (first.cause, first.units) == ("clipping", (f"{LAYER}.self_attn.scaled_dot_product_attention",))
    assert f"Calibrate {scale} again" in first.remedy


def test_fused_and_online_rotations_keep_the_function(model, tmp_path):
    twin = served.rotated(model)
    places = {"input": False, "weight_input": True, "weight_output": False, "output": True}
    steps = [TransformArgs(targets=["re:.*down_proj"], location=at, inverse=one) for at, one in places.items()]
    scheme = TransformScheme(type="random-hadamard", head_dim=32, apply=steps)
    apply_transform_config(twin, TransformConfig(config_groups={"R4": scheme}))
    twin = served.calibrated(twin, INT8)
    report = assert_sound(model, served.compressed(twin, tmp_path), twin, 0.02)
    assert report.verdict == "ok" and max(unit.rel_l2_target or 0 for unit in report.units) < 0.02


@pytest.mark.parametrize(
    ("fault", "units", "words"),
    [
        ({"skip": [f"{LAYER}.mlp.up_proj"]}, {"mlp.up_proj"}, "its input is rotated"),
        ({"skip": [f"{LAYER}.mlp.down_proj"]}, {"mlp.down_proj"}, "expects it rotated"),
        ({"folds": False}, {"self_attn.q_proj", "mlp.gate_proj", "lm_head"}, "gain was not folded"),
    ],
)
def test_a_rotation_that_changes_the_function_is_found(model, fault, units, words):
    report = tracer.trace(model, FEED, target=with_torchao(served.rotated(model, **fault), int4()))
    assert report.verdict == "lost" and (blamed(report) >= units if "folds" in fault else blamed(report) == units)
    assert any(words in note for unit in report.units for note in unit.notes)


def test_a_scale_that_was_not_folded_is_named(model):
    broken = smoothed(model)
    broken.model.layers[0].post_attention_layernorm = model.model.layers[0].post_attention_layernorm
    broken.model.layers[0].mlp = mlp = copy.deepcopy(model.model.layers[0].mlp)
    mlp.gate_proj.weight.data *= torch.linspace(0.4, 2.5, 64)
    report = tracer.trace(model, FEED, target=with_torchao(broken, int4()))
    assert blamed(report) == {"mlp.gate_proj"} and "scale that was not folded" in report.findings[0].evidence


def test_a_norm_whose_gain_is_one_plus_its_weight_is_blamed_and_its_readers_are_not():
    config = transformers.GemmaConfig(**hub_models.SIZES | {"num_hidden_layers": 1}, intermediate_size=64, head_dim=16)
    config.num_key_value_heads, config.use_cache = 4, False
    model = hub_models._seeded(transformers.GemmaForCausalLM, config)
    broken, scale = copy.deepcopy(model), torch.linspace(0.3, 3, 64)
    layer = broken.model.layers[0]
    layer.post_attention_layernorm.weight.data /= scale
    layer.mlp.gate_proj.weight.data *= scale
    layer.mlp.up_proj.weight.data *= scale
    report = tracer.trace(model, FEED, target=with_torchao(broken, int4()))
    assert blamed(report) == {"post_attention_layernorm"} and "1 + weight" in report.findings[0].evidence


@pytest.mark.parametrize(
    "config",
    [
        PrototypeInt4WeightOnlyConfig(group_size=32),
        mx_formats.NVFP4WeightOnlyConfig(),
        mx_formats.MXDynamicActivationMXWeightConfig(kernel_preference=mx_formats.config.KernelPreference.EMULATED),
    ],
)
def test_torchaos_int4_mx_and_nvfp4(model, config):
    target = with_torchao(model, config, torch.bfloat16)
    report = assert_sound(model, target, target, 0.02)
    assert all(one.rel_l2_target_vs_emu < 0.3 * one.rel_l2_emu for one in report.units if one.name.endswith("_proj"))
