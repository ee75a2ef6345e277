"""Logs a run to MLflow: to `MLFLOW_TRACKING_URI`, or else to an SQLite store in the run's folder.

It goes through `MlflowClient`, so the calling program's own active MLflow run is left alone.
"""

import itertools
import os
import queue
import re
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from stillhouse.core.config.schema import Config, TrackerConfig
from stillhouse.core.config.trees import flatten
from stillhouse.core.monitoring.metrics import Metrics, is_sample_table
from stillhouse.core.utils.errors import UserError, first_line, import_extra
from stillhouse.core.utils.files import read_text, write_text
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import launched_rank

# Left to itself, MLflow retries a server that is down for about four minutes.
QUICK_REQUESTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
DATABASE_SERVERS = ("postgresql", "mysql", "mssql")
CLOSE_SECONDS = 60  # how long the end of a run waits for rows that have not been sent
MAX_NAME_LENGTH = 230  # MLflow allows 250. The rest is for a prefix or a suffix
MAX_PARAM_LENGTH = 6000

# How long a write to the local store waits for a reader, such as `mlflow ui`. It differs for each tracker because
# MLflow keeps one connection for each URI, which is broken once a program has removed that run's folder.
_sqlite_lock_seconds = itertools.count(30)


def _tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI", "")


def _without_credentials(text: str) -> str:
    """`text` without the login of any URI in it, and without the tracking URI's password and query."""
    uri = _tracking_uri()
    login = uri.partition("://")[2].rpartition("@")[0]
    password = login.partition(":")[2]
    query = uri.partition("?")[2]
    if login:
        text = text.replace(f"{login}@", "***@")
    for secret in (query, password, unquote(password)):
        if secret:
            text = text.replace(secret, "***")
    return _without_logins(text)


