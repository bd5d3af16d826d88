"""Hugging Face folders as models, and text and images as data."""

import json
import shutil

import numpy as np
import onnx
import pytest
import transformers
from PIL import Image

import tracer
from tests.support import hub_models as hub
from tests.support.commands import request_of, tracer_command
from tests.support.onnx_models import Net
from tracer.backends.hf.processor import HubProcessor
from tracer.backends.hf.sources import Source
from tracer.core.protocols import InputSpec
from tracer.data import Sampling, load_data, raw, text
from tracer.execution.judge import Judge


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return hub.save(hub.bert(), tmp_path_factory.mktemp("bert"), "[CLS] $A [SEP]")


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return hub.save(hub.llama(), tmp_path_factory.mktemp("llama"), "[CLS] $A")


def read(folder, file, content, specs=(), **options):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    data = load_data(file, specs, processor=lambda: HubProcessor(Source.of(folder)), **options)
    return data, {name: array.tolist() for name, array in data.load(data.split(range(len(data)), 9)[0]).feed.items()}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "w0 w1\nw2"),
        ("a.TXT", "\ufeffw0 w1\r\n\r\n  \r\nw2\r\n"),
        ("a.txt", "w0 w1\r\nw2\r\n".encode("utf-16")),
        ("a.jsonl", '\ufeff{"id": "7", "text": "w0 w1"}\r\n\r\n"w2"\r\n'),
    ],
)
def test_a_line_is_a_sample_however_it_was_saved(encoder, tmp_path, name, content):
    _, feed = read(encoder, tmp_path / name, content)
    assert feed["input_ids"] == [[2, 4, 5, 3], [2, 6, 3, 0]]
    assert feed["attention_mask"] == [[1, 1, 1, 1], [1, 1, 1, 0]]


def test_pairs_get_their_types_and_long_lines_keep_their_last_special_token(encoder, tmp_path):
    data, feed = read(encoder, tmp_path / "a.jsonl", json.dumps({"question": "w0", "context": "w1 " * 40}))
    assert feed["input_ids"] == [[2, 4, 3, *[5] * 12, 3]]
    assert feed["token_type_ids"] == [[0] * 3 + [1] * 13]
    assert "1 of 1 were cut to 16 tokens" in data.notes[0]


def test_a_part_of_the_pairs_is_made_of_whole_queries(encoder, tmp_path):
    lines = (json.dumps({"query": f"w{at % 4}", "passage": f"w{at // 4}"}) for at in range(16))
    _, feed = read(encoder, tmp_path / "a.jsonl", "\n".join(lines), samples=Sampling(8, by_query=True))
    assert np.unique(np.array(feed["input_ids"])[:, 1], return_counts=True)[1].tolist() == [4, 4]


def test_running_text_is_cut_into_windows_that_each_start_as_a_text_does(decoder, tmp_path):
    _, feed = read(decoder, tmp_path / "a.txt", "w0 w1\nw2 w3 w4\n\nw5 w6 w7", context=4)
    assert feed == {"input_ids": [[2, 4, 5, 6], [2, 8, 9, 10]]}


def test_the_windows_that_calibrate_are_not_those_that_are_judged(decoder, tmp_path, monkeypatch):
    """A long text is numbered by stretches when few samples are asked for, and by windows when many are."""
    monkeypatch.setattr(raw, "_MOST_CHARACTERS_AT_ONCE", 0)
    monkeypatch.setattr(raw, "_MOST_CHARACTERS_A_TOKEN", 8)
    words = np.random.default_rng(0).integers(10, 50, 16 * 28)  # Each takes four characters, with its blank.
    (file := tmp_path / "a.txt").write_text("".join(f"w{word} " for word in words))
    with Judge(request_of(decoder, file, recipe="int8", samples=12, context=8)) as judge:
        _, judged, spare = judge._parts
        texts = [
            {tuple(part.load((at,)).feed["input_ids"][0, 1:]) for at in range(len(part))} for part in (judged, spare)
        ]
    assert (len(judged), len(spare)) == (12, 16)
    runs = [{text[at : at + 4] for text in side for at in range(4)} for side in texts]
    assert not runs[0] & runs[1]


def test_a_table_is_parsed_once(encoder, tmp_path, monkeypatch):
    files, parse = [], text._from_table
    monkeypatch.setattr(text, "_from_table", lambda file: files.append(file) or parse(file))
    data, _ = read(encoder, tmp_path / "a.csv", "text,label\nw0 w1,1\nw2,0\n")
    assert data.has_labels and len(data) == 2 and len(files) == 1


