import json
import math

import numpy as np
import pytest

import texpr as tx
from tests.guard_pages import copy_with_guard_pages
from tests.support import RUNNABLE_HOSTS, assert_arrays_match, check_all_schedules, create_float32_array, nan
from texpr import ops


def generate_small_integers(shape):
    return np.random.default_rng(0).integers(-5, 6, shape).astype("float32")


def run_schedule(s, X, x, target="host"):
    return tx.build(s, [X], target)(copy_with_guard_pages(x))


def get_rejection_message(s, apply_primitive):
    initial_nest = tx.lower(s)
    with pytest.raises(tx.ScheduleError) as exception_info:
        apply_primitive()
    assert tx.lower(s) == initial_nest
    return str(exception_info.value)


def test_reduction_in_partial_tile_guards_initialization():
    X, k, x = tx.placeholder((101, 101)), tx.reduce_axis(101), generate_small_integers((101, 101))
    row_sums = tx.compute((101,), lambda i: tx.sum(X[i, k], k))
    s = tx.Schedule(tx.compute((101,), lambda i: row_sums[i], name="Y"))
    s[row_sums].compute_at("Y", s["Y"].split("i", 100)[1])
    assert_arrays_match(run_schedule(s, X, x), x.sum(1))


def test_compute_at_supports_unrelated_split_factors():
    X, x = tx.placeholder((48,)), generate_small_integers(48)
    P = tx.compute((48,), lambda i: X[i])
    s = tx.Schedule(tx.compute((48,), lambda i: P[i], name="Y"))
    s[P].split("i", 10)
    s[P].compute_at("Y", s["Y"].split("i", 32)[0])
    assert_arrays_match(run_schedule(s, X, x), x)


@pytest.mark.parametrize("element_count", [128, 77, 1000])
def test_vectorized_reduction_axis_sums_all_elements(element_count):
    X = tx.placeholder((element_count,))
    s = tx.Schedule(ops.sum(X, name="Y"))
    s["Y"].vectorize("k")
    assert run_schedule(s, X, np.ones(element_count, "float32")) == element_count


def test_parallel_reduction_axis_is_rejected_with_rfactor_suggestion():
    A = tx.placeholder((8, 8))
    s = tx.Schedule(ops.matmul(A, A, name="C"))
    message = get_rejection_message(s, lambda: s["C"].parallel("k"))
    assert "k=0 and k=1" in message and 's["C"].rfactor("k").parallel("k")' in message
    s["C"].rfactor("k").parallel("k")
    x = generate_small_integers((8, 8))
    assert_arrays_match(run_schedule(s, A, x), x @ x)


@pytest.mark.parametrize("axis", ["k.outer", "k.inner.outer", "k.inner.inner"])
def test_rfactor_supports_nested_splits(axis):
    X, x = tx.placeholder((13, 47)), generate_small_integers((13, 47))
    s = tx.Schedule(ops.sum(X, 1, name="Y"))
    s["Y"].split("i0", 4)
    s["Y"].split(s["Y"].split("k", 10)[1], 3)
    partial_sum_stage = s["Y"].rfactor(axis)
    assert [a.name for a in partial_sum_stage.axes if not a.is_reduction] == ["i0", axis]
    assert_arrays_match(run_schedule(s, X, x), x.sum(1))


@pytest.mark.parametrize(("split_factor", "expected_footprint"), [(12, (2, 6)), (4, (2, 6)), (3, (1, 3))])
def test_footprint_of_fused_and_split_loop_is_bounding_box(split_factor, expected_footprint):
    X, x = tx.placeholder((12, 6)), generate_small_integers((12, 6))
    P = tx.compute((12, 6), lambda i, j: X[i, j] + 1, name="P")
    s = tx.Schedule(tx.compute((12, 6), lambda i, j: P[i, j] * 2, name="Y"))
    s[P].compute_at("Y", s["Y"].split(s["Y"].fuse("i", "j"), split_factor)[0])
    assert s.explain()["P"].footprint == expected_footprint
    assert_arrays_match(run_schedule(s, X, x), (x + 1) * 2)


