import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tracer
from tests.support.onnx_models import Net, convnet, dynamic, mlp, node_named, static
from tracer.backends.onnx.graph.limits import MAX_NESTING


def refusal(model, data, target):
    with pytest.raises(tracer.InputError) as caught:
        tracer.trace(model, data, target=target)
    return str(caught.value)


@pytest.mark.parametrize("share", [0.02, 0.5, 0.99])
def test_a_file_that_is_cut_off(tmp_path, share):
    model, data = mlp()
    content = dynamic(model).SerializeToString()
    (tmp_path / "cut.onnx").write_bytes(content[: int(len(content) * share)])
    assert "cut off" in refusal(model, data, tmp_path / "cut.onnx")


def test_a_git_lfs_pointer(tmp_path):
    (tmp_path / "model.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n")
    assert "git lfs pull" in refusal(tmp_path / "model.onnx", mlp()[1], mlp()[0])


@pytest.mark.parametrize("other", [lambda: mlp(seed=1)[0], lambda: convnet()[0], lambda: mlp(width=16)[0]])
def test_a_target_from_another_model(other):
    model, data = mlp()
    assert "Pass the FP32 model that this target was made from" in refusal(model, data, dynamic(other()))


def test_model_and_target_swapped():
    model, data = mlp()
    assert "Swap them" in refusal(static(model, data), data, model)


@pytest.mark.parametrize("op", ["NoSuchOp", "Not"])
def test_a_target_that_does_not_load_names_the_node(op):
    model, data = mlp()
    target = dynamic(model)
    node_named(target, "tanh1").op_type = op
    message = refusal(model, data, target)
    assert "does not load" in message
    assert "tanh1" in message


def test_a_tensor_that_nothing_writes():
    model, data = mlp()
    node_named(model, "dense1").input[0] = "nowhere"
    assert "'dense1' reads 'nowhere'" in refusal(model, data, mlp()[0])


def test_a_tensor_that_is_written_twice():
    model, data = mlp()
    model.graph.node.append(helper.make_node("Neg", ["x"], ["tanh0_out"]))
    assert "'tanh0_out' is written twice" in refusal(model, data, mlp()[0])


def test_data_that_the_model_cannot_take():
    net = Net()
    model = net.model(net.op("Gather", net.normal(10, 4), net.input("ids", np.arange(12)), name="embed"))
    assert "'embed'" in refusal(model, net.data, model)


@pytest.mark.parametrize("location", ["../secret.bin", "missing.bin"])
def test_external_weights_must_lie_in_the_models_folder(tmp_path, location):
    model, data = mlp()
    (tmp_path / "inner").mkdir()
    (tmp_path / "secret.bin").write_bytes(bytes(4096))
    tensor = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    (tmp_path / "inner" / "model.onnx").write_bytes(model.SerializeToString())
    assert "own folder" in refusal(tmp_path / "inner" / "model.onnx", data, mlp()[0])


def test_a_weight_that_claims_to_be_huge():
    model, data = mlp()
    model.graph.initializer[0].dims[:] = [2**20, 2**20]
    assert "cannot be read" in refusal(model, data, mlp()[0])


def test_a_constant_that_would_fill_the_memory():
    net = Net()
    huge = net.op("ConstantOfShape", [2**20, 2**20], name="huge")
    model = net.model(net.op("Add", net.input("x", net.normal(2, 1)), net.op("ReduceSum", huge)))
    assert "'huge'" in refusal(model, net.data, model)


@pytest.mark.parametrize("op", ["If", "Scan"])
def test_graphs_nested_past_the_limit(op):
    net = Net()
    x = net.input("x", net.normal(2, 4))
    yes = net.constant(np.array(True))

    def nest(depth):
        if not depth:
            return net.op("Neg", x)
        if op == "Scan":
            row = helper.make_tensor_value_info(f"row{depth}", TensorProto.FLOAT, None)
            return net.op("Scan", x, body=net.subgraph(lambda: [nest(depth - 1)], [row]), num_scan_inputs=1)
        return net.op(
            "If", yes, then_branch=net.subgraph(lambda: [nest(depth - 1)]), else_branch=net.subgraph(lambda: [nest(0)])
        )

    model = net.model(nest(MAX_NESTING + 1))
    assert f"more than {MAX_NESTING} deep" in refusal(model, net.data, model)
