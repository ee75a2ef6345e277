"""A run's saved checkpoints, each in `root/step-N`: listing them, removing old ones, and choosing the one to read."""

import re
from pathlib import Path

from stillhouse.core.checkpoint.checksums import DamagedError
from stillhouse.core.checkpoint.index import Checkpoint, is_checkpoint, open_checkpoint
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import remove_folder, writing
from stillhouse.core.utils.logging import log
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.init import without_timeout
from stillhouse.parallel.mesh import Mesh


def step_folder(root: Path, step: int) -> Path:
    return root / f"step-{step}"


def saved_steps(root: Path) -> list[int]:
    """The steps that have a checkpoint, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in root.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def remove_old(root: Path, keep_last: int, best: int | None) -> None:
    """Removes every checkpoint but the newest `keep_last` and that of the step `best`."""
    with writing(root):
        for step in saved_steps(root)[:-keep_last]:
            if step != best:
                remove_folder(step_folder(root, step))


def newest_in(folder: Path) -> Path:
    """The newest checkpoint in a run's folder or in its `checkpoints`. Any other folder is returned as it is."""
    for root in (folder / "checkpoints", folder):
        if steps := saved_steps(root):
            return step_folder(root, steps[-1])
    return folder


def find_checkpoint(folder: Path) -> Checkpoint:
    """The checkpoint that a user means by `folder`, with the files of its model verified."""
    folder = newest_in(folder)
    if not is_checkpoint(folder):
        raise UserError(f"{folder} is not a Stillhouse checkpoint. Give a run's folder, or its checkpoints/step-N")
    checkpoint = open_checkpoint(folder)
    checkpoint.verify(checkpoint.model_files)
    return checkpoint


def open_verified(folder: Path, mesh: Mesh, model_only: bool = False) -> Checkpoint:
    """Each rank verifies its share of the files. If any finds damage, all raise the same `DamagedError`."""
    local_damage = None
    with without_timeout(mesh.host):
        try:
            checkpoint = open_checkpoint(folder)
            names = sorted(checkpoint.model_files if model_only else checkpoint.files)
            checkpoint.verify(names[mesh.rank :: mesh.world.size])
        except DamagedError as error:
            local_damage = str(error)
    for damage in gather_objects(local_damage, mesh.host):
        if damage is not None:
            raise DamagedError(damage)
    return checkpoint


def _set_aside(folder: Path) -> None:
    """Renames `step-N` to `damaged-step-N-1`, or to a later number if that step was damaged before."""
    root = folder.parent
    earlier_copies = len(list(root.glob(f"damaged-{folder.name}-*")))
    with writing(root):
        folder.rename(root / f"damaged-{folder.name}-{earlier_copies + 1}")


def newest_whole_checkpoint(root: Path, mesh: Mesh) -> Checkpoint | None:
    """The checkpoint to resume from, or None if there never was one. Every rank calls this, and gets the same.

    Newer checkpoints that are damaged are reported, and kept under another name.
    """
    steps = gather_objects(saved_steps(root), mesh.host)[0]  # all ranks go by the main rank's listing
    damage_by_folder: dict[Path, str] = {}
    for step in reversed(steps):
        folder = step_folder(root, step)
        try:
            checkpoint = open_verified(folder, mesh)
        except DamagedError as error:
            damage_by_folder[folder] = str(error)
            continue
        for damaged_folder, damage in damage_by_folder.items():
            log.warning("%s. Setting that checkpoint aside and using %s", damage, folder)
            if mesh.is_main:
                _set_aside(damaged_folder)
        return checkpoint
    if damage_by_folder:
        reasons = "; ".join(damage_by_folder.values())
        raise UserError(f"No checkpoint can be resumed: {reasons}. Restore one, or choose another run.dir")
    return None
