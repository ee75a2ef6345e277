"""Learning-rate schedules: a linear warmup, a stretch at the peak, and a decay.

`cosine` and `linear` decay from the end of the warmup, and `constant` never does. `wsd` (warmup, stable, decay: Hu et
al., 2024, arXiv:2404.06395) stays at the peak until the last `decay_ratio` of the run, and then falls linearly.
"""

import math

from stillhouse.core.config.schema import OptimConfig


def lr_factor(optim: OptimConfig, step: int, total_steps: int) -> float:
    """Returns the factor of every learning rate at `step`, which counts from 1."""
    steps_done = step - 1  # as in transformers, step 1 is at time 0
    warmup_steps = optim.warmup_steps
    if optim.warmup_ratio is not None:
        warmup_steps = _share_of_steps(optim.warmup_ratio, total_steps)
    if steps_done < warmup_steps:
        return optim.warmup_start_ratio + (1 - optim.warmup_start_ratio) * steps_done / warmup_steps

    decay_start = warmup_steps
    if optim.schedule == "wsd":
        decay_start = max(warmup_steps, total_steps - _share_of_steps(optim.decay_ratio, total_steps))
    if optim.schedule == "constant" or steps_done < decay_start:
        return 1.0

    progress = (steps_done - decay_start) / (total_steps - decay_start)
    # From 1 down to 0. The cosine is that of Loshchilov and Hutter (2016, arXiv:1608.03983).
    remaining = (1 + math.cos(math.pi * progress)) / 2 if optim.schedule == "cosine" else 1 - progress
    return optim.min_lr_ratio + (1 - optim.min_lr_ratio) * remaining


def _share_of_steps(ratio: float, total_steps: int) -> int:
    """Returns `ratio * total_steps`, rounded up. Without `round`, 0.07 * 100 = 7.000000000000001 would give 8."""
    return math.ceil(round(ratio * total_steps, 9))
