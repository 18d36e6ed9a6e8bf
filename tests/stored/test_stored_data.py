"""Schedules and tuning results that texpr 0.1.0 wrote still load, match their keys, and compute the expected values."""

import json
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import llvmlite.binding as llvm
import pytest

import texpr as tx
from tests.stored.definitions import DEFINITIONS
from tests.stored.studies import STUDIES, TARGET_FACTORIES, THREAD_COUNT, TRIAL_COUNT, create_arrays, run_study
from tests.support import assert_arrays_match
from texpr.driver.database import compute_definition_key

DATA_DIRECTORY = Path(__file__).parent


def read_records(filename):
    return [json.loads(line) for line in (DATA_DIRECTORY / filename).read_text().splitlines()]


STORED_DEFINITIONS = {record["name"]: record for record in read_records("definitions.jsonl")}
STORED_IDENTITIES = json.loads((DATA_DIRECTORY / "identities.json").read_text())


@pytest.fixture(autouse=True)
def set_thread_count(monkeypatch):
    monkeypatch.setenv("TEXPR_NUM_THREADS", THREAD_COUNT)


@pytest.fixture
def database_path(tmp_path, set_thread_count):
    """A copy of the stored database, with the stored host identity replaced by the local one."""
    path = shutil.copy(DATA_DIRECTORY / "tuning.sqlite", tmp_path)
    for table in ("trials", "winners"):
        query = f"UPDATE {table} SET machine = ? WHERE machine = ?"
        execute_query(path, query, compute_native_identity(), STORED_IDENTITIES["host"])
    return path


def compute_native_identity():
    """Return the target identity that texpr 0.1.0 computes for the local CPU."""
    features = ",".join("-+"[is_present] + name for name, is_present in llvm.get_host_cpu_features().items())
    checksum = zlib.crc32(features.encode())
    return f"{llvm.get_process_triple()} {llvm.get_host_cpu_name()} {checksum:08x} on {THREAD_COUNT} cores"


def execute_query(path, query, *parameters):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(query, parameters).fetchall()


def read_column(path, table, column, definition_name):
    query = f"SELECT {column} FROM {table} WHERE definition = ? ORDER BY rowid"
    return [value for (value,) in execute_query(path, query, STORED_DEFINITIONS[definition_name]["key"])]


def check_kernel(kernel, definition_name):
    outputs, inputs = DEFINITIONS[definition_name]()
    arrays = create_arrays(inputs)
    tolerance = 2e-2 if definition_name.startswith("half") else 2e-4
    assert_arrays_match(kernel(*arrays), tx.evaluate(outputs, dict(zip(inputs, arrays))), tolerance)


CORRECTED_DEFINITIONS = ("lp_pool", "trunc_divide")
"""The results of these definitions were corrected after texpr 0.1.0, so their keys differ from the stored keys."""


@pytest.mark.parametrize(
    "definition_name",
    [definition_name for definition_name in DEFINITIONS if definition_name not in CORRECTED_DEFINITIONS],
)
def test_definition_key_and_names_are_unchanged(definition_name):
    schedule, expected = tx.Schedule(DEFINITIONS[definition_name]()[0]), STORED_DEFINITIONS[definition_name]
    assert {stage.name: [axis.name for axis in stage.axes] for stage in schedule.stages} == expected["stages"]
    assert compute_definition_key([tensor.buffer for tensor in schedule.outputs]) == expected["key"]


@pytest.mark.parametrize("target_name", [name for name in TARGET_FACTORIES if name != "host"])
def test_target_identity_is_unchanged(target_name):
    assert TARGET_FACTORIES[target_name]().identity == STORED_IDENTITIES[target_name]


@pytest.mark.parametrize(
    "record", read_records("schedules.jsonl"), ids=lambda record: "{origin}-{target}-{name}".format(**record)
)
def test_stored_schedule_loads_and_computes_its_definition(record):
    outputs, inputs = DEFINITIONS[record["name"]]()
    schedule, target = tx.Schedule.from_json(outputs, record["json"]), TARGET_FACTORIES[record["target"]]()
    assert json.loads(schedule.to_json()) == json.loads(record["json"])
    # A host schedule is valid on every CPU.
    check_kernel(tx.build(schedule, inputs, "host" if isinstance(target, tx.Host) else target), record["name"])


@pytest.mark.parametrize(("definition_name", "target_name"), STUDIES)
def test_build_loads_best_stored_schedule(definition_name, target_name, database_path):
    target = TARGET_FACTORIES[target_name]()
    kernel = tx.build(*DEFINITIONS[definition_name](), target, database=database_path)
    assert [kernel._request.schedule_json] == read_column(database_path, "winners", "schedule", definition_name)
    if getattr(target, "can_run_locally", True):
        check_kernel(kernel, definition_name)


def test_jit_loads_best_stored_schedule(database_path):
    jit_function = tx.jit(lambda x0: tx.ops.max_pool(x0, (3, 3), 2, 1), database=database_path)
    kernel = jit_function.kernel(*create_arrays(DEFINITIONS["max_pool"]()[1]))
    assert [kernel._request.schedule_json] == read_column(database_path, "winners", "schedule", "max_pool")
    check_kernel(jit_function, "max_pool")


@pytest.mark.parametrize(("definition_name", "target_name"), [("max_pool", "host"), ("typed_stencil", "davinci")])
def test_tuning_resumes_from_stored_trials(definition_name, target_name, database_path):
    stored_costs = read_column(database_path, "trials", "cost", definition_name)
    result = run_study(definition_name, target_name, database_path, TRIAL_COUNT + 1)
    assert [trial.cost for trial in result.history[:-1]] == stored_costs
    assert len(read_column(database_path, "trials", "cost", definition_name)) == TRIAL_COUNT + 1
    check_kernel(result.kernel, definition_name)