def test_a_graph_gets_what_it_asks_for(decoder, tmp_path):
    specs = [
        *(InputSpec(name, np.dtype(np.int32), (None, 4)) for name in ("input_ids", "input_mask:0", "position_ids")),
        InputSpec("past_key_values.0.key", np.dtype(np.float32), (None, 2, None, 8)),
    ]
    data, feed = read(decoder, tmp_path / "a.txt", "w0\n", specs)
    assert [feed[spec.name] for spec in specs[:3]] == [[[2, 4, 0, 0]], [[1, 1, 0, 0]], [[0, 1, 2, 3]]]
    arrays = data.first_batch().feed
    assert (arrays["input_ids"].dtype, arrays["past_key_values.0.key"].shape) == (np.int32, (1, 2, 0, 8))
    assert read(decoder, tmp_path / "a.txt", "w0\nw1 w2", [InputSpec("x", np.dtype(int))])[1] == {"x": [[2, 4]]}


@pytest.mark.parametrize(
    ("name", "content", "options", "words"),
    [
        ("a.txt", b"w0\n\x00\x81\x8d", {}, "not UTF-8"),
        ("a.txt", "\n \n", {}, "only blank lines"),
        ("a.txt", "w0 w1", {"context": 8}, "has 3 tokens"),
        ("a.txt", "w0 w1", {"context": 10**6}, "at most 2048"),
        ("a.txt", "w0", {"specs": [InputSpec("pixels", np.dtype("f"))]}, "cannot be made into .*'pixels'"),
        ("a.jsonl", '"w0"\n{"text": ', {}, "Line 2 .* not JSON"),
        ("a.jsonl", '{"a": "w0", "b": "w1"}', {}, "Cannot tell the text"),
    ],
)
def test_bad_text(decoder, tmp_path, name, content, options, words):
    with pytest.raises(tracer.InputError, match=words):
        read(decoder, tmp_path / name, content, **options)


def test_images_go_through_the_processor_one_folder_above_an_onnx_model(tmp_path):
    settings = {"size": {"height": 4, "width": 4}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (tmp_path / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "ViTImageProcessor", **settings})
    )
    net = Net()
    (tmp_path / "onnx").mkdir()
    onnx.save(net.model(net.op("Relu", net.input("x", np.zeros((2, 3, 4, 4))))), tmp_path / "onnx/model.onnx")
    (folder := tmp_path / "images/cats").mkdir(parents=True)
    Image.new("L", (9, 7), 255).save(folder / "10.PNG")
    Image.new("RGBA", (5, 5), (255, 0, 51, 255)).save(folder / "2.png")
    (folder / "._2.png").write_bytes(b"not an image")
    with Judge(request_of(tmp_path / "onnx/model.onnx", tmp_path / "images")) as opener:
        pixels = opener.reference.data.load((0, 1)).feed["x"]
    np.testing.assert_allclose(pixels.mean((2, 3)), [[1, -1, -0.6], [1, 1, 1]], atol=1e-6)
    (folder / "3.jpg").write_bytes(b"not an image")
    with pytest.raises(tracer.InputError, match=r"3\.jpg cannot be read"):
        tracer.check(tmp_path / "onnx/model.onnx", tmp_path / "images", recipe="fp16")


def test_a_folder_is_exported_and_quantized_from_lines_of_many_lengths(encoder, tmp_path):
    (tmp_path / "a.txt").write_text(hub.text(12))
    given = ("--data", tmp_path / "a.txt", "--recipe", "int8-dynamic", "--goal", "pooled_cosine>=0.999")
    outcome = tracer_command("check", encoder, *given)
    assert outcome.status == 0, outcome.words


def test_a_repositorys_code_runs_only_when_asked(decoder, tmp_path):
    folder = shutil.copytree(decoder, tmp_path / "own")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "architectures": ["Own"], "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(tracer.InputError, match="--trust-remote-code"):
        tracer.check(folder, hub.token_ids(), recipe="bf16")
    assert not (tmp_path / "ran").exists()


def test_a_folder_without_all_weights_or_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("w0")
    hub.bert().save_pretrained(tmp_path / "bare")
    with pytest.raises(tracer.InputError, match="tokenizer"):
        tracer.check(tmp_path / "bare", tmp_path / "a.txt", recipe="bf16")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "bare", architectures=["BertForMaskedLM"])
    config.save_pretrained(tmp_path / "bare")
    with pytest.raises(tracer.InputError, match="would be random"):
        tracer.check(tmp_path / "bare", hub.token_ids(), recipe="bf16")
