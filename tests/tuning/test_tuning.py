"""`tune` and its database. Schedules are ranked by emulated cycle counts, which do not depend on timing."""

import fcntl
import itertools
import json
import multiprocessing
import os
import pickle
import random
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from distributed import Client, LocalCluster

import texpr as tx
from tests.fuzzing.programs import Program
from tests.fuzzing.run import build_and_check_kernel
from tests.support import assert_arrays_match, select_random_cases
from texpr import ops
from texpr.codegen.backend import get_backend
from texpr.driver import runtime
from texpr.driver.compile_request import CompileRequest
from texpr.tuning import problem, sandbox, worker

TARGET = tx.DaVinci(2)
X = tx.placeholder((64, 256), "float16", "X")
Y = tx.compute(X.shape, lambda i, j: tx.exp(X[i, j]), name="Y")


def create_row_tile_schedule(trial):
    s = tx.Schedule(Y)
    outer_axis, inner_axis = s[Y].split("i", trial.suggest_int("rows", 1, 64))
    s[Y].parallel(outer_axis)
    s[Y].vectorize(inner_axis)
    return s


def count_trials(path):
    with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as connection:
        return connection.execute("SELECT count(*) FROM trials").fetchone()[0]
    return 0


def wait_until(predicate):
    deadline = time.monotonic() + 120
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_tune_searches_auto_schedule_choices_on_host():
    P = tx.placeholder((1, 8, 30, 30))
    pool_output, x = ops.max_pool(P, (5, 5), 1, 2), np.random.default_rng(0).standard_normal(P.shape, "float32")
    result = tx.tune(pool_output, [P], trials=8)
    assert len({trial.schedule_json for trial in result.history}) == 8 and {
        trial.status for trial in result.history
    } == {"ok"}
    assert (
        result.history[0].schedule_json == tx.auto_schedule(pool_output).to_json()
        and result.cost <= result.automatic_cost
    )
    assert_arrays_match(result.kernel(x), tx.evaluate(pool_output, {P: x}))
    exec(result.script(), {"s": (s := tx.Schedule(pool_output))})
    assert s.to_json() == result.schedule.to_json()
    matplotlib.use("agg")
    assert len(result.plot().axes[0].lines[0].get_ydata()) == 8
    assert len(repr(result.history).splitlines()) == 9 and result.history._repr_html_().count("<tr>") == 9


