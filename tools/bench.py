"""Runs a benchmark. Contenders are measured side by side; the result is a table, and JSON."""

import argparse
import importlib
import json
import os
import platform
import re
import tempfile
from collections.abc import Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any

from stillhouse.tools.command import plain_errors

# These are modules of tools/benchmarks. Each has `add_arguments(parser)`, where a default may be a dict by device, and
# `run(options)`, which yields the rows of its tables. A module may set `DEVICES`, of which the first is the default,
# `REPEATS`, and `IS_REPEATED = False` if every round would give the same result.
BENCHMARKS = (
    "all", "head", "recompute", "cache", "served", "align", "data", "sample", "layer", "train", "counts",
    "zero", "context", "fit", "attention", "engine", "prefixes", "episodes", "int4",
)  # fmt: skip
MODULES = {"all": "suite.table"}  # where that is not the benchmark's name
CPU_INFO = Path("/proc/cpuinfo")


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


def _parse(argv: Sequence[str] | None) -> Any:
    """Returns the benchmark's options, with the device that was chosen and that device's defaults."""
    from stillhouse.core.utils.device import select_device
    from stillhouse.tools.benchmarks.harness import Options

    parser = _parser()
    options = parser.parse_args(argv, Options())
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: the folder {options.json.parent} does not exist")
    options.device = select_device(str(options.device))
    for name, value in vars(options).items():
        if _has_integer_below_one(value):  # every integer option is a size or a count
            parser.error(f"--{name} must be positive")
        if isinstance(value, dict):
            setattr(options, name, value[options.device.type])
    return options


def _describe_machine(device: Any) -> dict[str, Any]:
    import torch

    name = platform.machine()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif CPU_INFO.exists() and (found := re.search(r"model name\s*: *(.*)", CPU_INFO.read_text())):
        name = found[1]
    return {"device": name, "cores": os.cpu_count(), "threads": torch.get_num_threads(), "torch": torch.__version__}


def main(argv: Sequence[str] | None = None) -> None:
    with plain_errors(), tempfile.TemporaryDirectory() as folder:
        from stillhouse.core.utils.files import write_json
        from stillhouse.core.utils.logging import markdown_table, only_warnings

        options = _parse(argv)
        options.folder = Path(folder)
        machine = _describe_machine(options.device)
        print(", ".join(f"{key}: {value}" for key, value in machine.items()), flush=True)

        results = []
        # If the output's reader leaves, the benchmark must end its workers now: Python's exit would wait for them.
        with only_warnings(), closing(_benchmark(options.name).run(options)) as all_rows:
            for case, group in groupby(all_rows, key=lambda row: row["case"]):
                rows = list(group)
                results += rows
                print(f"\n{case}\n\n{markdown_table(rows)}\n", flush=True)

        report = {"benchmark": options.name, "machine": machine, "repeats": options.repeats, "results": results}
        if options.json:
            write_json(options.json, report)
        else:
            print(json.dumps(report))


if __name__ == "__main__":
    main()
