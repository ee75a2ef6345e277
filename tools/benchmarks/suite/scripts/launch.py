"""Starts the bare loop, prints the loss of step 1, and ends at once."""

import json
import sys
from typing import Any

from stillhouse.tools.benchmarks.suite.hooks import exit_after_step
from stillhouse.tools.benchmarks.suite.scripts.loop import Loop


def main(output: str, **options: Any) -> None:
    Loop(**options).run(pause=lambda: None, on_step=lambda loss: exit_after_step({"loss": loss}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
