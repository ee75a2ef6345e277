"""Learning-rate schedules."""

import math

from stillhouse.core.config.schema import OptimConfig


def lr_factor(optim: OptimConfig, step: int, total_steps: int) -> float:
    """What every group's rate is multiplied by at `step`, from 1. As in transformers, step 1 is at time 0."""
    done = step - 1
    warmup = optim.warmup_steps if optim.warmup_ratio is None else math.ceil(round(optim.warmup_ratio * total_steps, 9))
    if done < warmup:
        return optim.warmup_start_ratio + (1 - optim.warmup_start_ratio) * done / warmup
    decay_start = warmup
    if optim.schedule == "wsd":
        decay_start = max(warmup, total_steps - math.ceil(round(optim.decay_ratio * total_steps, 9)))
    if optim.schedule == "constant" or done < decay_start:
        return 1.0
    progress = (done - decay_start) / (total_steps - decay_start)
    left = (1 + math.cos(math.pi * progress)) / 2 if optim.schedule == "cosine" else 1 - progress
    return optim.min_lr_ratio + (1 - optim.min_lr_ratio) * left
