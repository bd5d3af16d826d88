"""A plan for a GGUF model, against llama.cpp's own programs and the gguf package."""

import shlex
import struct
import subprocess

import gguf
import numpy as np
import pytest
import torch

import tracer
from tests.support import gguf_models as models
from tests.support.gguf_models import convert, needs_llama_cpp
from tracer.backends.gguf.file import open_gguf
from tracer.backends.gguf.plan.importance import read_importance
from tracer.core.errors import InputError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The attention's matrices matter much, and the MLP's hardly. Only the rows of ffn_down take K-quants."""
    module, folder = models.model("llama", num_hidden_layers=1), tmp_path_factory.mktemp("plan")
    with torch.no_grad():
        module.model.layers[0].self_attn.o_proj.weight *= 8
        module.model.layers[0].mlp.down_proj.weight /= 8
    convert(module, folder / "float.gguf", "BF16")
    (folder / "text.txt").write_text(models.text())
    return folder


def plan(folder, **options):
    return tracer.plan(folder / "float.gguf", folder / "text.txt", **{"context": 64, "samples": 8, **options})


@needs_llama_cpp
def test_a_plan_beats_the_preset_within_its_size_and_llama_quantize_makes_it_again(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    budget = models.quantize(folder / "float.gguf", tmp_path / "preset.gguf", "Q4_K_S").stat().st_size
    report = plan(folder, budget=budget, output="better.gguf")
    written = (tmp_path / "better.gguf").read_bytes()
    assert report.met and report.after.size_bytes == len(written) <= budget < report.before.size_bytes
    assert report.provenance.target == "Q4_K_S" and set(report.search.indices).isdisjoint(report.holdout.indices)
    kl = next(metric for metric in report.holdout.metrics if metric.name == "kl")
    assert kl.after.value < 0.6 * kl.before.value
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader("better.gguf").tensors}
    assert types["blk.0.attn_v.weight"] == "Q8_0" and types["blk.0.ffn_down.weight"] in ("Q2_K", "Q3_K", "IQ3_S")
    impacts = sum(change.impact for change in report.changes)  # estimated
    assert 0.6 < impacts / kl.before.value < 1.5
    (tmp_path / "better.gguf").unlink()
    subprocess.run(shlex.split(report.notes[-1].partition(": ")[2]), check=True, capture_output=True)
    assert (tmp_path / "better.gguf").read_bytes() == written


@needs_llama_cpp
def test_a_plan_takes_the_users_importance_matrix_and_pins(folder, tmp_path):
    matrix = tmp_path / "theirs.gguf"
    command = ["llama-imatrix", "-m", folder / "float.gguf", "-f", folder / "text.txt", "-o", matrix]
    subprocess.run([*command, "-c", "64", "-b", "64", "--chunks", "2", "-t", "1"], check=True, capture_output=True)
    report = plan(folder, budget="9bit", imatrix=matrix, keep="*k_proj", output=tmp_path / "better.gguf", samples=2)
    written = open_gguf(tmp_path / "better.gguf", "model")
    assert report.met and written.tensors["blk.0.attn_k.weight"].type.name == "BF16"
    assert not (tmp_path / "better.imatrix").exists()
    assert str(tmp_path).encode() not in written.paths[0].read_bytes()


def test_an_importance_matrix_in_the_older_format_is_read_and_a_foreign_one_refused(folder, tmp_path):
    def read(name, values):
        entry = struct.pack(f"<II{len(name)}sII", 1, len(name), name, 2, len(values)) + values.tobytes()
        (tmp_path / "imatrix.dat").write_bytes(entry)
        return read_importance(tmp_path / "imatrix.dat", model)

    model, values = open_gguf(folder / "float.gguf", "model"), np.arange(64, dtype=np.float32)
    assert np.array_equal(read(b"blk.0.attn_q.weight", values)["blk.0.attn_q.weight"], values / 2)
    with pytest.raises(InputError, match="is of another model"):
        read(b"blk.0.ffn_down.weight", values)
    for foreign in ("text.txt", "float.gguf"):
        with pytest.raises(InputError, match="is no importance matrix"):
            read_importance(folder / foreign, model)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"output": "better.onnx"}, "ends in .gguf"),
        ({"recipe": "int4-weights"}, "Leave the --recipe out"),
        pytest.param({"budget": "3bit"}, "Give a larger --budget", marks=needs_llama_cpp),
    ],
)
def test_what_cannot_be_planned_is_refused(options, words, folder):
    with pytest.raises(InputError, match=words):
        plan(folder, **{"budget": "6bit", **options})


def test_a_plan_without_llama_cpp_says_how_to_get_it(folder, monkeypatch):
    monkeypatch.setenv("PATH", str(folder))
    with pytest.raises(InputError, match=r"not on the PATH.*conda install"):
        plan(folder, budget="6bit")
