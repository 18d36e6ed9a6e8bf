"""`jit`: arguments, results and concurrent calls."""

import dataclasses
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections import defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest

import texpr as tx
from tests.support import ROOT, assert_arrays_match, assert_raises_with_substrings, create_float32_array
from texpr import ops


@tx.jit
def double_values(x):
    return x * 2


def test_jit_traces_once_per_call_signature():
    trace_log = []

    @tx.jit
    def scale_values(x, factor, shift=0):
        """Scale and shift `x`."""
        trace_log.append(factor)
        return x * factor + shift

    x = np.arange(3, dtype="int32")
    assert [scale_values(x, factor).dtype.name for factor in (1, 1.0, True, 1)] == [
        "int32",
        "float64",
        "int32",
        "int32",
    ]
    assert len(trace_log) == 3 and scale_values.__doc__ == "Scale and shift `x`."
    assert [scale_values(x, np.int32(factor))[1] for factor in (5, 6)] == [5, 6] and len(trace_log) == 4
    assert [np.signbit(scale_values(create_float32_array([1]), zero, shift=-0.0)[0]) for zero in (0.0, -0.0)] == [
        False,
        True,
    ]
    assert (
        scale_values(x[::-1], 1).tolist() == [2, 1, 0]
        and scale_values(x[:2], 1).tolist() == [0, 1]
        and len(trace_log) == 7
    )
    assert (
        scale_values(shift=x, x=x + 1, factor=2).tolist()
        == scale_values(x=x + 1, shift=x, factor=2).tolist()
        == [2, 5, 8]
    )
    assert [np.isnan(scale_values(x, float("nan"))).all() for _ in range(2)] == [True] * 2 and len(trace_log) == 10


def test_jit_accepts_containers_out_and_nested_jit_functions():
    Pair = namedtuple("Pair", "a b")

    @tx.jit(target=tx.DaVinci(2))
    def compute_weighted_sum(pair, weights, axes):
        return ops.sum(double_values(pair.a) * weights["w"][0], axes), pair.b

    x = np.ones((2, 3), "float32")
    assert_arrays_match(
        compute_weighted_sum(Pair(x, x[0]), {"w": [x * 3]}, (0,)), (create_float32_array([12] * 3), x[0])
    )
    assert "copy_gm_to_ubuf" in compute_weighted_sum.kernel(Pair(x, x[0]), {"w": [x]}, (0,)).listing()
    assert double_values(x, out=x) is x and (x == 2).all()
    with pytest.raises(tx.ArgumentError, match="cannot hash an argument of type set"):
        double_values({1})
    with pytest.raises(tx.ArgumentError, match="masked array"):
        double_values(np.ma.array(x))


@dataclasses.dataclass(frozen=True)
class Options:
    scale: object


class NameEqualOptions:
    """Compares equal to any instance with the same `name`, regardless of `scale`."""

    def __init__(self, scale):
        self.name, self.scale, self.owner = "same", scale, self

    def __eq__(self, other):
        return self.name == other.name

    def __hash__(self):
        return hash(self.name)


WRAPPERS = {
    "dict key": (lambda value: {value: None}, lambda wrapper: next(iter(wrapper))),
    "tuple in a dict key": (lambda value: {(0, value): None}, lambda wrapper: next(iter(wrapper))[1]),
    "dataclass": (Options, lambda wrapper: wrapper.scale),
    "nested dataclass": (lambda value: [Options((Options(value),))], lambda wrapper: wrapper[0].scale[0].scale),
    "frozenset": (lambda value: frozenset([value]), lambda wrapper: next(iter(wrapper))),
    "slice": (lambda value: slice(value), lambda wrapper: wrapper.stop),
    "custom equality": (NameEqualOptions, lambda wrapper: wrapper.scale),
}


