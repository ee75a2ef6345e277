import errno
import os
import threading

import pytest
import torch

from stillhouse.core.checkpoint import publishing, saver
from stillhouse.core.checkpoint.index import open_checkpoint
from stillhouse.core.training import loop
from stillhouse.core.utils import host_memory
from tests.support.checkpoints import SETTINGS
from tests.support.clocks import HUNG_SECONDS
from tests.support.ranks import run_ranks
from tests.support.resuming import interrupted
from tests.support.runs import assert_same_weights, refusal, train_file, whole_tensors


def test_each_element_is_saved_once(bench):
    settings = {"model.path": bench.zoo(num_key_value_heads=1), "parallel.tp": 2, "parallel.pp": 2}
    run = bench.train(settings | {"model.freeze.patterns": ["v_proj", "input_layernorm"]}, 8)
    for name, tensor in open_checkpoint(run / "checkpoints/step-1").tensors.items():
        assert sum(torch.Size(piece.size).numel() for piece in tensor.pieces) == torch.Size(tensor.shape).numel(), name


def _train_until_the_disk_fills(path, full_rank):
    write = publishing.write_tensors

    def write_or_fail(file, entries):
        if "step-4" in str(file) and file.name == f"shard-0000{full_rank}.safetensors":
            file.write_bytes(b"cut short")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(file, entries)

    publishing.write_tensors = write_or_fail
    return refusal(train_file, path)


@pytest.mark.parametrize("world", [1, 2])
def test_a_full_disk_leaves_the_last_checkpoint_whole(bench, world):
    settings = SETTINGS | {"run.dir": bench.folder / "run", "train.keep_last": 1}
    messages = run_ranks(world, _train_until_the_disk_fills, bench.config(settings), world - 1)
    assert all("No space left" in message and "step-4" in message for message in messages)
    assert [path.name for path in (bench.folder / "run/checkpoints").iterdir()] == ["step-2"]
    assert_same_weights(bench.train(settings, world) / "final", bench.train(SETTINGS, world) / "final")


def test_training_goes_on_while_a_checkpoint_is_written(bench, monkeypatch):
    unbroken, step_3_done = bench.train(SETTINGS), threading.Event()
    write, step = publishing.write_tensors, loop.train_step

    def write_late(file, entries):
        assert step_3_done.wait(HUNG_SECONDS), "the loop waited for the save"
        return write(file, entries)

    def step_and_tell(*arguments):
        result = step(*arguments)
        if result.metrics["step"] == 3:
            step_3_done.set()
        return result

    monkeypatch.setattr(publishing, "write_tensors", write_late)
    monkeypatch.setattr(loop, "train_step", step_and_tell)
    saved = [whole_tensors(run / "checkpoints/step-2") for run in (bench.train(SETTINGS), unbroken)]
    torch.testing.assert_close(*saved, atol=0, rtol=0)


def _train_on_a_full_host(path):
    """The second rank's host has no room. Returns whether each file was written by the training thread."""
    write, in_foreground = publishing.write_tensors, []

    def noting(file, entries):
        if "checkpoints" in file.parts:
            in_foreground.append(threading.current_thread() is threading.main_thread())
        return write(file, entries)

    publishing.write_tensors = noting
    if torch.distributed.get_rank() == 1:
        host_memory.free_host_memory = lambda: 1000
    train_file(path)
    return in_foreground


def test_with_no_room_for_a_copy_all_ranks_write_the_same_checkpoint_in_the_foreground(bench):
    settings = SETTINGS | {"train.steps": 3}
    path = bench.config(settings | {"run.dir": bench.folder / "run"})
    assert run_ranks(2, _train_on_a_full_host, path) == [[True] * 4] * 2
    saved = [whole_tensors(run / "checkpoints/step-2") for run in (bench.folder / "run", bench.train(settings, 2))]
    torch.testing.assert_close(*saved, atol=0, rtol=0)


def test_a_failing_step_lets_the_checkpoint_in_flight_finish(bench, monkeypatch):
    write, wait, is_awaited = publishing.write_tensors, saver.Saver.wait, threading.Event()

    def write_once_awaited(file, entries):
        assert is_awaited.wait(HUNG_SECONDS)
        return write(file, entries)

    def tell_and_wait(self):
        if self._thread is not None:
            is_awaited.set()
        wait(self)

    monkeypatch.setattr(publishing, "write_tensors", write_once_awaited)
    monkeypatch.setattr(saver.Saver, "wait", tell_and_wait)
    interrupted(bench, monkeypatch, SETTINGS | {"run.dir": bench.folder / "run"}, after_step=2)
    assert open_checkpoint(bench.folder / "run/checkpoints/step-2").step == 2
