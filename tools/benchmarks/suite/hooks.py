"""The callback and the reward that the cases' configs name. A launch imports this file, so it imports little."""

import os
from collections.abc import Callable
from typing import Any

# The reward calls these. That is the one moment between sampling and the update that both we and TRL offer.
AFTER_SAMPLING: list[Callable[[], None]] = []


def exit_after_step(metrics: dict[str, Any]) -> None:
    print(metrics["loss"], flush=True)
    os._exit(0)


def share_of_even_ids(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Returns a reward that takes no time, and that differs within a group."""
    for call in AFTER_SAMPLING:
        call()
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
