import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracer
from tracer.backends.device.layouts import choose_layout, fitting_layouts, in_layout
from tracer.backends.device.naming import file_stems
from tracer.core.errors import InputError

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from tests.support.torch_models import Awkward, causes, normal, seeded  # noqa: E402

X = normal(3, 3, 8, 8)


def net():
    torch.manual_seed(0)
    stages = (nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1), nn.Tanh()) for channels in (3, 8, 8))
    return nn.Sequential(*stages).eval()


def free_run(faulty=None):
    """What hooks on a bf16 copy see."""
    module, taps = net(), {}
    if faulty:
        module.get_submodule(faulty).weight.data *= 1.05
    for path, leaf in module.bfloat16().named_modules():
        if "." in path:
            leaf.register_forward_hook(lambda _, __, y, path=path: taps.update({path: y.detach().float().numpy()}))
    module(torch.tensor(X).bfloat16())
    return taps


def saved(folder, taps):
    for name, values in taps.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{name}.npy", values)
    return folder


def traced(dump, **options):
    return tracer.trace(net(), X, target=dump, **{"dump_mode": "free-running", "recipe": "bf16"} | options)


def drifts(report):
    return [unit.rel_l2_cumulative for unit in report.units]


def nhwc(values):
    return np.moveaxis(values, 1, -1)


def test_a_free_running_dump_has_the_cast_modules_cumulative_errors(tmp_path):
    report = traced(saved(tmp_path, free_run()))
    assert drifts(report) == pytest.approx(drifts(tracer.trace(net(), X, recipe="bf16")), rel=1e-3)
    assert (report.outputs_from, causes(report)) == ("traced", [])


def test_a_free_running_dump_shows_the_faulty_unit_and_not_those_after_it(tmp_path):
    assert causes(traced(saved(tmp_path, free_run("1.0")))) == [("runtime", "1.0")]


@pytest.mark.parametrize(
    ("rename", "rearrange", "words"),
    [
        (lambda name: name.replace(".", "/"), np.float64, ""),
        (lambda name: f"_{name.replace('.', '_')}_Output_0", lambda x: x[:, None], ""),
        (str, nhwc, "6 tensors channels last (NHWC)"),  # as many channels as columns: only the values tell
        (str, lambda x: np.pad(x, [(0, 0), (0, 24), (0, 0), (0, 8)]), "6 tensors padded"),
        (str, lambda x: np.pad(nhwc(x), [(0, 0)] * 3 + [(0, 24)], constant_values=np.nan), "(NHWC) and padded"),
        (str, lambda x: np.pad(nhwc(x).reshape(3, 1, 64, 8), [(0, 0)] * 3 + [(0, 24)]), "one row a pixel"),
    ],
)
def test_other_names_and_layouts_give_the_same_figures(tmp_path, rename, rearrange, words):
    taps = free_run()
    report = traced(saved(tmp_path / "odd", {rename(name): rearrange(values) for name, values in taps.items()}))
    assert drifts(report) == drifts(traced(saved(tmp_path / "plain", taps)))
    assert causes(report) == []
    assert words in " ".join(report.notes)


def test_an_archive_and_folders_by_sample_are_dumps_too(tmp_path):
    taps = free_run()
    np.savez(tmp_path / "dump.npz", **taps)
    saved(tmp_path / "dump", {f"sample_{n}/{name}": x[n] for name, x in taps.items() for n in range(3)})
    assert drifts(traced(tmp_path / "dump.npz")) == drifts(traced(tmp_path / "dump"))


def test_samples_past_the_last_folder_do_not_water_the_error_down(tmp_path):
    saved(tmp_path, {f"0000/{name}": x[0] for name, x in free_run("1.0").items()})
    assert traced(tmp_path).outputs == traced(tmp_path, samples=1).outputs


