"""The MLflow tracker, with the real library. Results are read back through MLflow's own client."""

import itertools
import json
import math
import os
import shutil
import socket
import sys
import threading
import traceback
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stillhouse.core.api import UserError, load_config
from stillhouse.core.monitoring import mlflow_tracker
from stillhouse.core.monitoring.mlflow_tracker import MlflowTracker
from tests.support.clocks import HUNG_SECONDS
from tests.support.runs import metric_rows, train_file
from tests.support.tiny import token_rows

# MLflow starts its telemetry when it is imported.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

MLFLOW = {"run.log_to": ["mlflow"]}


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch, tmp_path):
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)


def connect(database):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{database}")


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    """Making a store takes seconds, so most tests copy this one."""
    path = tmp_path_factory.mktemp("mlflow") / "empty.db"
    connect(path)
    return path


@pytest.fixture
def client(empty_database, tmp_path, monkeypatch):
    """Of a store that MLFLOW_TRACKING_URI names."""
    database = shutil.copy(empty_database, tmp_path / "shared.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    return connect(database)


@pytest.fixture
def open_tracker(bench):
    def open_one(settings=(), resumed_step=0):
        return MlflowTracker(load_config(bench.config(MLFLOW | dict(settings))), bench.folder, resumed_step)

    return open_one


def runs_of(client, experiment="stillhouse"):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def history(client, run, name):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))


def test_a_run_logs_into_its_own_folder_and_resumes_there_with_other_settings(bench, monkeypatch, capfd):
    from mlflow.telemetry import get_telemetry_client

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "gives way to the project")
    folder = bench.folder / "run"
    settings = MLFLOW | {
        "run.dir": folder,
        "run.tracker": {"project": "a project", "name": "a name", "tags": ["baseline", "size=135m"]},
        "data.train": bench.file(token_rows()),
        "data.val": bench.file([{"prompt": "1+1?", "completion": "007"}]),
        "eval": {"metrics": ["exact_match"], "max_new_tokens": 2},
        "optim.schedule": "constant",
    }
    bench.train(settings | {"train.steps": 2})
    bench.train(settings | {"train.steps": 4})

    client = connect(folder / "mlflow/mlflow.db")
    (run,) = runs_of(client, "a project")
    assert (run.info.run_name, run.info.status) == ("a name", "FINISHED")
    assert run.data.tags.items() >= {"baseline": "true", "size": "135m", "resumed.train.steps": "4"}.items()
    assert [tag for tag in run.data.tags if tag.startswith("resumed.")] == ["resumed.train.steps"]
    assert run.data.params.items() >= {"train.steps": "2", "loss.ce_weight": "1.0"}.items()
    for name in ("loss", "val_loss", "skipped"):
        assert history(client, run, name) == [(row["step"], row[name]) for row in metric_rows(folder, name)]
    assert [step for step, _ in history(client, run, "loss")] == [1, 2, 3, 4]

    (path,) = (folder / "mlflow/artifacts").rglob("val_samples.json")
    table = json.loads(path.read_text())
    assert table["columns"] == ["step", "prompt", "answer", "reference"]
    assert [(step, reference) for step, _, _, reference in table["data"]] == [(2, "007"), (4, "007")]
    assert [artifact.path for artifact in client.list_artifacts(run.info.run_id)] == ["val_samples.json"]
    assert not (bench.folder / "mlruns").exists()
    assert "Downloading" not in capfd.readouterr().err
    assert get_telemetry_client() is None


def test_a_program_may_remove_a_runs_folder_and_train_there_again(bench):
    folder = bench.train(MLFLOW)
    shutil.rmtree(folder)
    bench.train(MLFLOW | {"run.dir": folder})
    (run,) = runs_of(connect(folder / "mlflow/mlflow.db"))
    assert run.info.status == "FINISHED"


