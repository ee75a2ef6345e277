"""Sizes that are left at `auto`, with a GPU's free memory stood in for, and what follows when memory runs out."""

import logging

import pytest
import torch

from stillhouse.core.api import load_config
from stillhouse.core.build import sizing
from stillhouse.core.build.models import build_model, join_mesh
from stillhouse.core.commands.plan import estimator_of
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import ParallelConfig
from stillhouse.core.inference.kv_cache import KVCache
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.planning.layout import CPU_MICRO_BATCH_TOKENS, Layout
from stillhouse.core.rollout.actors import local_actors
from stillhouse.core.run.stages import plan_stages
from stillhouse.core.utils import device, host_memory
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh
from stillhouse.tools.benchmarks.jobs import start_job
from stillhouse.tools.benchmarks.measure import peak_bytes
from tests.support.foreign import write_foreign
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_weights, metric_rows, refusal
from tests.support.tiny import token_rows

GIB = 2**30
AUTO = {"train.micro_batch_tokens": "auto"}
SMALL = {"hidden_size": 96, "intermediate_size": 256, "head_dim": 16, "vocab_size": 500}
ROLLOUTS = {"rollout.mode": "colocated", "rollout.samples_per_prompt": 2, "rollout.max_new_tokens": 6}


def sizes_of(stage, mesh):
    model = build_model(stage.inputs, mesh, stage.groups)
    capacity = sizing.sampler_capacity(stage.inputs, mesh, rolls_out=stage.inputs.config.rollout.mode == "colocated")
    return sizing.choose_sizes(stage.inputs, mesh, stage.groups, model, capacity)


@pytest.fixture
def on_a_gpu(bench, monkeypatch):
    """What Qwen3-1.7B gets in bf16 on a GPU with so much free."""
    data = str(bench.file([{"input_ids": [5] * 2048, "labels": [-100] * 200 + [5] * 1848}] * 2))

    def choose(gib, ranks=1, cp=1, zero=1, **changes):
        settings = {"model.path": "qwen3-1.7b", "model.init": "random", "run.device": "cpu", "run.precision": "bf16"}
        (stage,) = plan_stages(make_config(settings | {"data.train": data, "model.max_seq_len": 8192} | changes))
        stage.inputs.config.run.device = "cuda"
        monkeypatch.setattr(sizing, "free_gpu_memory", lambda _: gib * GIB)
        stage.inputs.config.parallel = ParallelConfig(cp=cp, zero=zero)
        return sizes_of(stage, Mesh(world=Group(tuple(range(ranks)))).regrouped(1, 1, False, cp))

    return choose


def test_the_micro_batch_grows_with_the_memory_up_to_the_whole_step(on_a_gpu):
    tokens = [on_a_gpu(gib).micro_batch_tokens for gib in (24, 48, 79, 1000)]
    assert tokens[0] == 2048 and 2048 < tokens[1] < 8192 < tokens[2] < tokens[3] == 32 * 2048
    assert on_a_gpu(79, **{"model.recompute": ["layer"]}).micro_batch_tokens == 32 * 2048
    assert on_a_gpu(79, **{"train.micro_batch_tokens": 999}).micro_batch_tokens == 999


def test_a_step_of_pairs_is_sized_as_twice_as_many_samples(bench, on_a_gpu):
    pair = {"prompt_ids": [5] * 200, "chosen_ids": [6] * 1848, "rejected_ids": [7] * 1848}
    lora = {"model.lora.rank": 8}  # so that there is no second model for the reference
    dpo = lora | {"data.train": str(bench.file([pair] * 2)), "loss.dpo_weight": 1, "train.batch_size": 4}
    plain = on_a_gpu(40, **lora, **{"train.batch_size": 8}).micro_batch_tokens
    assert 4 * 2048 < plain < 8 * 2048
    assert on_a_gpu(40, **dpo).micro_batch_tokens == plain


def test_the_teacher_keeps_no_activations_and_so_gets_more(on_a_gpu):
    sizes = on_a_gpu(79, **{"teacher.path": "qwen3-8b", "teacher.init": "random"})
    assert 4096 < sizes.micro_batch_tokens < on_a_gpu(79).micro_batch_tokens < sizes.teacher_micro_batch_tokens


