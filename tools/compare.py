"""Measures how far each model is from a teacher, and writes a page that shows it. The last line printed is JSON."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from stillhouse.tools.command import plain_errors

KINDS = "a hub id, a GGUF file, or a model's, adapter's or run's folder"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="stillhouse compare",
        usage="stillhouse compare TEACHER MODEL [MODEL ...] --data FILE [--output PAGE] [key=value ...]",
        description=__doc__,
    )
    parser.add_argument("teacher", metavar="TEACHER", help=KINDS)
    parser.add_argument(
        "others", metavar="MODEL, key=value", nargs="+", help="the same; and such as eval.metrics=[rouge]"
    )
    parser.add_argument("--data", required=True, metavar="FILE", help="any data source, whose rows have answers")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("compare.html"),
        metavar="PAGE",
        help="each row's figures go beside it, as in compare.rows.jsonl (default: compare.html)",
    )
    arguments = parser.parse_intermixed_args(argv)
    # A sweep may name a run's folder after a setting, as in runs/lr=1e-5.
    models = [word for word in arguments.others if "=" not in word or Path(word).expanduser().exists()]
    overrides = [word for word in arguments.others if word not in models]
    if not models:
        parser.error("give at least one MODEL after TEACHER")
    with plain_errors():
        from stillhouse.core.commands.compare import compare
        from stillhouse.core.utils.logging import log

        summary = compare(arguments.teacher, models, arguments.data, arguments.output, overrides)
        log.info("%s", json.dumps(summary))  # `log` speaks on the main rank alone


if __name__ == "__main__":
    main()