def test_the_environment_names_the_store_and_the_experiment(bench, client, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from outside")
    folder = bench.train(MLFLOW)
    (run,) = runs_of(client, "from outside")
    assert run.info.run_name == folder.name and run.data.metrics["loss"] == metric_rows(folder)[0]["loss"]
    assert not (folder / "mlflow").exists()

    client.delete_experiment(run.info.experiment_id)
    assert "experiment from outside is deleted" in bench.refused(MLFLOW)


def test_a_run_that_fails_ends_as_failed(bench, client, monkeypatch):
    def full_disk(*_, **__):
        raise UserError("The disk is full")

    monkeypatch.setattr("stillhouse.core.monitoring.console.ProgressDisplay.write", full_disk)
    assert "disk is full" in bench.refused(MLFLOW)
    (run,) = runs_of(client)
    assert run.info.status == "FAILED" and "loss" in run.data.metrics


def test_any_name_and_any_number_arrives(client, open_tracker, caplog):
    names = ["pass@1", "pass+1", "a//b/", "../up", "/root", "", ".", "x" * 300, "x" * 301, "größe: a/b"]
    tracker = open_tracker({"run.tracker.tags": ["why?"], "data.val": "https://me:hunter2@example.invalid/a"})
    tracker.write({"step": 1} | {name: number for number, name in enumerate(names)})
    tracker.write({"step": 1, "flag": True, "nan": math.nan, "low": -math.inf, "none": None, "empty": []})
    tracker.write({"step": 2})
    tracker.close(failed=False)
    (run,) = runs_of(client)
    metrics = run.data.metrics
    assert math.isnan(metrics.pop("nan")) and metrics.pop("low") < -1e308 and metrics.pop("flag") == 1
    assert sorted(metrics.values()) == list(range(len(names)))
    assert metrics.items() >= {"pass_1": 0, "pass_1_2": 1, "größe: a/b": 9}.items()
    assert run.data.tags["why_"] == "true" and "hunter2" not in str(run.data.params)
    assert "did not take" not in caplog.text


def test_a_resumed_run_is_running_again_unless_it_is_gone(bench, client, open_tracker, caplog):
    open_tracker({"train.save_every": 1}).close(failed=True)
    open_tracker({"train.save_every": 2}, resumed_step=1).close(failed=True)
    tracker = open_tracker({"train.save_every": 1}, resumed_step=1)
    (run,) = runs_of(client)
    assert run.info.status == "RUNNING" and run.data.tags["resumed.train.save_every"] == "1"
    tracker.close(failed=False)

    client.delete_run(run.info.run_id)
    open_tracker(resumed_step=1).close(failed=False)
    (bench.folder / "mlflow-id.txt").write_text("0" * 32)  # as after a change of server
    open_tracker(resumed_step=1).close(failed=False)
    assert len(runs_of(client)) == 2 and caplog.text.count("go to a new one") == 2


@pytest.mark.parametrize("package", ["mlflow", "alembic"])
def test_a_missing_package_names_its_install_command(bench, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install {package}" in bench.refused(MLFLOW)


@pytest.mark.parametrize("scheme", ["http", "postgresql", "htp"])
def test_a_server_that_is_down_is_refused_at_the_start_without_its_password(bench, monkeypatch, scheme):
    with closing(socket.socket()) as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswered.getsockname()[1]}"
        secret = "hunter2"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{scheme}://me:{secret}@{address}")
        with pytest.raises(UserError) as caught:
            train_file(bench.config(MLFLOW | {"run.dir": bench.folder / "run", "model.path": "./never-read"}))
    assert str(caught.value).startswith(f"MLflow cannot log to {scheme}://***@{address}: ")
    assert scheme != "http" or "Connection refused" in str(caught.value)
    assert secret not in "".join(traceback.format_exception(caught.value))
    assert not (bench.folder / "run").exists() and "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ


class Handler(BaseHTTPRequestHandler):
    """Just enough of a tracking server to start a run. It holds back, and may refuse, requests with metrics."""

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        status = 200
        if "metrics" in request:
            server.has_request.set()
            server.may_answer.wait(HUNG_SECONDS)
            server.batches.append([int(metric["step"]) for metric in request["metrics"]])
            status = server.metrics_status
        if "status" in request:
            server.run_status = request["status"]
        run = {"info": {"run_id": "a" * 32, "experiment_id": "1"}}
        answer = json.dumps({"experiment": {"experiment_id": "1"}, "run": run, "message": server.uri}).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.has_request = threading.Event()
        server.may_answer = threading.Event()
        server.batches = []
        server.metrics_status = 200
        server.uri = f"http://me:hunter2@127.0.0.1:{server.server_port}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def test_a_slow_server_holds_up_neither_a_step_nor_the_end(server, open_tracker, monkeypatch, caplog):
    monkeypatch.setattr(mlflow_tracker, "CLOSE_SECONDS", 0.1)
    tracker = open_tracker()
    tracker.write({"step": 1, "loss": 1.0})
    tracker.write({"step": 2, "loss": 1.0})
    tracker.write({"step": 3, "loss": 1.0})
    tracker.close(failed=False)
    assert server.has_request.wait(HUNG_SECONDS)
    assert server.batches == [] and "did not take the last rows" in caplog.text

    server.may_answer.set()
    tracker._background.shutdown()
    assert sorted(itertools.chain(*server.batches)) == [1, 2, 3] and server.run_status == "FINISHED"
    assert not os.environ.keys() & mlflow_tracker.ENVIRONMENT_DEFAULTS.keys()


def test_training_outlives_a_server_that_refuses_and_no_password_is_written(bench, server, caplog, capfd):
    server.metrics_status = 403
    server.may_answer.set()
    folder = bench.train(MLFLOW | {"train.steps": 3})
    assert (folder / "final").exists() and server.run_status == "FINISHED"
    assert caplog.text.count("MLflow did not take some metrics") == 1
    assert "hunter2" not in caplog.text + "".join(capfd.readouterr())
    assert not any(b"hunter2" in path.read_bytes() for path in folder.rglob("*") if path.is_file())
