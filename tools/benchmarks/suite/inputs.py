"""The random models and the made-up data of `bench all`, in each size. Each is written when a case first needs it."""

import random
import tempfile
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stillhouse.tools.benchmarks.harness import Rows
from stillhouse.tools.benchmarks.jobs import write_rows
from stillhouse.tools.benchmarks.models import compute_dtype
from stillhouse.tools.benchmarks.processes import Workers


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


def _train_tokenizer(vocab: int) -> Any:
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


class MadeUpText:
    """Draws the words that a tokenizer has whole, with the frequencies of Zipf's law. Each is one token."""

    def __init__(self, tokenizer: Any) -> None:
        tokens = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self._words = [token for token in tokens if token.startswith(" ") and token[1:].isalpha()]
        self._cumulative_weights = list(accumulate(1 / rank for rank in range(1, len(self._words) + 1)))
        self.rng = random.Random(0)

    def words(self, count: int) -> str:
        return "".join(self.rng.choices(self._words, cum_weights=self._cumulative_weights, k=count))


def turn(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def _chats(count: int, length: int, answer_columns: tuple[str, ...], tokenizer: Any) -> Rows:
    text = MadeUpText(tokenizer)
    for _ in range(count):
        total = max(3, text.rng.randint(length // 4, length) - TEMPLATE_TOKENS)
        prompt = turn("user", text.words(total // 3))
        yield {"prompt": prompt} | {
            column: turn("assistant", text.words(total - total // 3)) for column in answer_columns
        }


HEAD_SIZE = 64
EXPERTS_PER_TOKEN = 4
LORA_RANK = 16
DENSE_KINDS = ("llama", "gpt2", "granite4", "lfm2", "deltanet", "gemma2", "gemma4", "latent-attention")
EXPERT_KINDS = ("qwen3-moe", "gpt-oss", "lfm2-moe", "glm4-moe-lite", "qwen3-next")
LAYER_KINDS = (*DENSE_KINDS, *EXPERT_KINDS)


def _settings(kind: str, size: CaseSize) -> dict[str, Any]:
    """Returns a config with the proportions of the family's published models."""
    width = size.width
    heads = width // HEAD_SIZE
    window = size.length // 4
    if kind == "gpt2":
        shape = {"n_embd": width, "n_layer": size.layers, "n_head": heads, "n_positions": 2 * size.length}
        return {"model_type": "gpt2", **shape, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    decoder = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2 if heads % 2 == 0 else 1,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 131_072,
    }
    experts = {"num_experts_per_tok": EXPERTS_PER_TOKEN, "moe_intermediate_size": width // 2, "norm_topk_prob": True}
    convolutions = {"layer_types": ["conv"] * (size.layers - 1) + ["full_attention"]}
    delta_net = {
        "layer_types": ["linear_attention"] * (size.layers - 1) + ["full_attention"],
        "linear_num_key_heads": heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": HEAD_SIZE,
        "linear_value_head_dim": HEAD_SIZE,
    }
    latent = {
        "num_key_value_heads": heads,
        "q_lora_rank": width // 2,
        "kv_lora_rank": width // 4,
        "qk_nope_head_dim": HEAD_SIZE,
        "qk_rope_head_dim": HEAD_SIZE // 2,
        "head_dim": HEAD_SIZE // 2,  # in these families, the part that rope turns
        "v_head_dim": HEAD_SIZE,
    }
    by_kind: dict[str, dict[str, Any]] = {
        "llama": {"model_type": "llama"},
        "qwen3": {"model_type": "qwen3"},
        "granite4": {
            "model_type": "granitemoehybrid",
            "layer_types": ["attention"] * size.layers,
            "position_embedding_type": "rope",
            "num_local_experts": 0,
            "shared_intermediate_size": 2 * width,
            "attention_multiplier": 1 / HEAD_SIZE,
            "residual_multiplier": 0.25,
            "logits_scaling": 4,
        },
        "lfm2": {"model_type": "lfm2", **convolutions, "block_auto_adjust_ff_dim": False},
        "lfm2-moe": {
            "model_type": "lfm2_moe",
            **convolutions,
            **experts,
            "num_experts": size.experts,
            "num_dense_layers": 1,
        },
        "qwen3-moe": {"model_type": "qwen3_moe", **experts, "num_experts": size.experts},
        "qwen3-next": {
            "model_type": "qwen3_next",
            **delta_net,
            **experts,
            "num_experts": size.experts,
            "shared_expert_intermediate_size": width // 2,
        },
        "glm4-moe-lite": {"model_type": "glm4_moe_lite", **latent, **experts, "n_routed_experts": size.experts},
        "gpt-oss": {
            "model_type": "gpt_oss",
            "num_local_experts": size.experts,
            "num_experts_per_tok": EXPERTS_PER_TOKEN,
            "intermediate_size": width // 2,
            "sliding_window": window,
        },
        "deltanet": {"model_type": "qwen3_5_text", **delta_net},
        "gemma2": {"model_type": "gemma2", "sliding_window": window, "query_pre_attn_scalar": HEAD_SIZE},
        "gemma4": {
            "model_type": "gemma4_text",
            "layer_types": ["sliding_attention"] * (size.layers - 1) + ["full_attention"],
            "sliding_window": window,
            "global_head_dim": 2 * HEAD_SIZE,
            "hidden_size_per_layer_input": width // 8,
            "vocab_size_per_layer_input": size.vocab,
            "final_logit_softcapping": 30.0,
        },
        # It has no experts, which have cases of their own.
        "latent-attention": {"model_type": "deepseek_v3", **latent, "first_k_dense_replace": size.layers},
    }
    return decoder | by_kind[kind]


@dataclass(frozen=True)
class CaseInputs:
    """Gives a case its models and data, and what it needs to time its contenders."""

    size: CaseSize
    device: torch.device
    repeats: int
    folder: Path  # for what the cases share
    scratch: Path  # which is emptied after each case
    workers: Workers

    @cached_property
    def tokenizer(self) -> Any:
        return _train_tokenizer(self.size.vocab)

    def _model(self, kind: str, width: int, tokenizer: Any) -> str:
        from transformers import AutoConfig, AutoModelForCausalLM

        folder = self.folder / f"{kind}-{width}-{len(tokenizer)}"
        if not folder.exists():
            settings = _settings(kind, self.size._replace(width=width))
            tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
            config = AutoConfig.for_model(**settings, **tokens, bos_token_id=None, pad_token_id=None)
            torch.manual_seed(width)
            with self.device:
                model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            model.to(compute_dtype(self.device)).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        return str(folder)

    def student(self, kind: str = "qwen3") -> str:
        return self._model(kind, self.size.width, self.tokenizer)

    def teacher(self, has_own_tokenizer: bool = False) -> str:
        tokenizer = _train_tokenizer(self.size.vocab * 3 // 4) if has_own_tokenizer else self.tokenizer
        return self._model("qwen3", self.size.width * 3 // 2, tokenizer)

    def rows(self, count: int, answer_columns: tuple[str, ...] = ("completion",)) -> str:
        """Returns a file of JSON Lines. Each row has a prompt, and an answer in each of those columns."""
        path = self.folder / ("-".join([str(count), *answer_columns]) + ".jsonl")
        if not path.exists():
            write_rows(path, _chats(count, self.size.length, answer_columns, self.tokenizer))
        return str(path)

    def new_path(self) -> Path:
        """Returns a path at which nothing is yet."""
        return Path(tempfile.mkdtemp(dir=self.scratch)) / "output"
