"""Runs the commands as a user does."""

import subprocess
import sys

import pytest

from stillhouse.tools import cli
from tests.support.clocks import HUNG_SECONDS


def command(*arguments):
    """In this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["stillhouse", *map(str, arguments)])
        cli.main()


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-m", *map(str, arguments)], **pipes | options)


def finish(process, status=0, seconds=HUNG_SECONDS):
    """Its output."""
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        process.terminate()
    assert process.returncode == status, output
    return output


def torchrun(ranks, module, *arguments, launch=("--standalone",)):
    return start("torch.distributed.run", *launch, "--nproc-per-node", ranks, "-m", module, *arguments)
