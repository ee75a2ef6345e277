"""Talks to a model in the terminal. Each line is a message; Ctrl-C stops an answer, and Ctrl-D leaves."""

import argparse
from collections.abc import Sequence

from stillhouse.tools.command import SAMPLING_KEYS, add_sampling_options, given_settings, plain_errors

MAX_NEW_TOKENS = 1024


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stillhouse chat", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a hub id, or the folder of a model, an adapter or a run")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="such as model.max_seq_len=4096")
    add_sampling_options(parser, MAX_NEW_TOKENS)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_intermixed_args(argv)
    with plain_errors():
        from stillhouse.core.commands.chat import model_settings, run_chat
        from stillhouse.core.config.loading import make_config

        settings = model_settings(arguments.model) | given_settings(arguments, SAMPLING_KEYS)
        run_chat(make_config(settings, arguments.overrides), arguments.model, arguments.system is not None)


if __name__ == "__main__":
    main()
