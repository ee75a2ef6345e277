"""The cases that time a training step: each kind of layer, each objective and each kind of teacher."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from stillhouse.core.api import train
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.tools.benchmarks.jobs import PROFILED_STEPS, benchmark_stage
from stillhouse.tools.benchmarks.peers import load_peer, run_peer
from stillhouse.tools.benchmarks.served import CannedServer, running
from stillhouse.tools.benchmarks.suite import hooks
from stillhouse.tools.benchmarks.suite.inputs import LAYER_KINDS, LORA_RANK, CaseInputs
from stillhouse.tools.benchmarks.suite.scripts import commands, loop
from stillhouse.tools.benchmarks.suite.scripts.batches import read_samples
from stillhouse.tools.benchmarks.suite.scripts.loop import LEARNING_RATE, BareLoop
from stillhouse.tools.benchmarks.suite.timing import OURS, Case, Job, Outcomes, time_jobs
from stillhouse.tools.benchmarks.turns import Pause, Workers

Settings = dict[str, Any]  # by dotted config key
GROUP_SIZE = 4  # of GRPO
SERVED_TOP_K = 20
SYSTEM_PROMPT = "Answer as a careful tutor would."
EMA_DECAY = 0.9
SAMPLING_NOISE = {"cpu": 0.1, "cuda": 0.1}  # each side draws its own answers


def _steps(inputs: CaseInputs) -> int:
    return 1 + inputs.repeats  # the first warms up


def _rows(inputs: CaseInputs, answer_columns: tuple[str, ...] = ("completion",)) -> str:
    return inputs.rows(_steps(inputs) * inputs.size.batch_size, answer_columns)


def _config(inputs: CaseInputs, settings: Settings) -> Config:
    usual = {
        "run.dir": str(inputs.new_path()),
        "run.device": inputs.device.type,
        "model.path": settings.get("model.path") or inputs.student(),
        "model.max_seq_len": inputs.size.length,
        "data.train": _rows(inputs),
        "data.shuffle": False,
        "data.store_dir": str(inputs.folder / "tokens"),
        "optim.lr": LEARNING_RATE,
        "optim.schedule": "constant",
        "train.steps": _steps(inputs),
        "train.batch_size": inputs.size.batch_size,
    }
    return make_config(usual | settings)


def _train(config: Config, metric: str, pause: Pause) -> list[float]:
    values = []

    def after_step(event: str, metrics: dict[str, Any]) -> None:
        if event == "step":
            values.append(metrics[metric])
            pause()

    callbacks: list[Any] = [after_step]
    pause()
    train(replace(config, train=replace(config.train, callbacks=callbacks)))
    return values


def _ours(inputs: CaseInputs, settings: Settings, metric: str = "loss") -> dict[str, Job]:
    return {OURS: partial(_train, _config(inputs, settings), metric)}


def _loops(inputs: CaseInputs, name: str = "transformers loop", model: str = "", **options: Any) -> dict[str, Job]:
    """Returns the bare loop under each batching. `options` are fields of `BareLoop`."""
    size = inputs.size
    make_loop = partial(
        BareLoop, model or inputs.student(), _rows(inputs), inputs.device.type, size.batch_size, **options
    )
    batchings = {"single": 1, "padded": size.peer_tokens}
    return {f"{name}, {batching}": make_loop(batch_tokens=tokens).run for batching, tokens in batchings.items()}


def _run_trl(config: Config, batching: str, peer_tokens: int, metric: str, pause: Pause) -> list[float]:
    uses_liger = config.run.device == "cuda" and importlib.util.find_spec("liger_kernel") is not None
    result = run_peer(config, "trl", batching, uses_liger, peer_tokens, pause)
    return result.losses if metric == "loss" else result.tokens


def _trl(inputs: CaseInputs, settings: Settings, batchings: list[str], metric: str = "loss") -> dict[str, Job]:
    profiled = PROFILED_STEPS[inputs.device.type]  # a peer leaves these steps out
    config = _config(inputs, settings | {"train.steps": _steps(inputs) + profiled})
    peer_tokens = inputs.size.peer_tokens
    if config.rollout.is_on_policy:  # answers are short and alike in length, so a whole step is one batch
        peer_tokens = config.train.batch_size * config.model.max_seq_len
    return {f"TRL, {batching}": partial(_run_trl, config, batching, peer_tokens, metric) for batching in batchings}


def _layers(kind: str, inputs: CaseInputs) -> dict[str, Job]:
    model = inputs.student(kind)
    jobs = _ours(inputs, {"model.path": model})
    if kind in ("qwen3-moe", "gpt-oss"):
        grouped = _loops(inputs, "grouped_mm loop", model=model, model_options={"experts_implementation": "grouped_mm"})
        eager = _loops(inputs, "eager loop", model=model, model_options={"experts_implementation": "eager"})
        del eager["eager loop, single"]  # a loop over the experts for each sample is never the fastest
        return jobs | grouped | eager
    # The other attention paths of transformers leave out Gemma 2's soft cap, or need a GPU.
    options = {"attn_implementation": "eager"} if kind == "gemma2" else {}
    return jobs | _loops(inputs, model=model, model_options=options)


def _sft(inputs: CaseInputs) -> dict[str, Job]:
    return _ours(inputs, {}) | _loops(inputs) | _trl(inputs, {}, ["padded"])


def _with_our_adapter(config: Config) -> Any:
    """Returns PEFT's model, with the random adapter that Stillhouse starts from."""
    inputs = benchmark_stage(config).inputs
    return load_peer(inputs.student, inputs.device, inputs.dtype)


