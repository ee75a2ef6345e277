"""The log file in a run's folder."""

import io
import logging
import os
import platform
import sys
import warnings
from contextlib import suppress
from importlib.metadata import version

import pytest
import torch

from stillhouse.core.utils.logging import console, log
from stillhouse.core.utils.redaction import redacted
from stillhouse.core.utils.run_log import LOG_NAME, copy_to_log, open_log, recording
from stillhouse.parallel.mesh import Mesh


def test_messages_warnings_and_the_traceback_are_in_the_file_once_and_without_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "correct-horse")
    with suppress(KeyError), pytest.warns(UserWarning, match="from Python"), recording():
        log.warning("early")
        assert not list(tmp_path.iterdir())
        open_log(tmp_path, Mesh())
        logging.getLogger("transformers.generation").error("from a library: %s", "correct-horse")
        warnings.warn("from Python", stacklevel=1)
        logging.getLogger("stillhouse.mine").info("from a reward")
        raise KeyError("correct-horse")
    log.warning("afterwards")
    lines = (tmp_path / LOG_NAME).read_text().splitlines()
    assert lines[4:6] == ["warning: early", "warning: from a library: ***"]
    assert lines[6].endswith(": UserWarning: from Python")
    assert lines[7:9] == ["from a reward", "Traceback (most recent call last):"]
    assert lines[-1] == "KeyError: '***'"


def test_a_childs_output_is_copied_without_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "correct-horse")
    copy_to_log(io.BytesIO(b"100% correct-horse\n\xff"), tmp_path / "actor-0.log").join()
    assert (tmp_path / "actor-0.log").read_text() == "100% ***\n\\xff\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_log_file_on_a_full_disk_costs_one_warning(tmp_path, capsys):
    (tmp_path / LOG_NAME).symlink_to("/dev/full")
    with recording():
        open_log(tmp_path, Mesh())
        log.info("a step")
    assert capsys.readouterr().err.count("No space left on device") == 1


def test_each_run_has_its_own_file_and_a_resume_appends(bench):
    settings = {"run.dir": bench.folder / "run", "data.train": bench.file([{"text": "Low tide."}] * 7)}
    path = bench.train(settings | {"train.steps": 1}) / LOG_NAME
    first = path.read_text()
    for fact in (
        f"stillhouse {version('stillhouse')}",
        platform.python_version(),
        torch.__version__,
        "cpu",
        "step 1/1",
    ):
        assert fact in first
    bench.train()
    assert "different run" in bench.refused(settings | {"optim.lr": 0.5})
    assert path.read_text() == first
    bench.train(settings | {"train.steps": 2})
    assert path.read_text().startswith(first)
    assert [path.read_text().count(part) for part in ("command: ", "Resuming from", "step 2/2")] == [2, 1, 1]


def test_every_ranks_lines_are_in_the_file(bench):
    text = (bench.train({"parallel.pp": 2}, world=2) / LOG_NAME).read_text()
    assert [text.count(f"rank {rank} (pp {rank}, dp 0, tp 0): model layers") for rank in (0, 1)] == [1, 1]
    assert text.count("command: ") == 1


def test_training_outlives_its_consoles_reader(bench, monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    monkeypatch.setattr(log, "handlers", [console])  # which pytest's own handlers keep away
    (bench.folder / "loud.py").write_text("def say(event): print('said', event, flush=True)")
    with open(writer, "w") as output:
        monkeypatch.setattr(sys, "stdout", output)
        run = bench.train({"train.callbacks": [f"{bench.folder}/loud.py:say"]})
    assert (run / "final").is_dir() and "step 1/1" in (run / LOG_NAME).read_text()
    assert capsys.readouterr().err.count("pipe was closed") == 1


def test_a_full_memory_is_the_last_line(bench, monkeypatch):
    monkeypatch.setattr("stillhouse.core.training.loop.Loop.run", lambda self: torch.empty(2**58))
    message = bench.refused({"run.dir": bench.folder / "run"})
    text = (bench.folder / "run" / LOG_NAME).read_text()
    assert "Out of CPU memory" in message and text.endswith(f"error: {message}\n")


@pytest.mark.parametrize(
    "form", ["https://me:{}@host/a", "https://host/a?b=1&X-Amz-Signature={}", "judge.api_key={}", "Bearer {}", "hf_{}"]
)
def test_what_has_the_form_of_a_key_is_hidden(form):
    assert "x1" not in redacted(form.format("x1" * 17))


def test_ordinary_text_is_kept(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "disabled")
    text = "disabled; micro_batch_tokens=4096 eos_token=</s> https://host/a?page=2 me@host, the password: unknown"
    assert redacted(text) == text
