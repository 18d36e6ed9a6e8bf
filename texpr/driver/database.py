"""The tuning database: an SQLite file of trials, and of the best schedule for each definition and machine."""

import json
import os
import sqlite3
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, field
from pathlib import Path

from texpr.driver.compile_request import CompileRequest
from texpr.errors import ArgumentError
from texpr.forking import hold_during_fork
from texpr.ir.expr import Buffer
from texpr.ir.serialization import DefinitionEncoding

FORMAT_VERSION = 1
_lock = hold_during_fork(threading.RLock())  # A fork during a transaction would corrupt SQLite's locks.
_APPLICATION_ID = int.from_bytes(b"txpr")
_BUSY_TIMEOUT_SECONDS = 60
_SCHEMA = (
    """CREATE TABLE trials (
        id INTEGER PRIMARY KEY, definition TEXT NOT NULL, machine TEXT NOT NULL, study TEXT NOT NULL,
        status TEXT NOT NULL, cost REAL, schedule TEXT, detail TEXT NOT NULL, choices TEXT NOT NULL)""",
    "CREATE INDEX trials_by_key ON trials (definition, machine)",
    """CREATE TABLE winners (
        definition TEXT NOT NULL, machine TEXT NOT NULL, schedule TEXT NOT NULL, PRIMARY KEY (definition, machine))""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


type ParameterValue = bool | int | float | str | None
type TrialChoices = Mapping[str, tuple[ParameterValue, str]]
"""Maps each parameter name to its value and to its distribution, in Optuna's JSON format."""


@dataclass(frozen=True)
class TrialRecord:
    """One row of the `trials` table.

    `status` is "ok", "refused", "wrong", "timeout" or "crashed". `cost` is the run time in seconds or cycles.
    `schedule` is the schedule's JSON, and `detail` is the error message of a failed trial.
    """

    status: str
    cost: float | None = None
    schedule: str | None = None
    detail: str = ""
    choices: TrialChoices = field(default_factory=dict)


class TuningDatabase:
    """The rows of one definition on one machine. Each call is one transaction, so several processes can share it."""

    def __init__(self, path: str | os.PathLike[str], definition_key: str, machine_identity: str) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"database must be a file path, got {path!r}")
        self.path, self.key = Path(path).absolute(), (definition_key, machine_identity)

    @contextmanager
    def _open_transaction(self, is_writing: bool) -> Iterator[sqlite3.Connection | None]:
        """Yield a connection in a transaction, or None if the file is empty and `is_writing` is false."""
        uri = f"{self.path.as_uri()}?mode={'rwc' if is_writing else 'rw'}"
        try:
            with (
                _lock,
                closing(
                    sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, uri=True)
                ) as connection,
            ):
                connection.row_factory = sqlite3.Row
                connection.execute("BEGIN IMMEDIATE" if is_writing else "BEGIN")
                is_empty = self._check_format(connection)
                for statement in _SCHEMA if is_empty and is_writing else ():
                    connection.execute(statement)
                yield None if is_empty and not is_writing else connection
                connection.execute("COMMIT")
        except sqlite3.Error as error:
            raise ArgumentError(f"cannot use {self.path} as a tuning database: {error}") from None

    def _check_format(self, connection: sqlite3.Connection) -> bool:
        """Validate the application id and the format version, and return whether the database is empty."""
        queries = "PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master"
        application_id, version, table_count = (connection.execute(query).fetchone()[0] for query in queries)
        if (application_id or table_count) and application_id != _APPLICATION_ID:
            raise sqlite3.DatabaseError(
                f"the file is another program's database: its application_id is {application_id},"
                f" expected {_APPLICATION_ID}"
            )
        if application_id and version != FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"the file has format version {version}, expected {FORMAT_VERSION}")
        return not application_id

    def _execute_query(self, query: str, *values: str | float | None, is_writing: bool = False) -> list[sqlite3.Row]:
        with self._open_transaction(is_writing) as connection:
            return connection.execute(query, (*self.key, *values)).fetchall() if connection else []

    def add_trial(self, study_name: str, record: TrialRecord) -> None:
        values = *astuple(record)[:-1], json.dumps(record.choices)
        self._execute_query(
            "INSERT INTO trials VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", study_name, *values, is_writing=True
        )

    def load_trials(self, study_name: str, offset: int = 0) -> list[TrialRecord]:
        """Return the trials of `study_name` in completion order, from `offset`. Create the file if it is missing."""
        columns, where_clause = (
            "status, cost, schedule, detail, choices",
            "definition = ? AND machine = ? AND study = ?",
        )
        query = f"SELECT {columns} FROM trials WHERE {where_clause} ORDER BY id LIMIT -1 OFFSET ?"
        rows = self._execute_query(query, study_name, offset, is_writing=True)
        return [
            TrialRecord(status, cost, schedule_json, detail, _parse_choices(choices_json))
            for status, cost, schedule_json, detail, choices_json in rows
        ]

    def set_best_schedule(self, schedule_json: str) -> None:
        self._execute_query("INSERT OR REPLACE INTO winners VALUES (?, ?, ?)", schedule_json, is_writing=True)

    def find_best_schedule(self) -> str | None:
        """Return the schedule in `winners` or, if no tuning run has finished, the best trial's in the latest study."""
        key_filter = "definition = ?1 AND machine = ?2"
        latest_study_query = f"SELECT study FROM trials WHERE {key_filter} ORDER BY id DESC LIMIT 1"
        rows = self._execute_query(f"SELECT schedule FROM winners WHERE {key_filter}") or self._execute_query(
            f"SELECT schedule FROM trials WHERE {key_filter} AND status = 'ok' AND study = ({latest_study_query})"
            " ORDER BY cost LIMIT 1"
        )
        return rows[0][0] if rows else None


def _parse_choices(choices_json: str) -> TrialChoices:
    """Convert JSON arrays to tuples, so that a loaded record equals the record that was stored."""
    return {name: (value, distribution_json) for name, (value, distribution_json) in json.loads(choices_json).items()}


def compute_definition_key(outputs: Sequence[Buffer]) -> str:
    """Return the database key of `outputs`.

    It excludes the order of the inputs and the values of constants, which do not affect the best schedule.
    """
    return DefinitionEncoding(outputs).digest


def load_tuned_schedule(path: str | os.PathLike[str], request: CompileRequest) -> str | None:
    database = TuningDatabase(path, compute_definition_key(request.signature.outputs), request.target.identity)
    if database.path.exists():
        return database.find_best_schedule()
    warnings.warn(f"there is no tuning database {database.path} yet, so the automatic schedule is used", stacklevel=3)
    return None