def test_overapproximated_footprint_raises_no_bounds_error():
    T, Index = tx.placeholder((3,)), tx.placeholder((4, 4), "int64")
    P = tx.compute((4, 4), lambda i, j: T[Index[i, j]])
    s = tx.Schedule(tx.compute((4,), lambda i: P[i, i]))
    assert_arrays_match(
        tx.build(s, [T, Index])(create_float32_array([1, 2, 3]), np.where(np.eye(4), 2, 99)),
        create_float32_array([3] * 4),
    )


@pytest.mark.parametrize("split_axis", ["h", "w"])
def test_store_root_with_compute_at_split_loop_matches_numpy(split_axis):
    X, x, a, b = tx.placeholder((23, 21)), generate_small_integers((23, 21)), tx.reduce_axis(5), tx.reduce_axis(5)
    P = tx.compute(X.shape, lambda h, w: X[h, w] * 2)
    s = tx.Schedule(tx.compute((19, 17), lambda h, w: tx.sum(P[h + a, w + b], [a, b]), name="Y"))
    s[P].compute_at("Y", s["Y"].split(split_axis, 4)[1])
    s[P].store_root()
    assert_arrays_match(run_schedule(s, X, x), np.lib.stride_tricks.sliding_window_view(x * 2, (5, 5)).sum((2, 3)))


def test_non_associative_reducer_preserves_term_order():
    subtraction_reducer, k = tx.reducer(lambda acc, x: acc - x, 0), tx.reduce_axis(64, "k")
    check_all_schedules(lambda X: subtraction_reducer(X[k], k), [np.ones(64, "float32")], create_float32_array(-64))
    s = tx.Schedule(tx.compute((), lambda: subtraction_reducer(tx.placeholder((64,))[k], k), name="Y"))
    outer_axis, inner_axis = s["Y"].split(k, 8)
    assert "(k=8) before (k=1)" in get_rejection_message(s, lambda: s["Y"].reorder(inner_axis, outer_axis))
    for primitive in (s["Y"].vectorize, s["Y"].rfactor, s["Y"].tree, s["Y"].parallel):
        assert "associative" in get_rejection_message(s, lambda primitive=primitive: primitive(inner_axis))


def test_negative_modulo_index_matches_python():
    check_all_schedules(
        lambda X: tx.compute((4,), lambda i: X[(i - 1) % 4]),
        [create_float32_array([0, 1, 2, 3])],
        create_float32_array([3, 0, 1, 2]),
    )


def define_blur(X, name):
    return tx.compute((X.shape[0] - 2, X.shape[1]), lambda y, x: X[y, x] + X[y + 1, x] + X[y + 2, x], name=name)


def test_sliding_window_folds_storage_of_three_stage_blur():
    X, x = tx.placeholder((300, 50)), generate_small_integers((300, 50))
    s = tx.Schedule(define_blur(define_blur(define_blur(X, "A"), "B"), "C"))
    tile_axis, row_axis = s["C"].split("y", 100)
    s["C"].parallel(tile_axis)
    for name in "ABC":
        s[name].vectorize("x")
    for name in "AB":
        s[name].compute_at("C", row_axis)
        s[name].store_at("C", tile_axis)
    report = s.explain()
    assert (report["A"].buffer_shape, report["B"].buffer_shape) == ((8, 50), (4, 50))
    assert report["A"].recomputation < 1.1
    assert_arrays_match(run_schedule(s, X, x), compute_expected_blur(compute_expected_blur(compute_expected_blur(x))))


def compute_expected_blur(x):
    return x[:-2] + x[1:-1] + x[2:]


def test_illegal_compute_at_error_lists_legal_loop_levels():
    X = tx.placeholder((10, 8))
    A = define_blur(X, "A")
    B = tx.compute((8, 8), lambda y, x: A[y, x] * 2, name="B")
    s = tx.Schedule(tx.compute((8, 8), lambda y, x: A[y, x] + B[y, x], name="C"))
    s[B].compute_at("C", "y")
    s[A].compute_at("C", "x")
    with pytest.raises(tx.ScheduleError, match=r'B reads A\[y, x\] outside.*\n.*s\["A"\].compute_at\("C", "y"\)'):
        tx.lower(s)
    s[A].compute_at("C", "y")
    assert_arrays_match(
        run_schedule(s, X, generate_small_integers((10, 8))),
        compute_expected_blur(generate_small_integers((10, 8))) * 3,
    )


