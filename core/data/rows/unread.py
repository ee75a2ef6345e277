"""Finds the columns of a row whose content never reached its sample.

A warning that lists every id and date is not read. So three kinds of column are passed over: those that a setting
or a reward uses, those whose text is in the sample anyway, and short values under a name that speaks of bookkeeping.
"""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from stillhouse.core.data.rows.flags import TURN_SWITCHES, VERDICT_COLUMN
from stillhouse.core.data.rows.messages import parsed_if_json
from stillhouse.core.data.rows.types import (
    CHAT_COLUMNS,
    PROMPT_COLUMNS,
    Conversation,
    Notice,
    Row,
    Text,
    Tokens,
    TrackedRow,
    as_flag,
    column_name,
    is_nan,
    text_of,
)

# By the last word of a column's name.
BOOKKEEPING = re.compile(
    r"(^|[\W_])(\w{0,2}id|ids|idx|index|key|hash|sha\d*|md5|version|split|subset|source|dataset|origin|dump|file|"
    r"filename|path|license|author|model|generator|category|categories|type|kind|task|topic|subject|domain|tags?|"
    r"lang|language|level|difficulty|quality|scores?|ratings?|rewards?|count|length|len|tokens|date|time|timestamp|"
    r"year|at|step|seed|temperature)$|^(n|num)_|^unnamed: \d+$|^__\w+__$"
)
ALWAYS_BOOKKEEPING = re.compile(r"(^|[\W_])(meta|metadata|url|usage|finish_reason)$")
ANSWER_COLUMNS = ("answer", "completion", "response", "output", "solution", "reference", "chosen", "rejected", "label")
SOURCES_OF_IDS = (*CHAT_COLUMNS, *PROMPT_COLUMNS, *ANSWER_COLUMNS[:-1], "input", "system", "text", "tools")
MEDIA_COLUMNS = ("audio", "audios", "video", "videos")
SHORTEST_QUOTE = 12  # characters. A shorter text could be within another by chance

UNREAD_FIX = "If the model should see that, use it in data.prompt_template or data.response_template."
UNREAD_FIX_OF_CHAT = "If the model should see that, put it into a message."
PAIR = Notice(
    "have `chosen` and `rejected` answers, which plain fine-tuning does not read",
    "To train on the pairs, set loss.dpo_weight; on the better answers, data.prompt_key and data.response_key=chosen.",
)
SINGLE_IMAGE = Notice("have an `image`, which is not read", "Give the images' paths in a column `images`.")


def unread_notices(row: TrackedRow, sides: list[Row], prompt_only: bool) -> list[Notice]:
    """Returns a notice for each unread column. `sides` is what the row became: one row, or the two of a pair."""
    # A chat's own system prompt wins over the column, which is read all the same.
    columns = [column for column in row if column not in row.columns_read or column == "system"]
    if not columns:
        return []
    texts = [text for side in sides for text in _texts_of(side)]
    is_generated = "truncated" in row and ("completion" in row or "input_ids" in row)
    notices = []
    for column in columns:
        value = row.peek(column)
        if VERDICT_COLUMN.match(column) and as_flag(value) is False and not prompt_only:
            what = f"have `{column}` false, and are trained on like the others"
            fix = f"If those answers are wrong, set data.filter.{column}=true."
            notices.append(Notice(what, fix, texts[-1] if texts else ""))
        elif not _has_content(column, value):
            continue
        elif is_generated and (column in ANSWER_COLUMNS or isinstance(value, float)):
            continue  # the earlier answer and the judges' scores, which `generate` writes beside the new answer
        elif column in MEDIA_COLUMNS:
            what = f"have `{column}`, which cannot be trained on, so only their text is"
            notices.append(Notice(what, "Remove those rows.", _example(value)))
        elif column == "image":
            notices.append(SINGLE_IMAGE._replace(example=_example(value)))
        elif (prompt_only and column in ANSWER_COLUMNS) or (isinstance(sides[0], Tokens) and column in SOURCES_OF_IDS):
            continue
        elif column in ("chosen", "rejected") and "chosen" in row and "rejected" in row:
            if row.columns_read.isdisjoint(("chosen", "rejected")):
                notices.append(PAIR._replace(example=_example(row.peek("chosen"))))
        elif not _is_in_sample(column, value, texts):
            is_chat = not row.columns_read.isdisjoint(CHAT_COLUMNS)
            fix = UNREAD_FIX_OF_CHAT if is_chat else UNREAD_FIX
            notices.append(Notice(f"have a column `{column}` that is not read", fix, _example(value), column))
    return notices


def _texts_of(row: Row) -> list[str]:
    if isinstance(row, Conversation):
        return [text_of(message) for message in row.messages]
    return [row.text] if isinstance(row, Text) else []


def _has_content(column: str, value: Any) -> bool:
    if column == "chat_template_kwargs":  # where no template is in use
        return bool(parsed_if_json(value))
    is_flag = (column in TURN_SWITCHES or VERDICT_COLUMN.match(column)) and as_flag(value) is not None
    if is_flag or ALWAYS_BOOKKEEPING.search(column):
        return False
    leaves = _leaves(parsed_if_json(value))
    if BOOKKEEPING.search(column):
        return any(map(_is_prose, leaves))
    return any(leaf.strip().lower() not in ("", "true", "false") for leaf in leaves)


def _is_prose(text: str) -> bool:
    """Returns whether a text has five words or is a sentence, which makes it content under any column's name."""
    words = text.split(maxsplit=4)
    return len(words) > 4 or (len(words) > 1 and text.rstrip().endswith((".", "?", "!")))


def _leaves(value: Any) -> Iterator[str]:
    """Yields the texts and numbers within a value, without the speakers of messages."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += [item for key, item in value.items() if key not in ("role", "from")]
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, bytes):
            yield "bytes" if value else ""
        elif value is not None and not is_nan(value):
            yield str(value)


def _is_in_sample(column: str, value: Any, texts: list[str]) -> bool:
    if column == "text" and isinstance(value, str) and texts:  # often the whole row, in some prompt format
        first_line = texts[-2 if len(texts) > 1 else 0].strip().partition("\n")[0]
        if first_line in value and texts[-1].strip() in value:
            return True
    whole_texts = {text.strip() for text in texts}
    joined = "\n".join(texts)
    for leaf in map(str.strip, _leaves(parsed_if_json(value))):
        may_be_quoted = len(leaf) >= SHORTEST_QUOTE or column == "system"
        if leaf and leaf not in whole_texts and not (may_be_quoted and leaf in joined):
            return False
    return True


def _example(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text[:200]


def columns_of_scorers(scorers: Iterable[Callable[..., Any]]) -> set[str]:
    """Returns the columns that reward functions may read: their parameters, and the keys of their `**kwargs`."""
    names = set()
    for scorer in scorers:
        names |= {"reference", *inspect.signature(scorer).parameters}
        function = inspect.unwrap(scorer.func if isinstance(scorer, partial) else scorer)
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        if code is not None and code.co_flags & inspect.CO_VARKEYWORDS:
            names |= _text_constants(code)
    return set(map(column_name, names))


def _text_constants(code: Any) -> set[str]:
    texts = {constant for constant in code.co_consts if isinstance(constant, str)}
    return texts.union(*(_text_constants(constant) for constant in code.co_consts if inspect.iscode(constant)))
