"""A Hugging Face model means the same to us as to its own loader, from its recipe to the folder that is written."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import tracer
from tests.support import hub_models


def test_a_plan_writes_a_folder_that_serves_by_itself(tmp_path):
    config = transformers.BertConfig(**hub_models.SIZES | {"num_hidden_layers": 1}, intermediate_size=64)
    model = hub_models._seeded(transformers.BertModel, config)
    hub_models.save(model, source := tmp_path / "float", "[CLS] $A [SEP]")
    (source / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True}
    (source / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (text := tmp_path / "text.txt").write_text(hub_models.text(16))
    report = tracer.plan(source, text, recipe="int8-dynamic", cost="macs", output=(folder := tmp_path / "shipped"))
    assert not any("pooler" in one.goal for one in report.holdout.goals)  # The pooling says that nobody reads it.
    assert json.loads((folder / "1_Pooling/config.json").read_text()) == pooling
    assert transformers.AutoConfig.from_pretrained(folder).hidden_size == 64
    feed = dict(transformers.AutoTokenizer.from_pretrained(folder)("w1 w2 w3", return_tensors="np"))
    got = onnxruntime.InferenceSession(folder / "model.onnx").run(["last_hidden_state"], feed)[0]
    expected = model(**{name: torch.from_numpy(ids) for name, ids in feed.items()})[0].detach().numpy()
    assert 0 < np.linalg.norm(got - expected) / np.linalg.norm(expected) < 0.05


def test_a_table_brings_its_labels_and_a_classifier_is_padded_with_its_configs_id(tmp_path):
    names = dict(enumerate(["sad", "Very glad", "cross"]))
    config = hub_models.llama(num_hidden_layers=1, pad_token_id=1, id2label=names, initializer_range=0.3).config
    model = hub_models._seeded(transformers.LlamaForSequenceClassification, config)
    hub_models.save(model, folder := tmp_path / "float")
    lines, tokenizer = hub_models.text(16).splitlines(), hub_models.tokenizer()
    answers = [names[int(model(torch.tensor([tokenizer(line).input_ids])).logits.argmax())] for line in lines]
    rows = (f"{answer.upper().replace(' ', '_')}\t{line}\n" for answer, line in zip(answers, lines, strict=True))
    (table := tmp_path / "reviews.tsv").write_text("Label\tSentence\n" + "".join(rows))
    assert len(set(answers)) > 1
    assert tracer.check(folder, table, target=folder, goal="accuracy>=1").passed


def test_int4_weights_is_a_checkpoint_in_a_check_too_so_experts_need_no_export():
    (result,) = tracer.check(hub_models.mixture(), hub_models.token_ids(2), recipe="int4-weights", goal="kl<=9").results
    assert "onnx" not in result.runtime and 0 < result.kl < 9


def test_bf16_gives_what_from_pretrained_gives_in_bf16(tmp_path):
    """Far positions show it if RoPE's frequencies are cast too."""
    hub_models.save(model := hub_models.llama(num_hidden_layers=1), tmp_path)
    data = hub_models.token_ids(1, 1024)
    cast = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    with torch.no_grad():
        golden, got = (one(torch.from_numpy(data["input_ids"])).logits.float() for one in (model, cast))
    (result,) = tracer.check(tmp_path, data, recipe="bf16", goal="kl<=9").results
    assert result.rel_l2 == pytest.approx(float((got - golden).norm() / golden.norm()), rel=0.05)
