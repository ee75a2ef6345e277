"""A distillation step with a tool beside TRL's, and the time of short episodes beside that of long ones."""

import argparse
import random
from functools import partial
from typing import Any

from stillhouse.core.api import Engine, Model, open_mesh
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.tools.benchmarks import jobs
from stillhouse.tools.benchmarks.harness import OURS, Options, Rows, failure_of, time_in_turns
from stillhouse.tools.benchmarks.peers import JobResult, run_peer
from stillhouse.tools.benchmarks.processes import Pause, Workers

REPEATS = 3
PARTS = ("step", "turns")
STEP_LENGTH = 1024
STEP_TURNS = 3
TURN_TOKENS = 8
TOKENS_BETWEEN_TURNS = 64  # more than any template needs for a short reply


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--model", default="ibm-granite/granite-4.0-350m", help="one that calls tools (default: %(default)s)")
    add("--teacher", help="default: the model")
    add("--batch-size", type=int, default=8, help="episodes in a step")
    add("--max-new-tokens", type=int, default=48, help="of a turn in the step")
    add("--batchings", nargs="*", choices=["single", "padded"], default=["single"], help="TRL's settings to try")
    add("--turns", type=int, nargs="+", default=[8, 80], help="the lengths of episode to compare")


def multiply(a: int, b: int) -> int:
    """Multiplies two integers.

    Args:
        a: The first factor.
        b: The second factor.
    """
    return a * b


class Counting:
    """Answers every turn, so that each episode takes all the turns that it may."""

    def reset(self) -> None:
        pass

    def reply(self, messages: list[dict[str, Any]]) -> str:
        return f"Name {len(messages)} animals."


def _step_config(options: Options) -> Config:
    rng = random.Random(0)
    steps = 1 + options.repeats
    factors = ((rng.randrange(10_000), rng.randrange(10_000)) for _ in range(steps * options.batch_size))
    rows = ({"prompt": f"What is {a} times {b}?"} for a, b in factors)
    settings = {
        "run.device": options.device.type,
        "model.path": options.model,
        "model.max_seq_len": STEP_LENGTH,
        "teacher.path": options.teacher or options.model,
        "loss.divergence": "reverse_kl",
        "data.train": jobs.write_rows(options.folder / "products.jsonl", rows),
        "data.shuffle": False,
        "rollout.mode": "colocated",
        "rollout.tools": [f"{__name__}:multiply"],
        "rollout.max_turns": STEP_TURNS,
        "rollout.max_new_tokens": options.max_new_tokens,
        "optim.lr": 1e-8,  # so that both sides keep sampling from the same model
        "train.batch_size": options.batch_size,
        "train.steps": steps,
    }
    return make_config(settings)


def _run_ours(config: Config, pause: Pause) -> JobResult:
    started = jobs.start_job(config)
    result = JobResult()
    for _ in started.stage.steps:
        pause()
        with result.round(started.stage.inputs.device):
            metrics = started.step()
        result.tokens.append(metrics["target_tokens"])
    pause()
    return result


def _step(options: Options) -> Rows:
    """Each side samples its own episodes, so they are compared by sampled tokens in a second."""
    config = _step_config(options)
    case = f"a step of {options.batch_size} episodes with a tool"
    whole_step = options.batch_size * STEP_LENGTH
    peers = {
        f"trl, {batching}": partial(run_peer, config, "trl", batching, whole_step) for batching in options.batchings
    }
    with Workers() as workers:
        outcomes = workers.run_in_turns({OURS: partial(_run_ours, config), **peers})
    if isinstance(ours := outcomes[OURS], Exception):
        raise ours
    speeds = {name: result.tokens_per_second for name, result in outcomes.items() if isinstance(result, JobResult)}
    best_peer = max((speeds[name] for name in peers if name in speeds), default=None)
    for name, result in outcomes.items():
        if isinstance(result, Exception):
            yield {"case": case, "name": name, "skipped": failure_of(result)}
            continue
        yield {
            "case": case,
            "name": name,
            "seconds": sum(result.seconds[1:]) / options.repeats,
            "sampled_tokens": sum(result.tokens[1:]) / options.repeats,
            "tokens_per_second": speeds[name],
            "ratio_to_best_peer": best_peer and speeds[name] / best_peer,
        }


def _turns(options: Options) -> Rows:
    length = (1 + max(options.turns)) * (TURN_TOKENS + TOKENS_BETWEEN_TURNS)
    with open_mesh(device=options.device.type) as mesh:
        model = Model.from_pretrained(options.model, mesh, max_seq_len=length)
        engine = Engine(model, optim={"name": "none"}, rollout={"environment": Counting, "max_new_tokens": TURN_TOKENS})

        def play(turns: int) -> int:
            """Returns the tokens that the episode adds to its prompt."""
            rollout = engine.generate(["Name an animal."], max_turns=turns, seed=0)[-1]
            return len(rollout.labels) - rollout.labels.index(rollout.completion_ids[0])

        works = {f"{turns} turns": partial(play, turns) for turns in options.turns}
        timings = time_in_turns(works, options.device, options.repeats)
    per_token = {name: timing.median / timing.results[-1] for name, timing in timings.items()}
    shortest = per_token[f"{min(options.turns)} turns"]
    for name, timing in timings.items():
        row = {"case": "sampling one episode", "name": name, "seconds": timing.median, "tokens": timing.results[-1]}
        yield row | {"time_per_token_over_shortest": per_token[name] / shortest}


def run(options: Options) -> Rows:
    if "step" in options.only:
        yield from _step(options)
    if "turns" in options.only:
        yield from _turns(options)
