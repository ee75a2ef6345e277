import json
import os
import random
import shutil

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch

from stillhouse.core.api import load_config
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.data.tokens import images, store
from tests.support.bf16_step import assert_step_as_precise_as_transformers
from tests.support.clocks import HUNG_SECONDS
from tests.support.commands import command
from tests.support.data import read_splits
from tests.support.families import IMAGE_TOKEN
from tests.support.oracle import load_reference, model_inputs, reference_loss, target_logits
from tests.support.ranks import run_ranks
from tests.support.runs import (
    ON_GPU,
    PROBE,
    assert_same_weights,
    assert_step_matches,
    load_start,
    metric_rows,
    stored,
    train_file,
)
from tests.support.tiny import VISION_TEMPLATE, make_image_processor, make_tokenizer

SIZES = [[(21, 9), (4, 4)], [], [(13, 30)], []]


def draw_noise(path, size, seed=0):
    PIL.Image.fromarray(np.random.RandomState(seed).randint(256, size=(*size, 3), dtype=np.uint8)).save(path)
    return path.name


def chat(count, answer="red"):
    parts = [{"type": "text", "text": "a"}, *[{"type": "image"}] * count, {"type": "text", "text": "what?"}]
    return [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]


def pictured(bench, sizes=SIZES, family="qwen2_5_vl"):
    """Settings for rows with those images, and the rows as the model's own processor gives them."""
    tokenizer, rows, expected = make_tokenizer(VISION_TEMPLATE), [], []
    for number, own in enumerate(sizes):
        names = [draw_noise(bench.folder / f"{number}-{n}.png", size, number) for n, size in enumerate(own)]
        rows.append({"messages": chat(len(own), "no" * (number + 1)), "images": names})
        pictures = names and make_image_processor()(
            [PIL.Image.open(bench.folder / n) for n in names], return_tensors="pt"
        )
        counts = iter((pictures["image_grid_thw"].prod(1) // 4).tolist() if names else ())
        ids = tokenizer.apply_chat_template(rows[-1]["messages"])["input_ids"]
        ids = [same for token in ids for same in [token] * (next(counts) if token == IMAGE_TOKEN else 1)]
        prompt = len(ids) - 2 * (number + 1) - 2
        expected.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:-1] + [-100], "pictures": pictures})
    return {
        "model.path": bench.zoo(family),
        "data.train": bench.file(rows),
        "train.micro_batch_tokens": 120,
    }, expected


@pytest.mark.parametrize(
    ("world", "more", "frozen"),
    [
        (1, {}, None),
        (4, {"model.freeze.visual_aligner": True}, "merger"),  # two ranks have no image
        (2, {"parallel.pp": 2, "model.freeze.visual_encoder": True}, r"visual\.(?!merger)"),
        (
            4,
            {"parallel": {"tp": 2, "pp": 2}, "model.recompute": ["visual"], "model.visual_activation_offloading": True},
            None,
        ),
        (
            8,
            {"parallel": {"tp": 2, "pp": 2, "sequence_parallel": False}, "model.freeze.patterns": ["model", "lm_head"]},
            "language|lm_head",
        ),
    ],
)
def test_parity_with_images_and_text_in_one_pack(bench, world, more, frozen):
    settings, rows = pictured(bench)
    run, model = bench.train(settings | PROBE | more, world), load_start(settings)
    assert_step_matches(run, model, reference_loss(model, rows), frozen, 5e-5)
    assert (run / "final/preprocessor_config.json").exists()


