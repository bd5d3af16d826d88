"""Weights in the model's file and beside it, against what the onnx package reads."""

import os
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tracer
from tests.support.onnx_models import Net, dynamic, half, mlp, run, scrambled, static
from tracer.backends.onnx.graph.reading import read_apart
from tracer.backends.onnx.opening.file import open_onnx

WIDE = 272  # weights of over 64 KiB, also in 8 bits


@pytest.mark.parametrize("lower", [lambda model, data: model, static, lambda model, data: half(model)])
def test_large_weights_are_read_apart_and_nothing_is_lost(tmp_path, lower):
    model = lower(*mlp(width=WIDE, samples=2))
    onnx.save(model, tmp_path / "model.onnx")
    assert len(read_apart(tmp_path / "model.onnx", "model")[1]) == 3
    for source in (model, tmp_path / "model.onnx"):
        weights = open_onnx(source, "model").editable().graph.initializers
        assert list(weights) == [tensor.name for tensor in model.graph.initializer]
        for tensor in model.graph.initializer:
            read = weights[tensor.name].const_value.numpy()
            np.testing.assert_array_equal(read, numpy_helper.to_array(tensor), strict=True)
    assert onnx.load_from_string(open_onnx(model, "model").runnable).graph.initializer == model.graph.initializer


def test_a_large_file_that_is_cut_off_anywhere(tmp_path):
    content = mlp(width=WIDE)[0].SerializeToString()
    for size in np.random.default_rng(0).integers(1, len(content) - 8, 20):
        (tmp_path / "cut.onnx").write_bytes(content[:size])
        with pytest.raises(tracer.InputError, match="cut off"):
            open_onnx(tmp_path / "cut.onnx", "model")


def test_a_file_without_node_names_gives_what_its_proto_gives(tmp_path):
    model, data = mlp(width=WIDE, samples=2)
    target = scrambled(dynamic(model))
    onnx.save(model, tmp_path / "float.onnx")
    onnx.save(target, tmp_path / "target.onnx")
    from_files = tracer.trace(tmp_path / "float.onnx", data, target=tmp_path / "target.onnx")
    from_memory = tracer.trace(model, data, target=target)
    assert (from_files.units, from_files.outputs) == (from_memory.units, from_memory.outputs)


def saved_apart(model, path):
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


@pytest.mark.parametrize("dtype", [np.float32, np.int64, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_external_weights_of_any_type(tmp_path, dtype):
    net = Net()
    net.constant(np.ones(3, np.uint8))  # what follows is not aligned
    values = np.arange(-7, 8).reshape(3, 5).astype(dtype)
    model = net.model(net.op("Gather", values, net.input("rows", np.arange(2))))
    read = open_onnx(saved_apart(model, tmp_path / "model.onnx"), "model").graph.constants["w1"]
    np.testing.assert_array_equal(read, values, strict=True)


def download_cache(model, folder):
    """A folder of links to the model and its weights, which lie in another folder under other names."""
    blobs, snapshot = folder / "blobs", folder / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    saved_apart(model, blobs / "a")
    (snapshot / "weights").symlink_to((blobs / "weights").rename(blobs / "b"))
    (snapshot / "linked.onnx").symlink_to(blobs / "a")
    return snapshot / "linked.onnx"


@pytest.mark.parametrize("recipe", ["bf16", "int8:weights=uint8", "int4-weights"])
def test_the_links_of_a_download_cache_are_followed_and_others_are_not(tmp_path, recipe):
    model, data = mlp(width=64)
    expected = tracer.trace(model, data, recipe=recipe).outputs[0].rel_l2
    linked = download_cache(model, tmp_path)
    assert tracer.trace(linked, data, recipe=recipe).outputs[0].rel_l2 == pytest.approx(expected, rel=0.01)
    linked.with_name("copied.onnx").write_bytes(linked.read_bytes())
    with pytest.raises(tracer.InputError, match="leads outside"):
        tracer.trace(linked.with_name("copied.onnx"), data, recipe=recipe)


@pytest.mark.parametrize("disguise", [lambda target: target, scrambled])
def test_a_target_in_a_download_cache_is_traced_and_edited(tmp_path, disguise):
    model, data = mlp(width=64)
    target = disguise(dynamic(model))
    expected = tracer.trace(model, data, target=target).outputs
    linked = download_cache(target, tmp_path)
    assert tracer.trace(model, data, target=linked).outputs == expected
    goal = f"rel_l2<={expected[0].rel_l2 / 2:.6f}"
    assert tracer.plan(model, data, target=linked, goal=goal, output=tmp_path / "fixed.onnx").met


def test_opening_reads_no_large_weight_and_the_views_share_them(tmp_path):
    onnx.save(mlp(width=WIDE)[0], tmp_path / "model.onnx")
    tracemalloc.start()
    file = open_onnx(tmp_path / "model.onnx", "model")
    assert (file.runnable, file.ops["MatMul"], file.has_half) == (tmp_path / "model.onnx", 4, False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    name, largest = max(file.graph.constants.items(), key=lambda item: item[1].size)
    assert peak < largest.nbytes
    assert np.shares_memory(file.editable().graph.initializers[name].const_value.numpy(), largest)


def test_a_file_that_is_written_again_before_its_weights_are_read(tmp_path):
    onnx.save(mlp(width=WIDE)[0], tmp_path / "model.onnx")
    file = open_onnx(tmp_path / "model.onnx", "model")
    onnx.save(mlp(width=WIDE + 1)[0], tmp_path / "model.onnx")
    with pytest.raises(tracer.InputError, match="written again"):
        _ = file.graph


@pytest.mark.parametrize("indices", [[1, 14], [[0, 1], [3, 2]]])
def test_a_sparse_weight_is_made_dense(indices):
    net = Net()
    model = net.model(net.op("MatMul", net.input("x", np.eye(4)), np.zeros((4, 4))))
    values = numpy_helper.from_array(np.float32([2, 3]), model.graph.initializer.pop().name)
    model.graph.sparse_initializer.add(values=values, indices=numpy_helper.from_array(np.int64(indices)), dims=[4, 4])
    np.testing.assert_array_equal(open_onnx(model, "model").graph.constants[values.name], run(model, net.data)[0])
    model.graph.sparse_initializer[0].dims[:] = [2, 2]
    with pytest.raises(tracer.InputError, match="sparse weight"):
        open_onnx(model, "model")


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_more_external_weights_than_a_process_may_open_files(tmp_path):
    net = Net()
    x = net.input("x", net.normal(2, 4))
    for _ in range(200):
        x = net.op("Add", x, net.normal(4))
    program = (
        "import resource, sys; from tracer.backends.onnx.opening.file import open_onnx;"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)); print(len(open_onnx(sys.argv[1], '').graph.constants))"
    )
    command = [sys.executable, "-c", program, saved_apart(net.model(x), tmp_path / "model.onnx")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "200\n"
