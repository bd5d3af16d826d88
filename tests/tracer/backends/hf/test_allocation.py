"""Bit allocation: the folder loads in plain transformers, keeps to its size, and beats uniform quantization."""

import copy
import json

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
    for module in (loaded(tmp_path / "mixed-1.5"), tracer.apply_plan(model, report)):
        assert kl(model, module, report.holdout.indices) == pytest.approx(result.after.value, rel=1e-3)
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
        (["--recipe", "fp16"], "holds quantized weights"),
        (["--target", "float"], "cannot be edited"),
        (["--output", "float"], "input folder"),
        (["--cost", "latency"], "saves bytes"),
    ],
)
def test_bad_input_names_its_cause(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "float").mkdir()
    (tmp_path / "float/config.json").write_text("{}")
    (tmp_path / "text.txt").write_text("w1 w2")
    outcome = tracer_command("plan", "float", "--data", "text.txt", "--output", "mixed", *arguments)
    assert outcome.status == 2 and words in outcome.words