@pytest.mark.cuda
def test_images_on_the_gpu(bench):
    settings, rows = pictured(bench)
    run = bench.train(settings | PROBE | ON_GPU | {"model.visual_activation_offloading": True})
    model = load_start(settings)
    assert_step_matches(run, model, reference_loss(model, rows), tolerance=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_images_in_bf16_are_as_precise_as_transformers(bench, device):
    settings, rows = pictured(bench)
    more = {"run.device": device, "run.precision": "bf16", "model.visual_activation_offloading": True}
    assert_step_as_precise_as_transformers(bench.train(settings | PROBE | more), settings["model.path"], rows)


def test_a_step_without_images_leaves_nothing_behind_for_the_next(bench):
    """Two micro-batches on each rank. The first step never reaches the vision encoder's weights."""
    settings, _ = pictured(bench, [[]] * 4 + [[(8, 8)]] * 4)
    settings |= {"train.batch_size": 4, "data.packing": False, "optim.name": "sgd", "optim.lr": 0.1}
    expected = bench.train(settings)
    assert_same_weights(bench.train(settings, 2) / "final", expected / "final", atol=1e-6)


def test_lora_on_both_towers_loads_in_peft_and_merges(bench):
    settings, rows = pictured(bench)
    settings["model.lora.path"] = bench.zoo.adapter(settings["model.path"])
    run, model = bench.train(settings | PROBE | {"parallel.tp": 2}, 2), load_start(settings)
    assert_step_matches(run, model, reference_loss(model, rows), tolerance=5e-5)
    command("convert", "to-hf", settings["model.lora.path"], bench.folder / "merged", "--merge")
    torch.testing.assert_close(
        *(target_logits(m, rows)[0] for m in (load_reference(bench.folder / "merged"), model)), atol=1e-4, rtol=0
    )


def test_a_teacher_sees_the_images_and_the_cache_is_keyed_by_their_content(bench):
    settings, rows = pictured(bench)
    settings |= {
        "teacher.path": bench.zoo("qwen2_5_vl", 1),
        "teacher.top_k": 8,
        "teacher.cache": bench.folder / "cache",
    }
    fill_cache(load_config(bench.config(settings)))
    model, teacher = load_start(settings), load_reference(settings["teacher.path"])
    assert_step_matches(bench.train(settings | PROBE), model, reference_loss(model, rows, teacher, 8), tolerance=1e-3)
    draw_noise(bench.folder / "2-0.png", (13, 30), seed=9)
    assert "missing 1 of the 4 samples" in bench.refused(settings)
    assert "needs a vision encoder" in bench.refused(settings | {"teacher.path": bench.zoo(), "teacher.cache": None})


def test_visual_lr(bench):
    settings = pictured(bench)[0]
    before = stored(settings["model.path"])
    after = stored(bench.train(settings | {"optim": {"lr": 0, "visual_lr": 0.1}}) / "final")
    assert all(torch.equal(before[name], after[name]) != name.startswith("visual.") for name in before)


def test_the_sampler_takes_image_prompts(bench):
    settings, rows = pictured(bench)
    output, model = bench.folder / "answers.jsonl", load_start(settings)
    command(
        "generate",
        settings["model.path"],
        "--prompts",
        settings["data.train"],
        "--output",
        output,
        "--max-new-tokens",
        8,
        "run.device=cpu",
    )
    for row, written in zip(rows, map(json.loads, output.read_text().splitlines()), strict=True):
        prompt = row["input_ids"][: row["labels"].count(-100) - 1]
        ids = model.generate(
            **model_inputs(row | {"input_ids": prompt}), max_new_tokens=8, do_sample=False, eos_token_id=[2, 4]
        )
        assert written["completion"][0]["content"] == make_tokenizer().decode(
            ids[0, len(prompt) :], skip_special_tokens=True
        )
    rollouts = {"rollout": {"mode": "colocated", "max_new_tokens": 9}, "teacher.path": bench.zoo("qwen2_5_vl", 1)}
    run = bench.train(settings | rollouts | {"loss.gold_ce_weight": 1, "parallel": {"tp": 2, "pp": 2}}, 4)
    assert metric_rows(run)[0]["logprob_gap"] < 1e-5


def _opens_images(path):
    store.HEAD_START_SECONDS = HUNG_SECONDS
    opened, original = [], PIL.Image.open
    PIL.Image.open = lambda *arguments: (opened.append(1), original(*arguments))[1]
    train_file(path)
    return bool(opened)


def test_only_the_first_stage_opens_images(bench):
    assert run_ranks(3, _opens_images, bench.config(pictured(bench)[0] | {"parallel.pp": 3})) == [True, False, False]


def test_truncation_never_cuts_through_an_image(bench):
    settings, (row, _) = pictured(bench, [[(8, 8), (12, 12)], []])
    first, second = (
        index
        for index in range(60)
        if row["input_ids"][index - 1 : index + 1] == [make_tokenizer().vocab["["], IMAGE_TOKEN]
    )
    for limit, length, kept in ((first + 2, first, 0), (second + 8, second, 1), (second + 10, second + 10, 2)):
        dataset = read_splits(bench, settings | {"model.max_seq_len": limit, "data.train_on": "all"}).datasets["train"]
        assert (dataset.lengths[0], len(dataset.images(0))) == (length, kept) and IMAGE_TOKEN not in dataset.labels(0)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["absent.png"]}, "absent.png: No such file"),
        ({"images": ["text.png"]}, "text.png: it is not an image"),
        ({"images": ["cut.png"]}, "cannot read the image"),
        ({"images": ["large.png"]}, "more than the limit of 1,000 pixels"),
        ({"images": ["good.png"] * 2}, "2 images, but 1 image placeholders"),
        ({"images": []}, "0 images, but 1 image placeholders"),
        ({"images": [{"bytes": ""}]}, "a list of paths"),
    ],
)
def test_a_bad_image_is_named_by_file_and_line(bench, monkeypatch, row, message):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    for name, size in (("good", 8), ("cut", 20), ("large", 40)):
        draw_noise(bench.folder / f"{name}.png", (size, size))
    for name in ("cut", "large"):  # the large one could not be decoded, so it is refused before that
        os.truncate(bench.folder / f"{name}.png", 200)
    (bench.folder / "text.png").write_text("hello")
    path = bench.file([{"messages": chat(1), "images": ["good.png"]}, {"messages": chat(1)} | row])
    refused = bench.refused({"model.path": bench.zoo("qwen2_5_vl"), "data.train": path})
    assert refused.startswith(f"{path}:2: ") and message in refused
    assert "text alone" in bench.refused({"data.train": path})


