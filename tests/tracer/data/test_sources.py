"""Every form of data gives the same batches, and a bad file gives one error."""

import base64
import io
import json
import pickle
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import tracer.backends.tensor_files  # noqa: F401  (it brings the readers of .pt and .pb files)
from tracer.core.errors import InputError
from tracer.core.protocols import InputSpec
from tracer.data import load_data, readers, sources

SPECS = [InputSpec("x", np.dtype("f4"), (None, None)), InputSpec("gain", np.dtype("f4"), ())]
X = np.arange(24, dtype=np.float32).reshape(12, 2)
ARRAYS = {"x": X, "gain": np.array(0.5, np.float32)}
FEEDS = [{**ARRAYS, "x": row[None]} for row in X]


def assert_holds_x(data, count=None):
    feeds = [data.load(group).feed for group in data.split(range(len(data)), 5)]
    np.testing.assert_array_equal(
        np.concatenate([feed["x"] for feed in feeds]),
        X[[data.position(at) for at in range(count or len(X))]],
        strict=True,
    )
    assert all(feed["gain"].tolist() == 0.5 for feed in feeds if "gain" in feed)


def tensors(arrays, dtype=torch.float32):
    return {name: torch.tensor(array, dtype=dtype) for name, array in arrays.items()}


def save_polygraphy(path):
    def encode(array):
        np.save(stream := io.BytesIO(), array)
        return {"array": base64.b64encode(stream.getvalue()).decode(), "polygraphy_class": "ndarray"}

    path.write_text(json.dumps(FEEDS, default=encode))


def save_feeds(folder):
    folder.mkdir()
    (folder / ".DS_Store").write_text("x")
    for index, feed in enumerate(FEEDS):
        np.savez(folder / f"feed{index}.npz", **feed)  # feed10 must come after feed9


def save_tensor_sets(folder):
    for index, feed in enumerate(FEEDS):
        (tensor_set := folder / f"test_data_set_{index}").mkdir(parents=True)
        for place, array in enumerate(feed.values()):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), tensor_set / f"input_{place}.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(X), tensor_set / "output_0.pb")


def save_one_file_an_input(folder):
    folder.mkdir()
    for name, array in {**ARRAYS, "labels": np.arange(12)}.items():
        np.save(folder / f"{name}.npy", array)


SAVERS = {
    "stored.npz": lambda path: np.savez(path, **ARRAYS),
    "compressed.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "fortran.npz": lambda path: np.savez(path, x=np.asfortranarray(X, ">f8"), gain=0.5),
    "unnamed.npz": lambda path: np.savez(path, *ARRAYS.values()),
    "plain.safetensors": lambda path: safetensors.numpy.save_file(ARRAYS, path, {"made": "here"}),
    "bf16.safetensors": lambda path: safetensors.torch.save_file(tensors(ARRAYS, torch.bfloat16), path),
    "dict.pt": lambda path: torch.save(tensors(ARRAYS, torch.bfloat16), path),
    "list.pt": lambda path: torch.save([tensors(feed) for feed in FEEDS], path),
    "polygraphy.json": save_polygraphy,
    "lists.json": lambda path: path.write_text(json.dumps(ARRAYS, default=np.ndarray.tolist)),
    "feeds": save_feeds,
    "tensor_sets": save_tensor_sets,
    "by_input": save_one_file_an_input,
}
FILES = [name for name in SAVERS if "." in name]


@pytest.mark.parametrize("name", SAVERS)
def test_every_saved_form_gives_the_same_samples(tmp_path, name):
    SAVERS[name](tmp_path / name)
    data = load_data(tmp_path / name, SPECS)
    assert (data.paths, data.notes, data.total) == ((tmp_path / name,), (), 12)
    assert_holds_x(pickle.loads(pickle.dumps(data)))
    assert_holds_x(load_data(tmp_path / name, SPECS, samples=3), 3)


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_loads_or_gives_an_input_error(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path)
    content = path.read_bytes()
    for length in np.linspace(1, len(content) - 30, 12, dtype=int):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"cut off|damaged"):
            load_data(path, SPECS)

    @given(st.integers(0, len(content) - 1), st.integers(0, 255))
    def change_one_byte(place, value):
        path.unlink()
        path.write_bytes(content[:place] + bytes([value]) + content[place + 1 :])
        try:
            assert len(load_data(path, SPECS)) > 0
        except InputError as error:
            assert name in str(error)

    if path.suffix != ".pt":
        change_one_byte()


def test_a_changed_value_in_a_stored_archive_is_noticed(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=np.zeros((5000, 2), np.float32))
    content = bytearray(path.read_bytes())
    content[20000] = 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        load_data(path, SPECS[:1])


def test_a_header_that_claims_a_huge_array_is_refused_unread(tmp_path):
    with (tmp_path / "x.npy").open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 2)})
    with pytest.raises(InputError, match="needs 8,000,000,000,000 bytes, and it has 0"):
        load_data(tmp_path / "x.npy", SPECS[:1])


