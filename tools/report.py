"""Plots and compares runs, finished or not, as one HTML page and a PNG beside it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from stillhouse.tools.command import plain_errors


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="stillhouse report", description=__doc__)
    parser.add_argument("runs", metavar="RUN_DIR", nargs="+", type=Path)
    parser.add_argument(
        "--output", type=Path, metavar="FILE.html", help="default: report.html in the first run's folder"
    )
    arguments = parser.parse_args(argv)
    page_path = arguments.output or arguments.runs[0] / "report.html"
    if page_path.suffix != ".html":
        parser.error("--output must end in .html")
    with plain_errors():
        from stillhouse.core.monitoring.report import write_report

        write_report(arguments.runs, page_path)


if __name__ == "__main__":
    main()
