"""Rows whose names a user chose, in TensorBoard and W&B. tests/core/run/test_folder.py has their resumes."""

import math

from stillhouse.core.api import UserError, load_config
from stillhouse.core.monitoring import trackers
from stillhouse.core.monitoring.metrics import read_rows

ROWS = [{"step": 1, "pass@1 <b>": 0.25, "flag": True, "unknown": None, "ratio": math.nan}, {"step": 1}]


def write_rows(bench, tracker_name):
    with_keys = {"data.val": "s3://me:hunter2@bucket/a.jsonl", "data.chat_template_kwargs": {"api_key": "hunter2"}}
    config = load_config(bench.config({"run.log_to": [tracker_name]} | with_keys))
    for tracker in trackers.open_trackers(config, bench.folder, resumed_step=0):
        for row in ROWS:
            tracker.write(row)
        tracker.close(failed=False)


def test_tensorboard_and_the_metrics_file_take_a_callbacks_row(bench):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    write_rows(bench, "tensorboard")
    events = EventAccumulator(str(bench.folder / "tensorboard")).Reload()
    assert [events.Scalars(name)[0].value for name in ("pass@1 <b>", "flag")] == [0.25, 1]
    assert read_rows(bench.folder) == [ROWS[0] | {"ratio": None}, ROWS[1]]
    shown_config = events.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
    assert b"bucket/a.jsonl" in shown_config and b"hunter2" not in shown_config


def test_wandb_takes_a_callbacks_row(bench, monkeypatch):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(bench.folder / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        write_rows(bench, "wandb")
    finally:
        wandb.teardown()
    (path,) = bench.folder.glob("wandb/offline-run-*/*.wandb")
    assert b"pass@1 <b>" in path.read_bytes()
    assert b"bucket/a.jsonl" in path.read_bytes() and b"hunter2" not in path.read_bytes()


def test_a_tracker_that_does_not_start_ends_those_before_it(bench, monkeypatch):
    endings = []

    class Started:
        def close(self, failed):
            endings.append(failed)

    def refuses(*_):
        raise UserError("No")

    monkeypatch.setattr(trackers, "TRACKERS", {"tensorboard": lambda *_: Started(), "wandb": refuses})
    assert bench.refused({"run.log_to": ["tensorboard", "wandb"]}) == "No"
    assert endings == [True]