def test_build_and_jit_load_lowest_cost_schedule_without_importing_optuna(tmp_path):
    def create_schedule(trial):
        s = tx.Schedule(Y)
        s[Y].vectorize(trial.suggest_categorical("axis", ["i", "j"]))
        return s

    path, x = tmp_path / "tuning #1?.db", np.ones(X.shape, "float16")
    result = tx.tune(create_schedule, [X], TARGET, database=path)
    assert len(result.history) == 3 and result.kernel.profile(x).cycles == result.cost == min(
        trial.cost for trial in result.history
    )
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE winners SET schedule = ?", [tx.Schedule(Y).to_json()])
    script = f"""
import sys, numpy as np, texpr as tx
def define_exp(X): return tx.compute(X.shape, lambda i, j: tx.exp(X[i, j]), name="Y")
X, x, options = tx.placeholder((64, 256), "float16", "X"), np.ones((64, 256), "float16"), dict(database={str(path)!r})
kernels = (tx.build(define_exp(X), [X], tx.DaVinci(2), **options),)
kernels += (tx.jit(define_exp, target=tx.DaVinci(2), **options).kernel(x),)
kernels += (tx.build(define_exp(X), [X], tx.DaVinci(3), **options),)
print(*("vexp" in kernel.listing() for kernel in kernels), "optuna" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"False", b"True", b"False"]


def test_tune_records_rejected_schedules_and_propagates_template_errors():
    def create_schedule(trial):
        s, variant = tx.Schedule(Y), trial.suggest_categorical("variant", ["<b>", "l0a", "valid"])
        s[Y].split("i", 0) if variant == "<b>" else s[Y].cache_read(X, "l0a" if variant == "l0a" else "ub")
        return s

    trial_history = tx.tune(create_schedule, [X], TARGET).history
    assert {trial.params.get("variant"): trial.status for trial in trial_history} == {
        None: "ok",
        "<b>": "refused",
        "l0a": "refused",
        "valid": "ok",
    }
    assert "factor" in repr(trial_history) and "<b>" not in trial_history._repr_html_()
    with pytest.raises(ZeroDivisionError):
        tx.tune(lambda trial: 1 / 0, [X], TARGET)
    with pytest.raises(tx.ArgumentError, match="same definition"):
        tx.tune(lambda trial: tx.Schedule(X + trial.suggest_int("n", 0, 99)), [X], TARGET)


@pytest.mark.parametrize("timeout", [1e9, np.inf])
def test_tune_accepts_numpy_seed_and_unbounded_timeout(timeout):
    trial_history = tx.tune(
        create_row_tile_schedule, [X], TARGET, trials=2, seed=np.int32(3), timeout=timeout, workers=1
    ).history
    assert [trial.status for trial in trial_history] == ["ok", "ok"]


def test_worker_resets_thread_count_for_each_problem(monkeypatch):
    thread_counts, tuning_worker = [], worker._Worker()
    monkeypatch.setattr(runtime, "set_num_threads", thread_counts.append)
    monkeypatch.setenv("TEXPR_NUM_THREADS", "3")
    for thread_count in (1, None):
        tuning_worker.load_problem(
            pickle.dumps(
                problem.Problem.from_request(CompileRequest.from_outputs_or_schedule(Y, [X], tx.Host()), None, 0)
            ),
            thread_count,
        )
    assert thread_counts == [1, 3]


def test_tune_rejects_trials_with_incorrect_results(monkeypatch):
    original_from_request = problem.Problem.from_request

    def create_incorrect_problem(*args):
        original_problem = original_from_request(*args)
        return replace(original_problem, expected_outputs=[original_problem.expected_outputs[0] * 1.1])

    monkeypatch.setattr(problem.Problem, "from_request", create_incorrect_problem)
    with pytest.raises(tx.Error, match=r"no trial succeeded; trial 0 has status 'wrong': \d+ elements of Y differ"):
        tx.tune(Y, [X], TARGET, trials=2)


@pytest.mark.parametrize(
    ("signal_number", "expected_status"), [(signal.SIGSTOP, "timeout"), (signal.SIGSEGV, "crashed")]
)
def test_tune_records_worker_timeout_or_crash_as_trial(signal_number, expected_status, monkeypatch):
    original_send_request = sandbox._WorkerProcess.send_request
    check_counter = itertools.count()  # The "check" request with index 0 is sent at worker startup.

    def send_request_with_signal(worker_process, timeout, request, *args):
        if request == "check" and next(check_counter) == 3:
            worker_process.process.send_signal(signal_number)
            timeout = 1
        return original_send_request(worker_process, timeout, request, *args)

    monkeypatch.setattr(sandbox._WorkerProcess, "send_request", send_request_with_signal)
    trial_history = tx.tune(create_row_tile_schedule, [X], TARGET, trials=5, workers=1).history
    assert [trial.status for trial in trial_history] == ["ok", "ok", expected_status, "ok", "ok"]


def test_tune_blocks_while_measurement_lock_is_held(tmp_path):
    lock_descriptor = os.open(tempfile.gettempdir(), os.O_RDONLY)
    fcntl.flock(lock_descriptor, fcntl.LOCK_EX)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(tx.tune, Y, [X], trials=1, database=tmp_path / "db")
        wait_until(lambda: sandbox._busy_workers)
        time.sleep(1.5)
        was_waiting = not future.done() and not (tmp_path / "db").exists()
        os.close(lock_descriptor)
    assert was_waiting and len(future.result().history) == 1


TUNER_SCRIPT = """
import sys
import texpr as tx
X = tx.placeholder((64, 256), "float16", "X")
Y = tx.compute(X.shape, lambda i, j: tx.exp(X[i, j]), name="Y")
def create_schedule(trial):
    s = tx.Schedule(Y)
    s[Y].vectorize(s[Y].split("i", trial.suggest_int("rows", 1, 64))[1])
    s[Y].split("j", 16 * trial.suggest_int("columns", 1, 16))
    return s