@pytest.mark.parametrize("wrapper_name", WRAPPERS)
def test_static_argument_is_keyed_by_type_and_exact_value(wrapper_name):
    wrap_value, unwrap_value = WRAPPERS[wrapper_name]
    trace_log, x = [], np.int8([100])
    scale_values = tx.jit(lambda x, wrapper: trace_log.append(1) or x * unwrap_value(wrapper))
    values = [2, 2.0, 1, True, 0.0, -0.0, np.int64(2), np.int64(3), np.int16(2), float("nan")]
    for value in values * 2:
        actual, expected = scale_values(x, wrap_value(value)), x * value
        np.testing.assert_array_equal(actual, expected)
        assert actual.dtype.kind == expected.dtype.kind and np.signbit(actual) == np.signbit(expected)
    assert len(trace_log) == len(values)


def test_equal_builtin_values_with_different_contents_are_distinguished():
    scale_by_text_length = tx.jit(lambda x, value: x * len(str(value)))
    for value in (Decimal("1.0"), Decimal("1.00"), range(0), range(10, 10), complex(0, 0), complex(-0.0, 0)):
        assert scale_by_text_length(create_float32_array([1]), value)[0] == len(str(value))


def test_dict_subclass_argument_keeps_its_type():
    class AttributeDict(dict):
        __getattr__ = dict.__getitem__

    x = create_float32_array([1, 2])
    assert_arrays_match(tx.jit(lambda d: d.a * d.b)(AttributeDict(a=x, b=2)), x * 2)
    add_entries = tx.jit(lambda d: d["a"] + d["missing"])
    for default in (1, 2):
        assert_arrays_match(add_entries(defaultdict(lambda default=default: default, a=x)), x + default)


def test_named_tuple_result_keeps_its_type():
    Pair, x = namedtuple("Pair", "a b"), create_float32_array([1, 2])
    compute_pair = tx.jit(lambda x: Pair(x + 1, x * 2))
    for result in (compute_pair(x), compute_pair(x), compute_pair(x=x)):
        assert type(result) is Pair
        assert_arrays_match(result, (x + 1, x * 2))


def test_annotations_are_not_evaluated():
    @tx.jit
    def scale_values(x: Undefined, factor: np.undefined = 2) -> Undefined[int]:  # noqa: F821
        def compute_element(i: Undefined):  # noqa: F821
            return x[i] * factor

        return tx.compute(x.shape, compute_element)

    assert_arrays_match(scale_values(create_float32_array([1])), create_float32_array([2]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x.sum(k),
        lambda x, k: x[:k],
        lambda x, k: x[k:, ::k].reshape(k, -1),
        lambda x, k: sum((x[i] for i in range(k)), x[0]),
        lambda x, k: x * int(k) * float(k),
        lambda x, k: x if k > 1 else -x,
        lambda x, k: x * {1: 5}.get(k, 7),
        lambda x, k: x * [3, 4, 5][k],
        lambda x, k: (x.sum(k), k + k),
    ],
)
def test_numpy_scalar_is_specialized_where_its_value_is_needed(function):
    jit_function, x = tx.jit(function), np.arange(48, dtype="float32").reshape(4, 6, 2)
    for k in np.array([1, 2, 1]):
        assert_arrays_match(jit_function(x, k), function(x, k))


def test_only_scalars_needed_at_trace_time_are_specialized():
    jit_function, x = tx.jit(lambda x, scale, k: ops.topk(x * scale, k)[0]), create_float32_array([1, 3, 2])
    kernels = [jit_function.kernel(x, np.float32(scale), np.int64(k)) for scale, k in [(1, 2), (5, 2), (1, 1), (7, 2)]]
    assert kernels[0] is kernels[1] is kernels[3] is not kernels[2]
    assert_arrays_match(jit_function(x, np.float32(10), np.int64(2)), create_float32_array([30, 20]))
    with pytest.raises(tx.DefinitionError, match="7"):
        jit_function(x, np.float32(1), np.int64(7))


