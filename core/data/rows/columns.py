"""Applies a source's filter, column names and Jinja templates to the rows of its files."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stillhouse.core.config.data_sources import GO_TOGETHER
from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.rows.fields import CUT, is_marked_cut, with_chat_fields, with_token_masks, with_turn_weights
from stillhouse.core.data.rows.forms import check_header_form, detect_row, has_known_form
from stillhouse.core.data.rows.kinds import (
    ArrowRow,
    Conversation,
    CsvRow,
    NamedRow,
    Row,
    RowError,
    Text,
    Tokens,
    WatchedRow,
    as_text,
    by_name,
    column_name,
    is_nan,
    prompt_response_row,
)
from stillhouse.core.data.rows.message_forms import MessageStandardizer
from stillhouse.core.data.rows.notices import Notice
from stillhouse.core.data.rows.preferences import PreferencePair, preference_row
from stillhouse.core.data.rows.unread import unread_notices
from stillhouse.core.utils.errors import UserError, first_line

Getter = Callable[[NamedRow], Any]
LEFT_OUT = Notice("were left out for an empty or faulty value", "Mend those rows, or remove them.")


class ParsedRow(NamedTuple):
    row: Row | PreferencePair | None  # None if the filter drops it, or if a notice says why it is left out
    notices: list[Notice]
    is_cut: bool = False  # its answer stops short of its end


def _one_item_per_line(value: Any) -> Any:
    return "\n".join(map(str, value)) if isinstance(value, list) else value


JINJA = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined,
    finalize=_one_item_per_line,
    keep_trailing_newline=True,
)


class Columns:
    """Finds the prompt, the response or the text in each row of one source."""

    def __init__(
        self,
        source: SourceConfig,
        *,
        prompt_only: bool = False,
        pairs: bool = False,
        has_template: bool = True,
    ) -> None:
        self.prompt_only = prompt_only  # a row may lack a response
        self.pairs = pairs  # rows are preference pairs
        self._has_template = has_template  # a chat template is in use
        self._header_names: set[str] = set()  # the columns that the settings use. Without any, forms are detected
        self._prompt = self._getter(source.prompt_key, source.prompt_template, "prompt_template")
        self._response = self._getter(source.response_key, source.response_template, "response_template")
        self._text = self._getter(source.text_key)
        if self._prompt and pairs:
            self._header_names |= {"chosen", "rejected"}
        elif self._prompt and not self._response and not prompt_only:
            raise UserError(f"{source.path}: {GO_TOGETHER}")
        self._passes_filter = _compile_filter(source.filter)

    def _getter(self, key: str | None, template: str | None = None, setting: str = "") -> Getter | None:
        """What reads a value from the column `key`, or else renders it from `template`. None if neither is set."""
        if key is not None:
            self._header_names.add(column_name(key))
            return lambda row: _join_strings(_lookup(row, key))
        if template is not None:
            render = RowTemplate(template, setting)
            self._header_names.update(render.columns.values())
            return render
        return None

    def is_header(self, names: Collection[str]) -> bool:
        """Whether a table's line with these cells names the columns in use."""
        if not self._header_names:
            return has_known_form(names, self.prompt_only)
        # A template's columns may be optional, so any two will do. One alone could be a title.
        required = min(2, len(self._header_names - {"row"}))
        return len(self._header_names.intersection(names)) >= required and any(names)

    def parse(self, raw: Any) -> ParsedRow:
        """What a file's row gives to train on."""
        if not isinstance(raw, dict):
            raise RowError(f"a row must be an object, not {type(raw).__name__}")
        try:
            return self._parse(raw)
        except RowError as error:
            if not self._has_columns(raw):
                raise
            return ParsedRow(None, [LEFT_OUT._replace(example=str(error))])

    def _has_columns(self, raw: dict[str, Any]) -> bool:
        """Returns whether a faulty row has a known form, so that only a value is at fault, such as a NaN."""
        row = WatchedRow(by_name(raw), columns_read=set())
        try:
            if self._passes_filter(row):
                self._find(row, row)
        except RowError:
            return False
        return True

    def _parse(self, raw: dict[str, Any]) -> ParsedRow:
        values = {column: value for column, value in by_name(raw).items() if not is_nan(value)}
        given = RowWithGaps(values, columns_read=set())
        given.empty_columns = [column_name(key) for key, value in raw.items() if value is None or is_nan(value)]
        if not self._passes_filter(given):
            return ParsedRow(None, [])
        if isinstance(raw, CsvRow) and not (self._prompt or self._text or self.pairs):
            check_header_form(given, raw, self.prompt_only)
        standardizer = MessageStandardizer(values, has_struct_types=isinstance(raw, ArrowRow))
        row = WatchedRow(standardizer.row(), given.columns_read)
        found = self._find(row, given)

        notices = standardizer.notices
        if isinstance(found, PreferencePair):
            chosen = self._with_fields(found.chosen, row, notices)
            found = replace(found, chosen=chosen, rejected=self._with_fields(found.rejected, row, notices))
        else:
            found = self._with_fields(found, row, notices)
        is_cut = not self.pairs and not self.prompt_only and is_marked_cut(row)
        if is_cut:
            notices.append(CUT)
        return ParsedRow(found, notices + self._unread(row, found), is_cut)

    def _find(self, row: NamedRow, given: NamedRow) -> Row | PreferencePair:
        """`given` is the row as its file has it, which is what the user's templates are written for."""

        def read(getter: Getter | None) -> Any:
            return getter and getter(given if isinstance(getter, RowTemplate) else row)

        if self.pairs:
            return preference_row(row, read(self._prompt))
        if self._prompt:
            return prompt_response_row(row, read(self._prompt), read(self._response))
        if self._text:
            return Text(as_text(read(self._text), "text"))
        return detect_row(row, self.prompt_only)

    def _with_fields(self, found: Any, row: WatchedRow, notices: list[Notice]) -> Any:
        """One `Row` with what its other fields say. Adds to `notices`."""
        if isinstance(found, Tokens) and not self.pairs:
            return with_token_masks(found, row)
        if not isinstance(found, Conversation):
            return found
        if self._has_template:
            found = with_chat_fields(found, row, self.pairs)
        found, weight_notices = with_turn_weights(found)
        notices += weight_notices
        return found

    def _unread(self, row: WatchedRow, found: Row | PreferencePair) -> list[Notice]:
        if not isinstance(found, PreferencePair):
            return unread_notices(row, [found], self.prompt_only)
        if not self._prompt:  # whole chats bring their own prompt, which may be another
            row.columns_read.discard("prompt")
        return unread_notices(row, [found.chosen, found.rejected], self.prompt_only)


