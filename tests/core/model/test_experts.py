import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from stillhouse.tools.benchmarks.measure import retained_bytes
from tests.support.bf16_step import assert_step_as_precise_as_transformers
from tests.support.commands import command
from tests.support.models import build_model, gradients, make_pack, packed_logits
from tests.support.oracle import load_reference, reference_loss
from tests.support.runs import PROBE, assert_same_weights, assert_step_matches, metric_rows, stored, whole_tensors
from tests.support.tiny import MOE_FAMILIES, NEWER_FAMILIES, token_rows

DOCUMENTS = [torch.arange(3, 14), torch.arange(50, 20, -1)]


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_parity_when_tokens_are_gathered(bench, family):
    parallel = {"tp": 2, "ep": 2, "token_dispatch": "allgather"}
    bench.check_parity({"model.path": bench.zoo(family), "parallel": parallel}, 4, tolerance=5e-5)


@pytest.mark.parametrize("dispatch", ["alltoall", "allgather"])
@pytest.mark.parametrize("recompute", [["dispatch", "mlp_act"], ["layer"]])
def test_ranks_and_experts_without_tokens(bench, dispatch, recompute):
    """One sample of two tokens, for four ranks with an expert each."""
    settings = {"model.path": bench.zoo("mixtral", num_experts_per_tok=1), "model.recompute": recompute}
    settings |= {"parallel": {"ep": 4, "token_dispatch": dispatch}, "teacher.path": bench.zoo("qwen3_moe")}
    run = bench.check_parity(settings, 4, [{"input_ids": [5, 6], "labels": [-100, 6]}])
    assert metric_rows(run)[0]["unused_experts"] >= 2 * 4


def test_experts_without_sequence_parallelism(bench):
    parallel = {"tp": 2, "ep": 2, "sequence_parallel": False}
    bench.check_parity({"model.path": bench.zoo("qwen3_5_moe_text"), "parallel": parallel}, 4, tolerance=5e-5)


