"""Random weights, new tokens, dropout, built-in tasks, cuts and four-bit bases."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from stillhouse.core.checkpoint.hf.models import random_model
from stillhouse.core.checkpoint.hf.pretrained import load_weights
from stillhouse.core.model.families.named_sizes import SIZES
from stillhouse.core.model.memory.quantize import store_quantized
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.parallel.dropout import ForwardMode
from tests.support.data import marked, read_splits, texts
from tests.support.models import build_model
from tests.support.oracle import load_reference, reference_loss
from tests.support.runs import ON_GPU, PROBE, assert_same_weights, assert_step_matches, metric_rows, refusal, stored
from tests.support.tiny import token_rows

RANDOM = {"model.init": "random", "optim.name": "none"}
DROPOUT = {"embedding": 0.1, "attention": 0.2, "residual": 0.3}


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_5_moe_text"])
def test_random_weights_are_drawn_as_transformers_does_on_any_layout(bench, monkeypatch, family):
    settings = RANDOM | {"model.path": bench.zoo(family)}
    run = bench.train(settings)
    assert_same_weights(run / "final", bench.train(settings | {"parallel.tp": 2, "parallel.pp": 2}, 4) / "final")
    fresh = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(bench.zoo(family))).state_dict()
    other = load_reference(bench.train(settings | {"run.seed": 1}) / "final").state_dict()
    for name, values in load_reference(run / "final").state_dict().items():
        if values.ndim > 1 and values.numel() > 500:
            assert values.std() == pytest.approx(fresh[name].std().item(), rel=0.2) and not torch.equal(
                values, other[name]
            )
        elif values.ndim == 1 and "A_log" not in name:
            assert torch.equal(values, fresh[name]), name


@pytest.mark.parametrize("name", ["gpt2-tiny", "llama-tiny"])
def test_a_named_size_with_overrides_needs_no_download(bench, name):
    own = AutoConfig.for_model(**SIZES[name])
    assert own.bos_token_id is own.eos_token_id is None  # or transformers warns that they are past the vocabulary
    shape = {"width": 32, "depth": 2, "heads": 2, "context": 64}
    data = {"data.train": bench.file([{"text": "naïve"}]), "model.max_seq_len": 64}
    final = bench.train(RANDOM | data | {"model.path": name, "model.config": shape}) / "final"
    config, tokenizer = load_reference(final).config, AutoTokenizer.from_pretrained(final)
    assert (config.hidden_size, config.num_hidden_layers, config.max_position_embeddings, config.vocab_size) == (
        32,
        2,
        64,
        258,
    )
    assert (
        tokenizer.decode(tokenizer.encode("naïve ✓")) == "<|bos|>naïve ✓"
        and config.eos_token_id == tokenizer.eos_token_id
    )


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("gpt2-small", 124_439_808),
        ("smollm2-135m", 134_515_008),
        ("llama-3-8b", 8_030_261_248),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("qwen3.5-2b", 1_881_825_088),
        ("gpt-oss-20b", 20_914_757_184),
        ("gemma-2-2b", 2_614_341_888),
        ("gemma-4-e2b", 4_628_569_344 + 35),  # and the scale of each layer's output, which is a buffer
    ],
)
def test_named_sizes_have_the_published_parameter_counts(name, parameters):
    shapes = weight_shapes(random_model(name, None, "model.path", {}, 0).spec)
    assert name in SIZES and sum(torch.Size(shape).numel() for shape in shapes.values()) == parameters


@pytest.mark.parametrize("name", ["qwen3.5-2b", "gpt-oss-20b", "gemma-2-2b", "gemma-4-e2b"])
@pytest.mark.parametrize("depth", [5, 20])
def test_a_smaller_depth_keeps_the_first_layers(name, depth):
    whole = random_model(name, None, "model.path", {}, 0).spec
    assert random_model(name, None, "model.path", {"depth": depth}, 0).spec.layer_specs == whole.layer_specs[:depth]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_new_tokens_grow_the_embeddings_and_the_export_carries_them(bench, family):
    settings = {"model.path": bench.zoo(family), "model.add_tokens": ["<spare>", "<tool>"], "model.pad_token": "<pad>"}
    settings |= {"data.train": bench.file([{"text": "a<tool>b"}]), "optim.name": "none", "parallel.tp": 2}
    final = bench.train(settings, 2) / "final"
    before = load_reference(bench.zoo(family))
    after = load_reference(final)
    tokenizer = AutoTokenizer.from_pretrained(final)
    assert tokenizer.encode("<tool><pad>")[1:] == [61, 62] and after.config.pad_token_id == tokenizer.pad_token_id == 62
    for old, new in ((before.lm_head, after.lm_head), (before.model.embed_tokens, after.model.embed_tokens)):
        torch.testing.assert_close(new.weight, torch.cat([old.weight, old.weight.mean(0).expand(2, -1)]))
    assert ("lm_head.weight" in stored(final)) == (family == "mistral")


def test_embedding_and_residual_dropout_equal_gpt2s_under_the_same_masks(bench):
    rows, settings = token_rows(1), {"model.path": bench.zoo("gpt2"), "model.dropout": DROPOUT | {"attention": 0}}
    run, model = bench.train(settings | PROBE | {"data.train": bench.file(rows)}), load_reference(bench.zoo("gpt2"))
    places = [(model.transformer.drop, 0.1, "embedding 0")]
    for index, block in enumerate(model.transformer.h):
        places += [
            (block.attn.resid_dropout, 0.3, f"transformer.h.{index} 0 mixer"),
            (block.mlp.dropout, 0.3, f"transformer.h.{index} 0 mlp"),
        ]
    for module, rate, site in places:
        module.register_forward_hook(
            lambda _, __, x, rate=rate, site=site: ForwardMode((0, 1, 0, 0)).drop(x, rate, site)
        )
    assert_step_matches(run, model, reference_loss(model, rows))


@pytest.mark.parametrize(("family", "world", "parallel"), [("gemma2", 1, {}), ("llama", 4, {"tp": 2, "pp": 2})])
def test_recompute_replays_the_masks_and_evaluation_has_none(bench, family, world, parallel):
    rows = bench.file(token_rows())
    settings = {
        "model.path": bench.zoo(family),
        "model.dropout": DROPOUT,
        "parallel": parallel,
        "data.train": rows,
    } | PROBE
    plain = bench.train(settings | {"data.val": rows, "train.eval_first": True}, world)
    for parts in (["layer"], ["attn", "attn_down_proj", "mlp"]):
        assert_same_weights(bench.train(settings | {"model.recompute": parts}, world) / "final", plain / "final")
    exact = reference_loss(load_reference(bench.zoo(family)), token_rows()).item()
    only_attention = bench.train(settings | {"model.dropout": {"attention": 0.5}}, world)
    assert (
        metric_rows(plain, "val_loss")[0]["val_loss"] == pytest.approx(exact) != metric_rows(only_attention)[0]["loss"]
    )


ANSWERS = {
    "copy": lambda text: text,
    "reverse": lambda text: text[::-1],
    "sort": lambda text: "".join(sorted(text)),
    "max": max,
    "unique": lambda text: "".join(c for i, c in enumerate(text) if c not in text[:i]),
    "add": lambda text: str(sum(map(int, text.split("+")))),
}


def problems(bench, name, **data):
    settings = {f"data.{split}": f"task:{name}" for split in ("train", "val", "test")} | {"data.max_samples": 300}
    settings |= {"model.path": "llama-tiny", "model.init": "random"} | {f"data.{key}": v for key, v in data.items()}
    inputs = read_splits(bench, settings, ["train", "val", "test"])
    return [
        [text.removeprefix(f"<|bos|>{name} ").removesuffix("<|eos|>»").split("=«") for text in marked(inputs, split)]
        for split in inputs.datasets
    ]


@pytest.mark.parametrize("name", ANSWERS)
def test_tasks_are_right_and_their_splits_are_disjoint(bench, name):
    splits = problems(bench, name, options={"min_length": 2, "max_length": 3})
    assert all(answer == ANSWERS[name](question) for rows in splits for question, answer in rows)
    questions = [question for rows in splits for question, _ in rows]
    assert len(questions) == len(set(questions)) > 400 and len(set(map(len, questions))) > 1


def test_tasks_over_integers_and_their_seed(bench):
    options = {"symbols": "integers", "length": 4, "max_value": 500}
    rows = problems(bench, "sort", options=options)[0]
    assert all(
        sorted(map(int, question.split())) == list(map(int, answer.split())) and answer.count(" ") == 3
        for question, answer in rows
    )
    assert rows != problems(bench, "sort", options=options, seed=1)[0]
    assert "has no option max_value" in refusal(lambda: problems(bench, "add", options=options))
    assert "The tasks are" in refusal(problems, bench, "divide")


@pytest.mark.parametrize(("cut", "earliest"), [("random", 0), ("response", 6)])
def test_a_cut_moves_the_end_of_the_prompt(bench, cut, earliest):
    rows = [{"prompt": f"ask {n:02}", "completion": "abcd"} for n in range(99)]
    found = texts(bench, rows, chat_template="none", cut=cut, train_on="all")
    assert all(text.replace("«", "") == f"<s>{row['prompt']}abcd</s>»" for text, row in zip(found, rows, strict=True))
    places = {text.index("«") - len("<s>") for text in found}
    assert places == set(range(earliest, 11))
    assert texts(bench, rows[::-1], chat_template="none", cut=cut, train_on="all") == found[::-1]


def nf4_values(matrix):
    """bitsandbytes' codes and scales, multiplied out here."""
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(matrix.contiguous(), blocksize=64, quant_type="nf4")
    codes, size = torch.cat([packed >> 4, packed & 15], 1).flatten().long(), matrix.numel()
    return (state.code[codes[:size]] * state.absmax.repeat_interleave(64)[:size]).view(matrix.shape)


