"""The logits of long windows come in pieces, and give the figures that whole ones do."""

import copy
import shutil

import numpy as np
import pytest
import torch
import transformers

import tracer
from tests.support import gguf_models, hub_models
from tracer.analysis import thresholds
from tracer.backends.torch.deferred import Deferred
from tracer.core import long_logits
from tracer.core.long_logits import LongLogits

IDS = hub_models.token_ids(6, 24)["input_ids"]
MASK = (np.arange(24) < np.array([[24], [20], [24], [11], [24], [10]])).astype(np.int64)
FEED = {"input_ids": IDS, "attention_mask": MASK}


def in_pieces(monkeypatch, width=304, may_be_whole=False):
    """Windows of over 16 tokens count as long, and 5 tokens of one sample are a piece."""
    monkeypatch.setattr(long_logits, "MOST_WHOLE", 16 * width)
    monkeypatch.setattr(long_logits, "PIECE", 5 * width)
    monkeypatch.setattr("tracer.metrics.probing._PROBED_TOKENS", 12)
    if not may_be_whole:
        monkeypatch.setattr(Deferred, "whole", lambda _: pytest.fail("a tensor of logits was made whole"))
        monkeypatch.setattr(LongLogits, "__array__", lambda *_, **__: pytest.fail("the logits were made whole"))


def capped():
    settings = {"intermediate_size": 64, "head_dim": 16, "num_key_value_heads": 2, "final_logit_softcapping": 2.0}
    torch.manual_seed(0)
    config = transformers.Gemma2Config(**hub_models.SIZES, **settings, initializer_range=0.1, use_cache=False)
    return transformers.Gemma2ForCausalLM(config).eval()


def rounded(model):
    target = copy.deepcopy(model)
    for weight in (one for one in target.parameters() if one.ndim == 2):
        step = weight.data.abs().amax(1, keepdim=True).clamp(min=1e-9) / 7
        weight.data = (weight.data / step).round() * step
    return target


def figures(report):
    (output,) = report.outputs
    own = [output.kl, output.kl_p99, output.agreement, output.perplexity, output.perplexity_ratio, output.rel_l2]
    return [*own, output.pcc, output.max_abs, *(span.kl for span in report.kl_by_position)]


def test_kl_and_perplexity_are_pytorchs(monkeypatch):
    model = hub_models.llama()
    target, ids, kept = rounded(model), torch.from_numpy(IDS), torch.from_numpy(MASK).bool()
    with torch.no_grad():
        ours, theirs = (one(ids, attention_mask=kept).logits.double().log_softmax(-1) for one in (model, target))
    in_pieces(monkeypatch)
    (output,) = tracer.trace(model, FEED, target=target).outputs
    assert output.kl == pytest.approx(float((ours.exp() * (ours - theirs)).sum(-1)[kept].mean()), rel=1e-4)
    likelihoods = theirs[:, :-1].gather(2, ids[:, 1:, None])[kept[:, 1:]]
    assert output.perplexity == pytest.approx(float(likelihoods.mean().neg().exp()), rel=1e-4)
    assert output.agreement == pytest.approx(float((ours.argmax(-1) == theirs.argmax(-1))[kept].double().mean()))


@pytest.mark.parametrize("build", [hub_models.llama, hub_models.gpt2, capped])
@pytest.mark.parametrize("form", ["rounded", "bf16", "fp16", "w8a8"])
def test_a_trace_in_pieces_is_the_trace_of_whole_logits(build, form, monkeypatch):
    monkeypatch.setattr(thresholds, "CHEAP_SCAN", 0)
    monkeypatch.setattr(thresholds, "LEADERS", 3)
    model = build()
    options = {"target": rounded(model)} if form == "rounded" else {"recipe": form, "emulate": form == "w8a8"}
    data = {name: one[1:3] for name, one in FEED.items()}
    expected = tracer.trace(model, data, examples=1, **options)
    in_pieces(monkeypatch)
    found = tracer.trace(model, data, examples=1, **options)
    close = 1e-3 if form in ("rounded", "w8a8") else 0.05  # A 16-bit product depends on how many rows it has.
    assert found.verdict == expected.verdict and figures(found) == pytest.approx(figures(expected), rel=close)
    assert [(one.cause, one.units) for one in found.findings] == [(one.cause, one.units) for one in expected.findings]
    for ours, theirs in zip(found.units, expected.units, strict=True):
        assert ours.name == theirs.name and ours.impact_estimated == theirs.impact_estimated
        assert ours.impact == pytest.approx(theirs.impact, rel=close, abs=1e-9), ours.name
    if form == "rounded":
        assert [one.position for one in found.worst_tokens] == [one.position for one in expected.worst_tokens]
        assert found.examples[0].losses_by_position == pytest.approx(expected.examples[0].losses_by_position, rel=1e-3)


def test_a_fault_at_one_position_that_no_tap_samples_is_lost(monkeypatch):
    model = hub_models.llama()
    target = copy.deepcopy(model)
    spoil = torch.where(torch.arange(24) == 7, torch.nan, 0)[:, None]
    target.model.norm.register_forward_hook(lambda _, __, x: x + spoil[: x.shape[1]])
    in_pieces(monkeypatch)
    monkeypatch.setattr(long_logits, "SAMPLED_POSITIONS", 2)
    report = tracer.trace(model, {"input_ids": IDS}, target=target)
    assert report.verdict == "lost" and report.outputs[0].nan_count == 6 * 304
    assert "Its own errors are from 2 of the 24 positions." in report.units[-1].notes


