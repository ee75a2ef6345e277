"""A made-up language: its words, tokenizers that are trained on them, and rows of prompts and answers."""

import random
from itertools import accumulate, product
from typing import Any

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