@pytest.mark.parametrize("shape", [(8, 128), (32, 32), (6, 96), (5, 16), (3, 7)])
@pytest.mark.parametrize("input_major", [False, True])
def test_four_bit_blocks_may_straddle_rows(shape, input_major):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    values = matrix.T.contiguous() if input_major else matrix
    weight = SimpleNamespace(shape=values.shape, numel=values.numel(), is_expert=False, shard=None)
    store_quantized(weight, values, input_major)
    unpacked = weight.unpack(weight.data)
    torch.testing.assert_close(unpacked.T if input_major else unpacked, nf4_values(matrix))


def test_memory_is_released_only_after_a_load_that_quantizes(zoo, monkeypatch):
    released = []
    monkeypatch.setattr("stillhouse.core.checkpoint.hf.pretrained.release_memory", released.append)
    model = build_model(zoo(), is_trainable=lambda name: False, quantized=True)
    load_weights(model, {})
    assert len(released) == 1


def rounded_to_nf4(source, target):
    tensors = stored(shutil.copytree(source, target))
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = nf4_values(tensors[name])
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.mark.parametrize(
    ("world", "more", "tolerance"),
    [(1, {}, 5e-5), (4, {"parallel.pp": 2}, 5e-5), pytest.param(1, ON_GPU, 1e-3, marks=pytest.mark.cuda)],
)
def test_qlora_and_a_four_bit_teacher_equal_peft_on_the_rounded_weights(bench, world, more, tolerance):
    if more is ON_GPU:
        pytest.importorskip("bitsandbytes")  # a GPU's image may lack it
    base = bench.zoo("mistral", intermediate_size=64)
    teacher = bench.zoo("qwen3_moe", moe_intermediate_size=16, intermediate_size=16)
    adapter = shutil.copytree(bench.zoo.adapter(base), bench.folder / "adapter")
    settings = {"model.path": base, "model.lora.path": adapter, "model.quantize": "nf4"}
    run = bench.train(settings | PROBE | more | {"teacher.path": teacher, "teacher.quantize": "nf4"}, world)
    rounded = str(rounded_to_nf4(base, bench.folder / "rounded"))
    for path in (adapter / "adapter_config.json", run / "final/adapter_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": rounded}))
    model, scorer = load_reference(adapter), load_reference(rounded_to_nf4(teacher, bench.folder / "teacher"))
    assert_step_matches(run, model, reference_loss(model, token_rows(), scorer), tolerance=tolerance)
    packed = [w for w in build_model(base, is_trainable=lambda name: False, quantized=True).weights if w.quantizable]
    bytes_per_value = 1 / 2 + 4 / 64  # a code for each, and a scale for each block
    assert sum(weight.data.nbytes for weight in packed) == sum(weight.numel for weight in packed) * bytes_per_value


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.path": "gpt2-small"}, "model.init=random"),
        ({"model.config": {"width": 8}}, "needs model.init=random"),
        (RANDOM | {"model.config": {"widht": 8}}, "has no widht"),
        (RANDOM | {"model.path": "gpt2-tiny", "model.config": {"width": 30}}, "do not divide"),
        ({"model.quantize": "nf4"}, "needs an adapter"),
    ],
)
def test_bad_settings(bench, settings, message):
    assert message in bench.refused(settings)


def test_four_bits_refuse_tensor_parallelism(bench, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "cannot serve tp=2" in bench.refused({"model.quantize": "nf4", "model.lora.rank": 2, "parallel.tp": 2})