def test_a_compressed_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_UNPACKED_BYTES", 100)
    np.savez_compressed(tmp_path / "x.npz", x=X)
    with pytest.raises(InputError, match="over the limit"):
        load_data(tmp_path / "x.npz", SPECS[:1])


@pytest.mark.parametrize(
    ("name", "save"),
    [("x.npy", np.save), ("x.npz", np.savez), ("x.pt", lambda path, value: torch.save(value, path))],
)
def test_pickled_objects_are_never_loaded(tmp_path, name, save):
    save(tmp_path / name, np.array([{"x": 1}], dtype=object))
    with pytest.raises(InputError, match="never loaded"):
        load_data(tmp_path / name, [])


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_a_large_file_is_not_held_in_memory(tmp_path, save):
    with (path := tmp_path / "x.npy").open("wb") as stream:
        save(stream, np.ones((64, 1 << 18), np.float32))
    tracemalloc.start()
    try:
        data = load_data(path, SPECS[:1])
        assert data.load((63,)).feed["x"].sum() == 1 << 18
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_feeds_of_different_shapes_are_one_sample_each_and_strays_are_named(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((3, 4)))
    np.save(tmp_path / "b.npy", np.zeros(7))
    (tmp_path / "notes.txt").write_text("x")
    data = load_data(tmp_path, SPECS[:1])
    assert [data.load(group).feed["x"].shape for group in data.split([0, 1], 8)] == [(3, 4), (1, 7)]
    assert data.notes[0].endswith("were skipped: *.txt.")


def test_labels_in_a_folder_are_not_taken_for_a_feed(tmp_path):
    np.save(tmp_path / "0.npy", np.zeros(7))
    np.save(tmp_path / "labels.npy", np.zeros(1))
    assert len(load_data(tmp_path, SPECS[:1])) == 1


class Reader:
    def __init__(self):
        self.feeds = iter(())  # as the quantizer leaves it

    def rewind(self):
        self.feeds = iter(FEEDS)

    def get_next(self):
        return next(self.feeds, None)


def reusing_its_buffer():
    buffer = np.empty((1, 2), np.float32)
    for row in X:
        buffer[0] = row
        yield buffer, 0.5


@pytest.mark.parametrize(
    "make",
    [
        lambda: ARRAYS,
        lambda: {name: tensor.requires_grad_() for name, tensor in tensors(ARRAYS).items()},
        lambda: (X, 0.5),
        lambda: FEEDS,
        lambda: [(feed, 1) for feed in FEEDS],
        reusing_its_buffer,
        Reader,
    ],
)
def test_every_live_form_gives_the_same_samples(make):
    assert_holds_x(load_data(make(), SPECS))


def test_a_loaders_rows_are_its_samples_and_its_labels_are_left_out():
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.arange(12))
    loader = torch.utils.data.DataLoader(rows, batch_size=5)
    assert len(load_data(loader, SPECS[:1])) == 12
    assert_holds_x(load_data(loader, SPECS[:1], samples=7), 7)
    assert_holds_x(load_data(rows, SPECS[:1]))


def test_an_endless_stream_needs_a_number_of_samples(monkeypatch):
    monkeypatch.setattr(sources, "MAX_STREAMED_FEEDS", 50)
    endless = (FEEDS[0] for _ in iter(int, 1))
    assert len(load_data(endless, SPECS, samples=3)) == 3
    with pytest.raises(InputError, match="limit of 50 feeds"):
        load_data(endless, SPECS)


def test_a_function_yields_the_feeds_and_its_failure_names_the_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "feeds.py").write_text(
        "def good():\n  for i in range(12): yield {'x': [[2 * i, 2 * i + 1]], 'gain': 0.5}\ndef bad(): yield 1 / 0"
    )
    assert_holds_x(load_data(f"{tmp_path}/feeds.py:good", SPECS))
    with pytest.raises(InputError, match="ZeroDivisionError at line 3"):
        load_data(f"{tmp_path}/feeds.py:bad", SPECS)


@pytest.mark.parametrize("source", [ARRAYS, FEEDS], ids=["arrays", "feeds"])
def test_a_model_that_writes_to_its_inputs_leaves_the_data_alone(source):
    data = load_data(source, SPECS)
    for array in data.load((0,)).feed.values():
        array += 1
    assert_holds_x(data)


def test_a_dataset_is_spread_over_unless_it_can_only_be_iterated():
    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return len(X)

        def __iter__(self):
            return iter(X[:, None])

    indexed, streamed = (load_data(one, SPECS[:1], samples=3) for one in (list(X[:, None]), Stream()))
    assert_holds_x(indexed, 3)
    assert_holds_x(streamed, 3)
    assert (indexed.taken[-1] >= 8, streamed.taken) == (True, None) and "stream" in streamed.notes[-1]
