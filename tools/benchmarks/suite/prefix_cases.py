"""The cases whose samples share long prefixes: pairs and groups on a long prompt, and few-shot examples."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from stillhouse.core.config.schema import Config
from stillhouse.tools.benchmarks.harness import OURS, Timing, Timings
from stillhouse.tools.benchmarks.jobs import Settings, write_rows
from stillhouse.tools.benchmarks.processes import Pause
from stillhouse.tools.benchmarks.suite import hooks
from stillhouse.tools.benchmarks.suite.inputs import CaseInputs, MadeUpText, turn
from stillhouse.tools.benchmarks.suite.timing import Job, SuiteCase, time_jobs
from stillhouse.tools.benchmarks.suite.training_cases import SAMPLING_NOISE, case_config, run_ours, run_trl

SAMPLES = 16  # in a step
GROUP_SIZE = 8
SHOTS = 5

Exchanges = Sequence[tuple[str, str]]  # prompts with their answers


class PrefixWorkload(NamedTuple):
    student: str
    teacher: str
    long_prompts: Exchanges
    short_prompts: Exchanges
    max_length: int
    new_tokens: int
    samples: int = SAMPLES


def made_up_workload(inputs: CaseInputs, samples: int = SAMPLES) -> PrefixWorkload:
    """Returns random models, and words in the proportions of PubMedQA's rows and of GSM8K's."""
    text = MadeUpText(inputs.tokenizer)
    length = inputs.size.length

    def exchanges(prompt: float, answer: float) -> Exchanges:
        def words(share_of_length: float) -> str:
            return text.words(1 + round(share_of_length * length * text.rng.uniform(0.5, 1.5)))

        return [(words(prompt), words(answer)) for _ in range(SHOTS + (1 + inputs.repeats) * samples)]

    rows = (exchanges(prompt=6 / 7, answer=1 / 7), exchanges(prompt=1 / 10, answer=1 / 6))
    return PrefixWorkload(inputs.student(), inputs.teacher(), *rows, 3 * length + 64, inputs.size.new_tokens, samples)


def _rows(inputs: CaseInputs, exchanges: Exchanges) -> str:
    rows = ({"prompt": turn("user", prompt), "completion": turn("assistant", answer)} for prompt, answer in exchanges)
    return write_rows(inputs.new_path().with_suffix(".jsonl"), rows)


def _dpo(inputs: CaseInputs, workload: PrefixWorkload) -> Settings:
    """The rejected answer is that to the next prompt."""
    pairs = (
        {"prompt": turn("user", prompt), "chosen": turn("assistant", chosen), "rejected": turn("assistant", rejected)}
        for (prompt, chosen), (_, rejected) in pairwise(workload.long_prompts)
    )
    data = write_rows(inputs.new_path().with_suffix(".jsonl"), pairs)
    return {"data.train": data, "loss.dpo_weight": 1.0, "train.batch_size": workload.samples // 2}


def _grpo(inputs: CaseInputs, workload: PrefixWorkload) -> Settings:
    return {
        "data.train": _rows(inputs, workload.long_prompts),
        "rollout.mode": "colocated",
        "rollout.max_new_tokens": workload.new_tokens,
        "rollout.samples_per_prompt": GROUP_SIZE,
        "rollout.rewards": [f"{hooks.__name__}:share_of_even_ids"],
    }


def _distillation(inputs: CaseInputs, workload: PrefixWorkload) -> Settings:
    return {
        "data.train": _rows(inputs, workload.short_prompts[SHOTS:]),
        "teacher.path": workload.teacher,
        "teacher.top_k": 0,
    }


def _five_shot(inputs: CaseInputs, workload: PrefixWorkload) -> Settings:
    shots = {"data.shots": SHOTS, "data.shots_from": {"path": _rows(inputs, workload.short_prompts[:SHOTS])}}
    return _distillation(inputs, workload) | shots


SETTINGS: dict[str, Callable[[CaseInputs, PrefixWorkload], Settings]] = {
    "dpo-long-prompt": _dpo,
    "grpo-update": _grpo,
    "five-shot": _five_shot,
}


def prefix_config(name: str, inputs: CaseInputs, workload: PrefixWorkload, shares_prefixes: bool = True) -> Config:
    usual = {"model.path": workload.student, "model.max_seq_len": workload.max_length}
    usual |= {"train.batch_size": workload.samples, "data.share_prefixes": shares_prefixes}
    return case_config(inputs, usual | SETTINGS[name](inputs, workload))


def _pausing_after_sampling(job: Job, pause: Pause) -> list[float]:
    hooks.AFTER_SAMPLING.append(pause)
    try:
        return job(pause)
    finally:
        hooks.AFTER_SAMPLING.clear()


def time_steps(inputs: CaseInputs, jobs: dict[str, Job], has_rollouts: bool) -> tuple[Timings, Timings]:
    """Returns the times of whole steps, and those of their updates, which leave out any sampling."""
    if not has_rollouts:
        steps = time_jobs(inputs, jobs)
        return steps, steps

    # The spans are the first step's update, and then each later step's sampling and its update.
    def updates(spans: list[float]) -> list[float]:
        return spans[2::2]

    def whole(spans: list[float]) -> list[float]:
        return [sampling + update for sampling, update in zip(spans[1::2], updates(spans), strict=True)]

    timings = time_jobs(inputs, {name: partial(_pausing_after_sampling, job) for name, job in jobs.items()})

    def taking(part: Callable[[list[float]], list[float]]) -> Timings:
        return {
            name: Timing(part(timing.seconds), part(timing.cpu_seconds), timing.results, timing.failure)
            for name, timing in timings.items()
        }

    return taking(whole), taking(updates)


def trl_jobs(inputs: CaseInputs, config: Config, batchings: Sequence[str], metric: str) -> dict[str, Job]:
    peer_tokens = max(inputs.size.peer_tokens, 2 * config.model.max_seq_len)
    return {f"TRL, {batching}": partial(run_trl, config, batching, peer_tokens, metric) for batching in batchings}


def _time_case(name: str, metric: str, inputs: CaseInputs) -> Timings:
    config = prefix_config(name, inputs, made_up_workload(inputs))
    jobs: dict[str, Job] = {OURS: partial(run_ours, config, metric)}
    jobs |= trl_jobs(inputs, config, ("single", "padded"), metric)
    _, updates = time_steps(inputs, jobs, config.rollout.is_on_policy)
    return updates


PREFIX_CASES = {
    "dpo-long-prompt": SuiteCase(partial(_time_case, "dpo-long-prompt", "loss"), needs="trl"),
    "grpo-update": SuiteCase(
        partial(_time_case, "grpo-update", "target_tokens"), "sampled tokens", SAMPLING_NOISE, needs="trl"
    ),
    "five-shot": SuiteCase(partial(_time_case, "five-shot", "loss"), needs="trl"),
}
