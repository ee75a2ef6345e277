"""The random models and the made-up data of `bench all`, in each size. Each is written when a case first needs it."""

import json
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file


class CaseSize(NamedTuple):
    width: int  # of the student. The teacher is half as wide again
    layers: int
    vocab: int
    experts: int
    batch_size: int  # samples in a step
    length: int  # samples have from a quarter of so many tokens to all, and a third of each is its prompt
    new_tokens: int  # in a sampled answer
    rows: int  # that a command reads
    launch_rows: int  # that are tokenized before step 1
    peer_tokens: int  # the most in a peer's padded batch


# By name, then by device.
SIZES = {
    "small": {
        "cpu": CaseSize(256, 4, 4096, 8, 8, 128, new_tokens=16, rows=32, launch_rows=1000, peer_tokens=512),
        "cuda": CaseSize(1024, 4, 32_768, 16, 16, 512, new_tokens=32, rows=256, launch_rows=1000, peer_tokens=8192),
    },
    "large": {
        "cpu": CaseSize(512, 4, 8192, 16, 4, 512, new_tokens=64, rows=48, launch_rows=10_000, peer_tokens=1024),
        "cuda": CaseSize(2048, 4, 65_536, 32, 16, 2048, new_tokens=256, rows=512, launch_rows=10_000, peer_tokens=8192),
    },
}


