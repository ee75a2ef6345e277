"""Parses a file's row into ids, a text, a conversation or a preference pair, by the source's settings or columns."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

from stillhouse.core.config.data_sources import GO_TOGETHER
from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.rows.expressions import RowTemplate, column_value, compile_filter
from stillhouse.core.data.rows.flags import TURN_SWITCHES, bad_answer_mark, find_switch
from stillhouse.core.data.rows.messages import (
    MessageNormalizer,
    as_messages,
    conversation_row,
    is_chat_value,
    parsed_if_json,
    prompt_response_row,
    without_null_padding,
)
from stillhouse.core.data.rows.preferences import preference_row
from stillhouse.core.data.rows.types import (
    CHAT_COLUMNS,
    NO_TARGET,
    PROMPT_COLUMNS,
    ArrowRow,
    Conversation,
    CsvRow,
    Message,
    NamedRow,
    Notice,
    Row,
    RowError,
    Text,
    Tokens,
    TrackedRow,
    as_flag,
    as_integers,
    as_text,
    by_name,
    column_name,
    is_nan,
    prompt_in_column,
    with_system,
    with_turns,
)
from stillhouse.core.data.rows.unread import unread_notices
from stillhouse.core.data.split import split_key
from stillhouse.core.utils.errors import UserError

Getter = Callable[[TrackedRow], Any]
LEFT_OUT = Notice("were left out for an empty or faulty value", "Fix those rows, or remove them.")
PROMPT_RESPONSE_COLUMNS = [
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
]
PREFERENCE_COLUMNS = [("chosen", "rejected"), ("chosen_ids", "rejected_ids")]

TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # as TRL's prepared datasets have them

TEMPLATE_COLUMNS = ("documents", "enable_thinking", "reasoning_effort")  # variables that published templates read

NOT_FOR_TRAINING = Notice("are marked as not for training, and were left out", "To train on them, remove the mark.")
BAD_ANSWER = Notice("are marked as bad answers, and were left out", "To train on them, remove the mark.")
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


class ParsedRow(NamedTuple):
    """What a file's row gives to train on."""

    sides: list[Row]  # one, or a pair's two. It has none if the filter drops it, or a notice says why it is left out
    notices: list[Notice]
    is_cut: bool = False  # its answer stops short of its end
    split_key: float = 1.0  # see `data/split.py`


