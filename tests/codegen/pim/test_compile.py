"""PIM kernels, compared with the reference interpreter and with literal expected values."""

import itertools
import json
import pickle
import random
import re

import numpy as np
import pytest

import texpr as tx
from tests.support import (
    ROOT,
    assert_arrays_match,
    create_float32_array,
    create_placeholders,
    generate_array,
    inf,
    nan,
    select_random_cases,
)
from texpr import ops
from texpr.codegen.pim.machine_ir import CodeBuilder

SMALL_TARGET = tx.PIM(cores=4, crossbar=16)


def check_and_profile_kernel(define_outputs, *arrays, target=SMALL_TARGET, tolerance=2e-5):
    """Compare the kernel of `define_outputs` with the reference interpreter on `arrays`. Return its profile report."""
    inputs = create_placeholders(*arrays)
    outputs = define_outputs(*inputs)
    kernel = tx.build(outputs, inputs, target)
    assert_arrays_match(kernel(*arrays), tx.evaluate(outputs, dict(zip(inputs, arrays))), tolerance)
    return kernel.profile(*arrays)


def generate_finite_array(shape, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape).astype(dtype)


def create_weights(shape, dtype="float32"):
    return tx.constant(generate_finite_array(shape, dtype, seed=1))


def count_active_cores(report):
    return len({span[0] for span in report.spans})


def generate_pool_case(rng):
    rank, dtype = rng.choice([1, 2, 2, 2, 3]), rng.choice(["float32", "float32", "int8", "uint8", "float16", "int32"])
    kernel_shape = [rng.randint(1, 3) for _ in range(rank)]
    operator_options = {
        "strides": [rng.randint(1, 3) for _ in kernel_shape],
        "pads": [rng.randrange(kernel_size) for kernel_size in kernel_shape * 2],
        "dilations": [rng.randint(1, 2) for _ in kernel_shape],
        "ceil_mode": rng.random() < 0.5,
        "channels_last": rng.random() < 0.5,
    }
    pool_operator = rng.choice([ops.max_pool, ops.avg_pool])
    if pool_operator is ops.avg_pool:
        operator_options["count_include_pad"] = rng.random() < 0.5
    image_shape, channel_shape = [rng.randint(5, 12 - 2 * rank) for _ in kernel_shape], [rng.choice([1, 3, 8, 13, 21])]
    shape = (
        rng.randint(1, 2),
        *(image_shape + channel_shape if operator_options["channels_last"] else channel_shape + image_shape),
    )
    x = generate_array(np.random.default_rng(rng.getrandbits(32)), shape, dtype, special_value_probability=0.02)
    return lambda x: pool_operator(x, kernel_shape, **operator_options), x


@pytest.mark.parametrize("seed", select_random_cases(range(60)))
def test_random_pool_matches_reference(seed):
    rng = random.Random(seed)
    define_outputs, x = generate_pool_case(rng)
    target = tx.PIM(rng.choice([1, 3, 16]), rng.choice([4, 8, 128]), local_memory=rng.choice([2**12, 2**14, 2**20]))
    check_and_profile_kernel(define_outputs, x, target=target, tolerance=2e-3 if x.dtype == "float16" else 2e-6)


def create_row_with_outlier(value):
    return create_float32_array([1] * 9 + [value] + [1] * 10)


def create_expected_averages(value):
    return create_float32_array([1] * 5 + [value] * 5 + [1] * 6)


