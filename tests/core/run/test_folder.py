import json
import sys

import pytest

from stillhouse.core.api import load_config
from stillhouse.core.utils.files import claim_folder
from stillhouse.parallel.mesh import Mesh
from tests.support.ranks import run_ranks
from tests.support.resuming import contents, interrupt_after
from tests.support.runs import assert_same_weights, metric_rows, refusal, train_file
from tests.support.tiny import token_rows


def test_a_finished_run_is_left_alone_by_itself_and_by_others(bench, caplog):
    run = bench.train({"train.steps": 2})
    same, before = {"run.dir": run, "train.steps": 2}, contents(run)
    assert train_file(bench.config(same))["step"] == 2 and "already finished" in caplog.text
    assert train_file(run / "config.yaml")["step"] == 2
    assert "optim.lr was 1e-05 and is now 0.1" in bench.refused(same | {"optim.lr": 0.1})
    assert "data.train" in bench.refused(same | {"data.train": bench.file(token_rows(seed=5))})
    assert "past this one's 1 steps" in bench.refused(same | {"train.steps": 1})
    assert contents(run) == before


def test_a_longer_run_goes_on_and_keeps_the_earlier_export(bench):
    settings = {"optim.schedule": "constant", "optim.lr": 0.01}
    run = bench.train(settings | {"train.steps": 2})
    earlier = (run / "final/model.safetensors").read_bytes()
    bench.train(settings | {"run.dir": run, "train.steps": 4})
    assert (run / "final-step-2/model.safetensors").read_bytes() == earlier
    assert_same_weights(run / "final", bench.train(settings | {"train.steps": 4}) / "final")


def test_a_folder_with_someone_elses_files_is_refused(bench):
    (bench.folder / "config.yaml").write_text("mine: true\n")
    assert "no Stillhouse run wrote" in bench.refused({"run.dir": bench.folder})
    assert (bench.folder / "config.yaml").read_text() == "mine: true\n"


def test_two_runs_cannot_share_a_folder(bench):
    path = bench.config({"run.dir": bench.folder / "run"})
    with claim_folder(bench.folder / "run", Mesh(), "run.dir"):
        assert all("Another run is writing" in message for message in run_ranks(2, refusal, train_file, path))
    assert train_file(path)["step"] == 1


def test_the_saved_config_is_resolved_and_loads_again(bench):
    config = load_config(bench.train({"teacher.path": bench.zoo(seed=1), "run.tracker.name": "\\${x}"}) / "config.yaml")
    assert (config.loss.kd_weight, config.loss.ce_weight, config.teacher.top_k) == (1, 0, 64)
    assert (config.run.precision, config.run.tracker.name) == ("fp32", "${x}")


def interrupted_then_resumed(bench, monkeypatch, settings):
    run = bench.folder / "run"
    path = bench.config(settings | {"run.dir": run, "train.steps": 4, "train.save_every": 2})
    interrupt_after(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        train_file(path)
    train_file(path)
    return run


def test_tensorboard_has_each_step_once_after_a_resume(bench, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = interrupted_then_resumed(bench, monkeypatch, {"run.log_to": ["tensorboard"]})
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([row["loss"] for row in metric_rows(run)])


def test_wandb_offline_gets_the_resolved_config_and_continues_one_run(bench, monkeypatch):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(bench.folder / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline"), monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        tracker = {"project": "a-project", "name": "a-name", "tags": ["a-tag"]}
        run = interrupted_then_resumed(bench, monkeypatch, {"run.log_to": ["wandb"], "run.tracker": tracker})
    finally:
        wandb.teardown()
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert {path.stem for path in files} == {"run-" + (run / "wandb-id.txt").read_text()}
    logged = b"".join(path.read_bytes() for path in files).replace(b": ", b":")
    for text in ("a-project", "a-name", "a-tag", '"ce_weight":1.0', json.dumps(metric_rows(run)[-1]["loss"])):
        assert text.encode() in logged


@pytest.mark.parametrize("name", ["wandb", "tensorboard"])
def test_a_missing_tracker_names_its_install_command(bench, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    assert f"pip install {name}" in bench.refused({"run.log_to": [name]})


def test_a_resume_removes_the_checkpoint_that_a_kill_cut_short(bench):
    settings = {"run.dir": bench.folder / "run"}
    leftover = bench.train(settings | {"train.steps": 1}) / "checkpoints" / ".step-7.partial"
    leftover.mkdir()
    (leftover / "shard-00000.safetensors").write_bytes(b"cut short")
    bench.train(settings | {"train.steps": 2})
    assert not leftover.exists()
