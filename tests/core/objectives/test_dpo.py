"""DPO, through the config, against TRL's trainer over several steps."""

import functools
import math
import random
import tempfile

import pytest
from transformers import AutoTokenizer

from stillhouse.core.api import evaluate_run, load_config
from stillhouse.core.checkpoint.index import replace_state
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.kernels.head import vocabulary
from tests.support.checkpoints import rewound
from tests.support.oracle import load_reference, relative_error
from tests.support.runs import ON_GPU, assert_same_weights, metric_rows

PAIRS, STEPS, LR, BETA = 4, 3, 0.02, 0.3
DPO = {"loss.dpo_weight": 1.0, "loss.dpo.beta": BETA, "train.batch_size": PAIRS, "train.micro_batch_tokens": 200}
DPO |= {"optim.name": "sgd", "optim.lr": LR, "optim.schedule": "constant", "optim.max_grad_norm": 0}
# TRL trains on whatever follows the end of a turn, and we do not, so this template has nothing there.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def pair_rows(form="text"):
    rng, rows = random.Random(0), []
    for _ in range(PAIRS * STEPS):
        row = {key: "".join(rng.choices("abcdefgh", k=rng.randint(2, 12))) for key in ("prompt", "chosen", "rejected")}
        if form == "chat":
            row = {k: [{"role": "user" if k == "prompt" else "assistant", "content": v}] for k, v in row.items()}
        rows.append(row)
    return rows


