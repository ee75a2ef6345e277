"""Converts between Stillhouse checkpoints and Hugging Face folders, in one CPU process."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from stillhouse.tools.command import plain_errors


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stillhouse convert", description=__doc__)
    directions = parser.add_subparsers(dest="direction", required=True)
    sources = {"to-hf": "a checkpoint, or a run's folder for its newest one", "from-hf": "a hub id or a model's folder"}
    for name, source in sources.items():
        direction = directions.add_parser(name, help=f"from {source}")
        direction.add_argument("source", metavar="SRC", help=source)
        direction.add_argument("target", metavar="DST", type=Path, help="a folder that is new or empty")
        direction.add_argument("--shard-mb", type=float, default=5000, help="the largest file (default: 5000)")
        if name == "to-hf":
            direction.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], help="default: as stored")
            direction.add_argument(
                "--merge", action="store_true", help="merge an adapter, which SRC may be, into its base"
            )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    with plain_errors():
        from stillhouse.core.checkpoint.convert import from_hugging_face, merge_adapter, to_hugging_face
        from stillhouse.core.checkpoint.folders import find_folder
        from stillhouse.core.checkpoint.models import open_model
        from stillhouse.core.checkpoint.pretrained import read_pretrained
        from stillhouse.core.checkpoint.saver import find_checkpoint, newest_in
        from stillhouse.core.device import DTYPES
        from stillhouse.core.errors import UserError
        from stillhouse.core.logs import log

        target = arguments.target.expanduser().resolve()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{arguments.target} exists and is not empty. Choose another DST")
        if not 0 < arguments.shard_mb < 1e9:
            raise UserError(f"--shard-mb must be positive, not {arguments.shard_mb}")
        shard_bytes = round(arguments.shard_mb * 10**6)
        if arguments.direction == "to-hf" and arguments.merge:
            model = open_model(str(newest_in(Path(arguments.source).expanduser())), None, "SRC")
            if not model.spec.adapters:
                raise UserError(
                    f"{arguments.source} is not an adapter, so there is nothing to merge. Leave out --merge"
                )
            merge_adapter(model, target, DTYPES.get(arguments.dtype), shard_bytes)
        elif arguments.direction == "to-hf":
            checkpoint = find_checkpoint(Path(arguments.source).expanduser())
            to_hugging_face(checkpoint, target, DTYPES.get(arguments.dtype), shard_bytes)
        else:
            from_hugging_face(read_pretrained(find_folder(arguments.source, None, "SRC")), target, shard_bytes)
        log.info("Wrote %s", arguments.target)


if __name__ == "__main__":
    main()
