"""The node of the target that does a rounding, with the advice that fits that very node."""

from tracer.backends.onnx.graph import ops
from tracer.backends.onnx.graph.graph import Graph, Node
from tracer.core.protocols import Origin


def cast_origin(graph: Graph, cast: Node) -> Origin:
    output = cast.outputs[0]
    if graph.dtypes[output].itemsize == 1:
        if cast.attribute("saturate", 1):
            return Origin(f"the Cast {cast.name!r}")
        remedy = (
            f"Set saturate=1 on {cast.name!r}, so that large values stop at the format's largest. "
            "To keep their size, scale the tensor first (QuantizeLinear) or give it 16 bits."
        )
        return Origin(f"the Cast {cast.name!r}, which has saturate=0", {"overflow": remedy})
    readers = graph.readers(output)
    if readers and all(node.op == "Cast" and graph.dtypes[node.outputs[0]] == ops.FLOAT32 for node in readers):
        remedy = (
            f"Remove the Cast {cast.name!r} and the Cast back after it, {readers[0].name!r}: the nodes on both sides "
            "are in FP32 already. The fp16 converter leaves such a pair between two nodes of its block list."
        )
        return Origin(f"the Cast {cast.name!r}", {"": remedy})
    return Origin(f"the Cast {cast.name!r}")


def quantize_origin(node: Node) -> Origin | None:
    if node.attribute("saturate", 1):
        return None
    remedy = f"Set saturate=1 on {node.name!r}, or calibrate again on data like this."
    return Origin(f"the QuantizeLinear {node.name!r}, which has saturate=0", {"overflow": remedy, "clipping": remedy})


def clip_origin(node: Node) -> Origin:
    return Origin(f"the {node.op} {node.name!r} on the integer codes")


def block_matmul_origin(node: Node) -> Origin:
    remedy = f"Set accuracy_level=0 on {node.name!r}. Its input then stays in float, and the model keeps its size."
    return Origin(f"the MatMulNBits {node.name!r}, which has accuracy_level=4", {"": remedy})
