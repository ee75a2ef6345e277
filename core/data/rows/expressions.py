"""Runs a user's Jinja templates and filters over the columns of a row."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stillhouse.core.config.schema import DataConfig, SourceConfig
from stillhouse.core.data.readers.source import open_source
from stillhouse.core.data.readers.tables import IsHeader
from stillhouse.core.data.rows.types import NamedRow, RowError, TrackedRow, column_name
from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.core.utils.logging import log

ROWS_LOOKED_AT = 1000


def _one_item_per_line(value: Any) -> Any:
    return "\n".join(map(str, value)) if isinstance(value, list) else value


JINJA = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined,
    finalize=_one_item_per_line,
    keep_trailing_newline=True,
)


class _EmptyCell(jinja2.StrictUndefined):
    """The value of an empty column, which is false in a condition and an error anywhere else."""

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

    def __call__(self, row: TrackedRow, **extra: Any) -> Any:
        """Evaluates the template on a row. `extra` are further variables, which hide columns of their names."""
        values = {name: _EmptyCell(name=name) for name, column in self.columns.items() if column in row.empty_columns}
        values |= {name: row[column] for name, column in self.columns.items() if column in row}
        try:
            result = self._evaluate({"row": row, **values, **extra})
            # An undefined column raises only when its value is used, so that too must happen in here.
            return bool(result) if self._is_condition else result
        except MemoryError:  # no fault of the row's
            raise
        except Exception as error:  # a template can raise anything
            raise RowError(f"{self._setting} failed: {first_line(error)}; the row has {', '.join(row)}") from error


def compile_filter(rule: str | dict[str, Any] | None) -> Callable[[TrackedRow], bool]:
    """Returns `data.filter` as a function. The rule is a Jinja expression, or columns with the values to keep."""
    if isinstance(rule, str):
        return RowTemplate(rule, "filter", is_condition=True)
    wanted = {str(column): _accepted_values(choices) for column, choices in (rule or {}).items()}

    def matches(value: Any, accepted: set[str | float]) -> bool:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return bool(_spellings(value) & accepted) or (is_number and value in accepted)

    return lambda row: all(matches(column_value(row, column), accepted) for column, accepted in wanted.items())


def _accepted_values(choices: Any) -> set[str | float]:
    """Returns the texts and the numbers that match one value of a filter, or any of a list."""
    accepted: set[str | float] = set()
    for choice in choices if isinstance(choices, list) else [choices]:
        accepted |= _spellings(choice)
        if isinstance(choice, str):  # a config keeps 0.50 and 007 as text
            with suppress(ValueError):
                accepted.add(int(choice) if choice.isdecimal() else float(choice))
    return accepted


def _spellings(value: Any) -> set[str]:
    """Returns the texts that match a value in a filter. YAML reads yes and no as booleans, and CSV has only text."""
    if isinstance(value, bool):
        return {"true", "yes", "1"} if value else {"false", "no", "0"}
    return {str(value).strip().lower().removesuffix(".0")}


def column_value(row: NamedRow, key: str) -> Any:
    column = column_name(key)
    if column not in row:
        raise RowError(f"no value for {key!r}; the row has {', '.join(row) or 'nothing'}")
    return row[column]


def with_applicable_filter(source: SourceConfig, split: str, data: DataConfig, is_header: IsHeader) -> SourceConfig:
    """Returns a held-out source without those parts of `data.filter` whose columns it lacks.

    That filter reaches every split, but often names a column that only training rows have, such as a judge's score.
    Training sources keep all of it, so a misspelt column is still refused.
    """
    if split == "train" or not source.filter or source.filter != data.filter:
        return source
    present: set[str] = set()
    for record in islice(open_source(replace(source, filter=None), split, is_header).records(), ROWS_LOOKED_AT):
        if isinstance(record.value, dict):
            present.update(map(column_name, record.value))

    if isinstance(source.filter, dict):
        absent = [name for name in source.filter if column_name(name) not in present]
        fitting = {name: values for name, values in source.filter.items() if name not in absent} or None
    else:
        absent = _columns_that_fail(source.filter, present)
        fitting = None
    if not absent:
        return source
    fault = f"data.{split}: {source.path} has no column {', '.join(absent)}, so it is not filtered by that"
    log.warning("%s. data.train.filter is for training rows alone", fault)
    return replace(source, filter=fitting)


def _columns_that_fail(expression: str, present: set[str]) -> list[str]:
    """Returns the absent columns of an expression, except those that it tests, as in `score is not defined or …`."""
    tree = JINJA.parse("{{ " + expression + " }}")
    allowed_for = set()
    for node in tree.find_all((jinja2.nodes.Test, jinja2.nodes.Filter)):
        assert isinstance(node, jinja2.nodes.Test | jinja2.nodes.Filter)
        if node.name in ("defined", "undefined", "default", "d") and isinstance(node.node, jinja2.nodes.Name):
            allowed_for.add(node.node.name)
    names = jinja2.meta.find_undeclared_variables(tree) - allowed_for - {"row"}
    return sorted(name for name in names if column_name(name) not in present)
