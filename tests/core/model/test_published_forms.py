"""The forms in which makers and older releases of transformers store a model, and those that are refused."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.transformer import weight_shapes
from tests.support.families.llama import LLAMA3, ORIGINAL
from tests.support.models import assert_same_logits, build_model, edited
from tests.support.oracle import load_reference
from tests.support.runs import assert_same_weights, refusal, stored
from tests.support.tiny import make_model

WEIGHTS = "model.safetensors"


def sizes(hidden, mlp, layers, heads, kv_heads, vocab):
    shape = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocab}
    return shape | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


def windowed(period, layers):
    return {"layer_types": (["sliding_attention"] * (period - 1) + ["full_attention"]) * (layers // period)}


# The keys of published configs that decide shapes, in their makers' spellings, and the billions of parameters that the
# makers state, without any vision or audio encoder.
PUBLISHED = {
    "gemma-3-4b-it": (
        3.88,
        {"model_type": "gemma3"},
        {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
        | {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
    ),
    "gemma-4-E2B-it": (
        4.63,
        {"model_type": "gemma4"},
        sizes(1536, 6144, 35, 8, 1, 262144)
        | windowed(5, 35)
        | {"global_head_dim": 512, "num_kv_shared_layers": 20, "use_double_wide_mlp": True},
    ),
    "gemma-4-26B-A4B-it": (
        25.2,
        {"model_type": "gemma4"},
        sizes(2816, 2112, 30, 16, 8, 262144)
        | windowed(6, 30)
        | {"attention_k_eq_v": True, "global_head_dim": 512, "num_global_key_value_heads": 2}
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
        | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
    ),
    "Devstral-Small-2-24B-Instruct": (
        23.6,
        {"model_type": "mistral3", "tie_word_embeddings": False},
        sizes(5120, 32768, 40, 32, 8, 131072) | {"model_type": "ministral3", "head_dim": 128},
    ),
    "Olmo-3.1-32B-Instruct": (
        32.2,
        None,
        sizes(5120, 27648, 64, 40, 8, 100278)
        | windowed(4, 64)
        | {"model_type": "olmo3", "max_position_embeddings": 65536, "rope_theta": 500000}
        | {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}},
    ),
    "Phi-4-mini-instruct": (
        3.84,
        None,
        sizes(3072, 8192, 32, 24, 8, 200064)
        | {"model_type": "phi3", "partial_rotary_factor": 0.75, "sliding_window": 262144, "tie_word_embeddings": True}
        | {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096, "full_attn_mod": 1}
        | {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}},
    ),
    "SmolLM3-3B": (
        3.08,
        None,
        sizes(2048, 11008, 36, 16, 4, 128256) | {"model_type": "smollm3", "rope_theta": 5e6, "rope_scaling": None},
    ),
    "granite-3.3-2b": (
        2.53,
        None,
        sizes(2048, 8192, 40, 32, 8, 49159)
        | {"model_type": "granite", "logits_scaling": 8.0, "tie_word_embeddings": True},
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_the_tensors_that_transformers_has(name):
    billions, outer, text = PUBLISHED[name]
    raw = outer | {"text_config": text} if outer else text
    spec = read_spec(raw, name)
    with torch.device("meta"):
        kind = AutoModelForImageTextToText if outer else AutoModelForCausalLM
        theirs = kind.from_config(AutoConfig.for_model(**raw)).state_dict()
    expected = {key: tuple(tensor.shape) for key, tensor in theirs.items() if not outer or "language_model" in key}
    expected["lm_head.weight"] = tuple(theirs["lm_head.weight"].shape)
    if spec.tied:
        del expected["lm_head.weight"]
    shapes = {spec.names.module_name(key): shape for key, shape in weight_shapes(spec).items()}
    assert shapes == expected
    assert sum(map(math.prod, shapes.values())) / 1e9 == pytest.approx(billions, rel=0.005)


def with_outer_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in drop}))
    return folder


@pytest.mark.parametrize("tied", [False, True])
def test_ministral_states_its_tying_only_in_the_text_config(zoo, tmp_path, tied):
    folder = edited(zoo("mistral3"), tmp_path / "model", tie_word_embeddings=tied)
    with_outer_config(folder, drop=["tie_word_embeddings"])
    if tied:
        save_file({key: value for key, value in stored(folder).items() if "lm_head" not in key}, folder / WEIGHTS)
    assert_same_logits(folder)


def test_fp8_with_one_scale_for_each_tensor(bench):
    folders = {name: edited(bench.zoo("mistral3"), bench.folder / name) for name in ("fp8", "plain")}
    packed, plain = stored(folders["fp8"]), stored(folders["plain"])
    projections = [name for name in plain if name.startswith("language_model") and name.endswith("proj.weight")]
    for number, name in enumerate(projections):
        scale = packed[f"{name}_scale_inv"] = torch.tensor(0.005 + number / 1000).reshape([1] * (number % 2))
        packed[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
        packed[name] = (plain[name] / scale).to(torch.float8_e4m3fn)
        plain[name] = packed[name].float() * scale
    save_file(packed, folders["fp8"] / WEIGHTS)
    save_file(plain, folders["plain"] / WEIGHTS)
    quantization = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    with_outer_config(folders["fp8"], quantization_config=quantization)
    run = bench.train({"model.path": folders["fp8"], "optim.name": "none"})
    assert_same_weights(run / "final", folders["plain"])


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_a_multimodal_checkpoint_under_transformers_own_names(bench, family):
    source = edited(bench.zoo(family), bench.folder / "source")
    load_reference(source).save_pretrained(source, save_original_format=False)
    assert "model.language_model.norm.weight" in stored(source)
    run = bench.train({"model.path": source, "optim.name": "none"})
    expected = load_reference(source).state_dict()
    torch.testing.assert_close(load_reference(run / "final").state_dict(), expected, atol=0, rtol=0)


def test_an_unknown_family_can_still_teach(zoo, tmp_path):
    message = refusal(open_model, str(edited(zoo(), tmp_path / "model", model_type="mamba")), None, "model.path")
    assert "'mamba'" in message and "teacher.engine=transformers" in message and "docs/extending.md" in message
    assert "model.family" in message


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
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"rope_scaling": {"type": "longrope", "factor": 2.0}}, "longrope"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ("llama", {"quantization_config": {"quant_method": "aqlm"}}, "aqlm"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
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
