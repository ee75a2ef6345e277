"""What the machine does to a command ends in one message with the true cause."""

import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from stillhouse.core.rewards.functions import Answer, Reward
from stillhouse.core.utils.errors import UserError, as_user_error, should_report
from stillhouse.tools import bench as bench_command
from stillhouse.tools.command import plain_errors
from tests.support.commands import finish, torchrun


def last_words(capsys, work, status=1):
    with pytest.raises(SystemExit) as caught, plain_errors():
        work()
    assert caught.value.code == status
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
def test_a_full_memory(capsys, allocate):
    assert last_words(capsys, lambda: allocate(2**58)).startswith("error: Out of CPU memory")


def test_a_full_memory_in_a_users_function_is_not_its_fault(capsys):
    reward = Reward("judge", 1, lambda completions: bytearray(2**58), built_in=False)
    line = last_words(capsys, lambda: reward.score([Answer("a", "b", [], {})], 0))
    assert line.startswith("error: Out of CPU memory (The reward judge")


def test_under_torchrun_one_ranks_failure_is_told_once(bench):
    log_file = bench.folder / "run/train.log"  # it is not there yet when the term is tried out, before the run
    source = "import os\ndef big(logprobs):\n"
    source += f"    if os.path.exists({str(log_file)!r}) and os.environ['RANK'] == '1': bytearray(2**58)\n"
    (bench.folder / "big.py").write_text(source + "    return -logprobs")
    path = bench.config({"run.dir": bench.folder / "run", "loss.terms": [f"{bench.folder}/big.py:big"]})
    output = finish(torchrun(2, "stillhouse.tools.train", path), status=1)
    for text in (output, log_file.read_text()):
        (line,) = [line for line in text.splitlines() if line.startswith("error: ")]
        assert "Out of CPU memory on rank 1" in line
    assert "(exitcode: 1)" in output


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk(capsys):
    with open("/dev/full", "wb", buffering=0) as full:
        assert "No space left on device. Make free space" in last_words(capsys, lambda: full.write(b"a"))


def kill_itself():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_worker(capsys):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        line = last_words(capsys, pool.submit(kill_itself).result)
    assert "worker process died" in line and "If memory is short" in line


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_closed_pipe(capsys, monkeypatch, size):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as output:  # closing it would fail if it still had something for the pipe
        monkeypatch.setattr(sys, "stdout", output)
        assert "Standard output was closed" in last_words(capsys, lambda: print("a" * size), status=141)


def test_a_benchmark_whose_reader_leaves_is_ended_before_the_command_exits(monkeypatch):
    reader, writer = os.pipe()
    ended = []

    def run(options):
        try:
            os.close(reader)
            yield from [{"case": "first", "seconds": 1.0}, {"case": "second", "seconds": 2.0}]
        finally:
            ended.append(True)

    monkeypatch.setattr(bench_command, "_benchmark", lambda name: SimpleNamespace(run=run, add_arguments=id))
    with open(writer, "w") as output, pytest.raises(SystemExit) as caught:
        monkeypatch.setattr(sys, "stdout", output)
        bench_command.main(["head", "--device", "cpu"])
    assert caught.value.code == 141 and ended


def test_a_full_gpu_gets_advice():
    message = str(as_user_error(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")))
    assert "Tried to allocate 2 GiB" in message and "lower train.micro_batch_tokens" in message


def test_a_gpu_that_fills_in_a_step_is_a_fault_of_the_machine(bench, capsys, monkeypatch):
    def fail(loop):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("stillhouse.core.training.loop.Loop.run", fail)
    with pytest.raises(SystemExit) as caught, plain_errors():
        bench.train()
    assert caught.value.code == 1 and "These would help" in capsys.readouterr().err


def test_any_other_error_keeps_its_traceback():
    for error in (
        RuntimeError("shapes differ"),
        KeyError("a"),
        dist.DistBackendError("NCCL error"),
        FileNotFoundError(2, "No such file"),
    ):
        assert as_user_error(error) is None


def test_the_ranks_of_a_node_tell_each_cause_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    errors = [UserError("Full on rank 0"), UserError("Full on rank 1"), UserError("Other")]
    told = []
    for rank, error in enumerate(errors):
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / str(rank) / "error.json"))
        told.append(should_report(error, "console"))
    assert told == [True, False, True]