class RowWithGaps(WatchedRow):
    """A row that knows its columns without a value, so that a template can test them."""

    empty_columns: Collection[str] = ()


class _EmptyCell(jinja2.StrictUndefined):
    """False in a condition, and an error anywhere else."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class RowTemplate:
    """A Jinja template over a row's columns or, with `is_condition`, a Jinja expression that is true or false."""

    def __init__(self, text: str, setting: str, is_condition: bool = False, section: str = "data") -> None:
        self._setting = setting
        self._is_condition = is_condition
        self._evaluate: Callable[..., Any]
        try:
            if is_condition:
                tree = JINJA.parse("{{ " + text + " }}")
                self._evaluate = JINJA.compile_expression(text, undefined_to_none=False)
            else:
                tree = JINJA.parse(text)
                self._evaluate = JINJA.from_string(text).render
            variables = jinja2.meta.find_undeclared_variables(tree)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{section}.{setting} is not valid Jinja: {error.message}") from None
        if not variables:
            raise UserError(f"{section}.{setting} uses no column. A template names one as {{{{ question }}}}")
        self.columns = {variable: column_name(variable) for variable in variables}

    def __call__(self, row: NamedRow, **extra: Any) -> Any:
        """`extra` are further variables, which hide columns of their names."""
        values = {variable: row[column] for variable, column in self.columns.items() if column in row}
        if isinstance(row, RowWithGaps):
            empty = (variable for variable, column in self.columns.items() if column in row.empty_columns)
            values = {variable: _EmptyCell(name=variable) for variable in empty} | values
        try:
            result = self._evaluate({"row": row, **values, **extra})
            # An undefined column raises only when its value is used, so that too must happen in here.
            return bool(result) if self._is_condition else result
        except MemoryError:  # no fault of the row's
            raise
        except Exception as error:  # a template can raise anything
            raise RowError(f"{self._setting} failed: {first_line(error)}; the row has {', '.join(row)}") from error


def _compile_filter(rule: str | dict[str, Any] | None) -> Callable[[NamedRow], bool]:
    """`data.filter` as a function. It is a Jinja expression, or columns with the value or the values to keep."""
    if isinstance(rule, str):
        return RowTemplate(rule, "filter", is_condition=True)
    wanted: dict[str, set[str]] = {}
    wanted_numbers: dict[str, set[float]] = {}  # a config keeps 0.50 and 007 as text
    for column, values in (rule or {}).items():
        choices = values if isinstance(values, list) else [values]
        wanted[str(column)] = {spelling for choice in choices for spelling in _spellings(choice)}
        wanted_numbers[str(column)] = set()
        for choice in choices:
            with suppress(ValueError):
                if isinstance(choice, str):
                    wanted_numbers[str(column)].add(int(choice) if choice.isdecimal() else float(choice))

    def matches(value: Any, column: str) -> bool:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return bool(_spellings(value) & wanted[column]) or (is_number and value in wanted_numbers[column])

    def passes(row: NamedRow) -> bool:
        return all(matches(_lookup(row, column), column) for column in wanted)

    return passes


def _spellings(value: Any) -> set[str]:
    """The texts that stand for a value in a filter. YAML reads yes and no as booleans, and CSV has only text."""
    if isinstance(value, bool):
        return {"true", "yes", "1"} if value else {"false", "no", "0"}
    return {str(value).strip().lower().removesuffix(".0")}


def _lookup(row: NamedRow, key: str) -> Any:
    column = column_name(key)
    if column not in row:
        raise RowError(f"no value for {key!r}; the row has {', '.join(row) or 'nothing'}")
    return row[column]


def _join_strings(value: Any) -> Any:
    """A list of strings as text, one to a line. Any other value, such as a list of messages, stays as it is."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return value
