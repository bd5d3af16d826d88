"""Memory follows a block: weights stay in files, and trials skip the blocks before their change."""

import copy
import logging

import numpy as np
import pytest
import torch
import transformers

import tracer
from tests.support import gguf_models, hub_models
from tests.support.commands import case_of, tracer_command
from tracer.analysis import thresholds
from tracer.backends.gguf.file import open_gguf
from tracer.backends.gguf.reference import module_of
from tracer.backends.torch import spooling
from tracer.backends.torch.loading import load_module
from tracer.core.protocols import visit_units
from tracer.core.spool import Spool

FEED = hub_models.token_ids(4, 16)
LAST = "model.layers.2.mlp.up_proj"


@pytest.fixture
def all_mapped(monkeypatch):
    monkeypatch.setattr(spooling, "_SMALLEST_MAPPED", 1)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.movedim(0, 2), lambda x: x[:, ::2], lambda x: x[0, 0, 0]])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int64])
def test_a_tensor_comes_back_from_a_file_with_its_layout(view, dtype, all_mapped):
    tensor = view((torch.arange(24) % 5).view(2, 4, 3).to(dtype))
    for found in (spooling.spooled(Spool(0), tensor)(), spooling.mapped(tensor)):
        assert torch.equal(found, tensor) and found.dtype == dtype and found.stride() == tensor.clone().stride()


def in_files(module):
    """By the system's own list of this process's mappings."""
    lines = [line.split() for line in open("/proc/self/maps")]  # noqa: SIM115
    spans = [[int(end, 16) for end in line[0].split("-")] for line in lines if line[4] != "0"]
    return all(any(start <= one.data_ptr() < end for start, end in spans) for one in module.parameters())


@pytest.mark.skipif("sys.platform != 'linux'")
@pytest.mark.parametrize("build", [hub_models.llama, hub_models.mixture])
def test_every_weight_of_a_folder_lies_in_a_file(build, tmp_path, all_mapped):
    model = build().bfloat16()
    loaded = load_module(hub_models.save(model, tmp_path / "model")).module
    assert in_files(loaded) and not in_files(model)
    assert all(torch.equal(one.float(), model.get_parameter(name).float()) for name, one in loaded.named_parameters())


@pytest.mark.skipif("sys.platform != 'linux'")
def test_every_weight_of_a_gguf_file_lies_in_a_file(tmp_path, all_mapped):
    file = gguf_models.convert(gguf_models.model("llama", num_hidden_layers=1), tmp_path / "float.gguf")
    assert in_files(load_module(module_of(open_gguf(file, "model"))).module)


def halved(step):
    return {tap: values / 2 for tap, values in step.outputs.items()}


def with_halved(model, path):
    twin = copy.deepcopy(model).float()
    twin.get_submodule(path).register_forward_hook(lambda _, __, result: result / 2)
    with torch.no_grad():
        return twin(torch.from_numpy(FEED["input_ids"][:2])).logits.numpy()


def counting(model, monkeypatch):
    calls, kind = [], type(model.model.layers[0].mlp)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: calls.append(self) or forward(self, x))
    return calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_trial_runs_no_block_before_its_change_and_gives_pytorchs_result(dtype, monkeypatch):
    model = hub_models.llama(num_hidden_layers=3).to(dtype)
    case, paths = case_of(model, FEED, recipe="fp8-e4m3"), ["model.layers.1.self_attn.v_proj", LAST]
    batch, expected = case.data.load((0, 1)), [with_halved(model, path) for path in paths]
    next(case.model.resume(case.data.load((2, 3)), [{}]))  # Another batch's results must not stand in.
    calls = counting(model, monkeypatch)
    for runs in (3 + 2, 2 + 1):
        calls.clear()
        for found, one in zip(case.model.resume(batch, [{path: halved} for path in paths]), expected, strict=True):
            np.testing.assert_allclose(found["logits"], one, atol=1e-5)
        assert len(calls) == runs
    calls.clear()
    seen = {}
    visit_units(case.model, batch, [LAST], lambda step: seen.update(step.outputs))
    assert list(seen) == [LAST] and len(calls) == 1


def test_a_block_that_leaves_something_for_a_later_one_always_runs():
    model = hub_models.llama(num_hidden_layers=3)
    first, last = model.model.layers[0], model.model.layers[2]

    class Leaving(type(first)):
        def forward(self, hidden_states, **options):
            self.left = super().forward(hidden_states, **options)
            return self.left

    class Taking(type(first)):
        def forward(self, hidden_states, **options):
            return super().forward(hidden_states + self.sources[0].left, **options)

    Leaving.__name__ = Taking.__name__ = type(first).__name__
    first.__class__, last.__class__, last.sources = Leaving, Taking, [first]
    expected, case = with_halved(model, LAST), case_of(model, FEED, recipe="fp8-e4m3")
    for _ in range(2):
        (found,) = case.model.resume(case.data.load((0, 1)), [{LAST: halved}])
        np.testing.assert_allclose(found["logits"], expected, atol=1e-5)


def test_a_block_that_fills_a_shared_mapping_always_runs():
    settings = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "intermediate_size": 64, "head_dim": 16}
    settings |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_key_value_heads": 2}
    settings |= {"vocab_size_per_layer_input": 304, "hidden_size_per_layer_input": 8, "use_cache": False}
    model = transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**hub_models.SIZES | settings)).eval()
    expected, case = with_halved(model, LAST), case_of(model, FEED, recipe="fp8-e4m3")
    for _ in range(2):
        (found,) = case.model.resume(case.data.load((0, 1)), [{LAST: halved}])
        np.testing.assert_allclose(found["logits"], expected, atol=1e-5)


def test_the_cause_in_a_very_large_weight_is_found_in_some_of_its_rows(monkeypatch):
    model = hub_models.llama(num_hidden_layers=1)
    model.model.layers[0].mlp.up_proj.weight.data[77, 5] = 1e5
    monkeypatch.setattr(thresholds, "LOOKED_AT_VALUES", 1024)
    finding = tracer.trace(model, FEED, recipe="fp16", emulate=True).findings[0]
    assert (finding.cause, finding.units[0]) == ("overflow", "model.layers.0.mlp.up_proj")
    assert "of its 128 rows" in finding.evidence


def test_a_long_job_says_first_what_it_will_take(tmp_path, monkeypatch, caplog):
    folder = hub_models.save(hub_models.llama().bfloat16(), tmp_path / "model")
    np.savez(data := tmp_path / "data.npz", **FEED)
    with caplog.at_level(logging.INFO, "tracer"):
        tracer.check(folder, data, recipe="bf16", goal="kl<=1")
    assert not any(record.name == "tracer" for record in caplog.records)
    monkeypatch.setattr("tracer.backends.torch.forecast._LEAST_MACS", 0)
    monkeypatch.setattr("tracer.backends.torch.forecast._seconds", lambda *_: (0, 1e-4))
    for job in ("check", "sweep", "trace", "plan"):
        goal = ["--goal", "kl<=9"] if job != "trace" else []
        goal += ["--output", tmp_path / "planned"] if job == "plan" else []
        done = tracer_command(job, folder, "--data", data, "--recipe", "int8-weights", *goal)
        # A sweep passes no model that is only emulated.
        assert done.status == (job == "sweep") and done.err.count("Estimate: ") == 1 and "Estimate: " not in done.out
        # 93,184 weights meet 384 tokens in a check: 3,578 seconds at that speed.
        assert job != "check" or "Estimate: 60 to 200 minutes, 0.6 GB" in done.err
