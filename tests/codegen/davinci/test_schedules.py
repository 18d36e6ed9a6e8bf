"""Manual schedules for DaVinci: the code generated for each primitive, rejected schedules, and listing comments."""

import re

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_arrays_match, create_placeholders, generate_array
from texpr import ops


def create_inputs(*shapes, dtype="float16"):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-4, 5, shape).astype(dtype) for shape in shapes]
    return arrays, create_placeholders(*arrays)


def build_and_check_kernel(s, inputs, arrays, core_count=2, tolerance=0):
    kernel = tx.build(s, inputs, tx.DaVinci(core_count))
    expected = tx.evaluate(s.outputs if s.returns_tuple else s.outputs[0], dict(zip(inputs, arrays)))
    assert_arrays_match(kernel(*arrays), expected, tolerance)
    return kernel


def create_vectorized_schedule(output):
    s = tx.Schedule(output)
    s[output].vectorize(s[output].axes[0])
    return s


def get_comment_values(kernel, key):
    return set(re.findall(rf"/// \\param {key} (.*)", kernel.listing(3)))


def test_vectorize_replaces_scalar_accesses_with_vector_instructions():
    arrays, (X,) = create_inputs((5, 64))
    Y = X * 2
    assert build_and_check_kernel(tx.Schedule(Y), [X], arrays).profile(*arrays).scalar_accesses == 2 * 5 * 64
    report = build_and_check_kernel(create_vectorized_schedule(Y), [X], arrays).profile(*arrays)
    assert report.scalar_accesses == 0 and report.instructions["vmuls"] >= 1


@pytest.mark.parametrize(
    ("shape", "index", "expected_pattern"),
    [
        ((4096,), np.s_[:], "1d_pattern"),
        ((40, 256), np.s_[:, :128], "2d_pattern"),
        ((64, 48), np.s_[:, :16], "partial_3d_pattern"),
        ((20, 9, 32), np.s_[:, :8, :16], "3d_pattern"),
    ],
)
def test_vector_pattern_is_selected_by_cost(shape, index, expected_pattern):
    arrays, (X,) = create_inputs(shape)
    P = tx.compute(shape, lambda *indices: X[indices] + 1, name="P")
    Y = tx.compute(arrays[0][index].shape, lambda *indices: tx.abs(P[indices]), name="Y")
    s = tx.Schedule([Y, tx.compute(shape, lambda *indices: P[indices], name="Z")])
    s["P"].buffer("ub")
    for name in "PYZ":
        s[name].vectorize("i0")
    assert re.search(
        rf"Insn_name vabs\n.*\n.*\n.*Pattern {expected_pattern}\n", build_and_check_kernel(s, [X], arrays).listing(2)
    )


def test_instruction_is_split_when_field_overflows():
    arrays, (X, wide_input, tall_input) = create_inputs((40_000,), (3, 2_200_000), (4200, 32))
    assert (
        build_and_check_kernel(create_vectorized_schedule(X + 1), [X], arrays[:1])
        .profile(arrays[0])
        .instructions["vadds"]
        >= 2
    )
    assert (
        build_and_check_kernel(create_vectorized_schedule(wide_input[:, :32]), [wide_input], arrays[1:2])
        .profile(arrays[1])
        .instructions["copy_gm_to_ubuf"]
        == 3
    )
    assert (
        build_and_check_kernel(create_vectorized_schedule(tall_input[:, :16]), [tall_input], arrays[2:])
        .profile(arrays[2])
        .instructions["copy_gm_to_ubuf"]
        == 2
    )


def test_stride_above_field_limit_uses_address_registers():
    arrays, (X,) = create_inputs((16, 4200))
    P = tx.compute(X.shape, lambda i, j: X[i, j], name="P")
    s = create_vectorized_schedule(tx.compute((16, 16), lambda i, j: P[i, j] + P[i, j + 4176], name="Y"))
    s["P"].buffer("ub")
    assert "scatter_vadd" in build_and_check_kernel(s, [X], arrays).listing()


