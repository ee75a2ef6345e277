"""Runs the CUDA tests, the layouts over NCCL and the benchmarks, and sets each figure beside its target.

It needs no network. A part that fails or runs over its limit does not stop the next.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Target:
    """For one H100. It holds for each row of the benchmark that has that name, and `case` in its own."""

    wording: str
    key: str
    bound: float
    worst: Callable[..., float] = min  # max where the bound is an upper one
    name: str = "stillhouse"
    case: str = ""

    def verdict(self, rows: list[dict[str, Any]]) -> str:
        own = [row.get(self.key) for row in rows if row["name"] == self.name and self.case in row["case"]]
        figures = [figure for figure in own if figure is not None]
        if not figures:
            return f"- {self.wording}: not measured"
        figure = self.worst(figures)
        is_met = self.worst(figure, self.bound) == self.bound
        return f"- {self.wording}: {figure:.5g} against {self.bound:g}, {'met' if is_met else 'MISSED'}"


@dataclass(frozen=True)
class Part:
    seconds: int  # its limit
    command: str  # after `python`
    rehearsal: str  # more arguments, which make it small enough for a CPU
    targets: tuple[Target, ...] = ()


BENCH = "-m stillhouse.tools.bench"
TINY_STEP = "--model llama-tiny --batch-size 2 --length 40 --repeats 1 --batchings"
TINY_PAIR = f"{TINY_STEP} --teacher smollm2-135m"
PARTS = {
    "tests": Part(300, "-m pytest -n 8 -q -rs --tb=short -m cuda", "-n 0 tests/kernels/test_decode.py"),
    "nccl": Part(300, ".ci/layouts.py --device {device}", ""),
    "head": Part(
        120,
        f"{BENCH} head --repeats 3",
        "--shape 8 1024 50 4 --shape 8 4096 50 4 --only stillhouse",
        (
            Target("the head over its matmuls at D 4,096", "ratio_to_floor", 1.10, max, case="D=4096"),
            Target("the head over its matmuls at D 1,024", "ratio_to_floor", 1.25, max, case="D=1024"),
        ),
    ),
    "layer": Part(90, f"{BENCH} layer --repeats 3", "--tokens 4 --no-compile --repeats 1"),
    "recompute": Part(45, f"{BENCH} recompute --repeats 3", "--layers 1 --tokens 4 --repeats 1"),
    "fine-tune": Part(
        180,
        f"{BENCH} train --jobs fine-tune --repeats 3 --batchings packed",
        TINY_STEP,
        (Target("MFU of Qwen3-1.7B", "mfu", 0.55),),
    ),
    "lora": Part(
        240,
        f"{BENCH} train --jobs lora --repeats 2 --batchings packed",
        TINY_STEP,
        (Target("tokens/s of Llama-3-8B under LoRA at length 4,096", "tokens_per_second", 15_000),),
    ),
    "distil": Part(
        300,
        f"{BENCH} train --jobs distil --repeats 2 --batchings padded",
        TINY_PAIR,
        (Target("live distillation over TRL, with Liger if that is installed", "ratio_to_best_peer", 2.0),),
    ),
    "on-policy": Part(
        150,
        f"{BENCH} train --jobs on-policy --model qwen3-1.7b --teacher qwen3-8b --batch-size 64 --repeats 2 --batchings",
        f"{TINY_PAIR} --length 200 --max-new-tokens 3",
    ),
    "sample": Part(
        150,
        f"{BENCH} sample --repeats 2",
        "--model llama-tiny --prompts 2 --samples 2 --batch 2 --longest 6 --repeats 1",
        (Target("decoding, as a share of the bandwidth bound", "share_of_bound", 0.70),),
    ),
}


def run_part(name: str, folder: Path, rehearses: bool) -> bool:
    """Writes NAME.md, and a benchmark's NAME.json. Says whether the part ran to its end; a missed target still did."""
    part = PARTS[name]
    device = "cpu" if rehearses else "cuda"
    results = folder / f"{name}.json"
    words = f"{part.command} {part.rehearsal}" if rehearses else part.command
    arguments = words.format(device=device).split()
    if part.command.startswith(BENCH):
        arguments += ["--device", device, "--json", str(results)]
    results.unlink(missing_ok=True)

    began = time.monotonic()
    # `timeout` signals the whole process group, so no rank or contender is left holding the GPU.
    command = ["timeout", "--kill-after", "2", str(part.seconds), sys.executable, *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    rows = json.loads(results.read_text())["results"] if results.exists() else []
    lines = [f"## {name}", "", "```", done.stdout.strip(), "```", ""]
    lines += [f"Exit status {done.returncode} after {time.monotonic() - began:.0f} s, of at most {part.seconds}.", ""]
    lines += ["A rehearsal on the CPU: these figures say nothing about a GPU.", ""] * rehearses
    lines += [target.verdict(rows) for target in part.targets]
    (folder / f"{name}.md").write_text("\n".join(lines) + "\n")
    print("\n".join(lines), flush=True)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog=".ci/gpu", description=__doc__)
    limits = ", ".join(f"{name} ({part.seconds} s)" for name, part in PARTS.items())
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all. With their limits: {limits}")
    parser.add_argument("--folder", type=Path, default=Path("gpu-report"), help="for report.md (default: gpu-report)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from: {', '.join(PARTS)}")
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. --rehearse tries the script without one")

    folder = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    failed = [name for name in arguments.parts or PARTS if not run_part(name, folder, arguments.rehearse)]
    # With the parts that earlier calls left in the folder.
    sections = [path.read_text() for name in PARTS if (path := folder / f"{name}.md").exists()]
    (folder / "report.md").write_text("\n".join(["# GPU report\n", *sections]))
    print(f"Wrote {folder / 'report.md'}")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
