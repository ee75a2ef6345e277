"""Checkpoints of bitsandbytes, compressed-tensors, GPTQ and AWQ, as teachers and under an adapter."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from stillhouse.core.model.memory.quantize import import_quantizer
from tests.core.checkpoint.hf.test_round_trips import weights_of, without_weights
from tests.support.commands import command
from tests.support.models import assert_same_logits, edited
from tests.support.oracle import load_reference, reference_loss, target_logits
from tests.support.runs import PROBE, assert_step_matches, metric_rows, refusal, stored
from tests.support.tiny import token_rows

WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
WIDE |= {"num_hidden_layers": 2}
GROUP = 32


def saved(model, source, target):
    model.save_pretrained(without_weights(source, target))
    return target


def with_weights(source, target, tensors, **config):
    folder = edited(source, target, **config)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def by_bitsandbytes(source, folder, **settings):
    """Returns the quantized folder, and one with the weights that transformers' quantized layers compute with."""
    library = import_quantizer()
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=BitsAndBytesConfig(**settings))
    quantized = saved(model, source, folder / "quantized")
    plain = stored(source)
    for name, weight in model.named_parameters():
        if hasattr(weight, "quant_state"):
            values = library.dequantize_4bit(weight.data, weight.quant_state)
            plain[name] = values.T if model.config.model_type == "gpt2" else values
        elif hasattr(weight, "SCB"):
            plain[name] = weight.data * weight.SCB[:, None] / 127
    return quantized, with_weights(source, folder / "plain", plain)


