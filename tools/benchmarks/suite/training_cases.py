"""The cases that time a training step: each kind of layer, each objective and each kind of teacher."""

from dataclasses import replace
from functools import partial
from typing import Any

from stillhouse.core.api import train
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.tools.benchmarks.harness import OURS, Timings
from stillhouse.tools.benchmarks.jobs import Settings, benchmark_stage
from stillhouse.tools.benchmarks.models import load_peer
from stillhouse.tools.benchmarks.peers import run_peer
from stillhouse.tools.benchmarks.processes import Pause
from stillhouse.tools.benchmarks.served import CannedServer
from stillhouse.tools.benchmarks.suite import hooks
from stillhouse.tools.benchmarks.suite.inputs import EXPERT_KINDS, LAYER_KINDS, LORA_RANK, CaseInputs
from stillhouse.tools.benchmarks.suite.scripts import batches, commands, loop
from stillhouse.tools.benchmarks.suite.timing import Job, SuiteCase, time_jobs

GROUP_SIZE = 4  # of GRPO
SERVED_TOP_K = 20
SAMPLING_NOISE = {"cpu": 0.1, "cuda": 0.1}  # each side draws its own answers


def _rows(inputs: CaseInputs, answer_columns: tuple[str, ...] = ("completion",)) -> str:
    return inputs.rows((1 + inputs.repeats) * inputs.size.batch_size, answer_columns)


def case_config(inputs: CaseInputs, settings: Settings) -> Config:
    usual = {
        "run.dir": str(inputs.new_path()),
        "run.device": inputs.device.type,
        "model.path": settings.get("model.path") or inputs.student(),
        "model.max_seq_len": inputs.size.length,
        "data.train": _rows(inputs),
        "data.shuffle": False,
        "data.store_dir": str(inputs.folder / "tokens"),
        "optim.lr": loop.LEARNING_RATE,
        "optim.schedule": "constant",
        "train.steps": 1 + inputs.repeats,  # the first warms up
        "train.batch_size": inputs.size.batch_size,
    }
    return make_config(usual | settings)


def run_ours(config: Config, metric: str, pause: Pause) -> list[float]:
    values = []

    def after_step(event: str, metrics: dict[str, Any]) -> None:
        if event == "step":
            values.append(metrics[metric])
            pause()

    callbacks: list[Any] = [after_step]
    pause()
    train(replace(config, train=replace(config.train, callbacks=callbacks)))
    return values


def run_trl(config: Config, batching: str, peer_tokens: int, metric: str, pause: Pause) -> list[float]:
    if config.rollout.is_on_policy:  # answers are short and alike in length, so a whole step is one batch
        peer_tokens = config.train.batch_size * config.model.max_seq_len
    result = run_peer(config, "trl", batching, peer_tokens, pause)
    return result.losses if metric == "loss" else result.tokens


def _run_loop(kind: type[loop.BareLoop], keywords: dict[str, Any], pause: Pause) -> list[float]:
    return kind(**keywords).run(pause)


def _loops(
    inputs: CaseInputs, kind: type[loop.BareLoop] = loop.BareLoop, name: str = "transformers loop", **keywords: Any
) -> dict[str, Job]:
    """Returns a bare loop under each batching."""
    keywords |= {"data": _rows(inputs), "device": inputs.device.type, "batch_size": inputs.size.batch_size}
    keywords["model"] = keywords.get("model") or inputs.student()
    return {
        f"{name}, {batching}": partial(_run_loop, kind, keywords | {"batch_tokens": tokens})
        for batching, tokens in (("single", 1), ("padded", inputs.size.peer_tokens))
    }


def _time(
    inputs: CaseInputs, settings: Settings, loops: dict[str, Job], trl: tuple[str, ...] = (), metric: str = "loss"
) -> Timings:
    """Times our run of the settings beside the bare loops, and beside TRL's run of them under the batchings `trl`."""
    config = case_config(inputs, settings)
    jobs: dict[str, Job] = {OURS: partial(run_ours, config, metric), **loops}
    for batching in trl:
        jobs[f"TRL, {batching}"] = partial(run_trl, config, batching, inputs.size.peer_tokens, metric)
    return time_jobs(inputs, jobs)


def _layers(kind: str, inputs: CaseInputs) -> Timings:
    model = inputs.student(kind)
    if kind in EXPERT_KINDS:
        loops = _loops(inputs, name="grouped_mm loop", model=model, experts_implementation="grouped_mm")
        loops |= _loops(inputs, name="eager loop", model=model, experts_implementation="eager")
        del loops["eager loop, single"]  # a loop over the experts for each sample is never the fastest
    elif kind == "gemma2":  # the other attention paths of transformers leave out its soft cap, or need a GPU
        loops = _loops(inputs, model=model, attn_implementation="eager")
    else:
        loops = _loops(inputs, model=model)
    return _time(inputs, {"model.path": model}, loops)


def _sft(inputs: CaseInputs) -> Timings:
    return _time(inputs, {}, _loops(inputs), trl=("padded",))


def _with_our_adapter(config: Config, **options: Any) -> Any:
    """Returns PEFT's model, with the random adapter that Stillhouse starts from."""
    inputs = benchmark_stage(config).inputs
    return load_peer(inputs.student, inputs.device, inputs.dtype, **options)


def _lora(inputs: CaseInputs) -> Timings:
    settings = {"model.lora.rank": LORA_RANK}
    loops = _loops(inputs, name="PEFT loop", make_model=partial(_with_our_adapter, case_config(inputs, settings)))
    return _time(inputs, settings, loops, trl=("padded",))


