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
        from stillhouse.core.monitoring.report import draw, read_runs, render
        from stillhouse.core.utils.files import writing
        from stillhouse.core.utils.logging import log

        runs = read_runs(arguments.runs)
        picture = draw(runs)
        picture_path = page_path.with_suffix(".png")
        with writing(page_path):
            page_path.parent.mkdir(parents=True, exist_ok=True)
            picture_path.write_bytes(picture)
            page_path.write_text(render(runs, picture), encoding="utf-8", errors="replace")
        log.info("Wrote %s and %s", page_path, picture_path)


if __name__ == "__main__":
    main()
