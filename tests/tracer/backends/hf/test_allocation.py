"""Bit allocation: the folder loads in plain transformers, keeps to its size, and beats uniform quantization."""

import copy
import json
import re

import pytest
import torch
import transformers

import tracer
from tests.support import hub_models
from tests.support.commands import tracer_command

FEED = hub_models.token_ids(8, 32)


def kl(model, other, samples):
    with torch.no_grad():
        ids = torch.from_numpy(FEED["input_ids"][list(samples)])
        ours, theirs = (one(ids).logits.double().log_softmax(-1) for one in (model, other))
    return float((ours.exp() * (ours - theirs)).sum(-1).mean())


def loaded(folder):
    module, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    return module


def held_out_kl(report):
    return next(metric for metric in report.holdout.metrics if metric.name == "kl")


@pytest.mark.parametrize(
    "build, budget", [(hub_models.llama, 145_000), (hub_models.gpt2, 155_000), (hub_models.mixture, 200_000)]
)
def test_a_budget_gives_a_checkpoint_that_transformers_loads(build, budget, tmp_path):
    model = build()
    folder = hub_models.save(model, tmp_path / "float")
    report = tracer.plan(folder, FEED, recipe="int4-weights", budget=budget, output=tmp_path / "mixed-1.5")
    size, result = sum(file.stat().st_size for file in (tmp_path / "mixed-1.5").iterdir()), held_out_kl(report)
    assert report.met and 0.9 * budget < size == report.after.size_bytes <= budget
    assert result.after.value < 0.85 * result.before.value and (tmp_path / "mixed-1.5/tokenizer.json").exists()
    unseen = {"input_ids": FEED["input_ids"][list(report.holdout.indices)]}
    checked = tracer.check(folder, unseen, target=tmp_path / "mixed-1.5", goal="kl<=1").results[0]
    assert checked.status == "PASS" and checked.kl == pytest.approx(result.after.value, rel=1e-4)
    assert kl(model, loaded(tmp_path / "mixed-1.5"), report.holdout.indices) == pytest.approx(checked.kl, rel=0.03)
    trace = tracer.trace(folder, FEED, target=tmp_path / "mixed-1.5", samples=2)
    assert {finding.blame for finding in trace.findings} <= {"format"} and not trace.not_checked


def test_a_goal_raises_the_sensitive_layer_and_gives_fused_projections_one_width(tmp_path):
    model = hub_models.llama()
    attention = model.model.layers[1].self_attn
    attention.v_proj.weight.data[:, ::32] *= 30  # an outlier in each group, on an input that is nearly silent
    model.model.layers[1].input_layernorm.weight.data[::32] /= 30
    report = tracer.plan(
        model, FEED, recipe="int4-weights", bits="4,6,8", goal="kl<=0.01", output=tmp_path / "plan.toml"
    )
    worst = max(report.changes, key=lambda change: change.impact)
    assert report.met and worst.nodes == tuple(f"model.layers.1.self_attn.{name}_proj" for name in "qkv")
    assert "estimated from gradients" in " ".join(str(report).split())
    applied = kl(model, tracer.apply_plan(model, tmp_path / "plan.toml"), report.holdout.indices)
    assert applied == pytest.approx(report.holdout.goals[0].after.value, rel=1e-3)
    exec(report.settings.code, {"model": (by_torchao := copy.deepcopy(model))})
    assert kl(model, by_torchao, report.holdout.indices) == pytest.approx(applied, rel=0.15)


def test_a_small_budget_takes_in_the_embedding_and_keep_spares_a_layer(tmp_path):
    model = hub_models.llama(tie_word_embeddings=True).bfloat16()
    folder, output = hub_models.save(model, tmp_path / "float"), tmp_path / "mixed"
    report = tracer.plan(folder, FEED, budget="7bit", keep="*.0.mlp.down_proj", output=output)
    settings = json.loads((output / "config.json").read_text())["quantization_config"]
    targets = {path for group in settings["config_groups"].values() for path in group["targets"]}
    assert report.met and "model.embed_tokens" in targets and (output / "model.safetensors").stat().st_size < 82_000
    assert "model.layers.0.mlp.down_proj" not in targets and "model.layers.1.mlp.down_proj" in targets
    got = kl(model.float(), loaded(output), report.holdout.indices)
    assert got == pytest.approx(held_out_kl(report).after.value, rel=0.1)  # it runs in bf16


