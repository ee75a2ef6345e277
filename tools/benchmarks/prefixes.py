"""Steps whose samples share prefixes, beside the same steps with separate samples and beside TRL."""

import argparse
import json
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from stillhouse.core.config.schema import Config
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.data.sample import Sample, SampleList
from stillhouse.core.utils.errors import UserError
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.harness import OURS, Options, Row, Rows, Timings, Work, time_in_turns
from stillhouse.tools.benchmarks.jobs import write_rows
from stillhouse.tools.benchmarks.processes import Workers
from stillhouse.tools.benchmarks.suite import prefix_cases
from stillhouse.tools.benchmarks.suite.inputs import SIZES, CaseInputs
from stillhouse.tools.benchmarks.suite.prefix_cases import PREFIX_CASES, PrefixWorkload
from stillhouse.tools.benchmarks.suite.table import summarize
from stillhouse.tools.benchmarks.suite.timing import Job, time_jobs
from stillhouse.tools.benchmarks.suite.training_cases import case_config, run_ours

REPEATS = 3
SEPARATE = "separate samples"
OTHER_PARTS = ("nothing-shared", "planning")
REAL_LENGTH = 2048
REAL_NEW_TOKENS = 64  # about the length of PubMedQA's answers
PLANNED_TOKENS = 10**6
PLANNED_LENGTHS = (120, 600, 4200)
PLANNED_BUDGET = 16_384


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names = [*PREFIX_CASES, *OTHER_PARTS]
    add("--only", nargs="+", choices=names, default=names)
    add("--size", choices=SIZES, default="large", help="of the random models and rows, as in `bench all`")
    add("--model", help="a hub id or a folder, in place of a random model")
    add("--teacher", help="likewise")
    add("--pubmedqa", type=Path, help="its labelled part, as one JSON object. It and --gsm8k replace the random rows")
    add("--gsm8k", type=Path, help="its training file, as JSONL")
    add("--batch-size", type=int, default=prefix_cases.SAMPLES, help="samples in a step, in multiples of 8")
    add("--batchings", nargs="*", choices=["single", "padded"], default=["single"], help="TRL's settings to try")


def _workload(inputs: CaseInputs, options: Options) -> PrefixWorkload:
    given = (options.model, options.teacher, options.pubmedqa, options.gsm8k)
    if not any(given):
        return prefix_cases.made_up_workload(inputs, options.batch_size)
    if not all(given):
        raise UserError("Give all of --model, --teacher, --pubmedqa and --gsm8k, or none")
    records = json.loads(options.pubmedqa.read_text(encoding="utf-8")).values()
    abstracts = [("\n".join([*record["CONTEXTS"], record["QUESTION"]]), record["LONG_ANSWER"]) for record in records]
    rows = map(json.loads, options.gsm8k.read_text(encoding="utf-8").splitlines())
    problems = [(row["question"], row["answer"]) for row in rows]
    count = prefix_cases.SHOTS + (1 + options.repeats) * options.batch_size
    exchanges = (abstracts[:count], problems[:count])
    return PrefixWorkload(options.model, options.teacher, *exchanges, REAL_LENGTH, REAL_NEW_TOKENS, options.batch_size)


def _computed_tokens(config: Config) -> float:
    """Returns the tokens that the run computed in its timed steps."""
    rows = map(json.loads, Path(config.run.dir, "metrics.jsonl").read_text().splitlines())
    return sum(row["computed_tokens"] for row in rows if row["step"] > 1 and "computed_tokens" in row)


def _row(case: str, name: str, timings: Timings, token_ratio: float, inputs: CaseInputs) -> Row:
    for contender in (OURS, SEPARATE):
        if failure := timings[contender].failure:
            raise UserError(f"{case}: {contender} failed: {failure}")
    peers = {contender: timing for contender, timing in timings.items() if contender != SEPARATE}
    beside_trl = summarize(PREFIX_CASES[name], peers, inputs.device)
    speed_up = timings[SEPARATE].ratio_to(timings[OURS])
    return {
        "case": case,
        "name": OURS,
        "seconds": timings[OURS].median,
        "token_ratio": token_ratio,
        "over_separate": speed_up,
        "share_of_token_ratio": speed_up / token_ratio if case == name else None,
        "over_trl": beside_trl.get("ratio"),
        "note": beside_trl["note"] or None,
    }