@functools.cache
def train_with_trl(folder, form, lora, sft_weight):
    """The trained parameters, and each step's metrics."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    model = load_reference(lora or folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<unk>")
    losses = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, sft_weight]} if sft_weight else {}
    with tempfile.TemporaryDirectory() as output:
        settings = DPOConfig(
            output_dir=output, beta=BETA, per_device_train_batch_size=PAIRS, max_steps=STEPS, optim="sgd",
            learning_rate=LR, lr_scheduler_type="constant", max_grad_norm=0, train_sampling_strategy="sequential",
            use_cpu=True, bf16=False, gradient_checkpointing=False, logging_steps=1, save_strategy="no",
            report_to="none", disable_tqdm=True, **losses,
        )  # fmt: skip
        rows = Dataset.from_list(pair_rows(form))
        trainer = DPOTrainer(
            model, None if lora else load_reference(folder), settings, train_dataset=rows, processing_class=tokenizer
        )
        trainer.train()
    return dict(model.named_parameters()), trainer.state.log_history[:STEPS]


def check_against_trl(bench, settings=(), world=1, form="text", family="llama", lora=False, sft_weight=0.0):
    changes = {"router_aux_loss_coef": 0.0} if family == "mixtral" else {}  # or TRL adds that loss
    folder = bench.zoo(family, tokenizer={"template": TEMPLATE if form == "chat" else None}, **changes)
    adapter = bench.zoo.adapter(folder) if lora else None
    ours = DPO | {"model.path": folder, "model.lora.path": adapter, "data.train": bench.file(pair_rows(form))}
    run = bench.train(ours | ({"loss.ce_weight": sft_weight} if sft_weight else {}) | dict(settings), world)
    expected, history = train_with_trl(folder, form, adapter, sft_weight)

    tolerance = 1e-3 if "run.device" in settings else 1e-4
    before, after = (dict(load_reference(path).named_parameters()) for path in (adapter or folder, run / "final"))
    for name, parameter in expected.items():
        if parameter.requires_grad:
            assert relative_error(after[name] - before[name], parameter - before[name]) < tolerance, name
    rows = metric_rows(run)
    for row, theirs in zip(rows, history, strict=True):
        assert row["loss"] == pytest.approx(theirs["loss"], rel=tolerance)
        assert row["dpo_margin"] == pytest.approx(theirs["rewards/margins"], rel=tolerance, abs=1e-5)
        if row["step"] > 1:  # at first the margins are zero but for rounding
            assert row["dpo_accuracy"] == theirs["rewards/accuracies"]
    assert abs(rows[-1]["dpo_margin"]) > 0.01


@pytest.mark.parametrize("form", ["text", "chat"])
def test_three_steps_equal_trls(bench, form):
    check_against_trl(bench, form=form)


@pytest.mark.parametrize(
    ("world", "layout"), [(1, {}), (4, {"parallel.tp": 2, "parallel.pp": 2}), (2, {"parallel.zero": 3})]
)
def test_under_lora_the_reference_has_the_starting_adapter(bench, world, layout):
    check_against_trl(bench, layout, world, lora=True)


def test_a_resume_and_a_later_evaluation_have_the_starting_adapter_too(bench):
    data = bench.file(pair_rows())
    settings = DPO | {"data.train": data, "data.val": data, "model.lora.path": bench.zoo.adapter(bench.zoo())}
    settings |= {"train.save_every": 1, "train.keep_last": 9}
    run = bench.train(settings)
    assert metric_rows(run)[0]["loss"] == pytest.approx(math.log(2))
    (last,) = metric_rows(run, "val_loss")
    assert evaluate_run(run)["val_dpo_margin"] == pytest.approx(last["val_dpo_margin"], rel=1e-4)
    resumed = bench.train(settings | {"run.dir": rewound(run, bench.folder / "cut", 1)})
    assert_same_weights(resumed / "final", run / "final")


def test_cross_entropy_beside_it_is_on_the_chosen_answers(bench):
    check_against_trl(bench, sft_weight=0.5)


def test_a_pair_with_more_targets_than_a_chunk_of_the_head(bench, monkeypatch):
    monkeypatch.setitem(vocabulary.CHUNK_ROWS, "cpu", 14)
    check_against_trl(bench)


def test_a_pair_longer_than_a_micro_batch_is_split(bench, monkeypatch):
    sizes, build = [], MicroBatcher._build
    monkeypatch.setattr(MicroBatcher, "_build", lambda *given: (b := build(*given), sizes.append(b.tokens))[0])
    check_against_trl(bench, {"train.micro_batch_tokens": 26})
    assert 20 < max(sizes) <= 26


@pytest.mark.parametrize("tokens", [200, 26])
def test_on_a_mesh(bench, tokens):
    check_against_trl(bench, {"parallel.tp": 2, "parallel.pp": 2, "train.micro_batch_tokens": tokens}, world=8)


def test_with_experts_shared_among_more_ranks_than_some_steps_fill(bench):
    check_against_trl(bench, {"parallel.ep": 2, "data.packing": False}, world=6, family="mixtral")


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [200, 26])
def test_on_the_gpu(bench, tokens):
    check_against_trl(bench, ON_GPU | {"train.micro_batch_tokens": tokens})


def test_the_extra_pass_of_split_pairs_draws_the_steps_own_dropout_masks(bench):
    """The loss term `gap` sums up the log-ratio of the one pair from the pass that has the gradient."""
    (bench.folder / "mine.py").write_text(
        "def gap(logprobs, reference_logprobs, sample_indices):\n"
        "    return (logprobs - reference_logprobs) * (1 - 2 * sample_indices)\n"
    )
    settings = DPO | {"data.train": bench.file(pair_rows()[:1]), "model.dropout.residual": 0.3, "data.packing": False}
    (row,) = metric_rows(bench.train(settings | {"loss.terms": [{"name": f"{bench.folder}/mine.py:gap", "weight": 0}]}))
    assert row["dpo_margin"] == pytest.approx(BETA * row["gap_loss"] * row["target_tokens"], rel=1e-4)
    assert abs(row["dpo_margin"]) > 0.01


def test_held_out_pairs_a_resume_and_the_best_checkpoint(bench):
    data = bench.file(pair_rows())
    settings = DPO | {"data.train": data, "data.val": data, "data.test": data, "train.eval_first": True}
    settings |= {"train.eval_every": 1, "train.save_every": 1, "train.keep_last": 9, "eval.show_samples": 1}
    settings |= {"eval.best_metric": "val_dpo_margin", "eval.export_best": True, "eval.max_new_tokens": 2}
    run = bench.train(settings)
    first, *_, last = metric_rows(run, "val_loss")
    assert first["val_loss"] == first["val_dpo_loss"] == pytest.approx(math.log(2))
    assert last["val_dpo_accuracy"] > 0.7 and last["val_samples"][0]["reference"] == pair_rows()[0]["chosen"]
    (test,) = metric_rows(run, "test_loss")
    assert test["best_step"] == STEPS and test["test_dpo_margin"] == pytest.approx(last["val_dpo_margin"])
    resumed = bench.train(settings | {"run.dir": rewound(run, bench.folder / "cut", 1)})
    assert_same_weights(resumed / "final", run / "final")


@pytest.mark.parametrize("lora", [{}, {"model.lora.rank": 4, "optim.lr": 0.1}])
def test_after_a_stage_of_sft_the_reference_is_its_result(bench, lora):
    data = bench.file(pair_rows())
    sft = {"loss.dpo_weight": 0, "data.prompt_key": "prompt", "data.response_key": "chosen"}
    stages = [{"name": "sft", "steps": 2, "overrides": sft}, {"name": "dpo", "steps": 2}]
    rows = metric_rows(bench.train(DPO | lora | {"data.train": data, "stages": stages}))
    assert "dpo_loss" not in rows[1] and rows[2]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert abs(rows[3]["dpo_margin"]) > 0.001


def test_a_teacher_beside_it_live_or_cached(bench):
    settings = DPO | {"data.train": bench.file(pair_rows()), "teacher.path": bench.zoo(seed=1), "teacher.top_k": 8}
    live = bench.train(settings | {"teacher.parallel.tp": 2}, world=2)
    cached = settings | {"teacher.cache": bench.folder / "cache", "teacher.min_prob": 0}
    fill_cache(load_config(bench.config(cached)))
    for ours, theirs in zip(metric_rows(bench.train(cached)), metric_rows(live), strict=True):
        assert ours["loss"] == pytest.approx(ours["kd_loss"] + ours["dpo_loss"]) and ours["kd_loss"] > 0.1
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-3)


def test_eval_measures_an_adapter_against_its_base_and_says_when_it_has_no_reference(bench, caplog):
    settings = DPO | {"data.val": bench.file(pair_rows())}
    assert abs(bench.evaluate(settings | {"model.lora.path": bench.zoo.adapter(bench.zoo())})["val_dpo_margin"]) > 0.01
    assert "reference" not in caplog.text
    assert bench.evaluate(settings)["val_dpo_margin"] == pytest.approx(0, abs=1e-5)
    assert "The reference is the model that is being evaluated" in caplog.text


def test_a_run_that_an_earlier_release_compared_with_the_bare_base_needs_consent(bench):
    settings = DPO | {"data.train": bench.file(pair_rows()), "model.lora.path": bench.zoo.adapter(bench.zoo())}
    settings["run.dir"] = bench.folder / "run"
    run = bench.train(settings | {"train.steps": 1})
    replace_state(run / "checkpoints/step-1", {"data_rules": 2})
    assert "the reference model was the bare base" in bench.refused(settings)
    assert len(metric_rows(bench.train(settings | {"run.accept_changed": ["reference"]}))) == STEPS


def test_in_bf16_the_starting_adapter_is_rounded_as_the_students_is(bench):
    data = bench.file(pair_rows())
    settings = DPO | {"data.train": data, "data.val": data, "model.lora.path": bench.zoo.adapter(bench.zoo())}
    run = bench.train(settings | {"run.precision": "bf16", "train.eval_first": True})
    before, after = metric_rows(run, "val_loss")
    assert before["val_dpo_margin"] == 0 and abs(after["val_dpo_margin"]) > 0.01
    assert metric_rows(run)[0]["dpo_margin"] == 0


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_moe_text"])
def test_in_bf16_the_pass_with_a_gradient_rounds_as_the_references_does(bench, family):
    settings = DPO | {"model.path": bench.zoo(family), "data.train": bench.file(pair_rows())}
    run = bench.train(settings | {"run.precision": "bf16", "train.steps": 1})
    assert metric_rows(run)[0]["dpo_margin"] == 0
