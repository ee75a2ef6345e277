import pytest
import torch
import transformers

from tests.support.oracle import load_reference, reference_loss
from tests.support.runs import assert_same_weights, metric_rows, stored
from tests.support.tiny import token_rows


@pytest.mark.parametrize("name", ["adamw", "sgd"])
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_five_steps_equal_torch_optim(bench, name, family):
    """With groups (one names a part of a fused weight), decay, clipping, warmup and a cosine."""
    rows, part = token_rows(15), "k_proj" if family == "qwen2" else "c_fc"
    groups = [{"pattern": part, "lr": 0.003, "weight_decay": 0.5}, {"pattern": r"\.3\.", "lr": 0.0}]
    optim = {"name": name, "lr": 0.01, "weight_decay": 0.2, "max_grad_norm": 0.5, "warmup_steps": 2, "groups": groups}
    optim |= {"eps": 1e-4} if name == "adamw" else {}
    run = bench.train(
        {"model.path": bench.zoo(family), "data.train": bench.file(rows), "train.batch_size": 3, "optim": optim}
    )

    model, start = load_reference(bench.zoo(family)), stored(bench.zoo(family))
    parameter_groups = [
        {
            "params": [parameter],
            "lr": 0.003 if part in key else 0.0 if ".3." in key else 0.01,
            "weight_decay": 0.0 if parameter.ndim == 1 else 0.5 if part in key else 0.2,
        }
        for key, parameter in model.named_parameters()
    ]
    optimizer = torch.optim.SGD(parameter_groups)
    if name == "adamw":
        optimizer = torch.optim.AdamW(
            [{k: g[k] for k in ("params", "lr", "weight_decay")} for g in parameter_groups], betas=(0.9, 0.95), eps=1e-4
        )
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 5)
    for step, row in enumerate(metric_rows(run)):
        optimizer.zero_grad()
        loss = reference_loss(model, rows[3 * step : 3 * step + 3])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        assert norm > 0.5
        assert (row["loss"], row["grad_norm"], row["lr"]) == pytest.approx(
            (loss.item(), norm, schedule.get_last_lr()[0]), rel=1e-4
        )
        optimizer.step(), schedule.step()
    assert step == 4
    final = stored(run / "final")
    for key, parameter in model.named_parameters():
        assert (final[key] - parameter).norm() <= 1e-3 * (parameter - start[key]).norm() + 1e-6, key


def test_none_keeps_no_state_and_changes_nothing(bench):
    run = bench.train({"optim.name": "none", "optim.lr": 1.0, "train.steps": 2})
    assert_same_weights(run / "final", bench.zoo())
    assert metric_rows(run)[0]["grad_norm"] > 0
    assert not any("exp_avg" in key for key in stored(run / "checkpoints/step-2"))


def test_frozen_weights_have_no_state(bench):
    run = bench.train({"model.freeze.patterns": ["layers", "embed_tokens"]})
    assert {key for key in stored(run / "checkpoints/step-1") if "exp_avg/" in key} == {"exp_avg/model.norm.weight@0"}


def test_a_group_of_norms_alone_can_decay(bench):
    groups = [{"pattern": "model.norm", "weight_decay": 1.0}]
    run = bench.train({"optim": {"name": "sgd", "lr": 0.5, "max_grad_norm": 1e-9, "groups": groups}})
    torch.testing.assert_close(stored(run / "final")["model.norm.weight"], stored(bench.zoo())["model.norm.weight"] / 2)


def test_a_group_that_gets_nothing_is_refused(bench):
    assert "matches no weight" in bench.refused({"optim.groups": [{"pattern": "nothing"}]})
    assert "earlier group" in bench.refused({"optim.groups": [{"pattern": "mlp"}, {"pattern": "up_proj"}]})


@pytest.mark.cuda
def test_adamw_on_the_gpu_equals_the_cpu(bench):
    settings = {"run.precision": "fp32", "train.steps": 4, "optim.lr": 1e-3, "optim.eps": 1e-4, "train.save_every": 2}
    runs = [bench.train(settings | {"run.device": device}) for device in ("cpu", "cuda")]
    assert_same_weights(runs[0] / "final", runs[1] / "final", atol=2e-5)


def test_a_run_whose_groups_were_saved_without_names_resumes(bench):
    settings = {"optim.groups": [{"pattern": "mlp", "lr": 0.1}], "data.train": bench.file(token_rows())}
    run = bench.train(settings | {"train.steps": 1})
    saved = (run / "config.yaml").read_text()
    assert saved.count("weight_decay: null\n    name: null\n") == 1
    (run / "config.yaml").write_text(saved.replace("weight_decay: null\n    name: null\n", "weight_decay: null\n"))
    assert len(metric_rows(bench.train(settings | {"train.steps": 2, "run.dir": run}))) == 2