def _compare(name: str, inputs: CaseInputs, workload: PrefixWorkload, options: Options) -> Rows:
    shared, separate = (prefix_cases.prefix_config(name, inputs, workload, shares) for shares in (True, False))
    has_rollouts = shared.rollout.is_on_policy
    metric = "target_tokens" if has_rollouts else "loss"
    jobs: dict[str, Job] = {OURS: partial(run_ours, shared, metric), SEPARATE: partial(run_ours, separate, metric)}
    jobs |= prefix_cases.trl_jobs(inputs, shared, options.batchings, metric)
    steps, updates = prefix_cases.time_steps(inputs, jobs, has_rollouts)
    has_run = not (steps[OURS].failure or steps[SEPARATE].failure)
    token_ratio = _computed_tokens(separate) / _computed_tokens(shared) if has_run else 1.0
    yield _row(name, name, updates, token_ratio, inputs)
    if has_rollouts:
        yield _row("GRPO's whole step", name, steps, token_ratio, inputs)


def _nothing_shared(inputs: CaseInputs, workload: PrefixWorkload) -> Row:
    """Times fine-tuning on random ids, of which no two samples begin alike."""
    rng = random.Random(0)
    firsts = range((1 + inputs.repeats) * workload.samples)
    rows = ({"input_ids": [first % 256, *rng.choices(range(256), k=rng.randint(32, 128))]} for first in firsts)
    settings = {"model.path": workload.student, "model.max_seq_len": 256, "train.batch_size": workload.samples}
    settings["data.train"] = write_rows(inputs.new_path().with_suffix(".jsonl"), rows)

    def job(shares: bool) -> Job:
        return partial(run_ours, case_config(inputs, settings | {"data.share_prefixes": shares}), "loss")

    timings = time_jobs(inputs, {OURS: job(True), SEPARATE: job(False)})
    return {"case": "nothing to share", "name": OURS, "time_over_separate": timings[OURS].ratio_to(timings[SEPARATE])}


def _grouped_samples(length: int) -> Iterator[Sample]:
    """Yields a million tokens in groups of 8, each sample a system prompt, a prompt and an answer of equal length."""
    generator = np.random.default_rng(0)
    third = length // 3
    system = generator.integers(50_000, size=third)
    for _ in range(PLANNED_TOKENS // (3 * third * prefix_cases.GROUP_SIZE)):
        prompt = generator.integers(50_000, size=third)
        for answer in generator.integers(50_000, size=(prefix_cases.GROUP_SIZE, third)):
            yield Sample(np.concatenate([system, prompt, answer]), np.append(np.full(2 * third, NO_TARGET), answer))


def _planning(length: int, options: Options) -> Row:
    """Times one rank that finds the prefixes and plans the step, and one that also builds all the micro-batches."""
    dataset = SampleList(list(_grouped_samples(length)))
    samples = range(len(dataset.samples))
    new_batcher = partial(MicroBatcher, Mesh(options.device), PLANNED_BUDGET, narrows_last_layer=True)
    works: dict[str, Work] = {
        "trees_seconds": lambda: new_batcher().work(dataset, samples),
        "with_tensors_seconds": lambda: new_batcher().micro_batches(dataset, samples),
    }
    medians = {name: timing.median for name, timing in time_in_turns(works, options.device, options.repeats).items()}
    return {"case": "planning a million tokens", "name": f"samples of {length:,}"} | medians


def run(options: Options) -> Rows:
    scratch = options.folder / "case"
    scratch.mkdir()
    with Workers() as workers:
        size = SIZES[options.size][options.device.type]
        inputs = CaseInputs(size, options.device, options.repeats, options.folder, scratch, workers)
        workload = _workload(inputs, options)
        for name in options.only:
            if name in PREFIX_CASES:
                yield from _compare(name, inputs, workload, options)
        if "nothing-shared" in options.only:
            yield _nothing_shared(inputs, workload)
    if "planning" in options.only:
        yield from (_planning(length, options) for length in PLANNED_LENGTHS)