def test_a_tiny_model_learns_to_name_the_colour_of_a_shape(bench):
    rng, rows = random.Random(0), []
    for number in range(150):
        colour, picture = ["red", "blue", "green"][number % 3], PIL.Image.new("RGB", (8, rng.choice([8, 12])), "white")
        draw, (x, y) = PIL.ImageDraw.Draw(picture), (rng.randrange(3), rng.randrange(3))
        rng.choice([draw.ellipse, draw.rectangle])((x, y, x + rng.randint(4, 6), y + rng.randint(4, 6)), colour)
        picture.save(bench.folder / f"{number}.png")
        rows.append({"prompt": "?", "completion": colour, "images": [f"{number}.png"]})
    settings = {
        "model.path": bench.zoo("qwen2_5_vl", num_hidden_layers=1),
        "data.train": bench.file(rows[:120]),
        "data.val": bench.file(rows[120:]),
    }
    settings |= {
        "train": {"steps": 80, "batch_size": 9, "micro_batch_tokens": 999, "eval_first": True},
        "optim.lr": 0.01,
    }
    run = bench.train(settings | {"eval": {"metrics": ["exact_match"], "max_new_tokens": 6}})
    before, after = (row["val_exact_match"] for row in metric_rows(run, "val_loss"))
    assert before < 0.4 and after > 0.9


@pytest.mark.parametrize(("world", "layout"), [(1, {}), (2, {"parallel.cp": 2})])
def test_rows_share_an_image_only_if_its_content_is_the_same(bench, world, layout):
    settings, rows = pictured(bench, [[(13, 30)]] * 3, "qwen3_vl")
    shutil.copy(bench.folder / "0-0.png", bench.folder / "2-0.png")
    rows[2]["pictures"] = rows[0]["pictures"]
    run = bench.train(settings | layout | PROBE | {"train.batch_size": 3}, world)
    model = load_start(settings)
    assert_step_matches(run, model, reference_loss(model, rows), tolerance=1e-4)
    (row,) = metric_rows(run)
    assert 0.5 < row["computed_tokens"] / row["tokens"] < 0.65  # two of the three images
