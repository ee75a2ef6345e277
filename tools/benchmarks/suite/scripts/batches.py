"""Reads chats into padded batches, and loads the model that they go through."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class ChatSample(NamedTuple):
    row: int  # in the file
    ids: list[int]
    prompt_length: int  # the tokens after so many are targets

    @property
    def target_count(self) -> int:
        return len(self.ids) - self.prompt_length


Batch = Sequence[ChatSample]


def load_model(folder: str, device: str, trains: bool = False, **options: Any) -> Any:
    """Loads a model. On a GPU a frozen one is in bf16, and one that trains keeps fp32 weights for autocast."""
    from transformers import AutoModelForCausalLM

    dtype = torch.bfloat16 if device == "cuda" and not trains else torch.float32
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options).to(device).train(trains)


def load_tokenizer(folder: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def read_rows(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_samples(path: str, tokenizer: Any, opening: Sequence[dict[str, str]] = ()) -> list[ChatSample]:
    """Tokenizes the whole file in two calls. The messages of `opening` go before each prompt."""
    rows = read_rows(path)
    prompts = [[*opening, *row["prompt"]] for row in rows]
    chats = [prompt + row["completion"] for prompt, row in zip(prompts, rows, strict=True)]
    prompt_ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    chat_ids = tokenizer.apply_chat_template(chats)["input_ids"]
    return [ChatSample(row, chat_ids[row], len(prompt_ids[row])) for row in range(len(rows))]


def batches(samples: Sequence[ChatSample], batch_tokens: int) -> Iterator[list[ChatSample]]:
    """Groups samples of like length, so that there is little padding. A longer sample than a batch goes alone."""
    left = sorted(samples, key=lambda sample: -len(sample.ids))
    while left:
        count = max(1, batch_tokens // len(left[0].ids))
        yield left[:count]
        left = left[count:]


def padded_ids(batch: Batch, device: str) -> Tensor:
    """Pads on the right. No real token sees such padding, so attention needs no mask and takes its fastest path."""
    return pad_sequence([torch.tensor(sample.ids) for sample in batch], batch_first=True).to(device)


def labels_of(batch: Batch, device: str) -> Tensor:
    return torch.tensor([token for sample in batch for token in sample.ids[sample.prompt_length :]], device=device)


def target_logits(model: Any, batch: Batch) -> Tensor:
    """Returns `[targets, vocab]` in fp32. The head sees only the positions that predict a target."""
    ids = padded_ids(batch, model.device)
    width = ids.shape[1]
    positions = [
        index * width + position
        for index, sample in enumerate(batch)
        for position in range(sample.prompt_length - 1, len(sample.ids) - 1)
    ]
    kept = torch.tensor(positions, device=model.device)
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(0, 1)[kept][None]):
        return model(input_ids=ids, use_cache=False).logits[0].float()
