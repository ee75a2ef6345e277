"""Runs the checks and the benchmarks that need a GPU, and sets each result beside its target in FOLDER/report.md.

A part that fails does not stop the next. A later call with the same folder runs the parts that are left.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_parts import BENCH, PARTS, Part

ROOT = Path(__file__).resolve().parents[1]
# What a PyTorch image with transformers, PEFT and pytest still lacks: for the project, the tests and the peers.
WHEELS = ["omegaconf>=2.4,<2.5", "datasets", "dill", "multiprocess", "trl==1.21.*", "liger-kernel"]
IMAGE_PYTHON = "3.12"  # of the oldest supported stack
KILL_SECONDS = 3  # between asking a part to end and killing it
LEAST_SECONDS = 15  # with less time left, a part would not get past its imports
TIMED_OUT = (124, 137, -9)  # the exit statuses of `timeout`

Outcomes = dict[str, dict[str, Any]]  # by part, as report.json holds them


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def download(folder: Path) -> None:
    pip("download", "--no-deps", "--only-binary=:all:", "--python-version", IMAGE_PYTHON, "--dest", folder, *WHEELS)


def install(wheels: Path, site: Path) -> None:
    """Installs this checkout and the wheels into `site`, where the parts will find them. It changes no environment."""
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    # A wheel's build would keep files in the checkout's build/ folder, and ship them even after they are deleted.
    pip("install", *offline, "--target", site, *sorted(wheels.glob("*.whl")), "--editable", ROOT)
    # Python reads the .pth file of an editable install only in a site folder.
    (site / "sitecustomize.py").write_text(f"import site\nsite.addsitedir({str(site)!r})\n")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))


def sees_gpu() -> bool:
    import torch  # late, since --download needs none

    return torch.cuda.is_available()


def part_arguments(part: Part, results: Path, rehearses: bool) -> list[str]:
    """What follows `python`."""
    device = "cpu" if rehearses else "cuda"
    words = f"{part.command} {part.rehearsal}" if rehearses else part.command
    arguments = words.format(device=device).split()
    if part.command.startswith(BENCH):
        arguments += ["--device", device, "--json", str(results)]
    return arguments


def run_python(arguments: list[str], seconds: int, log: Path) -> int:
    """Returns the exit status. The output goes to `log` as it comes, so it outlives even a kill of this script."""
    # `timeout` signals the whole process group, so no rank or contender is left holding the GPU.
    command = ["timeout", "--kill-after", str(KILL_SECONDS), str(seconds), sys.executable, *arguments]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # each part's processes would compile the project again
    with log.open("w") as output:
        return subprocess.run(command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT).returncode


class Report:
    """The parts' outcomes, with those that earlier calls left in `folder`."""

    def __init__(self, folder: Path, rehearses: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self.folder = folder
        self.rehearses = rehearses
        self.clock = clock
        self.stored = folder / "report.json"
        self.outcomes: Outcomes = json.loads(self.stored.read_text()) if self.stored.exists() else {}

    def parts_left(self) -> list[str]:
        """A rehearsal does not stand in for a run on a GPU."""
        done = [
            name
            for name, outcome in self.outcomes.items()
            if outcome["is_final"] and outcome["is_rehearsal"] == self.rehearses
        ]
        return [name for name in PARTS if name not in done]

    def run_parts(self, names: list[str], deadline: float) -> None:
        for name in names:
            seconds_left = deadline - self.clock() - KILL_SECONDS
            if seconds_left < LEAST_SECONDS:
                return
            # A call's first part gets all the time that any call would give it, so it is not tried again.
            self._run_part(name, seconds_left, may_repeat=name != names[0])
            self.write()
            print(self._section(name), flush=True)

    def _run_part(self, name: str, seconds_left: float, may_repeat: bool) -> None:
        part = PARTS[name]
        allowed = int(min(part.limit_seconds, seconds_left))
        log = self.folder / f"{name}.log"
        results = self.folder / f"{name}.json"
        began = self.clock()
        status = run_python(part_arguments(part, results, self.rehearses), allowed, log)
        is_cut_off = status in TIMED_OUT and allowed < part.limit_seconds
        self.outcomes[name] = {
            "status": status,
            "seconds": round(self.clock() - began),
            "allowed_seconds": allowed,
            "is_final": not (is_cut_off and may_repeat),
            "is_rehearsal": self.rehearses,
            "output": log.read_text(errors="replace").strip(),
            "rows": json.loads(results.read_text())["results"] if results.exists() else [],
        }
        log.unlink()
        results.unlink(missing_ok=True)

    def _section(self, name: str) -> str:
        outcome = self.outcomes[name]
        lines = [f"## {name}", "", "```", outcome["output"], "```", ""]
        ending = "Cut off" if outcome["status"] in TIMED_OUT else f"Exit status {outcome['status']}"
        lines += [f"{ending} after {outcome['seconds']} s, of at most {outcome['allowed_seconds']}.", ""]
        if outcome["is_rehearsal"]:
            lines += ["A rehearsal on the CPU: these figures say nothing about a GPU.", ""]
        lines += [target.verdict(outcome["rows"]) for target in PARTS[name].targets]
        return "\n".join(lines) + "\n"

    def failed(self) -> list[str]:
        """A part that missed a target has not failed, and nor has one that the next call will run again."""
        return [name for name, outcome in self.outcomes.items() if outcome["status"] and outcome["is_final"]]

    def summary(self) -> str:
        failed = ", ".join(self.failed()) or "none"
        left = " ".join(self.parts_left()) or "none"
        return f"Failed: {failed}. Left to run: {left}."

    def write(self) -> None:
        sections = [self._section(name) for name in PARTS if name in self.outcomes]
        self.stored.write_text(json.dumps(self.outcomes, indent=1))
        (self.folder / "report.md").write_text("\n".join(["# GPU report\n", self.summary() + "\n", *sections]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=".ci/gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default those left of: {', '.join(PARTS)}")
    parser.add_argument("--download", type=Path, metavar="DIR", help="only fetch the wheels for --wheels")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="install these and the project, with no network")
    parser.add_argument("--folder", type=Path, default=Path("gpu-report"), help="for the report (default: gpu-report)")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop within this time")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from: {', '.join(PARTS)}")
    if arguments.wheels and not any(arguments.wheels.glob("*.whl")):
        parser.error(f"{arguments.wheels} holds no wheels. Fetch them with --download, where there is a network")
    if not arguments.minutes * 60 > LEAST_SECONDS + KILL_SECONDS:
        parser.error(f"--minutes {arguments.minutes:g} leaves no time for a part")
    if not (arguments.download or arguments.rehearse or sees_gpu()):
        parser.error("PyTorch sees no GPU. --rehearse tries the script without one")
    return arguments


def main() -> None:
    began = time.monotonic()
    arguments = parse_arguments()
    if arguments.download:
        download(arguments.download)
        return
    arguments.folder.mkdir(parents=True, exist_ok=True)
    report = Report(arguments.folder.resolve(), arguments.rehearse)
    with tempfile.TemporaryDirectory() as site:
        if arguments.wheels:
            install(arguments.wheels, Path(site))
        report.run_parts(arguments.parts or report.parts_left(), deadline=began + 60 * arguments.minutes)
    report.write()
    print(f"{report.summary()} See {report.folder / 'report.md'}")
    if report.failed():
        sys.exit(1)


if __name__ == "__main__":
    main()
