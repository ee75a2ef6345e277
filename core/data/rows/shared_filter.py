"""`data.filter` reaches every split, but it often names a column that only the training rows have: a judge's score."""

from dataclasses import replace
from itertools import islice

import jinja2
import jinja2.meta

from stillhouse.core.config.schema import DataConfig, SourceConfig
from stillhouse.core.data.readers.opening import open_source
from stillhouse.core.data.rows.columns import JINJA, Columns
from stillhouse.core.data.rows.kinds import column_name
from stillhouse.core.utils.logging import log

ROWS_LOOKED_AT = 1000


def with_fitting_filter(source: SourceConfig, split: str, data: DataConfig, columns: Columns) -> SourceConfig:
    """A held-out source, without those parts of the `data` section's filter whose columns it lacks.

    Training sources keep all of it, so a misspelt column is still refused.
    """
    if split == "train" or not source.filter or source.filter != data.filter:
        return source
    unfiltered = replace(source, filter=None)
    present: set[str] = set()
    for record in islice(open_source(unfiltered, split, columns.is_header).records(), ROWS_LOOKED_AT):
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
    log.warning(
        "data.%s: %s has no column %s, so it is not filtered by that. data.train.filter is for training rows alone",
        split,
        source.path,
        ", ".join(absent),
    )
    return replace(source, filter=fitting)


def _columns_that_fail(expression: str, present: set[str]) -> list[str]:
    """The absent columns of an expression, unless it allows for their absence, as `score is not defined or …` does."""
    tree = JINJA.parse("{{ " + expression + " }}")
    allowed_for = set()
    for node in tree.find_all((jinja2.nodes.Test, jinja2.nodes.Filter)):
        assert isinstance(node, jinja2.nodes.Test | jinja2.nodes.Filter)
        if node.name in ("defined", "undefined", "default", "d") and isinstance(node.node, jinja2.nodes.Name):
            allowed_for.add(node.node.name)
    names = jinja2.meta.find_undeclared_variables(tree) - allowed_for - {"row"}
    return sorted(name for name in names if column_name(name) not in present)