@pytest.mark.parametrize("channel_count", [1, 19])
@pytest.mark.parametrize(
    ("define_outputs", "x", "expected"),
    [
        (
            lambda x: ops.max_pool(x, (1, 1), 2, ceil_mode=True),
            create_float32_array(range(42)).reshape(6, 7),
            create_float32_array(range(42)).reshape(6, 7)[::2, ::2],
        ),
        (
            lambda x: ops.avg_pool(x, (3, 3), 2, 1, ceil_mode=True, count_include_pad=True),
            create_float32_array(range(1, 17)).reshape(4, 4),
            create_float32_array([[14 / 9, 30 / 9, 2], [57 / 9, 11, 6], [4.5, 7.5, 4]]),
        ),
        (
            lambda x: ops.max_pool(x, (2,), 2, 0, 2, ceil_mode=True),
            create_float32_array([0, 0, 0, 0, 0, 9]),
            create_float32_array([0, 0, 0]),
        ),
        (lambda x: ops.avg_pool(x, (4,)), create_float32_array([1, 2, 3, 4]), create_float32_array([2.5])),
        (lambda x: ops.avg_pool(x, (1,)), create_float32_array([1, 2]), create_float32_array([1, 2])),
        (lambda x: ops.max_pool(x, (2, 2)), create_float32_array([[-inf, -inf]] * 2), create_float32_array([[-inf]])),
        (lambda x: ops.max_pool(x, (3,)), create_float32_array([5, nan, 1]), create_float32_array([nan])),
        (lambda x: ops.max_pool(x, (2,), pads=1), np.int8([-5, -7]), np.int8([-5, -5, -7])),
        (lambda x: ops.avg_pool(x, (2,)), np.int8([1, 2, -5, -128, -128, 127]), np.int8([2, -2, -67, -128, -1])),
        (
            lambda x: ops.avg_pool(x, (2,), auto_pad="SAME_UPPER"),
            create_float32_array([1, 3, 7]),
            create_float32_array([2, 5, 7]),
        ),
        *(
            (lambda x: ops.avg_pool(x, (5,)), create_row_with_outlier(value), create_expected_averages(value / 5))
            for value in (inf, nan, 1e30)
        ),
    ],
)
def test_pool_edge_cases_match_expected_values(define_outputs, x, expected, channel_count):
    x, expected = (np.broadcast_to(array, (2, channel_count, *array.shape)) for array in (x, expected))
    (X,) = create_placeholders(x)
    assert_arrays_match(tx.build(define_outputs(X), [X], SMALL_TARGET)(x), expected, 1e-6)


def test_pool_window_is_balanced_reduction_tree_per_channel_tile(tmp_path):
    x = generate_finite_array((1, 2, 4, 37))
    (X,) = create_placeholders(x)
    tx.build(ops.max_pool(X, (2, 4), channels_last=True), [X], tx.PIM(1, 16)).export(tmp_path / "k.json")
    register_values, depths_by_address, max_instructions = {}, {}, []
    for instruction in json.loads((tmp_path / "k.json").read_text())["core0"]:
        if instruction["op"] == "sldi":
            register_values[instruction["rd"]] = instruction["imm"]
        elif instruction["op"] == "ld":
            depths_by_address.pop(register_values[instruction["rd"]], None)
        elif instruction["op"] == "vvmax":
            depths_by_address[register_values[instruction["rd"]]] = 1 + max(
                depths_by_address.get(register_values[instruction[register_field]], 0)
                for register_field in ("rs1", "rs2")
            )
            max_instructions.append((instruction["len"], depths_by_address[register_values[instruction["rd"]]]))
    assert max_instructions == [
        (lane_count, tree_depth) for lane_count in (16, 16, 5) for tree_depth in (1, 1, 2, 1, 1, 2, 3)
    ]


def test_compute_definition_and_pool_operator_produce_same_listing():
    X, kh, kw = tx.placeholder((1, 20, 12, 10)), tx.reduce_axis(3), tx.reduce_axis(3)

    def compute_window_max(n, c, h, w):
        y, x = 2 * h + kh - 1, 2 * w + kw - 1
        return tx.max(X[n, c, y, x], axis=[kh, kw], where=(y >= 0) & (x >= 0))

    compute_output, operator_output = (
        tx.compute((1, 20, 6, 5), compute_window_max, "Y"),
        ops.max_pool(X, (3, 3), 2, 1, name="Y"),
    )
    assert (
        tx.build(compute_output, [X], SMALL_TARGET).listing() == tx.build(operator_output, [X], SMALL_TARGET).listing()
    )


