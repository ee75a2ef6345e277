"""The `stillhouse` command. Each subcommand is also a module, for `torchrun -m`."""

import argparse
import importlib
import sys
from importlib.metadata import version

COMMANDS = {
    "train": "train a model; resumes if run.dir holds a checkpoint",
    "eval": "evaluate model.path on data.val and data.test",
    "cache": "write the teacher's top-k for the data to teacher.cache",
    "actor": "sample and score rollouts for a learner",
    "generate": "sample from a model",
    "convert": "convert a checkpoint to or from a Hugging Face folder",
    "plan": "list the layouts that fit",
    "report": "plot and compare runs",
    "bench": "run a benchmark",
}


def main() -> None:
    listing = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="stillhouse",
        usage="stillhouse COMMAND ...",
        description=f"Trains and distils causal language models.\n\ncommands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("stillhouse"))
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see `stillhouse COMMAND --help`")
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    importlib.import_module(f"stillhouse.tools.{command}").main(sys.argv[2:])


if __name__ == "__main__":
    main()
