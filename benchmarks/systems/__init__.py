"""The benchmarked systems, each as the module and name of its prepare function.

A prepare function takes a workload and its arrays, and returns the callable to time, or None if the system does not
support the operator.
"""

PROGRAM_ONLY_SYSTEMS = ("SciPy", "OpenCV", "Bottleneck", "pandas")
"""The systems that only `benchmarks.programs` has implementations for."""
SYSTEMS = {
    "texpr": ("systems.definitions", "prepare_texpr"),
    "stream": ("systems.definitions", "prepare_stream"),
    "NumPy": ("systems.arrays", "prepare_numpy"),
    "PyTorch": ("systems.pytorch", "prepare_eager"),
    "torch.compile": ("systems.pytorch", "prepare_compiled"),
    "ONNX Runtime": ("systems.graphs", "prepare_onnx_runtime"),
    "OpenVINO": ("systems.graphs", "prepare_openvino"),
    "XLA": ("systems.arrays", "prepare_xla"),
    "Halide": ("systems.pipelines", "prepare_halide"),
    **dict.fromkeys(PROGRAM_ONLY_SYSTEMS, ("", "")),
}
PEERS = [name for name in SYSTEMS if name not in ("texpr", "stream")]
MODEL_SYSTEMS = {
    "texpr": ("systems.models", "prepare_texpr"),
    "texpr, cached": ("systems.models", "prepare_texpr"),  # runs second, so it hits the disk cache
    "ONNX Runtime": ("systems.models", "prepare_onnx_runtime"),
    "OpenVINO": ("systems.models", "prepare_openvino"),
}
