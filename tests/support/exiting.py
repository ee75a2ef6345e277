"""A user's script for `torchrun`, which exits while gloo's thread still holds the tensors of its last collective."""

import sys
from contextlib import suppress

import torch

from stillhouse.parallel.mesh import open_mesh

if __name__ == "__main__":
    with suppress(ValueError), open_mesh(torch.device("cpu")) as mesh:
        sys.setswitchinterval(100)  # gloo's thread now gets the GIL only when this one lets go of it
        tensors = [torch.zeros(1) for _ in range(1000)]  # it needs the GIL once to free each
        mesh.host.handle.allreduce_coalesced(tensors)
        del tensors
        sum(range(30_000_000))  # holds the GIL while the collective runs
        raise ValueError  # without an error, the barrier that closes the mesh would let go of the GIL
