"""Samples and scores rollouts for the learner that trains in run.dir."""

import argparse
import os
import threading
from collections.abc import Sequence

from stillhouse.tools.command import config_parser, plain_errors


def _exit_when_input_closes() -> None:
    os.read(0, 1)
    os._exit(0)


def main(argv: Sequence[str] | None = None) -> None:
    parser = config_parser("actor", __doc__)
    parser.add_argument("--until-input-closes", action="store_true", help=argparse.SUPPRESS)  # for local actors
    arguments = parser.parse_args(argv)
    if arguments.until_input_closes:
        threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    with plain_errors():
        from stillhouse.core.config.loading import load_config
        from stillhouse.core.training.actor import run_actor

        run_actor(load_config(arguments.config, arguments.overrides))


if __name__ == "__main__":
    main()