SYLLABLES = ["".join(pair) for pair in product("bdfghklmnprstvwz", "aeiou")]
END = "<|end|>"
SPECIAL_TOKENS = ["<|pad|>", END, "<|system|>", "<|user|>", "<|assistant|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TEMPLATE_TOKENS = 4  # that the template adds to a prompt and its answer


def train_tokenizer(vocab: int) -> Any:
    """Returns a byte-level BPE tokenizer. Those of two sizes share their most frequent words, under other ids."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    rng = random.Random(0)
    words = [" " + "".join(rng.choices(SYLLABLES, k=rng.randint(1, 4))) for _ in range(2 * vocab)]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(words, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=SPECIAL_TOKENS[0], eos_token=END, chat_template=CHAT_TEMPLATE
    )


class Corpus:
    """Draws texts from the words that a tokenizer has whole, with the frequencies of Zipf's law."""

    def __init__(self, tokenizer: Any, length: int) -> None:
        tokens = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self._words = [token for token in tokens if token.startswith(" ") and token[1:].isalpha()]
        self._cumulative_weights = list(accumulate(1 / rank for rank in range(1, len(self._words) + 1)))
        self._length = length
        self._rng = random.Random(0)

    def _text(self, words: int) -> str:
        return "".join(self._rng.choices(self._words, cum_weights=self._cumulative_weights, k=words))

    def row(self, answer_columns: tuple[str, ...]) -> dict[str, Any]:
        words = max(3, self._rng.randint(self._length // 4, self._length) - TEMPLATE_TOKENS)
        row = {"prompt": [{"role": "user", "content": self._text(words // 3)}]}
        for column in answer_columns:
            row[column] = [{"role": "assistant", "content": self._text(words - words // 3)}]
        return row


HEAD_SIZE = 64
EXPERTS_PER_TOKEN = 4
LORA_RANK = 16
LAYER_KINDS = ("llama", "gpt2", "qwen3-moe", "gpt-oss", "deltanet", "gemma2", "gemma4", "latent-attention")


def _layer_types(size: CaseSize, usual: str, period: int) -> list[str]:
    """Returns the kinds of a hybrid's layers. The last of each period has full attention, and so has the very last."""
    lower = [usual if (layer + 1) % period else "full_attention" for layer in range(size.layers - 1)]
    return [*lower, "full_attention"]


def _gpt2_settings(size: CaseSize) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_embd": size.width,
        "n_layer": size.layers,
        "n_head": size.width // HEAD_SIZE,
        "n_positions": 2 * size.length,
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    }


def _settings(kind: str, size: CaseSize) -> dict[str, Any]:
    """Returns a config with the proportions of the family's published models."""
    if kind == "gpt2":
        return _gpt2_settings(size)
    width = size.width
    heads = width // HEAD_SIZE
    window = size.length // 4
    decoder = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2 if heads % 2 == 0 else 1,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 131_072,
    }
    by_kind: dict[str, dict[str, Any]] = {
        "llama": {"model_type": "llama"},
        "qwen3": {"model_type": "qwen3"},
        "qwen3-moe": {
            "model_type": "qwen3_moe",
            "num_experts": size.experts,
            "num_experts_per_tok": EXPERTS_PER_TOKEN,
            "moe_intermediate_size": width // 2,
            "norm_topk_prob": True,
        },
        "gpt-oss": {
            "model_type": "gpt_oss",
            "num_local_experts": size.experts,
            "num_experts_per_tok": EXPERTS_PER_TOKEN,
            "intermediate_size": width // 2,
            "sliding_window": window,
        },
        "deltanet": {
            "model_type": "qwen3_5_text",
            "layer_types": _layer_types(size, "linear_attention", period=4),
            "linear_num_key_heads": heads,
            "linear_num_value_heads": heads,
            "linear_key_head_dim": HEAD_SIZE,
            "linear_value_head_dim": HEAD_SIZE,
        },
        "gemma2": {"model_type": "gemma2", "sliding_window": window, "query_pre_attn_scalar": HEAD_SIZE},
        "gemma4": {
            "model_type": "gemma4_text",
            "layer_types": _layer_types(size, "sliding_attention", period=4),
            "sliding_window": window,
            "global_head_dim": 2 * HEAD_SIZE,
            "hidden_size_per_layer_input": width // 8,
            "vocab_size_per_layer_input": size.vocab,
            "final_logit_softcapping": 30.0,
        },
        "latent-attention": {
            "model_type": "deepseek_v3",
            "first_k_dense_replace": size.layers,  # no experts, which have cases of their own
            "num_key_value_heads": heads,
            "q_lora_rank": width // 2,
            "kv_lora_rank": width // 4,
            "qk_nope_head_dim": HEAD_SIZE,
            "qk_rope_head_dim": HEAD_SIZE // 2,
            "head_dim": HEAD_SIZE // 2,  # in this family, the part that rope turns
            "v_head_dim": HEAD_SIZE,
        },
    }
    return decoder | by_kind[kind]


def write_model(folder: Path, kind: str, size: CaseSize, tokenizer: Any, device: torch.device) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(**_settings(kind, size), **tokens, bos_token_id=None, pad_token_id=None)
    torch.manual_seed(size.width)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.to(torch.bfloat16 if device.type == "cuda" else torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_adapter(folder: Path, base: str) -> None:
    """Writes a random LoRA adapter for all of a model's projections, in PEFT's format."""
    torch.manual_seed(0)
    tensors = {}
    targets = set()
    for name, weight in load_file(Path(base, "model.safetensors")).items():
        if name.endswith("_proj.weight"):
            module = name.removesuffix(".weight")
            targets.add(module.rpartition(".")[2])
            tensors[f"base_model.model.{module}.lora_A.weight"] = 0.02 * torch.randn(LORA_RANK, weight.shape[1])
            tensors[f"base_model.model.{module}.lora_B.weight"] = 0.02 * torch.randn(weight.shape[0], LORA_RANK)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": LORA_RANK,
        "lora_alpha": LORA_RANK,
        "target_modules": sorted(targets),
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")


@dataclass(frozen=True)
class CaseInputs:
    size: CaseSize
    device: torch.device
    repeats: int
    folder: Path  # for what the cases share
    scratch: Path  # which is emptied after each case

    @cached_property
    def tokenizer(self) -> Any:
        return train_tokenizer(self.size.vocab)

    def _written(self, name: str, write: Callable[[Path], object]) -> str:
        path = self.folder / name
        if not path.exists():
            write(path)
        return str(path)

    def _model(self, name: str, kind: str, size: CaseSize, tokenizer: Any) -> str:
        return self._written(name, partial(write_model, kind=kind, size=size, tokenizer=tokenizer, device=self.device))

    def student(self, kind: str = "qwen3") -> str:
        return self._model(kind, kind, self.size, self.tokenizer)

    def teacher(self, has_own_tokenizer: bool = False) -> str:
        size = self.size._replace(width=self.size.width * 3 // 2)
        if has_own_tokenizer:
            return self._model("teacher-with-own-tokenizer", "qwen3", size, train_tokenizer(size.vocab * 3 // 4))
        return self._model("teacher", "qwen3", size, self.tokenizer)

    def rows(self, count: int, answer_columns: tuple[str, ...] = ("completion",)) -> str:
        """Returns a file of JSON Lines. Each row has a prompt, and an answer in each of those columns."""

        def write(path: Path) -> None:
            corpus = Corpus(self.tokenizer, self.size.length)
            path.write_text("".join(json.dumps(corpus.row(answer_columns)) + "\n" for _ in range(count)))

        return self._written("-".join([str(count), *answer_columns]) + ".jsonl", write)

    def new_path(self) -> Path:
        """Returns a path at which nothing is yet."""
        return Path(tempfile.mkdtemp(dir=self.scratch)) / "output"
