"""The bytes that the planner expects a rank to send, against those that a real step sends."""

from collections import Counter
from statistics import fmean

import pytest
import torch

from stillhouse.core.api import load_config
from stillhouse.core.build.models import join_mesh
from stillhouse.core.commands.plan import estimator_of
from stillhouse.core.planning.job_time import JobTimer
from stillhouse.core.planning.layout import Layout
from stillhouse.core.planning.step_time import Cluster
from stillhouse.core.run.stages import plan_stages
from stillhouse.core.utils.gpu_specs import DEVICES
from stillhouse.tools.benchmarks.jobs import start_stage
from tests.support.ranks import run_ranks
from tests.support.traffic import record_traffic

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "head_dim": 16, "vocab_size": 100}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LENGTH = 32
TEACHER = {"teacher.top_k": 2, "teacher.parallel.zero": 3}
CASES = [
    ("llama", {"tp": 2, "cp": 2, "zero": 3}, {"model.recompute": ["layer"]} | TEACHER),
    ("llama", {"tp": 2, "pp": 2, "virtual_stages": 2}, {"model.recompute": ["norm", "mlp"]}),
    ("mixtral", {"ep": 4}, {}),
]


def _bytes_sent(event, rank):
    """By the ring algorithm, where there is a choice."""
    if event.dtype is None or event.kind == "recv" or event.group.name == "host":
        return 0
    ranks = event.group.ranks
    if event.kind == "all_to_all":
        elements = sum(event.sent) - event.sent[ranks.index(rank)]
    elif event.kind == "send":
        elements = event.numel
    else:
        elements = event.numel * (len(ranks) - 1) / len(ranks) * (2 if event.kind == "all_reduce" else 1)
    return elements * getattr(torch, event.dtype.removeprefix("torch.")).itemsize


def _sent_in_a_step(paths):
    """For each config, this rank's bytes by group."""
    results = []
    for path in paths:
        (stage,) = plan_stages(load_config(path))
        with join_mesh(stage.inputs) as mesh:
            started = start_stage(stage, mesh)
            with record_traffic() as events:
                started.step()
                started.engine.optimizer.buffers.wait()
        sent = Counter()
        for event in events:
            if size := _bytes_sent(event, mesh.rank):
                sent[event.group.name] += size
        results.append(sent)
    return results


def _config(bench, family, parallel, more):
    rows = [{"input_ids": [(7 * n + i * i) % 100 for i in range(LENGTH)]} for n in range(4)]
    model = bench.zoo(family, **SHAPE)
    settings = {"model.path": model, "model.max_seq_len": LENGTH, "data.train": bench.file(rows)}
    settings |= {"train.batch_size": 4, "train.micro_batch_tokens": 2 * LENGTH, "parallel": parallel}
    if "teacher.top_k" in more:
        settings["teacher.path"] = model
    return bench.config(settings | more)


def test_the_bytes_sent_are_those_of_a_real_step(bench):
    paths = [_config(bench, *case) for case in CASES]
    by_rank = run_ranks(4, _sent_in_a_step, paths)
    for path, *sent in zip(paths, *by_rank, strict=True):
        config = load_config(path)
        layout = Layout.of(config, 4)
        expected = (
            JobTimer(estimator_of(config), Cluster(DEVICES["h100"], 4, 8)).step_time(layout, 2**40).total.bytes_sent
        )
        # A real router is not even, so under ep the busiest rank sends more than the planner expects.
        sent_bytes = fmean(map(Counter.total, sent)) if layout.student.ep > 1 else max(map(Counter.total, sent))
        assert expected == pytest.approx(sent_bytes, rel=0.03), (layout, sent)