def test_sharded_weights_leave_room_and_cp_ranks_share_a_micro_batch(on_a_gpu):
    def tokens(gib=40, **layout):
        return on_a_gpu(gib, ranks=4, **layout).micro_batch_tokens

    assert 1.15 * tokens() < tokens(zero=3) < 1.5 * tokens()
    assert 3.5 * tokens() < tokens(cp=4) < 4.1 * tokens()
    assert (tokens(1000), tokens(1000, cp=2)) == (8 * 2048, 16 * 2048)  # a replica's whole step
    teacher = {"teacher.path": "qwen3-8b", "teacher.init": "random"}
    assert tokens(**teacher | {"teacher.parallel.zero": 3}) > 1.5 * tokens(**teacher)


def test_the_kv_cache_stays_unless_training_needs_its_room(on_a_gpu):
    rollouts = {"rollout.mode": "colocated", "loss.ce_weight": 1, "train.batch_size": 128}
    short = on_a_gpu(79, **rollouts, **{"rollout.max_new_tokens": 256})
    page = 28 * 2 * 8 * 128 * 2
    assert short.decoder.keeps_cache and short.decoder.rows == 128
    assert short.decoder.cache_bytes == pytest.approx(128 * (200 + 256) * page, rel=0.01)
    long = on_a_gpu(79, **rollouts, **{"rollout.max_new_tokens": 4000})
    assert (
        not long.decoder.keeps_cache and 60 < long.decoder.rows < 128 and 25 * GIB < long.decoder.cache_bytes < 40 * GIB
    )
    assert sizing.BUSY_TOKENS <= short.micro_batch_tokens < long.micro_batch_tokens
    given = on_a_gpu(79, **rollouts, **{"rollout.max_new_tokens": 4000, "rollout.cache_gib": 4, "rollout.max_batch": 5})
    assert given.decoder.keeps_cache and given.decoder.rows == 5 and given.decoder.cache_bytes <= 4 * GIB


def test_a_learner_counts_the_answers_that_its_actors_will_sample(on_a_gpu):
    settings = {"rollout.mode": "async", "loss.ce_weight": 1, "rollout.max_new_tokens": 3896, "train.batch_size": 2}
    assert on_a_gpu(79, **settings).micro_batch_tokens == 2 * (200 + 3896)


def test_a_learner_leaves_no_room_for_a_teacher_that_only_its_actors_run(bench, tmp_path):
    teacher = {"teacher.path": write_foreign(tmp_path / "foreign", "gptj"), "teacher.top_k": 4}

    def elements_held(mode):
        (stage,) = plan_stages(load_config(bench.config(teacher | {"rollout.mode": mode})))
        return stage.inputs.teachers[0].unplanned_elements()

    assert elements_held("colocated") > 0
    assert elements_held("async") == 0


def test_a_gpu_that_an_actor_shares_is_not_filled(bench, on_a_gpu, monkeypatch):
    alone = on_a_gpu(79).micro_batch_tokens
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    config = load_config(bench.config({"rollout.mode": "async", "rollout.actors": 3, "loss.ce_weight": 1}))
    assert local_actors.device_sharers(config, torch.device("cuda:0")) == 2  # the actors take GPUs 1, 0 and 1
    monkeypatch.setenv(local_actors.SHARERS_VARIABLE, "2")
    assert on_a_gpu(79).micro_batch_tokens < alone / 2


def test_offloading_fits_the_host_too(on_a_gpu, monkeypatch, caplog):
    def tokens(host_gib, **changes):
        monkeypatch.setattr(host_memory, "free_host_memory", lambda: host_gib * GIB)
        return on_a_gpu(79, **{"model.activation_offloading": True} | changes).micro_batch_tokens

    assert tokens(1000) == 32 * 2048
    # Each of 28 layers keeps 4 copies of the stream and 3 of the MLP's features, in bf16, and then attention's tensors.
    least_per_token = 28 * 2 * (4 * 2048 + 3 * 6144)
    assert 16 * GIB < tokens(64) * least_per_token < 32 * GIB
    assert tokens(64, **{"model.recompute": ["layer"]}) == 32 * 2048
    actors = {"rollout.mode": "async", "loss.ce_weight": 1, "rollout.actors": 3}
    assert tokens(4 * 64, **actors) == tokens(64)
    assert "may be killed" not in caplog.text
    assert tokens(64, **{"train.micro_batch_tokens": 65536}) == 65536 and "may be killed" in caplog.text