def test_code_that_writes_to_the_logits_gets_them_whole(monkeypatch):
    class Banning(transformers.LlamaForCausalLM):
        def forward(self, input_ids, **options):
            result = super().forward(input_ids, **options)
            result.logits[:, :, :4] = -30
            result.logits *= 2
            return result

    model = hub_models.llama()
    model.__class__ = Banning
    monkeypatch.setattr(thresholds, "CHEAP_SCAN", 0)
    expected = tracer.trace(model, {"input_ids": IDS}, target=rounded(model))
    in_pieces(monkeypatch, width=2 * 304, may_be_whole=True)  # One sample is not long, and a batch is.
    found = tracer.trace(model, {"input_ids": IDS}, target=rounded(model))
    assert figures(found) == pytest.approx(figures(expected), rel=1e-3)
    assert sum(one.impact_estimated for one in found.units) == sum(one.impact_estimated for one in expected.units) > 0


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask=attention_mask).logits


@pytest.mark.parametrize("kind", ["dump", "callback", "export"])
def test_a_wrong_head_outside_pytorch_is_found_on_a_long_window(kind, tmp_path, monkeypatch):
    model, data = hub_models.llama(num_hidden_layers=1), {"input_ids": IDS[:2]}
    in_pieces(monkeypatch, may_be_whole=True)

    def target(unit, *arguments, **keywords):
        return -unit.function(*arguments).numpy() if unit.name == "lm_head" else NotImplemented

    if kind == "dump":
        for golden in tracer.capture(model, data, tmp_path / "capture").glob("*/golden"):
            folder = shutil.copytree(golden, tmp_path / "dump" / golden.parent.name)
            np.save(folder / "lm_head.npy", -np.load(folder / "lm_head.npy"))
        target = tmp_path / "dump"
    elif kind == "export":
        wrong, target, data = (
            Logits(copy.deepcopy(model)).eval(),
            tmp_path / "m.onnx",
            data | {"attention_mask": MASK[:2]},
        )
        wrong.model.lm_head.weight.data[:50] *= -1
        names = {"input_names": list(data), "output_names": ["logits"], "dynamic_axes": {one: [0, 1] for one in data}}
        torch.onnx.export(wrong, tuple(map(torch.from_numpy, data.values())), target, dynamo=False, **names)
    report = tracer.trace(model, data, target=target, dump_mode="teacher-forced" if kind == "dump" else None)
    assert report.verdict == "lost" and report.outputs[0].kl > 0.05 and "lm_head" in report.findings[0].units


def test_a_users_metric_gets_a_plain_array(monkeypatch):
    def metric(outputs, _):
        assert type(outputs["logits"]) is np.ndarray
        return outputs["logits"].std()

    model = hub_models.llama()
    expected = tracer.trace(model, {"input_ids": IDS}, target=rounded(model), metric=metric).own_scores
    in_pieces(monkeypatch, may_be_whole=True)
    (found,) = tracer.trace(model, {"input_ids": IDS}, target=rounded(model), metric=metric).own_scores
    assert found.value == pytest.approx(expected[0].value, rel=1e-5)


def test_a_checkpoint_is_planned_and_checked_in_pieces(tmp_path, monkeypatch):
    folder, data = hub_models.save(hub_models.llama().bfloat16(), tmp_path / "model"), hub_models.token_ids(8, 24)
    expected = tracer.plan(folder, data, recipe="int4-weights", budget="11bit", output=tmp_path / "whole")
    checked = tracer.check(folder, data, target=tmp_path / "whole", goal="kl<=1")
    in_pieces(monkeypatch)
    found = tracer.plan(folder, data, recipe="int4-weights", budget="11bit", output=tmp_path / "pieces")
    assert found.changes and found.kept == expected.kept
    assert [one.impact for one in found.changes] == pytest.approx([one.impact for one in expected.changes], rel=1e-3)
    again = tracer.check(folder, data, target=tmp_path / "pieces", goal="kl<=1")
    assert again.results[0].outputs[0].kl == pytest.approx(checked.results[0].outputs[0].kl, rel=0.01)


@gguf_models.needs_llama_cpp
def test_a_gguf_file_is_traced_and_planned_in_pieces(tmp_path, monkeypatch):
    module = gguf_models.model("llama", num_hidden_layers=1)
    model = gguf_models.convert(module, tmp_path / "float.gguf")
    target = gguf_models.quantize(model, tmp_path / "q.gguf", "Q4_0")
    width = module.config.vocab_size
    data = {"input_ids": np.random.default_rng(0).integers(4, width, (4, 24))}
    expected = tracer.trace(model, data, target=target)
    planned = tracer.plan(model, data, budget="6bit", output=tmp_path / "whole.gguf")
    in_pieces(monkeypatch, width)
    monkeypatch.setattr("tracer.backends.gguf.backend._CONFIRMING_TOKENS", 12)
    found = tracer.trace(model, data, target=target)
    assert figures(found)[:1] == pytest.approx(figures(expected)[:1], rel=0.05)
    assert all(finding.blame == "format" for finding in found.findings) and not found.not_checked
    assert found.units[-1].kernels and found.units[-1].target.rel_l2 == pytest.approx(expected.units[-1].target.rel_l2)
    again = tracer.plan(model, data, budget="6bit", output=tmp_path / "pieces.gguf")
    assert again.met and again.after.size_bytes == pytest.approx(planned.after.size_bytes, rel=0.02)
