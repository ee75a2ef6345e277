import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from stillhouse.core.checkpoint.models import open_model
from tests.support.models import build_model, packed_logits
from tests.support.oracle import load_reference
from tests.support.runs import refusal, stored
from tests.support.tiny import FAMILIES, MULTIMODAL, NEWER_FAMILIES, make_model

ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
VARIANTS = [(family, {}) for family in FAMILIES | NEWER_FAMILIES | MULTIMODAL] + [
    ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": []}),
    ("llama", {"rope_parameters": {"rope_theta": 100.0, **LLAMA3}, "head_dim": 16}),
    ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, **ORIGINAL}, "head_dim": 16}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "hidden_act": "gelu"}),
    ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True, "n_inner": 20}),
    ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False, "activation_function": "relu"}),
]
DOCUMENTS = [torch.arange(3, 14), torch.tensor([5]), torch.arange(50, 20, -1)]


def assert_same_logits(folder, reference=None):
    reference = load_reference(reference or folder)
    expected = torch.cat([reference(document[None]).logits[0] for document in DOCUMENTS])
    torch.testing.assert_close(packed_logits(build_model(folder), DOCUMENTS), expected, atol=2e-5, rtol=1e-5)


def edited(source, target, drop=(), **changes):
    shutil.copytree(source, target)
    config = json.loads((target / "config.json").read_text()) | changes
    (target / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in drop}))
    return target


@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_logits_and_gradients_match_transformers(bench, family, changes):
    folder = bench.zoo(family, **changes)
    assert_same_logits(folder)
    bench.check_parity({"model.path": folder})


@pytest.mark.parametrize("family", FAMILIES | NEWER_FAMILIES | MULTIMODAL)
def test_export_of_an_unchanged_model_is_bit_equal(bench, family):
    run = bench.train({"model.path": bench.zoo(family), "optim.name": "none"})
    source, exported = stored(bench.zoo(family)), stored(run / "final")
    assert source.keys() == exported.keys()
    assert all(torch.equal(source[name], exported[name]) for name in source)


@pytest.mark.parametrize("family", FAMILIES | NEWER_FAMILIES)
def test_documents_do_not_see_each_other(zoo, family):
    model = build_model(zoo(family))
    before, after = (packed_logits(model, [first, DOCUMENTS[2]]) for first in (DOCUMENTS[0], DOCUMENTS[0] + 7))
    torch.testing.assert_close(
        before[11:], after[11:], atol=1e-5 * (family in NEWER_FAMILIES), rtol=0
    ) and not torch.equal(before[:11], after[:11])


@pytest.mark.parametrize("scaling", [None, LLAMA3, {"type": "yarn", **ORIGINAL}])
def test_config_as_transformers_4_wrote_it(zoo, tmp_path, scaling):
    kind = {"rope_type": (scaling or {}).get("rope_type") or (scaling or {}).get("type", "default")}
    new = zoo(head_dim=16, rope_parameters={"rope_theta": 50.0, **(scaling or {}), **kind})
    old = {"rope_theta": 50.0, "rope_scaling": scaling, "torch_dtype": "float32"}
    assert_same_logits(edited(new, tmp_path / "old", drop=["rope_parameters", "dtype"], **old), new)


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_windows_without_layer_types(zoo, tmp_path, family):
    assert_same_logits(edited(zoo(family), tmp_path / "old", drop=["layer_types"]), zoo(family))


def test_sharded_checkpoint(tmp_path):
    make_model("qwen3").save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_logits(tmp_path)
    next(tmp_path.glob("model-00002*")).unlink()
    assert "model-00002" in refusal(build_model, tmp_path)


def test_gpt2_as_it_was_published(zoo, tmp_path):
    folder = edited(zoo("gpt2"), tmp_path / "gpt2")
    tensors = {name.removeprefix("transformer."): value for name, value in stored(folder).items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, folder / "model.safetensors")
    assert_same_logits(folder, zoo("gpt2"))


def test_pickled_weights_load_as_tensors_only(zoo, tmp_path):
    folder = edited(zoo(), tmp_path / "old")
    (folder / "model.safetensors").unlink()
    torch.save(load_reference(zoo()).state_dict(), folder / "pytorch_model.bin")
    assert_same_logits(folder, zoo())
    torch.save({"not a tensor": shutil.Error()}, folder / "pytorch_model.bin")
    assert "objects besides tensors" in refusal(build_model, folder)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"model_type": "mamba"}, "mamba"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"rope_scaling": {"type": "longrope", "factor": 2.0}}, "longrope"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("llama", {"hidden_act": "mish"}, "hidden_act"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(zoo, tmp_path, family, changes, named):
    assert named in refusal(open_model, str(edited(zoo(family), tmp_path / "model", **changes)), None, "model.path")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_hidden_layers": 5}, "no tensor model.layers.4"),
        ({"intermediate_size": 40}, "[40, 24]"),
        ({"tie_word_embeddings": True}, "different values"),
    ],
)
def test_weights_that_contradict_the_config_are_refused(zoo, tmp_path, changes, named):
    assert named in refusal(build_model, edited(zoo("mistral"), tmp_path / "model", **changes))


def test_truncated_weights_are_named(zoo, tmp_path):
    path = edited(zoo(), tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert str(path) in refusal(build_model, path.parent)