@pytest.mark.parametrize("length", [1, 3, 15, 17, 40])
@pytest.mark.parametrize("is_parallel", [False, True])
def test_unaligned_row_store_preserves_adjacent_rows(length, is_parallel):
    arrays, (X,) = create_inputs((7, length))
    s = tx.Schedule(tx.compute(X.shape, lambda i, j: X[6 - i, j] + 1, name="Y"))
    s["Y"].vectorize("j")
    if is_parallel:
        s["Y"].parallel("i")
    expected = {"head overlap"} if length > 16 else {"tail overlap"} if length > 2 and not is_parallel else set()
    assert get_comment_values(build_and_check_kernel(s, [X], arrays, core_count=4), "Overlap_optimize") == expected


@pytest.mark.parametrize("column_shape", [(), (3,), (5, 21)])
def test_atomic_add_reduces_across_cores(column_shape):
    arrays, (X,) = create_inputs((203, *column_shape), dtype="float32")
    s = tx.Schedule(ops.sum(X, 0, name="Y"))
    outer_axis, inner_axis = s["Y"].split(s["Y"].axes[-1], 16)
    s["Y"].reorder(outer_axis, inner_axis, *s["Y"].axes[:-2])
    s["Y"].tensorize(outer_axis, "atomic_add")
    assert get_comment_values(build_and_check_kernel(s, [X], arrays, core_count=5), "Atomic_add") == {"enable"}


def test_tril_computes_vector_masks_at_runtime():
    arrays, (X,) = create_inputs((200, 208))
    kernel = build_and_check_kernel(create_vectorized_schedule(ops.tril(tx.abs(X), name="Y")), [X], arrays)
    assert re.search(r"set_vector_mask\(.*<<", kernel.listing())


def test_copy_preserves_sign_of_zero():
    X, x = tx.placeholder((3, 20), "float16"), np.full((3, 20), -0.0, "float16")
    kernel = tx.build(create_vectorized_schedule(ops.pad(X, ((0, 0), (0, 30)))), [X], "davinci")
    assert np.signbit(kernel(x)[:, :20]).all()


def test_double_buffering_overlaps_pipes():
    arrays, (X,) = create_inputs((64, 4096))
    cycle_counts = []
    for is_double_buffered in (False, True):
        s = tx.Schedule(tx.compute(X.shape, lambda i, j: tx.exp(X[i, j]), name="Y"))
        s["Y"].vectorize("j")
        cache_stage = s["Y"].cache_read(X, "ub")
        cache_stage.compute_at("Y", "i")
        cache_stage.buffer("ub", double=is_double_buffered)
        cycle_counts.append(build_and_check_kernel(s, [X], arrays, 1, 1e-3).profile(*arrays).cycles)
    assert cycle_counts[1] < 0.7 * cycle_counts[0]