@pytest.mark.parametrize("recompute", [[], ["layer"]])
def test_packs_of_many_lengths_pin_what_the_planner_counts_for_the_longest(bench, monkeypatch, recompute):
    monkeypatch.setattr(device, "PINNED_BLOCK_BYTES", 2**14)
    rows = [{"input_ids": [5] * length} for length in (30, 150, 70, 200, 130, 90, 110, 190)]
    settings = {"model.path": bench.zoo(**SMALL), "data.train": bench.file(rows), "train.batch_size": 4}
    settings |= {"model.max_seq_len": 200, "model.activation_offloading": True, "model.recompute": recompute}
    config = load_config(bench.config(settings))
    job = start_job(config)
    job.step()
    job.step()
    pinned = len(job.engine.model.offload_stream._spare) * device.PINNED_BLOCK_BYTES
    assert pinned == pytest.approx(estimator_of(config).most_pinned_bytes(Layout.of(config, 1)), rel=0.1)


def long_rows(bench):
    rows = [{"input_ids": [(7 * n + i * i) % 500 for i in range(128)]} for n in range(64)]
    return AUTO | {"model.path": bench.zoo(**SMALL), "data.train": bench.file(rows), "train.batch_size": 64}


@pytest.mark.parametrize("with_teacher", [False, True])
def test_a_real_step_fills_most_of_the_memory_and_fits(bench, monkeypatch, with_teacher):
    free = 80 * 2**20
    monkeypatch.setattr(sizing, "free_gpu_memory", lambda _: free)
    config = load_config(
        bench.config(long_rows(bench) | {"teacher.path": bench.zoo(seed=1, **SMALL) if with_teacher else None})
    )
    assert 0.55 * free < peak_bytes(lambda: start_job(config).step(), torch.device("cpu")) < 0.85 * free


def _sizes_with_unequal_memory(path, free):
    (stage,) = plan_stages(load_config(path))
    with join_mesh(stage.inputs) as mesh:
        sizing.free_gpu_memory = lambda _: free[mesh.rank]
        return sizes_of(stage, mesh)


def test_all_ranks_take_the_smallest_and_a_pipeline_keeps_several_micro_batches(bench):
    path = bench.config(long_rows(bench) | ROLLOUTS | {"loss.ce_weight": 1, "train.batch_size": 512, "parallel.pp": 2})
    roomy, _ = run_ranks(2, _sizes_with_unequal_memory, path, [GIB, GIB])
    first, second = run_ranks(2, _sizes_with_unequal_memory, path, [GIB, 20 * 2**20])
    assert first == second and first.micro_batch_tokens < roomy.micro_batch_tokens <= 512 * 128 // (4 * 2)
    assert first.decoder.cache_bytes < roomy.decoder.cache_bytes


def test_the_sizes_are_logged_and_a_run_keeps_one_cache(bench, monkeypatch, caplog):
    caches, make = [], KVCache.__init__
    monkeypatch.setattr(KVCache, "__init__", lambda *given: (caches.append(1), make(*given))[1])
    settings = AUTO | ROLLOUTS | {"teacher.path": bench.zoo(seed=1), "train.batch_size": 4, "train.steps": 3}
    with caplog.at_level(logging.INFO, "stillhouse"):
        bench.train(
            settings | {"data.val": bench.file(token_rows(9, 1)), "eval.show_samples": 2, "train.eval_every": 1}
        )
    assert f"micro-batches: up to {CPU_MICRO_BATCH_TOKENS:,} tokens, and the teacher's" in caplog.text
    assert "sampler: up to 4 rows" in caplog.text and len(caches) == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.micro_batch_tokens=Auto", "train.micro_batch_tokens must be auto or a whole number, not 'Auto'"),
        ("teacher.parallel.micro_batch_tokens=2.5", "must be auto or a whole number"),
        ("rollout.max_batch=true", "must be auto or a whole number"),
        ("rollout.max_batch=0", "rollout.max_batch must be positive"),
        ("rollout.cache_gib=4GiB", "rollout.cache_gib must be auto or a number"),
        ("rollout.cache_gib=.inf", "must be positive"),
    ],
)
def test_bad_sizes(bench, override, message):
    assert message in refusal(load_config, bench.config(), [override])