def test_compute_with_fuses_loops_of_unequal_extent():
    X, x = tx.placeholder((9, 40), name="X"), generate_small_integers((9, 40))
    k, r = tx.reduce_axis(40, "k"), tx.reduce_axis(33, "r")
    row_sums, row_maxima = (
        tx.compute((9,), lambda i: tx.sum(X[i, k], k)),
        tx.compute((7,), lambda i: tx.max(X[i, r], r)),
    )
    s = tx.Schedule([row_sums, row_maxima])
    s[row_maxima].compute_with(row_sums, k)
    s[row_sums].vectorize(k)
    assert tx.lower(s).count("for k in vectorized(40)") == 1 and "for r in range" not in tx.lower(s)
    assert_arrays_match(run_schedule(s, X, x), (x.sum(1), x[:7, :33].max(1)))


def create_pool_schedule():
    X = tx.placeholder((2, 21, 45), name="X")
    return X, tx.Schedule(ops.max_pool(X, (3, 3), 2, 1, name="Y"))


@pytest.mark.parametrize("target", RUNNABLE_HOSTS)
@pytest.mark.parametrize("axis", ["i0", "i1", "i2.outer"])
def test_speculate_preserves_result(axis, target):
    X, s = create_pool_schedule()
    x = generate_small_integers(X.shape)
    x[1, ::7, ::13] = nan
    expected = run_schedule(s, X, x)
    s["Y"].separate("kh").compute_at("Y", s["Y"].split("i2", 8)[0])
    s["Y"].vectorize("i2.inner")
    s["Y"].speculate(axis)
    assert "fast_max" in tx.lower(s, optimised=True)
    assert_arrays_match(run_schedule(s, X, x, target), expected)


@pytest.mark.parametrize("axes", [None, ["i0", "i1", "kh", "kw", "i2"]])
def test_cache_read_with_fill_removes_consumer_guards(axes):
    X, s = create_pool_schedule()
    x = generate_small_integers(X.shape)
    expected = run_schedule(s, X, x)
    cache_stage = s["Y"].cache_read(X, axes=axes, fill=-math.inf)
    assert s.explain()[cache_stage.name].buffer_shape == ((2, 11, 3, 3, 23) if axes else (2, 23, 47))
    assert "for kw in range(3):\n" in tx.lower(s).split("Y.acc = -inf")[1]
    assert_arrays_match(run_schedule(s, X, x), expected)


def test_storage_layout_and_prefetch_preserve_result():
    X, x = tx.placeholder((12, 10), name="X"), generate_small_integers((12, 10))
    s = tx.Schedule(define_blur(define_blur(X, "A"), "B"))
    outer_axis, inner_axis = s["A"].split_storage("x", 4)
    s["A"].reorder_storage(outer_axis, "y", inner_axis)
    s["A"].prefetch(X, "y", 50)
    assert s.explain()["A"].buffer_shape == (3, 10, 4)
    assert "llvm.prefetch" in tx.build(s, [X]).listing()
    assert_arrays_match(run_schedule(s, X, x), compute_expected_blur(compute_expected_blur(x)))


@pytest.mark.parametrize(
    ("apply_primitive", "expected_message"),
    [
        (lambda s: s["Y"].split("w", 2), "Its axes are: i0, i1.outer, i1.inner, i2, kh, kw"),
        (lambda s: s["Y"].unroll("i1"), "was replaced by i1.outer and i1.inner"),
        (lambda s: s["Y"].split("i2", 0), "from 1 to"),
        (lambda s: s["Y"].fuse("i2", "kh"), "kh is a reduction axis"),
        (lambda s: s["Y"].compute_inline(), "is an output"),
        (lambda s: s["Y"].speculate("kh"), "twice"),
        (lambda s: s["Y"].separate("i2"), "Its reduction axes are: kh, kw"),
        (lambda s: s["Y"].algorithm("merge"), "not a sort"),
        (lambda s: s["Y"].cache_read("X", axes=["i0"]), "also depends on"),
        (lambda s: s["Y"].cache_write("l7"), "scope must be one of"),
        (lambda s: s["X"], "an input"),
        (lambda s: s["Z"], "The stages are: Y"),
    ],
)
def test_rejected_primitive_reports_cause_and_leaves_schedule_unchanged(apply_primitive, expected_message):
    _, s = create_pool_schedule()
    s["Y"].split("i1", 2)
    assert expected_message in get_rejection_message(s, lambda: apply_primitive(s))


