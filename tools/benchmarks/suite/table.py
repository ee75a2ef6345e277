"""Every feature through its public interface, on a small and a large input, beside its fastest peer."""

import argparse
import importlib.util
import math
import os
import shutil
import sys

import torch

from stillhouse.core.utils.device import release_memory
from stillhouse.tools.benchmarks.harness import OURS, Options, Row, Rows, Timing, Timings, failure_of, median_ratio
from stillhouse.tools.benchmarks.processes import Workers
from stillhouse.tools.benchmarks.suite.command_cases import COMMAND_CASES
from stillhouse.tools.benchmarks.suite.inputs import SIZES, CaseInputs
from stillhouse.tools.benchmarks.suite.prefix_cases import PREFIX_CASES
from stillhouse.tools.benchmarks.suite.timing import SuiteCase
from stillhouse.tools.benchmarks.suite.training_cases import LAYER_CASES, OBJECTIVE_CASES, TEACHER_CASES

REPEATS = 3
GROUPS = {
    "layers": LAYER_CASES,
    "objectives": OBJECTIVE_CASES,
    "teachers": TEACHER_CASES,
    "prefixes": PREFIX_CASES,
    "commands": COMMAND_CASES,
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
HEADING = "The fastest peer's time over that of Stillhouse, for a step or a whole command. The worst is first"
COLUMNS = ("ratio", "ratio_in_cpu_time", "seconds", "fastest_peer", "agrees_on", "gap", "note")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [*GROUPS, *CASES]
    parser.add_argument("--only", nargs="+", choices=names, default=list(GROUPS), metavar="NAME", help=", ".join(names))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES), help="default: both")


def summarize(case: SuiteCase, timings: Timings, device: torch.device) -> Row:
    """Returns a case's cells. It has no ratio unless all its contenders that ran computed the same thing."""
    note = "; ".join(f"{name}: {timing.failure}" for name, timing in timings.items() if timing.failure)
    ours = timings[OURS]
    peers = {name: timing for name, timing in timings.items() if name != OURS and not timing.failure}
    if ours.failure or not peers:
        return {"note": note}

    gaps = {name: case.gap(ours.results, peer.results) for name, peer in peers.items()}
    for name, gap in gaps.items():
        if not gap <= case.tolerance[device.type]:
            return {"note": f"{name} disagrees on the {case.compared}, by {gap:.2g}"}
    fastest = min(peers, key=lambda name: peers[name].ratio_to(ours))
    return {
        "ratio": peers[fastest].ratio_to(ours),
        "ratio_in_cpu_time": min(median_ratio(peer.cpu_seconds, ours.cpu_seconds) for peer in peers.values()),
        "seconds": ours.median,
        "fastest_peer": fastest,
        "agrees_on": case.compared,
        "gap": float(f"{max(gaps.values()):.1g}"),
        "note": note or None,
    }


def _measure(case: SuiteCase, inputs: CaseInputs) -> Row:
    if case.needs and importlib.util.find_spec(case.needs) is None:
        return {"note": f"{case.needs}: not installed"}
    inputs.scratch.mkdir(parents=True)
    try:
        timings = case.time(inputs)
    except Exception as error:  # such as a family that this version of transformers lacks. The other cases still run
        timings = {OURS: Timing(failure=failure_of(error))}
    shutil.rmtree(inputs.scratch)
    release_memory(inputs.device)
    return summarize(case, timings, inputs.device)


def run(options: Options) -> Rows:
    # The contenders' processes inherit this. Some peers would ask the hub for kernels, or send it statistics.
    os.environ["HF_HUB_OFFLINE"] = "1"
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    device = options.device
    names = dict.fromkeys(name for given in options.only for name in GROUPS.get(given, [given]))
    rows = []
    with Workers() as workers:
        for size in options.sizes:
            folder = options.folder / size
            inputs = CaseInputs(SIZES[size][device.type], device, options.repeats, folder, folder / "case", workers)
            for name in names:
                cells = _measure(CASES[name], inputs)
                rows.append({"case": HEADING, "name": name, "size": size} | dict.fromkeys(COLUMNS) | cells)
                # The table must wait for the last case, and a run that is cut off should still tell what it found.
                found = f"{cells['ratio']:.2f}×" if "ratio" in cells else cells["note"]
                print(f"{name}, {size}: {found}", file=sys.stderr, flush=True)
    yield from sorted(rows, key=lambda row: row["ratio"] or -math.inf)