def test_clipping_counts_each_expert_once(bench):
    rows = [{"input_ids": [5, 6], "labels": [-100, 6]}]
    model, settings = load_reference(bench.zoo("qwen3_moe")), PROBE | {"optim.max_grad_norm": 0.5, "optim.lr": 1.0}
    run = bench.train(
        settings
        | {"model.path": bench.zoo("qwen3_moe"), "data.train": bench.file(rows), "parallel": {"tp": 2, "ep": 2}},
        4,
    )
    reference_loss(model, rows).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
    torch.optim.SGD(model.parameters(), 1.0).step()
    (row,) = metric_rows(run)
    assert row["grad_norm"] == pytest.approx(norm, rel=1e-5) and norm > 0.5 and row["unused_experts"] > 0
    torch.testing.assert_close(load_reference(run / "final").state_dict(), model.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("world", "more"),
    [
        (1, {"train.micro_batch_tokens": 999}),
        (1, {"data.packing": False, "model.recompute": ["layer"]}),
        (8, {"parallel": {"tp": 2, "pp": 2, "ep": 2}}),
    ],
)
def test_router_losses_do_not_depend_on_the_layout(bench, world, more):
    rows, folder, seen = token_rows(), bench.zoo("qwen3_moe"), []
    weights = {"loss.router_balance_weight": 0.7, "loss.router_z_weight": 0.2}
    run = bench.train(PROBE | weights | more | {"model.path": folder}, world)
    model = load_reference(folder)
    for layer in (0, 2, 3):
        model.model.layers[layer].mlp.gate.register_forward_hook(lambda _, __, out: seen.append(out[0].double()))
    loss, targets = reference_loss(model, rows), [sum(label != -100 for label in row["labels"]) for row in rows]
    balance, z, loads = 0, 0, torch.zeros(3, 4)
    for index, logits in enumerate(seen):  # by sample, then by layer
        counts, share = logits.topk(2).indices.flatten().bincount(minlength=4), targets[index // 3] / sum(targets) / 3
        balance += share * 4 * (counts / counts.sum() * logits.softmax(1).mean(0)).sum()
        z += share * logits.logsumexp(1).square().mean()
        loads[index % 3] += counts
    assert_step_matches(run, model, loss + 0.7 * balance + 0.2 * z)
    (row,) = metric_rows(run)
    assert (row["router_balance_loss"], row["router_z_loss"]) == pytest.approx((balance.item(), z.item()), rel=1e-5)
    assert row["expert_load_max"] == pytest.approx((loads.max() / loads.mean()).item())


@pytest.mark.parametrize(
    ("top_k", "layout"), [(8, {"teacher.parallel.ep": 4}), (0, {"teacher.parallel": {"ep": 2, "tp": 2}})]
)
def test_an_moe_teacher_with_its_own_ep_beside_a_dense_student(bench, top_k, layout):
    bench.check_parity({"teacher.path": bench.zoo("qwen3_moe"), "teacher.top_k": top_k} | layout, 4, token_rows(3))


def test_grpo_on_an_moe_hybrid_is_the_same_under_ep(bench):
    rollout = {
        "mode": "colocated",
        "samples_per_prompt": 3,
        "max_new_tokens": 9,
        "rewards": ["tests.support.rewards:low_ids"],
    }
    settings = {"model.path": bench.zoo("qwen3_5_moe_text"), "rollout": rollout, "loss.grpo.kl_weight": 0.1}
    settings |= {
        "train.batch_size": 9,
        "train.steps": 2,
        "optim.name": "sgd",
        "optim.lr": 0.1,
        "teacher.path": bench.zoo(),
    }
    assert_same_weights(bench.train(settings | {"parallel.ep": 2}, 2) / "final", bench.train(settings) / "final", 1e-5)


def test_checkpoints_reshard_across_ep_with_frozen_parts(bench):
    settings = {"model.path": bench.zoo("qwen3_moe"), "optim": {"lr": 3e-3, "eps": 1e-4, "schedule": "constant"}}
    settings |= {"model.freeze.patterns": ["experts.*.up_proj"], "train.steps": 4}
    run = bench.train(settings | {"parallel.ep": 2, "train.steps": 2}, 4)
    bench.train(settings | {"run.dir": run, "parallel.ep": 4}, 4)
    saved = (whole_tensors(folder / "checkpoints/step-4") for folder in (run, bench.train(settings)))
    torch.testing.assert_close(*saved, atol=1e-5, rtol=1e-4)


def test_recomputing_the_dispatch_frees_the_copies_of_the_tokens(zoo):
    kept, found = [], []
    for recompute in ([], ["dispatch"]):
        model, ids, pack = build_model(zoo("mixtral"), recompute=recompute), torch.arange(32), make_pack([20, 12])
        kept.append(retained_bytes(lambda m=model, i=ids, p=pack: m.forward(0, i, p), torch.device("cpu")))
        model.forward(0, ids, pack).square().sum().backward()
        found.append(gradients(model))
    assert kept[0] - kept[1] >= 4 * 32 * 2 * 24 * 4 and torch.equal(*found)  # layers, tokens, k, hidden, bytes


@pytest.mark.parametrize("family", [*MOE_FAMILIES, "qwen2_5_vl"])
def test_transformers_5_names_load_and_export_as_published(bench, family):
    load_reference(bench.zoo(family)).save_pretrained(bench.folder / "fused", save_original_format=False)
    assert stored(bench.folder / "fused").keys() != stored(bench.zoo(family)).keys()
    run = bench.train({"model.path": bench.folder / "fused", "optim.name": "none", "parallel.tp": 2}, 2)
    assert_same_weights(run / "final", bench.zoo(family))


def test_block_fp8_is_dequantized_as_it_loads(bench):
    folders = {name: shutil.copytree(bench.zoo("qwen3_moe"), bench.folder / name) for name in ("fp8", "plain")}
    packed, plain = stored(folders["fp8"]), stored(folders["plain"])
    for name in [name for name in plain if name.endswith("proj.weight")]:
        height, width = plain[name].shape
        scales = packed[f"{name}_scale_inv"] = torch.rand(-(-height // 4), -(-width // 16)) / 100 + 0.005
        spread = torch.kron(scales, torch.ones(4, 16))[:height, :width]
        packed[name] = (plain[name] / spread).to(torch.float8_e4m3fn)
        plain[name] = packed[name].float() * spread
    save_file(packed, folders["fp8"] / "model.safetensors"), save_file(plain, folders["plain"] / "model.safetensors")
    config = json.loads((folders["fp8"] / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [4, 16]}
    (folders["fp8"] / "config.json").write_text(json.dumps(config))
    assert torch.equal(*(packed_logits(build_model(folder), DOCUMENTS) for folder in folders.values()))
    run = bench.train({"model.path": folders["fp8"], "optim.name": "none", "parallel.tp": 2}, 2)
    assert_same_weights(run / "final", folders["plain"])
    assert "quantization_config" not in (run / "final/config.json").read_text()


def test_a_multimodal_hybrid_passes_its_other_tensors_through(bench):
    source = shutil.copytree(bench.zoo("qwen3_5"), bench.folder / "source")
    before = stored(source) | {"mtp.fc.weight": torch.randn(3, 3)}
    save_file(before, source / "model.safetensors")
    run = bench.train({"model.path": source, "optim.lr": 0.01, "run.export_dtype": "bf16", "parallel.pp": 2}, 2)
    command("convert", "to-hf", run, bench.folder / "converted")
    for after in (stored(run / "final"), stored(bench.folder / "converted")):
        unchanged = {
            name for name in before if after[name].dtype == torch.float32 and torch.equal(after[name], before[name])
        }
        assert unchanged == {name for name in before if name.startswith(("mtp.", "model.visual."))}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel.ep": 2}, "tp × pp × ep = 2"),
        ({"model.freeze.patterns": ["experts.1"]}, "Freeze all of them, or none"),
    ],
)
def test_bad_settings(bench, settings, message):
    assert message in bench.refused({"model.path": bench.zoo("mixtral")} | settings)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_bf16_is_as_precise_as_transformers(bench, family, device):
    """Every token takes every expert, so that rounding cannot change the routing."""
    model, rows = bench.zoo(family, **{"num_experts_per_tok": 4} if family in MOE_FAMILIES else {}), token_rows()
    settings = {"model.path": model, "data.train": bench.file(rows), "run.device": device, "run.precision": "bf16"}
    assert_step_as_precise_as_transformers(bench.train(settings | PROBE), model, rows)


@pytest.mark.cuda
@pytest.mark.parametrize(("family", "precision"), [("qwen3_moe", "bf16"), ("gpt_oss", "bf16"), ("mixtral", "fp32")])
def test_a_step_repeats_bit_for_bit_on_the_gpu(bench, family, precision):
    """Each token sums three rows, so their order would show. Fused attention kernels have atomics of their own."""
    settings = {"model.path": bench.zoo(family, num_experts_per_tok=3), "model.attention": "maths"}
    settings |= {"data.train": bench.file(token_rows(32)), "train.batch_size": 32, "train.micro_batch_tokens": 4096}
    settings |= {"run.device": "cuda", "run.precision": precision, "loss.router_balance_weight": 0.1}
    first, second = (stored(bench.train(settings | PROBE) / "final") for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
