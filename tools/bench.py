"""Runs a benchmark. Contenders are measured side by side; the result is a table, and JSON."""

import argparse
import importlib
import json
from collections.abc import Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any

from stillhouse.tools.command import plain_errors

# Modules of tools/benchmarks. Each has `add_arguments(parser)`, and `run(arguments, device)`, which yields the rows of
# its tables. A row's `case` is its table's heading. A module may set `DEVICES`, of which the first is the default,
# `REPEATS`, and `IS_REPEATED = False` if every round would give the same result.
BENCHMARKS = (
    "all", "head", "recompute", "cache", "served", "align", "data", "sample", "layer", "train", "counts",
    "zero", "context", "fit", "attention", "engine",
)  # fmt: skip
MODULES = {"all": "suite.table"}  # where that is not the benchmark's name


def _benchmark(name: str) -> ModuleType:
    return importlib.import_module(f"stillhouse.tools.benchmarks.{MODULES.get(name, name)}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stillhouse bench", description=__doc__)
    subparsers = parser.add_subparsers(dest="name", required=True)
    for name in BENCHMARKS:
        benchmark = _benchmark(name)
        options = subparsers.add_parser(name, help=benchmark.__doc__, description=benchmark.__doc__)
        devices = getattr(benchmark, "DEVICES", ["auto", "cpu", "cuda"])
        options.add_argument("--device", choices=devices, default=devices[0])
        if getattr(benchmark, "IS_REPEATED", True):
            repeats = getattr(benchmark, "REPEATS", 5)
            options.add_argument("--repeats", type=int, default=repeats, help="timed rounds (default: %(default)s)")
        else:
            options.set_defaults(repeats=1)
        options.add_argument("--json", type=Path, metavar="FILE", help="default: the last line printed")
        benchmark.add_arguments(options)
    return parser


def _has_integer_below_one(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_integer_below_one, value))
    return type(value) is int and value < 1


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments = parser.parse_args(argv)
    for option, value in vars(arguments).items():
        if _has_integer_below_one(value):  # every integer option is a size or a count
            parser.error(f"--{option} must be positive")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: the folder {arguments.json.parent} does not exist")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    with plain_errors():
        from stillhouse.core.utils.device import select_device
        from stillhouse.core.utils.files import write_json
        from stillhouse.core.utils.logging import markdown_table
        from stillhouse.tools.benchmarks.measure import describe_machine

        arguments = _parse(argv)
        device = select_device(arguments.device)
        machine = describe_machine(device)
        print(", ".join(f"{key}: {value}" for key, value in machine.items()), flush=True)

        results = []
        # If the output's reader leaves, the benchmark must end its workers now: Python's exit would wait for them.
        with closing(_benchmark(arguments.name).run(arguments, device)) as all_rows:
            for case, group in groupby(all_rows, key=lambda row: row["case"]):
                rows = list(group)
                results += rows
                print(f"\n{case}\n\n{markdown_table(rows)}\n", flush=True)

        report = {"benchmark": arguments.name, "machine": machine, "repeats": arguments.repeats, "results": results}
        if arguments.json:
            write_json(arguments.json, report)
        else:
            print(json.dumps(report))


if __name__ == "__main__":
    main()
