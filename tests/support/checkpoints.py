"""A short run that saves often, for tests that cut it off and resume it."""

import shutil

from stillhouse.core.checkpoint.index import saved_steps

SETTINGS = {"train.steps": 6, "train.batch_size": 5, "data.shuffle": True, "optim.lr": 3e-3, "optim.eps": 1e-4}
SETTINGS |= {"optim.weight_decay": 0.1, "optim.warmup_steps": 1, "train.save_every": 2, "train.keep_last": 9}


def rewound(run, target, step):
    """The folder as a kill just before the next save would have left it."""
    shutil.copytree(run, target, ignore=shutil.ignore_patterns("final"))
    for saved in saved_steps(target / "checkpoints"):
        if saved > step:
            shutil.rmtree(target / f"checkpoints/step-{saved}")
    with (target / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    return target
