"""The forms in which the makers of expert models publish them."""

import copy
import json
import math
import random

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.checkpoint.hf.weight_formats import dequantize_fp8, unpack_mxfp4
from stillhouse.core.checkpoint.tensors import FilePiece, list_tensors
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.transformer import weight_shapes
from tests.support.models import edited
from tests.support.runs import refusal, stored

GATE_UP = "model.layers.0.mlp.experts.gate_up_proj"
DOWN = "model.layers.0.mlp.experts.down_proj"


def weights_of(folder):
    return open_model(str(folder), None, "model.path").weights()


@pytest.fixture
def mxfp4(zoo, tmp_path):
    """A folder in MXFP4, and its tensors as transformers unpacks them."""
    source = zoo("gpt_oss", hidden_size=32, intermediate_size=96, num_hidden_layers=2)
    folder = edited(source, tmp_path / "mxfp4", quantization_config={"quant_method": "mxfp4"})
    plain = stored(source)
    packed = dict(plain)
    torch.manual_seed(0)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(118, 124, blocks.shape[:3], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales).float()
    save_file(packed, folder / "model.safetensors")
    return folder, plain


def test_mxfp4_loads_on_ranks_that_cut_through_its_blocks_and_is_exported_unpacked(bench, mxfp4):
    folder, plain = mxfp4
    settings = {"model.path": folder, "teacher.path": folder, "optim.name": "none", "parallel.tp": 2}
    run = bench.train(settings, 2)
    torch.testing.assert_close(stored(run / "final"), plain, atol=0, rtol=0)
    assert "quantization_config" not in (run / "final/config.json").read_text()


def test_a_slice_of_mxfp4_reads_only_its_own_blocks(mxfp4, monkeypatch):
    folder, plain = mxfp4
    copy_to = FilePiece.copy_to
    read = []
    monkeypatch.setattr(FilePiece, "copy_to", lambda *call: read.append(call[1].numel()) or copy_to(*call))
    values = weights_of(folder)[DOWN].read_into(torch.empty(1, 20, 5), (2, 40, 3))
    assert torch.equal(values, plain[DOWN][2:3, 40:60, 3:8])
    assert read == [5 * 16, 5]  # one block for each of five outputs, and their scales