def test_sizes_may_be_null_or_come_as_text(bench, monkeypatch):
    monkeypatch.setenv("ROWS", "12")
    overrides = ["train.micro_batch_tokens=null", "rollout.max_batch=${oc.env:ROWS}", "rollout.cache_gib=1e-3"]
    config = load_config(bench.config(), overrides)
    assert (config.train.micro_batch_tokens, config.rollout.max_batch, config.rollout.cache_gib) == ("auto", 12, 0.001)


def _run_out_of_memory_above(tokens, patch):
    """In backward, once the head has added its gradient. Without a backward pass, at once."""
    forward = Transformer.forward

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def limited(self, index, x, pack):
        out = forward(self, index, x, pack)
        if len(x) > tokens and pack.cache is None:
            out.register_hook(fail) if out.requires_grad else fail()
        return out

    patch.setattr(Transformer, "forward", limited)


@pytest.mark.parametrize("more", [{}, {"train.eval_first": True}, ROLLOUTS])
def test_a_step_that_runs_out_of_memory_is_halved_and_gives_the_same_result(bench, monkeypatch, caplog, more):
    settings = AUTO | more | {"train.steps": 2, "train.batch_size": 6, "optim.name": "sgd", "optim.lr": 0.1}
    settings |= {"data.val": bench.file(token_rows()), "loss.ce_weight": 1}
    settings |= {} if more else {"teacher.path": bench.zoo(seed=1)}
    expected = bench.train(settings)
    _run_out_of_memory_above(40, monkeypatch)
    run = bench.train(settings)
    assert "Out of memory. Trying again with train.micro_batch_tokens=32" in caplog.text
    assert_same_weights(run / "final", expected / "final", atol=1e-6)
    for key in ("loss", "val_loss"):
        found, wanted = ([row[key] for row in metric_rows(own, key)] for own in (run, expected))
        assert found == pytest.approx(wanted, rel=1e-5)


def _refusal_on_a_full_gpu(path):
    from tests.support.runs import train_file

    _run_out_of_memory_above(20, pytest.MonkeyPatch())
    return refusal(train_file, path)


def test_a_given_size_is_never_changed_and_nor_is_any_with_several_ranks(bench, monkeypatch):
    for message in run_ranks(2, _refusal_on_a_full_gpu, bench.config(AUTO)):
        assert "a lower train.micro_batch_tokens than the one logged" in message
    _run_out_of_memory_above(20, monkeypatch)
    assert "train.micro_batch_tokens=32 " in bench.refused({"train.micro_batch_tokens": 64})
    _run_out_of_memory_above(0, monkeypatch)
    assert "would help: model.recompute" in bench.refused(AUTO)


def test_the_advice_names_only_keys_that_the_teacher_takes(bench, monkeypatch, tmp_path):
    foreign = write_foreign(tmp_path / "foreign", "gptj")
    _run_out_of_memory_above(0, monkeypatch)
    assert "teacher.cache; teacher.quantize=nf4" in bench.refused({"teacher.path": bench.zoo(seed=1)})
    advice = bench.refused({"teacher.path": foreign})  # `teacher.engine=auto` leaves it to transformers
    assert "teacher.cache" in advice and "teacher.quantize" not in advice


@pytest.mark.cuda
def test_the_chosen_size_fits_on_the_gpu(bench, monkeypatch):
    free = 4 * GIB
    monkeypatch.setattr(sizing, "free_gpu_memory", lambda _: free)
    data = bench.file([{"input_ids": [5] * 512}] * 64)
    settings = AUTO | {"model.path": "smollm2-135m", "model.init": "random", "run.device": "cuda", "data.train": data}
    config = load_config(bench.config(settings | {"train.batch_size": 64}))
    assert 0.6 * free < peak_bytes(lambda: start_job(config).step(), torch.device("cuda")) < 0.9 * free