@pytest.mark.parametrize(
    "function_body",
    [
        "x *= 2; return x.sum()",
        "x += x.T[0, 0]; return x",
        "row = x[0]; row += 1; return row",
        "y = x.reshape(-1)[1:]; y -= 1; return y",
        "y = x * 1; row = y[0]; row += 10; return y",
        "y = x * 1; row = y[0]; y += 10; return row",
        "y = x * 1; t = y.T; t += 10; return y + 1",
        "y = x * 1; a, b = y[:, :2], y[:, 1:]; a += 10; return b",
        "y = x * 1; a, b = y.ravel(), y[1]; a += 10; return b[0]",
        "y = x + 0; z = y; y += 1; return z",
        "y = x + 0; aliases = [y]; y += 1; return aliases[0] * y",
        "y = x * 1\n for row in y: row += 1\n return y",
        "y = x * 1\n def increment_array(a): a += 1\n increment_array(y); return y",
        "c = constant; c += x; return c",
        "c = captured_array; c += x; return c",
        "y = x[0] * 1; y += x; return y",
        "y = x.astype('int32'); y += 0.5; return y",
        "y = x.astype('int32'); y /= 2; return y",
        "y = x.astype('uint8'); y += x.astype('int8'); return y",
        "y = tx.ops.einsum('ij->ji', x); y += 1; return y",
        "y = x[:, :2] * 1; diagonal = tx.ops.einsum('ii->i', y); diagonal += 1; return y",
        "accumulator = tx.ops.zeros(()); alias = accumulator; accumulator += x.sum(); return alias",
    ],
)
def test_in_place_operator_is_rejected_where_numpy_would_differ(function_body):
    x = np.arange(6, dtype="float32").reshape(2, 3)
    exec(
        f"def compute_result(x):\n {function_body}",
        namespace := {"captured_array": x.copy(), "constant": tx.constant(x), "tx": tx},
    )
    with pytest.raises(tx.DefinitionError, match=r"write `a = a \S+ b`"):
        tx.jit(namespace["compute_result"])(x)


@pytest.mark.parametrize(
    "function_body",
    [
        "y = x * 0; y += x; y *= y; y -= 1; y /= 2; y //= 1; y %= 7; y **= 2; return y",
        "y = x.astype('int32'); y <<= 2; y |= 1; y ^= 6; y &= 30; y >>= 1; return y",
        "y = x[:, :2] * 1; y @= y; return y",
        "y = x[0] * 0\n for row in x: y += row\n return y",
        "y = x * 1; y += x.astype('float64'); return y",
        "y = x.astype('int8'); y *= x.astype('int64') * 30; return y",
        "y = x * 1; z = y * 2; y += 1; return y + z",
        "y = x * 1; y += y[::-1]; return y",
        "y = (x * 2).reshape(3, 2); y += 1; return y",
        "y = x * 1; z = y; y += 1; return y.reshape(z.shape[::-1])",
        "y = x * 1; q, k = y[:, :1], y[:, 1:]; q *= 2; k += 1; return q + k",
        "y = x.ravel() * 1; even_view, odd_view = y[::2], y[1::2]; even_view *= 2; return even_view + odd_view",
        "s = x.sum(); t = s; s += x; return s + t",
        "s = x[0, 1]; s += 1; return x * s",
        "k += 1; return x * k",
        "y = +x; y += 1; return x + y",
        "import copy; y = copy.deepcopy(x); y += 1; return x + y",
        "y = ops.einsum('ij->i', x); y += 1; return x.T + y",
        "y = ops.einsum('ij->ji', x * 1); y += 1; return y",
        "accumulator = ops.zeros((), 'float32'); accumulator += x.sum(); accumulator *= 2; return x * accumulator",
    ],
)
def test_in_place_operator_matches_numpy_without_observable_aliasing(function_body):
    x, k = np.arange(6, dtype="float32").reshape(2, 3), np.float32(2)
    exec(f"def compute_result(x, k):\n {function_body}", namespace := {"ops": tx.ops})
    actual = tx.jit(namespace["compute_result"])(x, k)
    namespace["ops"] = np
    assert_arrays_match(actual, namespace["compute_result"](x, k))


