"""`stillhouse prune`, as a user runs it."""

import json
import re

import pytest
import torch

from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.commands import prune as pruning
from stillhouse.core.pruning.configs import ConfigCutter
from stillhouse.core.pruning.record import read_record
from stillhouse.core.pruning.search import shape_for
from stillhouse.tools import prune as tool
from tests.support.commands import command
from tests.support.models import edited
from tests.support.oracle import load_reference, reference_loss, target_logits
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_weights, refusal
from tests.support.tiny import token_rows

ROWS = token_rows(9)


@pytest.fixture
def arguments(bench, tmp_path):
    data = bench.file(ROWS)

    def make(model, flags="", out="out"):
        return [str(model), str(tmp_path / out), "--data", str(data), "run.device=cpu", "--samples=5", *flags.split()]

    return make


@torch.no_grad()
def kl_between(original, pruned, rows):
    return float(reference_loss(load_reference(pruned), rows, teacher=load_reference(original)))


def test_prints_the_parameters_and_the_held_out_kl_that_transformers_finds(zoo, arguments, tmp_path, caplog):
    command("prune", *arguments(zoo("gemma2"), "--layers 3 --mlp-width 20 --hidden 18 --heads 3"))
    printed = caplog.text
    pruned = load_reference(tmp_path / "out")
    assert (pruned.config.num_hidden_layers, pruned.config.intermediate_size) == (3, 20)
    assert (pruned.config.hidden_size, pruned.config.num_attention_heads) == (18, 3)
    assert f"parameters: {pruned.num_parameters():,} " in printed
    kl = float(re.search(r"KL from the original: ([\d.]+) .* 4 held-out", printed)[1])
    assert kl == pytest.approx(kl_between(zoo("gemma2"), tmp_path / "out", ROWS[5:]), abs=1e-4)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (zoo("gemma2") / "tokenizer.json").read_bytes()


def test_pruning_nothing_changes_nothing(zoo, arguments, tmp_path):
    command("prune", *arguments(zoo("qwen3_5"), "--layers 4"))
    assert_same_weights(zoo("qwen3_5"), tmp_path / "out")
    configs = [json.loads((folder / "config.json").read_text()) for folder in (zoo("qwen3_5"), tmp_path / "out")]
    assert configs[0] == configs[1]
    assert read_record(tmp_path / "out").kl < 1e-6


@torch.no_grad()
def test_an_adapter_is_merged_first(zoo, arguments, tmp_path):
    adapter = zoo.adapter(zoo())
    command("prune", *arguments(adapter))
    expected, _ = target_logits(load_reference(adapter), ROWS)
    torch.testing.assert_close(target_logits(load_reference(tmp_path / "out"), ROWS)[0], expected, atol=1e-4, rtol=0)


def test_parameters_chooses_the_shape_with_the_lowest_kl(zoo, arguments, tmp_path, caplog):
    command("prune", *arguments(zoo(), "--parameters 14.5k --heads 6"))
    tried = re.findall(r"tried (.*): ([\d,]+) parameters, KL ([\d.]+)", caplog.text)
    assert len({flags for flags, _, _ in tried}) == len(tried) > 3
    assert all("--heads 6" in flags and int(count.replace(",", "")) <= 14_500 for flags, count, _ in tried)
    assert 13_000 < load_reference(tmp_path / "out").num_parameters() <= 14_500
    lowest = min(float(kl) for _, _, kl in tried)
    assert kl_between(zoo(), tmp_path / "out", ROWS[5:]) == pytest.approx(lowest, abs=1e-4)


@pytest.mark.parametrize(("flags", "multiple"), [("", 32), ("--multiple-of 48", 48)])
def test_parameters_keeps_widths_that_the_blocks_divide(zoo, arguments, caplog, flags, multiple):
    sizes = {"hidden_size": 96, "intermediate_size": 290, "num_attention_heads": 12, "num_key_value_heads": 2}
    command("prune", *arguments(zoo("qwen3", **sizes), f"--parameters 350k --layers 4 {flags}"))
    tried = [dict(re.findall(r"--([\w-]+) (\d+)", line)) for line in caplog.messages if line.startswith("tried")]
    widths = {
        int(shape[name]) * (8 if name == "heads" else 1) for shape in tried for name in ("hidden", "mlp-width", "heads")
    }
    assert len(widths) > 3 and all(width % multiple == 0 for width in widths)


def test_multiple_of_lowers_the_given_widths_and_the_others(zoo, arguments, tmp_path):
    command("prune", *arguments(zoo("qwen3"), "--hidden 20 --multiple-of 16"))
    config = load_reference(tmp_path / "out").config
    assert (config.hidden_size, config.intermediate_size, config.num_attention_heads) == (16, 32, 6)


def test_a_size_that_the_blocks_rule_out_is_still_reached(zoo, arguments, tmp_path, caplog):
    command("prune", *arguments(zoo(), "--parameters 9k --layers 4"))
    assert "will not go into four bits" in caplog.text and load_reference(tmp_path / "out").num_parameters() <= 9000