def _without_logins(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://***@", text)


def _reason(error: BaseException) -> str:
    """Why a call failed, in one line. The system's own words ("Connection refused") lie under several wrappers."""
    root = error
    while root.__context__ is not None:
        root = root.__context__
    return _without_credentials(first_line(root if isinstance(root, OSError | sqlite3.Error) else error))


@contextmanager
def _failure_as_user_error() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # MLflow lets through the errors of requests, SQLAlchemy and the database's driver
        if _tracking_uri():
            where = _without_credentials(_tracking_uri())
            cure = "Check the server and MLFLOW_TRACKING_URI, or unset that to log into run.dir"
        else:
            where = "the store in run.dir"
            cure = "Repair or remove its mlflow folder, or set MLFLOW_TRACKING_URI"
        # Not chained, because the original message may hold the password.
        raise UserError(f"MLflow cannot log to {where}: {_reason(error)}. {cure}") from None


@contextmanager
def _environment_defaults(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _experiment_name(settings: TrackerConfig) -> str:
    return settings.project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "stillhouse"


def _find_experiment(client: Any, name: str) -> str | None:
    """The experiment's id, if it exists."""
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        return None
    if experiment.lifecycle_stage == "deleted":
        raise UserError(f"The MLflow experiment {name} is deleted. Restore it, or choose another run.tracker.project")
    return experiment.experiment_id


def check_mlflow(config: Config) -> None:
    """Refuses a missing package or a server that does not answer, before any weight is read."""
    uri = _tracking_uri()
    packages = ["mlflow", "pandas"]  # mlflow-skinny comes without pandas, which writes the tables
    if not uri:
        packages += ["sqlalchemy", "alembic"]  # and without these, which make the local store
    for package in packages:
        import_extra(package, package, "run.log_to=mlflow")

    # Only the main rank logs, and the other nodes need no route to the server.
    if not uri or launched_rank() != 0:
        return
    from mlflow import MlflowClient

    with _failure_as_user_error(), _environment_defaults(QUICK_REQUESTS):
        if uri.startswith(DATABASE_SERVERS):  # MLflow retries these for 100 seconds, whatever the environment says
            import sqlalchemy

            sqlalchemy.create_engine(uri, poolclass=sqlalchemy.pool.NullPool).connect().close()
        _find_experiment(MlflowClient(uri), _experiment_name(config.run.tracker))


def _legal_name(name: str) -> str:
    """MLflow takes letters, digits and `_-. :/`, in a name that is also a plain relative path."""
    name = re.sub(r"[^\w\-. :/]", "_", name)
    parts = [part if part and not part.startswith(".") else f"_{part}" for part in name.split("/")]
    return "/".join(parts)[:MAX_NAME_LENGTH].rstrip("/.") or "_"


def _tags(settings: TrackerConfig) -> dict[str, str]:
    """An MLflow tag has a value, so `key=value` gives one, and any other tag is `true`."""
    tags = {}
    for tag in settings.tags:
        key, has_value, value = tag.partition("=")
        tags[_legal_name(key)] = value if has_value else "true"
    return tags


class _QueuedRow(NamedTuple):
    row: Metrics
    timestamp_ms: int


class MlflowTracker:
    """Queues rows for a thread that sends them, so that a slow or lost server never holds up a step."""

    def __init__(self, config: Config, folder: Path, resumed_step: int) -> None:
        # Ending a run would print the tracking URI, password and all.
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
        # Appending to a table downloads it first, which would draw a bar over ours.
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        self._local_store = None if _tracking_uri() else folder.resolve() / "mlflow"
        id_file = folder / "mlflow-id.txt"
        with _failure_as_user_error():
            self._client = self._connect()
            run = None
            if resumed_step > 0 and id_file.exists():
                run = self._reopen_run(read_text(id_file).strip(), config.run.tracker)
            if run is None:
                run = self._create_run(config.run.tracker, default_name=folder.resolve().name)
                write_text(id_file, run.info.run_id)
            self._run_id = run.info.run_id
            self._log_config(config, run)

        self._mlflow_names: dict[str, str] = {}  # by the metric's name in a row
        self._warned_of: set[str] = set()
        self._queue: queue.SimpleQueue[_QueuedRow | None] = queue.SimpleQueue()  # None ends the run
        self._final_status = "FAILED"
        self._sender = threading.Thread(target=self._send_until_closed, name="mlflow", daemon=True)
        self._sender.start()

    def _connect(self) -> Any:
        from mlflow import MlflowClient

        if self._local_store is None:
            log.info("MLflow: logging to %s", _without_credentials(_tracking_uri()))
            return MlflowClient(_tracking_uri())
        from sqlalchemy.engine import URL

        self._local_store.mkdir(exist_ok=True)
        uri = URL.create("sqlite", database=str(self._local_store / "mlflow.db")).render_as_string()
        log.info("MLflow: see the run with `mlflow ui --backend-store-uri %s`", uri)
        return MlflowClient(f"{uri}?timeout={next(_sqlite_lock_seconds)}")

    def _create_run(self, settings: TrackerConfig, default_name: str) -> Any:
        from mlflow.exceptions import MlflowException

        name = _experiment_name(settings)
        experiment_id = _find_experiment(self._client, name)
        if experiment_id is None:
            # A database's default place for artifacts is ./mlruns, outside the run's folder.
            artifacts = (self._local_store / "artifacts").as_uri() if self._local_store else None
            try:
                experiment_id = self._client.create_experiment(name, artifact_location=artifacts)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
                experiment_id = _find_experiment(self._client, name)  # another run of a sweep was quicker
        return self._client.create_run(experiment_id, run_name=settings.name or default_name)

    def _reopen_run(self, run_id: str, settings: TrackerConfig) -> Any:
        """The earlier run, or None if it was deleted or is in another store."""
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            run = None
        if run is None or run.info.lifecycle_stage == "deleted":
            log.warning("MLflow no longer has the run %s, so the remaining steps go to a new one", run_id)
            return None
        self._client.update_run(run_id, status="RUNNING", name=settings.name)
        return run

    def _log_config(self, config: Config, run: Any) -> None:
        """MLflow never lets a parameter change, so a resumed run's new value becomes the tag `resumed.KEY`."""
        from mlflow.entities import Param, RunTag

        params = {}
        tags = _tags(config.run.tracker)
        for dotted_key, setting in flatten(asdict(config)).items():
            key = _legal_name(dotted_key)
            value = _without_logins(str(setting))[:MAX_PARAM_LENGTH]
            if key not in run.data.params:
                params[key] = value
            elif value != run.data.params[key] or f"resumed.{key}" in run.data.tags:
                tags[f"resumed.{key}"] = value
        self._client.log_batch(
            self._run_id,
            params=[Param(key, value) for key, value in params.items()],
            tags=[RunTag(key, value) for key, value in tags.items()],
        )

    def write(self, row: Metrics) -> None:
        self._queue.put(_QueuedRow(dict(row), timestamp_ms=round(time.time() * 1000)))

    def close(self, failed: bool) -> None:
        self._final_status = "FAILED" if failed else "FINISHED"
        self._queue.put(None)
        self._sender.join(CLOSE_SECONDS)
        if self._sender.is_alive():
            log.warning("MLflow did not take the last rows within %g s. metrics.jsonl has them all", CLOSE_SECONDS)

    # All below runs in the sender's thread.

    def _send_until_closed(self) -> None:
        closed = False
        while not closed:
            # All that waits goes in one request, so a slow server gets fewer and larger ones.
            waiting = [self._queue.get()]
            while not self._queue.empty():
                waiting.append(self._queue.get())
            closed = waiting[-1] is None
            rows = [queued for queued in waiting if queued is not None]
            with self._warning_on_failure("some metrics"):
                self._send_metrics(rows)
            for queued in rows:
                with self._warning_on_failure("some samples"):
                    self._send_tables(queued.row)
        with self._warning_on_failure("the run's end"):
            self._client.set_terminated(self._run_id, self._final_status)

    @contextmanager
    def _warning_on_failure(self, what: str) -> Iterator[None]:
        """Training is worth more than its charts, so it goes on. Each kind of failure is named once."""
        try:
            yield
        except Exception as error:
            if what not in self._warned_of:
                self._warned_of.add(what)
                log.warning("MLflow did not take %s: %s. metrics.jsonl has every row", what, _reason(error))

    def _mlflow_name(self, name: str) -> str:
        """A legal name that no other metric has: `a@b` and `a+b` become `a_b` and `a_b_2`."""
        if name not in self._mlflow_names:
            candidate = _legal_name(name)
            number = 1
            while candidate in self._mlflow_names.values():
                number += 1
                candidate = f"{_legal_name(name)}_{number}"
            self._mlflow_names[name] = candidate
        return self._mlflow_names[name]

    def _send_metrics(self, rows: list[_QueuedRow]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for row, timestamp_ms in rows:
            for name, value in row.items():
                if name != "step" and isinstance(value, Real):
                    # MLflow refuses a boolean, so that becomes 0 or 1. It takes NaN and infinity.
                    metrics.append(Metric(self._mlflow_name(name), float(value), timestamp_ms, row["step"]))
        self._client.log_batch(self._run_id, metrics=metrics)

    def _send_tables(self, row: Metrics) -> None:
        """Appends to one table for each name, such as `val_samples.json`."""
        for name, samples in row.items():
            if not is_sample_table(samples):
                continue
            table = {"step": [row["step"]] * len(samples)}
            for column in samples[0]:
                cells = [sample.get(column) for sample in samples]
                table[column] = [None if cell is None else str(cell) for cell in cells]
            file_name = self._mlflow_name(name).replace(":", "_")  # which a table's name may not hold
            self._client.log_table(self._run_id, table, f"{file_name}.json")
