"""Workload implementations for ONNX Runtime and OpenVINO, which run the same ONNX model."""

import os
import sys
from functools import partial

import numpy as np
from onnx import helper, numpy_helper, shape_inference


class _GraphBuilder:
    def __init__(self):
        self.nodes, self.constants = [], []

    def __call__(self, op, *inputs, outputs=1, **attributes):
        output_names = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
        inputs = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        self.nodes.append(helper.make_node(op, inputs, output_names, **attributes))
        return output_names if outputs > 1 else output_names[0]

    def add_constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name


def _add_workload_nodes(add_node, workload, arrays):
    options, spatial_rank, (x, y, z) = workload.options, arrays[0].ndim - 2, "xyz"

    def add_row_sum(values):
        return add_node("ReduceSum", values, [-1], keepdims=0)

    def add_square(values):
        return add_node("Mul", values, values)

    match workload.kind:
        case "max_pool" | "avg_pool":
            x = add_node("Transpose", x, perm=[0, 3, 1, 2]) if "channels_last" in options else x
            window_attributes = {
                "kernel_shape": [options["k"]] * spatial_rank,
                "strides": [options["s"]] * spatial_rank,
                "pads": [options["p"]] * 2 * spatial_rank,
            }
            pool_output = add_node("MaxPool" if workload.kind == "max_pool" else "AveragePool", x, **window_attributes)
            return add_node("Transpose", pool_output, perm=[0, 2, 3, 1]) if "channels_last" in options else pool_output
        case "global_avg_pool":
            return add_node("GlobalAveragePool", x)
        case "argmax":
            return add_node("ArgMax", x, axis=options["axis"], keepdims=0)
        case "topk":
            return add_node("TopK", x, [options["k"]], outputs=2)
        case "sort" | "argsort":
            return add_node("TopK", x, [arrays[0].shape[-1]], largest=0, outputs=2)[workload.kind == "argsort"]
        case "softmax":
            return add_node("Softmax", x, axis=options["axis"])
        case "layer_norm":
            return add_node("LayerNormalization", x, y, z)
        case "rms_norm_of_sum":
            residual_sum = add_node("Add", x, y)
            root_mean_square = add_node(
                "Sqrt", add_node("Add", add_node("ReduceMean", add_square(residual_sum), [-1]), np.float32(1e-5))
            )
            return add_node("Mul", add_node("Div", residual_sum, root_mean_square), z)
        case "logsumexp":
            return add_node("ReduceLogSumExp", x, [options["axis"]], keepdims=0)
        case "variance":
            return add_node(
                "ReduceMean",
                add_square(add_node("Sub", x, add_node("ReduceMean", x, [options["axis"]]))),
                [options["axis"]],
                keepdims=0,
            )
        case "cosine":
            return add_node(
                "Div",
                add_row_sum(add_node("Mul", x, y)),
                add_node("Sqrt", add_node("Mul", add_row_sum(add_square(x)), add_row_sum(add_square(y)))),
            )
        case "nearest":
            return add_node(
                "ArgMin",
                add_row_sum(add_square(add_node("Sub", add_node("Unsqueeze", x, [1]), y))),
                axis=-1,
                keepdims=0,
            )
        case "matmul":
            return add_node("MatMul", x, y)
        case "conv":
            return add_node(
                "Conv", x, arrays[1], strides=[options["s"]] * 2, pads=[options["p"]] * 4, group=options["group"]
            )


def _create_model(workload, arrays):
    graph_builder, feeds = _GraphBuilder(), dict(zip("x" if workload.kind == "conv" else "xyz", arrays))
    output_names = _add_workload_nodes(graph_builder, workload, arrays)
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feeds.items()
    ]
    outputs = [
        helper.make_empty_tensor_value_info(name)
        for name in (output_names if isinstance(output_names, list) else [output_names])
    ]
    model = helper.make_model(
        helper.make_graph(graph_builder.nodes, workload.kind, inputs, outputs, graph_builder.constants),
        opset_imports=[helper.make_opsetid("", 18)],
        ir_version=9,
    )
    return shape_inference.infer_shapes(model).SerializeToString(), feeds


def prepare_onnx_runtime(workload, arrays):
    import onnxruntime

    model, feeds = _create_model(workload, arrays)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.process_cpu_count()
    return partial(onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run, None, feeds)


def prepare_openvino(workload, arrays):
    sys.modules["openvino_telemetry"] = None  # disables OpenVINO's telemetry on import
    import openvino as ov

    model, feeds = _create_model(workload, arrays)
    core = ov.Core()
    # By default, OpenVINO computes in bfloat16 if the CPU supports it.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()