def prune_and_count(*launches):
    """The most parameters that this rank has held, in each launch."""
    held = []
    load_weights = pruning.load_weights

    def counting(model, tensors):
        held[-1] = max(held[-1], sum(weight.numel for weight in model.weights))
        load_weights(model, tensors)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pruning, "load_weights", counting)
        for launch in launches:
            held.append(0)
            tool.main(launch)
    return held


def test_every_layout_gives_what_one_process_does(zoo, arguments, tmp_path):
    model = zoo("qwen3_moe")
    flags = "--layers 3 --hidden 16 --heads 3 --mlp-width 20 --experts 2 --expert-width 7 train.micro_batch_tokens=25"
    (whole,) = prune_and_count(arguments(model, flags))
    layouts = ["", "parallel.tp=2 parallel.ep=2", "parallel.pp=2 parallel.zero=3"]
    launches = [arguments(model, f"{flags} {layout}", f"out-{number}") for number, layout in enumerate(layouts)]
    for held in run_ranks(4, prune_and_count, *launches):
        assert max(held) < 0.6 * whole
    for number in range(len(layouts)):
        assert_same_weights(tmp_path / "out", tmp_path / f"out-{number}")
        assert read_record(tmp_path / f"out-{number}").kl == pytest.approx(read_record(tmp_path / "out").kl, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "sizes", "nearest"),
    [
        ("llama", {"heads": 4}, {"heads": 3}),  # its 3 KV heads stay
        ("llama", {"hidden": 20, "layers": 2}, {"layers": 2, "hidden": 18}),  # its 6 heads must divide it
        ("gpt2", {"hidden": 15}, {"hidden": 16, "heads": 2}),  # a head is hidden / heads
        ("mixtral", {"experts": 1}, {"experts": 2}),  # each token takes two
    ],
)
def test_a_shape_that_the_config_cannot_express_is_refused_with_the_nearest(zoo, family, sizes, nearest):
    cutter = ConfigCutter(open_model(str(zoo(family)), None, "MODEL"))
    message = refusal(shape_for, cutter, sizes)
    assert f"A {family} config cannot express" in message
    assert message.endswith(" ".join(f"--{name} {size}" for name, size in nearest.items()))
    shape_for(cutter, nearest)


def test_a_layer_stays_if_the_others_would_lose_their_settings(zoo, tmp_path):
    folder = edited(zoo("gpt2"), tmp_path / "scaled", scale_attn_by_inverse_layer_idx=True)
    cutter = ConfigCutter(open_model(str(folder), None, "MODEL"))
    assert shape_for(cutter, {"layers": 3}, least_useful_first=[1, 0, 3, 2]).kept_layers == (0, 1, 2)


def test_a_hybrid_keeps_an_attention_layer(zoo):
    cutter = ConfigCutter(open_model(str(zoo("qwen3_5_text")), None, "MODEL"))
    assert shape_for(cutter, {"layers": 2}, least_useful_first=[1, 3, 0, 2]).kept_layers == (2, 3)


def test_heads_take_their_own_keys_and_values_along(zoo, arguments, tmp_path):
    command("prune", *arguments(zoo("gpt2"), "--hidden 16 --heads 2"))
    channels = read_record(tmp_path / "out").kept_hidden
    before, after = (load_reference(folder).transformer.h[2].attn for folder in (zoo("gpt2"), tmp_path / "out"))
    out_by_head = before.c_proj.weight[:, channels].view(3, 8, 16)
    heads = [head for head in range(3) if (after.c_proj.weight.view(2, 8, 16) == out_by_head[head]).all(2).any()]
    assert torch.equal(after.c_attn.weight, before.c_attn.weight[channels].view(16, 3, 3, 8)[:, :, heads].flatten(1))


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", "--experts 2", "--experts: this llama model has no experts"),
        ("llama", "--layers 5", "--layers must be from 1 to the model's 4, not 5"),
        ("llama", "--parameters 10", "is out of reach: the smallest shape that is tried"),
        ("llama", "--parameters 4x", "not a number of parameters"),
        ("llama", "--multiple-of 32", "--multiple-of 32 needs --hidden of at least 32, not 24"),
        ("llama", "optim.lr=1", "Pruning does not read optim.lr"),
        ("gemma4", "--hidden 12", "vision encoder.*Leave out --hidden"),
    ],
)
def test_bad_requests_are_refused_before_anything_runs(zoo, arguments, tmp_path, capsys, family, flags, message):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.delattr(pruning, "load_weights")
        command("prune", *arguments(zoo(family), flags))
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


def test_says_so_when_nothing_is_left_to_hold_out_and_never_overwrites(zoo, arguments, capsys, caplog):
    command("prune", *arguments(zoo(), "--layers 3 --samples 9"))
    assert re.search("No sample is left to hold out.*on 9 ranking samples", caplog.text, re.DOTALL)
    with pytest.raises(SystemExit):
        command("prune", *arguments(zoo(), "--layers 2"))
    assert "exists and is not empty" in capsys.readouterr().err
