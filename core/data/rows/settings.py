"""Applies `data.system` and `data.train_on` to a row, and says so where they have no meaning for it."""

from dataclasses import replace

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.rows.kinds import NO_TARGET, SYSTEM_ROLES, Conversation, Message, Row, Tokens
from stillhouse.core.data.rows.notices import Notice

SYSTEM_WITHOUT_CHAT = Notice(
    "are plain text or ids, which have no place for data.system", "Set system to null for this source."
)
SYSTEM_WITHOUT_TEMPLATE = Notice(
    "did not get data.system, since no chat template is in use",
    "Set data.chat_template to a file, or put the text into data.prompt_template.",
)
NO_LAST_ANSWER = Notice(
    "mark no answer, so all their tokens are targets in spite of data.train_on=last",
    "Set train_on to response for this source.",
)
ALL_OVERRIDES_WEIGHTS = Notice(
    "have turns of weight 0, which data.train_on=all trains all the same", "Set data.train_on=response."
)


def with_settings(row: Row, source: SourceConfig, has_template: bool) -> tuple[Row, list[Notice]]:
    notices = []
    if source.system:
        if not isinstance(row, Conversation):
            notices.append(SYSTEM_WITHOUT_CHAT)
        elif not has_template:
            notices.append(SYSTEM_WITHOUT_TEMPLATE)
        else:
            row = with_system(row, source.system)
    if source.train_on == "last":
        if isinstance(row, Conversation):
            row = _with_last_answer_only(row)
        elif isinstance(row, Tokens) and NO_TARGET in row.labels[1:]:
            row = _with_last_targets_only(row)
        elif not isinstance(row, Tokens) or row.labels[0] != NO_TARGET:
            notices.append(NO_LAST_ANSWER)
    if source.train_on == "all" and isinstance(row, Conversation) and row.untrained_turns:
        notices.append(ALL_OVERRIDES_WEIGHTS)
    return row, notices


def with_system(chat: Conversation, text: str | None) -> Conversation:
    """The chat after a system prompt, unless it opens with one of its own."""
    if not text or chat.messages[0]["role"] in SYSTEM_ROLES:
        return chat
    return with_turns(chat, 0, [{"role": "system", "content": text}])


def with_turns(chat: Conversation, start: int, turns: list[Message]) -> Conversation:
    """The chat with `turns` before its message `start`. They are part of the prompt."""
    return replace(
        chat,
        messages=[*chat.messages[:start], *turns, *chat.messages[start:]],
        first_target=max(chat.first_target, start) + len(turns),
        untrained_turns=frozenset(turn + len(turns) for turn in chat.untrained_turns if turn >= start),
    )


def _with_last_answer_only(chat: Conversation) -> Conversation:
    answers = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
    return replace(chat, first_target=max([chat.first_target, *answers]))


def _with_last_targets_only(tokens: Tokens) -> Tokens:
    """Keeps the last unbroken run of targets."""
    labels = tokens.labels
    start = len(labels)
    while start > 0 and labels[start - 1] == NO_TARGET:
        start -= 1
    while start > 0 and labels[start - 1] != NO_TARGET:
        start -= 1
    return replace(tokens, labels=[NO_TARGET] * start + labels[start:])
