"""Tiny random checkpoints that transformers writes, a character tokenizer, and rows to train on."""

import copy
import json
import random
import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.support.oracle import load_reference

VOCAB = 61
SPECIALS = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]
CHARACTERS = string.ascii_lowercase + string.digits + ' \n.,?:{}"<>/_[]+=-é'
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

DECODER = {
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 128,
}
FAMILIES = {
    "llama": {**DECODER, "tie_word_embeddings": True, "pad_token_id": 2},
    "mistral": {**DECODER, "sliding_window": 5, "head_dim": 8},
    "qwen2": {**DECODER, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
    "qwen3": {**DECODER, "head_dim": 8},
    "gemma2": {
        **DECODER,
        "head_dim": 8,
        "sliding_window": 4,
        "query_pre_attn_scalar": 12,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 5.0,
    },
    "gpt2": {"n_embd": 24, "n_layer": 4, "n_head": 3, "n_positions": 128, "resid_pdrop": 0.1},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 13}
HYBRID = {**DECODER, "head_dim": 16, "layer_types": ["linear_attention", "full_attention"] * 2}
HYBRID |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
MOE_FAMILIES = {
    "qwen3_moe": {**DECODER, **EXPERTS, "head_dim": 8, "mlp_only_layers": [1], "norm_topk_prob": False},
    "mixtral": {**DECODER, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16},
    "qwen3_5_moe_text": {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 9},
}
NEWER_FAMILIES = MOE_FAMILIES | {"qwen3_5_text": HYBRID | {"tie_word_embeddings": True}}
IMAGE_TOKEN = 60
TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 11, "num_heads": 2, "out_hidden_size": 24, "patch_size": 2}
MULTIMODAL = {
    "qwen2_5_vl": (
        {
            **DECODER,
            "num_attention_heads": 3,
            "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 1, 1]},
        },
        TOWER | {"window_size": 8, "fullatt_block_indexes": [1]},
    ),
    "qwen3_5": (HYBRID, TOWER | {"num_position_embeddings": 16}),
    "qwen3_5_moe": (MOE_FAMILIES["qwen3_5_moe_text"], TOWER | {"num_position_embeddings": 16}),
}
VISION_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '[<|image|>]' if p.type == 'image' else p.text }}{% endfor %}{% endif %}",
)


def make_tokenizer(template=TEMPLATE, eos="</s>", swap=(), added="<s> $A"):
    vocab = {token: index for index, token in enumerate([*SPECIALS, *CHARACTERS])}
    if swap:
        vocab[swap[0]], vocab[swap[1]] = vocab[swap[1]], vocab[swap[0]]
    core = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single=added, special_tokens=[("<s>", 1), ("</s>", 2)])
    core.add_special_tokens(SPECIALS)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=eos, unk_token="<unk>")
    tokenizer.chat_template = template
    tokenizer.add_tokens(["<|image|>"] * (template == VISION_TEMPLATE), special_tokens=True)
    return tokenizer


def make_image_processor():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    return Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 400})


def make_model(family, seed=0, **changes):
    own, tower = MULTIMODAL.get(family) or ((FAMILIES | NEWER_FAMILIES)[family], None)
    settings = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, **own, **changes}
    if tower:
        settings = {"text_config": settings, "vision_config": tower, "image_token_id": IMAGE_TOKEN}
    torch.manual_seed(seed)
    kind = AutoModelForImageTextToText if tower else AutoModelForCausalLM
    model = kind.from_config(AutoConfig.for_model(family, **copy.deepcopy(settings)))
    with torch.no_grad():  # fresh norms are all ones and biases all zeros, which would hide mistakes
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    return model


class Zoo:
    """Writes each model once per test session."""

    def __init__(self, folder):
        self.folder, self.made = folder, {}

    def __call__(self, family="llama", seed=0, tokenizer=None, **changes):
        key = json.dumps([family, seed, tokenizer, changes], sort_keys=True)
        if key not in self.made:
            self.made[key] = self.folder / f"{family}-{len(self.made)}"
            make_model(family, seed, **changes).save_pretrained(self.made[key])
            if family == "qwen2_5_vl":
                tokenizer = {"template": VISION_TEMPLATE}
                make_image_processor().save_pretrained(self.made[key])
            make_tokenizer(**(tokenizer or {})).save_pretrained(self.made[key])
        return self.made[key]

    def adapter(self, base, rows=None, **options):
        """Written by PEFT, with all that it trains moved from its start. `rows` resizes the vocabulary first."""
        from peft import LoraConfig, get_peft_model

        key = json.dumps([str(base), rows, options], sort_keys=True)
        if key not in self.made:
            self.made[key] = self.folder / f"adapter-{len(self.made)}"
            settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
            torch.manual_seed(0)
            model = load_reference(base)
            settings |= {"init_lora_weights": False, "fan_in_fan_out": model.config.model_type == "gpt2"}
            if rows:
                model.resize_token_embeddings(rows, mean_resizing=False)
            model = get_peft_model(model, LoraConfig(**settings))
            for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
                parameter.data += 0.02 * torch.randn_like(parameter)
            model.save_pretrained(self.made[key])
        return self.made[key]


def token_rows(count=7, seed=0, vocab=60, longest=19):
    """Rows of unequal length, each with a prompt that has no targets."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        ids = [rng.randrange(vocab) for _ in range(rng.randint(4, longest))]
        prompt = rng.randint(1, len(ids) - 1)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
