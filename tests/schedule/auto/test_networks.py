"""Chains of contractions: their layouts, epilogues, groups and repeated layers."""

import numpy as np
import pytest

import texpr as tx
from tests.support import (
    RUNNABLE_HOSTS,
    assert_arrays_match,
    check_all_schedules,
    create_placeholders,
    run_all_schedules,
    select_random_cases,
)
from texpr import ops


def generate_small_integers(rng, *shape):
    return rng.integers(-1, 2, shape).astype("float32")


def create_conv_layer(rng, x, filter_count, kernel_size=1, stride=1, group_count=1):
    weights = tx.constant(
        generate_small_integers(rng, filter_count, x.shape[1] // group_count, kernel_size, kernel_size)
    )
    convolution = ops.conv(
        x, weights, tx.constant(generate_small_integers(rng, filter_count)), stride, kernel_size // 2, group=group_count
    )
    return tx.clip(convolution, 0, 3)


def shuffle_channels(x, group_count):
    batch_size, channel_count, *spatial_shape = x.shape
    return ops.reshape(
        ops.transpose(
            ops.reshape(x, (batch_size, group_count, channel_count // group_count, *spatial_shape)), (0, 2, 1, 3, 4)
        ),
        x.shape,
    )


def generate_network(seed, x):
    rng = np.random.default_rng(seed)
    x = create_conv_layer(rng, x, 4 * int(rng.integers(3, 20)), 3)
    for _ in range(3):
        channel_count, kernel_size, stride = x.shape[1], int(rng.choice([1, 3])), int(rng.choice([1, 1, 2]))
        x = [
            lambda x: create_conv_layer(rng, x, 4 * int(rng.integers(3, 20)), kernel_size, stride),  # noqa: B023
            lambda x: create_conv_layer(rng, x, 4 * int(rng.integers(3, 40)), kernel_size, stride, group_count=4),  # noqa: B023
            lambda x: create_conv_layer(
                rng,
                shuffle_channels(x, 4),
                channel_count,  # noqa: B023
                3,
                stride,  # noqa: B023
                group_count=channel_count,  # noqa: B023
            ),
            lambda x: x + create_conv_layer(rng, create_conv_layer(rng, x, 16), channel_count, 3),  # noqa: B023
            lambda x: ops.concatenate(
                [create_conv_layer(rng, x, 20), create_conv_layer(rng, x, 32, 3), ops.max_pool(x, (3, 3), 1, 1)], 1
            ),
        ][rng.integers(5)](x)
    flattened_features = ops.reshape(x, (x.shape[0], -1))
    return (
        flattened_features @ tx.constant(generate_small_integers(rng, flattened_features.shape[1], 7))
        if seed % 2
        else x
    )


@pytest.mark.parametrize("seed", select_random_cases(range(10)))
def test_random_network_matches_reference_interpreter(seed):
    x = generate_small_integers(np.random.default_rng(seed), 1 + seed % 3 // 2, 3, 5 + seed, 9)
    expected, *results = run_all_schedules(
        lambda X: generate_network(seed, X), x, targets=[RUNNABLE_HOSTS[-seed % len(RUNNABLE_HOSTS)]]
    )
    for result in results:
        assert_arrays_match(result, expected)


def test_convolution_chain_stores_each_activation_once_and_emits_no_gather():
    rng, X = np.random.default_rng(0), tx.placeholder((1, 3, 14, 14))
    input_layer = create_conv_layer(rng, X, 64, 3)
    grouped_layer = create_conv_layer(rng, input_layer, 128, group_count=4)
    result = ops.mean(create_conv_layer(rng, shuffle_channels(grouped_layer, 4), 128, 3, group_count=128), (2, 3))
    report, host = tx.auto_schedule(result, tx.Host(cpu="x86-64-v4")).explain(), tx.Host(cpu="x86-64-v4")
    assert report["minimum"].buffer_shape == (1, 14, 14, 64)
    assert report["minimum_1.groups"].buffer_shape == (1, 14, 14, 4, 32)
    assert all(np.prod(report[name].buffer_shape) <= 32 * 16 for name in ("conv.r0", "conv_1.r0.groups"))
    assert "masked.gather" not in tx.build(result, [X], host).listing()


@pytest.mark.parametrize("shapes", [[(0, 70), (90, 70)], [(40, 0), (90, 0)], [(40, 70), (0, 70)]])
def test_matmul_with_empty_axis_matches_numpy(shapes):
    a, b = (np.ones(shape, "float32") for shape in shapes)
    check_all_schedules(lambda A, B: A @ B.T + 1, [a, b], a @ b.T + 1)


def test_identical_layers_are_compiled_once():
    def count_functions_and_multiply_adds(layer_count):
        rng, X = np.random.default_rng(0), tx.placeholder((1, 32, 8, 8))
        x, y = generate_small_integers(rng, *X.shape), X
        for _ in range(layer_count):
            y = create_conv_layer(rng, y, 32, 3)
        kernel = tx.build(y, [X])
        assert_arrays_match(kernel(x), tx.evaluate(y, {X: x}))
        return kernel.listing().count("define "), kernel.listing().count("@llvm.fmuladd")

    four_layer_counts, twelve_layer_counts = count_functions_and_multiply_adds(4), count_functions_and_multiply_adds(12)
    assert four_layer_counts == twelve_layer_counts and all(four_layer_counts)


def test_loop_nests_with_different_constants_or_operands_are_not_shared():
    x, y = np.arange(40, dtype="float32"), np.ones(40, "float32")
    X, Y = create_placeholders(x, y)
    outputs = [X * 0.0 - Y, X * -0.0 - Y * 0.0, Y * 0.0 - X, X * 0.0 - X, X * 0.0, X * -0.0]
    for result, expected in zip(tx.build(tx.Schedule(outputs), [X, Y])(x, y), tx.evaluate(outputs, {X: x, Y: y})):
        assert result.tobytes() == expected.tobytes()


@pytest.mark.parametrize("group_size", [1, 3, 4, 12, 50])
def test_regroup_accepts_any_group_size(group_size):
    x = generate_small_integers(np.random.default_rng(group_size), 12, 5)
    (X,) = create_placeholders(x)
    s = tx.Schedule(row_sums := ops.sum(X, 1, name="row_sums"))
    grouped_stage = s[row_sums].regroup("i0", group_size)
    assert [axis.extent for axis in grouped_stage.axes] == [-(-12 // group_size), min(group_size, 12), 5]
    assert_arrays_match(tx.build(s, [X])(x), x.sum(1))


def test_regroup_rejects_reduction_axis_and_sort_stage():
    X = tx.placeholder((6, 5))
    with pytest.raises(tx.ScheduleError, match="spatial axes are: i0"):
        tx.Schedule(ops.sum(X, 1, name="row_sums"))["row_sums"].regroup("k1", 2)
    with pytest.raises(tx.ScheduleError, match="depend on one another"):
        tx.Schedule(ops.sort(X, name="sorted"))["sorted"].regroup("i0", 2)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize(("row_count", "column_count"), [(2, 64), (3, 17), (4, 34), (8, 100)])
def test_interleaving_reads_stay_in_bounds(dtype, row_count, column_count):
    x = np.arange(row_count * column_count).astype(dtype).reshape(row_count, column_count)
    check_all_schedules(
        lambda X: tx.compute((x.size,), lambda i: X[i % row_count, i // row_count]),
        [x],
        x.T.ravel(),
        targets=RUNNABLE_HOSTS,
    )


def test_large_program_links_multiple_objects_and_profiles_all_stages(monkeypatch):
    monkeypatch.setenv("TEXPR_CACHE_BYTES", "0")
    rng, X = np.random.default_rng(0), tx.placeholder((1, 8, 12, 12))
    x, y = generate_small_integers(rng, *X.shape), X
    for filter_count in range(16, 96, 4):
        y = create_conv_layer(rng, y, filter_count, 3)
    kernel = tx.build(y, [X])
    assert len(kernel._executable.compiled_code.object_files) > 2
    assert_arrays_match(kernel(x), tx.evaluate(y, {X: x}))
    assert sum(seconds > 0 for seconds in kernel.profile(x).stages.values()) >= 20
    assert "texpr.kernel" in kernel.assembly()


def test_temporaries_share_memory_only_when_live_intervals_are_disjoint():
    rng, X = np.random.default_rng(0), tx.placeholder((20_000,), "int32")
    x, tensors = rng.integers(-9, 9, X.shape, "int32"), [X]

    def combine_tensors(a, b, element_count):
        return tx.compute((element_count,), lambda i: a[i * 7 % a.shape[0]] * 3 + b[i * 3 % b.shape[0]])

    for element_count in rng.integers(17_000, 60_000, 24):
        tensors.append(
            combine_tensors(tensors[-1], tensors[-int(rng.integers(1, 6)) % len(tensors)], int(element_count))
        )
    assert_arrays_match(tx.build(tx.Schedule(tensors[-1]), [X])(x), tx.evaluate(tensors[-1], {X: x}))
