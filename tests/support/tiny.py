"""Tiny random checkpoints that transformers writes, a character tokenizer, and rows to train on."""

import copy
import json
import random
import string

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.support.families import IMAGE_TOKEN as IMAGE_TOKEN
from tests.support.families import cases
from tests.support.oracle import load_reference

VOCAB = 61
SPECIALS = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]
CHARACTERS = string.ascii_lowercase + string.digits + ' \n.,?:{}"<>/_[]+=-é'
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def _configs(*names):
    return {name: cases()[name].config for name in names}


# Short lists, for the tests that need some unlike models. tests/core/model/test_families.py runs every family.
FAMILIES = _configs("llama", "mistral", "qwen2", "qwen3", "gemma2", "gpt2")
MOE_FAMILIES = _configs("qwen3_moe", "mixtral", "qwen3_5_moe_text")
NEWER_FAMILIES = MOE_FAMILIES | _configs("qwen3_5_text")
MULTIMODAL = _configs("qwen2_5_vl", "qwen3_5", "qwen3_5_moe")
WITH_IMAGES = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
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
    case = cases()[family]
    settings = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, **case.config, **changes}
    if case.outer:
        settings = {"text_config": settings, **copy.deepcopy(case.outer)}
        if "out_hidden_size" in (tower := settings.get("vision_config") or {}):
            tower["out_hidden_size"] = settings["text_config"]["hidden_size"]
    torch.manual_seed(seed)
    kind = AutoModelForImageTextToText if case.outer else AutoModelForCausalLM
    model = kind.from_config(AutoConfig.for_model(case.model_type or family, **copy.deepcopy(settings)))
    stored_buffers = [buffer for name, buffer in model.named_buffers() if name in model.state_dict()]
    with torch.no_grad():  # fresh norms are all ones and biases all zeros, which would hide mistakes
        for tensor in [*model.parameters(), *stored_buffers]:
            tensor.add_(torch.randn_like(tensor) * 0.15)
        for name, parameter in model.named_parameters():
            if name.endswith(case.shrunk):
                parameter.div_(4)
    return model


def transpose_stored(folder, name_ends):
    path = folder / "model.safetensors"
    tensors = load_file(path)
    tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if name.endswith(name_ends)}
    save_file(tensors, path, {"format": "pt"})


class Zoo:
    """Writes each model once per test session."""

    def __init__(self, folder):
        self.folder, self.made = folder, {}

    def __call__(self, family="llama", seed=0, tokenizer=None, **changes):
        key = json.dumps([family, seed, tokenizer, changes], sort_keys=True)
        if key not in self.made:
            self.made[key] = self.folder / f"{family}-{len(self.made)}"
            make_model(family, seed, **changes).save_pretrained(self.made[key])
            if cases()[family].transposed:
                transpose_stored(self.made[key], cases()[family].transposed)
            if family in WITH_IMAGES:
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

    def full_adapter(self, base, **options):
        """On every linear layer and every expert. PEFT's `all-linear` finds the experts of only some families."""
        if any(name.endswith("experts.down_proj") for name, _ in load_reference(base).named_parameters()):
            options["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        return self.adapter(base, **options)


def token_rows(count=7, seed=0, vocab=60, longest=19):
    """Rows of unequal length, each with a prompt that has no targets."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        ids = [rng.randrange(vocab) for _ in range(rng.randint(4, longest))]
        prompt = rng.randint(1, len(ids) - 1)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def tree_rows(seed=0, vocab=60):
    """Rows that share in every way. Some are equal, end inside another, or have other targets on shared tokens."""
    rng = random.Random(seed)

    def ids(count):
        return [rng.randrange(vocab) for _ in range(count)]

    def row(tokens, *targets):
        labels = [token if any(place in span for span in targets) else -100 for place, token in enumerate(tokens)]
        return {"input_ids": tokens, "labels": labels}

    system = ids(9)
    first, second = system + ids(5), system + ids(3)
    answered = first + ids(4)
    relabelled = row(answered, range(15, 18))
    relabelled["labels"][16] = (answered[16] + 1) % vocab
    return [
        row(answered, range(14, 18)),
        row(second + ids(3), range(12, 15)),
        row(ids(6), range(4, 6)),  # it shares nothing
        row(first + ids(6), range(14, 17)),  # with tokens after its last target
        row(answered, range(14, 18)),
        row(first[:12], range(3, 5), range(11, 12)),
        row(second + ids(2)),  # without targets
        relabelled,
        row(answered + ids(5), range(21, 23)),
        row(second + ids(1), range(12, 13)),
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
