"""A dry run: shows the samples as the model will see them, their numbers, and every warning. Loads no weights."""

# This is a folder without an `__init__.py`. An `inspect.py` would hide the standard library's module of that name
# from `python tools/train.py`.

import io
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stillhouse.tools.command import config_parser, markdown_table, plain_errors

if TYPE_CHECKING:
    from stillhouse.core.commands.inspect.dry_run import DryStage
    from stillhouse.core.commands.inspect.examples import ExampleStyle

SCANNED_ROWS = 2000  # of each source
SHOWN_CHARACTERS = 1200  # of one stretch of text


def _section(title: str, *paragraphs: str) -> None:
    from stillhouse.core.utils.logging import printable

    print(printable(f"\n== {title} ==\n" + "\n\n".join(paragraphs)))


def _show_stage(stage: "DryStage", style: "ExampleStyle") -> None:
    from stillhouse.core.commands.inspect import agreement, numbers
    from stillhouse.core.commands.inspect.examples import examples

    inputs = stage.inputs
    prefix = f"Stage {stage.name}: " if stage.name else ""
    if style.count:
        marking = "green and underlined" if style.in_colour else "in [[double brackets]]"
        for split in inputs.datasets:
            _section(f"{prefix}Samples of data.{split}", f"Targets are {marking}.")
            for example in examples(inputs, split, style):
                print(f"\n{example}")

    scans = numbers.describe_scans(inputs.datasets)
    basis = "Every row was read, so the numbers are exact."
    if scans:
        basis = "\n  ".join(["Numbers with ~ are estimates, from a part of the rows. --all reads them all.", *scans])
    _section(f"{prefix}Sizes, and lengths in tokens", basis, markdown_table(numbers.size_table(inputs)))
    _section(
        f"{prefix}Rows that are lost or cut, at model.max_seq_len={inputs.config.model.max_seq_len}",
        markdown_table(numbers.loss_table(inputs)),
    )
    _section(f"{prefix}Mixture and steps", markdown_table(numbers.mixture_table(stage)), numbers.describe_steps(stage))
    for teacher in inputs.teachers:
        _section(f"{prefix}Teacher {teacher.name}".strip(), agreement.describe_agreement(inputs, teacher))


def _show_warnings(warnings: list[str], is_partial: bool) -> None:
    from stillhouse.core.utils.logging import log

    summary = f"Warnings: {len(warnings) or 'none'}"
    print(f"\n== {summary}{', on the rows that were read' if is_partial else ''} ==", flush=True)
    for warning in warnings:
        log.warning("%s", warning)


def _shows_colour() -> bool:
    from rich.console import Console

    console = Console()
    return console.color_system is not None and not console.no_color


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
        from stillhouse.core.commands.inspect.dry_run import dry_stages, held_warnings, is_scanned
        from stillhouse.core.commands.inspect.examples import ExampleStyle
        from stillhouse.core.config.loading import load_config
        from stillhouse.core.utils.errors import UserError

        config = load_config(arguments.config, arguments.overrides)
        style = ExampleStyle(arguments.samples, None if arguments.full else SHOWN_CHARACTERS, _shows_colour())
        steps = 0
        is_partial = False
        try:
            with held_warnings() as warnings:
                for stage in dry_stages(config, None if arguments.all else SCANNED_ROWS):
                    _show_stage(stage, style)
                    steps += stage.steps
                    is_partial |= any(map(is_scanned, stage.inputs.datasets.values()))
        except UserError:
            if warnings:  # they may explain it
                _show_warnings(warnings, is_partial)
            raise
        if config.stages:
            _section("All stages", f"{steps:,} steps")
        _show_warnings(warnings, is_partial)


if __name__ == "__main__":
    main()