print("started", flush=True)
print(len(tx.tune(create_schedule, [X], "davinci", trials=int(sys.argv[2]), database=sys.argv[1]).history))
"""


def start_tuner(tmp_path, trial_count):
    script = tmp_path / "no_main_guard.py"
    script.write_text(TUNER_SCRIPT)
    command = [sys.executable, script, tmp_path / "db", str(trial_count)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_tuner_preserves_trials_and_resumes(signal_number, tmp_path):
    def read_trial_rows():
        with closing(sqlite3.connect(tmp_path / "db")) as connection:
            return connection.execute("SELECT * FROM trials ORDER BY id").fetchall()

    tuner = start_tuner(tmp_path, 900)
    wait_until(lambda: count_trials(tmp_path / "db") >= 5)
    tuner.send_signal(signal_number)
    assert tuner.communicate()[0].split() == ["started"]
    saved_rows = read_trial_rows()
    assert start_tuner(tmp_path, len(saved_rows) + 3).communicate()[0].split() == ["started", str(len(saved_rows) + 3)]
    assert (
        read_trial_rows()[: len(saved_rows)] == saved_rows
        and len({row[6] for row in read_trial_rows()}) == len(saved_rows) + 3
    )


def test_concurrent_tuners_share_database(tmp_path):
    tuners = [start_tuner(tmp_path, 20) for _ in range(2)]
    assert all(int(tuner.communicate()[0].split()[1]) >= 20 for tuner in tuners)
    assert 20 <= count_trials(tmp_path / "db") < 40


def test_tune_accepts_process_pool_executor():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert [
            trial.status for trial in tx.tune(create_row_tile_schedule, [X], TARGET, trials=4, executor=pool).history
        ] == ["ok"] * 4


def test_tune_continues_after_dask_worker_is_killed():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options, silence_logs=50) as cluster, Client(cluster) as client:
        worker_process_ids = list(client.run(os.getpid).values())

        def create_schedule(trial):
            if trial.number > 4 and len(worker_process_ids) == 2:
                os.kill(worker_process_ids.pop(), signal.SIGKILL)
            return create_row_tile_schedule(trial)

        result = tx.tune(create_schedule, [X], TARGET, trials=12, executor=client.get_executor())
        x = np.ones(X.shape, "float16")
        assert_arrays_match(client.submit(result.kernel, x).result(), result.kernel(x))
    assert len(worker_process_ids) == 1 and [trial.status for trial in result.history].count("ok") >= 10


def test_tune_requires_sample_arrays_for_symbolic_sizes_and_indices():
    vector, indices = tx.placeholder((tx.size("n"),)), tx.placeholder((9,), "int32")
    gather_output = ops.take(vector, indices)
    with pytest.raises(tx.ArgumentError, match="size n; pass arrays="):
        tx.tune(gather_output, [vector, indices])
    with pytest.raises(tx.ArgumentError, match=r"with random inputs .* pass arrays="):
        tx.tune(ops.take(short_vector := tx.placeholder((3,)), indices), [short_vector, indices])
    arrays = [np.arange(5, dtype="float32"), np.arange(9, dtype="int32") % 5]
    assert (
        tx.tune(gather_output, [vector, indices], trials=2, arrays=arrays).kernel(*arrays).tolist()
        == arrays[1].tolist()
    )
    with pytest.raises(tx.ArgumentError, match="trials must be a positive integer"):
        tx.tune(Y, [X], trials=0)


@pytest.mark.parametrize(
    ("setup_sql", "expected_message"),
    [
        (None, "not a database"),
        ("CREATE TABLE unrelated (x)", "another program's"),
        (f"PRAGMA application_id = {int.from_bytes(b'txpr')}; PRAGMA user_version = 99", "format version 99"),
    ],
)
def test_incompatible_database_file_is_rejected_and_unmodified(setup_sql, expected_message, tmp_path):
    path = tmp_path / "db"
    if setup_sql:
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(setup_sql)
    else:
        path.write_text("plain text without the SQLite file header")
    initial_bytes = path.read_bytes()
    for function in (tx.build, tx.tune):
        with pytest.raises(tx.ArgumentError, match=expected_message):
            function(Y, [X], database=path)
    assert path.read_bytes() == initial_bytes


def test_build_does_not_create_missing_database(tmp_path):
    with pytest.warns(UserWarning, match="no tuning database"):
        assert tx.build(Y, [X], database=tmp_path / "db").listing() == tx.build(Y, [X]).listing()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("start_seed", select_random_cases([0, 100]))
def test_random_auto_schedule_choices_are_rejected_or_correct(start_seed):
    accepted_count = 0
    for rng in map(random.Random, range(start_seed, start_seed + 100)):
        program, choose_option = Program(rng), lambda name, options, default, rng=rng: rng.choice([*options, default])
        with suppress(tx.ScheduleError):
            accepted_count += build_and_check_kernel(
                rng, program, get_backend(tx.Host()).create_schedule(program.outputs, choose_option)
            )
    assert accepted_count >= 90


def create_tile_template(choices, get_factor):
    def create_schedule(trial):
        choice = trial.suggest_categorical("tile", choices)
        assert trial.params["tile"] is choice and list(trial.distributions) == ["tile"]
        s = tx.Schedule(Y)
        s[Y].vectorize(s[Y].split("i", get_factor(choice))[1])
        return s

    return create_schedule


@pytest.mark.parametrize(
    ("create_choices", "get_factor"),
    [
        (lambda: [(4, 8), (8, 16), (2, 32)], lambda tile: tile[0]),
        (lambda: [np.array([row_count, 1]) for row_count in (4, 8, 2)], lambda tile: int(tile[0])),
        (lambda: [lambda: 4, lambda: 8, lambda: 2], lambda function: function()),
    ],
    ids=["tuples", "arrays", "functions"],
)
def test_categorical_choices_support_arbitrary_objects_and_resume(create_choices, get_factor, tmp_path):
    for trial_count in (3, 10):
        template = create_tile_template(create_choices(), get_factor)
        trial_history = tx.tune(template, [X], TARGET, trial_count, database=tmp_path / "db", workers=1).history
    assert sorted(get_factor(trial.params["tile"]) for trial in trial_history[1:]) == [2, 4, 8]
    for trial in trial_history[1:]:
        assert json.loads(trial.schedule_json)["steps"][0]["args"] == ["i", get_factor(trial.params["tile"])]
    assert repr(trial_history).count("tile=") == 3


def test_tuning_resumes_after_categorical_choices_change(tmp_path):
    for choices in ([2, 4], [2, 4, 8]):
        result = tx.tune(create_tile_template(choices, int), [X], TARGET, database=tmp_path / "db", workers=1)
    assert sorted(trial.params["tile"] for trial in result.history[1:]) == [2, 4, 8]


def test_default_socket_timeout_does_not_affect_workers():
    A, previous_timeout = tx.placeholder((512, 512)), socket.getdefaulttimeout()
    socket.setdefaulttimeout(0.001)
    try:
        trial_history = tx.tune(ops.softmax(A), [A], trials=2, workers=1).history
    finally:
        socket.setdefaulttimeout(previous_timeout)
    assert [trial.status for trial in trial_history] == ["ok", "ok"]
