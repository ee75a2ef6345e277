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
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stillhouse convert", description=__doc__)
    directions = parser.add_subparsers(dest="direction", required=True)
    to_hf = _add_direction(directions, "to-hf", "a checkpoint, or a run's folder for its newest one")
    to_hf.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], help="default: as stored")
    to_hf.add_argument("--merge", action="store_true", help="merge an adapter, which SRC may be, into its base")
    _add_direction(directions, "from-hf", "a hub id or a model's folder")
    return parser


def _to_hf(arguments: argparse.Namespace, target: Path, shard_bytes: int) -> None:
    from stillhouse.core.checkpoint.hf.convert import merge_adapter, to_hugging_face
    from stillhouse.core.checkpoint.hf.models import open_model
    from stillhouse.core.checkpoint.index import find_checkpoint, newest_in
    from stillhouse.core.utils.device import DTYPES
    from stillhouse.core.utils.errors import UserError

    source = Path(arguments.source).expanduser()
    dtype = DTYPES.get(arguments.dtype)  # None keeps the stored one
    if not arguments.merge:
        to_hugging_face(find_checkpoint(source), target, dtype, shard_bytes)
        return
    model = open_model(str(newest_in(source)), None, "SRC")
    if not model.spec.adapters:
        raise UserError(f"{arguments.source} is not an adapter, so there is nothing to merge. Leave out --merge")
    merge_adapter(model, target, dtype, shard_bytes)


def _from_hf(arguments: argparse.Namespace, target: Path, shard_bytes: int) -> None:
    from stillhouse.core.checkpoint.hf.convert import from_hugging_face
    from stillhouse.core.checkpoint.hf.folders import find_folder
    from stillhouse.core.checkpoint.hf.pretrained import read_pretrained

    folder = find_folder(arguments.source, None, "SRC")
    from_hugging_face(read_pretrained(folder), target, shard_bytes)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    with plain_errors():
        from stillhouse.core.utils.errors import UserError
        from stillhouse.core.utils.logging import log

        target = arguments.target.expanduser().resolve()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{arguments.target} exists and is not empty. Choose another DST")
        if not 0 < arguments.shard_mb < 1e9:
            raise UserError(f"--shard-mb must be positive, not {arguments.shard_mb}")
        shard_bytes = round(arguments.shard_mb * 10**6)
        if arguments.direction == "to-hf":
            _to_hf(arguments, target, shard_bytes)
        else:
            _from_hf(arguments, target, shard_bytes)
        log.info("Wrote %s", arguments.target)


if __name__ == "__main__":
    main()