class RowParser:
    """Finds the prompt, the response or the text in each row of one source.

    Args:
        source: Its settings.
        prompt_only: Whether a row may lack a response.
        needs_prompt: Whether a row must have a prompt. An environment may write it instead.
        pairs: Whether rows are preference pairs.
        trains: Whether the rows are training data, so that those which say otherwise are left out.
        template: The text of the chat template, as far as it is known, or None if none is in use.
    """

    def __init__(
        self,
        source: SourceConfig,
        *,
        prompt_only: bool = False,
        needs_prompt: bool = True,
        pairs: bool = False,
        trains: bool = True,
        template: str | None = "",
    ) -> None:
        self.prompt_only = prompt_only
        self.needs_prompt = needs_prompt
        self.pairs = pairs
        self.trains = trains
        self._has_template = template is not None
        self._template_columns = [name for name in TEMPLATE_COLUMNS if name in (template or "")]
        self._header_names: set[str] = set()  # the columns that the settings use. Without any, forms are detected
        self._prompt = self._getter(source.prompt_key, source.prompt_template, "prompt_template")
        self._response = self._getter(source.response_key, source.response_template, "response_template")
        self._text = self._getter(source.text_key)
        if self._prompt and pairs:
            self._header_names |= {"chosen", "rejected"}
        elif self._prompt and not self._response and not prompt_only:
            raise UserError(f"{source.path}: {GO_TOGETHER}")
        self._passes_filter = compile_filter(source.filter)

    def _getter(self, key: str | None, template: str | None = None, setting: str = "") -> Getter | None:
        """Returns a function that reads the column `key` or renders `template`, or None if neither is set."""
        if key is not None:
            self._header_names.add(column_name(key))
            return lambda row: _join_strings(column_value(row, key))
        if template is not None:
            render = RowTemplate(template, setting)
            self._header_names.update(render.columns.values())
            return render
        return None

    def is_header(self, names: Collection[str]) -> bool:
        """Returns whether a table's line with these cells names the columns in use."""
        if not self._header_names:
            enough_alone = {"input_ids", "text", *CHAT_COLUMNS, *(PROMPT_COLUMNS if self.prompt_only else ())}
            return not enough_alone.isdisjoint(names) or _has_both(names, PROMPT_RESPONSE_COLUMNS + PREFERENCE_COLUMNS)
        # A template's columns may be optional, so any two will do. One alone could be a title.
        required = min(2, len(self._header_names - {"row"}))
        return len(self._header_names.intersection(names)) >= required and any(names)

    def parse(self, raw: Any) -> ParsedRow:
        """Returns what a file's row gives to train on, or raises a `RowError`."""
        if isinstance(raw, RowError):  # in place of a row that could not be read
            raise raw
        if not isinstance(raw, dict):
            raise RowError(f"a row must be an object, not {type(raw).__name__}")
        try:
            return self._parse(raw)
        except RowError as error:
            # If the row has a known form all the same, only a value is at fault, such as a NaN.
            row = TrackedRow(by_name(raw), columns_read=set())
            with suppress(RowError):
                if self._passes_filter(row):
                    self._find(row, row)
                return ParsedRow([], [LEFT_OUT._replace(example=str(error))])
            raise

    def _parse(self, raw: dict[str, Any]) -> ParsedRow:
        values = {column: value for column, value in by_name(raw).items() if not is_nan(value)}
        empty = [column_name(key) for key, value in raw.items() if value is None or is_nan(value)]
        given = TrackedRow(values, columns_read=set(), empty_columns=empty)
        if not self._passes_filter(given):
            return ParsedRow([], [])
        if isinstance(raw, CsvRow) and not (self._prompt or self._text or self.pairs):
            _check_header_form(given, raw, self.prompt_only)
        normalizer = MessageNormalizer(values, has_struct_types=isinstance(raw, ArrowRow))
        row = TrackedRow(normalizer.row(), given.columns_read)
        notices = normalizer.notices
        found = self._find(row, given)
        if self.trains and (mark := find_switch(row, TURN_SWITCHES)):
            return ParsedRow([], [NOT_FOR_TRAINING._replace(example=mark)])
        key = split_key(self._own_prompt(found[0], dict(row), empty), values)
        if not self.pairs and isinstance(chat := found[0], Conversation) and (mark := bad_answer_mark(row)):
            if not self.prompt_only:
                return ParsedRow([], [BAD_ANSWER._replace(example=mark)])
            found = [replace(chat, untrained_turns=frozenset(range(len(chat.messages))))]  # its prompt is still good
        sides = [self._with_fields(side, row, notices) for side in found]
        if self.pairs and not self._prompt:  # whole chats bring their own prompt, which may be another
            row.columns_read.discard("prompt")
        is_cut = not (self.pairs or self.prompt_only) and _is_marked_cut(row)
        if is_cut:
            notices.append(CUT)
        return ParsedRow(sides, notices + unread_notices(row, sides, self.prompt_only), is_cut, key)

    def _own_prompt(self, side: Row, row: NamedRow, empty_columns: list[str]) -> Row:
        """Returns `side` with the prompt that its file has: without a template's words, or a pair's answer."""
        if self._prompt is None:
            if self.pairs and isinstance(side, Conversation):
                return replace(side, messages=side.messages[: side.first_target])
            return side
        probe = TrackedRow(row, set(), empty_columns)
        with suppress(RowError):  # only the columns that it reads matter
            self._prompt(probe)
        # A usual prompt column stands for the whole prompt, so that a stage may add a hint to it.
        usual = [column for column in PROMPT_COLUMNS if column in probe.columns_read]
        columns = usual[:1] or sorted(probe.columns_read & row.keys())
        prompts = [prompt_in_column(row, column) for column in columns]
        is_chat = len(prompts) == 1 and is_chat_value(prompts[0])
        return prompt_response_row(row, prompts[0] if is_chat else "\n".join(map(str, prompts)), response=None)

    def _find(self, row: TrackedRow, given: TrackedRow) -> list[Row]:
        """Returns the row's content. `given` is the row as its file has it, which the user's templates read."""

        def read(getter: Getter | None) -> Any:
            return getter and getter(given if isinstance(getter, RowTemplate) else row)

        if self.pairs:
            return preference_row(row, read(self._prompt), self._has_template)
        if self._prompt:
            return [prompt_response_row(row, read(self._prompt), read(self._response))]
        if self._text:
            return [Text(as_text(read(self._text), "text"))]
        if not self.needs_prompt and row.keys().isdisjoint((*CHAT_COLUMNS, *PROMPT_COLUMNS, "input")):
            return [prompt_response_row(row, prompt="", response=None)]
        return [_detect_row(row, self.prompt_only)]

    def _with_fields(self, side: Row, row: TrackedRow, notices: list[Notice]) -> Row:
        """Applies the row's other fields, such as its history and turn weights, to a chat. Adds to `notices`."""
        if not isinstance(side, Conversation):
            return side
        if self._has_template:
            side = _with_chat_fields(side, row, self.pairs)
            columns = {name: _template_value(row[name]) for name in self._template_columns if name in row}
            side = replace(side, template_variables=columns | side.template_variables)
        return _with_turn_weights(side, notices)


