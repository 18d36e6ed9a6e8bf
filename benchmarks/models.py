"""Compare run time, compile time, peak memory and results of ONNX models with ONNX Runtime and OpenVINO."""

import argparse
import math
import os
import re
import statistics
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.runner import Worker
from benchmarks.systems import MODEL_SYSTEMS
from benchmarks.workloads import ModelWorkload

STANDARD_MODELS = ["squeezenet", "shufflenet", "inception_v1", "resnet50", "minilm"]
OPTIONAL_MODELS = ["bvlc_alexnet", "densenet121", "inception_v2", "vgg19", "zfnet512"]
TOKEN_COUNT, ROUND_COUNT, TOLERANCE = 128, 3, 1e-4


def load_minilm(rng):
    from huggingface_hub import hf_hub_download

    token_ids = rng.integers(1000, 30_000, (1, TOKEN_COUNT))
    feeds = {
        "input_ids": token_ids,
        "attention_mask": np.ones_like(token_ids),
        "token_type_ids": np.zeros_like(token_ids),
    }
    return ModelWorkload(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds)


def create_random_weights(rng, shape):
    """Return random weights of `shape`.

    Matrices are scaled to preserve the variance of activations. Vectors are positive, since some are variances.
    """
    if len(shape) == 1:
        return rng.uniform(0.3, 0.7, shape).astype("float32")
    return rng.standard_normal(shape, "float32") * np.float32(math.sqrt(1 / math.prod(shape[1:])))


def create_light_model(name, rng, output_directory):
    """Save the onnx package's light model `name` in `output_directory`, with random weights.

    The original model fills each weight tensor with one value, so all class scores are equal and mask errors.
    """
    import onnx

    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph = model.graph
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    (image_input,) = (value for value in graph.input if value.name not in weights)
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    for fill_node in (node for node in graph.node if node.op_type == "ConstantOfShape"):
        weights[fill_node.output[0]] = create_random_weights(rng, weights[fill_node.input[0]].tolist())
    used_names = {name for node in nodes for name in node.input}
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items() if name in used_names]
    graph = onnx.helper.make_graph(nodes, name, [image_input], graph.output, initializers)
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=7), output_directory / "model.onnx"
    )
    shape = [dim.dim_value for dim in image_input.type.tensor_type.shape.dim]
    return ModelWorkload(
        str(output_directory / "model.onnx"), {image_input.name: rng.standard_normal(shape, "float32")}
    )


def read_peak_megabytes(worker):
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{worker.process.pid}/status").read_text())[1]) / 1024


@dataclass(frozen=True)
class ModelMeasurement:
    milliseconds: float
    compile_seconds: float
    megabytes: float
    error: float  # the maximum absolute difference from ONNX Runtime, divided by min(maximum magnitude, 1)


def compute_max_error(results, expected):
    pairs = zip(results, expected, strict=True)
    return max(np.abs(a - b).max() / min(np.abs(b).max(), 1) if a.shape == b.shape else math.inf for a, b in pairs)


def measure_model(model):
    """Return a measurement of `model` for each system, in a new process since peak memory never decreases."""
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(name, MODEL_SYSTEMS))) for name in MODEL_SYSTEMS}
        responses = {name: worker.send_request(model) for name, worker in workers.items()}
        times_by_round = [
            {name: worker.send_request(None) for name, worker in workers.items()} for _ in range(ROUND_COUNT)
        ]
        best_milliseconds = {name: min(times[name] for times in times_by_round) / 1e3 for name in workers}
        return {
            name: ModelMeasurement(
                best_milliseconds[name],
                compile_seconds,
                read_peak_megabytes(workers[name]),
                compute_max_error(results, responses["ONNX Runtime"][0]),
            )
            for name, (results, compile_seconds) in responses.items()
        }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=STANDARD_MODELS, help=f"any of {', '.join(STANDARD_MODELS + OPTIONAL_MODELS)}"
    )
    model_names = parser.parse_args().models
    if unknown_names := [name for name in model_names if name not in STANDARD_MODELS + OPTIONAL_MODELS]:
        parser.error(f"unknown model {unknown_names[0]}")
    print("| Model | System | ms | Import and compile s | Peak MB | Error |\n" + "|---" * 6 + "|")
    ratios, mismatches = [], []
    for name in model_names:
        with tempfile.TemporaryDirectory() as temporary_directory:
            rng = np.random.default_rng(0)
            os.environ.update(
                TEXPR_CACHE_DIR=temporary_directory, TEXPR_CACHE_BYTES=str(2**30)
            )  # use an empty disk cache
            measurements = measure_model(
                load_minilm(rng) if name == "minilm" else create_light_model(name, rng, Path(temporary_directory))
            )
        for system, measurement in measurements.items():
            columns = (
                f"{measurement.milliseconds:.2f} | {measurement.compile_seconds:.1f} |"
                f" {measurement.megabytes:.0f} | {measurement.error:.1e}"
            )
            print(f"| {name} | {system} | {columns} |", flush=True)
            mismatches += [] if measurement.error <= TOLERANCE else [f"{system} on {name}"]
        fastest_peer_milliseconds = min(
            measurement.milliseconds for system, measurement in measurements.items() if not system.startswith("texpr")
        )
        ratios.append(fastest_peer_milliseconds / measurements["texpr"].milliseconds)
    geometric_mean_ratio = statistics.geometric_mean(ratios)
    print(
        f"\nThe faster peer's time divided by texpr's: geometric mean"
        f" {geometric_mean_ratio:.2f}, worst {min(ratios):.2f}"
    )
    if mismatches:
        sys.exit(f"Results differ from ONNX Runtime's by over {TOLERANCE}: {', '.join(mismatches)}")


if __name__ == "__main__":
    main()
