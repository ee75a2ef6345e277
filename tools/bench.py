"""Runs a benchmark. Contenders are measured side by side; the result is a table, and JSON."""

import argparse
import importlib
import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from stillhouse.tools.command import markdown_table, plain_errors

BENCHMARKS = ("head", "recompute", "cache", "data", "sample", "layer", "train", "counts")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="stillhouse bench", description=__doc__)
    names = parser.add_subparsers(dest="name", required=True)
    modules = {name: importlib.import_module(f"stillhouse.tools.benchmarks.{name}") for name in BENCHMARKS}
    for name, module in modules.items():
        options = names.add_parser(name, help=module.__doc__, description=module.__doc__)
        devices = getattr(module, "DEVICES", ["auto", "cpu", "cuda"])
        options.add_argument("--device", choices=devices, default=devices[0])
        options.add_argument("--repeats", type=int, default=5, help="timed rounds (default: 5)")
        options.add_argument("--json", type=Path, metavar="FILE", help="default: the last line printed")
        module.add_arguments(options)
    arguments = parser.parse_args(argv)
    for name, value in vars(arguments).items():
        numbers = value if isinstance(value, list) else [value]
        numbers = [size for shape in numbers for size in shape] if name == "shape" and value else numbers
        if any(type(number) is int and number < 1 for number in numbers):
            parser.error(f"--{name} must be positive")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: the folder {arguments.json.parent} does not exist")

    with plain_errors():
        from stillhouse.core.device import select_device
        from stillhouse.core.files import write_json
        from stillhouse.tools.benchmarks.measure import describe_machine

        device = select_device(arguments.device)
        machine, results = describe_machine(device), []
        print(", ".join(f"{key}: {value}" for key, value in machine.items()))
        for case, group in groupby(modules[arguments.name].run(arguments, device), lambda row: row["case"]):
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
