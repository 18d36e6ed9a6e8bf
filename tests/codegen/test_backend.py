"""Tests of the back end registry, with a target that is defined outside the package."""

import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import texpr as tx
from tests.codegen.toy_target import Toy, ToyBackend
from texpr.codegen.backend import get_backend, register_backend
from texpr.schedule.target import Intrinsic, list_scope_names

X = tx.placeholder((3, 20), name="X")
Y = tx.compute(X.shape, lambda i, j: X[i, j] * 2 + 1, name="Y")
x = np.arange(60, dtype="float32").reshape(3, 20)


def create_toy_schedule():
    schedule = tx.Schedule(Y)
    schedule[Y].cache_read(X, "toy_sram").compute_at(Y, "i")
    schedule[Y].tensorize("j", "toy_simd")
    return schedule


@pytest.mark.parametrize("target", ["toy", Toy(lane_count=4)])
def test_build_with_automatic_schedule(target):
    kernel, output_array = tx.build(Y, [X], target), np.zeros_like(x)
    assert "# toy_simd" in kernel.listing()
    assert kernel(x[::-1], out=output_array) is output_array
    np.testing.assert_array_equal(output_array, x[::-1] * 2 + 1)
    with pytest.raises(tx.ArgumentError, match="axis 1 must have extent 20"):
        kernel(x[:, 1:])


def test_scope_and_intrinsic_are_preserved_by_json_and_pickle():
    schedule = tx.Schedule.from_json(Y, create_toy_schedule().to_json())
    kernel = pickle.loads(pickle.dumps(tx.build(schedule, [X], "toy")))
    assert "# toy_sram" in kernel.listing() and "# toy_simd" in kernel.listing()
    np.testing.assert_array_equal(kernel(x), x * 2 + 1)


def test_kernel_infers_symbolic_sizes():
    A = tx.placeholder((tx.size("n"),), name="A")
    kernel = tx.build(A * 3, [A], "toy")
    assert [kernel(np.ones(element_count, "float32")).tolist() for element_count in (1, 3)] == [[3], [3, 3, 3]]


def test_jit_compiles_for_external_target():
    square_values = tx.jit(lambda values: values * values, target="toy")
    np.testing.assert_array_equal(square_values(x), x * x)
    assert "# toy_simd" in square_values.kernel(x).listing()


def test_tune_minimizes_backend_cost():
    result = tx.tune(Y, [X], Toy(lane_count=10), trials=3, workers=1)
    assert sorted(trial.cost for trial in result.history) == [6, 30, 60]
    assert (result.cost, result.automatic_cost, result.history.unit) == (6, 30, "cycles")
    np.testing.assert_array_equal(result.kernel(x), x * 2 + 1)


@pytest.mark.parametrize(("target", "display_name"), [("host", "the host"), ("davinci", "DaVinci")])
def test_build_rejects_scopes_and_intrinsics_of_another_backend(target, display_name):
    schedule = tx.Schedule(Y)
    schedule[Y].cache_read(X, "toy_sram")
    with pytest.raises(tx.ScheduleError, match=f"in toy_sram on {display_name}, which has no such memory"):
        tx.build(schedule, [X], target)
    with pytest.raises(tx.ScheduleError, match=f'(?s)with toy_simd on {display_name}.*build for target="toy"'):
        tx.build(tx.auto_schedule(Y, "toy"), [X], target)


def test_register_backend_rejects_conflicts():
    @dataclass(frozen=True)
    class OtherTarget:
        identity = "other"

    class OtherBackend(ToyBackend):
        name = "other"
        intrinsics = (Intrinsic("toy_simd", "sequential"),)

    with pytest.raises(tx.ArgumentError, match="'toy' is already registered for Toy"):
        register_backend(ToyBackend, OtherTarget())
    with pytest.raises(tx.ArgumentError, match="'toy' is already registered for Toy"):
        register_backend(OtherBackend, Toy())
    with pytest.raises(tx.ArgumentError, match="is already registered as Intrinsic"):
        register_backend(OtherBackend, OtherTarget())
    for target in ("other", OtherTarget()):
        with pytest.raises(tx.ArgumentError, match=r'there is no target .*"toy".*tx\.PIM\(\.\.\.\).* Toy\(\.\.\.\)'):
            tx.build(Y, [X], target)


@pytest.mark.parametrize("package", ["schedule", "tuning"])
def test_target_independent_packages_contain_no_target_names(package):
    intrinsic_names = [intrinsic.name for intrinsic in get_backend(tx.DaVinci()).intrinsics]
    # `scope_names` omits `l1`, since it is also the name of a CPU cache.
    scope_names = [name for name in list_scope_names() if name not in ("global", "local", "l1")]
    pattern = re.compile(rf'\b({"|".join(["host", "davinci", "pim", *intrinsic_names, *scope_names])})\b|"l1"', re.I)
    paths = list((Path(tx.__file__).parent / package).rglob("*.py"))
    assert paths and [(path.name, match[0]) for path in paths if (match := pattern.search(path.read_text()))] == []
