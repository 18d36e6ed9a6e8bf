"""The conformance suite of the installed onnx package. TEXPR_ALL_ONNX_TESTS=1 adds expanded cases and larger models."""

import copy
import os
import re
import warnings
from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import texpr.onnx
from tests.support import DTYPES
from texpr.onnx import Backend
from texpr.onnx.converters import OLDEST_OPSET

RUN_ALL_CASES = os.environ.get("TEXPR_ALL_ONNX_TESTS") == "1"

DAVINCI_OPERATORS = "MaxPool AveragePool LpPool GlobalMaxPool GlobalAveragePool GlobalLpPool MaxUnpool ArgMax ArgMin"
OPERATORS = f"""
{DAVINCI_OPERATORS}
TopK Hardmax CumSum NonMaxSuppression ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
ReduceMin ReduceProd ReduceSum ReduceSumSquare Softmax LogSoftmax LayerNormalization RMSNormalization BatchNormalization
InstanceNormalization GroupNormalization LRN MatMul Gemm Conv Einsum Abs Neg Sign Ceil Floor Round Sqrt Reciprocal Exp
Log Erf Tanh Sin Cos Sigmoid Relu LeakyRelu PRelu Elu Gelu HardSigmoid HardSwish Softplus Clip Add Sub Mul Div Mod Pow
Max Min Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor Not Where IsNaN IsInf Cast CastLike Identity
Dropout Constant ConstantOfShape Shape Size Range Reshape Flatten Squeeze Unsqueeze Transpose Concat Split Slice Pad
Expand Tile Gather GatherElements Trilu
"""
ADDITIONAL_OPERATORS = """
Log1p Expm1 Attention Celu CenterCropPad DepthToSpace GeGLU MeanVarianceNormalization Mish NegativeLogLikelihoodLoss
RotaryEmbedding Selu Shrink SoftmaxCrossEntropyLoss Softsign SpaceToDepth SwiGLU Swish ThresholdedRelu
"""
"""Most of `ADDITIONAL_OPERATORS` are converted by expanding their ONNX function bodies."""

with warnings.catch_warnings(action="ignore"):
    CASES = {case.name: case for case in load_model_tests(kind="node")}

# In these cases texpr deviates from the expected values. A test below documents each deviation.
CEIL_MODE_DIVISOR_CASE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
EXPANDED_LOG_SOFTMAX_CASES = [
    name for name in CASES if re.fullmatch(r"test_logsoftmax_small.*_expanded(_ver18)?", name)
]
KNOWN_DEVIATIONS = {CEIL_MODE_DIVISOR_CASE, *EXPANDED_LOG_SOFTMAX_CASES}


def select_cases(operators):
    operator_names = operators.split()
    supported_element_types = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in DTYPES}
    return [
        name
        for name, case in CASES.items()
        if all(node.op_type in operator_names and not node.domain for node in case.model.graph.node)
        and all(
            v.type.tensor_type.elem_type in supported_element_types
            for v in (*case.model.graph.input, *case.model.graph.output)
        )
        and "training" not in name
        and name not in KNOWN_DEVIATIONS
        and (RUN_ALL_CASES or "expanded" not in name)
    ]


def load_data_sets(name):
    def convert_to_arrays(values):
        return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]

    return [(convert_to_arrays(inputs), convert_to_arrays(outputs)) for inputs, outputs in CASES[name].data_sets]


def check_case(name, target="host", compute_expected=None):
    case = CASES[name]
    prepared_model = Backend.prepare(case.model, target=target)
    for inputs, expected in load_data_sets(name):
        expected = compute_expected(*inputs) if compute_expected else expected
        Runner.assert_similar_outputs(expected, prepared_model.run(inputs), case.rtol, case.atol)


@pytest.mark.parametrize("name", select_cases(OPERATORS))
def test_node_case_passes(name):
    check_case(name)


@pytest.mark.parametrize("name", select_cases(DAVINCI_OPERATORS))
def test_node_case_passes_on_davinci(name):
    check_case(name, "davinci")


@pytest.mark.parametrize("name", select_cases(OPERATORS)[:: 1 if RUN_ALL_CASES else 12])
@pytest.mark.parametrize("runtime_input_count", [0, 1])
def test_node_case_passes_with_constant_inputs(name, runtime_input_count):
    """Inputs at index >= `runtime_input_count` become initializers, which are folded or inlined as literals."""
    case, (inputs, expected) = CASES[name], load_data_sets(name)[0]
    model = copy.deepcopy(case.model)
    for value, array in zip(model.graph.input[runtime_input_count:], inputs[runtime_input_count:]):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
    Runner.assert_similar_outputs(
        expected, Backend.run_model(model, inputs[:runtime_input_count]), case.rtol, case.atol
    )


ADDITIONAL_CASES = sorted(set(select_cases(OPERATORS + ADDITIONAL_OPERATORS)) - set(select_cases(OPERATORS)))


@pytest.mark.parametrize("name", ADDITIONAL_CASES if RUN_ALL_CASES else ADDITIONAL_CASES[::8])
def test_additional_operator_case_passes(name):
    check_case(name)


