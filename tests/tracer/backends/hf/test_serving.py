"""All that shapes an answer besides the weights, the decode steps, and generated text."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import tracer
from tests.support import gguf_models as models
from tests.support import hub_models
from tests.support.served_checkpoints import edit
from tracer.analysis.generation import side_by_side
from tracer.analysis.tokens import as_numbers

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"
FEED = hub_models.token_ids(4, 24)
CHAT = [{"role": "user", "content": "ant sol"}, {"role": "assistant", "content": "lion rat"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = models.save(models.model("llama", num_hidden_layers=1), tmp_path_factory.mktemp("model") / "float")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder.parent / "text.txt").write_text(models.text(8))
    (folder.parent / "chats.jsonl").write_text(f"{json.dumps({'messages': CHAT})}\n" * 4)
    return folder


def changed(folder, tmp_path, file, changes):
    target = shutil.copytree(folder, tmp_path / "target")
    if callable(changes):
        content = json.loads((target / file).read_text())
        changes(content)
        changes = content
    (target / file).write_text(changes) if isinstance(changes, str) else edit(target / file, **changes)
    return target


def check(folder, target, **options):
    data = folder.parent / "text.txt"
    return tracer.check(folder, data, target=target, context=16, samples=2, explain=False, **options).results[0]


def with_start_token(content):
    content["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": models.END, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {models.END: {"id": models.END, "ids": [0], "tokens": [models.END]}},
    }


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("chat_template.jinja", TEMPLATE.replace("<assistant>", "<assistant> "), "chat template writes"),
        ("generation_config.json", {"eos_token_id": 7}, "does not stop at"),
        ("generation_config.json", {"eos_token_id": [0, 70]}, "as a stop token"),
        ("generation_config.json", {"repetition_penalty": 1.3}, "repetition_penalty"),
        ("tokenizer.json", lambda content: content["model"]["merges"].pop(), "tokenizer gives other tokens"),
        ("tokenizer.json", with_start_token, "start token"),
        ("config.json", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope"),
    ],
)
def test_a_difference_that_this_data_does_not_show_fails(folder, file, changes, words, tmp_path):
    result = check(folder, changed(folder, tmp_path, file, changes), goal="kl<=0.01")
    assert result.status == "FAIL" and result.kl < 1e-9 and words in " ".join(result.reasons)


def test_what_changes_no_token_is_no_difference(folder, tmp_path):
    same = {
        "transformers_version": "4.40.0",
        "use_cache": True,
        "attention_dropout": 0.1,
        "note": "x",
        "eos_token_id": 9,
    }
    same["rope_parameters"] = {"rope_type": "linear", "factor": 1.0, "rope_theta": 10000}
    target = changed(folder, tmp_path, "config.json", same)
    (target / "chat_template.jinja").write_text("{# a remark #}" + TEMPLATE.replace("m.role", "m['role']"))
    edit(target / "generation_config.json", eos_token_id=[0], repetition_penalty=1.0)
    assert check(folder, target, goal="kl<=1e-9").status == "PASS"


def test_a_trace_makes_the_difference_its_first_finding_and_shows_the_text_run_on(folder, tmp_path):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), models.tokenizer()
    prompt = tokenizer(f"<user>ant sol{models.END}<assistant>", return_tensors="pt").input_ids
    greedy = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :].tolist()
    end = next(at for at, token in enumerate(greedy) if token != greedy[0])
    ours = changed(folder, tmp_path, "generation_config.json", {"eos_token_id": [0, greedy[end]]})
    report = tracer.trace(ours, folder.parent / "chats.jsonl", target=folder, samples=1, generate=12)
    assert (report.verdict, report.findings[0].cause) == ("lost", "graph_mismatch")
    (text,) = report.generations
    assert (text.expected.text, text.got.text) == (tokenizer.decode(greedy[:end]), tokenizer.decode(greedy))
    assert (text.prompt, text.parts_at, text.fault) == ("ant sol", end + 1, "does_not_stop")
    for saved in (report.to_json(), report.to_html(), report.to_markdown()):
        assert text.got.text not in saved and text.prompt not in saved
    assert "the target does not stop" in str(report) and "does not stop" in report.warnings[0]


def test_a_loop_is_a_fault_only_where_fp32_has_none():
    loop, plain = ([9, 8] + [1, 2, 3] * 5, False), (list(range(9, 26)), False)
    found = side_by_side(0, "", plain, loop, as_numbers)
    assert (found.fault, found.parts_at, found.shared, found.got.ending) == ("loops", 1, "[9]", "loop")
    assert side_by_side(0, "", loop, loop, as_numbers).fault is None


def test_chats_go_through_the_template_in_windows_too_and_a_refusal_is_the_users(folder, tmp_path):
    from tracer.backends.hf.processor import HubProcessor
    from tracer.backends.hf.sources import Source
    from tracer.data import load_data

    chats = folder.parent / "chats.jsonl"
    data = load_data(chats, (), processor=lambda: HubProcessor(Source.of(folder)), context=48)
    text = models.tokenizer().decode(data.first_batch().feed["input_ids"][0])
    assert text.startswith(f"<user>ant sol{models.END}<assistant>lion rat{models.END}<user>")
    strict = changed(folder, tmp_path, "chat_template.jinja", "{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(tracer.InputError, match=r"line 1 of the data: Roles must alternate"):
        tracer.trace(strict, chats, recipe="bf16")


class OneTokenFault(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * (3 if x.shape[-2] == 1 else 1)


@pytest.fixture(scope="module")
def model():
    return hub_models.llama(initializer_range=0.15)


def test_a_kernel_that_is_wrong_for_one_token_is_placed(model):
    target = copy.deepcopy(model)
    target.model.layers[0].self_attn.o_proj.__class__ = OneTokenFault
    report = tracer.trace(model, FEED, target=target)
    (finding,) = report.findings
    assert (report.verdict, finding.cause, finding.units) == ("lost", "runtime", ("model.layers.0.self_attn.o_proj",))
    ids, steps = torch.from_numpy(FEED["input_ids"][:1]), report.decoding.steps
    with torch.no_grad():
        cache, golden = target(ids[:, :-steps], use_cache=True).past_key_values, model(ids).logits[:, -steps:]
        got = torch.cat([target(one[:, None], past_key_values=cache).logits for one in ids[:, -steps:].T], 1)
    kl = (golden.softmax(-1) * (golden.log_softmax(-1) - got.log_softmax(-1))).sum(-1).mean()
    assert report.outputs[0].kl < 1e-9 and report.decoding.kl == pytest.approx(float(kl), rel=1e-3)
    for goal, status in (("kl<=0.01", "FAIL"), ("kl<=20", "PASS")):
        assert tracer.check(model, FEED, target=target, goal=goal, explain=False).results[0].status == status


def test_a_sound_cast_decodes_and_shows_its_kl_by_position(model):
    report = tracer.trace(model, FEED, recipe="bf16")
    assert not report.findings and 0 < report.decoding.kl < 3 * report.decoding.prefill_kl
    assert [(span.start, span.stop) for span in report.kl_by_position] == [(at, at + 3) for at in range(0, 24, 3)]
    assert np.mean([span.kl for span in report.kl_by_position]) == pytest.approx(report.outputs[0].kl, rel=1e-3)
    assert "KL by position" in str(report)


def three_bits(x):
    step = x.abs().amax(-1, keepdim=True) / 3
    return (x / step).round() * step


class CoarseKeys(transformers.DynamicCache):
    """It rounds all keys, or like transformers' QuantizedCache only those of earlier calls."""

    def __init__(self, spares_new):
        super().__init__()
        self.spares_new = spares_new

    def update(self, keys, values, *args, **kwargs):
        held, values = super().update(three_bits(keys), values, *args, **kwargs)
        return torch.cat((held[:, :, : -keys.shape[2]], keys), 2) if self.spares_new else held, values


