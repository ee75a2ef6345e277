"""What `stillhouse inspect` prints: each stage's samples and numbers, and then every warning."""

from rich.console import Console

from stillhouse.core.commands.inspect import agreement, numbers
from stillhouse.core.commands.inspect.dry_run import DryStage, dry_stages, held_warnings, is_scanned
from stillhouse.core.commands.inspect.examples import ExampleStyle, examples
from stillhouse.core.config.schema import Config
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log, markdown_table, printable


def _section(title: str, *paragraphs: str) -> None:
    print(printable(f"\n== {title} ==\n" + "\n\n".join(paragraphs)))


def _show_stage(stage: DryStage, style: ExampleStyle) -> None:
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
    summary = f"Warnings: {len(warnings) or 'none'}"
    print(f"\n== {summary}{', on the rows that were read' if is_partial else ''} ==", flush=True)
    for warning in warnings:
        log.warning("%s", warning)


def show_dry_run(config: Config, samples: int, characters: int | None, scanned_rows: int | None) -> None:
    """Prints the dry run, with that many `samples` of each split.

    `characters` limits each stretch of a sample's text, and `scanned_rows` what is read of each source.
    """
    console = Console()
    style = ExampleStyle(samples, characters, in_colour=console.color_system is not None and not console.no_color)
    steps = 0
    is_partial = False
    try:
        with held_warnings() as warnings:
            for stage in dry_stages(config, scanned_rows):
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
