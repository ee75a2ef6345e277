"""Applies a source's filter, column names and templates to a raw row."""

from collections.abc import Callable, Collection
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.config.sources import GO_TOGETHER
from stillhouse.core.data.rows import (
    Row,
    RowError,
    by_name,
    column_name,
    detect_row,
    has_known_form,
    pair_row,
    text_row,
)
from stillhouse.core.errors import UserError, first_line

Named = dict[str, Any]
Getter = Callable[[Named], Any]


def _printed(value: Any) -> Any:
    return "\n".join(map(str, value)) if isinstance(value, list) else value


JINJA = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined, finalize=_printed, keep_trailing_newline=True)


def _lookup(row: Named, name: str) -> Any:
    if column_name(name) not in row:
        raise RowError(f"no value for {name!r}; the row has {', '.join(row) or 'nothing'}")
    return row[column_name(name)]


def _spellings(value: Any) -> set[str]:
    """YAML reads yes and no as booleans, and CSV has only text."""
    if isinstance(value, bool):
        return {"true", "yes", "1"} if value else {"false", "no", "0"}
    return {str(value).strip().lower().removesuffix(".0")}


class Columns:
    def __init__(self, source: SourceConfig, prompt_only: bool = False) -> None:
        self.prompt_only = prompt_only  # a row may lack a response
        self.needed: set[str] = set()  # what a table's header must name
        self.prompt = self._getter(source.prompt_key, source.prompt_template, "prompt_template")
        self.response = self._getter(source.response_key, source.response_template, "response_template")
        self.text = self._getter(source.text_key, None, "")
        if self.prompt and not self.response and not prompt_only:
            raise UserError(f"{source.path}: {GO_TOGETHER}")
        self.keeps: Getter = lambda row: True
        if isinstance(source.filter, str):
            self.keeps = self._compile(source.filter, "filter", expression=True)
        elif source.filter:
            wanted = {
                str(name): set().union(*map(_spellings, values if isinstance(values, list) else [values]))
                for name, values in source.filter.items()
            }
            self.keeps = lambda row: all(_spellings(_lookup(row, name)) & kept for name, kept in wanted.items())

    def _getter(self, key: str | None, template: str | None, setting: str) -> Getter | None:
        if key is None:
            return None if template is None else self._compile(template, setting)
        self.needed.add(column_name(key))
        return lambda row: _lookup(row, key)

    def _compile(self, text: str, setting: str, expression: bool = False) -> Getter:
        try:
            names = jinja2.meta.find_undeclared_variables(JINJA.parse(f"{{{{ {text} }}}}" if expression else text))
            compiled = JINJA.compile_expression(text, False) if expression else JINJA.from_string(text).render
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"data.{setting} is not valid Jinja: {error.message}") from None
        if not names:
            raise UserError(f"data.{setting} uses no column. A template names one as {{{{ question }}}}")
        if not expression:
            self.needed |= set(map(column_name, names))

        def run(row: Named) -> Any:
            try:
                values = {name: row[column_name(name)] for name in names if column_name(name) in row}
                result = compiled({"row": row, **values})
                return bool(result) if expression else result
            except Exception as error:  # a template can raise anything
                raise RowError(f"{setting} failed: {first_line(error)}; the row has {', '.join(row)}") from error

        return run

    def is_header(self, names: Collection[str]) -> bool:
        if not self.needed:
            return has_known_form(names, self.prompt_only)
        # A template's columns may be optional, so any two will do. One alone could be a title.
        return len(self.needed & set(names)) >= min(2, len(self.needed - {"row"})) and any(names)

    def parse(self, raw: Any) -> Row | None:
        """None if the filter drops the row."""
        if not isinstance(raw, dict):
            raise RowError(f"a row must be an object, not {type(raw).__name__}")
        row = by_name(raw)
        if not self.keeps(row):
            return None
        if self.prompt:
            return pair_row(row, _joined(self.prompt(row)), _joined(self.response(row)) if self.response else None)
        return text_row(_joined(self.text(row))) if self.text else detect_row(row, self.prompt_only)


def _joined(value: Any) -> Any:
    """A list of strings is text, one to a line. A list of messages stays a list."""
    return _printed(value) if isinstance(value, list) and all(isinstance(item, str) for item in value) else value
