"""Every feature through its public interface, on a small and a large input, beside its fastest peer."""

import argparse
import importlib.util
import math
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.utils.device import release_memory
from stillhouse.core.utils.logging import only_warnings
from stillhouse.tools.benchmarks.measure import median_ratio, skip_reason
from stillhouse.tools.benchmarks.suite.command_cases import COMMAND_CASES
from stillhouse.tools.benchmarks.suite.inputs import SIZES, CaseInputs
from stillhouse.tools.benchmarks.suite.timing import OURS, Case, Outcomes, Timing
from stillhouse.tools.benchmarks.suite.training_cases import LAYER_CASES, OBJECTIVE_CASES, TEACHER_CASES
from stillhouse.tools.benchmarks.turns import Workers

REPEATS = 3
GROUPS = {"layers": LAYER_CASES, "objectives": OBJECTIVE_CASES, "teachers": TEACHER_CASES, "commands": COMMAND_CASES}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
HEADING = "The fastest peer's time over that of Stillhouse, for a step or a whole command. The worst is first"
COLUMNS = ("ratio", "ratio_in_cpu_time", "seconds", "fastest_peer", "agrees_on", "gap", "note")
REASON_LENGTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [*GROUPS, *CASES]
    parser.add_argument("--only", nargs="+", choices=names, default=GROUPS, metavar="NAME", help=", ".join(names))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES), help="default: both")


def summarize(case: Case, outcomes: Outcomes, device: torch.device) -> dict[str, Any]:
    """Returns a case's cells. It has no ratio unless all its contenders that ran computed the same thing."""
    notes = [
        f"{name}: {skip_reason(outcome, REASON_LENGTH)}"
        for name, outcome in outcomes.items()
        if isinstance(outcome, Exception)
    ]
    ours = outcomes[OURS]
    peers = {name: outcome for name, outcome in outcomes.items() if name != OURS and isinstance(outcome, Timing)}
    if isinstance(ours, Exception) or not peers:
        return {"note": "; ".join(notes)}

    gaps = {name: case.gap(ours.result, peer.result) for name, peer in peers.items()}
    for name, gap in gaps.items():
        if not gap <= case.tolerance[device.type]:
            return {"note": f"{name} disagrees on the {case.compared}, by {gap:.2g}"}
    ratios = {name: median_ratio(peer.seconds, ours.seconds) for name, peer in peers.items()}
    fastest = min(ratios, key=lambda name: ratios[name])
    return {
        "ratio": ratios[fastest],
        "ratio_in_cpu_time": min(median_ratio(peer.cpu_seconds, ours.cpu_seconds) for peer in peers.values()),
        "seconds": statistics.median(ours.seconds),
        "fastest_peer": fastest,
        "agrees_on": case.compared,
        "gap": float(f"{max(gaps.values()):.1g}"),
        "note": "; ".join(notes) or None,
    }


def _measure(case: Case, inputs: CaseInputs, workers: Workers) -> dict[str, Any]:
    for library in case.needs:
        if importlib.util.find_spec(library) is None:
            return {"note": f"{library}: not installed"}
    inputs.scratch.mkdir()
    try:
        outcomes = case.time(inputs, workers)
    except Exception as error:  # such as a family that this version of transformers lacks. The other cases still run
        outcomes = {OURS: error}
    shutil.rmtree(inputs.scratch)
    release_memory(inputs.device)
    return summarize(case, outcomes, inputs.device)


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    # The contenders' processes inherit this. Some peers would ask the hub for kernels, or send it statistics.
    os.environ["HF_HUB_OFFLINE"] = "1"
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    names = dict.fromkeys(name for given in arguments.only for name in GROUPS.get(given, [given]))
    rows = []
    with only_warnings(), Workers() as workers:
        for size in arguments.sizes:
            with tempfile.TemporaryDirectory() as folder:
                inputs = CaseInputs(
                    SIZES[size][device.type], device, arguments.repeats, Path(folder), Path(folder, "case")
                )
                for name in names:
                    cells = _measure(CASES[name], inputs, workers)
                    rows.append({"case": HEADING, "name": name, "size": size} | dict.fromkeys(COLUMNS) | cells)
                    # The table must wait for the last case, and a run that is cut off should still tell what it found.
                    found = f"{cells['ratio']:.2f}×" if "ratio" in cells else cells["note"]
                    print(f"{name}, {size}: {found}", file=sys.stderr, flush=True)
    yield from sorted(rows, key=lambda row: row["ratio"] or -math.inf)