def _expert_lora(inputs: CaseInputs) -> Timings:
    settings = {"model.path": inputs.student("qwen3-moe"), "model.lora.rank": LORA_RANK}
    loops: dict[str, Job] = {}
    for experts in ("grouped_mm", "eager"):
        make_model = partial(_with_our_adapter, case_config(inputs, settings), experts_implementation=experts)
        loops |= _loops(inputs, name=f"PEFT {experts} loop", make_model=make_model)
    del loops["PEFT eager loop, single"]
    return _time(inputs, settings, loops)


def _dpo(inputs: CaseInputs) -> Timings:
    pairs = _rows(inputs, ("chosen", "rejected"))
    settings = {"loss.dpo_weight": 1.0, "data.train": pairs, "train.batch_size": inputs.size.batch_size // 2}
    return _time(inputs, settings, loops={}, trl=("single", "padded"))


def _time_rollouts(inputs: CaseInputs, settings: Settings, metric: str) -> Timings:
    settings = settings | {
        "rollout.mode": "colocated",
        "rollout.max_new_tokens": inputs.size.new_tokens,
        "model.max_seq_len": inputs.size.length + inputs.size.new_tokens,
    }
    return _time(inputs, settings, loops={}, trl=("single", "padded"), metric=metric)


def _grpo(inputs: CaseInputs) -> Timings:
    settings = {"rollout.samples_per_prompt": GROUP_SIZE, "rollout.rewards": [f"{hooks.__name__}:share_of_even_ids"]}
    return _time_rollouts(inputs, settings, "target_tokens")


def _on_policy(inputs: CaseInputs) -> Timings:
    return _time_rollouts(inputs, {"teacher.path": inputs.teacher(), "loss.divergence": "reverse_kl"}, "loss")


def _exact_teacher(inputs: CaseInputs) -> Timings:
    loops = _loops(inputs, loop.ExactLoop, teacher=inputs.teacher())
    return _time(inputs, {"teacher.path": inputs.teacher(), "teacher.top_k": 0}, loops, trl=("padded",))


def _top_k_teacher(engine: str, inputs: CaseInputs) -> Timings:
    loops = _loops(inputs, loop.TopKLoop, teacher=inputs.teacher())
    return _time(inputs, {"teacher.path": inputs.teacher(), "teacher.engine": engine}, loops)


def _cached_teacher(inputs: CaseInputs) -> Timings:
    """Fills both sides' caches without `min_prob`, which would drop most of a flat, random teacher's top k."""
    settings = {"teacher.path": inputs.teacher(), "teacher.cache": str(inputs.new_path()), "teacher.min_prob": 0.0}
    fill_cache(case_config(inputs, settings))
    scores = str(inputs.new_path())
    commands.cache(inputs.teacher(), _rows(inputs), inputs.device.type, inputs.size.peer_tokens, scores)
    return _time(inputs, settings, _loops(inputs, loop.CachedLoop, scores=scores))


def _served_teacher(inputs: CaseInputs) -> Timings:
    teacher = inputs.teacher()
    with CannedServer(teacher, inputs.tokenizer, len(inputs.tokenizer)) as server:
        for sample in batches.read_samples(_rows(inputs), inputs.tokenizer):
            server.scores(tuple(sample.ids), SERVED_TOP_K)
        loops = _loops(inputs, loop.ServedLoop, url=server.url, teacher=teacher, k=SERVED_TOP_K)
        return _time(inputs, {"teacher.path": teacher, "teacher.url": server.url, "teacher.top_k": SERVED_TOP_K}, loops)


def _aligned_teacher(inputs: CaseInputs) -> Timings:
    teacher = inputs.teacher(has_own_tokenizer=True)
    loops = _loops(inputs, loop.AlignedLoop, teacher=teacher)
    return _time(inputs, {"teacher.path": teacher, "teacher.align": "bytes"}, loops, metric="target_tokens")


def _own_teacher(inputs: CaseInputs) -> Timings:
    settings = {"teacher.path": "self", "teacher.ema": loop.EMA_DECAY, "teacher.system": loop.SYSTEM_PROMPT}
    return _time(inputs, settings, _loops(inputs, loop.AverageLoop))


LAYER_CASES = {kind: SuiteCase(partial(_layers, kind)) for kind in LAYER_KINDS}
OBJECTIVE_CASES = {
    "sft": SuiteCase(_sft),
    "lora": SuiteCase(_lora, needs="peft"),
    "expert-lora": SuiteCase(_expert_lora, needs="peft"),
    "dpo": SuiteCase(_dpo, needs="trl"),
    "grpo": SuiteCase(_grpo, "sampled tokens", SAMPLING_NOISE, needs="trl"),
    "on-policy": SuiteCase(_on_policy, tolerance=SAMPLING_NOISE, needs="trl"),
}
TEACHER_CASES = {
    "exact-teacher": SuiteCase(_exact_teacher),
    "top-k-teacher": SuiteCase(partial(_top_k_teacher, "native")),
    "cached-teacher": SuiteCase(_cached_teacher, tolerance={"cpu": 1e-2, "cuda": 3e-2}),  # the cache rounds its scores
    "transformers-teacher": SuiteCase(partial(_top_k_teacher, "transformers")),
    "served-teacher": SuiteCase(_served_teacher),
    "another-tokenizer": SuiteCase(_aligned_teacher, "target tokens"),
    "self-teacher": SuiteCase(_own_teacher),
}
