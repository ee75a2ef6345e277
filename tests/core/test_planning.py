"""The planner's memory against what runs really hold."""

import shlex
import weakref

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stillhouse.core.api import load_config
from stillhouse.core.config.loading import make_config
from stillhouse.core.model.passes import forward_backward
from stillhouse.core.planning.layouts import Layout
from stillhouse.core.planning.plan import estimators, plan
from stillhouse.core.training.job import build_job, join_mesh
from stillhouse.core.training.loop import train_step
from stillhouse.core.training.objective import Counts
from stillhouse.core.training.optimizer import MappedOptimizer
from stillhouse.core.training.run import load_state
from stillhouse.core.training.sources import Source
from stillhouse.core.training.stages import plan_stages
from stillhouse.kernels.head import passes_torch
from stillhouse.parallel import mesh as meshes
from stillhouse.tools.benchmarks.measure import peak_bytes
from tests.support.commands import command
from tests.support.ranks import run_ranks
from tests.support.runs import refusal

SMALL = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 8, "head_dim": 16, "vocab_size": 500}
SMALL |= {"num_key_value_heads": 2}
LARGE = {"model.path": "llama-3-8b", "teacher.path": "llama-3-70b", "model.init": "random", "teacher.init": "random"}


def _peak_of_a_real_step(path):
    (stage,) = plan_stages(load_config(path))

    def work():
        job = build_job(stage.inputs, mesh, stage.inputs.teacher_weights(), stage.rates)
        state = load_state(job, stage, stage.inputs.student.weights())
        train_step(job, state, Source(job, stage), lambda: False)
        state.optimizer.buffers.wait()  # a transfer that ends after the profiler has can crash it

    with join_mesh(stage.inputs) as mesh:
        return peak_bytes(work, mesh.device)


@pytest.mark.parametrize(
    ("family", "world", "layout", "more"),
    [
        ("llama", 1, Layout(), {}),
        ("qwen3", 1, Layout(recompute=("layer",)), {"teacher.top_k": 0}),
        ("llama", 1, Layout(recompute=("norm", "mlp")), {"model.lora.rank": 4}),
        ("qwen3", 8, Layout(2, 2, recompute=("norm", "mlp_act"), teacher_tp=2), {"teacher.top_k": 16}),
        ("mixtral", 2, Layout(ep=2), {}),
    ],
)
def test_within_a_tenth_of_a_real_runs_peak(bench, family, world, layout, more):
    rows = [{"input_ids": [(7 * n + i * i) % 500 for i in range(128)]} for n in range(16)]
    settings = {"model.path": bench.zoo(family, **SMALL), "model.max_seq_len": 128, "data.train": bench.file(rows)}
    settings |= {"train.batch_size": 16, "train.micro_batch_tokens": 512, "model.recompute": layout.recompute}
    settings |= {"parallel": {"tp": layout.tp, "pp": layout.pp, "ep": layout.ep}, "run.peak_tflops": 1} | more
    path = bench.config(settings | ({"teacher.path": bench.zoo("mistral", **SMALL)} if "teacher.top_k" in more else {}))
    (estimator,) = estimators(load_config(path), world, 8)
    assert estimator.estimate(layout).total == pytest.approx(max(run_ranks(world, _peak_of_a_real_step, path)), rel=0.1)


class Tracker(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak, self.known = 0, 0, set()

    def _free(self, key, size):
        self.live -= size
        self.known.discard(key)

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in self.known:
                self.known.add(id(storage))
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
                self.live += storage.nbytes()
        self.peak = max(self.peak, self.live)
        return result


class NoWeights(dict):
    """Has every tensor, and reads nothing into it."""

    def __contains__(self, name):
        return True

    def __missing__(self, name):
        return self

    def read_into(self, target, offset):
        return target


def _peak_of_a_dry_run(config, rank):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=512, store=FakeStore())
    meshes.dist.new_group = lambda ranks, new=dist.new_group, **options: new(ranks, backend="fake")
    passes_torch.BLOCK_ELEMENTS["cpu"] = 2**22
    (stage,) = plan_stages(config)
    dataset, samples, joined = stage.inputs.datasets["train"], stage.order.samples(1), join_mesh(stage.inputs)
    mesh = joined.__enter__()
    with FakeTensorMode(allow_non_fake_inputs=True), Tracker() as tracker:
        job = build_job(stage.inputs, mesh, NoWeights(), stage.rates)
        optimizer = MappedOptimizer(job.model, config.optim, stage.rates)
        optimizer.allocate_state()
        batches = job.planner.micro_batches(dataset, samples)
        job.teacher.score(dataset, samples, batches)
        forward_backward(
            job.model, optimizer.buffers, batches, lambda *given: job.objective.backward(*given, Counts(1), 1)
        )
    return tracker.peak


def test_within_a_tenth_of_a_dry_run_of_one_rank_in_512(bench):
    settings = LARGE | {"run.device": "cpu", "run.precision": "bf16", "run.peak_tflops": 1, "model.max_seq_len": 4096}
    settings |= {"data.train": str(bench.file([{"input_ids": [5] * 4096}] * 128)), "train.batch_size": 128}
    config = make_config(settings | {"parallel.tp": 4, "parallel.pp": 2})
    planned = sum(estimators(config, 512, 8)[0].stage_memory(Layout(4, 2, teacher_tp=4), 1).values())
    assert planned == pytest.approx(run_ranks(1, _peak_of_a_dry_run, config, 256)[0], rel=0.1) and planned > 2**34


def test_the_printed_command_is_a_layout_that_trains(bench, capsys):
    path = bench.config({"model.path": bench.zoo("mixtral"), "teacher.path": bench.zoo(), "model.max_seq_len": 20})
    command("plan", path, "--gpus", 4, "--memory", 0.0004)
    lines = capsys.readouterr().out.splitlines()
    assert "bubble" in lines[2] and lines[-1].startswith(
        f"torchrun --nproc-per-node 4 -m stillhouse.tools.train {path} "
    )
    run_ranks(4, command, "train", *shlex.split(lines[-1])[5:])


def test_when_nothing_fits_it_says_what_would():
    overrides = [f"{key}={value}" for key, value in LARGE.items()] + ["model.tokenizer=null"]
    *_, cures = refusal(plan, "quickstart", overrides, 2, 8, 80).partition("would: ")
    assert "--gpus 4" in cures.split("; ") and plan("quickstart", overrides, 4, 8, 80)[0]
    assert plan("quickstart", overrides, 2, 8, float(cures.split("; ")[0].removeprefix("--memory ")))[0]


def test_the_moe_teacher_recipe_is_what_the_planner_chooses():
    shapes = ["model.path=qwen3-1.7b", "teacher.path=qwen3-30b-a3b", "model.init=random", "teacher.init=random"]
    chosen = shlex.split(plan("moe-teacher", shapes, 8, 8, 79)[1])[6:]
    assert load_config("moe-teacher", chosen) == load_config("moe-teacher", shapes)
