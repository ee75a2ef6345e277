"""A dry run: shows the samples as the model will see them, their numbers, and every warning. Loads no weights."""

# This is a folder without an `__init__.py`. An `inspect.py` would hide the standard library's module of that name
# from `python tools/train.py`.

import io
import sys
from collections.abc import Sequence

from stillhouse.tools.command import config_parser, plain_errors

SCANNED_ROWS = 2000  # of each source
SHOWN_CHARACTERS = 1200  # of one stretch of text


def main(argv: Sequence[str] | None = None) -> None:
    parser = config_parser("inspect", __doc__)
    parser.add_argument("--all", action="store_true", help=f"read every row, not about {SCANNED_ROWS:,} of each source")
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="how many to show (default: 3)")
    parser.add_argument("--full", action="store_true", help="show long samples whole")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.samples < 0:
        parser.error("--samples must be 0 or more")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with plain_errors():
        from stillhouse.core.commands.inspect.report import show_dry_run
        from stillhouse.core.config.loading import load_config

        show_dry_run(
            load_config(arguments.config, arguments.overrides),
            samples=arguments.samples,
            characters=None if arguments.full else SHOWN_CHARACTERS,
            scanned_rows=None if arguments.all else SCANNED_ROWS,
        )


if __name__ == "__main__":
    main()
