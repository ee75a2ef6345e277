"""The `stillhouse` command. Each subcommand is also a module, for `torchrun -m`."""

import argparse
import importlib
import sys
from importlib.metadata import version

COMMANDS = {
    "train": "train a model; resumes if run.dir holds a checkpoint",
    "inspect": "a dry run: show the samples, their targets and every warning",
    "eval": "evaluate model.path, or a run's folder, on data.val and data.test",
    "compare": "measure how far models are from their teacher, and write a page that shows it",
    "cache": "write the teacher's top-k for the data to teacher.cache",
    "actor": "sample and score rollouts for a learner",
    "generate": "sample from a model",
    "chat": "talk to a model, an adapter or a run",
    "prune": "cut a smaller model out of a larger one",
    "convert": "convert a checkpoint to or from a Hugging Face folder",
    "plan": "list the layouts that fit",
    "report": "plot and compare runs",
    "bench": "run a benchmark",
}
MODULES = {"inspect": "inspect.__main__"}  # where that is not the command's name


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
    # Only the first word is parsed here. The rest is for the command's own parser.
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    importlib.import_module(f"stillhouse.tools.{MODULES.get(command, command)}").main(sys.argv[2:])


if __name__ == "__main__":
    main()
