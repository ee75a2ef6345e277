"""A user's script for `torchrun`, which opens and closes meshes in every order.

Its arguments are a config that trains, and a folder for the runs.
"""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from stillhouse.core.api import UserError, evaluate, load_config, train
from stillhouse.parallel.mesh import open_mesh

CPU = torch.device("cpu")


def resources():
    gc.collect()
    threads = len(os.listdir("/proc/self/task"))
    return {"threads": threads, "descriptors": len(os.listdir("/dev/fd")), "excepthook": sys.excepthook}


def check_sum(group):
    value = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(value, group=group.handle)
    assert value.item() == 3


def open_layouts():
    for axis in ("tp", "pp", "cp", "ep"):
        with open_mesh(CPU, **{axis: 2}) as mesh:
            check_sum(getattr(mesh, axis))
            assert mesh.regrouped(1, 1, False) == mesh.regrouped(1, 1, False)  # as for each stage's teacher


def close_the_older_mesh_first():
    older = open_mesh(CPU, tp=2)
    older.__enter__()
    with open_mesh(CPU, pp=2) as mesh:
        older.__exit__(None, None, None)
        check_sum(mesh.regrouped(1, 1, False).pp)
        check_sum(mesh.world)


def main(path, folder):
    def config(name, *overrides):
        return load_config(path, [f"run.dir={Path(folder) / name}", *overrides])

    def fail_on_all_ranks():
        # The first is refused before the mesh opens, and the second inside it.
        for mistake in ("data.train=absent.jsonl", f"run.branch_from={folder}/absent"):
            with pytest.raises(UserError, match="absent"):
                train(config("refused", mistake))

    def train_inside_a_mesh():
        with open_mesh(CPU, tp=2) as mesh:
            open_layouts()
            held = resources()
            fail_on_all_ranks()
            check_sum(mesh.tp)
            assert train(config("nested"))["loss"] == first["loss"]
            assert resources() == held
            check_sum(mesh.tp)

    first = train(config("first"))
    assert train(config("second", "parallel.pp=2"))["loss"] == pytest.approx(first["loss"], rel=1e-5)
    final = f"model.path={folder}/first/final"
    assert evaluate(config("scored", final))["val_loss"] == pytest.approx(first["val_loss"], rel=1e-5)
    held = resources()

    fail_on_all_ranks()
    open_layouts()
    train_inside_a_mesh()
    close_the_older_mesh_first()
    assert resources() == held and not dist.is_initialized()

    dist.init_process_group("gloo")
    held = resources()
    fail_on_all_ranks()
    assert train(config("in-the-callers-group"))["loss"] == first["loss"]
    assert resources() == held
    dist.barrier()
    dist.destroy_process_group()

    open_layouts()
    fail_on_all_ranks()  # the process must also exit cleanly after an error that it caught
    print("all went well")


if __name__ == "__main__":
    main(*sys.argv[1:])