def by_compressed_tensors(source, folder, schemes):
    """`schemes` are the library's presets, each with its targets. Returns the folder, and one without quantization."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    model = load_reference(source).requires_grad_(False)
    groups = {name: preset_name_to_scheme(name, targets) for name, targets in schemes.items()}
    for scheme in groups.values():
        scheme.weights.group_size = scheme.weights.group_size and min(scheme.weights.group_size, GROUP)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    plain = stored(source)
    for name, module in model.named_modules():
        if arguments := getattr(getattr(module, "quantization_scheme", None), "weights", None):
            by_group = module.weight.view(*module.weight_scale.shape, -1)
            scale, zero = calculate_qparams(by_group.amin(-1), by_group.amax(-1), arguments)
            module.weight_scale.data = scale
            module.weight_zero_point.data = zero
            plain[f"{name}.weight"] = fake_quantize(module.weight, scale, zero, arguments)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    quantized = saved(model, source, folder / "quantized")
    compressor.update_config(quantized)
    return quantized, with_weights(source, folder / "plain", plain)


def packed(codes, bits, order=None):
    """Packs neighbours along the last axis into int32, the first of `order` into the lowest bits."""
    by_word = codes.numpy().astype(np.uint32).reshape(*codes.shape[:-1], -1, 32 // bits)
    words = sum(
        by_word[..., index] << np.uint32(bits * place) for place, index in enumerate(order or range(32 // bits))
    )
    return torch.from_numpy(words.astype(np.uint32).view(np.int32))


def by_hand(source, folder, method, bits=4, **settings):
    """Writes GPTQ's or AWQ's format, with random codes, zeros and, for GPTQ, groups in another order."""
    torch.manual_seed(0)
    tensors, plain = stored(source), stored(source)
    for name in [name for name in plain if name.endswith("proj.weight")]:
        module = name.removesuffix(".weight")
        outputs, inputs = tensors.pop(name).shape
        codes = torch.randint(2**bits, (inputs, outputs))
        zeros = torch.randint(2**bits, (inputs // GROUP, outputs))
        scales = tensors[f"{module}.scales"] = ((torch.rand(zeros.shape) + 1) * 0.1 / 2**bits).half()
        groups = (torch.randperm(inputs) if method == "gptq" else torch.arange(inputs)) // GROUP
        plain[name] = ((codes - zeros[groups]) * scales[groups]).T.float()
        if method == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            tensors |= {f"{module}.qweight": packed(codes, 4, order), f"{module}.qzeros": packed(zeros, 4, order)}
            continue
        offset = 0 if settings.get("checkpoint_format") == "gptq_v2" else packed(torch.ones(32 // bits), bits)
        tensors |= {f"{module}.qweight": packed(codes.T, bits).T, f"{module}.qzeros": packed(zeros, bits) - offset}
        tensors[f"{module}.g_idx"] = groups.int()
    quantization = {"quant_method": method, "bits": bits, "group_size": GROUP, **settings}
    quantized = with_weights(source, folder / "quantized", tensors, quantization_config=quantization)
    return quantized, with_weights(source, folder / "plain", plain)


FORMATS = {
    "nf4": (by_bitsandbytes, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
    "fp4": (by_bitsandbytes, {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}),
    "int8": (by_bitsandbytes, {"load_in_8bit": True}),
    "w4a16": (by_compressed_tensors, {"schemes": {"W4A16": ["Linear"]}}),
    "mixed": (by_compressed_tensors, {"schemes": {"W4A16_ASYM": ["Linear"], "W8A16": ["re:.*down_proj"]}}),
    "fp8-dynamic": (by_compressed_tensors, {"schemes": {"FP8_DYNAMIC": ["Linear"]}}),
    "gptq": (by_hand, {"method": "gptq", "desc_act": True}),
    "gptq-8": (by_hand, {"method": "gptq", "bits": 8, "checkpoint_format": "gptq_v2"}),
    "awq": (by_hand, {"method": "awq", "version": "gemm", "zero_point": True}),
}


def quantize(bench, name, family="llama", **changes):
    write, settings = FORMATS[name]
    return write(bench.zoo(family, **(changes or WIDE)), bench.folder, **settings)


@pytest.mark.parametrize("name", FORMATS)
def test_as_a_teacher_and_as_the_base_of_an_adapter(bench, name):
    quantized, plain = quantize(bench, name)
    adapter = shutil.copytree(bench.zoo.adapter(plain), bench.folder / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text()) | {"base_model_name_or_path": str(quantized)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    settings = {"model.path": adapter, "teacher.path": quantized, "teacher.engine": "native", "teacher.top_k": 0}
    run = bench.train(settings | PROBE | {"parallel.tp": 2}, world=2)
    model = load_reference(bench.zoo.adapter(plain))
    assert_step_matches(run, model, reference_loss(model, token_rows(), load_reference(plain)), tolerance=1e-4)

    command("convert", "to-hf", adapter, bench.folder / "merged", "--merge", "--dtype", "fp32")
    assert "quantization_config" not in json.loads((bench.folder / "merged/config.json").read_text())
    found, expected = (
        target_logits(each, token_rows())[0] for each in (load_reference(bench.folder / "merged"), model)
    )
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "engine"), [("nf4", "transformers"), ("w4a16", "transformers"), ("int8", "auto"), ("fp8-dynamic", "auto")]
)
def test_a_teacher_that_transformers_runs_stays_quantized_and_rounds_its_activations(bench, name, engine, caplog):
    quantized, _ = quantize(bench, name)
    rows = token_rows(1)
    run = bench.train(
        {
            "teacher.path": quantized,
            "teacher.engine": engine,
            "teacher.top_k": 0,
            "data.train": bench.file(rows),
            "train.batch_size": 1,
        }
    )
    expected = reference_loss(
        load_reference(bench.zoo()), rows, AutoModelForCausalLM.from_pretrained(quantized).requires_grad_(False)
    )
    assert metric_rows(run)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert "by transformers" in caplog.text


def test_gpt2_whose_matrices_the_quantizer_has_transposed(bench):
    quantized, plain = quantize(bench, "nf4", "gpt2", n_embd=32, n_head=2)
    assert_same_logits(quantized, plain)


def test_experts_that_the_quantizer_has_taken_out_of_their_stacks(bench):
    source = bench.zoo("qwen3_vl_moe")
    tensors = {name: tensor for name, tensor in stored(source).items() if ".experts." not in name}
    for name, stack in load_reference(source).state_dict().items():
        if ".experts." in name:
            module, _, kind = name.rpartition(".")
            projections = ["down_proj"] if kind == "down_proj" else ["gate_proj", "up_proj"]
            for expert, matrices in enumerate(stack):
                parts = zip(projections, matrices.chunk(len(projections)), strict=True)
                tensors |= {f"{module}.{expert}.{projection}.weight": part.clone() for projection, part in parts}
    assert_same_logits(with_weights(source, bench.folder / "model", tensors), source)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "hqq"},
        {"quant_method": "gptq", "bits": 3},
        {"quant_method": "awq", "version": "gemv"},
        {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}},
    ],
)
def test_another_format_is_refused_by_its_setting_with_the_ways_on(zoo, tmp_path, settings):
    message = refusal(weights_of, edited(zoo(), tmp_path / "model", quantization_config=settings))
    assert list(settings)[-1] in message and "teacher.engine=transformers" in message and "model.lora.path" in message


def test_a_missing_part_a_scale_for_activations_and_a_missing_library_are_named(bench, monkeypatch):
    quantized, _ = quantize(bench, "w4a16")
    module = "model.layers.1.mlp.up_proj"
    scaled = with_weights(quantized, bench.folder / "a", stored(quantized) | {f"{module}.input_scale": torch.ones(1)})
    assert f"{module}.input_scale" in refusal(weights_of, scaled)
    tensors = {name: tensor for name, tensor in stored(quantized).items() if name != f"{module}.weight_packed"}
    assert f"{module} cannot be read as compressed-tensors" in refusal(
        weights_of, with_weights(quantized, bench.folder / "b", tensors)
    )
    stale = edited(bench.zoo(), bench.folder / "c", quantization_config={"quant_method": "gptq"})
    assert "no weight is stored in that format" in refusal(weights_of, stale)
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    assert "pip install compressed-tensors" in refusal(weights_of, quantized)