def convert_case_to_opset(name, opset):
    """Return the model of the single-node case `name` at `opset`, or None if it is invalid at that opset."""
    model = copy.deepcopy(CASES[name].model)
    (node,), arrays = (
        model.graph.node,
        dict(zip((value.name for value in model.graph.input), load_data_sets(name)[0][0])),
    )
    source_schema, target_schema = (
        onnx.defs.get_schema(node.op_type, version) for version in (model.opset_import[0].version, opset)
    )
    if len(target_schema.inputs) < len(source_schema.inputs):  # The trailing inputs are attributes at `opset`.
        for formal_parameter, input_name in list(zip(source_schema.inputs, node.input))[len(target_schema.inputs) :]:
            attribute = target_schema.attributes.get(
                {"K": "k", "constant_value": "value"}.get(formal_parameter.name, formal_parameter.name)
            )
            if attribute is None or not input_name:
                return None
            values = np.ravel(arrays[input_name]).astype(float if attribute.type.name == "FLOAT" else int).tolist()
            value = values if attribute.type.name == "INTS" else values[0]
            node.attribute.append(onnx.helper.make_attribute(attribute.name, value, attr_type=int(attribute.type)))
        del node.input[len(target_schema.inputs) :]
    model.opset_import[0].version = opset
    try:
        onnx.checker.check_model(model, full_check=True)
    except onnx.checker.ValidationError, onnx.shape_inference.InferenceError:
        return None
    return model


def list_distinct_opsets():
    """Return for each operator the supported opsets at which its schema or its function body changes."""
    opsets = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        versions = schema.since_version, *schema.function_opset_versions
        versions += tuple(schema.context_dependent_function_opset_versions)
        if not schema.domain:
            opsets[schema.name] |= {max(version, schema.since_version, OLDEST_OPSET) for version in versions}
    return opsets


DISTINCT_OPSETS = list_distinct_opsets()
SINGLE_NODE_CASES = [
    name for name in select_cases(OPERATORS + ADDITIONAL_OPERATORS) if len(CASES[name].model.graph.node) == 1
]
MIN_TESTED_OPSETS = {"Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "GroupNormalization": 21, "DepthToSpace": 11}
"""Below its listed opset, an operator has different semantics or attributes. test_model.py covers those opsets."""


@pytest.mark.parametrize("operator", (OPERATORS + ADDITIONAL_OPERATORS).split())
def test_operator_runs_at_every_opset(operator):
    case_names = [name for name in SINGLE_NODE_CASES if CASES[name].model.graph.node[0].op_type == operator]
    for opset in DISTINCT_OPSETS[operator] - set(range(MIN_TESTED_OPSETS.get(operator, 0))):
        converted_cases = ((name, model) for name in case_names if (model := convert_case_to_opset(name, opset)))
        cases = list(islice(converted_cases, None if RUN_ALL_CASES else 1))
        assert cases, f"no case is valid at opset {opset}"
        for name, model in cases:
            inputs, expected = load_data_sets(name)[0]
            outputs, placeholders = texpr.onnx.compile(model).define(*inputs)
            actual = texpr.evaluate(outputs, dict(zip(placeholders, inputs)))
            if operator == "NonMaxSuppression":
                actual = [actual[0][: actual[1]]]
            Runner.assert_similar_outputs(expected, actual, CASES[name].rtol, CASES[name].atol)


@pytest.mark.parametrize("target", ["host", "davinci"])
def test_ceil_mode_does_not_count_taps_beyond_padding(target):
    """The node has no pads, so `count_include_pad` has no effect. The case expects out-of-bounds taps to count."""

    def compute_window_means(x):
        result = np.empty((1, 1, 9, 9, 9), x.dtype)
        for index in np.ndindex(9, 9, 9):
            result[(0, 0, *index)] = x[(0, 0, *(slice(3 * i, 3 * i + 9, 2) for i in index))].mean(dtype="float64")
        return [result]

    assert "pads" not in [attribute.name for attribute in CASES[CEIL_MODE_DIVISOR_CASE].model.graph.node[0].attribute]
    check_case(CEIL_MODE_DIVISOR_CASE, target, compute_window_means)


@pytest.mark.parametrize("name", EXPANDED_LOG_SOFTMAX_CASES)
def test_expanded_log_softmax_matches_reference_evaluator(name):
    """The cases expect the exact value, but ReduceSum rounds to 1 and Log returns 0, as in `ReferenceEvaluator`."""
    check_case(name, compute_expected=lambda x: ReferenceEvaluator(CASES[name].model).run(None, {"x": x}))


@pytest.mark.parametrize("name", ["test_attention_4d_causal_fp16", "test_attention_4d_causal_fp16_expanded"])
def test_float16_softmax_rounds_as_its_function_body_does(name):
    check_case(name)


LIGHT_MODEL_DIRECTORY = Path(onnx.__file__).parent / "backend/test/data/light"
SMALL_MODELS = ["squeezenet", "bvlc_alexnet"]
LARGE_MODELS = ["densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet", "vgg19", "zfnet512"]


@pytest.mark.parametrize("name", SMALL_MODELS + LARGE_MODELS * RUN_ALL_CASES)
def test_light_model_matches_expected_output(name):
    model = onnx.load(LIGHT_MODEL_DIRECTORY / f"light_{name}.onnx")
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    inputs = [
        Runner.generate_dummy_data(value, name=name)
        for value in model.graph.input
        if value.name not in initializer_names
    ]
    expected = onnx.numpy_helper.to_array(onnx.load_tensor(LIGHT_MODEL_DIRECTORY / f"light_{name}_output_0.pb"))
    Runner.assert_similar_outputs([expected], Backend.run_model(model, inputs), rtol=1e-3, atol=1e-7)
