"""A seed gives a model's whole life on the fake GPU: cache, train, resume, export, evaluate, generate, chat and prune.

It starts from the run of `draws.py`, and adds what that leaves out because no other implementation could follow it.
"""

import io
import random
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib import import_module

from stillhouse.core.api import evaluate_run
from stillhouse.core.checkpoint.index import saved_steps
from stillhouse.core.commands.actor import run_actor
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.utils import host_memory
from tests.support import draws
from tests.support.commands import command
from tests.support.draws import chance
from tests.support.fake_gpu.runtime import fake_gpu
from tests.support.loopback import Loopback
from tests.support.multi_step import drawn_config, drawn_settings, train_leg
from tests.support.ranks import end_ranks, run_ranks, start_ranks
from tests.support.runs import metric_rows
from tests.support.tiny import make_tokenizer

STEPS = 3
COMMANDS = ("eval", "generate", "chat", "prune")
PROMPTS = [{"prompt": "abc"[:length] * 2, "completion": "de"} for length in (1, 2, 3, 3, 1, 2)]


@dataclass(frozen=True)
class Job:
    run: draws.Draw
    sampler: str | None  # who makes the rollouts: "learner", "actor" or "server"
    commands: list[str]  # that take the trained model
    is_host_full: bool  # checkpoints are then written straight from the device

    @property
    def is_quantized(self):
        return any(key.endswith(".quantize") for key in self.run.settings)


def _more_settings(rng, run):
    settings = {"run.device": "cuda", "run.precision": rng.choice(["fp32", "bf16", "bf16", "fp16"])}
    settings |= {"train.steps": STEPS, "train.eval_first": run.has_val and chance(rng, 0.3)}
    if chance(rng, 0.25):
        settings |= {f"model.dropout.{site}": 0.1 for site in ("embedding", "attention", "residual")}
    if run.lora is None and not run.has_images and run.teacher_kind not in ("self", "average") and chance(rng, 0.2):
        settings |= {"model.lora.rank": 2, "model.lora.dropout": 0.1}
    elif run.lora is None and run.objective == "cross-entropy" and not run.teacher and chance(rng, 0.3):
        settings["model.init"] = "pretrained" if draws.cases()[run.family].outer else "random"
    if run.teacher_kind == "native" and chance(rng, 0.4):
        settings["loss.hidden_weight"] = 0.5
    has_text = run.objective == "dpo" or run.has_rollouts
    can_align = run.teacher_kind in ("native", "transformers", "served") and not (run.has_images or has_text)
    if can_align and "loss.hidden_weight" not in settings and chance(rng, 0.3):
        settings |= {"teacher.align": "bytes", "teacher.top_k": 8, "loss.temperature": 1.0}
    if run.family in ("deepseek_v3", "glm4_moe") and run.lora is None and "model.lora.rank" not in settings:
        settings["loss.router_bias_rate"] = 0.01
    if run.has_rollouts:
        settings |= {"rollout.top_k": rng.choice([0, 5]), "rollout.top_p": rng.choice([1.0, 0.8])}
    if run.has_val and chance(rng, 0.3):
        settings |= {"eval.best_metric": "val_loss", "eval.export_best": True}
    return settings


def draw_job(seed):
    run = draws.draw(seed)
    rng = random.Random(f"job {seed}")
    settings = run.settings | _more_settings(rng, run)
    sampler = rng.choice(["learner", "learner", "actor", "server"]) if run.has_rollouts else None
    if sampler == "server" and (run.family in draws.WITH_EXPERTS or draws.cases()[run.family].outer or run.lora):
        sampler = "learner"
    if sampler == "actor" and (run.teacher_kind == "average" or "loss.hidden_weight" in settings):
        sampler = "learner"
    if sampler == "actor":
        settings["rollout.mode"] = "async"
    if sampler == "server":  # which cannot have a temperature beside top-k or top-p
        settings["rollout.temperature"] = 1.0
    legs = []
    for leg in run.legs:
        if chance(rng, 0.5):  # as on one GPU, with the sizes that Stillhouse chooses
            kept = {key: value for key, value in leg.settings.items() if "parallel." not in key and "batch" not in key}
            leg = replace(leg, world=1, settings=kept)
        legs.append(leg)
    stop_after = rng.choice([1, 2])
    commands = [name for name in COMMANDS if chance(rng, 0.4) and (name != "eval" or run.has_val)]
    if "eval.best_metric" not in settings and chance(rng, 0.2):
        settings |= {"train.steps": None, "stages": [{"name": "a", "steps": 1}, {"name": "b", "steps": STEPS - 1}]}
    run = replace(run, settings=settings, legs=tuple(legs), stop_after=stop_after)
    return Job(run, sampler, commands, is_host_full=chance(rng, 0.3))


def _on_fake_gpu(job, fault, function, *arguments):
    if job.is_quantized:
        import_module("bitsandbytes")  # which would look for CUDA's libraries if it saw a GPU
    if job.is_host_full:
        host_memory.free_host_memory = lambda: 0
    with fake_gpu():
        if fault is not None:
            fault()
        function(*arguments)


def _run_commands(job, run, prompts):
    final = run / "final"
    precision = f"run.precision={job.run.settings['run.precision']}"
    short = "model.max_seq_len=40"
    if "eval" in job.commands:
        evaluate_run(run, ["parallel.tp=1", "parallel.pp=1", "parallel.cp=1", "parallel.ep=1"], checkpoint="last")
    if "generate" in job.commands:
        files = ["--prompts", prompts, "--output", run / "answers.jsonl"]
        command("generate", final, *files, "--max-new-tokens=4", "--samples=2", "--temperature=0.7", precision, short)
    if "chat" in job.commands:
        sys.stdin = io.StringIO("a\nb\n")
        command("chat", final, "--max-new-tokens=3", precision, "model.max_seq_len=64")
    if "prune" in job.commands:
        size = "--expert-width=5" if job.run.family in draws.WITH_EXPERTS else "--mlp-width=20"
        command("prune", final, run / "pruned", "--data", prompts, "--samples=4", size, precision)


def run_job(job, bench, fault=None):
    """`fault` is called in each process, to see that a job can fail."""

    def on_ranks(world, function, *arguments):
        run_ranks(world, _on_fake_gpu, job, fault, function, *arguments)

    drawn, run = job.run, bench.folder / "run"
    with ExitStack() as stack:
        settings = stack.enter_context(drawn_settings(drawn, bench, lambda config: on_ranks(1, fill_cache, config)))
        settings["run.dir"] = run
        if job.sampler == "server":
            server = stack.enter_context(Loopback(settings["model.path"]))
            server.tokenizer = make_tokenizer()
            settings["rollout.url"] = server.url
        if job.sampler == "actor":
            config = drawn_config(drawn, bench, settings)
            stack.callback(end_ranks, start_ranks(1, bench.folder, _on_fake_gpu, job, fault, run_actor, config))
        for leg, steps in zip(drawn.legs, (drawn.stop_after, None), strict=True):
            on_ranks(leg.world, train_leg, drawn_config(drawn, bench, settings | leg.settings), leg, steps)
        assert saved_steps(run / "checkpoints")[-1] == len(metric_rows(run)) == STEPS
        if job.commands:
            on_ranks(1, _run_commands, job, run, bench.file(PROMPTS))
