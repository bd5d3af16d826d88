"""Reading GGUF files, bad ones too, and ggml's rounding against its own kernels."""

from contextlib import closing

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import tracer
from tests.support import gguf_models as models
from tests.support.gguf_models import convert, needs_llama_cpp
from tracer.backends.gguf.file import GgufTensor, open_gguf
from tracer.backends.gguf.formats import activation_format, weight_format
from tracer.backends.gguf.llama_cpp import LlamaCpp, find_library
from tracer.core.errors import InputError

IDS = {"input_ids": np.arange(1, 17)[None]}


@pytest.fixture(scope="module")
def module():
    return models.model("llama", num_hidden_layers=1)


def test_a_file_reads_as_in_the_gguf_package(module, tmp_path):
    path = convert(module, tmp_path / "q.gguf", "Q5_0")
    ours, theirs = open_gguf(path, "target"), gguf.GGUFReader(path)
    assert ours.metadata == {key: one.contents() for key, one in theirs.fields.items() if not key.startswith("GGUF.")}
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        assert np.array_equal(ours.tensors[tensor.name].values(), gguf.dequantize(tensor.data, tensor.tensor_type))


def test_any_cut_or_damaged_header_reads_or_gives_an_input_error(module, tmp_path):
    whole, random = convert(module, tmp_path / "q.gguf", "Q4_0").read_bytes(), np.random.default_rng(0)
    for end in (3, 4, 20, *random.integers(24, len(whole) - 32, 30)):
        (tmp_path / "cut.gguf").write_bytes(whole[:end])
        with pytest.raises(InputError, match=r"cut short|no GGUF file"):
            open_gguf(tmp_path / "cut.gguf", "target")
    refused = 0
    for at in random.integers(4, 7000, 150):
        (tmp_path / "bad.gguf").write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        try:
            open_gguf(tmp_path / "bad.gguf", "target")
        except InputError:
            refused += 1
    assert refused > 50


def test_a_foreign_file_gets_one_clear_error(module, tmp_path):
    def refused(model, target, words):
        with pytest.raises(InputError, match=words):
            tracer.trace(model, IDS, target=target)

    sound = convert(module, tmp_path / "q.gguf", "Q8_0")
    (tmp_path / "page.gguf").write_text("<html>")
    refused(module, tmp_path / "page.gguf", "is no GGUF file")
    refused(module, convert(models.model("llama", 32), tmp_path / "a.gguf"), "Give the model that it was made from")
    refused(module, convert(models.model("gpt2"), tmp_path / "b.gguf"), "Give the model that it was made from")
    refused(sound, sound, "is quantized to Q8_0")
    (tmp_path / "c.gguf").write_bytes(sound.read_bytes().replace(b"llama", b"lxama"))
    refused(module, tmp_path / "c.gguf", "architecture 'lxama' is not known")
    first = convert(module, tmp_path / "d.gguf", parts=6)
    (tmp_path / "d-00002-of-00002.gguf").unlink()
    refused(module, first, "d-00002-of-00002.gguf is missing")


@needs_llama_cpp
@pytest.mark.parametrize(
    "name", ["F16", "BF16", "Q4_0", "Q4_1", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_XS"]
)
def test_the_emulation_is_ggmls_kernel_and_the_expected_error_its_quantizers(name, tmp_path):
    random, kind = np.random.default_rng(0), Type[name]
    weight, x = random.standard_normal((16, 512), np.float32), random.standard_t(3, (5, 512)).astype(np.float32)
    with closing(LlamaCpp(find_library())) as llama:
        llama.quantize(weight, kind, None).tofile(tmp_path / "weight")
        tensor = GgufTensor("weight", kind, weight.shape, tmp_path / "weight", 0)
        real = llama.multiply(x, tensor)
    emulated, unrounded = activation_format(kind).round(x) @ tensor.values().T, x @ tensor.values().T
    # Q8_1's sums are rounded to fp16 as well.
    assert np.linalg.norm(real - emulated) < (0.1 if name.endswith("_1") else 0.01) * np.linalg.norm(real - unrounded)
    ratio = np.linalg.norm(tensor.values() - weight) / np.linalg.norm(weight_format(kind).round(weight) - weight)
    assert 0.6 < ratio < 1.35