def test_lower_reports_exceeded_limit():
    s = tx.Schedule(tx.compute((100, 100), lambda i, j: i + j, name="Y"))
    s["Y"].unroll("i")
    s["Y"].unroll("j")
    with pytest.raises(tx.ScheduleError, match="up to 4096"):
        tx.lower(s)
    s = tx.Schedule(tx.compute((10**6,), lambda i: i, name="Y"))
    s["Y"].vectorize("i")
    with pytest.raises(tx.ScheduleError, match="lanes; the limit is 65536"):
        tx.lower(s)
    Y = tx.placeholder((100, 100))
    for _ in range(14):
        Y = tx.compute(Y.shape, lambda i, j, Y=Y: Y[i // 2, j] + Y[(i * 3 + 1) % 100, j] + Y[i, (j * 7 + i) % 100])
    s = tx.Schedule(Y)
    for stage in s.stages[:-1]:
        stage.compute_inline()
    with pytest.raises(tx.ScheduleError, match="more than 20000 expressions"):
        tx.lower(s)


def test_lower_prints_python_syntax():
    X, k = tx.placeholder((4, 10), name="X"), tx.reduce_axis(10, "k")
    s = tx.Schedule(tx.compute((4,), lambda i: tx.max(X[i, k], k), name="Y"))
    s["Y"].parallel("i")
    s["Y"].unroll(s["Y"].split(k, 4)[1])
    assert tx.lower(s).splitlines() == [
        "def kernel(X: float32[4, 10], Y: float32[4]):",
        "    for i in parallel(4):",
        "        Y.acc: float32",
        "        Y.acc = -inf",
        "        for k.outer in range(3):",
        "            for k.inner in unrolled(4):",
        "                if k.outer * 4 + k.inner < 10:",
        "                    Y.acc = max(Y.acc, X[i, k.outer * 4 + k.inner])",
        "        Y[i] = Y.acc",
    ]


def define_network():
    X = tx.placeholder((2, 8, 20, 20))
    return X, ops.softmax(ops.avg_pool(ops.conv(X, np.ones((20, 8, 3, 3), "float32"), pads=1), (3, 3), 2) * 2 * 3)


def test_stage_names_and_scripts_are_deterministic():
    schedule, regenerated_schedule = (tx.auto_schedule(define_network()[1]) for _ in range(2))
    stage_names = [stage.name for stage in schedule.stages]
    assert len(set(stage_names)) == len(stage_names) and {"mul", "mul_1", "avg_pool.r0", "softmax.exp"} <= set(
        stage_names
    )
    assert (schedule.script(), tx.lower(schedule)) == (regenerated_schedule.script(), tx.lower(regenerated_schedule))


def test_script_and_json_round_trip_schedule():
    _, padded_schedule = create_pool_schedule()
    padded_schedule["Y"].cache_read("X", fill=-math.inf).vectorize("i2")
    for s, outputs in (
        (tx.auto_schedule(define_network()[1]), define_network()[1]),
        (padded_schedule, create_pool_schedule()[1].outputs),
    ):
        replayed_schedule = tx.Schedule(outputs)
        exec(s.script(), {"s": replayed_schedule})
        schedule_json = s.to_json()
        assert json.loads(schedule_json, parse_constant=pytest.fail)["version"] == 1
        for encoded_json in (
            schedule_json,
            "\ufeff" + schedule_json.replace("\n", "\r\n"),
            schedule_json.encode("utf-16"),
        ):
            assert tx.lower(tx.Schedule.from_json(outputs, encoded_json)) == tx.lower(replayed_schedule) == tx.lower(s)


def test_from_json_loads_format_version_1():
    step_records = [
        ["split", ["i2", 8], {}],
        ["cache_read", ["X", "local"], {"fill": "-inf"}],
        ["vectorize", ["i2.inner"], {}],
    ]
    step_records = [
        {"stage": "Y", "primitive": primitive, "args": args, "options": options}
        for primitive, args, options in step_records
    ]
    s = tx.Schedule.from_json(
        create_pool_schedule()[1].outputs, json.dumps({"format": "texpr.schedule", "version": 1, "steps": step_records})
    )
    assert "vectorized(8)" in tx.lower(s) and "X.local" in tx.lower(s)


@pytest.mark.parametrize(
    ("corrupt_json", "expected_message"),
    [
        (lambda text: text[:-20], "cannot read"),
        (lambda text: "[]", "cannot read"),
        (lambda text: text.replace('"version": 1', '"version": 9'), "format version 9"),
        (lambda text: text.replace("split", "__init__"), "no primitive"),
        (lambda text: text.replace('"args"', '"arguments"'), "has no field 'args'"),
        (lambda text: text.replace("i2", "w"), "step 1"),
    ],
)
def test_from_json_rejects_corrupt_input(corrupt_json, expected_message):
    _, s = create_pool_schedule()
    s["Y"].split("i2", 8)
    with pytest.raises(tx.ScheduleError, match=expected_message):
        tx.Schedule.from_json(s.outputs, corrupt_json(s.to_json()))


def test_explain_counts_recomputation_and_arithmetic():
    s = tx.Schedule(define_blur(define_blur(tx.placeholder((12, 10)), "A"), "B"))
    s["A"].compute_at("B", "y")
    stage_report = s.explain()["A"]
    assert (stage_report.footprint, stage_report.buffer_bytes, stage_report.recomputation, stage_report.operations) == (
        (3, 10),
        120,
        2.4,
        480,
    )
    assert "at y of B" in repr(s.explain())


def test_deep_expressions_with_shared_subexpressions_compile():
    def apply_repeated_doubling(x):
        for _ in range(50):
            x = x + x
        return x

    x = create_float32_array([1, -2, 3])
    check_all_schedules(
        lambda X: (apply_repeated_doubling(X), tx.compute((3,), lambda i: apply_repeated_doubling(X[i]))),
        [x],
        (x * 2**50,) * 2,
    )
    check_all_schedules(
        lambda X: tx.compute((3,), lambda i: sum(X[(i + n) % 3] for n in range(3000))),
        [x],
        create_float32_array([2000] * 3),
    )


def test_skew_preserves_empty_reduction():
    X, j, k = tx.placeholder((3, 0)), tx.reduce_axis(3, "j"), tx.reduce_axis(0, "k")
    P = tx.compute(X.shape, lambda a, b: X[a, b] + 1, name="P")
    s = tx.Schedule(tx.compute((4,), lambda i: tx.sum(P[j, k], [j, k]), name="Y"))
    s["P"].compute_at("Y", "j")
    s["Y"].skew("j", "k")
    assert run_schedule(s, X, np.zeros((3, 0), "float32")).tolist() == [0] * 4


def test_rfactor_allocation_is_bounded_by_symbolic_extent():
    X, k = tx.placeholder((tx.size("n"),)), tx.reduce_axis(tx.size("n"), "k")
    s = tx.Schedule(tx.compute((), lambda: tx.sum(X[k], k), name="Y"))
    s["Y"].rfactor(s["Y"].split("k", 2**48)[1])
    assert run_schedule(s, X, np.ones(33, "float32")) == 33


def test_cache_read_with_fill_supports_abs_index():
    X = tx.placeholder((tx.size("n"),))
    Y = tx.compute(X.shape, lambda i: tx.where(tx.abs(i - 3) < 2, X[tx.minimum(tx.abs(i - 3), i)], 0), name="Y")
    s = tx.Schedule(Y)
    s["Y"].cache_read(X, fill=1)
    assert run_schedule(s, X, create_float32_array([5, 6, 7, 8, 9, 4])).tolist() == [0, 0, 6, 5, 6, 0]


def test_tree_reduction_preserves_term_order_after_split():
    last_nonzero_reducer = tx.reducer(lambda acc, x: tx.where(x != 0, x, acc), 0, associative=True)
    X, k = tx.placeholder((6,)), tx.reduce_axis(6, "k")
    s = tx.Schedule(tx.compute((), lambda: last_nonzero_reducer(X[k], k), name="Y"))
    s["Y"].tree("k")
    s["Y"].split("k", 4)
    assert run_schedule(s, X, create_float32_array([1, 2, 3, 4, 5, 0])) == 5


def test_auto_schedule_hoists_loop_invariant_math_functions():
    x = np.random.default_rng(0).standard_normal((5, 7, 20), "float32")
    t, d = np.ogrid[:7, :20]

    def define_rotation(X):
        return tx.compute(X.shape, lambda h, t, d: X[h, t, d] * tx.cos(t * tx.exp(d * -0.25)), name="Y")

    check_all_schedules(define_rotation, [x], x * np.cos(t * np.exp(d * -0.25)).astype("float32"), 1e-5)
    report = tx.auto_schedule(define_rotation(tx.placeholder(x.shape))).explain()
    assert 7 * 20 <= report["Y.hoisted"].computed < x.size


def test_hoist_rejects_guarded_expression():
    X, V = tx.placeholder((5, 7)), tx.placeholder((7,))
    Y = tx.compute(X.shape, lambda i, j: tx.where(j > i, tx.exp(V[j - 1]), X[i, j]), name="Y")
    with pytest.raises(tx.ScheduleError, match="depends on i, or requires a guard"):
        tx.Schedule(Y)[Y].hoist("i")


def test_auto_schedule_computes_row_reductions_of_mean_loss_per_row():
    logits, labels = tx.placeholder((64, 3000)), tx.placeholder((64,), "int64")
    loss = ops.log_softmax(logits, name="p")[ops.arange(64), labels].mean()
    report = tx.auto_schedule(loss).explain()
    assert all(report[name].footprint == (1,) for name in ("p.r0", "p.r1"))


def test_compute_with_rejects_dead_stage():
    X, k = tx.placeholder((4,), name="X"), tx.reduce_axis(2, "k")
    A, B = (tx.compute((4,), lambda i: X[i] + 1, name=name) for name in "AB")
    s = tx.Schedule(tx.compute((4,), lambda i: tx.sum(tx.where(i + k > 4, A[i + k - 5], 0) + B[i], k), name="Y"))
    s["B"].compute_with("A", "i")
    s["Y"].rfactor("k")
    with pytest.raises(tx.ScheduleError, match="with A, which is not read"):
        tx.lower(s)


@pytest.mark.parametrize("schedule_function", [tx.lower, tx.Schedule.explain])
def test_prefetch_rejects_stage_computed_inside_loop(schedule_function):
    producer = tx.compute((8, 64), lambda i, j: (i + j) * 2, name="doubled")
    s = tx.Schedule(consumer := producer + 1)
    s[producer].compute_at(consumer, s[consumer].axes[0])
    s[consumer].prefetch(producer, s[consumer].axes[0])
    with pytest.raises(tx.ScheduleError, match="cannot prefetch doubled"):
        schedule_function(s)


def test_where_condition_masks_terms_in_partial_vector():
    x = np.arange(1, 61, dtype="int32").reshape(6, 10)
    X, a, b = tx.placeholder(x.shape, x.dtype), tx.reduce_axis(6, "a"), tx.reduce_axis(2, "b")
    s = tx.Schedule(Y := tx.compute((10,), lambda j: tx.sum(X[a, j] + 7, [a, b], where=(b == 0) & (a + b != 2))))
    outer_axis, lane_axis = s[Y].split("j", 8)
    s[Y].reorder(outer_axis, a, lane_axis, b)
    s[Y].vectorize(lane_axis)
    s[Y].unroll(b)
    assert tx.build(s, [X])(x).tolist() == (x[[0, 1, 3, 4, 5]] + 7).sum(0).tolist()
