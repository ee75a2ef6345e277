"""A run's claim on its folder or its output, on file systems with `flock` and without."""

import errno
import fcntl
import os
import signal

import pytest

from stillhouse.core.utils.files import claim_file, claim_folder
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh
from tests.support.clocks import HUNG_SECONDS
from tests.support.ranks import end_ranks, start_ranks
from tests.support.runs import refusal

pytestmark = pytest.mark.filterwarnings("ignore:flock not supported")


def refuse_flock(monkeypatch, number):
    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    if number is not None:
        monkeypatch.setattr(fcntl, "flock", flock)


def claim(folder):
    with claim_folder(folder, Mesh(), "run.dir"):
        return True


def die_with_the_claim(folder, number):
    refuse_flock(pytest.MonkeyPatch(), number)
    with claim_folder(folder, Mesh(), "run.dir"):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("number", [None, errno.ENOSYS])
def test_a_second_run_is_refused_until_the_first_ends_or_is_killed(tmp_path, monkeypatch, number):
    folder = tmp_path / "run"
    (process,) = start_ranks(1, tmp_path, die_with_the_claim, folder, number)
    assert end_ranks([process], HUNG_SECONDS) and process.exitcode == -signal.SIGKILL
    refuse_flock(monkeypatch, number)
    with claim_folder(folder, Mesh(), "run.dir"):
        assert "Another run" in refusal(claim, folder)
    assert claim(folder)


def test_without_flock_the_lock_of_an_unknown_holder_is_named(tmp_path, monkeypatch):
    refuse_flock(monkeypatch, errno.ENOSYS)
    (tmp_path / ".lock").touch()
    assert refusal(claim, tmp_path).endswith(f"remove {tmp_path / '.lock'}")


@pytest.mark.parametrize("number", [None, errno.ENOSYS])
def test_a_claimed_file_keeps_its_content_and_a_link_meets_the_same_lock(tmp_path, monkeypatch, number):
    refuse_flock(monkeypatch, number)
    output, link = tmp_path / "out.jsonl", tmp_path / "link.jsonl"
    output.write_text("a row")
    link.symlink_to(output)
    with claim_file(output, Group(), "--output"):
        assert "another --output" in refusal(claim_file(link, Group(), "--output").__enter__)
    assert output.read_text() == "a row"


def test_a_file_system_whose_locks_are_out_of_order_is_refused(tmp_path, monkeypatch):
    refuse_flock(monkeypatch, errno.ENOLCK)
    assert "has no locks" in refusal(claim, tmp_path)


def test_a_run_needs_no_flock(bench, monkeypatch):
    refuse_flock(monkeypatch, errno.ENOSYS)
    assert (bench.train({"data.store_dir": bench.folder / "store"}) / "final").is_dir()
