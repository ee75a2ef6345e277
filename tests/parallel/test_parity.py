"""On any layout, the loss, every gradient and the norm equal one process running the transformers model."""

import pytest
import torch

from stillhouse.core.api import load_config, train
from stillhouse.parallel.zero import buffers
from tests.support.gradients import recorded_gradients
from tests.support.oracle import load_reference, reference_loss
from tests.support.precision import assert_as_precise_as_pytorch, load_in_dtype
from tests.support.ranks import run_ranks
from tests.support.runs import PROBE, assert_same_weights, metric_rows
from tests.support.tiny import token_rows

LAYOUTS = {"tp2": (2, 2, 1), "pp2": (2, 1, 2), "dp2": (2, 1, 1), "tp2-pp2-dp2": (8, 2, 2)}


def layout(tp=1, pp=1, **more):
    return {"parallel": {"tp": tp, "pp": pp, **more}}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("job", ["fine-tune", "distil", "distil-frozen"])
def test_every_layout(bench, family, name, job):
    world, tp, pp = LAYOUTS[name]
    settings, frozen = {"model.path": bench.zoo(family)} | layout(tp, pp), None
    if job != "fine-tune":
        settings |= {"teacher.path": bench.zoo(family, 1), "teacher.top_k": 8}
    if job == "distil-frozen":
        patterns = ["wpe", "ln_2"] if family == "gpt2" else ["k_proj", "up_proj"]
        settings |= {"model.freeze": {"vocab": True, "all_but_last_n_layers": 1, "patterns": patterns}}
        settings |= {"teacher.top_k": 0, "loss.ce_weight": 0.5}
        frozen = r"embed_tokens|lm_head|wte|\.[012]\.|" + "|".join(patterns)
    bench.check_parity(settings, world, frozen=frozen)


@pytest.mark.parametrize(("kd", "ce"), [(1, 0), (0, 1), (0.6, 0.4)])
@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_tensor_parallel_loss_mixes(bench, kd, ce, sequence_parallel):
    """With one id per token, each token's picks all lie on one shard."""
    loss = {"teacher.path": bench.zoo(seed=1), "teacher.top_k": 1, "loss.kd_weight": kd, "loss.ce_weight": ce}
    bench.check_parity(loss | layout(2, sequence_parallel=sequence_parallel), 2)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2"])
def test_without_sequence_parallelism(bench, family):
    bench.check_parity({"model.path": bench.zoo(family)} | layout(3, sequence_parallel=False), 3)


@pytest.mark.parametrize(
    ("world", "tp", "kv_heads", "family"), [(4, 4, 3, "qwen2"), (6, 2, 1, "qwen3"), (5, 5, 2, "llama")]
)
def test_kv_heads_are_replicated_when_ranks_outnumber_them(bench, world, tp, kv_heads, family):
    model = bench.zoo(family, num_key_value_heads=kv_heads)
    bench.check_parity({"model.path": model, "teacher.path": bench.zoo(seed=1)} | layout(tp), world)


@pytest.mark.parametrize(("student", "teacher"), [(64, 72), (72, 64)])
@pytest.mark.parametrize("top_k", [0, 8])
def test_heads_of_different_sizes_are_cut_at_the_same_rows(bench, student, teacher, top_k):
    models = {"model.path": bench.zoo(vocab_size=student), "teacher.path": bench.zoo(seed=1, vocab_size=teacher)}
    bench.check_parity(models | {"teacher.top_k": top_k} | layout(3), 3)


@pytest.mark.parametrize(
    ("world", "parallel", "samples"),
    [
        (2, layout(pp=2), 3),
        (4, layout(pp=4), 1),
        (2, layout(pp=2, virtual_stages=2), 5),
        (3, layout(pp=3, virtual_stages=2), 2),
        (6, layout(tp=2, pp=3, virtual_stages=2), 7),
        (3, layout(pp=3, first_stage_layers=0, last_stage_layers=2), 4),
        (2, layout(pp=2, last_stage_layers=0, distributed_dataloading=False), 4),
    ],
)
def test_pipelines_over_uneven_micro_batches(bench, world, parallel, samples):
    models = {"model.path": bench.zoo(num_hidden_layers=6), "teacher.path": bench.zoo("qwen3", num_hidden_layers=2)}
    bench.check_parity(models | parallel | {"data.packing": False}, world, token_rows(samples))


