"""Brings the ranks together before they read anything, so that they can tell a slow rank from a lost one."""

import os
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta

import torch.distributed as dist

from stillhouse.core.config.schema import Config
from stillhouse.core.utils.device import select_device
from stillhouse.parallel.init import rendezvous
from stillhouse.parallel.mesh import launched_world_size


def meet_ranks(config: Config) -> AbstractContextManager[object]:
    """Returns the context of a command, in which a rank may download or tokenize at length until the mesh opens."""
    can_meet = dist.is_initialized() or "MASTER_ADDR" in os.environ
    if launched_world_size() == 1 or not can_meet:
        return nullcontext()
    return rendezvous(select_device(config.run.device), timedelta(seconds=config.parallel.timeout_seconds))
