"""What a row says besides its text: earlier turns, turns not to train on, a cut answer."""

from dataclasses import replace
from typing import Any

from stillhouse.core.data.rows.kinds import (
    NO_TARGET,
    Conversation,
    Message,
    RowError,
    Tokens,
    WatchedRow,
    as_flag,
    as_integers,
    as_messages,
)
from stillhouse.core.data.rows.message_forms import parsed_if_json, without_filling
from stillhouse.core.data.rows.notices import Notice
from stillhouse.core.data.rows.settings import with_system, with_turns

# The fields by which trainers' formats leave a turn out of the loss, each with the value that does so.
TURN_SWITCHES = {"weight": False, "train": False, "training": False, "loss": False, "loss_mask": False, "masked": True}
TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")

CUT = Notice(
    "are marked as truncated, so their answers are trained without an end token",
    "To leave them out, set data.filter.truncated=false; to finish them, generate with more new tokens.",
)
ODD_WEIGHT = Notice(
    "give a turn a weight other than 0 or 1, and it is trained as if that were 1", "Use 0 or 1, or repeat the row."
)
TRAINED_QUESTION = Notice(
    "ask for training on a turn that is not the assistant's, which is no target all the same",
    "To train on whole chats, set data.train_on=all.",
)


def with_chat_fields(chat: Conversation, row: WatchedRow, is_pair: bool) -> Conversation:
    """The chat with those of its row's columns that only a chat template can render, unless settings used them."""
    if chat.given_as_text and "history" not in row.columns_read:
        history = _history_turns(row.peek("history"))
        if history:
            start = 1 if chat.messages[0]["role"] == "system" else 0
            longer = with_turns(chat, start, history)
            # Alpaca's earlier answers are trained on, as a chat's are. In a pair they are part of the prompt.
            chat = longer if is_pair else replace(longer, first_target=start)
    if isinstance(row.peek("system_prompt"), str) and "system_prompt" not in row.columns_read:
        chat = with_system(chat, row.peek("system_prompt"))
    variables = parsed_if_json(row.get("chat_template_kwargs"))
    if isinstance(variables, dict):
        chat = replace(chat, template_variables=dict(without_filling(variables)))
    elif variables:
        raise RowError("chat_template_kwargs must be an object")
    return chat


def _history_turns(value: Any) -> list[Message]:
    """Alpaca's `history`, which is pairs of a prompt and its response. Empty if the column is something else."""
    value = parsed_if_json(value)
    if not isinstance(value, list) or not value:
        return []
    if all(isinstance(exchange, list) and len(exchange) == 2 for exchange in value):
        value = [
            {"role": role, "content": text}
            for exchange in value
            for role, text in zip(("user", "assistant"), exchange, strict=True)
        ]
    try:
        return as_messages(value, "history")
    except RowError:  # it is reported as unread
        return []


def with_turn_weights(chat: Conversation) -> tuple[Conversation, list[Notice]]:
    """The chat with its turns' `weight` fields, and the like, turned into `untrained_turns`."""
    if all(TURN_SWITCHES.keys().isdisjoint(message) for message in chat.messages):
        return chat, []
    notices = []
    untrained = set()
    for turn, message in enumerate(chat.messages):
        is_answer = message["role"] == "assistant"
        for name, off in TURN_SWITCHES.items():
            if name not in message:
                continue
            flag = as_flag(message[name])
            if is_answer and flag is off:
                untrained.add(turn)
            elif is_answer and flag is None:
                notices.append(ODD_WEIGHT._replace(example=f"{name}: {message[name]}"))
            elif not is_answer and flag is not off:
                notices.append(TRAINED_QUESTION._replace(example=f"{message['role']}, {name}: {message[name]}"))
    messages = [{key: value for key, value in turn.items() if key not in TURN_SWITCHES} for turn in chat.messages]
    return replace(chat, messages=messages, untrained_turns=frozenset(untrained)), notices


def with_token_masks(tokens: Tokens, row: WatchedRow) -> Tokens:
    """The row of ids without the targets that its masks switch off, as TRL's prepared datasets have them."""
    for name in TOKEN_MASKS:
        if name not in row:
            continue
        mask = as_integers(row[name], name)
        if len(mask) != len(as_integers(row["input_ids"], "input_ids")):
            raise RowError(f"{name} must have an entry for each of input_ids")
        if "attention_mask" in row:  # the padding is gone from `tokens`
            is_token = as_integers(row["attention_mask"], "attention_mask")
            mask = [entry for entry, kept in zip(mask, is_token, strict=True) if kept]
        labels = [label if entry else NO_TARGET for label, entry in zip(tokens.labels, mask, strict=True)]
        tokens = replace(tokens, labels=labels)
    return tokens


def is_marked_cut(row: WatchedRow) -> bool:
    """Whether the answer that is trained on ran out of tokens, as `stillhouse generate` and OpenAI's API mark it."""
    if "completion" in row and "completion" not in row.columns_read:  # the mark is about that other answer
        return False
    return as_flag(row.get("truncated")) is True or row.get("finish_reason") == "length"