def test_what_a_dump_lacks_or_has_besides_is_said(tmp_path):
    taps = {name: values[:2] for name, values in free_run().items() if name != "1.1"} | {"debug": X}
    notes = " ".join(traced(saved(tmp_path, taps)).notes)
    assert all(words in notes for words in ("'debug'", "1.1, since the dump has no file"))


@pytest.mark.parametrize(
    ("taps", "options", "words"),
    [
        ({"0.0": X}, {"dump_mode": None}, "--dump-mode teacher-forced"),
        ({"0.0": X}, {"dump_mode": "forced"}, "no dump mode 'forced'"),
        ({f"sample_{at + 1}/0.0": X[at] for at in range(3)}, {}, "start at 1"),
        ({}, {}, "holds no .npy files"),
        ({"conv": X}, {}, "'conv', is named after a unit, such as '0.0'"),
        ({"0.0": np.zeros((3, 8, 8, 8), np.uint16)}, {}, "not codes or bits"),
        ({"0.0": np.array([{}], object)}, {}, "pickled"),
    ],
)
def test_a_dump_that_cannot_be_used_names_the_cause(tmp_path, taps, options, words):
    with pytest.raises(InputError, match=words):
        traced(saved(tmp_path, taps), **options)


def test_a_capture_holds_each_units_inputs_before_it_overwrites_them(tmp_path):
    module, x = seeded(Awkward), normal(2, 8)
    folder = tracer.capture(module, x, tmp_path / "taps")
    manifest = json.loads((folder / "manifest.json").read_text())
    units = {unit["name"]: unit for unit in manifest["units"]}
    before = np.load(folder / "0001" / units["relu"]["inputs"]["0"])
    np.testing.assert_allclose(before, module.first(torch.tensor(x[1:])).detach())
    np.testing.assert_array_equal(np.load(folder / "0001" / "golden" / "relu.npy"), np.maximum(before, 0))
    assert units["shared"]["weights"] == units["shared#2"]["weights"]
    with pytest.raises(InputError, match="no empty folder"):
        tracer.capture(module, x, folder)


def test_without_the_model_a_ranking_is_not_said_to_be_by_impact(tmp_path):
    folder, dump = tracer.capture(net(), X, tmp_path / "taps"), saved(tmp_path / "dump", free_run())
    stored = tracer.trace(folder, target=dump, dump_mode="free-running")
    assert all("units by error" in text for text in (str(stored), stored.to_markdown()))
    assert "units by impact" in str(traced(dump))


def test_stored_taps_stand_in_for_the_model(tmp_path):
    folder, dump = tracer.capture(net(), X, tmp_path / "taps"), saved(tmp_path / "dump", free_run())
    report, live = tracer.trace(folder, target=dump, dump_mode="free-running"), traced(dump)
    assert drifts(report) == drifts(live)
    assert [(one.rel_l2, one.pcc) for one in report.outputs] == [(one.rel_l2, one.pcc) for one in live.outputs]
    assert {unit.impact_missing for unit in report.units} == {"not_measured"}
    for text, words in (("{", "not the manifest"), ('{"schema": 2, "kind": "capture"}', "Upgrade")):
        (folder / "manifest.json").write_text(text)
        with pytest.raises(InputError, match=words):
            tracer.trace(folder, target=dump, dump_mode="free-running")


@given(st.lists(st.text(max_size=6), max_size=8))
def test_every_name_gets_a_plain_file_of_its_own(names):
    stems = file_stems(names)
    assert len({stem.casefold() for stem in stems.values()}) == len(set(names))
    assert all(stem.isascii() and "/" not in stem and stem[0] != "." for stem in stems.values())


@given(st.lists(st.integers(2, 4), min_size=2, max_size=4), st.integers(0, 3), st.booleans())
def test_a_layout_is_undone(sizes, padding, channels_last):
    golden = normal(1, *sizes)
    got = np.pad(nhwc(golden) if channels_last else golden, [(0, 0)] * len(sizes) + [(0, padding)])
    np.testing.assert_array_equal(in_layout(got, golden.shape, choose_layout(fitting_layouts(got, golden))), golden)
