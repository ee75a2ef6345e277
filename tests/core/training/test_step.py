"""What keeps a step fast: one host sync, data made ahead, no recompiles. And how its speed is reported."""

import json
import threading
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from stillhouse.core.api import load_config
from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.model import passes
from stillhouse.core.model.flops import Flops
from stillhouse.core.training import loop
from stillhouse.kernels import backends
from stillhouse.kernels.experts import matmul_torch
from stillhouse.kernels.layer import ops
from stillhouse.tools.benchmarks.jobs import start_job
from tests.support.clocks import HUNG_SECONDS
from tests.support.graphs import multiply_without_the_host
from tests.support.heads import interpreted
from tests.support.oracle import load_reference
from tests.support.runs import ON_GPU, assert_same_weights, metric_rows
from tests.support.tiny import token_rows

aten = torch.ops.aten
JOBS = {
    "fine-tune": lambda zoo: {"model.recompute": ["mlp"], "model.dropout.residual": 0.1},
    "distil": lambda zoo: {"teacher.path": zoo("qwen3"), "teacher.top_k": 4, "model.lora.rank": 2},
    "exact": lambda zoo: {"teacher.path": zoo("qwen3"), "teacher.top_k": 0, "loss.ce_weight": 0.1},
    "experts": lambda zoo: {"model.path": zoo("mixtral"), "loss.router_balance_weight": 0.1},
}


class Syncs(TorchDispatchMode):
    """Operations that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        waits = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.bincount, aten._unique2, aten.equal)
        masked = function.overloadpacket in (aten.index, aten.index_put_) and any(
            i.dtype == torch.bool for i in arguments[1] if i is not None
        )
        if function.overloadpacket in waits or masked:
            self.seen.append(str(function))
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("job", JOBS)
def test_one_host_sync_per_step(bench, monkeypatch, job):
    started, syncs = start_job(load_config(bench.config(JOBS[job](bench.zoo) | {"train.steps": 3}))), Syncs()
    # This twin loops over the experts on the host. A GPU runs its Triton kernel, and `bench counts` holds that.
    monkeypatch.setattr(matmul_torch, "multiply", multiply_without_the_host)
    monkeypatch.setattr(matmul_torch, "add_grads", lambda *arguments: None)
    for name in ("tolist", "numpy", "cpu"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, name=name, f=original: (syncs.seen.append(name), f(x))[1])
    with syncs:
        started.step()
    assert syncs.seen == ["tolist"]


@pytest.mark.cuda
@pytest.mark.parametrize("job", ["fine-tune", "distil", "exact"])
def test_one_host_sync_per_step_on_the_gpu(bench, job):
    started = start_job(load_config(bench.config(JOBS[job](bench.zoo) | {"train.steps": 3, "run.device": "cuda"})))
    started.step()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            started.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def test_the_next_steps_data_is_made_while_this_one_runs(bench, monkeypatch):
    build, run, made = MicroBatcher._build, passes.forward_backward, threading.Semaphore(0)
    waits = iter([2, 1, 0])
    monkeypatch.setattr(MicroBatcher, "_build", lambda *arguments: (build(*arguments), made.release())[0])

    def once_the_next_is_made(*arguments):
        assert all(made.acquire(timeout=HUNG_SECONDS) for _ in range(next(waits)))
        run(*arguments)

    monkeypatch.setattr(passes, "forward_backward", once_the_next_is_made)
    bench.train({"train.steps": 3, "train.batch_size": 1})
    assert not made.acquire(blocking=False), "a micro-batch was made twice"


def test_compiled_layers_give_the_same_run_and_new_lengths_compile_nothing(bench, monkeypatch):
    graphs, counts, step = [], [], loop.train_step
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: (graphs.append(graph), graph)[1])
    )
    monkeypatch.setattr(ops, "_compiled", ops._compiled.__wrapped__)
    settings = {
        "model.path": bench.zoo("qwen3"),
        "data.train": bench.file(token_rows(12)),
        "train.batch_size": 2,
        "optim.name": "sgd",
        "optim.lr": 0.1,
    }
    expected = bench.train(settings)
    monkeypatch.setattr(loop, "train_step", lambda *arguments: (step(*arguments), counts.append(len(graphs)))[0])
    run = bench.train(settings | {"train.compile": True})
    assert counts[0] == counts[-1] >= 6 and len({row["tokens"] for row in metric_rows(run)}) > 3
    assert_same_weights(run / "final", expected / "final", atol=1e-5)


ON_POLICY = {"rollout": {"mode": "colocated", "max_new_tokens": 3}}
SMALL_DELTANET = {"layer_types": ["linear_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}


@interpreted
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("family", "shape", "more"),
    [
        ("qwen3", {}, {"teacher.top_k": 8}),
        ("qwen3_moe", {"mlp_only_layers": []}, {"teacher.top_k": 8}),
        ("qwen3_moe", {"mlp_only_layers": []}, ON_POLICY),
        ("qwen3_5_text", SMALL_DELTANET, ON_POLICY),
    ],
)
def test_a_whole_step_through_the_triton_kernels(bench, monkeypatch, family, shape, more):
    """The twins are held to transformers elsewhere. AdamW with so large an eps passes each gradient's size on."""
    student = bench.zoo(family, num_hidden_layers=1, **shape)
    settings = {"model.path": student, "teacher.path": bench.zoo(num_hidden_layers=1)}
    settings |= {"data.train": bench.file(token_rows(2, longest=6)), "optim.lr": 1.0, "optim.eps": 1.0} | more
    expected = bench.train(settings)
    monkeypatch.setattr(backends, "auto_backend", lambda device: "triton")
    run = bench.train(settings | {"model.attention": "triton", "teacher.attention": "triton"})
    assert_same_weights(run / "final", expected / "final", atol=2e-6)
    assert metric_rows(run)[0]["grad_norm"] == pytest.approx(metric_rows(expected)[0]["grad_norm"], rel=1e-5)


