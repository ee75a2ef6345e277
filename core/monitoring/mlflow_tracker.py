"""Logs a run to MLflow: to `MLFLOW_TRACKING_URI`, or else to an SQLite store in the run's folder.

It goes through `MlflowClient`, so the calling program's own active MLflow run is left alone.
"""

import itertools
import logging
import os
import re
import sqlite3
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from numbers import Real
from pathlib import Path
from typing import Any

from stillhouse.core.config.schema import Config, TrackerConfig
from stillhouse.core.config.trees import flatten
from stillhouse.core.monitoring.metrics import Metrics, is_sample_table
from stillhouse.core.utils.errors import UserError, first_line, import_extra
from stillhouse.core.utils.files import read_text, write_text
from stillhouse.core.utils.logging import log
from stillhouse.core.utils.redaction import redacted, redacted_settings
from stillhouse.parallel.mesh import launched_rank

# MLflow is set through the environment. These hold while it works for a run, unless the user has set them.
ENVIRONMENT_DEFAULTS = {
    # Left to itself, MLflow retries each request for about four minutes, and the process cannot exit meanwhile.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    # Rows go in few, large requests, so that those to a lost server fail faster than new ones come.
    "MLFLOW_ASYNC_LOGGING_BUFFERING_SECONDS": "5",
    # Appending to a table downloads it first, which would draw a bar over ours.
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # Ending a run would print the tracking URI, password and all.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
ASYNC_LOGGER = "mlflow.utils.async_logging.async_logging_queue"  # it reports each request that failed
DATABASE_SERVERS = ("postgresql", "mysql", "mssql")
CLOSE_SECONDS = 60  # how long the end of a run waits for rows that have not been sent
MAX_NAME_LENGTH = 230  # MLflow allows 250. The rest is for a prefix or a suffix
MAX_PARAM_LENGTH = 6000

# How long a write to the local store waits for a reader, such as `mlflow ui`. It differs for each tracker because
# MLflow keeps one connection for each URI, which is broken once a program has removed that run's folder.
_sqlite_lock_seconds = itertools.count(30)


def _tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI", "")


def _shown_uri() -> str:
    """Returns the tracking URI without its login and its query, where a database's driver may have the password."""
    return re.sub(r"://.*@", "://***@", _tracking_uri()).partition("?")[0]


def _reason(error: BaseException) -> str:
    """Returns why a call failed. The system's own words ("Connection refused") lie under several wrappers."""
    root = error
    while root.__context__ is not None:
        root = root.__context__
    return redacted(first_line(root if isinstance(root, OSError | sqlite3.Error) else error))


@contextmanager
def _failure_as_user_error() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # MLflow lets through the errors of requests, SQLAlchemy and the database's driver
        if _tracking_uri():
            where = _shown_uri()
            fix = "Check the server and MLFLOW_TRACKING_URI, or unset that to log into run.dir"
        else:
            where = "the store in run.dir"
            fix = "Repair or remove its mlflow folder, or set MLFLOW_TRACKING_URI"
        # Not chained, because the original message may hold the password.
        raise UserError(f"MLflow cannot log to {where}: {_reason(error)}. {fix}") from None


@contextmanager
def _environment_defaults() -> Iterator[None]:
    added = {name: value for name, value in ENVIRONMENT_DEFAULTS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def _ignoring(error_code: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise


def _experiment_name(settings: TrackerConfig) -> str:
    return settings.project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "stillhouse"


def _find_experiment(client: Any, name: str) -> str | None:
    """Returns the experiment's id, if it exists."""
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

    with _failure_as_user_error(), _environment_defaults():
        if uri.startswith(DATABASE_SERVERS):  # MLflow retries these for 100 seconds, whatever the environment says
            import sqlalchemy

            sqlalchemy.create_engine(uri, poolclass=sqlalchemy.pool.NullPool).connect().close()
        _find_experiment(MlflowClient(uri), _experiment_name(config.run.tracker))


def _legal_name(name: str) -> str:
    """Returns the nearest name that MLflow takes: a plain relative path of letters, digits and `_-. :/`."""
    name = re.sub(r"[^\w\-. :/]", "_", name)
    parts = [part if part and not part.startswith(".") else f"_{part}" for part in name.split("/")]
    return "/".join(parts)[:MAX_NAME_LENGTH].rstrip("/.") or "_"


class MlflowTracker:
    """This `Tracker` logs through the client's asynchronous queue, so that a slow server never holds up a step."""

    def __init__(self, config: Config, folder: Path, resumed_step: int) -> None:
        self._local_store = None if _tracking_uri() else folder.resolve() / "mlflow"
        self._mlflow_names: dict[str, str] = {}  # by the metric's name in a row
        self._warned_of: set[str] = set()
        id_file = folder / "mlflow-id.txt"
        with ExitStack() as stack, _failure_as_user_error():
            stack.enter_context(_environment_defaults())
            self._client = self._connect()
            run = None
            if resumed_step > 0 and id_file.exists():
                run = self._reopen_run(read_text(id_file).strip(), config.run.tracker)
            if run is None:
                run = self._create_run(config.run.tracker, default_name=folder.resolve().name)
                write_text(id_file, run.info.run_id)
            self._run_id = run.info.run_id
            self._log_config(config, run)

            logging.getLogger(ASYNC_LOGGER).addFilter(self._warn_in_its_place)
            stack.callback(logging.getLogger(ASYNC_LOGGER).removeFilter, self._warn_in_its_place)
            self._until_the_end = stack.pop_all()
        self._background = ThreadPoolExecutor(1, "mlflow")  # the client has no asynchronous call for tables or the end

    def _connect(self) -> Any:
        from mlflow import MlflowClient

        if self._local_store is None:
            log.info("MLflow: logging to %s", _shown_uri())
            return MlflowClient(_tracking_uri())
        from sqlalchemy.engine import URL

        self._local_store.mkdir(exist_ok=True)
        uri = URL.create("sqlite", database=str(self._local_store / "mlflow.db")).render_as_string()
        log.info("MLflow: see the run with `mlflow ui --backend-store-uri %s`", uri)
        return MlflowClient(f"{uri}?timeout={next(_sqlite_lock_seconds)}")

    def _create_run(self, settings: TrackerConfig, default_name: str) -> Any:
        name = _experiment_name(settings)
        if _find_experiment(self._client, name) is None:
            # A database's default place for artifacts is ./mlruns, outside the run's folder.
            artifacts = (self._local_store / "artifacts").as_uri() if self._local_store else None
            with _ignoring("RESOURCE_ALREADY_EXISTS"):  # another run of a sweep was quicker
                self._client.create_experiment(name, artifact_location=artifacts)
        return self._client.create_run(_find_experiment(self._client, name), run_name=settings.name or default_name)

    def _reopen_run(self, run_id: str, settings: TrackerConfig) -> Any:
        """Returns the earlier run, or None if it was deleted or is in another store."""
        with _ignoring("RESOURCE_DOES_NOT_EXIST"):
            run = self._client.get_run(run_id)
            if run.info.lifecycle_stage != "deleted":
                self._client.update_run(run_id, status="RUNNING", name=settings.name)
                return run
        log.warning("MLflow no longer has the run %s, so the remaining steps go to a new one", run_id)
        return None

    def _log_config(self, config: Config, run: Any) -> None:
        """Logs the config as parameters. Those never change, so a resumed run's new value is the tag `resumed.KEY`."""
        from mlflow.entities import Param, RunTag

        params = []
        tags = {}
        for tag in config.run.tracker.tags:
            key, equals, value = tag.partition("=")
            tags[_legal_name(key)] = value if equals else "true"  # each needs a value
        for dotted_key, setting in flatten(redacted_settings(asdict(config))).items():
            key = _legal_name(dotted_key)
            value = str(setting)[:MAX_PARAM_LENGTH]
            if key not in run.data.params:
                params.append(Param(key, value))
            elif value != run.data.params[key] or f"resumed.{key}" in run.data.tags:
                tags[f"resumed.{key}"] = value
        run_tags = [RunTag(key, value) for key, value in tags.items()]
        self._client.log_batch(self._run_id, params=params, tags=run_tags, synchronous=True)

    def write(self, row: Metrics) -> None:
        from mlflow.entities import Metric

        step = row["step"]
        timestamp_ms = round(time.time() * 1000)
        metrics = []
        for name, value in row.items():
            if is_sample_table(value):
                self._background.submit(self._log_table, self._mlflow_name(name), value, step)
            elif name != "step" and isinstance(value, Real):
                # MLflow refuses a boolean, so that becomes 0 or 1. It takes NaN and infinity.
                metrics.append(Metric(self._mlflow_name(name), float(value), timestamp_ms, step))
        self._client.log_batch(self._run_id, metrics=metrics, synchronous=False)

    def close(self, failed: bool) -> None:
        ending = self._background.submit(self._end_run, "FAILED" if failed else "FINISHED")
        self._background.shutdown(wait=False)
        if wait([ending], CLOSE_SECONDS).not_done:
            log.warning("MLflow did not take the last rows within %g s. metrics.jsonl has them all", CLOSE_SECONDS)

    def _end_run(self, status: str) -> None:
        with self._until_the_end, self._warning_on_failure("the run's end"):
            self._client.set_terminated(self._run_id, status)  # which first sends what the client has queued

    def _warn_once(self, what: str, reason: str) -> None:
        """Warns of the first failure of each kind. Training is worth more than its charts, so it continues."""
        if what not in self._warned_of:
            self._warned_of.add(what)
            log.warning("MLflow did not take %s: %s. metrics.jsonl has every row", what, reason)

    def _warn_in_its_place(self, record: logging.LogRecord) -> bool:
        """Filters out MLflow's own report of a failed request, which would repeat, and may hold the password."""
        self._warn_once("some metrics", redacted(record.getMessage().split("\n")[0]))
        return False

    @contextmanager
    def _warning_on_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn_once(what, _reason(error))

    def _mlflow_name(self, name: str) -> str:
        """Returns a legal name that no other metric has: `a@b` and `a+b` become `a_b` and `a_b_2`."""
        if name not in self._mlflow_names:
            legal = _legal_name(name)
            candidates = itertools.chain([legal], (f"{legal}_{number}" for number in itertools.count(2)))
            self._mlflow_names[name] = next(each for each in candidates if each not in self._mlflow_names.values())
        return self._mlflow_names[name]

    def _log_table(self, name: str, samples: list[dict[str, Any]], step: int) -> None:
        """Appends the samples to the table of their name, such as `val_samples.json`."""
        table: dict[str, list[Any]] = {"step": [step] * len(samples)}
        for column in samples[0]:
            cells = [sample.get(column) for sample in samples]
            table[column] = [None if cell is None else str(cell) for cell in cells]
        file_name = name.replace(":", "_")  # which a table's name may not hold
        with self._warning_on_failure("some samples"):
            self._client.log_table(self._run_id, table, f"{file_name}.json")
