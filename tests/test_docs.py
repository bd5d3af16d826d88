"""Runs the commands and the Python of the README and the manual, with small models under the names that they use."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracer
from tests.support.onnx_models import Net, dynamic, half, run, static
from tests.support.stateful_models import decoder
from tests.support.webgpu import require_webgpu
from tracer.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUN_ELSEWHERE = ("devices.md", "suite.toml")  # by test_example.py and test_check.py
SAMPLES = 80  # A plan holds out half, and a pass takes 32.


def blocks(page, languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def commands(page):
    lines = [line for text in blocks(page, ("", "sh")) for line in text.replace("\\\n", " ").splitlines()]
    return [
        line
        for line in lines
        if line.startswith("tracer ") and not any(name in line or name == page.name for name in RUN_ELSEWHERE)
    ]


def classifier():
    """Two attention layers whose mask ruins them in int8, as DistilBERT's does."""
    net = Net()
    x = net.input("x", net.normal(SAMPLES, 8, 16))
    mask = net.input("mask", np.where(np.arange(8) < net.rng.integers(3, 9, (SAMPLES, 1, 1)), 0, -1e4))
    for layer in range(2):
        scores = net.op("Add", net.dense(x, 16, 8, factor=3), mask, name=f"/layer.{layer}/attention/Add")
        x = net.op("MatMul", net.op("Softmax", scores), x)
    return net.model(net.dense(net.op("Flatten", x), 128, 4, "logits", factor=20)), net.data


def save(folder, models, data):
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    for name in ("inputs.npz", "test.npz"):
        np.savez(folder / name, **data)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    model, data = classifier()
    save(folder, {"float": model, "int8": static(model, data)}, data)
    np.save(folder / "labels.npy", run(model, data)[0].argmax(1))
    tracer.show(tracer.trace(model, data, target=folder / "int8.onnx", samples=32), json=folder / "before.json")

    model, steps = decoder()
    voice = Net()
    sound = voice.op(
        "Tanh", voice.op("Conv", voice.input("x", np.zeros((1, 4, 2048))), voice.normal(4, 4, 1) / 2, name="/dp/Conv")
    )
    models = {
        "decoder": model,
        "decoder-int8": dynamic(model),
        "voice": voice.model(voice.op("Conv", sound, voice.normal(1, 4, 1) / 4)),
    }
    for name, proto in models.items():
        onnx.save(proto, folder / f"{name}.onnx")
    for name, feeds in (("steps", steps), ("feeds", [{"x": voice.normal(1, 4, 2048)} for _ in range(2)])):
        (folder / name).mkdir()
        for index, feed in enumerate(feeds):
            np.savez(folder / name / f"{index}.npz", **feed)
    return folder


def pytorch_files(folder):
    import torch

    from tracer.core.files import load_function

    shutil.copy(ROOT / "docs/examples/device/model.py", folder)
    images = torch.as_tensor(
        np.asarray(next(iter(tracer.data.load_data(f"{folder}/model.py:images", ()).load((0, 1)).feed.values())))
    )
    for name in ("images.npz", "test-images.npz"):
        np.savez(folder / name, images.numpy())
    torch.onnx.export(
        load_function(f"{folder}/model.py:build")().eval(), (images,), folder / "model.onnx", dynamo=False
    )


def fp16_files(folder):
    """A norm whose square overflows."""
    require_webgpu()
    net = Net()
    x = net.dense(net.input("x", net.normal(16, 16)), 16, 16, factor=300)
    size = net.op("Sqrt", net.op("ReduceMean", net.op("Mul", x, x, name="square"), axes=[-1]))
    model = net.model(net.op("Tanh", net.dense(net.op("Div", x, size), 16, 16)))
    save(folder, {"float": model, "fp16": half(model)}, net.data)
    pytorch_files(folder)


