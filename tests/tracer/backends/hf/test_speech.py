"""Audio as data, encoder-decoders judged by their text, and chats with images."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import tracer
from tests.support import hub_models
from tracer.data.audio import read_audio
from tracer.metrics.tasks.transcript import edit_distance


def tone(rate, seconds=0.5, hertz=440):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for at, name in enumerate(("a.wav", "b.FLAC", "c.wav")):
        soundfile.write(folder / name, tone(22_050, 0.4 + 0.4 * at, 200 + 900 * at), 22_050, format=name[2:])
    return folder


def test_a_clip_is_mixed_down_and_resampled_and_a_broken_one_is_named(tmp_path):
    soundfile.write(tmp_path / "stereo.wav", np.stack([2 * tone(44_100), 0 * tone(44_100)], 1), 44_100, "PCM_24")
    assert np.allclose(read_audio(tmp_path / "stereo.wav", 16_000)[200:-200], tone(16_000)[200:-200], atol=1e-3)
    (tmp_path / "broken.m4a").write_bytes(b"no audio")
    with pytest.raises(tracer.InputError, match=r"broken\.m4a cannot be read .* Save it as WAV"):
        read_audio(tmp_path / "broken.m4a", 16_000)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    return hub_models.whisper(folder), folder


def words_of(model, folder, clips):
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    feeds = (
        extractor(read_audio(clip, 16_000), sampling_rate=16_000, return_tensors="pt")
        for clip in sorted(clips.iterdir())
    )
    return [hub_models.tokenizer().decode(model.generate(**feed, max_new_tokens=12)[0], True).split() for feed in feeds]


def test_whisper_is_judged_by_the_text_that_the_target_writes_by_itself(whisper, clips, tmp_path):
    model, folder = whisper
    target = copy.deepcopy(model)
    target.model.decoder.layers[0].encoder_attn.v_proj.weight.data.mul_(-1)
    ours, theirs = words_of(model, folder, clips), words_of(target, folder, clips)
    report = tracer.trace(folder, clips, target=target, json=tmp_path / "report.json")
    expected = sum(map(edit_distance, ours, theirs)) / sum(map(len, ours))
    assert (report.verdict, report.outputs[0].task) == ("lost", "transcript") and expected > 0.2
    assert report.outputs[0].wer == pytest.approx(expected)
    assert (report.outputs[0].rel_l2, report.outputs[0].pcc) == (None, None)  # They would be those of token ids.
    assert "[token" not in str(report) and "token ids" not in str(report)
    mended = replace(report, outputs=(replace(report.outputs[0], wer=0.1), *report.outputs[1:]))
    assert tracer.diff(mended, report).regressions[0].startswith("Output text went from WER 0.100 to")
    assert report.findings[0].units == ("model.decoder.layers.0.encoder_attn.v_proj",)
    assert [(one.prompt, one.got.text.split()) for one in report.generations] == list(
        zip(("a.wav", "b.FLAC", "c.wav"), theirs, strict=True)
    )
    assert ours[0][0] in str(report) and f" {ours[0][1]} " not in (tmp_path / "report.json").read_text()
    assert any("1 of 3 clips are longer" in note for note in report.notes)


def test_an_emulated_recipe_writes_its_own_text_and_labels_count(whisper, clips):
    model, folder = whisper
    labels = [" ".join(words) for words in words_of(model, folder, clips)]
    for recipe, status in (("int8-weights", "PASS"), ("mxfp4", "FAIL")):
        (result,) = tracer.check(
            folder, clips, recipe=recipe, labels=labels, goal="accuracy>=0.7", explain=False
        ).results
        assert result.status == status and result.emulated


def test_a_ctc_model_takes_the_same_clips(clips, tmp_path):
    layers = {"conv_dim": (16,), "conv_stride": (320,), "conv_kernel": (400,), "num_conv_pos_embeddings": 4}
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    model = transformers.Wav2Vec2ForCTC(
        transformers.Wav2Vec2Config(vocab_size=6, **sizes, **layers, initializer_range=0.3)
    ).eval()
    model.save_pretrained(tmp_path)
    (extractor := transformers.Wav2Vec2FeatureExtractor()).save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps({name: at for at, name in enumerate(["<pad>", "|", *"ABCD"])}))
    report = tracer.trace(tmp_path, clips, recipe="int4-weights", samples=1)
    feed = extractor(
        read_audio(clips / report.generations[0].prompt, 16_000), sampling_rate=16_000, return_tensors="pt"
    )
    letters = "".join(("", " ", *"ABCD")[at] for at in model(**feed).logits[0].argmax(-1).unique_consecutive())
    assert report.outputs[0].wer is not None and report.generations[0].expected.text == letters


def test_a_vision_language_model_takes_chats_with_images(tmp_path):
    model, tokenizer = hub_models.llava(), hub_models.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text or '<image>' }} {% endfor %}{% endfor %}"
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    settings = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(pixels, tokenizer, chat_template=template, **settings).save_pretrained(
        tmp_path / "model"
    )
    model.save_pretrained(tmp_path / "model")
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 24, 3), np.uint8)).save(tmp_path / "photo.png")

    def chats(image):
        parts = [{"type": "image", "image": image}, {"type": "text", "text": "w1 w2 w3 w4 w5 w6 w7 w8"}]
        (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": parts}]}))
        return tmp_path / "chats.jsonl"

    target = copy.deepcopy(model)
    target.model.multi_modal_projector.linear_2.weight.data.mul_(-40)
    report = tracer.trace(tmp_path / "model", chats("photo.png"), target=target, generate=2)
    assert report.findings[0].units == ("model.multi_modal_projector.linear_2",)
    assert report.decoding.kl == pytest.approx(report.decoding.prefill_kl, rel=1e-3) and report.generations
    with pytest.raises(tracer.InputError, match="Give the path of a file"):
        tracer.trace(tmp_path / "model", chats("https://example.com/photo.png"), target=target)