@pytest.mark.parametrize("channels_last", [False, True])
def test_pool_limits_redundant_loads_and_scales_with_cores(channels_last):
    x = generate_finite_array((1, 16, 14, 32) if channels_last else (1, 32, 16, 14))
    reports = [
        check_and_profile_kernel(
            lambda x: ops.max_pool(x, (3, 3), 1, 1, channels_last=channels_last), x, target=tx.PIM(core_count)
        )
        for core_count in (1, 2, 16)
    ]
    assert reports[0].cycles > 1.5 * reports[1].cycles > 1.5**2 * reports[2].cycles
    assert reports[0].traffic["global reads"] == x.nbytes
    for report in reports:
        assert report.traffic["global writes"] == x.nbytes
        assert report.traffic["global reads"] + x.nbytes <= 1.3 * 2 * x.nbytes


@pytest.mark.parametrize("seed", select_random_cases(range(24)))
def test_random_conv_layer_matches_reference(seed):
    rng = random.Random(seed)
    dtype, group_count = rng.choice(["float32", "int8"]), rng.choice([1, 1, 2, 3])
    channel_count, filter_count, kernel_shape = (
        rng.randint(1, 7),
        rng.randint(2, 9),
        (rng.randint(1, 3), rng.randint(1, 3)),
    )
    w, bias = (
        create_weights((filter_count * group_count, channel_count, *kernel_shape), dtype),
        create_weights(filter_count * group_count, dtype),
    )
    operator_options = {
        "strides": rng.randint(1, 2),
        "pads": rng.randint(0, 2),
        "dilations": rng.randint(1, 2),
        "group": group_count,
    }
    target = tx.PIM(rng.choice([12, 30]), rng.choice([16, (8, 64)]), rng.choice([4, 64]), rng.choice([2**12, 2**20]))
    x = generate_finite_array((rng.randint(1, 2), channel_count * group_count, 5, 6), dtype, seed)
    report = check_and_profile_kernel(
        lambda x: tx.maximum(ops.conv(x, w, bias, **operator_options), 0), x, target=target
    )
    assert report.instructions["mvmul"] and "vvmul" not in report.instructions


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_network_runs_on_multiple_cores(dtype):
    def define_network(x):
        features = tx.maximum(ops.conv(x, create_weights((12, 6, 3, 3), dtype), create_weights(12, dtype), pads=1), 0)
        pooled_features = ops.max_pool(features, (2, 2), 2)
        pooled_features = tx.minimum(pooled_features >> 9, 127).astype("int8") if dtype == "int8" else pooled_features
        return ops.reshape(pooled_features, (2, -1)) @ create_weights((12 * 4 * 3, 10), dtype)

    report = check_and_profile_kernel(
        define_network,
        generate_finite_array((2, 6, 8, 6), dtype),
        target=tx.PIM(12, 16, crossbars_per_core=5),
        tolerance=1e-4,
    )
    assert count_active_cores(report) > 4 and report.instructions["send"] == report.instructions["recv"] > 0
    assert {"mvmul", "vrelu", "vvmax", "sync", "wait"} <= report.instructions.keys()


def test_weights_may_occupy_all_crossbars():
    report = check_and_profile_kernel(
        lambda x: x @ create_weights((64, 32), "int8"), generate_finite_array((3, 64), "int8"), target=tx.PIM(8, 16, 1)
    )
    assert count_active_cores(report) == 8 and report.traffic["between cores"] == 3 * 3 * 32 * 4


def test_relu_is_fused_into_single_crossbar_mvmul():
    report = check_and_profile_kernel(
        lambda x: tx.maximum(x @ create_weights((12, 8)), 0), generate_finite_array((5, 12))
    )
    assert "vrelu" not in report.instructions and report.instructions["mvmul"]


def test_masked_term_is_not_multiplied_by_infinite_weight():
    W, k = tx.constant(create_float32_array([[inf, 1], [1, 2]])), tx.reduce_axis(2)
    check_and_profile_kernel(
        lambda x: tx.compute((4, 2), lambda i, j: tx.sum(x[i + k - 1] * W[k, j], k, where=i + k > 0)),
        generate_finite_array(4),
    )