@pytest.mark.cuda
def test_compiled_layers_on_the_gpu(bench):
    bench.check_parity(ON_GPU | {"model.path": bench.zoo("qwen3"), "train.compile": True}, tolerance=1e-3)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_flop_formula_counts_transformers_matmuls(zoo, family):
    model, spec, tokens = load_reference(zoo(family)), open_model(str(zoo(family)), None, "").spec, 20
    from stillhouse.core.model.transformer import weight_shapes

    with FlopCounterMode(display=False) as counter:
        model(torch.arange(tokens)[None]).logits.sum().backward()
    matmuls = sum(count for op, count in counter.get_flop_counts()["Global"].items() if op is aten.mm)
    causal_half = (
        3 * 4 * sum(layer.heads * layer.head_dim for layer in spec.attention_specs) * tokens * (tokens + 1) / 2
    )
    assert Flops.of(spec, weight_shapes(spec)).count(np.array([tokens]), tokens) == matmuls + causal_half


def test_a_trace_of_a_step_after_the_last_is_named(bench, caplog):
    bench.train({"train.steps": 2, "run.profile_steps": [10]})
    assert "[10] will not be traced, since the run ends at step 2" in caplog.text


def test_mfu_the_time_split_and_a_trace(bench):
    run = bench.train(
        {"train.steps": 3, "run.peak_tflops": 0.001, "run.profile_steps": [2], "teacher.path": bench.zoo()}
    )
    rows = metric_rows(run)
    work = [row["mfu"] * row["step_seconds"] * 1e9 for row in rows]
    assert work == pytest.approx([work[0]] * 3) and 7 * 17_000 < work[0] / rows[0]["computed_tokens"] < 9 * 19_300
    parts = sum(rows[2][f"{name}_seconds"] for name in ("data", "teacher", "forward_backward", "optimizer"))
    assert 0 < parts <= rows[2]["step_seconds"] and "saving_seconds" in rows[2]
    (trace,) = (run / "profile").iterdir()
    assert trace.name == "step-2-rank-0.json" and any(
        e["name"] == "aten::mm" for e in json.loads(trace.read_text())["traceEvents"]
    )


def test_running_out_of_memory_names_what_would_help(bench, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of")

    monkeypatch.setattr(passes, "forward_backward", fail)
    message = bench.refused({"model.recompute": ["layer"], "teacher.path": bench.zoo()})
    assert (
        "2.00 GiB" in message
        and "micro_batch_tokens=15" in message
        and "teacher.cache" in message
        and "recompute" not in message
    )


def test_a_trace_waits_for_the_weights_that_are_in_flight(bench):
    run = bench.train({"train.steps": 2, "run.profile_steps": [1]}, 2)
    events = json.loads((run / "profile/step-1-rank-1.json").read_text())["traceEvents"]
    names = [event["name"] for event in events]
    assert names.count("gloo:all_gather") == sum("allgather" in name for name in names) > 0