def test_frozen_stages_of_an_interleaved_pipeline(bench):
    freeze = {"model.freeze": {"vocab": True, "all_but_last_n_layers": 3}}
    bench.check_parity(freeze | layout(pp=2, virtual_stages=2), 2, frozen=r"embed_tokens|layers\.0")


def test_only_the_head_trains(bench):
    settings = {"model.path": bench.zoo("mistral"), "model.freeze.patterns": ["model"]}
    bench.check_parity(settings | layout(2, 2), 4, frozen=r"^model\.")


@pytest.mark.parametrize(("world", "parallel"), [(3, layout()), (6, layout(pp=2))])
def test_ranks_with_no_samples_or_no_targets(bench, world, parallel):
    rows = [*token_rows(1), {"input_ids": [5, 6, 7], "labels": [-100] * 3}]
    bench.check_parity(parallel | {"teacher.path": bench.zoo(seed=1)}, world, rows)


@pytest.mark.parametrize("parts", [["layer"], ["norm", "attn_up_proj", "attn", "attn_down_proj", "mlp"], ["mlp_act"]])
def test_recompute_and_offload_on_a_mesh(bench, parts):
    memory = {"model.recompute": parts, "model.activation_offloading": True}
    bench.check_parity({"model.path": bench.zoo("gemma2", num_key_value_heads=1)} | memory | layout(2, 2), 4)


@pytest.mark.parametrize(("world", "parallel"), [(8, layout(2, 2)), (3, layout(3, sequence_parallel=False))])
def test_bf16_gradients_are_as_precise_as_transformers(bench, world, parallel):
    run = bench.train(PROBE | parallel | {"run.precision": "bf16"}, world)
    plain, exact = load_in_dtype(bench.zoo(), torch.bfloat16), load_reference(bench.zoo())
    for model in (plain, exact):
        reference_loss(model, token_rows()).backward()
    found = recorded_gradients(run)
    for name, parameter in exact.named_parameters():
        assert_as_precise_as_pytorch(found[name], plain.get_parameter(name).grad, parameter.grad, name=name)


def test_evaluation_counts_each_sample_once(bench):
    settings = {"data.val": bench.file(token_rows(5)), "teacher.path": bench.zoo(seed=1), "teacher.top_k": 5}
    settings |= {"train.batch_size": 4}
    assert bench.evaluate(settings | layout(2, 2), 8) == pytest.approx(bench.evaluate(settings), rel=1e-5)


def _train_and_show_replicas(path):
    """Returns what this rank holds of each weight at the end, and how many reductions began during backward."""
    buffers.BUCKET_ELEMENTS = 2000
    seen, early, finish_pass = [], [], buffers.GradientBuffers.finish_pass

    def spy(self):
        seen.append(self)
        early.append((sum(bucket._transfer is not None for bucket in self.buckets), len(self._overlapped)))
        finish_pass(self)

    buffers.GradientBuffers.finish_pass = spy
    train(load_config(path))
    weights = [weight for bucket in seen[0].buckets for weight in bucket.weights]
    return {(box.name, box.offset): view.clone() for w in weights for box, view in w.views(w.read())}, early


@pytest.mark.parametrize(
    ("world", "parallel", "precision"),
    [(6, layout(pp=2), "fp32"), (6, layout(tp=2), "fp32"), (6, layout(tp=2, sequence_parallel=False), "bf16")],
)
def test_replicas_stay_bit_equal_at_dp_3(bench, world, parallel, precision):
    """Tied embeddings across stages; norms and a lone KV head across tensor-parallel ranks."""
    settings = {"model.path": bench.zoo(num_key_value_heads=1), "train.steps": 5, "optim.lr": 1e-3, "optim.eps": 1e-4}
    settings |= {"optim.weight_decay": 0.1, "run.precision": precision}
    results = run_ranks(
        world, _train_and_show_replicas, bench.config(settings | parallel | {"run.dir": bench.folder / "run"})
    )
    first = {}
    for held, early in results:
        assert all(started == overlappable > 1 for started, overlappable in early)
        for key, values in held.items():
            assert torch.equal(first.setdefault(key, values), values), key
    if precision == "fp32":
        alone = bench.train(settings)
        assert_same_weights(bench.folder / "run/final", alone / "final", atol=1e-5)
        for key in ("loss", "grad_norm"):
            assert [r[key] for r in metric_rows(bench.folder / "run")] == pytest.approx(
                [r[key] for r in metric_rows(alone)], rel=1e-5
            )