@pytest.mark.parametrize(
    ("define_outputs", "shapes", "dtype"),
    [
        (lambda x: x @ ops.transpose(create_weights((6, 20)) * 2, (1, 0)), [(3, 20)], "float32"),
        (lambda x: x @ create_weights((3, 20, 6)), [(3, 2, 20)], "float32"),
        (lambda x: create_weights((6, 20)) @ x, [(20, 3)], "float32"),
        (lambda x: x @ (create_weights((20, 3)) @ create_weights((3, 6))), [(2, 20)], "float32"),
        (lambda x: x @ create_weights((40, 6), "int8"), [(3, 40)], "uint8"),
        (lambda x: x @ create_weights((40, 6), "float16"), [(3, 40)], "float16"),
        (lambda x: ops.sum(x[:, :, None] * create_weights((20, 6)), 1), [(3, 20)], "float32"),
    ],
)
def test_constant_weight_contractions_use_crossbars(define_outputs, shapes, dtype):
    report = check_and_profile_kernel(
        define_outputs,
        *(generate_finite_array(shape, dtype) for shape in shapes),
        tolerance=2e-3 if dtype == "float16" else 2e-5,
    )
    assert report.instructions["mvmul"] and "vvmul" not in report.instructions


def define_pointwise_outputs(x, y):
    return tx.tanh(x) * tx.sigmoid(y) - tx.clip(x, -1, 0.5) / 3, tx.minimum(x, -y) + abs(y), x / 1e-40


def define_cumulative_max(x):
    return tx.recurrence(x.shape, lambda y, i, j: tx.where(i > 0, tx.maximum(y[i - 1, j], x[i, j]), x[i, j]))


def define_ordered_reduction(x):
    k, ordered_reducer = tx.reduce_axis(x.shape[1]), tx.reducer(lambda acc, term: acc * 0.5 - term, 0.0)
    return tx.compute(x.shape[:1], lambda i: ordered_reducer(x[i, k], k, where=k != 2))


@pytest.mark.parametrize(
    ("define_outputs", "shapes"),
    [
        (define_pointwise_outputs, [(3, 70), (3, 70)]),
        (lambda x, y: x * y[:, None] + create_weights(20), [(3, 20), (3,)]),
        (lambda x: (ops.min(x, 0), ops.max(x, 1), ops.prod(x, 0), ops.mean(x), ops.var(x, 1)), [(5, 37)]),
        (lambda x: (ops.adaptive_avg_pool(x, (2, 3)), ops.adaptive_max_pool(x, (1, 1))), [(1, 9, 7, 8)]),
        (lambda x: ops.conv(x, create_weights((6, 1, 3, 3)), pads=1, group=6), [(1, 6, 5, 4)]),
        (lambda a, b: (a @ b, a @ b[:, 0]), [(4, 40), (40, 5)]),
        (lambda x: ops.concatenate([ops.pad(x.T[::-1], 1), ops.pad(ops.tril(x), 1)], 0), [(6, 6)]),
        (lambda x: ops.take(x, tx.constant(np.array([2, 0])), 0), [(3, 4)]),
        (lambda x: (ops.sum(x, 1), x + 1), [(3, 0)]),
        (define_cumulative_max, [(5, 20)]),
        (define_ordered_reduction, [(3, 6)]),
    ],
)
def test_vector_operations_match_reference(define_outputs, shapes):
    rng = np.random.default_rng(0)
    for special_value_probability in (0, 0.1):
        check_and_profile_kernel(
            define_outputs, *(generate_array(rng, shape, "float32", special_value_probability) for shape in shapes)
        )


def test_output_may_be_reduction_of_constants():
    check_and_profile_kernel(
        lambda x: (x + 1, ops.sum(create_weights((3, 4, 5)), 2), ops.max(create_weights((3, 4)), 0)),
        generate_finite_array(3),
    )


def test_sort_of_constants_is_evaluated_at_build_time():
    check_and_profile_kernel(lambda x: x + ops.sort(create_weights((3, 9)))[:, 0], generate_finite_array(3))


