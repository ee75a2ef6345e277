"""How Triton kernels are launched.

Each kernel takes its settings from a table, by a size that is fixed for a model, such as a width.
Autotuning would time kernels in mid-run, and ranks that chose differently would round differently.

Triton compiles a kernel again for each new constant, for an integer that is 1 or a multiple of 16, and
for a pointer that is not aligned to 16 bytes. So a count of tokens is only ever the grid or an argument
under `do_not_specialize`, and no pointer's offset depends on one.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import torch

Settings = TypeVar("Settings")


def settings_for(table: Mapping[float, Settings], size: int) -> Settings:
    """Returns the table's entry for `size`. Its keys are upper limits, in rising order."""
    return next(settings for limit, settings in table.items() if size <= limit)


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Runs `kernel` on the device of its first argument, which is a tensor. An empty grid launches nothing."""
    if all(grid):
        with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device, not on its arguments'
            kernel[grid](*arguments, **constants)
