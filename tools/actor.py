"""Samples and scores rollouts for the learner that trains in run.dir."""

import argparse
import os
import threading
from collections.abc import Sequence

from stillhouse.tools.command import config_parser, plain_errors


def _exit_when_input_closes() -> None:
    """Ends a local actor with its learner, which holds the actor's standard input open for as long as it lives."""
    os.read(0, 1)
    os._exit(0)


def main(argv: Sequence[str] | None = None) -> None:
    parser = config_parser("actor", __doc__)
    # These two are for the actors that a learner starts.
    parser.add_argument("--until-input-closes", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--name", help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    if arguments.until_input_closes:
        threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    with plain_errors():
        from stillhouse.core.commands.actor import run_actor
        from stillhouse.core.config.loading import load_config

        run_actor(load_config(arguments.config, arguments.overrides), arguments.name)


if __name__ == "__main__":
    main()
