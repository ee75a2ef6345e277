"""What the commands share. PyTorch is imported late, so that `--help` answers at once."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def config_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"stillhouse {name}", description=description)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a bundled recipe")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="such as optim.lr=1e-4")
    return parser


def parse_config_arguments(name: str, description: str | None, argv: Sequence[str] | None) -> tuple[str, list[str]]:
    arguments = config_parser(name, description).parse_args(argv)
    return arguments.config, arguments.overrides


def _lost_a_peer(error: RuntimeError) -> bool:
    import torch.distributed as dist

    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Ends the process with one message, not a traceback, for faults that are not Stillhouse's own."""
    from stillhouse.core.errors import UserError, first_line
    from stillhouse.core.logs import log_to_console, printable

    log_to_console()
    try:
        yield
    except UserError as error:
        sys.stderr.write(f"error: {printable(str(error))}\n")
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.stderr.write("Interrupted\n")
        sys.exit(130)
    except RuntimeError as error:
        if not _lost_a_peer(error):
            raise
        sys.stderr.write(
            f"error: another rank died or did not answer within parallel.timeout_seconds ({first_line(error)}). "
            "The same command resumes from the last checkpoint\n"
        )
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an orderly exit would wait for transfers that will never finish


def _cell(key: str, value: Any) -> str:
    if value is None:
        return ""
    if key.endswith("_bytes"):
        return f"{value / 2**20:,.0f} MiB"
    if isinstance(value, float):
        return f"{value:.2f}×" if key.startswith("ratio") else f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
    return str(value).replace("|", "/")


def markdown_table(rows: Sequence[dict[str, Any]]) -> str:
    keys = [key for key in dict.fromkeys(key for row in rows for key in row) if key != "case"]
    lines = [[key.removesuffix("_bytes").replace("_", " ") for key in keys]]
    lines += [[_cell(key, row.get(key)) for key in keys] for row in rows]
    widths = [max(len(cell) for cell in column) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
