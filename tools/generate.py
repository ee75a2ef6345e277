"""Samples from a model: for one prompt, or for a file of prompts into a training file."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from stillhouse.tools.command import plain_errors

KEYS = {
    "max_new_tokens": "rollout.max_new_tokens",
    "temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
    "top_k": "rollout.top_k",
    "stop": "rollout.stop_tokens",
    "samples": "rollout.samples_per_prompt",
    "seed": "run.seed",
    "judge": "eval.metrics",
    "prompts": "data.train",
    "model": "model.path",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stillhouse generate", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a hub id, a model's folder or an adapter's")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="such as parallel.tp=2 or data.prompt_key=q")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="a user's turn, if the model has a chat template")
    source.add_argument("--prompts", metavar="FILE", help="any data source; needs --output")
    parser.add_argument("--output", type=Path, metavar="FILE", help="JSON Lines; the same command goes on after a kill")
    parser.add_argument("--config", help="take the data section's templates and columns from this file or recipe")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--stop", action="append", metavar="TOKEN", help="also stop on this")
    parser.add_argument("--samples", type=int, metavar="N", help="for each prompt (default: 1)")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--judge", action="append", metavar="REWARD", help="adds a column with this reward's score")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    if (arguments.prompts is None) != (arguments.output is None) or (arguments.judge and not arguments.output):
        parser.error("--prompts and --output go together, and --judge needs them")
    with plain_errors():
        from stillhouse.core.config.loading import load_config, make_config
        from stillhouse.core.config.schema import RowConfig
        from stillhouse.core.errors import UserError
        from stillhouse.core.logs import only_warnings, printable
        from stillhouse.core.training.writing import answer_file, answer_prompt
        from stillhouse.parallel.mesh import launched_rank

        given = {key: getattr(arguments, name) for name, key in KEYS.items() if getattr(arguments, name) is not None}
        if arguments.config:
            data = load_config(arguments.config).data
            given |= {f"data.{item.name}": getattr(data, item.name) for item in fields(RowConfig)}
        config = make_config(given, arguments.overrides)
        rollout = config.rollout
        if not rollout.temperature and (rollout.top_p < 1 or rollout.top_k or rollout.samples_per_prompt > 1):
            raise UserError("--top-p, --top-k and --samples need sampling. Pass a --temperature above 0")
        if arguments.output:
            answer_file(config, arguments.output.expanduser())
            return
        with only_warnings():  # standard output is for the answers
            answers = answer_prompt(config, arguments.prompt)
        if launched_rank() == 0:
            print("\n\n".join(map(printable, answers)))


if __name__ == "__main__":
    main()