@pytest.mark.parametrize("spares_new", [False, True])
def test_a_key_bias_in_the_targets_own_cache_is_named(spares_new):
    model = hub_models.llama(num_hidden_layers=1, attention_bias=True, initializer_range=0.15)
    model.model.layers[0].self_attn.k_proj.bias.data[[7, 15, 23, 31]] = 40
    target = copy.deepcopy(model)

    def with_cache(_, arguments, keywords):
        return arguments, keywords | {"past_key_values": keywords.get("past_key_values") or CoarseKeys(spares_new)}

    target.register_forward_pre_hook(with_cache, with_kwargs=True)
    report = tracer.trace(model, FEED, target=target)
    first = report.findings[0]
    assert (report.verdict, first.cause, report.outputs[0].kl < 1e-9) == ("lost", "outliers", spares_new)
    assert first.units == ("model.layers.0.self_attn.scaled_dot_product_attention",) and "bias" in first.evidence


def test_an_emulated_recipe_generates_with_its_roundings(model):
    from torchao import quantization as ao

    from tests.support.quantized_models import with_torchao

    twin = with_torchao(model, ao.Int8DynamicActivationInt8WeightConfig())
    (text,) = tracer.trace(
        model, {"input_ids": FEED["input_ids"][:1]}, recipe="w8a8:keep=lm_head", generate=5
    ).generations
    tokens = twin.generate(torch.from_numpy(FEED["input_ids"][:1]), max_new_tokens=5, do_sample=False)[0, 24:]
    assert text.got.text == as_numbers(tokens.tolist())
    with pytest.raises(tracer.InputError, match="--generate needs a language model"):
        tracer.trace(torch.nn.Linear(4, 4), np.ones((2, 4), np.float32), recipe="bf16", generate=4)
