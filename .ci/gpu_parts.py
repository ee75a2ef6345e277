"""What `.ci/gpu` runs, in order of worth, and the targets that it holds the results to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Target:
    """A bound on one column of a benchmark, for one H100. The worst of the rows that it applies to decides."""

    wording: str
    key: str  # the column
    bound: float
    worst: Callable[..., float] = min  # max where the bound is an upper one
    name: str = "stillhouse"  # it applies to this contender's rows
    case: str = ""  # and of those, to the ones whose case holds this text

    def verdict(self, rows: list[dict[str, Any]]) -> str:
        matching = [row for row in rows if row["name"] == self.name and self.case in row["case"]]
        values = [row[self.key] for row in matching if row.get(self.key) is not None]
        if not values:
            return f"- {self.wording}: not measured"
        value = self.worst(values)
        is_met = self.worst(value, self.bound) == self.bound
        return f"- {self.wording}: {value:.5g} against {self.bound:g}, {'met' if is_met else 'MISSED'}"


@dataclass(frozen=True)
class Part:
    """One command, and one section of the report."""

    limit_seconds: int  # only a part that hangs should reach it
    command: str  # after `python`
    rehearsal: str  # more arguments, which make it small enough for a CPU
    targets: tuple[Target, ...] = ()


BENCH = "-m stillhouse.tools.bench"
TRAIN = f"{BENCH} train --repeats 3 --jobs"
# `--batchings` with no value runs no peer.
TINY_STEP = "--model llama-tiny --batch-size 2 --length 40 --repeats 1 --batchings"
TINY_PAIR = f"{TINY_STEP} --teacher smollm2-135m"
PARTS = {
    "step": Part(
        limit_seconds=180,
        command=".ci/step.py --device {device}",
        rehearsal="--tiny --cases dense exact --length 24",
    ),
    "tests": Part(
        limit_seconds=300,
        command="-m pytest -n 12 -q -rs --tb=short -m cuda -p no:cacheprovider",
        rehearsal="-n 0 tests/kernels/decode/test_decode.py",
    ),
    "mfu": Part(
        limit_seconds=120,
        command=f"{TRAIN} fine-tune --profile --batchings",
        rehearsal=TINY_STEP,
        targets=(Target("MFU of Qwen3-1.7B", key="mfu", bound=0.55),),
    ),
    "distil": Part(
        limit_seconds=240,
        command=f"{TRAIN} distil --batchings padded",
        rehearsal=TINY_PAIR,
        targets=(
            Target("live distillation over TRL, with Liger if that is installed", key="ratio_to_best_peer", bound=2.0),
        ),
    ),
    "fine-tune": Part(limit_seconds=180, command=f"{TRAIN} fine-tune --batchings padded", rehearsal=TINY_STEP),
    "lora": Part(
        limit_seconds=240,
        command=f"{TRAIN} lora --profile --batchings padded",
        rehearsal=TINY_STEP,
        targets=(Target("tokens/s of Llama-3-8B under LoRA at length 4,096", key="tokens_per_second", bound=15_000),),
    ),
    "nccl": Part(limit_seconds=300, command=".ci/layouts.py --device {device}", rehearsal=""),
    "head": Part(
        limit_seconds=120,
        command=f"{BENCH} head --repeats 3 --only stillhouse stillhouse-ce stillhouse-exact",
        rehearsal="--shape 8 1024 50 4 --shape 8 4096 50 4 --only stillhouse",
        targets=(
            Target("the head over its matmuls at D 4,096", key="ratio_to_floor", bound=1.10, worst=max, case="D=4096"),
            Target("the head over its matmuls at D 1,024", key="ratio_to_floor", bound=1.25, worst=max, case="D=1024"),
        ),
    ),
    "experts": Part(limit_seconds=180, command=f"{TRAIN} experts --profile --batchings padded", rehearsal=TINY_STEP),
    "hybrid": Part(limit_seconds=180, command=f"{TRAIN} hybrid --profile --batchings padded", rehearsal=TINY_STEP),
    "gemma": Part(limit_seconds=180, command=f"{TRAIN} gemma --profile --batchings padded", rehearsal=TINY_STEP),
    "sample": Part(
        limit_seconds=150,
        command=f"{BENCH} sample --repeats 2 --profile",
        rehearsal="--model llama-tiny --prompts 2 --samples 2 --batch 2 --longest 6 --repeats 1",
        targets=(Target("decoding, as a share of the bandwidth bound", key="share_of_bound", bound=0.70),),
    ),
    "on-policy": Part(
        limit_seconds=150,
        command=f"{TRAIN} on-policy --model qwen3-1.7b --teacher qwen3-8b --batch-size 64 --batchings",
        rehearsal=f"{TINY_PAIR} --length 200 --max-new-tokens 3",
    ),
    "prefixes": Part(
        limit_seconds=300,
        command=f"{BENCH} prefixes --size large --repeats 3 --batchings padded",
        rehearsal="--size small --repeats 1 --batch-size 8 --only dpo-long-prompt --batchings",
        targets=(
            Target("a step's speed-up over its ratio of tokens", key="share_of_token_ratio", bound=0.8),
            Target("DPO on long prompts over TRL", key="over_trl", bound=4.0, case="dpo-long-prompt"),
            Target("GRPO's update in groups of 8 over TRL", key="over_trl", bound=6.0, case="grpo-update"),
            Target("five-shot distillation over TRL", key="over_trl", bound=6.0, case="five-shot"),
        ),
    ),
    "layer": Part(limit_seconds=90, command=f"{BENCH} layer --repeats 3 --no-compile", rehearsal="--tokens 4"),
    "int4": Part(
        limit_seconds=180,
        command=f"{BENCH} int4 --repeats 3",
        rehearsal="--model llama-tiny --samples 1 --length 8 --repeats 1",
        targets=(Target("a four-bit step over a plain one", key="ratio_to_plain", bound=1.1, worst=max, name="int4"),),
    ),
    "recompute": Part(
        limit_seconds=60,
        command=f"{BENCH} recompute --repeats 3",
        rehearsal="--layers 1 --tokens 4 --repeats 1",
    ),
}
