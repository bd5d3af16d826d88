"""The report of a language model, and its recipes, against the same done by hand in PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torchao import quantization as ao

import tracer
from emulators.codebook import NF4
from tests.support import hub_models
from tests.support.quantized_models import int4, with_torchao

FEED = hub_models.token_ids(4, 16)


def token_kls(model, target, ids):
    with torch.no_grad():
        ours, theirs = (one(torch.as_tensor(ids)).logits.double().log_softmax(-1) for one in (model, target))
    return (ours.exp() * (ours - theirs)).sum(-1).numpy(), ours.numpy(), theirs.numpy()


def test_the_report_names_tokens_layers_and_massive_activations(tmp_path):
    model = hub_models.llama()
    words = hub_models.text(12).split()[:64]
    ids = np.array([hub_models.VOCABULARY[word] for word in words]).reshape(4, 16)
    model.model.embed_tokens.weight.data[ids[:, 3], 17] = 900
    (data := tmp_path / "text.txt").write_text(" ".join(words))
    target = with_torchao(model, int4())
    report = tracer.trace(hub_models.save(model, tmp_path / "model"), data, target=target, context=16)

    kls, ours, theirs = token_kls(model, target, ids)
    output, worst = report.outputs[0], report.worst_tokens[0]
    assert output.kl_p99 == pytest.approx(kls.max(), rel=1e-3)
    likelihoods = np.take_along_axis(theirs[:, :-1], ids[:, 1:, None], -1)
    assert output.perplexity == pytest.approx(np.exp(-likelihoods.mean()), rel=1e-4)
    place = np.unravel_index(kls.argmax(), kls.shape)
    assert (worst.sample, worst.position) == place and worst.context.endswith(words[kls.argmax()])
    assert [worst.expected, worst.chosen] == [
        list(hub_models.VOCABULARY)[one[place].argmax()] for one in (ours, theirs)
    ]
    (massive,) = report.massive_activations
    assert (massive.unit, massive.channel, massive.peak, massive.units) == ("model.embed_tokens", 17, 900, 5)

    lines = str(report).splitlines()
    start = lines.index("Sensitivity by layer and projection")
    shades = dict(line.split() for line in lines[start + 2 : start + 9])
    _, _, layer, name = min(report.units, key=lambda unit: unit.rank).name.split(".", 3)
    assert len(shades) == 7 and shades[name][int(layer)] == "█"
    assert all(title in report.to_html() for title in ("Sensitivity by layer", "Worst tokens", "Massive activations"))


@pytest.fixture(scope="module")
def model():
    return hub_models.llama(num_hidden_layers=1)


def emulated_kl(model, recipe):
    return tracer.check(model, FEED, recipe=recipe, goal="kl<=1").results[0].kl


def test_w8a8_is_what_torchao_runs(model):
    target = with_torchao(model, ao.Int8DynamicActivationInt8WeightConfig())
    expected = token_kls(model, target, FEED["input_ids"])[0].mean()
    assert emulated_kl(model, "w8a8:keep=lm_head") == pytest.approx(expected, rel=0.1)


def test_nf4_is_what_bitsandbytes_stores(model):
    from bitsandbytes import functional

    assert np.allclose(NF4.levels, functional.get_4bit_type("nf4", "cpu"), atol=1e-6)
    target = copy.deepcopy(model)
    for layer in target.modules():
        if isinstance(layer, torch.nn.Linear):
            codes, state = functional.quantize_4bit(layer.weight.data, blocksize=32, quant_type="nf4")
            layer.weight.data = functional.dequantize_4bit(codes, state)
    expected = token_kls(model, target, FEED["input_ids"])[0].mean()
    assert emulated_kl(model, "nf4:group_size=32") == pytest.approx(expected, rel=0.01)


def test_the_kv_cache_is_rounded_where_attention_reads_it(model, monkeypatch):
    got, attend = emulated_kl(model, "kv-int8"), torch.nn.functional.scaled_dot_product_attention

    def int8(x):
        step = x.abs().amax(-1, keepdim=True) / 127.5
        return (x / step).round().clamp(-128, 127) * step

    def from_cache(query, keys, values, **settings):
        return attend(query, int8(keys), int8(values), **settings)

    def target(ids):
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.functional, "scaled_dot_product_attention", from_cache)
            return model(ids)

    assert got == pytest.approx(token_kls(model, target, FEED["input_ids"])[0].mean(), rel=0.01)
    report = tracer.trace(torch.nn.Linear(4, 4), np.ones((2, 4), np.float32), recipe="kv-int4")
    assert report.verdict == "incomplete" and "No KV cache" in report.not_checked[0]


@pytest.mark.parametrize("name", ["model.embed_tokens", "model.layers.0.self_attn.o_proj"])
def test_a_weight_of_nan_is_lost_and_named(name):
    model, target = hub_models.llama(), hub_models.llama()
    target.get_submodule(name).weight.data[4:] = torch.nan
    report = tracer.trace(model, hub_models.token_ids(), target=target)
    assert report.verdict == "lost" and report.findings[0].units[0] == name
