"""Parses preference rows: a prompt with a chosen and a rejected answer, for DPO (Rafailov et al., 2023, 2305.18290).

Each side becomes the row that the same prompt and answer would be in SFT data.
"""

import re
from os.path import commonprefix
from typing import Any

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.rows.messages import as_messages, prompt_response_row
from stillhouse.core.data.rows.types import (
    CHAT_COLUMNS,
    NO_TARGET,
    PROMPT_COLUMNS,
    Message,
    NamedRow,
    Row,
    RowError,
    Tokens,
    as_integers,
    prompt_in_column,
    text_of,
)
from stillhouse.core.utils.errors import UserError

PROMPT_ROLES = ("system", "developer", "user")
# The settings that choose other targets than the two answers, each with the values that leave it off.
UNPAIRED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "response_key": (None,),
    "response_template": (None,),
    "text_key": (None,),
    "train_on": ("response", "last"),
    "cut": ("none",),
    "prompt_tokens": (None,),
}


def check_pair_settings(source: SourceConfig, split: str) -> None:
    for name, off in UNPAIRED_SETTINGS.items():
        value = getattr(source, name)
        if value not in off:
            raise UserError(
                f"data.{split}: {name}={value!r} has no meaning for the preference pairs of {source.path}, "
                "whose targets are the chosen and the rejected answer. Remove it"
            )


def preference_row(row: NamedRow, named_prompt: Any, has_template: bool) -> list[Row]:
    """Returns a row's chosen side, and then its rejected one.

    `named_prompt` is from the source's `prompt_key` or `prompt_template`, and None without those.
    """
    if named_prompt is None and ("chosen_ids" in row or "rejected_ids" in row):
        _require(row, "prompt_ids", "chosen_ids", "rejected_ids")
        ids = as_integers(row["prompt_ids"], "prompt_ids")
        answers = [as_integers(row[column], column) for column in ("chosen_ids", "rejected_ids")]
        return [Tokens(ids + answer, labels=[NO_TARGET] * len(ids) + answer) for answer in answers]

    _require(row, "chosen", "rejected")
    prompt = _find_prompt(row) if named_prompt is None else named_prompt
    if prompt is None and isinstance(row["chosen"], str) and isinstance(row["rejected"], str):
        return _pair_of_texts(row, has_template)

    chosen = _side(row, "chosen")
    rejected = _side(row, "rejected")
    if isinstance(prompt, list):
        prompt = as_messages(prompt, "the prompt")
    if prompt is None or _is_whole_chat(chosen, prompt) or _is_whole_chat(rejected, prompt):
        shared = _shared_turns(chosen, rejected)
        chosen = chosen[len(shared) :]
        rejected = rejected[len(shared) :]
        prompt = shared if named_prompt is None else _with_named_prompt(shared, prompt)
    return [prompt_response_row(row, prompt, side) for side in (chosen, rejected)]


def _require(row: NamedRow, *columns: str) -> None:
    missing = [name for name in columns if name not in row]
    if missing:
        raise RowError(
            f"loss.dpo_weight needs preference pairs, and the row has no {' or '.join(missing)}; it has "
            f"{', '.join(row) or 'nothing'}. Give it prompt, chosen and rejected; or prompt_ids, chosen_ids and "
            "rejected_ids"
        )


def _pair_of_texts(row: NamedRow, has_template: bool) -> list[Row]:
    """Splits two whole texts, as Anthropic's HH-RLHF has them. The prompt is the words that both start with."""
    shared = commonprefix([row["chosen"], row["rejected"]])  # noqa: RUF071  (characters are meant)
    # Prompt and answer are tokenized apart, so the cut goes before a space, where no token straddles it.
    whole_words = re.match(r"(?s).*\S(?=\s)", shared)
    prompt = whole_words[0] if whole_words else shared
    fault = f"the row has no prompt; it has {', '.join(row)}. Set data.prompt_key to the prompt's column"
    if not prompt:
        raise RowError(fault)
    if has_template:  # the start that two texts share is no turn of a chat
        fix = "if chosen and rejected are whole texts that start with their prompt, set data.chat_template=none"
        raise RowError(f"{fault} or, {fix}")
    return [prompt_response_row(row, prompt, row[column].removeprefix(prompt)) for column in ("chosen", "rejected")]


def _find_prompt(row: NamedRow) -> Any:
    """Returns the prompt from one of its usual columns, or None if it is implicit in the two sides."""
    for column in (*PROMPT_COLUMNS, "input"):
        if column in row:
            return prompt_in_column(row, column)
    for column in CHAT_COLUMNS:
        if column in row:
            messages = as_messages(row[column], column)
            # Some datasets keep a copy of the chosen chat there, for SFT.
            return None if messages[-1]["role"] == "assistant" else messages
    return None


def _side(row: NamedRow, column: str) -> list[Message]:
    """Returns one side as messages. It may be given as text, as one message, or as a list of messages."""
    value = row[column]
    if isinstance(value, dict):
        value = [value]
    elif not isinstance(value, list):
        value = [{"role": "assistant", "content": value}]
    return as_messages(value, column)


def _is_whole_chat(side: list[Message], prompt: Any) -> bool:
    """Returns whether a side starts with a prompt of its own, instead of continuing `prompt`."""
    if isinstance(prompt, list) and prompt[-1]["role"] != "user":  # a user's turn could well come next
        return side[: len(prompt)] == prompt
    return side[0]["role"] in PROMPT_ROLES


def _shared_turns(chosen: list[Message], rejected: list[Message]) -> list[Message]:
    """Returns the first turns that two whole chats have in common. Each chat keeps its last turn as its answer."""
    count = 0
    while count < min(len(chosen), len(rejected)) - 1 and chosen[count] == rejected[count]:
        count += 1
    if chosen[count]["role"] in PROMPT_ROLES or rejected[count]["role"] in PROMPT_ROLES:
        raise RowError(
            f"chosen and rejected must share their prompt and then each give an answer, but message {count + 1} "
            "is not the assistant's in both"
        )
    if count == 0:
        raise RowError("the row has no prompt: chosen and rejected share no first turn. Set data.prompt_key")
    return chosen[:count]


def _with_named_prompt(shared: list[Message], prompt: Any) -> list[Message]:
    """Puts the prompt that a setting names into the turns that two whole chats share, unless it is there.

    A list of messages replaces them all. Text replaces their last user turn.
    """
    if isinstance(prompt, list):
        return shared if shared[: len(prompt)] == prompt else prompt
    questions = [index for index, message in enumerate(shared) if message["role"] == "user"]
    if any(text_of(shared[index]) == prompt for index in questions):
        return shared
    question = {"role": "user", "content": prompt}
    if not questions:
        return [*shared, question]
    return [*shared[: questions[-1]], question, *shared[questions[-1] + 1 :]]