def _lora(inputs: CaseInputs) -> dict[str, Job]:
    settings = {"model.lora.rank": LORA_RANK}
    loops = _loops(inputs, "PEFT loop", make_model=partial(_with_our_adapter, _config(inputs, settings)))
    return _ours(inputs, settings) | loops | _trl(inputs, settings, ["padded"])


def _dpo(inputs: CaseInputs) -> dict[str, Job]:
    settings = {
        "loss.dpo_weight": 1.0,
        "data.train": _rows(inputs, ("chosen", "rejected")),
        "train.batch_size": inputs.size.batch_size // 2,
    }
    return _ours(inputs, settings) | _trl(inputs, settings, ["single", "padded"])


def _rollouts(inputs: CaseInputs) -> Settings:
    return {
        "rollout.mode": "colocated",
        "rollout.max_new_tokens": inputs.size.new_tokens,
        "model.max_seq_len": inputs.size.length + inputs.size.new_tokens,
    }


def _grpo(inputs: CaseInputs) -> dict[str, Job]:
    settings = _rollouts(inputs) | {
        "rollout.samples_per_prompt": GROUP_SIZE,
        "rollout.rewards": [f"{hooks.__name__}:share_of_even_ids"],
    }
    return _ours(inputs, settings, "target_tokens") | _trl(inputs, settings, ["single", "padded"], "target_tokens")


def _on_policy(inputs: CaseInputs) -> dict[str, Job]:
    settings = _rollouts(inputs) | {"teacher.path": inputs.teacher(), "loss.divergence": "reverse_kl"}
    return _ours(inputs, settings) | _trl(inputs, settings, ["single", "padded"])


def _exact_teacher(inputs: CaseInputs) -> dict[str, Job]:
    settings = {"teacher.path": inputs.teacher(), "teacher.top_k": 0}
    loops = _loops(inputs, loss=partial(loop.FullVocabKL, inputs.teacher()))
    return _ours(inputs, settings) | loops | _trl(inputs, settings, ["padded"])


def _top_k_teacher(engine: str, inputs: CaseInputs) -> dict[str, Job]:
    settings = {"teacher.path": inputs.teacher(), "teacher.engine": engine}
    return _ours(inputs, settings) | _loops(inputs, loss=partial(loop.TopKKL, inputs.teacher()))


def _cached_teacher(inputs: CaseInputs) -> dict[str, Job]:
    """Fills both sides' caches without `min_prob`, which would drop most of a flat, random teacher's top k."""
    settings = {"teacher.path": inputs.teacher(), "teacher.cache": str(inputs.new_path()), "teacher.min_prob": 0.0}
    fill_cache(_config(inputs, settings))
    scores = str(inputs.new_path())
    commands.cache(inputs.teacher(), _rows(inputs), inputs.device.type, inputs.size.peer_tokens, scores)
    return _ours(inputs, settings) | _loops(inputs, loss=partial(loop.CachedKL, scores))


def _aligned_teacher(inputs: CaseInputs) -> dict[str, Job]:
    teacher = inputs.teacher(has_own_tokenizer=True)
    ours = _ours(inputs, {"teacher.path": teacher, "teacher.align": "bytes"}, "target_tokens")
    return ours | _loops(inputs, loss=partial(loop.AlignedKL, teacher), metric="target_tokens")


def _own_teacher(inputs: CaseInputs) -> dict[str, Job]:
    settings = {"teacher.path": "self", "teacher.ema": EMA_DECAY, "teacher.system": SYSTEM_PROMPT}
    return _ours(inputs, settings) | _loops(inputs, loss=partial(loop.AverageKL, EMA_DECAY, SYSTEM_PROMPT))


def _time_served_teacher(inputs: CaseInputs, workers: Workers) -> Outcomes:
    teacher = inputs.teacher()
    with running(CannedServer(teacher, inputs.tokenizer, len(inputs.tokenizer))) as server:
        for sample in read_samples(_rows(inputs), inputs.tokenizer):
            server.scores(tuple(sample.ids), SERVED_TOP_K)
        ours = _ours(inputs, {"teacher.path": teacher, "teacher.url": server.url, "teacher.top_k": SERVED_TOP_K})
        loops = _loops(inputs, loss=partial(loop.ServedKL, server.url, teacher, SERVED_TOP_K))
        return time_jobs(ours | loops, inputs, workers)


def _case(jobs: Callable[[CaseInputs], dict[str, Job]], compared: str = "losses", **options: Any) -> Case:
    return Case(lambda inputs, workers: time_jobs(jobs(inputs), inputs, workers), compared, **options)


LAYER_CASES = {kind: _case(partial(_layers, kind)) for kind in LAYER_KINDS}
OBJECTIVE_CASES = {
    "sft": _case(_sft),
    "lora": _case(_lora, needs=("peft",)),
    "dpo": _case(_dpo, needs=("trl",)),
    "grpo": _case(_grpo, "sampled tokens", tolerance=SAMPLING_NOISE, needs=("trl",)),
    "on-policy": _case(_on_policy, tolerance=SAMPLING_NOISE, needs=("trl",)),
}
TEACHER_CASES = {
    "exact-teacher": _case(_exact_teacher),
    "top-k-teacher": _case(partial(_top_k_teacher, "native")),
    "cached-teacher": _case(_cached_teacher, tolerance={"cpu": 1e-2, "cuda": 3e-2}),  # the cache rounds its scores
    "transformers-teacher": _case(partial(_top_k_teacher, "transformers")),
    "served-teacher": Case(_time_served_teacher, "losses"),
    "another-tokenizer": _case(_aligned_teacher, "target tokens"),
    "self-teacher": _case(_own_teacher),
}