def _join_strings(value: Any) -> Any:
    """Returns a list of strings as text, one to a line. Any other value, such as a list of messages, stays as it is."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return value


def _template_value(value: Any) -> Any:
    """Returns a column's value as a template's variable. A CSV file has lists and booleans as text."""
    return {"true": True, "false": False}.get(str(value).lower(), without_null_padding(parsed_if_json(value)))


def _has_both(columns: Collection[str], candidates: list[tuple[str, str]]) -> bool:
    return any(first in columns and second in columns for first, second in candidates)


def _check_header_form(row: NamedRow, header: Collection[str], prompt_only: bool) -> None:
    """Refuses a table's row that lacks a cell of the first form that the header fits. A table has one form."""
    forms = [("input_ids",), *((column,) for column in CHAT_COLUMNS), *PROMPT_RESPONSE_COLUMNS]
    form = next((form for form in forms if all(column in header for column in form)), ())
    for column in form[:1] if prompt_only else form:
        if column not in row:
            raise RowError(f"its `{column}` cell is empty, and the file's rows are read from {' and '.join(form)}")


def _detect_row(row: NamedRow, prompt_only: bool) -> Row:
    """Returns the row in the first form that its columns fit. With `prompt_only`, it need not have a response."""
    if "input_ids" in row:
        return _token_row(row)
    for column in CHAT_COLUMNS:
        if column in row:
            return conversation_row(row, prompt=[], rest=as_messages(row[column], column))
    for prompt_column, response_column in PROMPT_RESPONSE_COLUMNS:
        if prompt_column in row and response_column in row:
            return prompt_response_row(row, prompt_in_column(row, prompt_column), row[response_column])
    if prompt_only:
        for column in PROMPT_COLUMNS:
            if column in row:
                return prompt_response_row(row, prompt_in_column(row, column), response=None)
    if "text" in row:
        return Text(as_text(row["text"], "text"))
    if _has_both(row, PREFERENCE_COLUMNS):
        raise RowError(
            "the row is a preference pair. To train on pairs with DPO, set loss.dpo_weight; to train on the chosen "
            "answers alone, set data.prompt_key and data.response_key"
        )
    raise RowError(
        f"cannot tell what to train on: the row has {', '.join(row) or 'nothing'}. Give it messages, conversations, "
        "prompt and completion, instruction and output, text or input_ids; or set data.prompt_key and "
        "data.response_key"
    )


def _token_row(row: NamedRow) -> Tokens:
    ids = as_integers(row["input_ids"], "input_ids")

    def by_token(column: str) -> list[int]:
        values = as_integers(row[column], column)
        if len(values) != len(ids):
            raise RowError(f"{column} has {len(values)} entries and input_ids has {len(ids)}; they must match")
        return values

    labels = by_token("labels") if "labels" in row else ids
    mask = by_token("attention_mask") if "attention_mask" in row else [1] * len(ids)
    if not any(mask):
        raise RowError("attention_mask hides every token")
    for column in TARGET_MASKS:
        if column in row:
            labels = [label if entry else NO_TARGET for label, entry in zip(labels, by_token(column), strict=True)]
    if all(mask):
        return Tokens(ids, labels)
    # The masked tokens are padding, which packing has no use for.
    return Tokens(list(compress(ids, mask)), list(compress(labels, mask)))


def _with_chat_fields(chat: Conversation, row: TrackedRow, is_pair: bool) -> Conversation:
    """Adds the row's `history`, `system_prompt` and `chat_template_kwargs` to the chat, unless a setting used them."""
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
        chat = replace(chat, template_variables=dict(without_null_padding(variables)))
    elif variables:
        raise RowError("chat_template_kwargs must be an object")
    return chat


def _history_turns(value: Any) -> list[Message]:
    """Returns Alpaca's `history`, pairs of a prompt and its response, as messages. Any other value gives none."""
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


def _with_turn_weights(chat: Conversation, notices: list[Notice]) -> Conversation:
    """Returns the chat with its turns' `weight` fields, and the like, turned into `untrained_turns`."""
    if all(TURN_SWITCHES.keys().isdisjoint(message) for message in chat.messages):
        return chat
    untrained = set(chat.untrained_turns)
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
    return replace(chat, messages=messages, untrained_turns=frozenset(untrained))


def _is_marked_cut(row: TrackedRow) -> bool:
    """Returns whether the trained answer was truncated, as `stillhouse generate` and OpenAI's API mark it."""
    if "completion" in row and "completion" not in row.columns_read:  # the mark is about that other answer
        return False
    return as_flag(row.get("truncated")) is True or row.get("finish_reason") == "length"
