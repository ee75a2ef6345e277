"""What the commands share. PyTorch is imported late, so that `--help` answers at once."""

import argparse
import gc
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

GRACE_SECONDS = 2  # for the first rank to close its trackers: `torchrun` ends all ranks once one has failed
FULL_COLLECTION_INTERVAL = 1000  # in collections of the middle generation; Python's own is 10


def config_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """Returns the parser of `stillhouse NAME CONFIG [key=value ...]`."""
    parser = argparse.ArgumentParser(prog=f"stillhouse {name}", description=description)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a bundled recipe")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="such as optim.lr=1e-4")
    return parser


def add_sampling_options(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    """Adds the options that `generate` and `chat` share. Each `dest` is the config key that the option sets."""
    add = parser.add_argument
    add("--system", dest="data.system", metavar="TEXT", help="a system prompt")
    add("--max-new-tokens", dest="rollout.max_new_tokens", type=int, metavar="N", help=f"default: {max_new_tokens}")
    add("--temperature", dest="rollout.temperature", type=float, metavar="T", help="default: 0, which is greedy")
    add("--top-p", dest="rollout.top_p", type=float, metavar="P")
    add("--top-k", dest="rollout.top_k", type=int, metavar="K")
    add("--stop", dest="rollout.stop_tokens", action="append", metavar="TOKEN", help="also stop on this")
    add("--seed", dest="run.seed", type=int, metavar="N")
    parser.set_defaults(**{"rollout.max_new_tokens": max_new_tokens, "rollout.temperature": 0.0})


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the values of the options whose `dest` is a dotted config key."""
    return {key: value for key, value in vars(arguments).items() if "." in key and value is not None}


@contextmanager
def plain_errors() -> Iterator[None]:
    """Ends the process with one line, and no traceback, after a mistake of the user's or a fault of the machine's."""
    # The libraries' imports make a million objects and no garbage, and each full collection would walk them all.
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_INTERVAL)
    import torch.distributed as dist

    from stillhouse.core.utils.errors import as_user_error, should_report
    from stillhouse.core.utils.logging import log_to_console

    log_to_console()
    try:
        yield
        print(end="", flush=True)  # a closed pipe shows only now, if all the output fitted in the buffer
    except SystemExit:  # as after `--help`
        _print_last("")
        raise
    except KeyboardInterrupt:
        _print_last("Interrupted\n")
        sys.exit(130)
    except Exception as error:
        failure = as_user_error(error)
        # A caller's own process group does not count.
        has_joined_ranks = dist.is_initialized() and "WORLD_SIZE" in os.environ
        if failure is not None:
            _print_last(f"error: {failure}\n" if should_report(failure, "console") else "")
        elif has_joined_ranks:
            _print_last(traceback.format_exc())
        else:
            raise
        status = 1 if failure is None else failure.exit_status
        if not has_joined_ranks:
            sys.exit(status)
        if os.environ.get("RANK") != "0":
            time.sleep(GRACE_SECONDS)
        os._exit(status)  # an orderly exit would wait for transfers that will never finish, or abort in their threads


def _print_last(message: str) -> None:
    """Prints on standard error, after what standard output still holds. Either may be closed."""
    from stillhouse.core.utils.logging import print_if_open, printable

    print_if_open("", sys.stdout)
    print_if_open(printable(message), sys.stderr)
