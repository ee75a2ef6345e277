"""Converts between Stillhouse checkpoints and Hugging Face folders, in one CPU process."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stillhouse.tools.command import plain_errors


def _add_direction(directions: Any, name: str, source_help: str) -> argparse.ArgumentParser:
    parser = directions.add_parser(name, help=f"from {source_help}")
    parser.add_argument("source", metavar="SRC", help=source_help)
    parser.add_argument("target", metavar="DST", type=Path, help="a folder that is new or empty")
    parser.add_argument("--shard-mb", type=float, default=5000, help="the largest file (default: 5000)")
    parser.add_argument("--family", metavar="FILE.py:FUNCTION", help="as model.family")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="stillhouse convert", description=__doc__)
    directions = parser.add_subparsers(dest="direction", required=True)
    to_hf = _add_direction(directions, "to-hf", "a checkpoint, or a run's folder for its newest one")
    to_hf.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], help="default: as stored")
    change = to_hf.add_mutually_exclusive_group()
    change.add_argument("--merge", action="store_true", help="merge an adapter, which SRC may be, into its base")
    change.add_argument(
        "--dequantize", action="store_true", help="write a quantized model, which SRC may be, with plain weights"
    )
    _add_direction(directions, "from-hf", "a hub id or a model's folder")
    arguments = parser.parse_args(argv)
    with plain_errors():
        from stillhouse.core.commands.convert import convert_from_hf, convert_to_hf
        from stillhouse.core.utils.errors import UserError

        if not 0 < arguments.shard_mb < 1e9:
            raise UserError(f"--shard-mb must be positive, not {arguments.shard_mb}")
        shard_bytes = round(arguments.shard_mb * 10**6)
        if arguments.direction == "to-hf":
            options = {name: getattr(arguments, name) for name in ("merge", "family", "dequantize")}
            convert_to_hf(arguments.source, arguments.target, shard_bytes, arguments.dtype, **options)
        else:
            convert_from_hf(arguments.source, arguments.target, shard_bytes, arguments.family)


if __name__ == "__main__":
    main()