def test_long_sum_is_distributed_across_cores_with_small_local_memory():
    x = generate_finite_array(20_000) + 1
    assert count_active_cores(check_and_profile_kernel(ops.sum, x, target=tx.PIM(4, local_memory=4096))) == 4


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_integer_arithmetic_is_exact(dtype):
    dtype_limits = np.iinfo(dtype)
    x, y = generate_finite_array(200, dtype), generate_finite_array(200, dtype, seed=1)
    x[:5] = dtype_limits.min, dtype_limits.max, 0, 1, dtype_limits.min + 1
    divisors = tx.constant(np.resize([1, 2, 3, 7, 100, 127, 0, -1, -3, -128], 200).astype("int8").astype(dtype))
    check_and_profile_kernel(
        lambda x, y: (x * y - x, tx.minimum(x, y), abs(x), -x, ~x, x >> 3, x << 2, x // 7, x % 10), x, y
    )
    if dtype != "int64":
        check_and_profile_kernel(lambda x: (x // divisors, x % divisors), x)
        check_and_profile_kernel(
            lambda x, y: tx.compute(x.shape, lambda i: tx.where(x[i] <= y[i], x[i] + 1, y[i])), x, y
        )


@pytest.mark.parametrize("dtype", ["bool", "float64", "uint16"])
def test_transpose_supports_any_dtype(dtype):
    check_and_profile_kernel(lambda x: x.T, generate_array(np.random.default_rng(0), (5, 7), dtype), tolerance=0)


def test_dtype_conversions_match_reference():
    x = generate_array(np.random.default_rng(0), 100, "float32", special_value_probability=0.1) * 100
    check_and_profile_kernel(
        lambda x, y: (x.astype("int8"), x.astype("float16"), y.astype("float32") / 4),
        x,
        generate_finite_array(9, "int8"),
        tolerance=0,
    )


def define_blur():
    X, k = tx.placeholder((12, 10), name="X"), tx.reduce_axis(3, "k")
    A = tx.compute(X.shape, lambda i, j: X[i, j] * 2, "A")
    return X, tx.compute((10, 10), lambda i, j: tx.sum(A[i + k, j], k), "Y")


def schedule_sliding_window(schedule):
    schedule["A"].compute_at("Y", "i")
    schedule["A"].store_root()
    schedule["A"].vectorize("j")
    schedule["Y"].vectorize("j")


def schedule_outer_reduction(schedule):
    schedule["Y"].reorder("k", "i", "j")
    schedule["Y"].parallel("i")
    schedule["Y"].vectorize("j")


def schedule_local_buffer(schedule):
    schedule["A"].buffer("local")
    for stage, split_factor in ((schedule["A"], 5), (schedule["Y"], 3)):
        tile_axis, row_axis = stage.split("i", split_factor)
        stage.parallel(tile_axis)
        stage.vectorize(row_axis)


def schedule_parallel_sliding_window(schedule):
    schedule_sliding_window(schedule)
    for stage in (schedule["A"], schedule["Y"]):
        stage.parallel(stage.split("j", 3 if stage.name == "A" else 4)[0])


@pytest.mark.parametrize(
    "apply_schedule",
    [
        lambda schedule: None,
        schedule_sliding_window,
        schedule_outer_reduction,
        schedule_local_buffer,
        schedule_parallel_sliding_window,
    ],
)
def test_manual_schedule_matches_numpy(apply_schedule):
    (X, Y), x = define_blur(), generate_finite_array((12, 10))
    apply_schedule(schedule := tx.Schedule(Y))
    kernel = tx.build(schedule, [X], SMALL_TARGET)
    assert_arrays_match(kernel(x), 2 * (x[:-2] + x[1:-1] + x[2:]), 1e-6)
    assert apply_schedule is not schedule_local_buffer or kernel.profile(x).traffic["global writes"] == 10 * 10 * 4


def test_default_schedule_multiplies_on_vector_unit():
    x = generate_finite_array((2, 3))
    (X,) = create_placeholders(x)
    Y = X @ (create_weights((3, 2)) @ create_weights((2, 2)))
    assert_arrays_match(tx.build(tx.Schedule(Y), [X], SMALL_TARGET)(x), tx.evaluate(Y, {X: x}), 1e-5)


def test_documented_examples_run(tmp_path, monkeypatch):
    page_text, namespace = (ROOT / "docs" / "pim.md").read_text("utf-8"), {}
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", page_text, re.DOTALL):
        exec(example, namespace)
    assert (tmp_path / "net.weights.npz").exists()


def test_auto_schedule_supports_script_replay_and_tuning():
    x = generate_finite_array((4, 40))
    (X,) = create_placeholders(x)
    Y = ops.max_pool(x=X @ create_weights((40, 12)), kernel_shape=(3,))
    exec(tx.auto_schedule(Y, SMALL_TARGET).script(), {"s": (replayed_schedule := tx.Schedule(Y))})
    kernel = tx.build(Y, [X], SMALL_TARGET)
    assert tx.build(replayed_schedule, [X], SMALL_TARGET).listing() == kernel.listing()
    pytest.importorskip("optuna")
    result = tx.tune(Y, [X], SMALL_TARGET, trials=4)
    assert [trial.status for trial in result.history] == ["ok"] * 4
    assert result.kernel.profile(x).cycles <= kernel.profile(x).cycles


def test_kernel_supports_pickle_aliased_output_and_jit():
    x = generate_finite_array((6, 8))
    (X,) = create_placeholders(x)
    kernel = pickle.loads(pickle.dumps(tx.build(X + X[::-1], [X], "pim")))
    assert_arrays_match(kernel(np.asfortranarray(x)), x + x[::-1])
    assert_arrays_match(kernel(in_place_array := x.copy(), out=in_place_array), x + x[::-1])
    assert_arrays_match(tx.jit(target="pim")(lambda x: x * 2)(x), x * 2)


def test_names_are_escaped_in_listing_and_export(tmp_path):
    name = 'a"\n 0 st ; é'
    X = tx.placeholder((4,), name=name)
    kernel = tx.build(tx.compute((4,), lambda i: X[i] + 1, name + "!"), [X], "pim")
    assert json.dumps(name + "!") in kernel.listing(comments=1) and name not in kernel.listing(comments=3)
    kernel.export(tmp_path / "k.json")
    assert json.loads((tmp_path / "k.json").read_text())["texpr"]["arrays"][0]["name"] == name


@pytest.mark.parametrize("filename", ["net.json", "net.json.gz"])
def test_exported_program_runs_standalone(filename, tmp_path):
    x, w = generate_finite_array((2, 40), "int8"), generate_finite_array((40, 6), "int8", seed=1)
    (X,) = create_placeholders(x)
    kernel = tx.build(X @ tx.constant(w) + 1000, [X], tx.PIM(4, 16, 1))
    kernel.export(tmp_path / filename)
    report = tx.emulate(tmp_path / filename, [x, y := np.zeros((2, 6), "int32")])
    assert_arrays_match(y, x.astype("int32") @ w + 1000)
    assert report.cycles == kernel.profile(x).cycles and report.written == (1,)
    assert {path.name for path in tmp_path.iterdir()} == {filename, "net.weights.npz"}


def test_exported_program_is_compatible_with_pimsim(tmp_path):
    X = tx.placeholder((1, 4, 3, 3))
    tx.build(ops.conv(X, create_weights((4, 4, 3, 3)), pads=1), [X], tx.PIM(3, 16, 1)).export(tmp_path / "k.json")
    program = json.loads((tmp_path / "k.json").read_text())
    assert program["config"] == {"core_cnt": 3, "array_group_map": {"core0": [1], "core1": [1], "core2": [1]}}
    instructions = [instruction for core in range(3) for instruction in program[f"core{core}"]]
    assert {
        instruction["op"] for instruction in instructions if instruction.get("len", -1) == instruction.get("size")
    } == {"lldi", "lmv"}
    assert {instruction["rd"] == instruction["rs1"] for instruction in instructions if instruction["op"] == "send"} == {
        True
    }
    assert {tuple(instruction["offset"].values()) for instruction in instructions if "offset" in instruction} == {
        (0, 0)
    }


@pytest.mark.parametrize(
    ("define_outputs", "shape", "stage_name", "expected_message"),
    [
        (lambda x: ops.argmax(x, 1, name="A") + 1, (4, 8), "A", "argmax"),
        (lambda x: ops.max_pool(x, (2, 2), return_indices=True), (4, 4), "max_pool.indices.r0", "argmax"),
        (lambda x: tx.compute((4,), lambda i: tx.exp(x[i]), "E") + 1, (4,), "E", "no exp"),
        (lambda x: ops.sort(x, name="S"), (8,), "S", "sort"),
        (lambda x: tx.compute((4,), lambda i: 1 / x[i], "Q"), (4,), "Q", "no divide"),
        (lambda x: tx.compute((4,), lambda i: tx.where(x[i] > 1, x[i], 0), "W"), (4,), "W", "no compare"),
        (lambda x: tx.compute((4,), lambda i: x[x[i].astype("int8")], "G"), (4,), "G", "index depends on data"),
        (lambda x: tx.compute((4,), lambda i: x[i].astype("float64") + 1, "D"), (4,), "D", "float64"),
        (lambda x: tx.compute((4,), lambda i: x[i].astype("int32"), "I"), (4,), "I", "float32 to int32"),
        (lambda x: ops.sum(x, name="N"), (tx.size("n"),), "N", "size n"),
        (lambda x: create_weights(3) + 1, (tx.size("n"),), "X", "size n"),
        (lambda x: ops.matmul(x, create_weights((512, 128)), name="M") + 1, (1, 512), "M", "1,024 crossbars, and 256"),
        (lambda x: ops.max_pool(x, (3, 3), name="P"), (8, 64, 224, 224), "P", "the limit is 400,000"),
        (lambda x: tx.compute(x.shape, lambda i: x[i] + 1, "H"), (2**29,), "X", "global memory"),
    ],
)
def test_unsupported_program_error_names_stage_and_cause(define_outputs, shape, stage_name, expected_message):
    X = tx.placeholder(shape, name="X")
    with pytest.raises(
        tx.ScheduleError, match=f"(?s)^cannot build {stage_name} for PIM.*{expected_message}.*Legal instead"
    ):
        tx.build(define_outputs(X), [X], SMALL_TARGET)


@pytest.mark.parametrize(("image_size", "window_sizes"), [(180, [3, 5]), (100, [3] * 8)])
def test_oversized_program_is_rejected_before_emitting_all_instructions(image_size, window_sizes, monkeypatch):
    X = Y = tx.placeholder((1, 64, image_size, image_size))
    for window_size in window_sizes:
        Y = ops.max_pool(Y, (window_size, window_size), 1, 1)
    instruction_counter, original_create_instruction = itertools.count(), CodeBuilder.create_instruction
    monkeypatch.setattr(
        CodeBuilder,
        "create_instruction",
        lambda *args, **operands: (next(instruction_counter), original_create_instruction(*args, **operands))[1],
    )
    with pytest.raises(tx.ScheduleError, match="the limit is 400,000"):
        tx.build(Y, [X], "pim")
    assert next(instruction_counter) < 80_000


def test_manual_schedule_exceeding_resources_is_rejected():
    X = tx.placeholder((64, 64), name="X")
    schedule = tx.Schedule(ops.matmul(X, create_weights((64, 64)), name="M"))
    schedule["M"].vectorize("i0")
    with pytest.raises(tx.ScheduleError, match=r"(?s)M for PIM.*weights do not fit: core 0"):
        tx.build(schedule, [X], tx.PIM(4, 16, 32))
    with pytest.raises(tx.ScheduleError, match=r"(?s)local memory of core 0.*X, loaded: 16,384 bytes"):
        tx.build(schedule, [X], tx.PIM(local_memory=4096))
    large_input = tx.placeholder((2**24,))
    with pytest.raises(tx.ScheduleError, match="no branches"):
        tx.build(tx.Schedule(large_input + 1), [large_input], "pim")


def test_different_dtypes_of_same_width_are_rejected():
    X, Y = tx.placeholder((4,), "float32"), tx.placeholder((4,), "int32")
    with pytest.raises(tx.ScheduleError, match="one format for each width"):
        tx.build([X + 1, Y + 1], [X, Y], "pim")


@pytest.mark.parametrize(
    "target_options", [{"cores": 0}, {"crossbar": (1, 2, 3)}, {"local_memory": 1.5}, {"cores": True}]
)
def test_invalid_target_options_are_rejected(target_options):
    with pytest.raises(tx.ArgumentError, match=next(iter(target_options))):
        tx.PIM(**target_options)