def language_model_files(folder):
    from tests.support import hub_models, quantized_models

    model = hub_models.llama(num_hidden_layers=1)
    hub_models.save(model, folder / "model")
    quantized_models.save_compressed(
        model, folder / "model-int4", {"num_bits": 4, "strategy": "group", "group_size": 32}
    )
    for seed, name in enumerate(("text.txt", "test.txt")):
        (folder / name).write_text(hub_models.text(24, seed))
    (folder / "chats.jsonl").write_text('{"messages": [{"role": "user", "content": "w1 w2 w3"}]}')


def speech_files(folder):
    import soundfile

    from tests.support import hub_models

    hub_models.whisper(folder / "whisper")
    (folder / "clips").mkdir()
    soundfile.write(folder / "clips/a.wav", np.sin(np.arange(8000) / 9), 16_000)
    (folder / "texts.csv").write_text("file,label\na.wav,some words\n")


def gguf_files(folder):
    from tests.support import gguf_models

    if not shutil.which("llama-quantize"):
        pytest.skip("llama.cpp is not on the PATH")
    model = gguf_models.model("llama", num_hidden_layers=1, intermediate_size=512)
    gguf_models.save(model, folder / "model")
    gguf_models.convert(model, folder / "model-BF16.gguf", "BF16")
    gguf_models.quantize(folder / "model-BF16.gguf", folder / "model-Q4_K_M.gguf", "Q4_K_M")
    for seed, name in enumerate(("text.txt", "test.txt")):
        (folder / name).write_text(gguf_models.text(seed=seed))


def litert_files(folder):
    from tests.support import lite_models

    net, graph = lite_models.convnet()
    lite_models.quantized(lite_models.save(graph, folder / "float.tflite"), net.data, name="int8")
    save(folder, {}, net.data)
    source, images, graph = lite_models.converted()
    onnx.save(source, folder / "source.onnx")
    np.savez(folder / "images.npz", **images)
    lite_models.save(graph, folder / "converted.tflite")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) or page.name == "ci.md"], ids=lambda page: page.name
)
def test_the_commands_run(page, files, tmp_path, monkeypatch, capsys):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    if page.name == "fp16.md":
        fp16_files(tmp_path)
    if page.name == "pytorch.md":
        pytorch_files(tmp_path)
    if page.name == "language-models.md":
        language_model_files(tmp_path)
    if page.name in ("speech.md", "benchmarks.md"):
        speech_files(tmp_path)
    if page.name == "gguf.md":
        gguf_files(tmp_path)
    if page.name == "litert.md":
        litert_files(tmp_path)
    if page == ROOT / "docs/ci.md":
        Path("suite.toml").write_text(blocks(page, ("toml",))[0])
        assert [one.status for one in tracer.check("suite.toml").results][1:] == ["PASS", "XFAIL"]
    for line in commands(page):
        if "--target dump" in line:  # of a flawless device
            for emulated in tmp_path.glob("taps/*/emulated"):
                shutil.copytree(emulated, tmp_path / "dump" / emulated.parent.name)
        with pytest.raises(SystemExit) as end:
            offline = line.replace("hf:ORG/MODEL", "model").replace("hf:openai/whisper-tiny", "whisper")
            main(shlex.split(offline, comments=True)[1:])
        output = capsys.readouterr()
        stated = re.search(r"# exits with (\d)", line)
        assert end.value.code == (int(stated[1]) if stated else 0), f"{line}\n{output.out}{output.err}"
        assert output.out, line


def test_the_python_of_the_api_page_runs(files, tmp_path, monkeypatch, capsys):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for text in blocks(ROOT / "docs/api.md", ("python",)):
        exec(text, {})
    assert "outliers" in capsys.readouterr().out
    assert (tmp_path / "fixed.onnx").exists()


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"`tracer\.(\w+)[(`]", (ROOT / "docs/api.md").read_text("utf-8")))
    assert listed == set(tracer.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / path if path else page
        assert file.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], path
