"""Prepare functions for ONNX models. Each imports only its own system, so that peak memory is measured separately."""

import os
import sys
from functools import partial


def prepare_texpr(model, feeds):
    import texpr.onnx

    call = partial(texpr.onnx.compile(model.path), **feeds)
    call()  # the first call compiles the model
    return call


def prepare_onnx_runtime(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.process_cpu_count()
    return partial(onnxruntime.InferenceSession(model.path, options, ["CPUExecutionProvider"]).run, None, feeds)


def prepare_openvino(model, feeds):
    sys.modules["openvino_telemetry"] = None  # disables OpenVINO's telemetry on import
    import openvino as ov

    core = ov.Core()
    graph = core.read_model(model.path)
    graph.reshape({name: array.shape for name, array in feeds.items()})  # use static input shapes, as texpr does
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()