@pytest.mark.parametrize("recipe", ["int4-weights", "int4-weights:symmetric=false"])
def test_compensated_rounding_beats_rounding_to_nearest_on_other_text(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("tracer.backends.torch.widths.shards.SHARD_BYTES", 50_000)
    model, few = (
        hub_models.llama(num_hidden_layers=1),
        {"input_ids": hub_models.token_ids(16, 32)["input_ids"] % 12 + 4},
    )
    report = tracer.plan(model, few, recipe=recipe, bits="4", goal="kl<=1", output=tmp_path / "mixed")
    assert max(report.holdout.indices) < 8 and len(list(tmp_path.glob("mixed/model-*.safetensors"))) > 1
    with torch.no_grad():
        ids = torch.from_numpy(FEED["input_ids"] % 12 + 4)
        golden, ours, nearest = (
            one(ids).logits.float() for one in (model, loaded(tmp_path / "mixed"), tracer.apply_plan(model, report))
        )
    assert (ours - golden).norm() < 0.7 * (nearest - golden).norm()


def vllm_bits(settings, layer, parts=()):
    """vLLM's rule: the layer's own name against each target, and only then the names of its fused parts."""
    widths = {
        target: group["weights"]["num_bits"]
        for group in settings["config_groups"].values()
        for target in group["targets"]
    }

    def bits(name):
        matching = (one for one in widths if (re.match(one[3:], name) if one.startswith("re:") else one == name))
        return None if name in settings["ignore"] else widths.get(next(matching, None))

    (of_parts,) = {bits(f"{layer.rpartition('.')[0]}.{part}") for part in parts} or {None}
    return bits(layer) or of_parts


@pytest.mark.parametrize(("kind", "shared"), [("qwen2_moe", "shared_expert"), ("glm4_moe", "shared_experts")])
def test_vllm_reads_each_part_of_a_mixture_at_the_width_that_it_was_written_in(kind, shared, tmp_path):
    sizes = {"num_hidden_layers": 1, "moe_intermediate_size": 32, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    sizes |= {"num_experts": 4, "shared_expert_intermediate_size": 64} if kind == "qwen2_moe" else {}
    sizes |= {"n_routed_experts": 4, "first_k_dense_replace": 0, "head_dim": 16} if kind == "glm4_moe" else {}
    config = transformers.AutoConfig.for_model(kind, **hub_models.SIZES | sizes, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    tracer.plan(model, FEED, bits="4,8", goal="kl<=1", keep=f"*.{shared}.*", output=tmp_path / "mixed")
    settings, mlp = (
        json.loads((tmp_path / "mixed/config.json").read_text())["quantization_config"],
        "model.layers.0.mlp",
    )
    assert vllm_bits(settings, f"{mlp}.{shared}.gate_up_proj", ("gate_proj", "up_proj")) == 8
    assert vllm_bits(settings, f"{mlp}.experts.0.gate_proj") == vllm_bits(settings, f"{mlp}.experts") == 4
    assert vllm_bits(settings, f"{mlp}.shared_expert_gate") is None
    assert kl(model, loaded(tmp_path / "mixed"), range(2)) < 0.01


def t5():
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    config = transformers.T5Config(vocab_size=len(hub_models.VOCABULARY), **sizes)
    return transformers.T5ForConditionalGeneration(config), FEED | {"decoder_input_ids": FEED["input_ids"]}


def llava():
    return hub_models.llava(), FEED


@pytest.mark.parametrize("build", [t5, llava])
def test_an_encoder_decoder_and_a_vision_language_model_load_in_transformers(build, tmp_path):
    torch.manual_seed(0)
    model, feed = build()
    folder = hub_models.save(model.eval(), tmp_path / "float")
    report = tracer.plan(folder, feed, recipe="int4-weights", bits="4,8", goal="kl<=1", output=tmp_path / "mixed")
    module, loading = type(model).from_pretrained(tmp_path / "mixed", output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    with torch.no_grad():
        inputs = {name: torch.from_numpy(one[list(report.holdout.indices)]) for name, one in feed.items()}
        ours, theirs = (one(**inputs).logits.double().log_softmax(-1) for one in (model, module))
    assert float((ours.exp() * (ours - theirs)).sum(-1).mean()) == pytest.approx(
        report.holdout.goals[0].after.value, rel=0.15
    )


def test_without_gradients_each_width_is_run():
    torch.manual_seed(0)
    network = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(3)))
    network[1].weight.data[:, ::32] *= 20
    network[0].weight.data[::32] /= 20
    report = tracer.plan(network, torch.randn(16, 64).numpy(), recipe="int4-weights", budget=10_500)
    assert [(change.unit, change.impact_estimated) for change in report.changes] == [("1", False)]


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--bits", "4,9"], "Give some of 2 to 8"),
        (["--recipe", "bf16"], "holds quantized weights"),
        (["--target", "float"], "cannot be edited"),
        (["--output", "float"], "input folder"),
        (["--cost", "latency", "--recipe", "int4-weights"], "saves bytes"),
    ],
)
def test_bad_input_names_its_cause(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "float").mkdir()
    (tmp_path / "float/config.json").write_text("{}")
    (tmp_path / "text.txt").write_text("w1 w2")
    outcome = tracer_command("plan", "float", "--data", "text.txt", "--output", "mixed", *arguments)
    assert outcome.status == 2 and words in outcome.words
