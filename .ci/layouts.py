"""Trains on each layout of a table, with all ranks on one device, and compares each run with one process.

That tests the order and the results of real NCCL calls, and says nothing about their speed.
"""

import argparse
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' tiny models

from stillhouse.core.api import load_config
from stillhouse.core.utils.logging import only_warnings
from stillhouse.parallel.groups import BACKENDS
from tests.support.one_device import train_on_one_device
from tests.support.runs import Workbench, stored
from tests.support.tiny import Zoo


class Layout(NamedTuple):
    name: str
    world: int  # dp takes the ranks that are left
    family: str
    settings: dict[str, int]


LAYOUTS = [
    Layout("dp", 2, "qwen3", {}),
    Layout("zero 3", 2, "qwen3", {"parallel.zero": 3, "teacher.parallel.zero": 3}),
    Layout("cp", 2, "qwen3", {"parallel.cp": 2}),
    Layout("cp and zero 3", 2, "qwen3", {"parallel.cp": 2, "parallel.zero": 3, "teacher.parallel.zero": 3}),
    Layout("tp", 2, "qwen3", {"parallel.tp": 2}),
    Layout("pp", 2, "qwen3", {"parallel.pp": 2, "parallel.virtual_stages": 2}),
    Layout("ep", 2, "mixtral", {"parallel.ep": 2}),
    Layout("tp and pp", 4, "llama", {"parallel.tp": 2, "parallel.pp": 2}),
]
JOBS = {
    "distillation": {"teacher.top_k": 8},
    "on-policy": {"rollout": {"mode": "colocated", "max_new_tokens": 12, "samples_per_prompt": 2}},
}


class Run(NamedTuple):
    layout: Layout
    job: str
    precision: str


# Samples that were drawn in bf16 would differ between layouts, so on-policy runs are compared in fp32 alone.
RUNS = [
    Run(layout, job, precision)
    for layout in LAYOUTS
    for job, precision in [("distillation", "fp32"), ("distillation", "bf16"), ("on-policy", "fp32")]
]
# Several unlike steps, by plain SGD, so that the change in the weights is the sum of the gradients.
STEPS = {"train.steps": 3, "train.batch_size": 4, "optim.name": "sgd", "optim.lr": 0.5, "run.export_dtype": "fp32"}
TOLERANCE = 1e-3  # of that change, relative. A lost or doubled transfer gives a large part of 1
BF16_FACTOR = 3  # in bf16, a layout may be this many times as far from the fp32 run as one process is


def relative_error(start: Path, sharded_run: Path, single_run: Path) -> float:
    """How far the sharded run's change of a weight is from one process's, relative to that. The largest of all."""
    before = stored(start)
    found = stored(sharded_run / "final")
    expected = stored(single_run / "final")
    changes = {name: float((expected[name] - before[name]).norm()) for name in before}
    errors = {name: float((found[name] - expected[name]).norm()) for name in before}
    floor = 0.01 * max(changes.values())  # for weights that only rounding moves
    return max(errors[name] / max(changes[name], floor) for name in before)


def compare_layouts(device: str, folder: Path) -> bool:
    """Prints each layout's error, and says whether all are within the tolerance."""
    bench = Workbench(folder, Zoo(folder))

    def settings_of(run: Run) -> dict[str, Any]:
        models = {"model.path": bench.zoo(run.layout.family), "teacher.path": bench.zoo(seed=1)}
        running = {"run.device": device, "run.precision": run.precision, "train.micro_batch_tokens": 20}
        return STEPS | JOBS[run.job] | models | running

    def write_config(run: Run) -> Path:
        return bench.config(settings_of(run) | run.layout.settings | {"parallel.timeout_seconds": 90})

    @cache
    def single_run(family: str, job: str, precision: str) -> Path:
        with only_warnings():
            return bench.train(settings_of(Run(Layout("one process", 1, family, {}), job, precision)))

    def agrees(run: Run, run_folder: Path) -> bool:
        family = run.layout.family
        start = bench.zoo(family)
        exact = single_run(family, run.job, "fp32")
        error = relative_error(start, run_folder, exact)
        bound = TOLERANCE
        if run.precision == "bf16":
            bound = BF16_FACTOR * relative_error(start, single_run(family, run.job, "bf16"), exact)
        verdict = "agrees" if error < bound else "DIFFERS"
        name = f"{run.layout.name}, {run.job} in {run.precision}, over {BACKENDS[device]}"
        print(f"{name}: error {error:.1e} of at most {bound:.1e}, {verdict}")
        return error < bound

    verdicts = []
    log = folder / "ranks.log"
    for world in sorted({layout.world for layout in LAYOUTS}):
        # One set of processes trains all the runs of a world size, because starting them on a GPU is the slow part.
        runs = [run for run in RUNS if run.layout.world == world]
        configs = [write_config(run) for run in runs]
        statuses = train_on_one_device(world, device, configs, log)
        if any(statuses):
            sys.exit(f"{log.read_text()[-4000:]}\nThe {world} ranks ended with the statuses {statuses}")
        for run, config in zip(runs, configs, strict=True):
            verdicts.append(agrees(run, Path(load_config(config).run.dir)))
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=BACKENDS, default="cuda")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not compare_layouts(arguments.device, Path(scratch)):
            sys.exit("A layout differs from one process")


if __name__ == "__main__":
    main()