@pytest.fixture
def quantized(tmp_path):
    """A lazy tensor of each quantized form, with its values in fp32 as transformers dequantizes them."""
    torch.manual_seed(0)
    tensors = {
        "mxfp4_blocks": torch.randint(256, (3, 20, 3, 16), dtype=torch.uint8),
        "mxfp4_scales": torch.randint(2, 253, (3, 20, 3), dtype=torch.uint8),
    }
    expected = {"mxfp4": convert_moe_packed_tensors(tensors["mxfp4_blocks"], tensors["mxfp4_scales"]).float()}
    for name, shape, scales_shape in [
        ("matrix", (24, 48), (6, 3)),
        ("stack", (3, 8, 32), (3, 2, 2)),
        ("whole", (9, 20), ()),
    ]:
        values = tensors[name] = (torch.randn(shape) * 50).to(torch.float8_e4m3fn)
        scales = tensors[f"{name}_scale_inv"] = torch.rand(scales_shape)
        expected[name] = Fp8Dequantize(None)._dequantize_one(values, scales if scales.ndim else scales.view(1, 1))
    save_file(tensors, tmp_path / "model.safetensors")
    listed = list_tensors(tmp_path / "model.safetensors")
    whole = {name: listed.pop(name) for name in ("whole", "whole_scale_inv")}
    lazy = dequantize_fp8(unpack_mxfp4(listed), [4, 16]) | dequantize_fp8(whole, None)
    return [(lazy[name], values) for name, values in expected.items()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_any_block_of_a_quantized_tensor_has_the_bits_that_transformers_gives(quantized, device):
    draw = random.Random(0)
    for lazy, expected in quantized:
        for dtype in [torch.float32, torch.bfloat16] * 10:
            region = tuple(slice(*sorted(draw.sample(range(extent + 1), 2))) for extent in lazy.shape)
            target = torch.empty(lazy.shape, dtype=dtype, device=device)[region]
            lazy.read_into(target, tuple(span.start for span in region))
            assert torch.equal(target.cpu(), expected[region].to(dtype))


def test_only_the_stored_bytes_travel_to_the_device(quantized, monkeypatch):
    sent = []
    monkeypatch.setattr(FilePiece, "copy_to", lambda piece, target, region: sent.append(target))
    for lazy, _ in quantized:
        sent.clear()
        target = lazy.read_into(torch.empty(lazy.shape, dtype=torch.bfloat16, device="meta"), (0,) * len(lazy.shape))
        assert all(part.is_meta for part in sent) and 0 < sum(part.nbytes for part in sent) < 0.6 * target.nbytes


def test_damaged_mxfp4_is_refused_by_name(mxfp4):
    folder, _ = mxfp4
    packed = stored(folder)
    save_file(packed | {f"{GATE_UP}_scales": packed[f"{DOWN}_scales"].clone()}, folder / "model.safetensors")
    assert f"{GATE_UP}_blocks is [4, 192, 1, 16]" in refusal(weights_of, folder)
    del packed[f"{GATE_UP}_scales"]
    save_file(packed, folder / "model.safetensors")
    assert f"has no {GATE_UP}_scales" in refusal(weights_of, folder)


def test_block_fp8_with_a_multi_token_prediction_layer(bench, caplog):
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
    source = bench.zoo("deepseek_v3")
    folder = edited(source, bench.folder / "fp8", quantization_config=quantization, num_nextn_predict_layers=1)
    plain = stored(source)
    packed = dict(plain)
    for name in [name for name in plain if "proj" in name]:
        height, width = plain[name].shape
        scales = packed[f"{name}_scale_inv"] = torch.rand(-(-height // 8), -(-width // 8)) / 100 + 0.005
        spread = torch.kron(scales, torch.ones(8, 8))[:height, :width]
        packed[name] = (plain[name] / spread).to(torch.float8_e4m3fn)
        plain[name] = packed[name].float() * spread
    packed |= {name.replace("layers.3.", "layers.4."): packed[name].clone() for name in packed if "layers.3." in name}
    plain |= {name.replace("layers.3.", "layers.4."): plain[name] for name in plain if "layers.3." in name}
    plain |= {name: plain[name].bfloat16() for name in plain if "layers.4." in name and "proj" in name}
    plain["model.layers.4.eh_proj.weight"] = packed["model.layers.4.eh_proj.weight"] = torch.randn(24, 48)
    save_file(packed, folder / "model.safetensors")

    run = bench.train({"model.path": folder, "optim.name": "none"})

    torch.testing.assert_close(stored(run / "final"), plain, atol=0, rtol=0)
    assert json.loads((run / "final/config.json").read_text())["num_nextn_predict_layers"] == 1
    assert "does not use" not in caplog.text


# The entries of each model's config.json that differ from transformers' defaults, in the makers' own spelling.
PUBLISHED = {
    "openai/gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "experts_per_token": 4,
        "initial_context_length": 4096,
        "pad_token_id": 199999,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    },
    "zai-org/GLM-4.5-Air": {
        "model_type": "glm4_moe",
        "attention_bias": True,
        "head_dim": 128,
        "num_nextn_predict_layers": 1,
        "pad_token_id": 151329,
        "partial_rotary_factor": 0.5,
        "rope_scaling": None,
        "rope_theta": 1000000,
    },
    "deepseek-ai/DeepSeek-V3": {
        "model_type": "deepseek_v3",
        "aux_loss_alpha": 0.001,
        "ep_size": 1,
        "max_position_embeddings": 163840,
        "moe_layer_freq": 1,
        "num_nextn_predict_layers": 1,
        "rope_theta": 10000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40,
            "beta_fast": 32,
            "beta_slow": 1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
        },
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    },
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_transformers_model(name):
    spec = read_spec(PUBLISHED[name], name)
    config = AutoConfig.for_model(**copy.deepcopy(PUBLISHED[name]))
    with torch.device("meta"):
        reference = AutoModelForCausalLM.from_config(config)
    size = sum(map(math.prod, weight_shapes(spec).values()))
    assert size == sum(tensor.numel() for tensor in reference.state_dict().values())
    attention = spec.layer_specs[-1].mixer
    rotary = type(reference.model.rotary_emb)(config)
    assert attention.scale == pytest.approx(reference.model.layers[-1].self_attn.scaling)
    assert attention.rope.magnitude == pytest.approx(rotary.attention_scaling)
    torch.testing.assert_close(torch.tensor(attention.rope.frequencies), rotary.inv_freq, atol=0, rtol=1e-6)
