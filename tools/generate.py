"""Samples from a model: for one prompt, or for a file of prompts into a training file."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path

from stillhouse.tools.command import add_sampling_options, given_settings, plain_errors

MAX_NEW_TOKENS = 256


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stillhouse generate", description=__doc__)
    parser.add_argument(
        "model", metavar="MODEL", help="a hub id, a served name, or a model's, adapter's or run's folder"
    )
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="such as parallel.tp=2 or data.prompt_key=q")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="a user's turn, if the model has a chat template")
    source.add_argument("--prompts", dest="data.train", metavar="FILE", help="any data source; needs --output")
    parser.add_argument("--output", type=Path, metavar="FILE", help="JSON Lines; the same command resumes after a kill")
    parser.add_argument(
        "--config", help="take the data's templates and columns, and any tools, from this file or recipe"
    )
    add_sampling_options(parser, MAX_NEW_TOKENS)
    parser.add_argument(
        "--samples", dest="rollout.samples_per_prompt", type=int, metavar="N", help="for each prompt (default: 1)"
    )
    parser.add_argument(
        "--judge", dest="eval.metrics", action="append", metavar="REWARD", help="adds a column with this reward's score"
    )
    parser.add_argument("--url", help="an OpenAI-compatible server that answers, in place of a model on this machine")
    parser.add_argument("--api-key-env", metavar="NAME", help="the environment variable that holds that server's key")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    settings = given_settings(arguments)
    writes_file = arguments.output is not None
    if ("data.train" in settings) != writes_file or ("eval.metrics" in settings and not writes_file):
        parser.error("--prompts and --output go together, and --judge needs them")
    if arguments.api_key_env is not None and arguments.url is None:
        parser.error("--api-key-env needs --url")
    with plain_errors():
        from stillhouse.core.build.mesh import meet_ranks
        from stillhouse.core.commands.generate import answer_file, answer_prompt
        from stillhouse.core.config.effects import EPISODE_KEYS
        from stillhouse.core.config.loading import load_config, make_config
        from stillhouse.core.config.schema import RowConfig
        from stillhouse.core.inference.served.client import Address
        from stillhouse.core.run.prompting import model_settings
        from stillhouse.core.utils.logging import only_warnings, printable
        from stillhouse.parallel.mesh import launched_rank

        if arguments.config:
            given = load_config(arguments.config)
            rows = {f"data.{field.name}": getattr(given.data, field.name) for field in fields(RowConfig)}
            settings = rows | {f"rollout.{key}": getattr(given.rollout, key) for key in EPISODE_KEYS} | settings
        model = {"model.path": arguments.model} if arguments.url else model_settings(arguments.model)
        config = make_config(model | settings, arguments.overrides)
        server = None
        if arguments.url is not None:
            server = Address(arguments.url, arguments.api_key_env, "--url", "--api-key-env")
        with meet_ranks(config):
            if writes_file:
                answer_file(config, arguments.output.expanduser(), server)
                return
            with only_warnings(), redirect_stdout(sys.stderr):  # standard output is for the answers
                answers = answer_prompt(config, arguments.prompt, server)
        if launched_rank() == 0:
            print("\n\n".join(map(printable, answers)))


if __name__ == "__main__":
    main()