def test_in_place_operator_rebinds_outside_jit():
    Y = X = tx.placeholder((2,), "int8")
    Y += 0.5
    assert_arrays_match(tx.build([X, Y], [X])(np.int8([1, 2])), (np.int8([1, 2]), create_float32_array([1.5, 2.5])))


def test_concurrent_first_calls_share_one_build():
    trace_log, barrier, x = [], threading.Barrier(4), create_float32_array([1, 2])

    @tx.jit
    def scale_values(x):
        trace_log.append(1)
        time.sleep(0.05)
        return x * 3

    def call_function_after_barrier(_):
        barrier.wait()
        return scale_values(x).tolist(), scale_values.kernel(x)

    with ThreadPoolExecutor(4) as pool:
        results, kernels = zip(*pool.map(call_function_after_barrier, range(4)))
    assert results == ([3, 6],) * 4 and len(set(kernels)) == len(trace_log) == 1


def test_concurrent_traces_record_their_own_state():
    barrier, scales = threading.Barrier(3), [1, 2, 3]

    def call_function_with_two_scales(index):
        def scale_values(x):
            if scales[index] < 10:
                barrier.wait(30)
            return x * scales[index]

        jit_function = tx.jit(scale_values)
        initial_result = jit_function(create_float32_array([1]))[0]
        scales[index] *= 10
        return initial_result, jit_function(create_float32_array([1]))[0]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call_function_with_two_scales, range(3))) == [(1, 10), (2, 20), (3, 30)]


def test_trace_may_call_its_own_function_with_arrays():
    @tx.jit
    def compute_power(x, exponent):
        return x * compute_power(create_float32_array([2]), exponent - 1) if exponent else x

    assert_arrays_match(compute_power(create_float32_array([2]), 3), create_float32_array([16]))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_builds_while_parent_thread_traces():
    trace_started_event, resume_event, parent_process_id, x = (
        threading.Event(),
        threading.Event(),
        os.getpid(),
        create_float32_array([1]),
    )

    @tx.jit
    def scale_values(x):
        if os.getpid() == parent_process_id:
            trace_started_event.set()
            resume_event.wait(60)
        return x * 5

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(scale_values, x)
        trace_started_event.wait(60)
        child_process = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(int(scale_values(x)[0])))
        child_process.start()
        child_process.join(30)
        child_process.kill()
        resume_event.set()
        assert (child_process.exitcode, future.result()[0]) == (5, 5)


def test_kernels_run_inside_torch_compile():
    """Run `torch.compile` in a subprocess, since the Dynamo modules cannot be unloaded."""
    pytest.importorskip("torch")
    script = """if True:
        import torch, texpr as tx
        X = tx.placeholder((4,))
        for kernel in (tx.jit(lambda x: x * 3), tx.build(X * 3, [X]), tx.build(X * 3, [X], "davinci")):
            for convert_tensor in (lambda t: t, lambda t: t.numpy()):
                torch.compiler.reset()
                function = torch.compile(lambda x: torch.from_numpy(kernel(convert_tensor(x * 2))) + 1, backend="eager")
                assert [function(torch.full((4,), value)).tolist() for value in (1.0, 2.0)] == [[7] * 4, [13] * 4]
    """
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=120)


@pytest.mark.parametrize(
    ("trigger_error", "expected_substrings"),
    [
        (lambda: tx.jit(lambda a: a * 2)([1.0, 2.0]), ["No argument is an array", "np.asarray"]),
        (lambda: tx.jit(lambda a: {"a": a})(np.zeros((4, 8), "float32")), ["must return a tensor", "dict"]),
    ],
)
def test_definition_error_names_cause(trigger_error, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, trigger_error, *expected_substrings)