@pytest.mark.parametrize("shape", [(64, 96, 48), (50, 70, 37)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_matmul_supports_explicit_caches_in_all_scopes(shape, is_transposed):
    m, k, n = shape
    arrays, (A, B) = create_inputs((m, k), (n, k) if is_transposed else (k, n))
    r = tx.reduce_axis(k, "k")
    C = tx.compute((m, n), lambda i, j: tx.sum(A[i, r] * (B[j, r] if is_transposed else B[r, j]), r), name="C")
    s = tx.Schedule(C)
    accumulator_stage = s[C].cache_write("l0c")
    _, jo, ii, _ = s[C].tile("i", "j", 32, 32)
    s[C].vectorize(ii)
    accumulator_stage.compute_at(C, jo)
    ko, ki = accumulator_stage.split("k", 32)
    io, column_tile_axis, ii, ji = accumulator_stage.tile("i", "j", 16, 16)
    accumulator_stage.reorder(ko, io, column_tile_axis, ii, ji, ki)
    for X, scope in ((A, "l0a"), (B, "l0b")):
        l1_cache = accumulator_stage.cache_read(X, "l1")
        l1_cache.compute_at(accumulator_stage, ko)
        accumulator_stage.cache_read(l1_cache, scope).compute_at(accumulator_stage, column_tile_axis)
    accumulator_stage.tensorize(ii, "mad")
    listing = build_and_check_kernel(s, [A, B], arrays).listing()
    assert all(
        expected_text in listing
        for expected_text in ("load_cbuf_to_ca", "load_cbuf_to_cb", "mad(", "CRMODE_F32toF16_NONE")
    )


def test_tensorize_inserts_missing_copies():
    arrays, (A, B) = create_inputs((3, 20, 40), (3, 40, 30))
    s = tx.Schedule(ops.matmul(A, B, name="C"))
    s["C"].tensorize("i1", "mad")
    assert build_and_check_kernel(s, [A, B], arrays).profile(*arrays).instructions["mad"] == 3


def test_relu_is_fused_into_l0c_copy():
    arrays, (A, B) = create_inputs((32, 32), (32, 32))
    assert (
        "CRMODE_F32toF16_RELU"
        in build_and_check_kernel(tx.auto_schedule(tx.maximum(A @ B, 0), "davinci"), [A, B], arrays).listing()
    )


def test_iou_instructions_are_used_only_with_tensorize():
    rng = np.random.default_rng(0)
    arrays = [
        np.hstack([rng.integers(0, 12, (box_count, 2)), rng.integers(8, 25, (box_count, 2))]).astype("float16")
        for box_count in (37, 21)
    ]
    A, B = create_placeholders(*arrays)
    assert "viou" not in tx.build(ops.iou(A, B), [A, B], "davinci").listing()
    s = tx.Schedule(ops.iou(A, B, name="Y"))
    s["Y"].tensorize("i", "viou")
    assert {"viou", "vrpac", "vaadd"} <= build_and_check_kernel(s, [A, B], arrays, tolerance=1e-3).profile(
        *arrays
    ).instructions.keys()


@pytest.mark.parametrize("box_count", [5, 16, 300])
def test_rpn_cor_matches_suppression_recurrence(box_count):
    overlap_matrix = np.random.default_rng(0).random((box_count, box_count)) < 2 / box_count
    M, i = tx.placeholder(overlap_matrix.shape, "bool"), tx.reduce_axis(box_count, "i")
    s = tx.Schedule(
        tx.recurrence(
            (box_count,),
            lambda previous_flags, j: tx.any(M[j, i] & ~previous_flags[i], i, where=i < j),
            "bool",
            "suppressed",
        )
    )
    s["suppressed"].tensorize("j", "rpn_cor")
    assert build_and_check_kernel(s, [M], [overlap_matrix]).profile(overlap_matrix).instructions["rpn_cor_diag"] == -(
        -box_count // 16
    )


@pytest.mark.parametrize("intrinsic_name", ["mad", "viou", "vrpac", "vaadd", "set_cmpmask", "rpn_cor", "atomic_add"])
def test_tensorize_mismatch_error_names_intrinsic(intrinsic_name):
    X, k = tx.placeholder((16, 16)), tx.reduce_axis(16, "k")
    s = tx.Schedule(tx.compute((16, 16), lambda i, j: tx.sum(X[i, k] * X[k, j], k), name="C"))
    s["C"].tensorize("i", intrinsic_name)
    with pytest.raises(
        tx.ScheduleError, match=rf"cannot tensorize .*C with {intrinsic_name}\n  (The stage|The float32|It is)"
    ):
        tx.build(s, [X], "davinci")
    with pytest.raises(tx.ScheduleError, match=f"with {intrinsic_name} on the host"):
        tx.build(s, [X])


def test_ub_overflow_error_lists_buffers():
    X = tx.placeholder((50_000,))
    P, Q = ops.reshape(X + 1, [-1], "P"), tx.compute(X.shape, lambda i: X[i] * 2, name="Q")
    s = tx.Schedule(P + Q)
    for name in "PQ":
        s[name].buffer("ub")
    with pytest.raises(tx.ScheduleError, match=r"(?s)UB, which has 262,144 bytes.*P: 200,000 bytes.*Q: 200,000 bytes"):
        tx.build(s, [X], "davinci")


def test_buffers_with_disjoint_live_intervals_share_memory():
    arrays, (X,) = create_inputs((30_000,), dtype="float32")
    tensors = [X]
    for _ in range(6):
        tensors.append(tensors[-1] + 1)
    s = tx.Schedule(tensors[-1])
    for tensor in tensors[1:]:
        s[tensor].vectorize("i0")
    for tensor in tensors[1:-1]:
        s[tensor].buffer("ub")
    assert build_and_check_kernel(s, [X], arrays).profile(*arrays).peak_memory["ub"] <= 240_000


def test_unsupported_program_error_names_stage_and_operation():
    X, symbolic_input = tx.placeholder((4,), "float64"), tx.placeholder((tx.size("n"),))
    with pytest.raises(tx.ScheduleError, match=r"Y for DaVinci\n.*no float64 pow"):
        tx.build(tx.compute((4,), lambda i: X[i] ** X[0], name="Y"), [X], "davinci")
    with pytest.raises(tx.ScheduleError, match="size n"):
        tx.build(symbolic_input + 1, [symbolic_input], "davinci")
    for scope in ("l0a", "l0b", "l0c"):
        s = tx.Schedule(X * 2 + 1)
        s["mul"].buffer(scope)
        with pytest.raises(tx.ScheduleError, match=f"cannot keep mul in {scope.upper()}"):
            tx.build(s, [X], "davinci")
    with pytest.raises(tx.ArgumentError, match="from 1 to 32"):
        tx.DaVinci(33)


def test_kernel_checks_indices_and_angles_at_runtime():
    X, I = tx.placeholder((5,)), tx.placeholder((2,), "int32")  # noqa: E741
    kernel, x = tx.build(tx.sin(ops.take(X, I)), [X, I], "davinci"), np.float32([0, 1, 2, 3, 1e9])
    with pytest.raises(tx.BoundsError, match="at index 7, but its extent is 5"):
        kernel(x, np.int32([0, 7]))
    with pytest.raises(tx.ArgumentError, match="angles up to"):
        kernel(x, np.int32([0, 4]))


def test_calling_convention_matches_host():
    x = np.arange(40, dtype="float32")
    X, W = tx.placeholder((40,)), tx.constant(x * 2)
    kernel = tx.build(X[::-1] + W, [X], "davinci")
    expected = x[::-1] + 2 * x
    assert_arrays_match(kernel(np.repeat(x, 2)[::2]), expected)
    assert kernel(x, out=x) is x and (x == expected).all()
    with pytest.raises(tx.ArgumentError, match="argument 1"):
        kernel(x[:5])


def test_listing_runs_standalone_on_any_core_count():
    x = generate_array(np.random.default_rng(0), (40, 300), "float16")
    X = tx.placeholder(x.shape, x.dtype)
    Y = ops.max(X * tx.constant(x[0]), 0) + ops.max(X)
    kernel = tx.build(Y, [X], "davinci")
    for core_count, comment_level in [(1, 0), (5, 1), (32, 3)]:
        y = np.zeros(300, "float16")
        tx.emulate(kernel.listing(comment_level), [x, y], core_count)
        assert_arrays_match(y, tx.evaluate(Y, {X: x}))


def test_comment_level_selects_comment_keys():
    X = tx.placeholder((8, 1000), "float16")
    kernel = tx.build(ops.softmax(X), [X], tx.DaVinci(1))
    keys_by_level = [
        set(re.findall(r"\\param (\w+)", kernel.listing(comments=comment_level))) for comment_level in range(4)
    ]
    assert keys_by_level[0] == set() and keys_by_level[1] == {"Bisect_optimize", "Overlap_optimize"}
    assert keys_by_level[2] - keys_by_level[1] >= {"Insn_name", "Insn_type", "Compute_type", "Pattern"}
    assert keys_by_level[3] - keys_by_level[2] == {"Mask_rate", "Alignment", "Contain_tail"}
    with pytest.raises(tx.ArgumentError, match="from 0 to 3"):
        kernel.listing(4)


def test_names_are_escaped_in_listing():
    names = ["half", "*/ trap(1); /*", "vadd\n", "é", "x", "x", "9"]
    inputs = [tx.placeholder((20,), name=name) for name in names]
    Y = tx.compute((20,), lambda i: sum(X[i] for X in inputs), name='"); }')
    assert (tx.build(Y, inputs, "davinci")(*[np.ones(20, "float32")] * 7) == 7).all()


@pytest.mark.parametrize(
    "define_outputs",
    [lambda X: tx.exp(X) * X + 1, ops.softmax, lambda X: ops.argmax(X, 1), lambda X: X @ X.T, ops.sort],
)
def test_emulator_detects_removed_flags_and_barriers(define_outputs):
    x = generate_array(np.random.default_rng(0), (300, 500), "float16")
    X = tx.placeholder(x.shape, x.dtype)
    kernel = tx.build(define_outputs(X), [X], tx.DaVinci(1))
    listing, expected = kernel.listing(), kernel(x)

    def is_hazard_reported(modified_listing):
        output_array = np.zeros_like(expected)
        try:
            tx.emulate(modified_listing, [x, output_array])
        except tx.EmulationError as error:
            return bool(re.search("missing (flag|barrier)", str(error)))
        np.testing.assert_array_equal(output_array, expected)
        return False

    pipe_pairs = set(re.findall(r"set_flag\((\w+, \w+),", listing))
    reported_pairs = {
        pipe_pair
        for pipe_pair in pipe_pairs
        if is_hazard_reported(re.sub(rf"(set|wait)_flag\({pipe_pair},.*", "", listing))
    }
    assert len(reported_pairs) >= 0.6 * len(pipe_pairs) and any(
        pipe_pair.startswith("PIPE_MTE2") for pipe_pair in reported_pairs
    )
    assert is_hazard_reported(listing.replace("pipe_barrier(PIPE_V);", ""))


@pytest.mark.parametrize(
    ("expected_text", "dtype", "define_outputs"),
    [
        ("vmla(", "float32", lambda x, y: tx.abs(x * y + tx.abs(x))),
        ("vmadd(", "float32", lambda x, y: tx.abs(tx.abs(x) * y + x)),
        ("vaxpy(", "float32", lambda x, y: tx.abs(x * 3 + tx.abs(y))),
        ("vtranspose(", "float16", lambda x, y: x.T),
        ("scatter_vnchwconv_b16(", "float32", lambda x, y: x.T),
        ("vrelu(", "float16", lambda x, y: tx.maximum(x, 0)),
        ("vsel(", "float16", lambda x, y: tx.where(x < y, x, 1)),
        ("vcadd(", "float32", lambda x, y: ops.sum(x, 1)),
        ("2d_block_pattern", "float16", lambda x, y: ops.max(x, 1)),
        ("vcmin(", "float16", lambda x, y: ops.argmin(x)),
        ("vmrgsort4(", "float16", lambda x, y: ops.topk(ops.reshape(x, [-1]), 5)),
        ("img2col_cbuf_to_ca(", "float16", lambda x, y: ops.conv(x[None, None], y[:, None, None, :3])),
    ],
)
def test_compiler_emits_each_instruction_class(expected_text, dtype, define_outputs):
    arrays, inputs = create_inputs((16, 16), (16, 16), dtype=dtype)
    assert expected_text in build_and_check_kernel(
        tx.auto_schedule(define_outputs(*inputs), tx.DaVinci(1)), inputs, arrays, 1
    ).listing(2)


def test_atomic_sum_follows_zero_initialization_when_ub_buffer_is_live_across_both():
    arrays, (X,) = create_inputs((40, 8), dtype="float32")
    P = tx.compute(X.shape, lambda i, j: X[i, j] + 1, name="P")
    s = tx.Schedule(ops.sum(P, 0, name="Y"))
    s[P].buffer("ub")
    s["Y"].reorder(*s["Y"].axes[::-1])
    s["Y"].tensorize(s["Y"].axes[0], "atomic_add")
    build_and_check_kernel(s, [X], arrays, core_count=4)


def test_vectorize_supports_non_affine_index_factor():
    X = tx.placeholder((21, 40))
    Y = tx.compute(X.shape, lambda i, j: X[i, j] * tx.minimum(i % 5 + i // 7, 3))
    build_and_check_kernel(create_vectorized_schedule(Y), [X], [np.ones(X.shape, "float32")])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "bool"])
def test_unaligned_byte_rows_are_copied_without_scalar_accesses(dtype):
    x = generate_array(np.random.default_rng(0), (20, 45), dtype)
    (X,) = create_placeholders(x)
    assert (
        build_and_check_kernel(create_vectorized_schedule(ops.pad(X, ((0, 0), (0, 19)))), [X], [x])
        .profile(x)
        .scalar_accesses
        == 0
    )
